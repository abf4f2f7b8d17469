#pragma once

// What the flash kernels share: 16-bit tiles in shared memory, fp32 tiles in a warp's registers,
// and the two tensor-core products between them.

#include "zeropar/backend/cuda/attention/documents.hpp"
#include "zeropar/backend/cuda/attention/instructions.hpp"
#include "zeropar/backend/cuda/queue.hpp"

namespace zeropar::detail::cuda::attention {

inline constexpr int flash_warps = 4;
inline constexpr int flash_threads = 32 * flash_warps;
inline constexpr float log2_e = 1.44269504F;
inline constexpr float ln_2 = 0.693147181F;

ZEROPAR_ATTENTION_DEVICE int lane() { return static_cast<int>(threadIdx.x % 32); }

/// The shuffle tells the compiler that all lanes agree, and so take the same branches on it.
ZEROPAR_ATTENTION_DEVICE int warp_index() {
  return __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);
}

/// A [Rows, Columns] fp32 matrix spread over a warp as the tensor cores want it: `at[i][j][e]` is
/// the element (row(i), column(j) + e). Four neighbouring lanes share each row.
template <int Rows, int Columns>
struct WarpTile {
  static constexpr int rows = Rows / 8;      // of one lane
  static constexpr int pairs = Columns / 8;  // in each of them

  float at[rows][pairs][2] = {};

  ZEROPAR_ATTENTION_DEVICE static int row(int i) { return (8 * i) + (lane() / 4); }
  ZEROPAR_ATTENTION_DEVICE static int column(int j) { return (8 * j) + (2 * (lane() % 4)); }

  /// Calls `body(value, i, j, e)` for each of this lane's elements.
  template <class Body>
  ZEROPAR_ATTENTION_DEVICE void for_each(const Body& body) {
#pragma unroll
    for (int j = 0; j < pairs; ++j) {
#pragma unroll
      for (int i = 0; i < rows; ++i) {
        body(at[i][j][0], i, j, 0);
        body(at[i][j][1], i, j, 1);
      }
    }
  }

  ZEROPAR_ATTENTION_DEVICE void scale(float factor) {
    for_each([&](float& x, int, int, int) { x *= factor; });
  }
};

/// Rows of one head in shared memory, padded with zeros to whole tensor-core steps. Any head size
/// that is a multiple of 8 works. The 16-byte chunk c of row r is stored at c ^ (r % 8), so that
/// eight chunks fall in different banks whether they are taken along a row or down a column.
template <class T, int HeadSize>
struct SharedTile {
  static_assert(HeadSize % 8 == 0 && sizeof(T) == 2);
  static constexpr int padded = static_cast<int>(round_up(HeadSize, 16));
  static constexpr int chunks = static_cast<int>(round_up(HeadSize, 64)) / 8;
  static constexpr int row_bytes = 16 * chunks;
  /// So wide that 16 rows of results take half of a warp's registers.
  static constexpr bool wide = HeadSize > 128;

  unsigned address;

  /// `row` is a multiple of 8.
  ZEROPAR_ATTENTION_DEVICE SharedTile from(int row) const {
    return {address + static_cast<unsigned>(row * row_bytes)};
  }

  /// Chunk `fixed ^ own` of `row`, where only `fixed` is known at compile time. Keeping its high
  /// bits out of the swizzle lets them become an instruction's constant offset.
  ZEROPAR_ATTENTION_DEVICE unsigned chunk(int row, int own, int fixed = 0) const {
    const auto of_lane = static_cast<unsigned>((row * row_bytes) + ((own ^ (row & 7)) * 16));
    return (address + (of_lane ^ static_cast<unsigned>(fixed % 8 * 16))) +
           static_cast<unsigned>(fixed / 8 * 128);
  }

  /// The block starts to copy `Rows` rows. Those past the end of `source` become zeros.
  template <int Rows>
  ZEROPAR_ATTENTION_DEVICE void start_load(HeadRows<const T> source) const {
    // A pass takes at least 8 rows, so that a thread keeps its swizzle from pass to pass.
    constexpr int across = chunks < flash_threads / 8 ? chunks : flash_threads / 8;
    constexpr int rows_per_pass = flash_threads / across;
    static_assert(across == chunks || 8 * chunks == HeadSize, "a wide head cannot be padded");
    const int first = static_cast<int>(threadIdx.x / across);
    const int own = static_cast<int>(threadIdx.x % across);
    if (8 * own >= padded) return;
    const T* next = source[first] + (8 * own);
    const auto take = [&](int row, bool present) {
#pragma unroll
      for (int further = 0; further < chunks; further += across) {
        if (present) {
          start_copy(from(row).chunk(first, own, further), next + (Index{8} * further));
        } else {
          clear_shared_chunk(from(row).chunk(first, own, further));
        }
      }
      next += Index{rows_per_pass} * source.stride;
    };
    if (source.count >= Rows && padded == HeadSize) {
#pragma unroll
      for (int row = 0; row < Rows; row += rows_per_pass) take(row, true);
    } else {
#pragma unroll 1
      for (int row = 0; row < Rows; row += rows_per_pass)
        take(row, row + first < source.count && 8 * own < HeadSize);
    }
  }

  /// The 16 x 16 block at (row, column) as the left operand of `multiply_add`.
  ZEROPAR_ATTENTION_DEVICE void load_left(Pair (&a)[4], int row, int column) const {
    load_matrices<false>(a, from(row).chunk(lane() % 16, lane() / 16, column / 8));
  }
  /// The same block as two right operands, b[0..1] and b[2..3], of 8 columns each.
  ZEROPAR_ATTENTION_DEVICE void load_right(Pair (&b)[4], int row, int column) const {
    load_matrices<true>(b, from(row).chunk(lane() % 16, lane() / 16, column / 8));
  }
  /// Its transpose as two right operands.
  ZEROPAR_ATTENTION_DEVICE void load_right_transposed(Pair (&b)[4], int row, int column) const {
    const int own_row = (lane() % 8) + (lane() / 16 * 8);
    load_matrices<false>(b, from(row).chunk(own_row, lane() / 8 % 2, column / 8));
  }

  /// A warp rounds `values` and writes them to `target`, as far as that reaches. They pass through
  /// this tile, which no other warp may be using, so that global stores are 16 bytes wide.
  template <int Rows>
  ZEROPAR_ATTENTION_DEVICE void store_through(HeadRows<T> target,
                                              const WarpTile<Rows, padded>& values) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Rows / 8; ++i) {
#pragma unroll
      for (int j = 0; j < HeadSize / 8; ++j) {
        store_shared(from(8 * i).chunk(lane() / 4, 0, j) + (4 * (threadIdx.x % 4)),
                     pack<T>(values.at[i][j][0], values.at[i][j][1]));
      }
    }
    __syncwarp();
    const int own = lane() % chunks;
#pragma unroll
    for (int pass = 0; pass < Rows; pass += 32 / chunks) {
      const int row = pass + (lane() / chunks);
      if (row < target.count && 8 * own < HeadSize) {
        reinterpret_cast<uint4*>(target[row])[own] = load_shared(chunk(row, own));
      }
    }
  }
};

/// Adds a[Rows, 16] b[16, 16] to the 16 columns of `sum` that start at `column`.
template <class T, int Rows, int Columns>
ZEROPAR_ATTENTION_DEVICE void add_block(WarpTile<Rows, Columns>& sum, int column,
                                        const Pair (&a)[Rows / 16][4], const Pair (&b)[4]) {
  const int j = column / 8;
#pragma unroll
  for (int i = 0; i < Rows / 8; i += 2) {
    multiply_add<T>(sum.at[i][j], sum.at[i + 1][j], a[i / 2], b[0], b[1]);
    multiply_add<T>(sum.at[i][j + 1], sum.at[i + 1][j + 1], a[i / 2], b[2], b[3]);
  }
}

/// left[Rows, head] right[Columns, head]^T
template <int Rows, int Columns, class T, int HeadSize>
ZEROPAR_ATTENTION_DEVICE WarpTile<Rows, Columns> dot_rows(SharedTile<T, HeadSize> left,
                                                          SharedTile<T, HeadSize> right) {
  WarpTile<Rows, Columns> dots;
#pragma unroll
  for (int d = 0; d < SharedTile<T, HeadSize>::padded; d += 16) {
    Pair a[Rows / 16][4];
#pragma unroll
    for (int row = 0; row < Rows; row += 16) left.load_left(a[row / 16], row, d);
#pragma unroll
    for (int column = 0; column < Columns; column += 16) {
      Pair b[4];
      right.load_right_transposed(b, column, d);
      add_block<T>(dots, column, a, b);
    }
  }
  return dots;
}

/// A `WarpTile` rounded to `T`, as left operands. No value changes lanes: two accumulators side by
/// side are already laid out as one.
template <class T, int Rows, int Terms>
struct Weights {
  Pair at[Terms / 16][Rows / 16][4];
};

template <class T, int Rows, int Terms>
ZEROPAR_ATTENTION_DEVICE Weights<T, Rows, Terms> rounded(const WarpTile<Rows, Terms>& x) {
  Weights<T, Rows, Terms> weights;
#pragma unroll
  for (int j = 0; j < Terms / 8; ++j) {
#pragma unroll
    for (int i = 0; i < Rows / 8; ++i) {
      weights.at[j / 2][i / 2][(2 * (j % 2)) + (i % 2)] = pack<T>(x.at[i][j][0], x.at[i][j][1]);
    }
  }
  return weights;
}

/// sum[Rows, head] += weights[Rows, Terms] terms[Terms, head]
template <int Rows, int Terms, int Padded, class T, int HeadSize>
ZEROPAR_ATTENTION_DEVICE void add_weighted_rows(WarpTile<Rows, Padded>& sum,
                                                const Weights<T, Rows, Terms>& weights,
                                                SharedTile<T, HeadSize> terms) {
#pragma unroll
  for (int term = 0; term < Terms; term += 16) {
#pragma unroll
    for (int d = 0; d < Padded; d += 16) {
      Pair b[4];
      terms.load_right(b, term, d);
      add_block<T>(sum, d, weights.at[term / 16], b);
    }
  }
}

template <bool Caps, int Rows, int Columns>
ZEROPAR_ATTENTION_DEVICE void cap_scores(WarpTile<Rows, Columns>& scores, const Geometry& g) {
  if constexpr (Caps) scores.for_each([&](float& x, int, int, int) { x = g.capped(x); });
}

/// Masks scores[queries, keys]. Only tiles on the diagonal or at the end of the keys pay for it.
template <int Queries, int Keys>
ZEROPAR_ATTENTION_DEVICE void mask_unseen_keys(WarpTile<Queries, Keys>& scores, const Geometry& g,
                                               int first_query, int first_key) {
  using Scores = WarpTile<Queries, Keys>;
  if (first_key + Keys <= g.keys_seen_by(first_query)) return;
  const int present = g.keys - first_key;
  const int diagonal = g.causal ? first_query - first_key : Keys;
  scores.for_each([&](float& score, int i, int j, int e) {
    const int seen = min(present, diagonal + Scores::row(i) + 1) - Scores::column(0);
    score = (8 * j) + e < seen ? score : masked_score;
  });
}

/// Masks the scores of a warp's `Rows` rows that pair two documents. Each lane leaves the span of
/// one row in shared memory, after the `TileBytes` of the tiles, because no register is free.
template <int Rows, int TileBytes>
class DocumentMask {
 public:
  template <RowsAre Kind>
  ZEROPAR_ATTENTION_DEVICE DocumentMask(const HeadDocuments<Kind>& documents, int first_row)
      : active_(static_cast<bool>(documents)) {
    if (active_) store_shared_span(slot(), documents.columns_of(first_row + (lane() % Rows)));
  }

  /// Only tiles that hold a border pay for more than one load.
  template <int Columns>
  ZEROPAR_ATTENTION_DEVICE void apply(WarpTile<Rows, Columns>& scores, int first_column) const {
    using Scores = WarpTile<Rows, Columns>;
    if (!active_) return;
    const Span held = load_shared_span(slot()).from(first_column);
    if (__all_sync(~0U, held.begin <= 0 && held.end >= Columns)) return;
#pragma unroll
    for (int i = 0; i < Scores::rows; ++i) {
      const Span own = Span{__shfl_sync(~0U, held.begin, Scores::row(i)),
                            __shfl_sync(~0U, held.end, Scores::row(i))}
                           .from(Scores::column(0));
#pragma unroll
      for (int n = 0; n < 2 * Scores::pairs; ++n) {
        float& score = scores.at[i][n / 2][n % 2];
        score = own.contains((8 * (n / 2)) + (n % 2)) ? score : masked_score;
      }
    }
  }

 private:
  static_assert(Rows <= 32);

  ZEROPAR_ATTENTION_DEVICE static unsigned slot() {
    return dynamic_shared_memory() + TileBytes + (threadIdx.x * unsigned{sizeof(Span)});
  }

  bool active_;
};

/// The most shared memory that a block can have on sm_86 and sm_89.
inline constexpr int max_shared_bytes = 99 * 1024;

/// Only a launch with documents or a window has the shared memory of a `DocumentMask`.
template <int TileBytes, class Kernel, class... Parameters>
void launch_flash(const Queue& queue, void (*kernel)(Kernel, Parameters...), unsigned blocks,
                  const Kernel& k, std::type_identity_t<Parameters>... arguments) {
  constexpr Index with_documents = TileBytes + (flash_threads * bytes_of<Span>);
  static_assert(with_documents <= max_shared_bytes);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "cudaFuncGetAttributes");
  require(attributes.ptxVersion >= 80,
          "attention: 16-bit attention needs code for sm_80 or newer, ", "but was compiled for sm_",
          attributes.ptxVersion, "; give nvcc -arch=native");
  queue.launch(kernel,
               {blocks, flash_threads, k.documents.restricts() ? with_documents : TileBytes}, k,
               arguments...);
}

}  // namespace zeropar::detail::cuda::attention
