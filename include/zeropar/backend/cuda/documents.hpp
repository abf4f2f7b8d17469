#pragma once

#include <algorithm>
#include <concepts>

#include "zeropar/backend/cuda/sweep.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {

/// A block takes a row, and each thread a run of its tokens. Threads tell each other of the first
/// and the last border in their runs, so the work does not grow with a document's length.
template <class FindDocuments>
__global__ void __launch_bounds__(sweep_threads, 1) find_documents_kernel(FindDocuments k) {
  __shared__ int first_border[sweep_threads];
  __shared__ int last_border[sweep_threads];
  const auto thread = static_cast<int>(threadIdx.x);
  const auto length = static_cast<int>(k.sequence);
  const auto start_of = [&](int run) { return static_cast<int>(k.sequence * run / sweep_threads); };
  const kernels::Span own{start_of(thread), start_of(thread + 1)};
  Turns{blockIdx.x, gridDim.x}.until(k.rows, [&](Index row) {
    int first = length;
    int last = 0;
    for (int at = own.begin; at < own.end; ++at) {
      if (!k.ends_document(row, at)) continue;
      first = min(first, at + 1);
      last = at + 1;
    }
    first_border[thread] = first;
    last_border[thread] = last;
    __syncthreads();
    kernels::Span around{0, length};
    for (int run = 0; run < sweep_threads; ++run) {
      if (run < thread) around.begin = ::max(around.begin, last_border[run]);
      if (run > thread) around.end = min(around.end, first_border[run]);
    }
    k.mark(row, own, around);
    __syncthreads();  // the next row writes the borders again
  });
}

template <std::same_as<kernels::FindDocuments> FindDocuments>
void compute(Queue& queue, const FindDocuments& k) {
  const Index blocks = std::min(k.rows, Index{queue.multiprocessors()} * resident_sweep_blocks);
  queue.launch(find_documents_kernel<FindDocuments>, {extents(blocks), extents(sweep_threads)}, k);
}

}  // namespace zeropar::detail::cuda
