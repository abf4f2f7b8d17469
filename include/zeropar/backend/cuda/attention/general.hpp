#pragma once

// Attention for any dtype, head size and alignment, in fp32 arithmetic with no tensor cores. It has
// the flash kernels' structure, but passes a head through shared memory in slices, and gives a wide
// head's results to several blocks, each of which recomputes the scores.

#include <algorithm>

#include "zeropar/backend/cuda/attention/documents.hpp"
#include "zeropar/backend/cuda/attention/dropout.hpp"
#include "zeropar/backend/cuda/attention/geometry.hpp"
#include "zeropar/backend/cuda/queue.hpp"

namespace zeropar::detail::cuda::attention::general {

/// A block is a square of 16 x 16 threads, each with 4 x 4 elements of a 64 x 64 tile.
inline constexpr int side = 16;
inline constexpr int threads = side * side;
inline constexpr int tile = 4 * side;
inline constexpr int result_tiles = 2;
inline constexpr int result_columns = result_tiles * tile;
inline constexpr Index max_head_size = Index{65535} * result_columns;  // a grid's height

ZEROPAR_ATTENTION_DEVICE int across() { return static_cast<int>(threadIdx.x % side); }
ZEROPAR_ATTENTION_DEVICE int own_row(int i) {
  return (4 * static_cast<int>(threadIdx.x / side)) + i;
}
ZEROPAR_ATTENTION_DEVICE int own_column(int j) { return across() + (side * j); }

template <int Count, class Body>
ZEROPAR_ATTENTION_DEVICE void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < Count; ++i) body(i);
}

/// `at[i][j]` is the element (own_row(i), own_column(j)) of a tile.
struct Scores {
  float at[4][4] = {};

  template <class Body>
  ZEROPAR_ATTENTION_DEVICE void for_each(const Body& body) {
    unrolled<16>([&](int n) { body(at[n / 4][n % 4], n / 4, n % 4); });
  }
};

/// A block's `result_columns` of out or of a gradient. A thread has runs of four columns.
struct Result {
  float at[4][4 * result_tiles] = {};

  ZEROPAR_ATTENTION_DEVICE static int first_column() {
    return static_cast<int>(blockIdx.y) * result_columns;
  }

  ZEROPAR_ATTENTION_DEVICE void scale_row(int i, float factor) {
    unrolled<4 * result_tiles>([&](int j) { at[i][j] *= factor; });
  }

  template <class T>
  ZEROPAR_ATTENTION_DEVICE void store(HeadRows<T> target, int head_size, float factor) const {
    unrolled<4>([&](int i) {
      unrolled<4 * result_tiles>([&](int j) {
        const int column = first_column() + (j / 4 * tile) + (4 * across()) + (j % 4);
        if (own_row(i) < target.count && column < head_size) {
          target[own_row(i)][column] = from_float<T>(at[i][j] * factor);
        }
      });
    });
  }
};

/// The shared memory of a block, and the two products that go through it. All threads call them.
class Products {
 public:
  /// left[tile, head_size] right[tile, head_size]^T, with zeros for rows past the end.
  template <class T>
  ZEROPAR_ATTENTION_DEVICE Scores dot_rows(HeadRows<const T> left, HeadRows<const T> right,
                                           int head_size) {
    Scores dots;
    for (int first = 0; first < head_size; first += tile) {
      const int columns = min(tile, head_size - first);
      __syncthreads();
      load(left_, left.from(0, first), columns);
      load(right_, right.from(0, first), columns);
      __syncthreads();
      if (own_row(0) >= left.count) continue;
#pragma unroll 1
      for (int run = 0; 4 * run < columns; ++run) {
        Run a[4];
        Run b[4];
        unrolled<4>([&](int i) {
          a[i] = left_[own_row(i)][run];
          b[i] = right_[own_column(i)][run];
        });
        unrolled<4>([&](int d) {
          dots.for_each([&](float& x, int i, int j) { x = fmaf(a[i].at[d], b[j].at[d], x); });
        });
      }
    }
    return dots;
  }

  /// sum += weights[tile, tile] terms[tile, this block's columns].
  template <class T>
  ZEROPAR_ATTENTION_DEVICE void add_weighted_rows(Result& sum, Scores& weights,
                                                  HeadRows<const T> terms, int head_size) {
    unrolled<result_tiles>([&](int t) {
      const int first = Result::first_column() + (t * tile);
      if (first >= head_size) return;
      __syncthreads();
      if (t == 0) {
        weights.for_each([&](float x, int i, int j) { set(left_, own_row(i), own_column(j), x); });
      }
      load(right_, terms.from(0, first), head_size - first);
      __syncthreads();
#pragma unroll 1
      for (int run = 0; 4 * run < min(tile, terms.count); ++run) {
        Run a[4];
        Run b[4];
        unrolled<4>([&](int i) {
          a[i] = left_[own_row(i)][run];
          b[i] = right_[(4 * run) + i][across()];
        });
        unrolled<64>([&](int n) {
          float& x = sum.at[n / 4 % 4][(4 * t) + (n % 4)];
          x = fmaf(a[n / 4 % 4].at[n / 16], b[n / 16].at[n % 4], x);
        });
      }
    });
  }

 private:
  struct alignas(16) Run {
    float at[4];
  };
  using Tile = Run[tile][side + 1];  // the spare run moves each row to other banks

  ZEROPAR_ATTENTION_DEVICE static void set(Tile& to, int row, int column, float x) {
    to[row][column / 4].at[column % 4] = x;
  }

  template <class T>
  ZEROPAR_ATTENTION_DEVICE static void load(Tile& to, HeadRows<const T> from, int columns) {
    const int column = static_cast<int>(threadIdx.x % tile);
    const int first = static_cast<int>(threadIdx.x / tile);
    const int rows = column < columns ? from.count : 0;
    const T* next = from[first] + column;
#pragma unroll 8
    for (int pass = 0; pass < tile; pass += threads / tile) {
      set(to, first + pass, column, first + pass < rows ? to_float(*next) : 0.0F);
      next += Index{threads / tile} * from.stride;
    }
  }

  Tile left_;
  Tile right_;
};

/// Dropout of this thread's `Scores`. Without `Drops` it changes nothing and costs nothing.
template <bool Drops, RowsAre Rows>
class ScoreMask {
 public:
  /// All threads call this.
  ZEROPAR_ATTENTION_DEVICE ScoreMask(const kernels::AttentionDropout& dropout, const Geometry& g,
                                     int head, int first_query, int first_key)
      : scale_(dropout.noise.scale) {
    if constexpr (Drops) {
      __shared__ BlockMask<tile> mask;
      const TileOrigin origin(dropout, first_query, first_key);
      mask.draw(HeadMask(dropout, WeightMask::source(dropout.noise), g, head), origin);
#pragma unroll 1
      for (int n = 0; n < 16; ++n) {
        const int row = own_row(n / 4);
        const int column = own_column(n % 4);
        const bool kept = Rows == RowsAre::queries ? mask.keeps(origin, row, column)
                                                   : mask.keeps(origin, column, row);
        kept_ |= (kept ? 1U : 0U) << n;
      }
    }
  }

  ZEROPAR_ATTENTION_DEVICE void apply(Scores& scores) const {
    if constexpr (Drops) {
      scores.for_each([&](float& x, int i, int j) {
        x = ((kept_ >> ((4 * i) + j)) & 1) != 0 ? x * scale_ : 0.0F;
      });
    }
  }

 private:
  float scale_;
  unsigned kept_ = 0;
};

ZEROPAR_ATTENTION_DEVICE void cap_scores(Scores& scores, const Geometry& g) {
  if (g.cap > 0.0F) scores.for_each([&](float& x, int, int) { x = g.capped(x); });
}

/// Masks the scores that pair two documents.
template <RowsAre Rows>
ZEROPAR_ATTENTION_DEVICE void mask_other_documents(Scores& scores,
                                                   const HeadDocuments<Rows>& documents,
                                                   int first_row, int first_column) {
  if (!documents) return;
  unrolled<4>([&](int i) {
    const Span own = documents.columns_of(first_row + own_row(i)).from(first_column);
    unrolled<4>([&](int j) {
      if (!own.contains(own_column(j))) scores.at[i][j] = masked_score;
    });
  });
}

ZEROPAR_ATTENTION_DEVICE bool writes_row_totals(int query, const Geometry& g) {
  return blockIdx.y == 0 && across() == 0 && query < g.sequence;
}

template <class T, bool Drops>
__global__ void __launch_bounds__(threads, 2)
    forward(kernels::AttentionForward<T> k, Geometry g, BlockOrder order) {
  if (g.idle()) return;
  __shared__ Products products;
  const BlockOrder::Tile block = order.query_tile();
  const HeadRows<const T> q_rows = g.q_rows(k.q, block.head).from(block.first);
  const HeadRows<const T> k_rows = g.kv_rows(k.k, g.kv_head_of(block.head));
  const HeadRows<const T> v_rows = g.kv_rows(k.v, g.kv_head_of(block.head));
  Result out;
  float max[4] = {lowest_score, lowest_score, lowest_score, lowest_score};
  float sum[4] = {};  // of this thread's columns alone
  const HeadDocuments<RowsAre::queries> documents(k.documents, g, block.head);
  const Span keys = documents.reach(block.first, tile, tile);
  for (int first_key = keys.begin; first_key < keys.end; first_key += tile) {
    const ScoreMask<Drops, RowsAre::queries> mask(k.dropout, g, block.head, block.first, first_key);
    Scores p = products.dot_rows(q_rows, k_rows.from(first_key), g.head_size);
    cap_scores(p, g);
    mask_other_documents(p, documents, block.first, first_key);
    p.for_each([&](float& x, int i, int j) {
      if (first_key + own_column(j) >= g.keys_seen_by(block.first + own_row(i))) x = masked_score;
    });
    unrolled<4>([&](int i) {
      const float top = fmaxf(fmaxf(p.at[i][0], p.at[i][1]), fmaxf(p.at[i][2], p.at[i][3]));
      const float previous = max[i];
      max[i] = fmaxf(previous, max_over_lanes<side>(top) * g.scale);
      const float fade = expf(previous - max[i]);
      sum[i] *= fade;
      out.scale_row(i, fade);
    });
    p.for_each([&](float& x, int i, int) {
      x = expf(fmaf(x, g.scale, -max[i]));
      sum[i] += x;
    });
    mask.apply(p);
    products.add_weighted_rows(out, p, v_rows.from(first_key), g.head_size);
  }
  unrolled<4>([&](int i) {
    const float total = sum_over_lanes<side>(sum[i]);
    out.scale_row(i, total == 0.0F ? 0.0F : 1.0F / total);
    if (const int query = block.first + own_row(i); writes_row_totals(query, g)) {
      g.per_query(k.log_sum_exp, block.head)[query] = max[i] + logf(total);
    }
  });
  out.store(g.q_rows(k.out, block.head).from(block.first), g.head_size, 1.0F);
}

/// Writes dq, and dout . out to overlaps[batch, heads, sequence].
template <class T, bool Drops>
__global__ void __launch_bounds__(threads, 2)
    query_gradients(kernels::AttentionBackward<T> k, Geometry g, BlockOrder order,
                    float* overlaps) {
  if (g.idle()) return;
  __shared__ Products products;
  const BlockOrder::Tile block = order.query_tile();
  const HeadRows<const T> q_rows = g.q_rows(k.q, block.head).from(block.first);
  const HeadRows<const T> dout_rows = g.q_rows(k.dout, block.head).from(block.first);
  const HeadRows<const T> out_rows = g.q_rows(k.out, block.head).from(block.first);
  const HeadRows<const T> k_rows = g.kv_rows(k.k, g.kv_head_of(block.head));
  const HeadRows<const T> v_rows = g.kv_rows(k.v, g.kv_head_of(block.head));
  float log_sum_exp[4] = {};
  float overlap[4] = {};
  unrolled<4>([&](int i) {
    const int query = block.first + own_row(i);
    if (query < g.sequence) {
      log_sum_exp[i] = g.per_query(k.log_sum_exp, block.head)[query];
#pragma unroll 1
      for (int d = across(); d < g.head_size; d += side) {
        overlap[i] += to_float(dout_rows[own_row(i)][d]) * to_float(out_rows[own_row(i)][d]);
      }
    }
    overlap[i] = sum_over_lanes<side>(overlap[i]);
    if (writes_row_totals(query, g)) g.per_query(overlaps, block.head)[query] = overlap[i];
  });

  Result dq;
  const HeadDocuments<RowsAre::queries> documents(k.documents, g, block.head);
  const Span keys = documents.reach(block.first, tile, tile);
  for (int first_key = keys.begin; first_key < keys.end; first_key += tile) {
    const ScoreMask<Drops, RowsAre::queries> mask(k.dropout, g, block.head, block.first, first_key);
    Scores scores = products.dot_rows(q_rows, k_rows.from(first_key), g.head_size);
    cap_scores(scores, g);
    mask_other_documents(scores, documents, block.first, first_key);
    Scores ds = products.dot_rows(dout_rows, v_rows.from(first_key), g.head_size);
    mask.apply(ds);
    ds.for_each([&](float& x, int i, int j) {
      const bool seen = first_key + own_column(j) < g.keys_seen_by(block.first + own_row(i));
      x = seen ? expf(fmaf(scores.at[i][j], g.scale, -log_sum_exp[i])) * (x - overlap[i]) : 0.0F;
      if (g.cap > 0.0F) x *= g.cap_slope(scores.at[i][j]);
    });
    products.add_weighted_rows(dq, ds, k_rows.from(first_key), g.head_size);
  }
  dq.store(g.q_rows(k.dq, block.head).from(block.first), g.head_size, g.scale);
}

/// Writes dk and dv, adding up a group's query heads in order. Scores are [keys, queries].
template <class T, bool Drops>
__global__ void __launch_bounds__(threads, 1)
    key_gradients(kernels::AttentionBackward<T> k, Geometry g, BlockOrder order,
                  const float* overlaps) {
  if (g.idle()) return;
  __shared__ Products products;
  const BlockOrder::Tile block = order.key_tile();
  const HeadRows<const T> k_rows = g.kv_rows(k.k, block.head).from(block.first);
  const HeadRows<const T> v_rows = g.kv_rows(k.v, block.head).from(block.first);
  Result dk;
  Result dv;
  for (int head = block.head * g.group; head < (block.head + 1) * g.group; ++head) {
    const HeadDocuments<RowsAre::keys> documents(k.documents, g, head);
    const Span queries = documents.reach(block.first, tile, tile);
    for (int first = queries.begin; first < queries.end; first += tile) {
      const HeadRows<const T> q_rows = g.q_rows(k.q, head).from(first);
      const HeadRows<const T> dout_rows = g.q_rows(k.dout, head).from(first);
      const ScoreMask<Drops, RowsAre::keys> mask(k.dropout, g, head, first, block.first);
      Scores p = products.dot_rows(k_rows, q_rows, g.head_size);
      cap_scores(p, g);
      mask_other_documents(p, documents, block.first, first);
      Scores ds = products.dot_rows(v_rows, dout_rows, g.head_size);
      mask.apply(ds);
      unrolled<4>([&](int j) {
        const int query = first + own_column(j);
        const bool present = query < g.sequence;
        const float log_sum_exp = present ? g.per_query(k.log_sum_exp, head)[query] : 0.0F;
        const float overlap = present ? g.per_query(overlaps, head)[query] : 0.0F;
        unrolled<4>([&](int i) {
          const bool seen = present && block.first + own_row(i) < g.keys_seen_by(query);
          const float slope = g.cap > 0.0F ? g.cap_slope(p.at[i][j]) : 1.0F;
          p.at[i][j] = seen ? expf(fmaf(p.at[i][j], g.scale, -log_sum_exp)) : 0.0F;
          ds.at[i][j] = p.at[i][j] * (ds.at[i][j] - overlap) * slope;
        });
      });
      mask.apply(p);
      products.add_weighted_rows(dv, p, dout_rows, g.head_size);
      products.add_weighted_rows(dk, ds, q_rows, g.head_size);
    }
  }
  dk.store(g.kv_rows(k.dk, block.head).from(block.first), g.head_size, g.scale);
  dv.store(g.kv_rows(k.dv, block.head).from(block.first), g.head_size, 1.0F);
}

/// Heads of size zero still have a log-sum-exp.
inline LaunchShape launch_shape(const BlockOrder& order, Index head_size) {
  require(head_size <= max_head_size, "attention: the head size ", head_size,
          " exceeds the CUDA limit of ", max_head_size);
  const Index height = std::max<Index>(1, ceil_div(head_size, result_columns));
  return {dim3(order.blocks(), static_cast<unsigned>(height)), threads};
}

template <bool Drops, class T>
void run(Queue& queue, const kernels::AttentionForward<T>& k, const Geometry& g) {
  const BlockOrder order(k.shape.batch * k.shape.heads, g.sequence, tile, queue.multiprocessors());
  queue.launch(forward<T, Drops>, launch_shape(order, g.head_size), k, g, order);
}

template <bool Drops, class T>
void run(Queue& queue, const kernels::AttentionBackward<T>& k, const Geometry& g) {
  const BlockOrder by_query(k.shape.batch * k.shape.heads, g.sequence, tile,
                            queue.multiprocessors());
  const BlockOrder by_key(k.shape.batch * k.shape.kv_heads, g.keys, tile, queue.multiprocessors());
  float* overlaps = queue.scratch(k.shape.batch * k.shape.heads * g.sequence);
  queue.launch(query_gradients<T, Drops>, launch_shape(by_query, g.head_size), k, g, by_query,
               overlaps);
  queue.launch(key_gradients<T, Drops>, launch_shape(by_key, g.head_size), k, g, by_key, overlaps);
}

}  // namespace zeropar::detail::cuda::attention::general
