#pragma once

// Attention on tensor cores, with the softmax carried along (Dao, 2023). A block owns a tile of
// queries and walks over the keys; scores and probabilities exist only in registers.

#include "zeropar/backend/cuda/attention/dropout.hpp"
#include "zeropar/backend/cuda/attention/tiles.hpp"

namespace zeropar::detail::cuda::attention {

/// A warp takes 32 queries, so that each load from shared memory feeds four tensor-core
/// instructions; with 16, shared memory would be the limit. The keys then fill its registers, less
/// a quarter for dropout's mask. Wide heads leave room for only 16 queries, and their 32 keys let
/// two blocks share an A100's multiprocessor.
template <class T, int HeadSize, bool Drops>
struct ForwardTiling {
  using Tile = SharedTile<T, HeadSize>;
  static constexpr int warp_queries = Tile::wide ? 16 : 32;
  static constexpr int queries = flash_warps * warp_queries;
  static constexpr int keys = Tile::wide ? 32 : (Tile::padded <= 64 ? 32 : 16) * (Drops ? 3 : 4);
  static constexpr int shared_bytes = (queries + (2 * keys)) * Tile::row_bytes;
};

/// The softmax of a warp's rows of scores, taken one tile of keys at a time, in base 2.
template <int Queries>
class RunningSoftmax {
 public:
  ZEROPAR_ATTENTION_DEVICE RunningSoftmax() {
#pragma unroll
    for (int i = 0; i < rows; ++i) max_[i] = lowest_score;
  }

  /// Turns scores into unnormalised probabilities and rescales what earlier tiles left in `out`.
  template <int Keys, int Padded>
  ZEROPAR_ATTENTION_DEVICE void fold(WarpTile<Queries, Keys>& scores, float scale,
                                     WarpTile<Queries, Padded>& out) {
    float top[rows] = {};
    float fade[rows];
    scores.for_each(
        [&](float x, int i, int j, int e) { top[i] = j + e == 0 ? x : fmaxf(top[i], x); });
#pragma unroll
    for (int i = 0; i < rows; ++i) {
      const float max = fmaxf(max_[i], max_over_lanes<4>(top[i]) * scale);
      fade[i] = fast_exp2(max_[i] - max);
      max_[i] = max;
      sum_[i] *= fade[i];
    }
    out.for_each([&](float& x, int i, int, int) { x *= fade[i]; });
    scores.for_each([&](float& x, int i, int, int) {
      x = fast_exp2(fmaf(x, scale, -max_[i]));
      sum_[i] += x;
    });
  }

  /// Normalises `out` and writes the first `count` rows' natural log-sum-exp.
  template <int Padded>
  ZEROPAR_ATTENTION_DEVICE void finish(WarpTile<Queries, Padded>& out, float* log_sum_exp,
                                       int count) const {
    float inverse[rows];
#pragma unroll
    for (int i = 0; i < rows; ++i) {
      const float sum = sum_over_lanes<4>(sum_[i]);
      inverse[i] = sum == 0.0F ? 0.0F : __fdividef(1.0F, sum);
      const int row = WarpTile<Queries, Padded>::row(i);
      if (row < count && lane() % 4 == 0) log_sum_exp[row] = fmaf(max_[i], ln_2, logf(sum));
    }
    out.for_each([&](float& x, int i, int, int) { x *= inverse[i]; });
  }

 private:
  static constexpr int rows = Queries / 8;
  float max_[rows];       // of the scaled scores
  float sum_[rows] = {};  // of this lane's columns alone
};

/// Two buffers alternate: the values arrive while the keys are used, and the next keys while the
/// values are used.
template <class T, int HeadSize, bool Drops, bool Caps>
__global__ void __launch_bounds__(flash_threads, 2)
    flash_forward(kernels::AttentionForward<T> k, Geometry g, BlockOrder order) {
  if (g.idle()) return;
  using Tiling = ForwardTiling<T, HeadSize, Drops>;
  using Tile = Tiling::Tile;
  constexpr int warp_queries = Tiling::warp_queries;
  constexpr int keys = Tiling::keys;
  const Tile q_tile{dynamic_shared_memory()};
  const Tile k_tile = q_tile.from(Tiling::queries);
  const Tile v_tile = k_tile.from(keys);

  const int warp = warp_index();
  const BlockOrder::Tile block = order.query_tile();
  const HeadRows<const T> k_rows = g.kv_rows(k.k, g.kv_head_of(block.head));
  const HeadRows<const T> v_rows = g.kv_rows(k.v, g.kv_head_of(block.head));
  const HeadDocuments<RowsAre::queries> documents(k.documents, g, block.head);
  q_tile.template start_load<Tiling::queries>(g.q_rows(k.q, block.head).from(block.first));
  const Span seen = documents.reach(block.first, Tiling::queries, keys);
  k_tile.template start_load<keys>(k_rows.from(seen.begin));
  if (seen.end == 0) finish_copies();  // the zeros leave through the queries' tile

  const Tile own_q = q_tile.from(warp * warp_queries);
  const int first_query = block.first + (warp * warp_queries);
  const DocumentMask<warp_queries, Tiling::shared_bytes> document_mask(documents, first_query);
  RunningSoftmax<warp_queries> softmax;
  const MaskSource source = WeightMask::source(k.dropout.noise);
  WarpTile<warp_queries, Tile::padded> out;
  for (int first_key = seen.begin; first_key < seen.end; first_key += keys) {
    const LaneMask<Drops, warp_queries, keys, RowsAre::queries> mask(
        k.dropout, source, g, block.head, first_query, first_key);
    finish_copies();
    v_tile.template start_load<keys>(v_rows.from(first_key));
    auto scores = dot_rows<warp_queries, keys>(own_q, k_tile);
    cap_scores<Caps>(scores, g);
    mask_unseen_keys(scores, g, first_query, first_key);
    document_mask.apply(scores, first_key);
    softmax.fold(scores, g.scale * log2_e, out);
    scores.for_each([&](float& x, int i, int j, int e) { x = mask.select(x, i, j, e); });
    const auto p = rounded<T>(scores);  // frees the registers that the next copy's addresses need

    finish_copies();
    if (first_key + keys < seen.end) {
      k_tile.template start_load<keys>(k_rows.from(first_key + keys));
    }
    add_weighted_rows(out, p, v_tile);
  }
  if constexpr (Drops) out.scale(k.dropout.noise.scale);  // only now, or an fp16 p could overflow
  const int head = order.query_tile().head;
  softmax.finish(out, g.per_query(k.log_sum_exp, head) + first_query, g.sequence - first_query);
  own_q.store_through(g.q_rows(k.out, head).from(first_query), out);
}

template <int HeadSize, bool Drops, bool Caps = false, class T>
void run_flash(Queue& queue, const kernels::AttentionForward<T>& k, const Geometry& g) {
  using Tiling = ForwardTiling<T, HeadSize, Drops>;
  const BlockOrder order(k.shape.batch * k.shape.heads, g.sequence, Tiling::queries,
                         queue.multiprocessors());
  launch_flash<Tiling::shared_bytes>(queue, flash_forward<T, HeadSize, Drops, Caps>, order.blocks(),
                                     k, g, order);
}

}  // namespace zeropar::detail::cuda::attention
