// The median time of each collective between MPI processes, as one row of a table.
//
//   mpirun -np N --oversubscribe mpi_collectives

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/comm/launch.hpp"

namespace {

namespace zp = zeropar;
using zp::Index;
using Kind = zp::Collective::Kind;

/// `elements` are those of the whole buffer, in fp32.
double microseconds(zp::Rank<zp::Cpu>& rank, Kind kind, Index elements, int calls) {
  const zp::Buffer from = rank.memory().allocate<float>(elements);
  const zp::Buffer to = rank.memory().allocate<float>(elements);
  rank.stream().run(zp::detail::kernels::Fill{from.data<float>(), elements, 1.0F});
  const Index count = kind == Kind::all_reduce ? elements : elements / rank.mesh().size();
  std::vector<double> rounds;
  for (int round = 0; round < 7; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call)
      rank.communicate(zp::Axis::dp, {kind, to.data(), from.data(), count});
    const std::chrono::duration<double, std::micro> all = std::chrono::steady_clock::now() - start;
    rounds.push_back(all.count() / calls);
  }
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2];
}

}  // namespace

int main() try {
  const auto place = zp::detail::process_place();
  zp::detail::require(place.has_value(), "start two or more processes with mpirun");
  zp::launch<zp::Cpu>({.dp = place->size}, {.threads = 1}, [](zp::Rank<zp::Cpu>& rank) {
    std::string row = zp::detail::concat("| ", rank.mesh().size(), " |");
    for (const auto& [elements, calls] : {std::pair{Index{64}, 30}, {Index{1} << 20, 3}}) {
      for (const Kind kind : {Kind::all_reduce, Kind::all_gather, Kind::reduce_scatter})
        row += zp::detail::concat(
            " ", static_cast<Index>(microseconds(rank, kind, elements, calls)), " |");
    }
    if (rank.index() == 0) std::puts(row.c_str());
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
