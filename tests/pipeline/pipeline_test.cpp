#include "support/llamas.hpp"
#include "support/tower.hpp"

namespace test::pipeline_test {

using zp::ScheduleKind;
using zp::Use;

TEST_SUITE_BEGIN("pipeline");

namespace {

Layout piped(zp::Mesh mesh, int stage, int micro_batches,
             const zp::PipelineOptions& pipeline = {}) {
  return {mesh, stage, micro_batches, {.pipeline = pipeline}};
}

struct Gated {
  zp::Linear linear;

  Gated(const zp::Scope& s, Index size) : linear(s / "linear", size, size) {}
  auto operator()(const auto& x, const auto& gate) const { return x + zp::swiglu(gate, linear(x)); }
};

/// Two stacks, a layer between them, a layer that all blocks read, and a skip over everything.
struct Hourglass {
  zp::Parameter gain;
  zp::Linear gate, stem;
  zp::Blocks<Gated> encoder;
  zp::RmsNorm middle;
  zp::Blocks<Gated> decoder;
  zp::Linear head;

  Hourglass(const zp::Scope& s, Index size)
      : gain(s.parameter("gain", {}, zp::Init::constant(0.7F))),
        gate(s / "gate", size, size),
        stem(s / "stem", size, size),
        encoder(s / "encoder", 2, size),
        middle(s / "middle", size),
        decoder(s / "decoder", 3, size),
        head(s / "head", size, size) {}

  zp::Loss loss(const auto& micro) const {
    const auto global = gate(micro.x);
    const auto skip = zp::scale(stem(micro.x), gain);
    const zp::Loss early = 0.3F * zp::mean_loss(zp::silu(skip));
    const auto code = middle(encoder(skip, global));
    auto x = code;
    for (Index i = 0; i < decoder.size(); ++i) x = decoder.run(i, x, i == 1 ? code : global);
    return zp::mse(zp::scale(head(x + skip), gain), micro.y) + early + (0.1F * zp::mean_loss(code));
  }
};

Run run_hourglass(const Layout& layout, std::vector<int>* stages = nullptr) {
  const auto batches = regression_batches({7, 5}, {7, 5}, 3);
  const auto body = [&](auto& rank, auto& engine) {
    for (const auto& record : engine.parameters()) {
      if (stages != nullptr && rank.index() == 0) stages->push_back(record.stages.back());
    }
    return train(rank, engine, batches, [](auto& model, auto& micro) { return model.loss(micro); });
  };
  return run_on<Hourglass>(layout, {.lr = 0.01F}, body, 5);
}

}  // namespace

TEST_CASE("eight sequences give the same gradients as 2, 4 or 8 micro-batches") {
  const LlamaJob job{.batches = text_batches({8, 8}, 23, 2)};
  const Run reference = run_llama({}, job);
  for (const int micro_batches : {2, 4, 8}) {
    check_agrees(run_llama(piped({.pp = 2}, 0, micro_batches), job), reference);
  }
}

TEST_CASE("four stages finish with 1, 2 or 3 micro-batches, under each schedule") {
  const auto batches = regression_batches({5, 6}, {5, 6}, 2);
  const Run reference = run_tower({}, batches, 9);
  for (const ScheduleKind schedule : all_schedules) {
    for (const int micro_batches : {1, 2, 3}) {
      INFO(concat(schedule, " x", micro_batches));
      check_agrees(run_tower(piped({.pp = 4}, 0, micro_batches, {schedule}), batches, 9),
                   reference);
    }
  }
}

TEST_CASE("a tied weight sums both uses, counts once in the norm, and its copies keep equal bits") {
  const LlamaJob job{.batches = text_batches({6, 8}, 23, 5)};
  const zp::EngineOptions options{.clip = 0.5F};
  std::vector<std::vector<float>> copies(4);
  const auto body = [&](auto& rank, auto& engine) {
    Run run = train(rank, engine, job.batches, text_loss);
    // Whichever stage is computing, this reads the copy that it holds.
    const zp::Parameter table = engine.model().embed.weight();
    engine.evaluate(job.batches[0], [&](auto& llama, auto& micro) {
      const auto keep = [&] {
        const zp::Buffer copy = micro.x.context().template value<float>(table);
        if (!copy) return;
        copies[zp::detail::to_size(rank.index())].assign(
            copy.data<float>(), copy.data<float>() + table->shape.elements());
      };
      keep();
      zp::Loss loss = text_loss(llama, micro);
      keep();
      return loss;
    });
    CHECK(table->stages == std::vector{0, 1});
    return run;
  };
  const Run run =
      run_on<SplitLlama>({{.dp = 2, .pp = 2}, 1, 2, options}, steady_adamw, body, job.config);
  const Run reference = run_llama({.options = options}, job);
  REQUIRE(reference.norms[0] > 0.5F);
  check_agrees(run, reference);
  check_updates(run, reference);
  const Floats& table = run.final.at("model.embed_tokens.weight");
  for (const auto& copy : copies) CHECK(same_bits(Floats(table.shape(), copy), table));
}

TEST_CASE("any tensor crosses a cut, any stage adds to the loss, and splits can be named") {
  const Run reference = run_hourglass({});
  for (const ScheduleKind schedule : all_schedules) {
    for (const int stage : {1, 3}) {
      INFO(concat(schedule, " ZeRO-", stage));
      const int stages = schedule == ScheduleKind::interleaved ? 2 : 4;
      check_agrees(run_hourglass(piped({.dp = 2, .pp = stages}, stage, 5,
                                       {.schedule = schedule, .shared = {"gain"}})),
                   reference);
    }
  }
  const auto stages_of = [&](zp::PipelineOptions options) {
    options.shared = {"gain"};
    std::vector<int> stages;
    check_agrees(run_hourglass(piped({.pp = 3}, 0, 2, options), &stages), reference);
    return stages;
  };
  // gain, gate, stem, two encoders, middle, three decoders, head
  CHECK(stages_of({}) == std::vector{2, 0, 0, 0, 0, 1, 1, 1, 2, 2});
  CHECK(stages_of({.dealt = {"decoder.*"}}) == std::vector{2, 0, 0, 0, 0, 0, 0, 1, 2, 2});
  CHECK(stages_of({.split_after = {"stem", "decoder.2"}}) ==
        std::vector{2, 0, 0, 1, 1, 1, 1, 1, 1, 2});
  CHECK(stages_of({.split_after = {"encoder.0", "middle"}}) ==
        std::vector{2, 0, 0, 0, 1, 1, 2, 2, 2, 2});
}

TEST_CASE("a split that cannot work is refused, with the cure") {
  const auto refusal = [](int stages, const zp::PipelineOptions& options) {
    return error_of([&] { run_hourglass(piped({.pp = stages}, 0, 2, options)); });
  };
  check_mentions(refusal(6, {}), {"5 layers", "6 pipeline stages", "dp=2,tp=1,pp=3"});
  check_mentions(refusal(4, {ScheduleKind::interleaved}), {"8 chunks", "dp=2,tp=1,pp=2"});
  check_mentions(refusal(2, {}), {"gain", "used in chunk 1", "PipelineOptions::shared"});
  check_mentions(refusal(2, {.shared = {"gian"}}), {"gian", "matches no parameter"});
  check_mentions(refusal(3, {.split_after = {"stem"}}), {"need 2 split points, but 1"});
  check_mentions(refusal(2, {.split_after = {"gate"}}), {"\"gate\"", "encoder.0"});
  check_mentions(refusal(3, {.split_after = {"decoder.0", "encoder.1"}}), {"model's order"});
}

TEST_CASE("a loss function that a pipeline cannot follow is refused") {
  const Regression batch = regression_batches({2, 4}, {2, 4})[0];
  const auto refusal = [&](const auto& loss) {
    return error_of([&] {
      with_engine<Tower>(
          {{.pp = 2}}, {}, [&](auto&, auto& engine) { engine.step(batch, loss); }, 2, 4);
    });
  };
  check_mentions(
      refusal([](auto& tower, auto& micro) { return zp::mean_loss(tower(tower(micro.x))); }),
      {"is read in the earlier chunk 0"});
  check_mentions(
      refusal([](auto& tower, auto& micro) {
        const bool real = micro.x.context().pass() == zp::detail::Pass::train;
        return zp::mean_loss(tower(real ? zp::silu(micro.x) : zp::dropout(micro.x, 0.0F)));
      }),
      {"did not run the same operations"});
}

TEST_CASE("a rank holds only its own layers, and as many micro-batches as its schedule says") {
  constexpr Index size = 16, rows = 32, stages = 4, micro_batches = 16;
  const Regression batch =
      regression_batches({rows * micro_batches, size}, {rows * micro_batches, size})[0];
  const auto first_stage_peak = [&](ScheduleKind schedule) {
    Index peak = 0;
    const auto body = [&](auto& rank, auto& engine) {
      engine.step(batch, regression_loss);
      CHECK(rank.memory().live()[Use::parameters] == 8 * size * size * 4);
      CHECK(rank.memory().live()[Use::activations] == 0);
      if (rank.index() == 0) peak = rank.memory().peak()[Use::activations] - (8 * batch.x.size());
    };
    with_engine<Tower>(piped({.pp = stages}, 0, micro_batches, {schedule}), {}, body, 32, size);
    return static_cast<double>(peak);
  };
  const double one = first_stage_peak(ScheduleKind::gpipe) / micro_batches;
  CHECK(first_stage_peak(ScheduleKind::one_f_one_b) / one == doctest::Approx(stages).epsilon(0.1));
  CHECK(first_stage_peak(ScheduleKind::zero_bubble) / one == doctest::Approx(stages).epsilon(0.1));
  CHECK(first_stage_peak(ScheduleKind::interleaved) / one == doctest::Approx(5.5).epsilon(0.1));
}

TEST_CASE("under every schedule ZeRO reduces each unit once per micro-batch, and holds few whole") {
  constexpr Index size = 16, unit = (size * size) + size;
  const Regression batch = regression_batches({8, size}, {8, size})[0];
  for (const ScheduleKind schedule : all_schedules) {
    for (const int stage : {1, 2, 3}) {
      const auto body = [&](auto& rank, auto& engine) {
        engine.step(batch, regression_loss);
        const auto seen = launches_of(rank, [&] { engine.step(batch, regression_loss); });
        CHECK(traffic(seen, zp::Axis::dp, zp::Collective::Kind::reduce_scatter).elements ==
              unit * (stage == 1 ? 1 : 4) * 8 / 2);
        CHECK(rank.memory().peak()[Use::buffers] <= (unit * (stage - 1) * 2 * 4) + step_scalars);
      };
      INFO(concat(schedule, " ZeRO-", stage));
      with_engine<Tower>(piped({.dp = 2, .pp = 2}, stage, 4, {schedule}), {}, body, 16, size, true);
    }
  }
}

TEST_CASE("frozen stages, and a stage with no parameters, train like one rank") {
  zp::EngineOptions options{.frozen = {"model.embed*", "model.pos*", "model.glob*", "*layers.0.*"}};
  const Run reference = run_llama({.options = options});
  options.pipeline = {.schedule = ScheduleKind::zero_bubble};
  check_agrees(run_llama({{.dp = 2, .pp = 4}, 3, 2, options}), reference);

  const auto batches = regression_batches({4, 6}, {4, 6}, 2);
  check_agrees(
      run_tower(piped({.dp = 2, .pp = 2}, 3, 2, {.split_after = {"layers.1"}}), batches, 2),
      run_tower({}, batches, 2));
}

}  // namespace test::pipeline_test
