#include "support/llamas.hpp"

namespace test::context_test {

using Kind = zp::Collective::Kind;
using zp::ContextMode;

TEST_SUITE_BEGIN("ops");

namespace {

Layout over_cp(int cp, ContextMode mode, int tp = 1) {
  return {{.tp = tp, .cp = cp}, 0, 1, {.context = mode}};
}

Run attend(const Layout& layout, const zp::Shape& shape, bool causal,
           std::vector<Launch>* seen = nullptr) {
  const auto loss = [&](auto& bag, auto& micro) {
    const auto q = zp::rotary(zp::linear(micro.x, bag["q"]), {.head_size = 2});
    const auto k = zp::linear(micro.x, bag["k"]);
    const auto v = zp::linear(micro.x, bag["v"]);
    const auto y = zp::attention(q, k, v, {.head_size = 2, .causal = causal, .dropout = 0.3F});
    return zp::mse(y, micro.y) + zp::sum_loss(y, 50.0F) + zp::mean_loss(q);
  };
  const auto body = [&](auto& rank, auto& engine) {
    Run run;
    const auto launches = launches_of(
        rank, [&] { run = train(rank, engine, regression_batches(shape, shape, 2), loss); });
    if (seen != nullptr && rank.index() == 0) *seen = launches;
    return run;
  };
  const zp::Init init = zp::Init::normal(0.3F);
  return run_on<Bag>(layout, {}, body,
                     Bag::Items{{"q", {12, 12}, init}, {"k", {6, 12}, init}, {"v", {6, 12}, init}});
}

}  // namespace

TEST_CASE("both kinds of context parallelism agree with one rank, causal or not") {
  for (const bool causal : {true, false}) {
    for (const Index rows : {1, 3}) {
      const Run reference = attend({}, {rows, 24, 12}, causal);
      for (const Layout& layout :
           {over_cp(2, ContextMode::ring), over_cp(3, ContextMode::ring),
            over_cp(4, ContextMode::ring), over_cp(3, ContextMode::all_to_all)}) {
        INFO(layout.name());
        check_agrees(attend(layout, {rows, 24, 12}, causal), reference);
      }
    }
  }
}

TEST_CASE("the ring moves only keys, values and their gradients, beside the computation") {
  std::vector<Launch> seen;
  attend(over_cp(4, ContextMode::ring), {1, 24, 12}, true, &seen);
  constexpr Index keys_and_values = Index{2} * 6 * 6, steps = 2;
  CHECK(traffic(seen, zp::Axis::cp, Kind::send, "keys").elements ==
        steps * 2 * 3 * keys_and_values);
  CHECK(traffic(seen, zp::Axis::cp, Kind::send, "their").elements == steps * 4 * keys_and_values);
  for (const Launch& launch : seen) {
    if (launch.calls[0].is_transfer()) CHECK(launch.on_side_stream);
  }
}

TEST_CASE("in a ring every rank has the same causal work") {
  for (int rank = 0; rank < 4; ++rank) {
    const auto positions = zp::detail::SequenceSplit{{.cp = 4}, rank}.positions(32);
    Index visible = 0;
    for (Index i = 0; i < 8; ++i) visible += positions.global(i) + 1;
    CHECK(visible == 32 * 33 / 2 / 4);
  }
}

TEST_CASE("eight tokens have exactly seven targets at any cp") {
  Text batch{random_tokens({1, 8}, 23, 0), Tokens({1, 8}), Floats({1, 8}, std::vector(8, 1.0F))};
  for (Index i = 0; i < 8; ++i) batch.y[i] = i < 7 ? batch.x[i + 1] : zp::ignored_label;
  const LlamaJob job{.batches = {batch}};
  const Run reference = run_llama({}, job);
  for (const ContextMode mode : {ContextMode::ring, ContextMode::all_to_all}) {
    for (const int cp : {2, 4}) {
      check_agrees(run_llama(over_cp(cp, mode), job), reference);
      const auto body = [&](auto&, auto& engine) {
        CHECK(engine.step(batch, text_loss).weight() == 7);
      };
      with_engine<SplitLlama>(over_cp(cp, mode), {}, body, job.config);
    }
  }
}

TEST_CASE("positions serve as labels too, which are counted ahead of the step") {
  const auto loss = [](auto& llama, auto& micro) {
    return zp::cross_entropy(llama(micro.x), zp::positions(micro.x));
  };
  const LlamaJob job;
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, job.batches, loss);
  };
  check_agrees(run_on<SplitLlama>({{.pp = 2, .cp = 2}, 0, 2}, steady_adamw, body, job.config),
               run_on<SplitLlama>({}, steady_adamw, body, job.config));
}

TEST_CASE("what cp cannot split is refused, with a layout that would work") {
  const auto refusal = [](const Layout& layout, Index length) {
    return error_of([&] { run_llama(layout, {.batches = text_batches({1, length}, 23, 1)}); });
  };
  check_mentions(refusal(over_cp(4, ContextMode::ring), 12),
                 {"sequence of 12", "8 equal pieces", "length of 16", "dp=2,tp=1,cp=2"});
  check_mentions(refusal(over_cp(8, ContextMode::all_to_all, 2), 8),
                 {"4 query heads", "cp=8", "use the ring", "dp=2,tp=2,cp=4"});
  check_mentions(refusal(over_cp(1, ContextMode::ring, 6), 8), {"8 heads", "dp=3,tp=2"});
  check_mentions(refusal(over_cp(2, ContextMode::ring), 20), {"has 16 positions", "has 20"});

  const auto mixes_positions = [](auto&, auto& engine) {
    engine.step(regression_batches({2, 4}, {2, 4})[0], regression_loss);
  };
  check_mentions(error_of([&] { with_engine<zp::Linear>({{.cp = 2}}, {}, mixes_positions, 4, 4); }),
                 {"weight works across dimension 1", "cp=2"});
}

}  // namespace test::context_test
