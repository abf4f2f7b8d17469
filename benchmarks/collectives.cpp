// The Threads communicator between two ranks. The argument is the bytes of the whole fp32 buffer.

#include <benchmark/benchmark.h>

#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/comm/launch.hpp"

namespace {

namespace zp = zeropar;
using Kind = zp::Collective::Kind;

void collective(benchmark::State& state, Kind kind) {
  const zp::Index bytes = state.range(0);
  const zp::Index count = bytes / zp::bytes_of<float> / (kind == Kind::all_reduce ? 1 : 2);
  zp::launch<zp::Cpu>({.dp = 2}, {.threads = 1}, [&](zp::Rank<zp::Cpu>& rank) {
    const zp::Buffer from = rank.memory().allocate(bytes, zp::Use::buffers);
    const zp::Buffer to = rank.memory().allocate(bytes, zp::Use::buffers);
    rank.stream().run(
        zp::detail::kernels::Fill{from.data<float>(), bytes / zp::bytes_of<float>, 1.0F});
    const auto once = [&] {
      rank.communicate(zp::Axis::dp, {kind, to.data(), from.data(), count});
    };
    once();  // touches every page
    if (rank.index() == 0) {
      for ([[maybe_unused]] auto iteration : state) once();
    } else {
      for (benchmark::IterationCount i = 0; i < state.max_iterations; ++i) once();
    }
  });
  state.SetBytesProcessed(state.iterations() * bytes);
}

void sizes(benchmark::internal::Benchmark* cases) {
  cases->Arg(4 << 10)->Arg(64 << 20)->UseRealTime();
}

}  // namespace

BENCHMARK_CAPTURE(collective, all_reduce, Kind::all_reduce)->Apply(sizes);
BENCHMARK_CAPTURE(collective, reduce_scatter, Kind::reduce_scatter)->Apply(sizes);
BENCHMARK_CAPTURE(collective, all_gather, Kind::all_gather)->Apply(sizes);
BENCHMARK_CAPTURE(collective, all_to_all, Kind::all_to_all)->Apply(sizes);
