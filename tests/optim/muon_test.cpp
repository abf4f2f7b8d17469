// Muon against PyTorch's, from tests/fixtures/make_muon_fixtures.py.

#include <numbers>

#include "optim/references.hpp"
#include "support/dry_runs.hpp"
#include "support/tower.hpp"

namespace test::muon_test {

TEST_SUITE_BEGIN("optim");

namespace {

constexpr Index size = 6, inner = 12;

struct GatedFloor {
  zp::Parallel<zp::ColWise, zp::FusedLinear<2>> up;
  zp::Parallel<zp::RowWise, zp::Linear> down;

  explicit GatedFloor(const zp::Scope& s)
      : up(s / "up", size, inner, {.bias = true}), down(s / "down", inner, size, {.bias = true}) {}
  auto operator()(const auto& x) const {
    const auto [gate, value] = up(x);
    return x + down(zp::swiglu(gate, value));
  }
};

struct GatedTower {
  zp::Blocks<GatedFloor> layers;
  zp::Linear head;

  explicit GatedTower(const zp::Scope& s)
      : layers(s / "layers", 2), head(s / "head", size, size, {.bias = true}) {}
  auto operator()(const auto& x) const { return head(layers(x)); }
};

const zp::Safetensors& recorded() {
  static const zp::Safetensors file(ZEROPAR_FIXTURES "/muon.safetensors");
  return file;
}

Run run_muon(const Layout& layout, const zp::Muon& muon) {
  return run_on<GatedTower>(layout, muon, [](auto& rank, auto& engine) {
    engine.load(recorded());
    return train(rank, engine, recorded_batches(recorded()), regression_loss);
  });
}

/// Each parameter moves as in PyTorch, to `tolerance` of how far it moved.
void check_against(const std::string& name, const zp::Muon& muon, double tolerance) {
  for (const Layout& layout : std::initializer_list<Layout>{
           {},
           {{.dp = 3}, 0},
           {{.dp = 4}, 1, 2},
           {{.tp = 2}, 0},
           {{.dp = 3, .tp = 2}, 2, 1, {.zero = {.sub_group = 1}}},
           {{.dp = 4, .tp = 3}, 3, 1, {.zero = {.shard_size = 2}}},
           {{.dp = 2, .tp = 2, .pp = 2}, 3, 2, {.loss_scale = zp::fixed_loss_scale(256.0F)}}}) {
    INFO(name, " on ", layout.name());
    const Run run = run_muon(layout, muon);
    for (const auto& entry : run.final) {
      CAPTURE(entry.first);
      const Floats wanted = reference(concat(name, "/", entry.first), recorded());
      CHECK(distance(entry.second, wanted) <=
            tolerance * distance(wanted, run.initial.at(entry.first)));
    }
  }
}

const zp::Muon usual{.lr = 0.02F, .epsilon = 1e-2F, .weight_decay = 0.3F};

}  // namespace

TEST_CASE("Muon trains as PyTorch's does, with AdamW for the rest and a fused weight in parts") {
  check_against("fp32", usual, 1e-4);
  zp::Muon plain = usual;
  plain.momentum = 0.8F;
  plain.nesterov = false;
  plain.steps = 3;
  plain.scaling = zp::Muon::Scaling::original;
  check_against("plain", plain, 1e-4);
}

TEST_CASE("Muon in bf16 is as near to PyTorch's as that is to its own result in fp32") {
  zp::Muon narrow = usual;
  narrow.dtype = zp::DType::bf16;
  double own = 0.0;
  for (const auto& [name, start] : run_muon({}, usual).initial) {
    const Floats wanted = reference("bf16/" + name, recorded());
    own = std::max(
        own, distance(reference("fp32/" + name, recorded()), wanted) / distance(wanted, start));
  }
  check_against("bf16", narrow, std::numbers::sqrt2 * own);  // Both sides round.
  CHECK(!same_bits(run_muon({}, narrow).final, run_muon({}, usual).final));
}

TEST_CASE("a group chooses its rule, and Muon refuses what is no matrix") {
  zp::Muon muon = usual;
  muon.groups = {{.pattern = "layers.*", .rule = zp::GroupRule::adamw}};
  const auto body = [](auto& rank, auto& engine) {
    engine.load(recorded());
    return train(rank, engine, recorded_batches(recorded()), regression_loss);
  };
  zp::AdamW adamw{.lr = 0.02F, .epsilon = 1e-2F, .weight_decay = 0.3F};
  check_mentions(error_of([&] { run_muon({}, muon); }), {"no matrix"});
  muon.groups = {{.pattern = "layers.*", .rule = zp::GroupRule::adamw},
                 {.pattern = "head.weight", .lr_multiplier = 0.0F, .rule = zp::GroupRule::muon}};
  adamw.groups = {{.pattern = "head.weight", .lr_multiplier = 0.0F}};
  CHECK(same_bits(run_muon({}, muon).final, run_on<GatedTower>({}, adamw, body).final));
  muon.groups = {{.pattern = "head.*", .rule = zp::GroupRule::muon}};
  check_mentions(error_of([&] { run_muon({}, muon); }), {"head.bias", "Muon"});
}

TEST_CASE("each matrix has one owner, and equal matrices are spread evenly over the ranks") {
  for (const Layout& layout : {Layout{{.dp = 4}, 0}, Layout{{.dp = 2, .tp = 2}, 3}}) {
    const auto operations = [&](int steps) {
      const auto body = [&](zp::Rank<zp::Meta>& rank) {
        auto engine = zp::parallelize<AnyLayout<>, Tower>(rank, zp::Muon{.steps = steps},
                                                          layout.engine_options(), 8, 64);
        engine.step(Regression{Floats({1, 64}), Floats({1, 64})}, regression_loss);
      };
      return zp::dry_run(layout.mesh, {.ranks = zp::DryRunOptions::Ranks::all}, body).ranks;
    };
    const auto with = operations(5), without = operations(0);
    REQUIRE(with.size() == 4);
    for (std::size_t r = 0; r < with.size(); ++r)  // two matrices, five steps and three products
      CHECK(with[r].flops - without[r].flops == 2.0 * 5 * 3 * 2 * 64 * 64 * 64);
  }
}

}  // namespace test::muon_test
