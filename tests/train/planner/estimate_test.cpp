// Estimates on machines so simple that the right answer is known, and the search against brute
// force.

#include "support/temp_folder.hpp"
#include "support/tower.hpp"
#include "zeropar/planner.hpp"

namespace test::estimate_test {

TEST_SUITE_BEGIN("planner");

namespace {

constexpr Index size = 1000, layers = 8;

/// Only matrix products take time: one row's through one layer takes a second.
zp::Hardware products_only() {
  constexpr double endless = 1e25;
  return {.name = "toy",
          .memory = endless,
          .products16 = endless,
          .products32 = 2.0 * size * size,
          .attention16 = endless,
          .attention32 = endless,
          .exponentials = endless,
          .memory_bandwidth = endless,
          .ranks_per_host = 4,
          .link_bandwidth = endless,
          .network_bandwidth = endless,
          .copy_bandwidth = endless,
          .host_bandwidth = endless};
}

void train_tower(zp::Rank<zp::Meta>& rank, const zp::LayoutChoice& choice) {
  auto engine =
      zp::parallelize<AnyLayout<>, Tower>(rank, zp::AdamW{}, choice.applied_to({}), layers, size);
  const Floats rows({choice.micro_batch * choice.micro_batches, 2, size});
  for (int step = 0; step < 2; ++step) engine.step(Regression{rows, rows}, regression_loss);
}

zp::DryRun dry(const zp::LayoutChoice& choice) {
  return zp::dry_run(choice.mesh, {}, [&](auto& rank) { train_tower(rank, choice); });
}

}  // namespace

TEST_CASE("a pipeline's estimate has the idle time of its formula") {
  // A sample is two rows, and the first layer's input needs no gradient.
  CHECK(zp::estimate(dry({.micro_batches = 8}), products_only()).seconds ==
        doctest::Approx(8.0 * 2 * ((3 * layers) - 1)));
  const zp::Estimate piped =
      zp::estimate(dry({{.pp = 4}, 0, 1, 8, {}, zp::ScheduleKind::gpipe}), products_only());
  const double stage = 2.0 * 3 * layers / 4;
  CHECK(piped.seconds == doctest::Approx(((8 + 3) * stage) - 2));
  CHECK(piped.idle == doctest::Approx(1 - (8 * 2 * ((3.0 * layers) - 1) / 4 / piped.seconds)));
  CHECK(zp::estimate(dry({{.pp = 4}, 0, 1, 8, {}, zp::ScheduleKind::zero_bubble}), products_only())
            .seconds < 0.9 * piped.seconds);
}

TEST_CASE("reductions hide behind backward but for the last, and are slower between hosts") {
  const double alone = zp::estimate(dry({}), products_only()).seconds;
  zp::Hardware hardware = products_only();
  hardware.link_bandwidth = 4.0 * size * size;  // two ranks all-reduce one layer in a second
  const auto extra = [&] { return zp::estimate(dry({{.dp = 2}}), hardware).seconds - alone; };
  CHECK(extra() == doctest::Approx(1).epsilon(0.01));
  hardware.is_cpu = true;
  CHECK(extra() == doctest::Approx(layers).epsilon(0.01));
  hardware.ranks_per_host = 1;
  hardware.network_bandwidth = hardware.link_bandwidth / 3;
  CHECK(extra() == doctest::Approx(3 * layers).epsilon(0.01));
}

TEST_CASE("groups overlap where the hardware lets them, and then share the links that both use") {
  // Every all-reduce of two ranks takes a second for each `unit`. The dp ones are on the side.
  constexpr Index unit = 1000;
  const auto seconds = [](const zp::Hardware& hardware, int dp_launches, zp::Axis last,
                          Index units = 2) {
    const zp::DryRun run = zp::dry_run({.dp = 2, .tp = 2}, [&](auto& rank) {
      const zp::detail::ScopedSpan step(rank.stream(), [] { return zp::detail::phases::step; });
      const zp::Collective sum{.count = 3 * unit};
      for (int i = 0; i < dp_launches; ++i)
        rank.communicate(rank.groups().along(zp::Axis::dp), {&sum, 1}, rank.side_stream());
      rank.communicate(last, {.count = units * unit});
    });
    return zp::estimate(run, hardware).seconds;
  };
  using enum zp::Axis;
  zp::Hardware hardware = products_only();
  hardware.link_bandwidth = hardware.network_bandwidth = 4.0 * unit;
  hardware.ranks_per_host = 2;  // so dp takes the network, and tp the links within a host
  CHECK(seconds(hardware, 1, tp) == doctest::Approx(3 + 2));
  hardware.groups_overlap = true;
  CHECK(seconds(hardware, 1, tp) == doctest::Approx(3));
  CHECK(seconds(hardware, 1, dp) == doctest::Approx(3 + 2));
  CHECK(seconds(hardware, 2, tp, 4) == doctest::Approx(3 + 4));  // it starts with dp's second
  hardware.ranks_per_host = 4;
  CHECK(seconds(hardware, 1, tp) == doctest::Approx(3 + 2));
}

TEST_CASE("the search finds the fastest layout that brute force does, or the nearest miss") {
  zp::SearchOptions options{.ranks = 4,
                            .global_batch = 8,
                            .hardware = products_only(),
                            .micro_batch = 1,
                            .recompute = zp::Region::none};
  options.hardware.link_bandwidth = 2e6;
  std::vector<zp::RatedLayout> all;
  for (const zp::Mesh mesh : {zp::Mesh{4}, {2, 2}, {1, 4}, {2, 1, 2}, {1, 2, 2}, {1, 1, 4}}) {
    for (int stage = 0; stage <= 3; ++stage) {
      for (const auto schedule : {zp::ScheduleKind::one_f_one_b, zp::ScheduleKind::zero_bubble}) {
        const zp::LayoutChoice choice{mesh, stage, 1, 8 / mesh.dp, {}, schedule};
        const zp::DryRun run = dry(choice);
        all.push_back({choice, run.fullest().peak, zp::estimate(run, options.hardware).seconds});
      }
    }
  }
  for (const double memory : {2e8, 4.5e7}) {
    options.hardware.memory = memory;
    const zp::SearchResult found = zp::search_layouts(options, train_tower);
    REQUIRE(!found.fitting.empty());
    CHECK(std::ranges::is_sorted(found.fitting, {}, &zp::RatedLayout::seconds));
    for (const zp::RatedLayout& layout : found.fitting)
      CHECK(static_cast<double>(dry(layout.choice).fullest().peak.total) <= memory);
    for (const zp::RatedLayout& other : all)
      CHECK((static_cast<double>(other.peak.total) > memory ||
             other.seconds >= found.fitting[0].seconds));
  }
  options.hardware.memory = 1e6;
  const zp::SearchResult none = zp::search_layouts(options, train_tower);
  CHECK(none.fitting.empty());
  for (const zp::RatedLayout& other : all)
    CHECK(1.01 * static_cast<double>(other.peak.total) >=
          static_cast<double>(none.nearest->peak.total));
  options.micro_batch = 3;
  check_mentions(error_of([&] { zp::search_layouts(options, train_tower); }),
                 {"no layout of 4 ranks"});
}

TEST_CASE("a calibration is written and read back, and a file may change a preset") {
  const TempFolder folder;
  zp::launch<zp::Cpu>({.dp = 2}, [&](auto& rank) {
    const zp::Hardware measured = zp::calibrate(rank, 0.01);
    if (rank.index() > 0) return;
    const zp::Hardware read = zp::read_hardware(folder.write("own.json", to_json(measured)));
    CHECK(read.is_cpu);
    CHECK(!read.groups_overlap);
    CHECK(rank.describe_transport() == "threads");
    CHECK(read.ranks_per_host == 2);
    CHECK(read.products32 == doctest::Approx(measured.products32));
  });
  const auto read = [&](const char* text) {
    return zp::read_hardware(folder.write("h.json", text));
  };
  const zp::Hardware slow =
      read("\xEF\xBB\xBF{\"like\": \"a100\", // ours\r\n \"network_bandwidth\": 1e9,}");
  CHECK(slow.groups_overlap);
  CHECK(!read(R"({"like": "h100", "groups_overlap": false})").groups_overlap);
  CHECK(zp::read_hardware(folder.write("p.json", to_json(zp::h100_cluster()))).groups_overlap);
  CHECK(slow.network_bandwidth == 1e9);
  CHECK(slow.products16 == zp::a100_cluster().products16);
  check_mentions(error_of([&] { read(R"({"like": "h100", "netwrok": 1})"); }),
                 {"unknown key \"netwrok\""});
  check_mentions(error_of([&] { read(R"({"like": "h100", "memory": 0})"); }),
                 {"\"memory\" must be a positive"});
  check_mentions(error_of([&] { read(R"({"ranks_per_host": 8})"); }), {"\"memory\"", "missing"});
  check_mentions(error_of([&] { read(R"({"format": 2})"); }), {"\"format\""});
}

}  // namespace test::estimate_test
