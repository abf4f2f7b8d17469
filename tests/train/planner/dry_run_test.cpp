#include "support/drawn_layouts.hpp"
#include "support/dry_runs.hpp"
#include "support/llamas.hpp"
#include "support/temp_folder.hpp"
#include "support/tower.hpp"

namespace test::dry_run_test {

TEST_SUITE_BEGIN("planner");

namespace {

using Ranks = zp::DryRunOptions::Ranks;
using Rank = zp::Rank<zp::Meta>;

}  // namespace

TEST_CASE("a dry run gives every rank's peak to the byte, and its collectives, on random layouts") {
  zp::LlamaConfig config = LlamaJob{}.config;
  config.layers = drawn_layers;
  for (unsigned seed = 0; seed < layouts_to_draw(40); ++seed) {
    Drawn drawn = draw(seed);
    INFO("seed ", seed, ": ", drawn.layout.name());
    config.end_of_document = drawn.documents ? std::optional<zp::Token>(9) : std::nullopt;
    drawn.layout.options.zero.offload_optimizer = drawn.layout.stage == 2;  // which the CPU ignores
    const TempFolder disk;
    if (seed % 3 == 0) drawn.layout = on_disk(drawn.layout, disk.path());
    if (seed % 5 == 0) drawn.layout.options.zero.state_dtype = zp::DType::bf16;
    const auto check = [&]<class Model, class Precision>() {
      check_predicted(predict<Model, Precision>(drawn.layout, config, true),
                      observe<Model, Precision, zp::Cpu>(drawn.layout, config));
    };
    drawn.sequence_parallel ? check.operator()<zp::Llama<zp::LlamaSequenceParallel>, zp::Bf16>()
                            : check.operator()<SplitLlama, zp::Fp32>();
  }
}

TEST_CASE("under Muon, whose owners differ, the first rank of a stage stands for the fullest") {
  zp::LlamaConfig config = LlamaJob{}.config;
  config.layers = drawn_layers;
  for (unsigned seed = 0; seed < layouts_to_draw(12); ++seed) {
    const Layout layout = draw(seed).layout;
    INFO("seed ", seed, ": ", layout.name());
    const auto peak = [&](Ranks ranks) {
      const zp::DryRun run = zp::dry_run(layout.mesh, {ranks}, [&](Rank& rank) {
        take_steps<SplitLlama, zp::Fp32>(rank, layout, config, 2, [] {}, zp::Muon{});
      });
      return run.fullest().peak.total;
    };
    CHECK(peak(Ranks::stages) == peak(Ranks::all));
  }
}

TEST_CASE("experts with a capacity are exact, and those without get an upper bound") {
  using Gpt = zp::Gpt<zp::GptTensorParallel>;
  zp::GptConfig config{.vocabulary = 13,
                       .hidden = 8,
                       .layers = 2,
                       .heads = 2,
                       .max_positions = 8,
                       .init_deviation = 0.3F,
                       .experts = {.count = 4}};
  const Layout layout{{.dp = 2, .tp = 2, .ep = 2}, 2, 2};
  check_predicted(predict<Gpt, zp::Fp32>(layout, config, true),
                  observe<Gpt, zp::Fp32, zp::Cpu>(layout, config));
  config.experts.capacity = 0.0F;
  const zp::DryRun bound = predict<Gpt, zp::Fp32>(layout, config, true);
  CHECK(bound.fullest().upper_bound);
  for (const Observed& real : observe<Gpt, zp::Fp32, zp::Cpu>(layout, config))
    CHECK(real.peak.total <= bound.fullest().peak.total);
}

// Rajbhandari et al., arXiv 1910.02054, figure 1.
TEST_CASE("7.5 billion parameters on 64 ranks take what the ZeRO paper says") {
  const std::array gigabytes{120.0, 31.4, 16.6, 1.9};
  for (int stage = 0; stage <= 3; ++stage) {
    const Layout layout{{.dp = 64}, stage, 1, {.zero = {.gradient_dtype = zp::DType::bf16}}};
    const zp::RankRun run =
        zp::dry_run(layout.mesh, {}, [&](Rank& rank) {
          auto engine = zp::parallelize<AnyLayout<zp::Bf16>, Tower>(
              rank, zp::AdamW{}, layout.engine_options(), 75, 10'000);
          engine.step(Regression{Floats({2, 10'000}), Floats({2, 10'000})}, regression_loss);
        }).fullest();
    const Index state =
        run.peak[zp::Use::parameters] + run.peak[zp::Use::gradients] + run.peak[zp::Use::optimizer];
    CHECK(std::round(static_cast<double>(state) / 1e8) ==
          std::round(10 * gigabytes[zp::detail::to_size(stage)]));
    CHECK(run.flops == (6.0 * 2 * 7.5e9) - (2.0 * 2 * 1e8));  // the input gets no gradient
  }
}

TEST_CASE("offloading moves its bytes to the account of the host or the disk") {
  const auto run_with = [](unsigned kinds, bool to_disk = false) {
    Layout layout = on_disk({{}, 3}, "unused", kinds);
    if (!to_disk) layout.options.zero.offload_paths = {};
    return zp::dry_run({.dp = 4}, {},
                       [&](Rank& rank) {
                         auto engine = zp::parallelize<AnyLayout<zp::Bf16>, Tower>(
                             rank, zp::AdamW{}, layout.engine_options(), 4, 4096);
                         engine.step(Regression{Floats({1, 4096}), Floats({1, 4096})},
                                     regression_loss);
                       })
        .fullest();
  };
  const zp::RankRun kept = run_with(0), moved = run_with(7), stored = run_with(7, true);
  CHECK(kept.on_host.total == 0);
  CHECK(moved.on_disk.total == 0);
  for (const zp::Use use : {zp::Use::parameters, zp::Use::optimizer}) {
    CHECK(moved.on_host[use] == kept.peak[use]);
    CHECK(moved.peak[use] == 0);
    CHECK(stored.on_disk[use] == kept.peak[use]);
    CHECK(stored.on_host[use] == 0);
  }
  CHECK(moved.on_host[zp::Use::gradients] == 4 * 4096 * 4096);  // fp32, for a quarter of 4 layers
  CHECK(stored.on_disk[zp::Use::gradients] == 4 * 4096 * 4096);
}

TEST_CASE("an error that all ranks would share is not lost") {
  const auto body = [](Rank& rank) { rank.all_or_none("a test", [] { throw zp::Error("mine"); }); };
  CHECK(error_of([&] { zp::dry_run({.dp = 2}, {}, body); }) == "mine");
}

TEST_CASE("a deadlock or a mismatch among 1,024 ranks is found without them") {
  const zp::Mesh mesh{.dp = 64, .tp = 4, .pp = 4};
  const auto error_with = [&](const std::function<void(Rank&)>& body) {
    return error_of([&] { zp::dry_run(mesh, {Ranks::all}, body); });
  };
  const auto sum = [](Rank& rank, zp::Axis axis, Index count = 1) {
    rank.communicate(axis, {zp::Collective::Kind::all_reduce, nullptr, nullptr, count, {}, "mine"});
  };
  CHECK(error_with([&](Rank& rank) {
          auto engine = zp::parallelize<AnyLayout<>, Tower>(
              rank, zp::AdamW{}, Layout{{}, 3, 2}.engine_options(), 4, 8);
          engine.step(Regression{Floats({2, 8}), Floats({2, 8})}, regression_loss);
        }) == "");
  check_mentions(
      error_with([&](Rank& rank) { sum(rank, zp::Axis::dp, rank.index() == 517 ? 2 : 1); }),
      {"would fail", "rank 517 issues all-reduce of 2"});
  check_mentions(error_with([&](Rank& rank) {
                   if (rank.index() != 517) sum(rank, zp::Axis::tp);
                 }),
                 {"would hang", "for rank 517, which has ended"});
  check_mentions(error_with([&](Rank& rank) {
                   const bool swapped = rank.index() == 512 || rank.index() == 517;
                   sum(rank, swapped ? zp::Axis::tp : zp::Axis::dp);
                   sum(rank, swapped ? zp::Axis::dp : zp::Axis::tp);
                 }),
                 {"would hang", "for rank 517, which waits on tp"});
  // Neighbours that both send first.
  check_mentions(
      error_with([&](Rank& rank) {
        for (const auto kind : {zp::Collective::Kind::send, zp::Collective::Kind::receive})
          rank.communicate(zp::Axis::pp,
                           {kind, nullptr, nullptr, 1, {}, "mine", rank.index(zp::Axis::pp) ^ 1});
      }),
      {"would hang", "rank 0 waits on pp in send", "for rank 256"});
}

TEST_CASE("with a segment for each large activation, as on a GPU, the pool stops growing") {
  const zp::LlamaConfig config{
      .vocabulary = 2000, .hidden = 64, .intermediate = 900, .layers = 3, .heads = 4};
  const Text batch = text_batches({4, 160}, config.vocabulary)[0];
  const Layout layout{{.dp = 2}, 3, 2};
  zp::dry_run(layout.mesh, {}, [&](Rank& rank) {
    auto engine = zp::parallelize<AnyLayout<>, SplitLlama>(rank, zp::AdamW{},
                                                           layout.engine_options(), config);
    std::vector<Index> segments;
    for (int step = 0; step < 4; ++step) {
      engine.step(batch, text_loss);
      segments.push_back(rank.memory().system_allocations());
    }
    CHECK(rank.memory().peak()[zp::Use::activations] > 8 << 20);
    CHECK(segments[3] == segments[1]);
  });
}

}  // namespace test::dry_run_test
