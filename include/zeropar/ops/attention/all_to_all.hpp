#pragma once

#include "zeropar/ops/attention/local.hpp"
#include "zeropar/tensor/relayout.hpp"

namespace zeropar::detail {

/// Context parallelism by heads: [batch, seq / cp, heads] becomes [batch, seq, heads / cp] for the
/// attention, and its output goes back.
template <Backend B, Real T>
class AllToAllAttention {
 public:
  AllToAllAttention(Context<B>& context, const AttentionTask& task) : local_{context, task} {
    const int cp = context.sequence().mesh.cp;
    kernels::AttentionShape& shape = local_.task.shape;
    shape.sequence *= cp;
    queries_ = {shape.batch, shape.sequence, task.query_width()};
    keys_ = {shape.batch, shape.sequence, task.key_width()};
    shape.heads /= cp;
    shape.kv_heads /= cp;
    local_.task.dropout.first_head += context.sequence().index * shape.heads;
  }

  /// The result stays split by heads, so that backward need not trade it again.
  Attended forward(const Qkv& inputs) const {
    return local_.forward(trade<by_position, by_head>(inputs, "attention's inputs"));
  }

  Buffer output(const Attended& y) const {
    return trade<by_head, by_position>(y.out, queries_, "attention's output");
  }

  Qkv backward(const Attended& y, const Buffer& dy) const {
    const Buffer traded = trade<by_position, by_head>(dy, queries_, "attention's output gradient");
    return trade<by_head, by_position>(local_.backward(y, traded), "attention's input gradients");
  }

 private:
  static constexpr Placement by_position = Shard<seq>::placement;
  static constexpr Placement by_head = Shard<feature>::placement;

  template <Placement From, Placement To>
  Buffer trade(const Buffer& x, const Shape& shape, const char* subject) const {
    return Relayout<B>(local_.context, shape, dtype_of<T>, subject, Axis::cp).move(x, From, To);
  }

  template <Placement From, Placement To>
  Qkv trade(const Qkv& x, const char* subject) const {
    return {trade<From, To>(x[0], queries_, subject), trade<From, To>(x[1], keys_, subject),
            trade<From, To>(x[2], keys_, subject)};
  }

  LocalAttention<B, T> local_;
  Shape queries_, keys_;
};

}  // namespace zeropar::detail
