#pragma once

// Where a head's rows lie, which scores are masked, and which block takes which tile.

#include <algorithm>
#include <bit>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>

#include "zeropar/backend/cuda/runtime.hpp"
#include "zeropar/backend/kernels.hpp"

#define ZEROPAR_ATTENTION_DEVICE __device__ __forceinline__

namespace zeropar::detail::cuda::attention {

inline constexpr float masked_score = -INFINITY;

/// A softmax's first maximum. It is finite, so that a tile in which a query sees no key gives it
/// weights of 0 and no NaN.
inline constexpr float lowest_score = -FLT_MAX;

/// Of a tile of scores.
enum class RowsAre : std::uint8_t { queries, keys };

/// Divides a non-negative `int` by a multiplication and a shift. Unlike a division, those can run
/// on the registers that a warp shares, so that a block's addresses take none from its lanes.
class Divisor {
 public:
  explicit Divisor(Index value)
      : value_(static_cast<int>(std::clamp<Index>(value, 1, INT_MAX))),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value_ - 1)))),
        reciprocal_(static_cast<std::uint32_t>(ceil_div(Index{1} << shift_, value_))) {}

  ZEROPAR_HOST_DEVICE int value() const { return value_; }
  ZEROPAR_HOST_DEVICE int quotient(int n) const {
    return static_cast<int>((std::uint64_t{reciprocal_} * static_cast<std::uint32_t>(n)) >> shift_);
  }
  ZEROPAR_HOST_DEVICE int remainder(int n) const { return n - (quotient(n) * value_); }

 private:
  int value_;
  int shift_;
  std::uint32_t reciprocal_;
};

/// The last `count` positions of one head of one sequence, as [count, head_size].
template <class T>
struct HeadRows {
  T* data;
  int stride;
  int count;

  ZEROPAR_ATTENTION_DEVICE T* operator[](int row) const { return data + (Index{row} * stride); }
  ZEROPAR_ATTENTION_DEVICE HeadRows from(int row, int column = 0) const {
    return {(*this)[row] + column, stride, count - row};
  }
};

/// An `AttentionShape` narrowed to 32 bits, which saves registers; offsets stay 64 bits wide.
/// Kernels number heads across the batch: head h of sequence b is b * heads + h.
class Geometry {
 public:
  int sequence, keys, group, head_size;  // The first two count queries and keys.
  float scale;
  float cap, inverse_cap;  // of the scores before they are scaled; both 0 with no cap
  bool causal;

  /// With `needed`, a flag on the device, the kernels do nothing unless it is set.
  explicit Geometry(const kernels::AttentionShape& s, const int* needed = nullptr)
      : sequence(static_cast<int>(s.sequence)),
        keys(static_cast<int>(s.keys())),
        group(s.kv_heads > 0 ? static_cast<int>(s.heads / s.kv_heads) : 0),
        head_size(static_cast<int>(s.head_size)),
        scale(s.scale),
        cap(s.cap / s.scale),
        inverse_cap(s.cap > 0.0F ? s.scale / s.cap : 0.0F),
        causal(s.causal),
        heads_(s.heads),
        kv_heads_(s.kv_heads),
        group_(group),
        needed_(needed) {
    constexpr Index max_count = Index{1} << 30;  // leaves room to round up to whole tiles
    const Index longest = std::max(s.sequence, s.keys());
    require(longest <= max_count, "attention: a sequence of ", longest,
            " positions exceeds the CUDA limit of ", max_count);
    require(s.heads * s.head_size <= max_count, "attention: ", s.heads, " heads of size ",
            s.head_size, " exceed the CUDA limit of ", max_count, " features");
    require(group * s.kv_heads == s.heads, "attention: ", s.heads,
            " query heads are no multiple of ", s.kv_heads, " key/value heads");
    // A row's maximum is taken before scaling.
    require(s.scale > 0, "attention: the scale must be positive, but is ", s.scale);
  }

  ZEROPAR_ATTENTION_DEVICE bool idle() const { return needed_ != nullptr && *needed_ == 0; }

  ZEROPAR_ATTENTION_DEVICE float capped(float score) const {
    return cap * tanhf(score * inverse_cap);
  }
  /// The derivative of `capped`, from its result. It is 0 for a masked score.
  ZEROPAR_ATTENTION_DEVICE float cap_slope(float capped_score) const {
    const float share = capped_score * inverse_cap;
    return fmaxf(1.0F - (share * share), 0.0F);
  }

  ZEROPAR_ATTENTION_DEVICE int kv_head_of(int head) const { return group_.quotient(head); }
  ZEROPAR_ATTENTION_DEVICE int sample_of(int head) const { return heads_.quotient(head); }
  ZEROPAR_ATTENTION_DEVICE int head_in_sample(int head) const { return heads_.remainder(head); }

  template <class T>
  ZEROPAR_ATTENTION_DEVICE HeadRows<T> q_rows(T* x, int head) const {
    return rows(x, head, heads_, sequence);
  }
  template <class T>
  ZEROPAR_ATTENTION_DEVICE HeadRows<T> kv_rows(T* x, int kv_head) const {
    return rows(x, kv_head, kv_heads_, keys);
  }

  /// A head's row of a [batch, heads, sequence] array.
  template <class T>
  ZEROPAR_ATTENTION_DEVICE T* per_query(T* x, int head) const {
    return x + (Index{head} * sequence);
  }

  /// A query sees the keys below this. A query that only pads a tile sees them all.
  ZEROPAR_ATTENTION_DEVICE int keys_seen_by(int query) const {
    return causal && query < sequence ? query + 1 : keys;
  }
  ZEROPAR_ATTENTION_DEVICE int first_query_seeing(int key) const { return causal ? key : 0; }

 private:
  template <class T>
  ZEROPAR_ATTENTION_DEVICE HeadRows<T> rows(T* x, int head, const Divisor& heads,
                                            int length) const {
    const int stride = heads.value() * head_size;
    const Index first_position = Index{heads.quotient(head)} * length;
    return {x + (first_position * stride) + (Index{heads.remainder(head)} * head_size), stride,
            length};
  }

  Divisor heads_, kv_heads_, group_;
  const int* needed_;
};

/// Enough blocks to fill the GPU twice, at two on each multiprocessor. A causal tile costs at most
/// twice the average, so that many, heaviest first, end together.
inline Index balanced_blocks(int multiprocessors) { return Index{4} * multiprocessors; }

/// Distributes the tiles of all heads over a one-dimensional grid. Heads go in sections of about
/// `balanced_blocks`, so that blocks that run together share their inputs in the L2 cache. Within a
/// section the tiles that are heaviest under a causal mask start first.
class BlockOrder {
 public:
  struct Tile {
    int head;
    int first;  // position
  };

  BlockOrder(Index heads, int sequence, int tile_rows, int multiprocessors)
      : heads_(static_cast<int>(heads)),
        tiles_(static_cast<int>(ceil_div(sequence, tile_rows))),
        tile_rows_(tile_rows),
        full_section_(ceil_div(balanced_blocks(multiprocessors), tiles_)),
        short_section_(heads % full_section_.value()),
        section_blocks_(Index{full_section_.value()} * tiles_) {
    require(heads <= INT_MAX && heads * tiles_ <= INT_MAX, "attention: ", heads,
            " heads in the batch, of ", tiles_, " tiles each, exceed the CUDA limit of ", INT_MAX,
            " blocks; use a smaller micro-batch");
  }

  unsigned blocks() const { return static_cast<unsigned>(heads_ * tiles_); }

  /// Late queries see the most keys.
  ZEROPAR_ATTENTION_DEVICE Tile query_tile() const { return tile(true); }
  /// Early keys are seen by the most queries.
  ZEROPAR_ATTENTION_DEVICE Tile key_tile() const { return tile(false); }

 private:
  /// Counts from the end of the grid, so that a short section runs first and a full one last.
  ZEROPAR_ATTENTION_DEVICE Tile tile(bool late_is_heavy) const {
    // Volatile, so that a kernel that asks again after its loop holds no register through it.
    unsigned block = 0;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
    const int from_end = static_cast<int>(gridDim.x - 1 - block);
    const int first_head = section_blocks_.quotient(from_end) * full_section_.value();
    const int in_section = section_blocks_.remainder(from_end);
    const Divisor heads =
        heads_ - first_head >= full_section_.value() ? full_section_ : short_section_;
    const int weight = heads.quotient(in_section);
    return {first_head + heads.remainder(in_section),
            (late_is_heavy ? weight : tiles_ - 1 - weight) * tile_rows_};
  }

  int heads_, tiles_, tile_rows_;
  Divisor full_section_, short_section_;  // in heads
  Divisor section_blocks_;
};

/// Over each aligned group of `Lanes` lanes. All of them get the same bits.
template <int Lanes>
ZEROPAR_ATTENTION_DEVICE float sum_over_lanes(float x) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) x += __shfl_xor_sync(~0U, x, distance);
  return x;
}

template <int Lanes>
ZEROPAR_ATTENTION_DEVICE float max_over_lanes(float x) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    x = fmaxf(x, __shfl_xor_sync(~0U, x, distance));
  }
  return x;
}

}  // namespace zeropar::detail::cuda::attention
