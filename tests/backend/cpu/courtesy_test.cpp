#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "backend/cpu/arrays.hpp"

namespace test::courtesy_test {

TEST_SUITE_BEGIN("backend");

#ifdef _OPENMP
TEST_CASE("a team stops spinning when other threads want its cores, and still works" *
          doctest::skip(zp::detail::read_numbers("/proc/self/schedstat")[0] == 0 ||
                        omp_get_num_procs() > 4 * zp::detail::available_cores())) {
  cpu::Courtesy courtesy(2);
  CHECK_FALSE(cpu::Courtesy::is_yielding());
  std::vector<std::jthread> rivals(4 * zp::detail::allowed_cores().size());
  for (std::jthread& rival : rivals) {
    rival = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) continue;
    });
  }
  const auto limit = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!cpu::Courtesy::is_yielding() && std::chrono::steady_clock::now() < limit) courtesy.look();
  REQUIRE(cpu::Courtesy::is_yielding());

  std::atomic<Index> sum = 0;
  cpu::Workers(2, cpu::widest_isa()).parallel_for(100, 0, [&](Index task, float*) { sum += task; });
  CHECK(sum == 4950);
}
#endif

}  // namespace test::courtesy_test
