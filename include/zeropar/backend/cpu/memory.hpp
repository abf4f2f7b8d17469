#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "zeropar/backend/cpu/blocks.hpp"
#include "zeropar/backend/cpu/elementwise.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

inline constexpr Index bytes_per_copy_task = Index{1} << 22;

inline void compute(Workers& workers, const kernels::Clear& k) {
  workers.parallel_for(ceil_div(k.bytes, bytes_per_copy_task), 0, [&](Index task, float*) {
    const Index first = task * bytes_per_copy_task;
    std::memset(static_cast<std::byte*>(k.data) + first, 0,
                to_size(std::min(bytes_per_copy_task, k.bytes - first)));
  });
}

inline void compute(Workers& workers, const kernels::Copy& k) {
  const Index pieces = ceil_div(k.bytes, bytes_per_copy_task);
  workers.parallel_for(k.rows * pieces, 0, [&](Index task, float*) {
    const Index row = task / pieces;
    const Index first = task % pieces * bytes_per_copy_task;
    std::memcpy(static_cast<std::byte*>(k.to) + (row * k.to_pitch) + first,
                static_cast<const std::byte*>(k.from) + (row * k.from_pitch) + first,
                to_size(std::min(bytes_per_copy_task, k.bytes - first)));
  });
}

inline void compute(Workers& /*workers*/, const kernels::Fill& k) {
  std::fill_n(k.data, k.count, k.value);
}

template <class T>
void compute(Workers& workers, const kernels::Transpose<T>& k) {
  constexpr Index side = 64;
  workers.parallel_for(k.tiles(side), 0, [&](Index number, float*) {
    const auto tile = k.tile(number, side);
    transpose_block(workers.isa(), Rows<T>{tile.to, tile.to_pitch},
                    Rows<const T>{tile.from, tile.from_pitch}, tile.rows, tile.columns);
  });
}

inline void compute(Workers& workers, const kernels::Initialize& k) {
  workers.parallel_for(ceil_div(k.count, Workers::grain), 0, [&](Index task, float*) {
    const Index end = std::min(k.count, (task + 1) * Workers::grain);
    for (Index i = task * Workers::grain; i < end; ++i) k.data[i] = k.value(i);
  });
}

}  // namespace zeropar::detail::cpu
