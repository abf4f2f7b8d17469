#pragma once

// How far attention's results may lie from the CPU's, element by element. Each is a weighted sum,
// so its bound is the same sum over the weights' possible errors and the terms' magnitudes.

#include <algorithm>
#include <cmath>
#include <vector>

#include "harness.hpp"

namespace zeropar::kernel_test {

/// The CPU's arrays: the inputs of a backward pass, which include the results of the forward pass.
using AttentionArrays = kernels::AttentionBackward<float>;

/// Before a result is itself rounded to its stored type.
class AttentionBounds {
 public:
  std::vector<float> out, log_sum_exp, dq, dk, dv;

  /// `weights` is the type that probabilities and their gradients are rounded to for a product.
  AttentionBounds(const AttentionArrays& arrays, DType weights)
      : a_(arrays), s_(arrays.shape), weights_(weights) {
    out = dq = std::vector<float>(to_size(s_.batch * s_.sequence * s_.heads * s_.head_size));
    dk = dv = std::vector<float>(to_size(s_.batch * s_.keys() * s_.kv_heads * s_.head_size));
    for (Index batch = 0; batch < s_.batch; ++batch) {
      for (Index head = 0; head < s_.heads; ++head) {
        for (Index query = 0; query < s_.sequence; ++query) add_query(batch, head, query);
      }
    }
  }

 private:
  struct Dot {
    float value = 0;
    float magnitude = 0;  // of the products, which sets the rounding error
  };

  Dot dot(const float* x, const float* y) const {
    Dot sum;
    for (Index d = 0; d < s_.head_size; ++d) {
      sum.value += x[d] * y[d];
      sum.magnitude += std::fabs(x[d] * y[d]);
    }
    return sum;
  }

  void add(float* bound, float weight_error, const float* term) const {
    for (Index d = 0; d < s_.head_size; ++d) bound[d] += weight_error * std::fabs(term[d]);
  }

  void add_query(Index batch, Index head, Index query) {
    const Index at = ((((batch * s_.sequence) + query) * s_.heads) + head) * s_.head_size;
    const auto key_at = [&](Index key) {
      const Index kv_head = head / (s_.heads / s_.kv_heads);
      return ((((batch * s_.keys()) + key) * s_.kv_heads) + kv_head) * s_.head_size;
    };
    const Index keys = s_.causal ? query + 1 : s_.keys();
    std::vector<float> scores;
    float largest = 0;
    for (Index key = 0; key < keys; ++key) {
      const bool seen = !a_.documents.restricts() ||
                        a_.documents.keys_of(batch, query).contains(static_cast<int>(key));
      const Dot score = seen ? dot(a_.q + at, a_.k + key_at(key)) : Dot{-infinity, 0};
      const float scaled = score.value * s_.scale;
      scores.push_back(seen && s_.cap > 0.0F ? s_.cap * std::tanh(scaled / s_.cap) : scaled);
      largest = std::max(largest, score.magnitude * s_.scale);
    }
    // An absolute error in a score is a relative one in a probability.
    const float score_error = fp32_noise * (1 + largest);
    const float total = a_.log_sum_exp[log_sum_exp.size()];
    log_sum_exp.push_back(score_error);

    const auto error_of = [&](float weight) {
      return (std::fabs(weight) * score_error) + (one_rounding(weights_, weight) / 2);
    };
    const Dot overlap = dot(a_.dout + at, a_.out + at);
    for (Index key = 0; key < keys; ++key) {
      if (scores[to_size(key)] == -infinity) continue;
      const Index kv = key_at(key);
      const float p = std::exp(scores[to_size(key)] - total);
      const Dot dp = dot(a_.dout + at, a_.v + kv);
      const kernels::AttentionDropout& d = a_.dropout;
      const bool kept = detail::keeps_weight(d.noise, batch, d.first_head + head,
                                             d.first_query + query, d.first_key + key);
      const float factor = kept ? d.noise.scale : 0.0F;
      const float ds_error = error_of(p * ((factor * dp.value) - overlap.value)) +
                             (p * fp32_noise * ((factor * dp.magnitude) + overlap.magnitude));
      add(out.data() + at, factor * error_of(p), a_.v + kv);
      add(dv.data() + kv, factor * error_of(p), a_.dout + at);
      add(dq.data() + at, ds_error * s_.scale, a_.k + kv);
      add(dk.data() + kv, ds_error * s_.scale, a_.q + at);
    }
  }

  AttentionArrays a_;
  kernels::AttentionShape s_;
  DType weights_;
};

}  // namespace zeropar::kernel_test
