#pragma once

// Turns an attention's kernel struct into a request, and into calls of a plan.

#include <cstdint>
#include <type_traits>

#include "zeropar/backend/cuda/cudnn/documents.hpp"
#include "zeropar/backend/kernels/attention.hpp"

namespace zeropar::detail::cudnn {

template <class Kernel>
inline constexpr Pass pass_of = requires(Kernel k) { k.dq; } ? Pass::backward : Pass::forward;

/// The arrays from one sequence and one key/value head onwards.
template <class Kernel>
Arguments arguments_from(const Kernel& k, Index row, Index kv_head) {
  const kernels::AttentionShape& s = k.shape;
  const Index head = kv_head == 0 ? 0 : kv_head * (s.heads / s.kv_heads);
  const Index query = ((row * s.sequence * s.heads) + head) * s.head_size;
  const Index key = ((row * s.sequence * s.kv_heads) + kv_head) * s.head_size;
  Arguments a{k.q + query, k.k + key, k.v + key, k.out + query,
              k.log_sum_exp + (((row * s.heads) + head) * s.sequence)};
  a.scale = s.scale;
  if constexpr (pass_of<Kernel> == Pass::backward) {
    a.dout = k.dout + query;
    a.dq = k.dq + query;
    a.dk = k.dk + key;
    a.dv = k.dv + key;
  }
  return a;
}

template <template <class> class Kernel, class T>
Request request_of(const Kernel<T>& k) {
  const kernels::AttentionShape& s = k.shape;
  const bool packed = static_cast<bool>(k.documents.table);
  const Arguments a = arguments_from(k, 0, 0);
  const std::uintptr_t addresses = kernels::address_bits(a.q, a.k, a.v, a.out, a.dout, a.dq, a.dk,
                                                         a.dv, packed ? nullptr : a.log_sum_exp);
  return {pass_of<Kernel<T>>,
          {dtype_of<T>, s.heads, s.kv_heads, s.head_size, s.causal, packed, s.sequence % tile == 0},
          s.batch,
          s.sequence,
          k.dropout.noise.threshold != 0,
          packed && k.documents.first_query != k.documents.first_key,
          addresses % alignment == 0,
          s.keys() != s.sequence || static_cast<bool>(k.documents.of_keys),
          k.documents.window > 0,
          s.cap > 0.0F};
}

template <class Kernel>
void run_dense(cuda::Queue& queue, const Route& route, const Kernel& k) {
  for (Index row = 0; row < k.shape.batch; row += route.problem.batch) {
    for (Index kv_head = 0; kv_head < k.shape.kv_heads; kv_head += route.problem.kv_heads) {
      Arguments arguments = arguments_from(k, row, kv_head);
      arguments.workspace = queue.cudnn().workspace(*route.plan);
      route.plan->run(arguments);
    }
  }
}

template <class Kernel>
const int* run_packed(cuda::Queue& queue, const Route& route, const Kernel& k) {
  using Reorder = ReorderLogSumExp<pass_of<Kernel>>;
  const kernels::AttentionShape& s = k.shape;
  const DocumentSlots table = fill_slots(queue, route.problem, k);
  const auto reorder = [&](float* to, const float* from) {
    compute(queue, Reorder{{}, to, from, table.overflow, s.batch, s.heads, s.sequence});
  };
  Arguments arguments = arguments_from(k, 0, 0);
  arguments.log_sum_exp = table.log_sum_exp;
  arguments.slots = table.slots;
  arguments.workspace = queue.cudnn().workspace(*route.plan);
  if constexpr (pass_of<Kernel> == Pass::backward) reorder(table.log_sum_exp, k.log_sum_exp);
  route.plan->run(arguments);
  if constexpr (pass_of<Kernel> == Pass::forward) reorder(k.log_sum_exp, table.log_sum_exp);
  return table.overflow;
}

/// Returns null if that completes the pass. Otherwise the result points to a flag on the device,
/// which says whether the builtin kernels must compute the pass instead.
template <class Kernel>
const int* run(cuda::Queue& queue, const Route& route, const Kernel& k) {
  if (route.problem.packed()) return run_packed(queue, route, k);
  run_dense(queue, route, k);
  return nullptr;
}

}  // namespace zeropar::detail::cudnn
