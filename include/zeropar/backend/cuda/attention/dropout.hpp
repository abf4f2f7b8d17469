#pragma once

// Which attention weights of a tile dropout keeps, one bit each: in a lane's registers for the
// flash kernels, and in shared memory for the general ones. A tile may start anywhere in the mask;
// one that starts inside a span of patches draws one span more.

#include <cstdint>
#include <type_traits>

#include "zeropar/backend/cuda/attention/geometry.hpp"

namespace zeropar::detail::cuda::attention {

/// The mask of one head, numbered across the batch.
class HeadMask {
 public:
  ZEROPAR_ATTENTION_DEVICE HeadMask(const kernels::AttentionDropout& dropout,
                                    const MaskSource& source, const Geometry& g, int head)
      : mask_(source, g.sample_of(head), dropout.first_head + g.head_in_sample(head)),
        threshold_(dropout.noise.threshold) {}

  /// Bit `half * HalfStride + word` says whether the patch keeps that weight.
  template <int HalfStride>
  ZEROPAR_ATTENTION_DEVICE unsigned kept(unsigned query_patch, unsigned key_patch) const {
    const Bits128 draws = mask_.draws(query_patch, key_patch);
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (draw_of(draws, i) >= threshold_) bits |= 1U << ((i % 2 * HalfStride) + (i / 2));
    }
    return bits;
  }

 private:
  WeightMask mask_;
  unsigned threshold_;
};

/// Where a tile starts in the whole attention.
struct TileOrigin {
  unsigned query, key;

  ZEROPAR_ATTENTION_DEVICE TileOrigin(const kernels::AttentionDropout& dropout, int first_query,
                                      int first_key)
      : query(static_cast<unsigned>(dropout.first_query + first_query)),
        key(static_cast<unsigned>(dropout.first_key + first_key)) {}

  ZEROPAR_ATTENTION_DEVICE unsigned query_spans(unsigned queries) const {
    constexpr unsigned span = WeightMask::query_span;
    return ((query % span) + queries + span - 1) / span;
  }
  ZEROPAR_ATTENTION_DEVICE unsigned key_spans(unsigned keys) const {
    return (keys / WeightMask::key_span) + (key % WeightMask::key_span != 0 ? 1 : 0);
  }
};

/// The mask of a lane's elements of a `WarpTile`. Those with the same `e` are `gap` apart both
/// ways, so they make up whole patches. Without `Drops` it keeps everything and costs nothing.
template <bool Drops, int Queries, int Keys, RowsAre Rows>
class LaneMask {
 public:
  /// Best called while the scores' registers are free.
  ZEROPAR_ATTENTION_DEVICE LaneMask(const kernels::AttentionDropout& dropout,
                                    const MaskSource& source, const Geometry& g, int head,
                                    int first_query, int first_key) {
    if constexpr (Drops)
      draw(HeadMask(dropout, source, g, head), {dropout, first_query, first_key});
  }

  /// `x` where element `at[i][j][e]` is kept, and else 0.
  ZEROPAR_ATTENTION_DEVICE float select(float x, int i, int j, int e) const {
    const int bit = Rows == RowsAre::queries ? (j * queries) + i : (i * queries) + j;
    return !Drops || ((bits_[e] >> bit) & 1) != 0 ? x : 0.0F;
  }

 private:
  static constexpr int queries = Queries / WeightMask::gap;  // of a lane, for one `e`
  static constexpr int keys = Keys / WeightMask::gap;
  static_assert(Queries % WeightMask::gap == 0 && Keys % WeightMask::key_span == 0);
  static_assert(queries <= 8 && queries * keys <= 64);
  using Bits = std::conditional_t<(queries * keys > 32), std::uint64_t, std::uint32_t>;

  ZEROPAR_ATTENTION_DEVICE void draw(const HeadMask& mask, TileOrigin origin) {
    const unsigned row = threadIdx.x % 32 / 4;
    const unsigned column = 2 * (threadIdx.x % 4);
#pragma unroll 1
    for (unsigned m = 0; m < origin.query_spans(Queries); ++m) {
#pragma unroll 1
      for (unsigned n = 0; n < origin.key_spans(Keys); ++n) {
#pragma unroll
        for (unsigned e = 0; e < 2; ++e) {
          const unsigned query = origin.query + (Rows == RowsAre::queries ? row : column + e);
          const unsigned key = origin.key + (Rows == RowsAre::queries ? column + e : row);
          const unsigned kept =
              mask.kept<16>(WeightMask::query_patch(query) + (m * WeightMask::gap),
                            WeightMask::key_patch(key) + (n * WeightMask::gap));
          bits_[e] |= placed(
              kept, static_cast<int>(m * WeightMask::patch_queries) - WeightMask::word_of(query),
              static_cast<int>(n * WeightMask::patch_keys) - WeightMask::half_of(key));
        }
      }
    }
  }

  /// A patch that starts at the lane's query and key of these numbers, less what lies outside.
  ZEROPAR_ATTENTION_DEVICE static Bits placed(unsigned patch, int query, int key) {
    constexpr unsigned inside = (1U << queries) - 1;
    const unsigned halves = query < 0 ? patch >> -query : patch << query;
    const Bits pair = (halves & inside) | (((halves >> 16) & inside) << queries);
    return key < 0 ? pair >> queries : key < keys ? pair << (key * queries) : 0;
  }

  Bits bits_[2] = {};  // for each `e`: bit `key * queries + query`
};

/// The mask of a square tile, in shared memory. All of a block's threads call `draw`.
template <int Tile>
class BlockMask {
 public:
  ZEROPAR_ATTENTION_DEVICE void draw(const HeadMask& mask, TileOrigin origin) {
    constexpr unsigned gap = WeightMask::gap;
    const unsigned across = gap * origin.key_spans(Tile);
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < gap * origin.query_spans(Tile) * across; i += blockDim.x) {
      const unsigned kept = mask.kept<WeightMask::patch_queries>(
          (origin.query / WeightMask::query_span * gap) + (i / across),
          (origin.key / WeightMask::key_span * gap) + (i % across));
      patches_[i / across][i % across] = static_cast<std::uint8_t>(kept);
    }
    __syncthreads();
  }

  /// `query` and `key` count within the tile.
  ZEROPAR_ATTENTION_DEVICE bool keeps(TileOrigin origin, int query, int key) const {
    const unsigned q = (origin.query % WeightMask::query_span) + static_cast<unsigned>(query);
    const unsigned k = (origin.key % WeightMask::key_span) + static_cast<unsigned>(key);
    const int bit = (WeightMask::half_of(k) * WeightMask::patch_queries) + WeightMask::word_of(q);
    return ((patches_[WeightMask::query_patch(q)][WeightMask::key_patch(k)] >> bit) & 1) != 0;
  }

 private:
  std::uint8_t patches_[(Tile + WeightMask::query_span) / WeightMask::patch_queries]
                       [(Tile + WeightMask::key_span) / WeightMask::patch_keys];
};

}  // namespace zeropar::detail::cuda::attention
