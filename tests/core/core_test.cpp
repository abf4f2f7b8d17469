#include <limits>

#include "support/checks.hpp"
#include "support/temp_folder.hpp"
#include "zeropar/core/glob.hpp"
#include "zeropar/core/host.hpp"
#include "zeropar/core/memory.hpp"
#include "zeropar/core/philox.hpp"

namespace test::core_test {

TEST_SUITE_BEGIN("core");

TEST_CASE_TEMPLATE("16-bit floats round to the nearest value, ties to even", T, zp::BFloat16,
                   zp::Float16) {
  const auto value = [](int bits) { return zp::to_float(T{static_cast<std::uint16_t>(bits)}); };
  int wrong = 0;
  int bits = 0;
  for (; std::isfinite(value(bits + 1)); ++bits) {
    const float middle = value(bits) + ((value(bits + 1) - value(bits)) / 2);
    wrong += zp::from_float<T>(-value(bits)).bits != (bits | 0x8000);
    wrong += zp::from_float<T>(std::nextafter(middle, 0.0F)).bits != bits;
    wrong += zp::from_float<T>(middle).bits != bits + (bits & 1);
    wrong += zp::from_float<T>(std::nextafter(middle, INFINITY)).bits != bits + 1;
  }
  CHECK(wrong == 0);
  CHECK(value(bits) == (std::is_same_v<T, zp::Float16> ? 65504.0F : 0x1.fep127F));
  CHECK(value(1) == (std::is_same_v<T, zp::Float16> ? 0x1p-24F : 0x1p-133F));
  CHECK(std::isinf(zp::to_float(zp::from_float<T>(std::numeric_limits<float>::max()))));
  CHECK(std::isnan(zp::to_float(zp::from_float<T>(zp::detail::from_bits<float>(0x7f800001U)))));
}

TEST_CASE("Philox gives the published answers of Random123") {
  const auto words = [](zp::detail::Bits128 b) { return std::vector{b.x, b.y, b.z, b.w}; };
  CHECK(words(zp::detail::philox(0, {0, 0, 0, 0})) ==
        words({0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  CHECK(words(zp::detail::philox(0x299f31d0a4093822,
                                 {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344})) ==
        words({0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST_CASE("a glob covers the whole name") {
  CHECK(zp::detail::glob_matches("*.down_proj", "mlp.down_proj"));
  CHECK(zp::detail::glob_matches("model.*.mlp.*", "model.layers.10.mlp.up.weight"));
  CHECK(zp::detail::glob_matches("a*ab", "aaab"));
  CHECK(zp::detail::glob_matches("l?yer*", "layer"));
  CHECK_FALSE(zp::detail::glob_matches("mlp", "mlp.up"));
  CHECK_FALSE(zp::detail::glob_matches("*.up", "up"));
  CHECK_FALSE(zp::detail::glob_matches("a.c", "abc"));
}

TEST_CASE("shapes hold scalars and sizes past 2^31, and refuse absurd ones") {
  CHECK(zp::Shape{}.elements() == 1);
  CHECK(zp::Shape{3, 0}.elements() == 0);
  CHECK(zp::Shape{1 << 20, 1 << 20}.elements() == Index{1} << 40);
  check_mentions(error_of([] { zp::Shape{1 << 30, 0, 1 << 30}.dims(); }), {"2^48"});
  check_mentions(error_of([] { zp::Shape{2, -1}.dims(); }), {"-1"});
  check_mentions(error_of([] { zp::Shape{2, 3}[2]; }), {"[2, 3]", "dimension 2"});
  check_mentions(error_of([] { Floats({2, 2}, {1.0F}).size(); }), {"needs 4", "got 1"});
}

TEST_CASE("shares tile the whole and differ by at most one") {
  for (const Index total : {0, 1, 11, 12}) {
    Index covered = 0;
    for (Index part = 0; part < 4; ++part) {
      const zp::Range share = zp::share_of(total, 4, part);
      CHECK(share.begin == covered);
      CHECK(share.size() == (total + 3 - part) / 4);
      covered = share.end;
    }
    CHECK(covered == total);
  }
}

TEST_CASE("a container's limits bound the cores and the memory") {
  const TempFolder folder;
  const zp::detail::ControlGroups groups{folder.path(), folder.path() + "/membership"};
  folder.write("membership", "0::/\n");
  const int cores = zp::detail::available_cores(groups);
  const Index bytes = zp::detail::host_memory_bytes(groups);
  folder.write("cpu.max", "max 100000\n");
  folder.write("memory.max", "max\n");
  CHECK(zp::detail::available_cores(groups) == cores);
  CHECK(zp::detail::host_memory_bytes(groups) == bytes);
  folder.write("cpu.max", "150000 100000\n");
  folder.write("memory.max", "1048576\n");
  CHECK(zp::detail::available_cores(groups) == 1);
  CHECK(zp::detail::host_memory_bytes(groups) == 1 << 20);
}

TEST_CASE("so do those of a job's control group and of its ancestors, in both versions") {
  const TempFolder folder;
  const zp::detail::ControlGroups groups{folder.path(), folder.path() + "/membership"};
  for (const char* group : {"/job/step", "/cpu,cpuacct/job", "/other"})
    std::filesystem::create_directories(folder.path() + group);
  folder.write("membership", "1:cpu,cpuacct:/job\n0::/job/step\n");
  folder.write("other/memory.max", "1024\n");
  folder.write("job/memory.max", "4096\n");
  folder.write("job/step/memory.max", "8192\n");
  folder.write("cpu,cpuacct/job/cpu.cfs_quota_us", "300000\n");
  folder.write("cpu,cpuacct/job/cpu.cfs_period_us", "100000\n");
  CHECK(zp::detail::host_memory_bytes(groups) == 4096);
  CHECK(zp::detail::core_quota(groups) == 3);
}

namespace {

zp::MemoryPool::System limited_system(Index& held, Index limit, Index lazy_bytes = 0) {
  return {[&held, limit](Index bytes) -> void* {
            if (held + bytes > limit) return nullptr;
            held += bytes;
            return std::aligned_alloc(256, zp::detail::to_size(bytes));
          },
          [&held](void* data, Index bytes) {
            held -= bytes;
            std::free(data);
          },
          [] { return std::string("the test device"); }, Index{1} << 40, lazy_bytes};
}

}  // namespace

TEST_CASE("the pool never overlaps buffers, and a repeated step needs no new memory") {
  for (unsigned seed = 0; seed < 10; ++seed) {
    Index held = 0;
    zp::MemoryPool pool(limited_system(held, Index{1} << 40, seed % 2 == 0 ? 0 : 8 << 20));
    const auto step = [&] {
      std::mt19937 generator(seed);
      std::map<std::byte*, std::pair<zp::Buffer, Index>> live;
      for (int request = 0; request < 300; ++request) {
        const auto bytes = static_cast<Index>(generator() % (1U << (generator() % 23)));
        const zp::Buffer buffer = pool.allocate(bytes, zp::Use::activations);
        const auto [entry, added] = live.emplace(buffer.data(), std::pair(buffer, bytes));
        REQUIRE(added);
        const auto next = std::next(entry);
        REQUIRE((next == live.end() || entry->first + bytes <= next->first));
        REQUIRE((entry == live.begin() ||
                 std::prev(entry)->first + std::prev(entry)->second.second <= entry->first));
        if (generator() % 3 != 0) continue;
        const auto parity = static_cast<Index>(generator() % 2);
        std::erase_if(live, [&](const auto& item) { return item.second.second % 2 == parity; });
      }
    };
    step();
    const Index after_warm_up = pool.system_allocations();
    step();
    CHECK(pool.system_allocations() == after_warm_up);
    CHECK(pool.live().total == 0);
    pool.trim();
    CHECK(held == 0);
  }
}

TEST_CASE("the pool does not hoard memory while shapes keep growing") {
  Index held = 0;
  zp::MemoryPool pool(limited_system(held, Index{1} << 40));
  for (Index mebibytes = 1; mebibytes <= 60; ++mebibytes) {
    std::vector<zp::Buffer> step(5);
    for (zp::Buffer& buffer : step) buffer = pool.allocate(mebibytes << 20, zp::Use::activations);
    CHECK(held <= (2 * pool.peak().total) + (128 << 20));
  }
}

TEST_CASE("where untouched memory is free, a large buffer takes the place of small ones") {
  Index held = 0;
  zp::MemoryPool pool(limited_system(held, 20 << 20, 16 << 20));
  std::vector<zp::Buffer> small(3);
  for (zp::Buffer& buffer : small) buffer = pool.allocate(1 << 20, zp::Use::activations);
  const std::byte* first = small[0].data();
  small.clear();
  const zp::Buffer large = pool.allocate(16 << 20, zp::Use::activations);
  CHECK(large.data() == first);
  // With no room for another long segment, a short one does.
  CHECK(pool.allocate(3 << 20, zp::Use::activations));
}

TEST_CASE("a full pool gives back what it does not use before it fails with a breakdown") {
  Index held = 0;
  zp::MemoryPool pool(limited_system(held, 10 << 20));
  pool.allocate(6 << 20, zp::Use::activations);
  const zp::Buffer weights = pool.allocate(7 << 20, zp::Use::parameters);
  CHECK(pool.peak().total == 7 << 20);
  check_mentions(
      error_of([&] { pool.allocate(4 << 20, zp::Use::buffers); }),
      {"out of memory", "4194304 more", "the test device", "7340032 bytes of parameters"});
}

}  // namespace test::core_test
