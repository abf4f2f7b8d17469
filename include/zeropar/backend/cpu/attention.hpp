#pragma once

// Divides attention among a rank's threads.

#include <algorithm>

#include "zeropar/backend/cpu/attention_blocks.hpp"
#include "zeropar/backend/cpu/workers.hpp"

namespace zeropar::detail::cpu {

template <class T>
void compute(Workers& workers, const kernels::AttentionForward<T>& k) {
  const kernels::AttentionShape& s = k.shape;
  const Index floats = AttentionBlocks(s, workers.isa(), dtype_of<T>, false, nullptr).floats();
  const Index shares = QueryShare::count_for(s.batch * s.heads, s.sequence);
  workers.parallel_for(s.batch * s.heads * shares, floats, [&](Index task, float* scratch) {
    const AttentionBlocks blocks(s, workers.isa(), dtype_of<T>, false, scratch);
    const Index batch = task / shares / s.heads;
    const Index head = task / shares % s.heads;
    blocks.load_head(k.k, k.v, batch, head / (s.heads / s.kv_heads));
    blocks.forward(k, batch, head, {task % shares, shares});
  });
}

/// For few key/value heads: several tasks take each, and their gradients are added up in order.
template <class T>
void differentiate_in_shares(Workers& workers, const kernels::AttentionBackward<T>& k, Index shares,
                             Index floats) {
  const kernels::AttentionShape& s = k.shape;
  const Index owners = s.batch * s.kv_heads, group = s.heads / s.kv_heads;
  const Index rows = 2 * s.keys(), size = rows * s.head_size;
  float* const partial = workers.shared().reserve(owners * shares * size);
  workers.parallel_for(owners * shares, floats, [&](Index task, float* scratch) {
    const AttentionBlocks blocks(s, workers.isa(), dtype_of<T>, true, scratch);
    const Index batch = task / shares / s.kv_heads;
    const Index kv_head = task / shares % s.kv_heads;
    blocks.load_head(k.k, k.v, batch, kv_head);
    // The shares take turns with the first block, which has the least work.
    for (Index h = 0; h < group; ++h)
      blocks.backward(k, batch, (kv_head * group) + h, {(task + h) % shares, shares});
    blocks.store_key_gradients(partial + (task * size));
  });
  workers.for_rows(owners * rows, shares * s.head_size, [=](auto set, Index row) ZEROPAR_INLINE {
    const Index owner = row / rows, key = row % s.keys();
    const float* first = partial + (owner * shares * size) + (row % rows * s.head_size);
    T* to = (row % rows < s.keys() ? k.dk : k.dv) +
            (((((owner / s.kv_heads * s.keys()) + key) * s.kv_heads) + (owner % s.kv_heads)) *
             s.head_size);
    for_lanes(set, {0, s.head_size}, [&](auto lanes) ZEROPAR_INLINE {
      auto sum = lanes.load(first);
      for (Index share = 1; share < shares; ++share) sum = sum + lanes.load(first + (share * size));
      lanes.store(to, sum);
    });
  });
}

/// A task owns a key/value head, so the query heads that share it add up in a fixed order.
template <class T>
void compute(Workers& workers, const kernels::AttentionBackward<T>& k) {
  const kernels::AttentionShape& s = k.shape;
  const Index floats = AttentionBlocks(s, workers.isa(), dtype_of<T>, true, nullptr).floats();
  constexpr Index most_partial_sums = Index{1} << 25;  // They are outside the rank's pool.
  const Index gradients = 2 * s.batch * s.kv_heads * s.keys() * s.head_size;
  const Index shares = std::min(QueryShare::count_for(s.batch * s.kv_heads, s.sequence),
                                most_partial_sums / std::max<Index>(gradients, 1));
  if (shares > 1) return differentiate_in_shares(workers, k, shares, floats);
  workers.parallel_for(s.batch * s.kv_heads, floats, [&](Index task, float* scratch) {
    const AttentionBlocks blocks(s, workers.isa(), dtype_of<T>, true, scratch);
    const Index batch = task / s.kv_heads;
    const Index kv_head = task % s.kv_heads;
    const Index group = s.heads / s.kv_heads;
    blocks.load_head(k.k, k.v, batch, kv_head);
    for (Index h = 0; h < group; ++h) blocks.backward(k, batch, (kv_head * group) + h, {});
    blocks.store_key_gradients(k.dk, k.dv, batch, kv_head);
  });
}

}  // namespace zeropar::detail::cpu
