// State on a disk, and moments in bf16.

#include <sys/resource.h>

#include <csignal>

#include "support/temp_folder.hpp"
#include "support/tower.hpp"

namespace test::tiers_test {

TEST_SUITE_BEGIN("zero");

namespace {

constexpr Index width = 75;  // A layer is several windows of a disk block, and ends inside one.

template <class Precision = zp::Fp32>
Run run_with(const Layout& layout, const zp::AnyOptimizer& optimizer, Index rows = 4,
             Index layers = 3) {
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, regression_batches({rows, width}, {rows, width}, 3),
                 regression_loss);
  };
  return run_on<Tower, Precision>(layout, optimizer, body, layers, width, true);
}

}  // namespace

TEST_CASE("any state on a disk gives the bits of that state in memory, and leaves no file") {
  const TempFolder folder;
  const std::array<zp::AnyOptimizer, 4> optimizers{zp::AdamW{}, zp::Lamb{}, zp::Muon{}, zp::Sgd{}};
  unsigned turn = 0;
  for (Layout layout : {Layout{{}, 3}, Layout{{.dp = 2}, 1, 2}, Layout{{.dp = 2}, 2, 2},
                        Layout{{.dp = 2, .tp = 3}, 3, 2}, Layout{{.pp = 3}, 3, 2}}) {
    layout.options.clip = 0.1F;
    layout.options.zero.sub_group = 2048;
    for (unsigned kinds = 1; kinds < 8; ++kinds, ++turn) {
      INFO(layout.name(), ", kinds ", kinds);
      layout.options.zero.state_dtype = turn % 3 == 0 ? zp::DType::bf16 : zp::DType::fp32;
      const zp::AnyOptimizer& optimizer = optimizers[turn % optimizers.size()];
      const auto run = turn % 5 < 2 ? &run_with<zp::Bf16> : &run_with<zp::Fp32>;
      CHECK(run(on_disk(layout, folder.path(), kinds), optimizer, 4, 3)
                .same_bits_as(run(layout, optimizer, 4, 3)));
    }
  }
  CHECK(std::filesystem::is_empty(folder.path()));
}

TEST_CASE("state on a disk takes no memory, and two jobs can share its folder") {
  const TempFolder folder;
  const Layout layout = on_disk({{}, 3}, folder.path());
  const Run alone = run_with(layout, zp::AdamW{});
  const auto body = [&](auto& rank, auto& engine) {
    engine.step(regression_batches({4, width}, {4, width})[0], regression_loss);
    const Named before = all_weights(engine);
    CHECK(std::filesystem::is_empty(folder.path()));  // A job that is killed now leaves nothing.
    CHECK(run_with(layout, zp::AdamW{}).same_bits_as(alone));
    CHECK(same_bits(all_weights(engine), before));
    CHECK(rank.memory().peak()[zp::Use::optimizer] == 0);
  };
  with_engine<Tower>(layout, zp::AdamW{}, body, 3, width, true);
}

TEST_CASE("a disk that is full, fails or cannot be written is an error that names the file") {
  const TempFolder folder;
  const std::string file = folder.path() + "/zeropar-offload-";
  check_mentions(error_of([&] { run_with(on_disk({{}, 1}, folder.write("a", "")), zp::AdamW{}); }),
                 {"cannot create", "/a/zeropar-offload-"});

  rlimit usual{};
  REQUIRE(getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const rlimit small{8192, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const Layout layout = on_disk({{.dp = 2}, 3}, folder.path());
  const std::string midway = error_of([&] {
    const auto body = [&](auto& rank, auto& engine) {
      setrlimit(RLIMIT_FSIZE, &small);
      train(rank, engine, regression_batches({4, width}, {4, width}), regression_loss);
    };
    with_engine<Tower>(on_disk({{}, 1}, folder.path()), zp::AdamW{}, body, 3, width, true);
  });
  setrlimit(RLIMIT_FSIZE, &usual);
  // The master weights are in memory here, so only the engine knows that half of them have moved.
  std::string afterwards;
  const auto survive = [&](auto& rank, auto& engine) {
    setrlimit(RLIMIT_FSIZE, &small);
    error_of(
        [&] { train(rank, engine, regression_batches({4, width}, {4, width}), regression_loss); });
    afterwards = error_of([&] { all_weights(engine); });
  };
  with_engine<Tower, zp::Bf16>(on_disk({{}, 3}, folder.path(), 4), zp::AdamW{}, survive, 3, width,
                               true);
  const std::string at_start = error_of([&] { run_with(layout, zp::AdamW{}); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  check_mentions(midway, {"cannot write", file});
  check_mentions(afterwards, {"failed halfway"});
  check_mentions(at_start, {"cannot reserve", file});
}

TEST_CASE("bf16 moments are rounded alike in every layout") {
  // With one row and one layer, every layout has the same gradients to the bit.
  const auto run = [](Layout layout, zp::DType dtype) {
    layout.options.zero.state_dtype = dtype;
    return run_with(layout, zp::AdamW{}, 1, 1);
  };
  const Run reference = run({}, zp::DType::bf16);
  const double rounding = distance(run({}, zp::DType::fp32).final.at("layers.0.linear.weight"),
                                   reference.final.at("layers.0.linear.weight"));
  CHECK(rounding > 0.0);
  for (const Layout& layout : {Layout{{.dp = 3}, 1}, Layout{{.dp = 2, .tp = 3}, 3}}) {
    CHECK(distance(run(layout, zp::DType::bf16).final.at("layers.0.linear.weight"),
                   reference.final.at("layers.0.linear.weight")) < 0.1 * rounding);
  }
}

TEST_CASE("stochastic rounding keeps the mean of changes that nearest rounding would lose") {
  constexpr Index count = 4096;
  std::vector<float> values(count, 1.0F);
  std::vector<zp::BFloat16> stored(count);
  zp::detail::kernels::StepState step{};
  const zp::detail::kernels::RoundStochastically round{
      {}, stored.data(), values.data(), count, 0, {count, count, 0}, 5, &step};
  for (; step.applied_updates < 200; ++step.applied_updates) {
    for (Index i = 0; i < count; ++i) {
      values[zp::detail::to_size(i)] *= 0.999F;
      round(i);
      values[zp::detail::to_size(i)] = zp::to_float(stored[zp::detail::to_size(i)]);
    }
  }
  CHECK(std::reduce(values.begin(), values.end(), 0.0) / count ==
        doctest::Approx(std::pow(0.999, 200)).epsilon(1e-3));
}

}  // namespace test::tiers_test
