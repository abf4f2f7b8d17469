#include "support/gpts.hpp"
#include "support/temp_folder.hpp"

namespace test::experts_test {

TEST_SUITE_BEGIN("variants");

namespace {

using Mixture = zp::Experts<zp::Linear>;

/// Each expert's output is its number, and the gate's logits are the input.
void make_transparent(Sharded& model, Index count) {
  Floats identity({count, count});
  for (Index e = 0; e < count; ++e) {
    identity[e * (count + 1)] = 1.0F;
    Floats number({count});
    number[e] = 1.0F;
    model.assign(concat("experts.", e, ".weight"), Floats({count, count}));
    model.assign(concat("experts.", e, ".bias"), number);
  }
  model.assign("gate.weight", identity);
}

/// The mean weight of each of two experts, in training, over many tokens that have these logits.
std::array<float, 2> mean_weights(zp::Gate gate, float first, float second) {
  Regression batch{Floats({40, 100, 2}), Floats({40, 100, 2})};
  for (Index i = 0; i < batch.x.size(); ++i) batch.x[i] = i % 2 == 0 ? first : second;
  std::array<float, 2> means{};
  const auto body = [&](auto&, auto& engine) {
    make_transparent(engine, 2);
    engine.step(batch, [](auto& model, auto& micro) { return zp::mean_loss(model(micro.x)); });
    means = {2 * engine.gradient("experts.0.bias")[0], 2 * engine.gradient("experts.1.bias")[0]};
  };
  with_engine<Mixture>({}, {}, body, Index{2}, zp::ExpertOptions{2, gate, {}, 0.0F}, Index{2},
                       Index{2}, zp::LinearOptions{.bias = true});
  return means;
}

}  // namespace

TEST_CASE("each gate agrees with PyTorch at every ep, and expert gradients do not double") {
  GptJob job = fixture_job("experts");
  const auto check_gate = [&](zp::Gate gate, Index top_k, float capacity) {
    const GptReference reference("experts_" + to_string(gate));
    job.config.experts = {4, gate, top_k, capacity, {}, false, 0.5F};
    std::vector<Layout> layouts = fixture_layouts(2);
    for (const int ep : {1, 2}) layouts.push_back({{.dp = 2, .ep = ep}, ep});
    layouts.push_back({{.dp = 8, .ep = 4}, 2, 2});  // three ranks have no rows
    for (const Layout& layout : layouts) {
      INFO(to_string(gate), " on ", layout.name());
      reference.check(run_gpt(layout, job));
    }
  };
  check_gate(zp::Gate::naive, 3, 0.0F);
  check_gate(zp::Gate::switch_top1, 1, 0.75F);
  job.plan = GptPlan::sequence;
  check_gate(zp::Gate::gshard, 2, 0.6F);
}

TEST_CASE("an expert or a rank that gets no token has a gradient of zero, whatever it had before") {
  const auto sent_to = [](Index first, Index second) {
    Regression batch{random_floats({2, 3, 4}, 1, 0.1F), random_floats({2, 3, 4}, 2)};
    for (Index token = 0; token < 6; ++token)
      batch.x[(4 * token) + (token < 3 ? first : second)] = 9.0F;
    return batch;
  };
  const auto run = [&](const Layout& layout) {
    const auto body = [&](auto& rank, auto& engine) {
      make_transparent(engine, 4);
      engine.step(my_share(sent_to(2, 3), rank), regression_loss);
      CHECK(norm(engine.gradient("experts.3.weight")) > 0.0);
      return train(rank, engine, std::vector{sent_to(0, 1)}, regression_loss);
    };
    return run_on<Mixture>(layout, {}, body, Index{4}, zp::ExpertOptions{4, zp::Gate::naive, 1},
                           Index{4}, Index{4}, zp::LinearOptions{.bias = true});
  };
  const Run reference = run({});
  for (const int ep : {1, 2}) {
    const Run spread = run({{.dp = 2, .ep = ep}, 3});
    check_agrees(spread, reference);
    CHECK(norm(spread.gradients.at("experts.1.weight")) > 0.0);
    CHECK(norm(spread.gradients.at("experts.2.weight")) +
              norm(spread.gradients.at("experts.3.bias")) ==
          0.0);
  }
}

TEST_CASE("in training, switch jitters its logits and gshard drops its second choice at random") {
  // A gap of 0.1 is crossed by the difference of two draws from [0.9, 1.1] one time in eight.
  const auto [kept, crossed] = mean_weights(zp::Gate::switch_top1, 0.1F, 0.0F);
  CHECK(crossed / 0.508 == doctest::Approx(0.125).scale(0).epsilon(0.12));
  CHECK(kept > crossed);
  // The second choice stays if twice its weight exceeds a uniform draw.
  const auto [first, second] = mean_weights(zp::Gate::gshard, 1.0F, 0.15F);
  CHECK(first == doctest::Approx(1.0));
  CHECK(second / 0.15 == doctest::Approx(0.3).scale(0).epsilon(0.08));
}

TEST_CASE("the share of choices that found their expert full is reported, in every layout") {
  // Each expert takes 2 of a row's 4 tokens. The rows send it 4, 3, 2 and 2, so 3 of 16 are
  // dropped.
  Regression batch{Floats({4, 4, 2}), Floats({4, 4, 2})};
  const std::string choices =
      "0000"
      "1101"
      "0101"
      "1100";
  for (Index token = 0; token < 16; ++token)
    batch.x[(2 * token) + choices[zp::detail::to_size(token)] - '0'] = 9.0F;
  const auto body = [&](auto& rank, auto& engine) {
    make_transparent(engine, 2);
    const zp::StepReport report = engine.step(my_share(batch, rank), [](auto& model, auto& micro) {
      const auto y = model(micro.x);
      return zp::with_balance(zp::mse(y, micro.y), y);
    });
    CHECK(report.averages().statistics().at("dropped") == 3.0F / 16);
  };
  for (const Layout& layout : {Layout{}, Layout{{.dp = 2, .cp = 2, .ep = 2}, 2, 2}}) {
    with_engine<Mixture>(layout, {}, body, Index{2}, zp::ExpertOptions{2, zp::Gate::naive, 1, 1.0F},
                         Index{2}, Index{2}, zp::LinearOptions{.bias = true});
  }
}

TEST_CASE("a rank holds only its own experts, and LAMB still takes norms of whole tensors") {
  GptJob job = fixture_job("experts");
  job.batches.push_back(job.batches[0]);
  job.optimizer = zp::Lamb{.lr = 0.01F, .epsilon = 1e-4F};
  const Run reference = run_gpt({}, job);
  job.after = [](Sharded& model) {
    const zp::ParameterRecord& last = model.parameter("transformer.h.0.mlp.experts.3.c_fc.weight");
    CHECK(last.held == (model.rank().index(zp::Axis::dp) % 2 == 1));
    CHECK(to_string(last.placement(zp::Axis::dp)) == "Stage<1>");
  };
  for (const zp::ZeroOptions& zero : {zp::ZeroOptions{}, {.shard_size = 2}, {.secondary_size = 2}})
    check_updates(run_gpt({{.dp = 4, .tp = 2, .cp = 2, .ep = 2}, 3, 1, {.zero = zero}}, job),
                  reference);
}

TEST_CASE("scalars have no dimensions as sums, as parameters and in checkpoints") {
  const TempFolder folder;
  const auto batches = regression_batches({3, 4, 5}, {3, 4, 5}, 2);
  const auto loss = [](auto& bag, auto& micro) {
    const auto split = zp::redistribute<zp::Shard<zp::feature>>(zp::scale(micro.x, bag["inner"]));
    const auto total =
        zp::redistribute<zp::Replicate>(zp::sum(split)) +
        (0.5F * zp::squared_distance(zp::scale(micro.x, bag["inner"]), zp::relu(micro.y)));
    CHECK(total.shape().dims() == 0);
    return zp::sum_loss(zp::scale(total, bag["outer"]), static_cast<float>(micro.x.shape()[0]));
  };
  const Bag::Items items{{"inner", {}, zp::Init::constant(2.0F)},
                         {"outer", {}, zp::Init::constant(3.0F)}};
  const auto body = [&](auto& rank, auto& engine) {
    Run run = train(rank, engine, batches, loss);
    zp::CheckpointSaver(rank, folder.path()).save(engine, {});
    return run;
  };
  const Run run = run_on<Bag>({{.dp = 2, .tp = 2, .cp = 2}, 3, 2}, {}, body, items);
  double total = 0.0;
  double slope = 0.0;
  for (Index i = 0; i < batches[0].x.size(); ++i) {
    const double x = batches[0].x[i];
    const double gap = (2 * x) - std::max(batches[0].y[i], 0.0F);
    total += (2 * x) + (gap * gap / 2);
    slope += x + (gap * x);
  }
  CHECK(run.losses[0] == doctest::Approx(total).epsilon(1e-5));
  CHECK(run.gradients.at("outer")[0] == doctest::Approx(total / 3).epsilon(1e-5));
  CHECK(run.gradients.at("inner")[0] == doctest::Approx(slope).epsilon(1e-5));
  const auto load = [&](auto&, auto& engine) {
    zp::load_checkpoint(engine, folder.path());
    CHECK(engine.weights("outer").shape().dims() == 0);
    CHECK(same_bits(all_weights(engine), run.final));
  };
  with_engine<Bag>({}, {}, load, items);
}

TEST_CASE("experts that do not fit the mesh are refused before training") {
  const GptJob job = fixture_job("experts");
  const auto error_on = [&](const Layout& layout, const GptJob& changed) {
    return error_of([&] { run_gpt(layout, changed); });
  };
  check_mentions(error_on({{.dp = 3, .ep = 3}}, job), {"4 experts", "ep=3", "h.0.mlp.experts"});
  check_mentions(error_on({{.dp = 3, .ep = 2}}, job), {"ep=2", "divides dp"});
  check_mentions(error_on({{.dp = 2, .ep = 2}}, fixture_job("gpt2")), {"no experts"});
  check_mentions(error_on({{.dp = 2, .ep = 2}, 0, 1, {.frozen = {"*.experts.3.*"}}}, job),
                 {"frozen", "experts.3.c_fc.weight"});
  GptJob dropping = job;
  dropping.lora = {.dropout = 0.1F};
  check_mentions(error_on({}, dropping), {"dropout", "inside an expert"});
}

}  // namespace test::experts_test
