#pragma once

#include <algorithm>

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/documents.hpp"
#include "zeropar/backend/noise.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// q and the output are [batch, sequence, heads, head_size]; k and v have `kv_heads` heads, and
/// query head h uses kv head h / (heads / kv_heads).
struct AttentionShape {
  Index batch, sequence, heads, kv_heads, head_size;
  float scale;  // of the scores
  bool causal;
  Index other_sequence = 0;  // of k and v, if it is not that of q. Such attention is not causal.
  float cap = 0.0F;          // Unless it is 0, a scaled score s becomes cap * tanh(s / cap).

  Index keys() const { return other_sequence > 0 ? other_sequence : sequence; }

  /// A causal mask halves it. Documents would lower it further, by how much only the data can say.
  template <class T>
  KernelCost cost(int products, int arrays, Index window) const {
    const Index beyond = window > 0 ? std::max<Index>(0, sequence - window) : 0;
    const double twice_the_scores = causal       ? times(sequence, sequence) - times(beyond, beyond)
                                    : window > 0 ? times(2, sequence, std::min(window, keys()))
                                                 : times(2, sequence, keys());
    return {times(batch, (sequence * heads) + (keys() * kv_heads), head_size, sizeof(T), arrays),
            twice_the_scores * times(products, batch, heads, head_size),
            sizeof(T) == 2 ? Arithmetic::attention16 : Arithmetic::attention32};
  }
};

/// Dropout of the attention weights, after the softmax. The three offsets say where the arrays lie
/// in the whole attention; the mask depends on those global indices alone.
struct AttentionDropout {
  Noise noise{};
  Index first_head = 0, first_query = 0, first_key = 0;
};

/// A query that sees no key gets zeros, and a log-sum-exp of -inf.
template <Real T>
struct AttentionForward {
  T* out;
  float* log_sum_exp;  // [batch, heads, sequence], natural logarithm, of the scaled scores
  const T* q;
  const T* k;
  const T* v;
  AttentionShape shape;
  AttentionDropout dropout{};
  AttentionDocuments documents{};

  KernelCost cost() const { return shape.cost<T>(2, 2, documents.window); }
};

/// `out` and `log_sum_exp` may be those of an attention over more keys than `k` holds; the outputs
/// are then these keys' share of its gradients. Every query sees a key in that attention.
template <Real T>
struct AttentionBackward {
  T* dq;
  T* dk;
  T* dv;
  const T* dout;
  const T* q;
  const T* k;
  const T* v;
  const T* out;
  const float* log_sum_exp;
  AttentionShape shape;
  AttentionDropout dropout{};
  AttentionDocuments documents{};

  KernelCost cost() const { return shape.cost<T>(5, 4, documents.window); }
};

/// Joins the attention of the same queries over two sets of keys. `out` is updated in place;
/// `merged_log_sum_exp` is an array of its own. Shapes are as in `AttentionForward`.
template <Real T>
struct MergeAttention {
  float* out;
  float* merged_log_sum_exp;
  const float* log_sum_exp;
  const T* part;
  const float* part_log_sum_exp;
  Index batch, sequence, heads, head_size;

  KernelCost cost() const { return passes<float>(batch * sequence * heads * head_size, 3); }
};

}  // namespace zeropar::detail::kernels
