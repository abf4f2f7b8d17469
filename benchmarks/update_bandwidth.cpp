// The CPU's AdamW update as a share of memory bandwidth, on one core and on all. The bandwidth is
// that of the best of several STREAM-style loops, timed in turn with the update on the same arrays.
// As in STREAM, a byte counts once if it is read and once if it is written, and the best time wins.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <vector>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "zeropar/backend/cpu/cpu.hpp"

namespace {

namespace zp = zeropar;
namespace cpu = zp::detail::cpu;
namespace kernels = zp::detail::kernels;
namespace rules = zp::detail::rules;
using zp::Index;

constexpr Index count = Index{1} << 26;  // 256 MiB in each fp32 array
constexpr int rounds = 10;
constexpr double goal = 0.8;

struct Loop {
  const char* name;
  Index bytes_per_element;
  std::function<void()> run;
  double best_gb_per_second = 0.0;

  void time() {
    const auto start = std::chrono::steady_clock::now();
    run();
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
    best_gb_per_second =
        std::max(best_gb_per_second, static_cast<double>(bytes_per_element * count) / took.count());
  }
};

/// Each loop leaves arrays of ones as they are, so that no value drifts to a subnormal.
std::vector<Loop> stream_loops(cpu::Workers& workers, float* a, float* b, float* c) {
  const auto each = [&workers](auto body) {
    return [&workers, body] { workers.for_elements(count, body); };
  };
  std::vector<Loop> loops{
      {"sum", 4,
       [&workers, b, total = 0.0F]() mutable {
         cpu::compute(workers, kernels::Total<float>{&total, b, count});
       }},
      {"copy", 8, each([=](auto l) ZEROPAR_INLINE { l.store(a, l.load(b)); })},
      {"triad", 12,
       each([=](auto l) ZEROPAR_INLINE { l.store(a, (l.load(b) * 2.0F) - l.load(c)); })},
      {"scale in place", 8,
       each([=](auto l) ZEROPAR_INLINE { l.store(a, (l.load(a) * 2.0F) - 1.0F); })},
      {"triad in place", 12,
       each([=](auto l) ZEROPAR_INLINE { l.store(a, (l.load(a) * 2.0F) - l.load(b)); })}};
#ifdef __SSE__
  // These stores do not read the line first.
  const auto streaming = [&workers, a](auto value) {
    return [&workers, a, value] {
      workers.for_ranges(count, cpu::Workers::grain, [=](auto, zp::Range range) ZEROPAR_INLINE {
        for (Index i = range.begin; i < range.end; i += 4) _mm_stream_ps(a + i, value(i));
        _mm_sfence();
      });
    };
  };
  loops.push_back({"streaming copy", 8, streaming([=](Index i) { return _mm_load_ps(b + i); })});
  loops.push_back({"streaming triad", 12, streaming([=](Index i) {
                     return (_mm_load_ps(b + i) * 2.0F) - _mm_load_ps(c + i);
                   })});
#endif
  return loops;
}

/// Prints the rows for one number of threads, and says whether the update met the goal.
bool measure(int threads) {
  cpu::Workers workers(threads, cpu::chosen_isa());
  cpu::Scratch memory[5];
  const auto ones = [&](cpu::Scratch& scratch) {  // first touched by the threads that use them
    float* array = scratch.reserve(count);
    workers.for_elements(count, [=](auto l) ZEROPAR_INLINE { l.store(array, 1.0F); });
    return array;
  };
  float* master = ones(memory[0]);
  float* mean = ones(memory[1]);
  float* variance = ones(memory[2]);
  const float* gradient = ones(memory[3]);

  kernels::StepState step{};
  step.clip_factors[0] = step.loss_scale = step.inverse_bias1 = step.inverse_bias2 = 1.0F;
  const kernels::Update<rules::Adam, zp::BFloat16> adamw{
      {master, {mean, variance}, gradient, count, &step, 1.0F, 0.1F, 0},
      memory[4].reserve<zp::BFloat16>(count),
      {rules::Moments::of(0.5, 0.5, 1e-8F), true}};
  // It reads a gradient, reads and writes a master weight and two moments, and writes a weight.
  Loop update{"AdamW", 4 + (3 * 8) + 2, [&] { cpu::compute(workers, adamw); }};

  std::vector<Loop> loops = stream_loops(workers, master, mean, variance);
  for (int round = 0; round < rounds; ++round) {
    for (Loop& loop : loops) loop.time();
    update.time();
  }
  const double bandwidth =
      std::ranges::max(loops, {}, &Loop::best_gb_per_second).best_gb_per_second;
  loops.push_back(update);
  for (const Loop& loop : loops) {
    std::printf("| %d | %s | %.1f | %.0f%% |\n", threads, loop.name, loop.best_gb_per_second,
                100 * loop.best_gb_per_second / bandwidth);
  }
  return update.best_gb_per_second >= goal * bandwidth;
}

}  // namespace

int main() {
  std::puts("| Threads | Loop | GB/s | Of the best STREAM loop |\n|--:|---|--:|--:|");
  const int cores = zp::Cpu::Device({}).threads();
  bool met = measure(1);
  if (cores > 1) met = measure(cores) && met;
  if (!met) std::printf("AdamW is below %.0f%% of the bandwidth\n", 100 * goal);
  return met ? 0 : 1;
}
