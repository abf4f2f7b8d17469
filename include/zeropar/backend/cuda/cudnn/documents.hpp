#pragma once

// Turns the spans of packed documents into cuDNN's slots, on the device.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "zeropar/backend/cuda/cudnn/interface.hpp"
#include "zeropar/backend/cuda/portable.hpp"
#include "zeropar/backend/documents.hpp"

namespace zeropar::detail::cudnn {

/// A plan has a fixed number of slots, but only the device knows how many documents there are. If
/// there are more, `overflow` is set, cuDNN gets the first one alone, and the builtin kernels then
/// compute them all.
struct DocumentSlots {
  Slots slots;
  int* overflow;
  float* log_sum_exp;  // [tokens, heads]
  kernels::AttentionDocuments documents;
  Index rows, sequence;
  Problem problem;

  /// Calls `visit(first token, length)` for each document that starts in [begin, end). The edges of
  /// the arrays cut a document that reaches outside them.
  template <class Visit>
  ZEROPAR_DEVICE void for_each_document(Index begin, Index end, const Visit& visit) const {
    for (Index token = begin; token < end;) {
      const Index position = token % sequence;
      const kernels::Span span = documents.keys_of(token / sequence, position);
      const Index rest = (span.end < sequence ? span.end : sequence) - position;
      if (position == 0 || span.begin == position) visit(token, rest);
      token += rest;
    }
  }

  ZEROPAR_DEVICE void fill(Index slot, Index token, Index length) const {
    if (slot < problem.batch) slots.lengths[slot] = static_cast<std::int32_t>(length);
    slots.query_offsets[slot] = token * problem.query_stride;
    slots.key_offsets[slot] = token * problem.key_stride;
    slots.log_sum_exp_offsets[slot] = token * problem.heads;
  }
};

/// One block, whose threads each take a run of the tokens and tell each other their counts.
template <class Table>
__global__ void __launch_bounds__(cuda::sweep_threads, 1) fill_slots_kernel(Table k) {
  __shared__ int counts[cuda::sweep_threads];
  const auto thread = static_cast<int>(threadIdx.x);
  const Index tokens = k.rows * k.sequence;
  const Index begin = tokens * thread / cuda::sweep_threads;
  const Index end = tokens * (thread + 1) / cuda::sweep_threads;
  int own = 0;
  k.for_each_document(begin, end, [&](Index, Index) { ++own; });
  counts[thread] = own;
  __syncthreads();
  int slot = 0;
  int total = 0;
  for (int run = 0; run < cuda::sweep_threads; ++run) {
    if (run == thread) slot = total;
    total += counts[run];
  }
  const bool overflow = total > k.problem.batch;
  if (thread == 0) *k.overflow = overflow ? 1 : 0;
  const int used = overflow ? 1 : total;
  k.for_each_document(begin, end, [&](Index token, Index length) {
    if (slot < used) k.fill(slot++, token, length);
  });
  Index taken = tokens;
  if (overflow) k.for_each_document(0, 1, [&](Index, Index length) { taken = length; });
  cuda::Turns{used + thread, cuda::sweep_threads}.until(
      k.problem.batch + 1, [&](Index empty) { k.fill(empty, taken, 0); });
}

/// Copies a log-sum-exp between the back end's [rows, heads, sequence] and cuDNN's [tokens, heads].
template <Pass Direction>
struct ReorderLogSumExp : PerItem {
  float* to;
  const float* from;
  const int* overflow;
  Index rows, heads, sequence;

  Index items() const { return rows * heads * sequence; }
  ZEROPAR_HOST_DEVICE void operator()(Index at) const {
    const Index head = at / sequence;  // across the rows
    const Index packed = (((head / heads * sequence) + (at % sequence)) * heads) + (head % heads);
    if constexpr (Direction == Pass::backward) {
      to[packed] = from[at];
    } else if (*overflow == 0) {
      to[at] = from[packed];
    }
  }
};

/// Enqueues the filling of the slots for an attention's kernel struct.
template <class Kernel>
DocumentSlots fill_slots(cuda::Queue& queue, const Problem& problem, const Kernel& k) {
  const Index pitch = round_up((problem.batch + 1) * bytes_of<std::int64_t>, 256);
  auto* memory = static_cast<std::byte*>(queue.cudnn().memory_for_documents().at_least(
      (5 * pitch) + (problem.packed_tokens * problem.heads * bytes_of<float>)));
  const auto offsets = [&](Index i) {
    return reinterpret_cast<std::int64_t*>(memory + (i * pitch));
  };
  const DocumentSlots table{
      {reinterpret_cast<std::int32_t*>(memory), offsets(1), offsets(2), offsets(3)},
      reinterpret_cast<int*>(memory + (4 * pitch)),
      reinterpret_cast<float*>(memory + (5 * pitch)),
      k.documents,
      k.shape.batch,
      k.shape.sequence,
      problem};
  // The name depends on `Kernel`, so that a unit with no attention does not compile the kernel.
  using Table = std::enable_if_t<std::is_class_v<Kernel>, DocumentSlots>;
  queue.launch(fill_slots_kernel<Table>, {dim3(1), dim3(cuda::sweep_threads)}, table);
  return table;
}

}  // namespace zeropar::detail::cudnn
