#include "support/llamas.hpp"
#include "support/tower.hpp"

namespace test::recompute_test {

using zp::Region;

TEST_SUITE_BEGIN("nn");

namespace {

template <class Inner>
struct Pair {
  Inner first, second;

  Pair(const zp::Scope& s, Index size)
      : first(s / "first", size, true), second(s / "second", size, true) {}
  auto operator()(const auto& x) const { return second(zp::dropout(first(x), 0.5F)); }
};

struct Thinned : Floor {
  using Floor::Floor;
  auto operator()(const auto& x, std::span<const float> rates) const {
    return zp::dropout(Floor::operator()(x), rates[0]);
  }
};

template <class Model>
Run run_pair(const Layout& layout) {
  const auto body = [](auto& rank, auto& engine) {
    return train(rank, engine, regression_batches({4, 6}, {4, 6}, 3), regression_loss);
  };
  return run_on<Model>(layout, {}, body, 6);
}

template <class LossFunction>
std::string tower_error(const zp::RecomputeOptions& recompute, const LossFunction& loss) {
  const auto body = [&](auto&, auto& engine) {
    engine.step(regression_batches({2, 4}, {2, 4})[0], loss);
  };
  return error_of(
      [&] { with_engine<Tower>({.options = {.recompute = recompute}}, {}, body, 2, 4); });
}

}  // namespace

TEST_CASE("with dropout at one half, recomputing changes no bit") {
  LlamaJob job;
  job.config.attention_dropout = job.config.residual_dropout = 0.5F;
  for (const bool sequence_parallel : {false, true}) {
    job.sequence_parallel = sequence_parallel;
    for (const Layout& plain : {Layout{{.tp = 2}, 0, 2}, Layout{{.dp = 2, .tp = 2}, 3, 2}}) {
      const Run reference = run_llama(plain, job);
      for (const Region region : {Region::full, Region::full_attn, Region::core_attn}) {
        Layout layout = plain;
        layout.options.recompute.region = region;
        INFO(concat(layout.name(), " ", region));
        CHECK(run_llama(layout, job).same_bits_as(reference));
      }
    }
  }
}

TEST_CASE("each region frees more than the one before, and an exempt layer keeps its share") {
  LlamaJob job{.batches = text_batches({4, 16}, 23, 1)};
  job.config.layers = 12;
  const auto peak = [&](const zp::RecomputeOptions& recompute) {
    Index bytes = 0;
    const auto body = [&](auto& rank, auto& engine) {
      engine.step(job.batches[0], text_loss);
      bytes = rank.memory().peak()[zp::Use::activations];
    };
    with_engine<SplitLlama>({.options = {.recompute = recompute}}, {}, body, job.config);
    return bytes;
  };
  const Index none = peak({});
  CHECK(peak({Region::core_attn}) < none);
  CHECK(peak({Region::full_attn}) < none * 6 / 10);
  CHECK(peak({Region::full}) < none / 5);
  CHECK(peak({Region::full, {"*.0", "*.1", "*.2"}}) > peak({Region::full}) + (none / 6));
  CHECK(peak({Region::full, {"*"}}) == none);
}

TEST_CASE("the wrapper recomputes any layer, also inside another") {
  for (const int stage : {1, 3}) {
    const Layout layout{{.dp = 2, .tp = 2}, stage, 2};
    CHECK(run_pair<zp::Recomputed<Pair<zp::Recomputed<Floor>>>>(layout).same_bits_as(
        run_pair<Pair<Floor>>(layout)));
  }
}

TEST_CASE("a policy fixes the region and the schedule") {
  using Policy = zp::Policy<zp::Interleaved<3>, zp::Recompute<>, zp::Accumulate<2>>;
  const Regression batch = regression_batches({2, 4}, {2, 4})[0];
  const auto run = [&](const zp::EngineOptions& options) {
    zp::launch<zp::Cpu>({.pp = 2}, [&](auto& rank) {
      auto engine = zp::parallelize<Policy, Tower>(rank, {}, options, 6, 4);
      CHECK(engine.parameter("layers.4.linear.weight").chunks == std::vector{4});
      int runs = 0;
      engine.step(batch, [&](auto& tower, auto& micro) {
        const auto counted = [&runs](const auto& x) {
          runs += x.context().computes() ? 1 : 0;
          return zp::silu(x);
        };
        return zp::mean_loss(zp::recompute(counted, tower(micro.x)));
      });
      CHECK(runs == (rank.index() == 1 ? 4 : 0));
    });
  };
  run({});
  check_mentions(error_of([&] { run({.recompute = {Region::core_attn}}); }), {"fixes it at full"});
  check_mentions(error_of([&] { run({.pipeline = {zp::ScheduleKind::gpipe}}); }),
                 {"fixes it at interleaved"});
}

TEST_CASE("what cannot be recomputed is refused") {
  check_mentions(tower_error({Region::full_attn}, regression_loss), {"full_attn", "recompute_if"});
  check_mentions(tower_error({Region::full, {"layer.0"}}, regression_loss),
                 {"layer.0", "matches no block", "layers.1"});
  check_mentions(
      error_of([] { run_pair<Pair<Floor>>({.options = {.recompute = {Region::full}}}); }),
      {"the model has none"});
  const auto by_index = [](auto& tower, auto& micro) {
    return zp::mean_loss(tower.layers[0](micro.x));
  };
  check_mentions(tower_error({Region::full}, by_index), {"no such region", "blocks.run"});
  const auto borrow = [](auto&, auto& engine) {
    engine.step(regression_batches({2, 4}, {2, 4})[0], [](auto& blocks, auto& micro) {
      const std::vector rates{0.5F};
      return zp::mean_loss(blocks(micro.x, std::span(rates)));
    });
  };
  check_mentions(error_of([&] {
                   with_engine<zp::Blocks<Thinned>>({.options = {.recompute = {Region::full}}}, {},
                                                    borrow, 2, 4, false);
                 }),
                 {"cannot be recomputed", "spans"});
  const auto leak = [](auto& tower, auto& micro) {
    std::optional<decltype(tower(micro.x))> inside;
    zp::recompute([&](const auto& x) { return zp::silu(inside.emplace(tower(x))); }, micro.x);
    return zp::mean_loss(*inside);
  };
  check_mentions(tower_error({}, leak), {"used outside it"});
}

}  // namespace test::recompute_test
