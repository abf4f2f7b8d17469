#pragma once

// The caller may write to its weights between steps, while the update starts from a master copy.

#include <algorithm>
#include <vector>

#include "zeropar/backend/portable/portable.hpp"
#include "zeropar/zero/sharded_state.hpp"

namespace zeropar::detail {
namespace kernels {

/// A weight that is not its master's rounding has been written, and replaces the master.
template <Real T>
struct AdoptWrites : PerItem {
  static constexpr Index grain = 1 << 14;
  float* masters;
  const T* weights;
  Index count;

  Index items() const { return count; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const float weight = to_float(weights[i]);
    if (to_float(from_float<T>(masters[i])) != weight) masters[i] = weight;
  }

  KernelCost cost() const { return {times(count, sizeof(T) + sizeof(float))}; }
};

}  // namespace kernels

template <Backend B, Real T>
void adopt_writes_on_host(Rank<B>& rank, float* masters, const T* weights, Index count) {
  constexpr Index piece = Index{1} << 22;
  std::vector<T> staged(to_size(std::min(piece, count)));
  for (Index done = 0; done < count; done += piece) {
    const kernels::AdoptWrites<T> adopt{
        {}, masters + done, staged.data(), std::min(piece, count - done)};
    rank.stream().download(staged.data(), weights + done, adopt.count * bytes_of<T>);
    rank.stream().synchronize();
    for (Index i = 0; i < adopt.count; ++i) adopt(i);
  }
}

template <Backend B>
void adopt_caller_writes(Rank<B>& rank, ShardedState<B>& state) {
  for (const Flat& flat : state.partition().flats()) {
    if (!state.has_own_master(flat)) continue;
    const Held master = state.master(flat);
    for (const Flat::Slot& slot : flat.slots) {
      const OwnedPiece piece = state.partition().owned_piece(*slot.record);
      if (slot.record->borrowed == nullptr || piece.local.empty()) continue;
      float* masters = master.buffer.data<float>() + piece.offset;
      visit_dtype(flat.dtype, [&]<class T>(T) {
        const T* weights = static_cast<const T*>(slot.record->borrowed) + piece.local.begin;
        if (master.tier == Tier::host)
          return adopt_writes_on_host(rank, masters, weights, piece.local.size());
        if constexpr (sizeof(T) <
                      sizeof(float))  // On the device, fp32 weights are their own masters.
          rank.stream().run(kernels::AdoptWrites<T>{{}, masters, weights, piece.local.size()});
      });
    }
  }
}

}  // namespace zeropar::detail
