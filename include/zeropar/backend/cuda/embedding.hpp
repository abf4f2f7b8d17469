#pragma once

// The backward pass must add repeated ids in a fixed order, yet not leave a frequent id to a single
// block. So the tokens are sorted by id, and the sorted list is cut into equal chunks:
//
//   1. `sort_tokens_kernel` orders the tokens by (id, position).
//   2. `add_token_runs_kernel` adds each run of one id to its table row. Where a run began in an
//      earlier chunk, the sum goes to the chunk's row of `carries` instead.
//   3. `add_carries_kernel` adds those to the table, in chunk order.

#include <algorithm>
#include <concepts>

#include "zeropar/backend/cuda/columns.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {

inline constexpr int absent_row = -1;

/// The row of `id` in the table of an embedding kernel. It fits an int because ids do.
template <class Embedding>
ZEROPAR_DEVICE int table_row(const Embedding& k, Token id) {
  const Index row = id - k.first_row;
  return row >= 0 && row < k.rows ? static_cast<int>(row) : absent_row;
}

template <class T, int Width>
__global__ void embedding_forward_kernel(kernels::EmbeddingForward<T> k) {
  const Index column = own_column<Width>();
  if (column >= k.columns) return;
  own_rows().until(k.tokens, [&](Index token) {
    const int row = table_row(k, k.ids[token]);
    Pack<T, Width> values{};
    if (row != absent_row) values = load_pack<Width>(k.table + (row * k.columns) + column);
    store_pack(k.y + (token * k.columns) + column, values);
  });
}

template <class T>
void compute(Queue& queue, const kernels::EmbeddingForward<T>& k) {
  if (k.tokens == 0) return;
  const auto launch = [&]<int Width>(std::integral_constant<int, Width>) {
    queue.launch(embedding_forward_kernel<T, Width>,
                 ColumnTiling{}.shape(queue, k.tokens, k.columns / Width), k);
  };
  with_row_width<pack_width<T>>(launch, k.columns, k.y, k.table);
}

/// Tokens in a chunk, threads in a block that adds one, and the most chunks in a round.
inline constexpr int chunk_tokens = 128;

/// The sort's work is quadratic, so more tokens than this are taken in several rounds.
inline constexpr int round_tokens = chunk_tokens * chunk_tokens;

struct alignas(8) SortedToken {
  int row;  // in the table, or `absent_row`
  int position;
};

/// Each thread counts the tokens that precede its own: one launch, with no working memory.
template <class T>
__global__ void __launch_bounds__(sweep_threads)
    sort_tokens_kernel(kernels::EmbeddingBackward<T> k, SortedToken* sorted) {
  constexpr int tile_tokens = 4 * sweep_threads;
  __shared__ Token tile[tile_tokens];
  const auto tokens = static_cast<int>(k.tokens);
  const auto thread = static_cast<int>(threadIdx.x);
  const int position = (static_cast<int>(blockIdx.x) * sweep_threads) + thread;
  const Token id = position < tokens ? k.ids[position] : 0;
  int rank = 0;
  for (int first = 0; first < tokens; first += tile_tokens) {
    const int count = min(tile_tokens, tokens - first);
    for (int i = thread; i < count; i += sweep_threads) tile[i] = k.ids[first + i];
    __syncthreads();
    const int earlier = ::max(0, ::min(position - first, count));
#pragma unroll 8
    for (int i = 0; i < earlier; ++i) rank += tile[i] <= id ? 1 : 0;
#pragma unroll 8
    for (int i = earlier; i < count; ++i) rank += tile[i] < id ? 1 : 0;
    __syncthreads();
  }
  if (position < tokens) sorted[rank] = {table_row(k, id), position};
}

/// Block (x, y) takes strip x of the columns in chunk y.
template <class T, int Width>
__global__ void __launch_bounds__(chunk_tokens, 4)
    add_token_runs_kernel(kernels::EmbeddingBackward<T> k, const SortedToken* sorted,
                          float* carries) {
  constexpr SortedToken none{absent_row, 0};
  __shared__ SortedToken padded[chunk_tokens + 2];  // no run extends into the two ends
  SortedToken* chunk = padded + 1;
  const unsigned first = blockIdx.y * chunk_tokens;
  chunk[threadIdx.x] = first + threadIdx.x < k.tokens ? sorted[first + threadIdx.x] : none;
  if (threadIdx.x == 0) chunk[-1] = chunk[chunk_tokens] = none;
  __syncthreads();

  const Lanes<Width> lanes{own_column<Width>()};
  if (lanes.first >= k.columns) return;
  const int carried_row = first > 0 ? sorted[first - 1].row : absent_row;

  // A batch is loaded before any of it is stored, which is safe: each run has its own table row.
  constexpr int batch = 8;
  Vec<Width> sum;
#pragma unroll 1
  for (const SortedToken* at = chunk; at != chunk + chunk_tokens; at += batch) {
    Pack<T, Width> dy[batch] = {};
    Vec<Width> before[batch];
#pragma unroll
    for (int b = 0; b < batch; ++b) {
      const int row = at[b].row;
      if (row == absent_row) continue;
      dy[b] = load_pack<Width>(k.dy + (at[b].position * k.columns) + lanes.first);
      if (row != at[b - 1].row && row != carried_row) {
        before[b] = lanes.load(k.dtable + (row * k.columns));
      }
    }
#pragma unroll
    for (int b = 0; b < batch; ++b) {
      const int row = at[b].row;
      if (row != at[b - 1].row) sum = before[b];
      sum = sum + widen(dy[b]);
      if (row == absent_row || row == at[b + 1].row) continue;
      lanes.store(
          row == carried_row ? carries + (blockIdx.y * k.columns) : k.dtable + (row * k.columns),
          sum);
    }
  }
}

/// Block (x, y) acts if chunk y + 1 is the first with a carry for its row, and adds all of them.
template <class T, int Width>
__global__ void __launch_bounds__(chunk_tokens)
    add_carries_kernel(kernels::EmbeddingBackward<T> k, const SortedToken* sorted,
                       const float* carries) {
  const auto row_at = [&](Index i) { return i >= 0 && i < k.tokens ? sorted[i].row : absent_row; };
  const Index chunk = blockIdx.y + 1;
  const Index start = chunk * chunk_tokens;
  const int row = row_at(start);
  if (row == absent_row || row_at(start - 1) != row || row_at(start - chunk_tokens - 1) == row) {
    return;
  }
  const int chunks = __syncthreads_count(row_at((chunk + threadIdx.x) * chunk_tokens) == row);

  const Lanes<Width> lanes{own_column<Width>()};
  if (lanes.first >= k.columns) return;
  Vec<Width> sum = lanes.load(k.dtable + (row * k.columns));
  Turns{chunk, 1}.until<4>(chunk + chunks,
                           [&](Index c) { sum = sum + lanes.load(carries + (c * k.columns)); });
  lanes.store(k.dtable + (row * k.columns), sum);
}

/// For 1 to `round_tokens` tokens.
template <class T>
void add_round_of_tokens(Queue& queue, const kernels::EmbeddingBackward<T>& k) {
  const Index chunks = ceil_div(k.tokens, chunk_tokens);
  const Index sorted_bytes = chunks * chunk_tokens * bytes_of<SortedToken>;
  auto* scratch = queue.scratch<std::byte>(sorted_bytes + (chunks * k.columns * bytes_of<float>));
  auto* sorted = reinterpret_cast<SortedToken*>(scratch);
  auto* carries = reinterpret_cast<float*>(scratch + sorted_bytes);  // [chunks, columns]

  queue.launch(sort_tokens_kernel<T>,
               {extents(ceil_div(k.tokens, sweep_threads)), extents(sweep_threads)}, k, sorted);
  const auto launch = [&]<int Width>(std::integral_constant<int, Width>) {
    const Index strips = ceil_div(k.columns / Width, chunk_tokens);
    const dim3 block = extents(chunk_tokens);
    queue.launch(add_token_runs_kernel<T, Width>, {extents(strips, chunks), block}, k, sorted,
                 carries);
    queue.launch(add_carries_kernel<T, Width>, {extents(strips, chunks - 1), block}, k, sorted,
                 carries);
  };
  with_row_width<pack_width<float>>(launch, k.columns, k.dtable, k.dy);
}

template <class T>
void compute(Queue& queue, const kernels::EmbeddingBackward<T>& k) {
  if (k.columns == 0 || k.rows == 0) return;
  for (Index first = 0; first < k.tokens; first += round_tokens) {
    add_round_of_tokens<T>(
        queue, {k.dtable, k.dy + (first * k.columns), k.ids + first,
                std::min<Index>(round_tokens, k.tokens - first), k.columns, k.first_row, k.rows});
  }
}

template <class CountPositions>
__global__ void count_positions_kernel(CountPositions k) {
  Turns::in_grid().until(k.rows * k.sequence,
                         [&](Index i) { k.ids[i] = k.id(i / k.sequence, i % k.sequence); });
}

template <std::same_as<kernels::CountPositions> CountPositions>
void compute(Queue& queue, const CountPositions& k) {
  queue.launch(count_positions_kernel<CountPositions>, sweep_shape(queue, k.rows * k.sequence), k);
}

}  // namespace zeropar::detail::cuda
