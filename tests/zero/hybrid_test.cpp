#include "support/tower.hpp"

namespace test::hybrid_test {

using Kind = zp::Collective::Kind;
using zp::Use;

TEST_SUITE_BEGIN("zero");

namespace {

constexpr Index layers = 8, size = 16, psi = layers * size * size;

Layout on_four(int stage, const zp::ZeroOptions& zero) {
  return {{.dp = 4}, stage, 3, {.zero = zero}};
}

/// What rank 0 sends to these members in a warm step, in elements of whole units.
struct Observed {
  std::vector<Launch> launches;
  zp::MemoryUsage peak;

  Index moved(const std::vector<int>& members, Kind kind) const {
    std::vector<Launch> chosen = launches;
    std::erase_if(chosen, [&](const Launch& launch) { return launch.members != members; });
    return traffic(chosen, zp::Axis::dp, kind, "unit").elements *
           (kind == Kind::all_reduce ? 1 : std::ssize(members));
  }
};

Observed observe(const Layout& layout) {
  const Regression batch = regression_batches({3, size}, {3, size})[0];
  Observed seen;
  const auto body = [&](auto& rank, auto& engine) {
    engine.step(batch, regression_loss);
    auto launches = launches_of(rank, [&] { engine.step(batch, regression_loss); });
    for (Launch& launch : launches) {  // the subjects end with the engine
      for (zp::Collective& call : launch.calls) {
        call.subject = std::string_view(call.subject).starts_with("the unit") ? "unit" : "other";
      }
    }
    if (rank.index() == 0) seen = {launches, rank.memory().peak()};
  };
  with_engine<Tower>(layout, {}, body, layers, size);
  return seen;
}

}  // namespace

TEST_CASE("hybrid sharding and the secondary partition agree with one rank") {
  const auto batches = regression_batches({13, 7}, {13, 7}, 3);
  const Run reference = run_tower({}, batches, 3);
  for (const int stage : {1, 2, 3}) {
    for (const int shards : {1, 2, 3}) {
      check_agrees(run_tower({{.dp = 6}, stage, 2, {.zero = {.shard_size = shards}}}, batches, 3),
                   reference);
    }
  }
  check_agrees(
      run_tower({{.dp = 8}, 3, 2, {.zero = {.shard_size = 4, .secondary_size = 2}}}, batches, 3),
      reference);
}

TEST_CASE("hybrid sharding leaves its run once per step, with one shard of the gradients") {
  for (const int stage : {1, 2, 3}) {
    const Observed seen = observe(on_four(stage, {.shard_size = 2}));
    CHECK(seen.peak[Use::optimizer] == 8 * psi / 2);
    CHECK(seen.peak[Use::parameters] == 4 * psi / (stage == 3 ? 2 : 1));
    CHECK(seen.moved({0, 1}, Kind::reduce_scatter) == (stage == 1 ? 1 : 3) * psi);
    CHECK(seen.moved({0, 2}, Kind::all_reduce) == psi / 2);
    CHECK(seen.moved({0, 2}, Kind::all_gather) + seen.moved({0, 1, 2, 3}, Kind::all_gather) == 0);
  }
}

TEST_CASE("with a secondary partition, only a step's first gather of a unit leaves the run") {
  const Observed plain = observe(on_four(3, {}));
  const Observed seen = observe(on_four(3, {.secondary_size = 2}));
  CHECK(seen.moved({0, 1, 2, 3}, Kind::all_gather) == psi);
  CHECK(seen.moved({0, 1}, Kind::all_gather) == plain.moved({0, 1, 2, 3}, Kind::all_gather) - psi);
  CHECK(seen.peak[Use::optimizer] == 8 * psi / 4);
  CHECK(seen.peak[Use::parameters] == psi + (2 * psi));
}

TEST_CASE("a group size that does not fit is refused, with one that does") {
  const auto refusal = [](int stage, const zp::ZeroOptions& zero) {
    return error_of([&] { observe(on_four(stage, zero)); });
  };
  check_mentions(refusal(3, {.shard_size = 3}), {"shard_size is 3", "4 replicas", "as 2 does"});
  check_mentions(refusal(3, {.secondary_size = 3}), {"secondary_size is 3", "as 2 does"});
  check_mentions(refusal(3, {.shard_size = 2, .secondary_size = 4}),
                 {"secondary_size is 4", "as 2 does"});
  check_mentions(refusal(3, {.shard_size = 0}), {"shard_size is 0"});
  check_mentions(refusal(0, {.shard_size = 2}), {"stage 0 shards nothing"});
  check_mentions(refusal(2, {.secondary_size = 2}), {"is for stage 3"});
}

}  // namespace test::hybrid_test
