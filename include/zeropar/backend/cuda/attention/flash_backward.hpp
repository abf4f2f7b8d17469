#pragma once

// Attention's gradients on tensor cores. With p the probabilities, recomputed from the log-sum-exp:
//   dv = p^T dout,  ds = p * (dout v^T - overlap),  dq = scale ds k,  dk = scale ds^T q,
// where a query's overlap is dout . out. One kernel owns queries and another owns keys. That
// computes p and ds twice, but needs no atomics, so the bits repeat. Dropout masks and scales the p
// of dv, and dout v^T.

#include <algorithm>

#include "zeropar/backend/cuda/attention/dropout.hpp"
#include "zeropar/backend/cuda/attention/tiles.hpp"

namespace zeropar::detail::cuda::attention {

/// Each kernel keeps two tiles that it owns, and two stages of the two tiles that it walks over.
/// A warp's results take up to 128 registers a lane, and p and ds what then remains. With
/// wide heads, shared memory limits the tiles that are walked over to 16 rows.
template <class T, int HeadSize, bool Drops>
struct QueryGradientTiling {
  using Tile = SharedTile<T, HeadSize>;
  static constexpr int warp_queries = Tile::wide ? 16 : 32;
  static constexpr int queries = flash_warps * warp_queries;
  static constexpr int keys = Tile::wide ? 16 : (Tile::padded <= 64 ? 64 : 32) / (Drops ? 2 : 1);
  static constexpr int shared_bytes = ((2 * queries) + (4 * keys)) * Tile::row_bytes;
};

/// What the owner of the keys needs to know of a query.
struct alignas(8) QueryTotals {
  float log2_sum_exp;
  float overlap;
};

template <class T, int HeadSize>
struct KeyGradientTiling {
  using Tile = SharedTile<T, HeadSize>;
  static constexpr int warp_keys = Tile::padded <= 64 ? 32 : 16;
  static constexpr int keys = flash_warps * warp_keys;
  static constexpr int queries = Tile::wide ? 16 : Tile::padded <= 64 ? 32 : 64;
  static constexpr int totals_bytes = queries * static_cast<int>(sizeof(QueryTotals));
  static constexpr int stage_bytes = (2 * queries * Tile::row_bytes) + totals_bytes;
  static constexpr int shared_bytes = (2 * keys * Tile::row_bytes) + (2 * stage_bytes);
};

/// The working memory of one backward pass.
struct BackwardScratch {
  QueryTotals* totals;  // [batch, heads, padded_sequence], zero past the end of the sequence
  int padded_sequence;
  /// Where too few blocks own keys to fill the GPU, each group of query heads is cut into parts.
  Divisor parts;
  int part_heads;
  float* partial_sums;  // [parts, 2, kv_elements] of dk and dv, unless there is one part
  Index kv_elements;

  ZEROPAR_ATTENTION_DEVICE QueryTotals* totals_of(int head) const {
    return totals + (Index{head} * padded_sequence);
  }
};

/// The dot product of two rows, taken by four neighbouring lanes. Zero unless `present`.
template <int HeadSize, class T>
ZEROPAR_ATTENTION_DEVICE float row_overlap(const T* a, const T* b, bool present) {
  float sum = 0;
#pragma unroll
  for (int first = 0; first < HeadSize / 8; first += 4) {
    const int chunk = first + (lane() % 4);
    const bool inside = present && chunk < HeadSize / 8;
    const uint4 x = inside ? reinterpret_cast<const uint4*>(a)[chunk] : uint4{};
    const uint4 y = inside ? reinterpret_cast<const uint4*>(b)[chunk] : uint4{};
    const auto add = [&](Pair from_a, Pair from_b) {
      const float2 u = unpack<T>(from_a);
      const float2 v = unpack<T>(from_b);
      sum = fmaf(u.y, v.y, fmaf(u.x, v.x, sum));
    };
    add(x.x, y.x);
    add(x.y, y.y);
    add(x.z, y.z);
    add(x.w, y.w);
  }
  return sum_over_lanes<4>(sum);
}

/// Writes dq, and the totals that `flash_key_gradients` reads.
template <class T, int HeadSize, bool Drops, bool Caps>
__global__ void __launch_bounds__(flash_threads, 2)
    flash_query_gradients(kernels::AttentionBackward<T> k, Geometry g, BlockOrder order,
                          BackwardScratch scratch) {
  if (g.idle()) return;
  using Tiling = QueryGradientTiling<T, HeadSize, Drops>;
  using Tile = Tiling::Tile;
  constexpr int warp_queries = Tiling::warp_queries;
  constexpr int keys = Tiling::keys;
  using Scores = WarpTile<warp_queries, keys>;
  const Tile q_tile{dynamic_shared_memory()};
  const Tile dout_tile = q_tile.from(Tiling::queries);
  const auto k_tile = [&](int first_key) {  // followed by the values
    return dout_tile.from(Tiling::queries + (2 * (first_key & keys)));
  };

  const int warp = warp_index();
  const BlockOrder::Tile block = order.query_tile();
  const HeadRows<const T> k_rows = g.kv_rows(k.k, g.kv_head_of(block.head));
  const HeadRows<const T> v_rows = g.kv_rows(k.v, g.kv_head_of(block.head));
  const HeadRows<const T> dout_rows = g.q_rows(k.dout, block.head);
  const auto start_stage = [&](int first_key) {
    k_tile(first_key).template start_load<keys>(k_rows.from(first_key));
    k_tile(first_key).from(keys).template start_load<keys>(v_rows.from(first_key));
  };
  q_tile.template start_load<Tiling::queries>(g.q_rows(k.q, block.head).from(block.first));
  dout_tile.template start_load<Tiling::queries>(dout_rows.from(block.first));
  const HeadDocuments<RowsAre::queries> documents(k.documents, g, block.head);
  const Span seen = documents.reach(block.first, Tiling::queries, keys);
  start_stage(seen.begin);
  if (seen.end == 0) finish_copies();  // the zeros leave through the queries' tile

  const int first_query = block.first + (warp * warp_queries);
  const DocumentMask<warp_queries, Tiling::shared_bytes> document_mask(documents, first_query);
  QueryTotals totals[Scores::rows];
#pragma unroll
  for (int i = 0; i < Scores::rows; ++i) {
    const int query = first_query + Scores::row(i);
    const bool present = query < g.sequence;
    totals[i] = {
        present ? g.per_query(k.log_sum_exp, block.head)[query] * log2_e : 0.0F,
        row_overlap<HeadSize>(dout_rows[query], g.q_rows(k.out, block.head)[query], present)};
  }
#pragma unroll
  for (int i = 0; i < Scores::rows; ++i) {
    if (lane() % 4 == 0) scratch.totals_of(block.head)[first_query + Scores::row(i)] = totals[i];
  }

  const Tile own_q = q_tile.from(warp * warp_queries);
  const Tile own_dout = dout_tile.from(warp * warp_queries);
  const int warp_end =
      first_query < g.sequence ? g.keys_seen_by(first_query + warp_queries - 1) : 0;
  const float scale = g.scale * log2_e;
  const MaskSource source = WeightMask::source(k.dropout.noise);
  WarpTile<warp_queries, Tile::padded> dq;
  for (int first_key = seen.begin; first_key < seen.end; first_key += keys) {
    finish_copies();
    if (first_key + keys < seen.end) start_stage(first_key + keys);
    if (first_key >= warp_end) continue;

    const LaneMask<Drops, warp_queries, keys, RowsAre::queries> mask(
        k.dropout, source, g, block.head, first_query, first_key);
    Scores scores = dot_rows<warp_queries, keys>(own_q, k_tile(first_key));
    cap_scores<Caps>(scores, g);
    mask_unseen_keys(scores, g, first_query, first_key);
    document_mask.apply(scores, first_key);
    Scores ds = dot_rows<warp_queries, keys>(own_dout, k_tile(first_key).from(keys));
    ds.for_each([&](float& x, int i, int j, int e) {
      const float p = fast_exp2(fmaf(scores.at[i][j][e], scale, -totals[i].log2_sum_exp));
      if constexpr (Drops) x = mask.select(x * k.dropout.noise.scale, i, j, e);
      x = p * (x - totals[i].overlap);
      if constexpr (Caps) x *= g.cap_slope(scores.at[i][j][e]);
    });
    add_weighted_rows(dq, rounded<T>(ds), k_tile(first_key));
  }
  dq.scale(g.scale);
  own_q.store_through(g.q_rows(k.dq, block.head).from(first_query), dq);
}

/// Masks scores[keys, queries] causally. Padding needs no mask: a query past the end has a zero
/// dout and overlap, and a key past the end only reaches its own row of the results.
template <int Keys, int Queries>
ZEROPAR_ATTENTION_DEVICE void mask_earlier_queries(WarpTile<Keys, Queries>& scores,
                                                   const Geometry& g, int first_key,
                                                   int first_query) {
  using Scores = WarpTile<Keys, Queries>;
  if (g.first_query_seeing(first_key + Keys - 1) <= first_query) return;
  scores.for_each([&](float& score, int i, int j, int e) {
    const int earlier = first_key + Scores::row(i) - first_query - Scores::column(0);
    score = (8 * j) + e < earlier ? masked_score : score;
  });
}

/// Scores become p and dp becomes ds, both [keys, queries]. The queries' totals are in shared
/// memory.
template <bool Caps, int Keys, int Queries>
ZEROPAR_ATTENTION_DEVICE void differentiate_softmax(WarpTile<Keys, Queries>& scores,
                                                    WarpTile<Keys, Queries>& dp, const Geometry& g,
                                                    float scale, unsigned totals_address) {
  using Scores = WarpTile<Keys, Queries>;
#pragma unroll
  for (int j = 0; j < Scores::pairs; ++j) {
    const uint4 bits = load_shared(
        totals_address + static_cast<unsigned>(Scores::column(j) * bytes_of<QueryTotals>));
    const QueryTotals totals[] = {{__uint_as_float(bits.x), __uint_as_float(bits.y)},
                                  {__uint_as_float(bits.z), __uint_as_float(bits.w)}};
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        float& p = scores.at[i][j][e];
        const float slope = Caps ? g.cap_slope(p) : 1.0F;
        p = fast_exp2(fmaf(p, scale, -totals[e].log2_sum_exp));
        dp.at[i][j][e] = p * (dp.at[i][j][e] - totals[e].overlap) * slope;
      }
    }
  }
}

template <int HeadSize, int Rows, int Padded>
ZEROPAR_ATTENTION_DEVICE void store_unrounded(HeadRows<float> target,
                                              const WarpTile<Rows, Padded>& values) {
  using Values = WarpTile<Rows, Padded>;
#pragma unroll
  for (int i = 0; i < Values::rows; ++i) {
    if (Values::row(i) >= target.count) continue;
#pragma unroll
    for (int j = 0; j < HeadSize / 8; ++j) {
      *reinterpret_cast<float2*>(target[Values::row(i)] + Values::column(j)) = {values.at[i][j][0],
                                                                                values.at[i][j][1]};
    }
  }
}

/// What one launch computes. With wide heads, dk and dv do not fit in the registers together.
enum class Gives : std::uint8_t { dk, dv, both };

/// Writes dk and dv, or one part of them, adding up query heads in a fixed order. Scores are held
/// as [keys, queries], which makes p^T and ds^T left operands with no transposition.
template <class T, int HeadSize, bool Drops, bool Caps, Gives Wanted>
__global__ void __launch_bounds__(flash_threads, 2)
    flash_key_gradients(kernels::AttentionBackward<T> k, Geometry g, BlockOrder order,
                        BackwardScratch scratch) {
  if (g.idle()) return;
  using Tiling = KeyGradientTiling<T, HeadSize>;
  using Tile = Tiling::Tile;
  constexpr int warp_keys = Tiling::warp_keys;
  constexpr int queries = Tiling::queries;
  constexpr bool gives_dk = Wanted != Gives::dv;
  constexpr bool gives_dv = Wanted != Gives::dk;
  using Scores = WarpTile<warp_keys, queries>;
  const Tile k_tile{dynamic_shared_memory()};
  const Tile v_tile = k_tile.from(Tiling::keys);
  const auto q_tile = [&](unsigned stage) {  // followed by dout and the totals
    return Tile{v_tile.from(Tiling::keys).address + (stage * Tiling::stage_bytes)};
  };

  const int warp = warp_index();
  const BlockOrder::Tile block = order.key_tile();
  const int kv_head = scratch.parts.quotient(block.head);
  const int part = scratch.parts.remainder(block.head);
  const int first_head = (kv_head * g.group) + (part * scratch.part_heads);
  const int heads = min(scratch.part_heads, g.group - (part * scratch.part_heads));
  const HeadRows<const T> q_rows = g.q_rows(k.q, first_head);
  const HeadRows<const T> dout_rows = g.q_rows(k.dout, first_head);
  const auto start_stage = [&](unsigned stage, int head, int first_query) {
    const Tile tile = q_tile(stage);
    tile.template start_load<queries>(q_rows.from(first_query, head * HeadSize));
    tile.from(queries).template start_load<queries>(dout_rows.from(first_query, head * HeadSize));
    if (threadIdx.x < queries / 2) {
      start_copy(tile.from(2 * queries).address + (16 * threadIdx.x),
                 scratch.totals_of(first_head + head) + first_query + (Index{2} * threadIdx.x));
    }
  };
  k_tile.template start_load<Tiling::keys>(g.kv_rows(k.k, kv_head).from(block.first));
  if constexpr (gives_dk)
    v_tile.template start_load<Tiling::keys>(g.kv_rows(k.v, kv_head).from(block.first));
  const HeadDocuments<RowsAre::keys> documents(k.documents, g, first_head);
  const Span seeing = documents.reach(block.first, Tiling::keys, queries);
  start_stage(0, 0, seeing.begin);
  if (seeing.end == 0) finish_copies();  // the zeros leave through the keys' and values' tiles

  const Tile own_k = k_tile.from(warp * warp_keys);
  const Tile own_v = v_tile.from(warp * warp_keys);
  const int first_key = block.first + (warp * warp_keys);
  const DocumentMask<warp_keys, Tiling::shared_bytes> document_mask(documents, first_key);
  const float scale = g.scale * log2_e;
  const MaskSource source = WeightMask::source(k.dropout.noise);
  WarpTile<warp_keys, Tile::padded> dk;
  WarpTile<warp_keys, Tile::padded> dv;
  int next_head = seeing.end == 0 ? heads : 0;
  int next_query = seeing.begin;
  for (unsigned stage = 0; next_head < heads; stage ^= 1) {
    const int head = first_head + next_head;
    const int first_query = next_query;
    next_query += queries;
    if (next_query >= seeing.end) {
      next_query = seeing.begin;
      ++next_head;
    }
    finish_copies();
    if (next_head < heads) start_stage(stage ^ 1, next_head, next_query);
    if (first_key >= g.keys || first_query + queries <= g.first_query_seeing(first_key)) continue;

    const LaneMask<Drops, queries, warp_keys, RowsAre::keys> mask(k.dropout, source, g, head,
                                                                  first_query, first_key);
    const Tile dout_tile = q_tile(stage).from(queries);
    Scores p = dot_rows<warp_keys, queries>(own_k, q_tile(stage));
    cap_scores<Caps>(p, g);
    mask_earlier_queries(p, g, first_key, first_query);
    document_mask.apply(p, first_query);
    Scores ds = gives_dk ? dot_rows<warp_keys, queries>(own_v, dout_tile) : Scores{};
    if constexpr (Drops) {
      ds.for_each([&](float& x, int i, int j, int e) {
        x = mask.select(x * k.dropout.noise.scale, i, j, e);
      });
    }
    differentiate_softmax<Caps>(p, ds, g, scale, dout_tile.from(queries).address);
    p.for_each([&](float& x, int i, int j, int e) { x = mask.select(x, i, j, e); });
    if constexpr (gives_dv) add_weighted_rows(dv, rounded<T>(p), dout_tile);
    if constexpr (gives_dk) add_weighted_rows(dk, rounded<T>(ds), q_tile(stage));
  }

  dk.scale(g.scale);
  if constexpr (Drops) dv.scale(k.dropout.noise.scale);
  const int owner = order.key_tile().head;
  const auto own_rows = [&](auto* x) {
    return g.kv_rows(x, scratch.parts.quotient(owner)).from(first_key);
  };
  if (scratch.parts.value() == 1) {
    if constexpr (gives_dk) own_k.store_through(own_rows(k.dk), dk);
    if constexpr (gives_dv) own_v.store_through(own_rows(k.dv), dv);
  } else {
    float* sums = scratch.partial_sums + (scratch.kv_elements * 2 * scratch.parts.remainder(owner));
    if constexpr (gives_dk) store_unrounded<HeadSize>(own_rows(sums), dk);
    if constexpr (gives_dv) store_unrounded<HeadSize>(own_rows(sums + scratch.kv_elements), dv);
  }
}

inline constexpr int sum_parts_threads = 256;

/// A thread adds up four elements of dk (in the grid's first row) or of dv (in its second).
template <class T>
__global__ void __launch_bounds__(sum_parts_threads)
    flash_sum_parts(T* dk, T* dv, Geometry g, BackwardScratch scratch) {
  if (g.idle()) return;
  const Index at = 4 * ((Index{blockIdx.x} * sum_parts_threads) + threadIdx.x);
  if (at >= scratch.kv_elements) return;
  float4 sum{};
  for (Index row = blockIdx.y; row < Index{2} * scratch.parts.value(); row += 2) {
    const float4 x =
        *reinterpret_cast<const float4*>(scratch.partial_sums + (row * scratch.kv_elements) + at);
    sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
  }
  *reinterpret_cast<uint2*>((blockIdx.y == 0 ? dk : dv) + at) = {pack<T>(sum.x, sum.y),
                                                                 pack<T>(sum.z, sum.w)};
}

/// The partial sums stay small: at most one tile of keys for each of `balanced_blocks`.
inline BackwardScratch plan_scratch(Queue& queue, const kernels::AttentionShape& s, int query_tile,
                                    int key_tile) {
  const Index key_blocks = s.batch * s.kv_heads * ceil_div(s.keys(), key_tile);
  const Index most_parts =
      std::max<Index>(1, balanced_blocks(queue.multiprocessors()) / key_blocks);
  const Index part_heads = ceil_div(s.heads / s.kv_heads, most_parts);
  const Index parts = ceil_div(s.heads / s.kv_heads, part_heads);
  const Index padded_sequence = round_up(s.sequence, query_tile);
  const Index queries = s.batch * s.heads * padded_sequence;
  const Index kv_elements = s.batch * s.keys() * s.kv_heads * s.head_size;
  float* floats = queue.scratch(2 * (queries + (parts > 1 ? parts * kv_elements : 0)));
  return {.totals = reinterpret_cast<QueryTotals*>(floats),
          .padded_sequence = static_cast<int>(padded_sequence),
          .parts = Divisor(parts),
          .part_heads = static_cast<int>(part_heads),
          .partial_sums = floats + (2 * queries),
          .kv_elements = kv_elements};
}

template <int HeadSize, bool Drops, bool Caps = false, class T>
void run_flash(Queue& queue, const kernels::AttentionBackward<T>& k, const Geometry& g) {
  using ByQuery = QueryGradientTiling<T, HeadSize, Drops>;
  using ByKey = KeyGradientTiling<T, HeadSize>;
  static_assert(ByQuery::queries % ByKey::queries == 0);
  const BlockOrder query_order(k.shape.batch * k.shape.heads, g.sequence, ByQuery::queries,
                               queue.multiprocessors());
  const BackwardScratch scratch = plan_scratch(queue, k.shape, ByQuery::queries, ByKey::keys);
  const BlockOrder key_order(k.shape.batch * k.shape.kv_heads * scratch.parts.value(), g.keys,
                             ByKey::keys, queue.multiprocessors());
  launch_flash<ByQuery::shared_bytes>(queue, flash_query_gradients<T, HeadSize, Drops, Caps>,
                                      query_order.blocks(), k, g, query_order, scratch);
  const auto launch_by_key = [&](auto kernel) {
    launch_flash<ByKey::shared_bytes>(queue, kernel, key_order.blocks(), k, g, key_order, scratch);
  };
  if constexpr (ByKey::Tile::wide) {
    launch_by_key(flash_key_gradients<T, HeadSize, Drops, Caps, Gives::dk>);
    launch_by_key(flash_key_gradients<T, HeadSize, Drops, Caps, Gives::dv>);
  } else {
    launch_by_key(flash_key_gradients<T, HeadSize, Drops, Caps, Gives::both>);
  }
  if (scratch.parts.value() == 1) return;
  const auto blocks = static_cast<unsigned>(ceil_div(scratch.kv_elements / 4, sum_parts_threads));
  queue.launch(flash_sum_parts<T>, {dim3(blocks, 2), sum_parts_threads}, k.dk, k.dv, g, scratch);
}

}  // namespace zeropar::detail::cuda::attention
