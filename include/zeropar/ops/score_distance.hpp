#pragma once

#include <algorithm>

#include "zeropar/backend/portable/score_gap.hpp"
#include "zeropar/ops/attention.hpp"
#include "zeropar/ops/loss.hpp"
#include "zeropar/ops/observer.hpp"
#include "zeropar/tensor/whole_sequences.hpp"

namespace zeropar {
namespace detail {

/// The student's scores less the teacher's, in fp32, for one head and a tile of queries at a time.
/// Under cp a rank takes its own queries, and all keys.
template <Backend B, Real T>
class ScoreGaps {
 public:
  static constexpr Index tile = 512;

  ScoreGaps(const AttentionInputs<B, T>& student, const AttentionInputs<B, T>& teacher)
      : context_(student.queries.context()),
        student_(student),
        shape_(student.queries.shape()),
        held_(student.queries.local_shape()[seq]),
        heads_(student.queries.columns() / student.head_size),
        width_(student.head_size + teacher.head_size),
        queries_(floats(held_)),
        keys_(floats(shape_[seq])) {
    pack(student, 0, student.scale);
    pack(teacher, student.head_size, -teacher.scale);
  }

  void add_squares(float* total) const {
    for_each_tile([&](const float* gaps, Index /*q*/, Index /*k*/, Index rows, Index keys) {
      context_.run(kernels::SquaredDistance<float>{total, gaps, nullptr, rows * keys});
    });
  }

  void add_gradients(const float* seed) const {
    const Buffer dqueries = floats(held_);
    const Buffer dkeys = floats(shape_[seq]);
    context_.run(kernels::Clear{dkeys.data(), elements(shape_[seq]) * bytes_of<float>});
    for_each_tile([&](const float* gaps, Index q, Index k, Index rows, Index keys) {
      context_.run(
          Product{dqueries.data<float>() + q, gaps, keys_.data<float>() + k, rows, width_, keys});
      context_.run(Product{dkeys.data<float>() + k, gaps, queries_.data<float>() + q, keys, width_,
                           rows, true, false, true});
    });
    const auto unpacked = [&](const Buffer& packed, const Heads& x, Index positions, float factor) {
      const kernels::HeadPacking p = packing(x, positions, student_.head_size, 0, factor);
      Buffer dx = context_.template allocate<T>(shape_[0] * positions * x.columns());
      context_.run(kernels::UnpackHeads<T>{{}, dx.data<T>(), packed.data<float>(), seed, p});
      return dx;
    };
    const Heads& q = student_.queries;
    const Heads& k = student_.keys;
    context_.template add_gradient<T>(*q.node(), unpacked(dqueries, q, held_, student_.scale),
                                      q.size());
    context_.template add_gradient<T>(
        *k.node(), all_of(k).summed(unpacked(dkeys, k, shape_[seq], 1.0F)), k.size());
  }

 private:
  using Heads = Tensor<B, T, Shard<feature>>;
  using Product = kernels::Gemm<float, float>;

  Index elements(Index positions) const { return shape_[0] * heads_ * positions * width_; }
  Buffer floats(Index positions) const {
    return context_.template allocate<float>(elements(positions));
  }

  WholeSequences<B> all_of(const Heads& keys) const {
    return {context_, shape_.with(feature, keys.columns()), dtype_of<T>,
            "the keys of a score loss"};
  }

  kernels::HeadPacking packing(const Heads& x, Index positions, Index head_size, Index column,
                               float factor) const {
    return {shape_[0], positions, heads_, x.columns() / head_size,
            head_size, width_,    column, factor};
  }

  void pack(const AttentionInputs<B, T>& of, Index column, float factor) const {
    const Buffer keys = all_of(of.keys).gathered(of.keys.buffer());
    context_.run(kernels::PackHeads<T>{{},
                                       queries_.data<float>(),
                                       of.queries.data(),
                                       packing(of.queries, held_, of.head_size, column, factor)});
    context_.run(kernels::PackHeads<T>{{},
                                       keys_.data<float>(),
                                       keys.data<T>(),
                                       packing(of.keys, shape_[seq], of.head_size, column, 1.0F)});
  }

  /// Calls `visit(gaps[rows, keys], offset of the queries, offset of the keys, rows, keys)`.
  template <class Visit>
  void for_each_tile(const Visit& visit) const {
    if (!context_.computes()) return;
    const Index length = shape_[seq];
    const Buffer scratch = context_.template allocate<float>(std::min(Index{tile}, held_) * length);
    auto* gaps = scratch.data<float>();
    for (Index head = 0; head < shape_[0] * heads_; ++head) {
      context_.sequence().for_each_run(length, [&](Index local, Index global, Index count) {
        for (Index done = 0; done < count; done += tile) {
          const Index rows = std::min(Index{tile}, count - done);
          const Index keys = student_.causal ? global + done + rows : length;
          const Index q = ((head * held_) + local + done) * width_;
          const Index k = head * length * width_;
          context_.run(Product{gaps, queries_.data<float>() + q, keys_.data<float>() + k, rows,
                               keys, width_, false, true});
          context_.run(kernels::ZeroMaskedScores{{},
                                                 gaps,
                                                 head / heads_,
                                                 global + done,
                                                 rows,
                                                 keys,
                                                 student_.causal,
                                                 student_.documents.table()});
          visit(gaps, q, k, rows, keys);
        }
      });
    }
  }

  Context<B>& context_;
  const AttentionInputs<B, T>& student_;
  Shape shape_;
  Index held_, heads_, width_;
  Buffer queries_, keys_;  // [batch, heads, positions, width]
};

}  // namespace detail

/// Returns the sum of (student's score - teacher's score)^2 over heads, queries and keys. Scores
/// are taken before the softmax, and those that the student masks are left out. Only the student
/// gets a gradient. A full score matrix is never stored. The head sizes may differ, but it throws
/// if the numbers of heads, samples or positions do.
template <Backend B, Real T>
Scalar<B, Partial> score_distance(const AttentionInputs<B, T>& student,
                                  const AttentionInputs<B, T>& teacher) {
  const auto heads_of = [](const AttentionInputs<B, T>& side) {
    detail::local_heads(side.keys, side.head_size, "score_distance");
    detail::local_heads(side.queries, side.head_size, "score_distance");
    return side.queries.shape().with(feature, side.queries.shape()[feature] / side.head_size);
  };
  detail::require(heads_of(student) == heads_of(teacher), "score_distance: [batch, seq, heads] is ",
                  heads_of(student), " for the student, but ", heads_of(teacher),
                  " for the teacher");
  Context<B>& context = student.queries.context();
  const auto total = detail::start_sum<Partial>(
      context, student.queries.needs_gradient() || student.keys.needs_gradient());
  detail::ScoreGaps<B, T>(student, teacher).add_squares(total.data());
  context.on_backward(total.node(), [student, teacher](const Buffer& seed) {
    detail::ScoreGaps<B, T>(student, teacher).add_gradients(seed.data<float>());
  });
  return total;
}

}  // namespace zeropar
