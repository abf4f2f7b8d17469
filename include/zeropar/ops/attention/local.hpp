#pragma once

#include "zeropar/ops/documents.hpp"

namespace zeropar::detail {

/// An attention in the sizes that one rank holds.
struct AttentionTask {
  kernels::AttentionShape shape;
  kernels::AttentionDropout dropout;  // its offsets place the task, with or without dropout
  Documents documents{};
  Documents of_keys{};  // between two sequences with padded keys
  std::int32_t window = 0;

  kernels::AttentionDocuments placed_documents() const {
    return {documents.table(), dropout.first_query, dropout.first_key, of_keys.table(), window};
  }
  Index query_width() const { return shape.heads * shape.head_size; }
  Index key_width() const { return shape.kv_heads * shape.head_size; }
  Index rows() const { return shape.batch * shape.sequence; }
  Index queries() const { return rows() * query_width(); }
  Index keys() const { return shape.batch * shape.keys() * key_width(); }
};

/// What backward needs from forward.
struct Attended {
  Qkv inputs;
  Buffer out;
  Buffer log_sum_exp;
};

/// Attention over sequences that this rank holds whole.
template <Backend B, Real T>
struct LocalAttention {
  Context<B>& context;
  AttentionTask task;

  Attended forward(const Qkv& inputs) const {
    const auto& [q, k, v] = inputs;
    Attended y{inputs, context.template allocate<T>(task.queries()),
               context.template allocate<float>(task.rows() * task.shape.heads)};
    context.run(kernels::AttentionForward<T>{y.out.data<T>(), y.log_sum_exp.data<float>(),
                                             q.data<T>(), k.data<T>(), v.data<T>(), task.shape,
                                             task.dropout, task.placed_documents()});
    return y;
  }

  Qkv backward(const Attended& y, const Buffer& dy) const {
    const auto& [q, k, v] = y.inputs;
    Qkv d{context.template allocate<T>(task.queries()), context.template allocate<T>(task.keys()),
          context.template allocate<T>(task.keys())};
    context.run(kernels::AttentionBackward<T>{d[0].data<T>(), d[1].data<T>(), d[2].data<T>(),
                                              dy.data<T>(), q.data<T>(), k.data<T>(), v.data<T>(),
                                              y.out.data<T>(), y.log_sum_exp.data<float>(),
                                              task.shape, task.dropout, task.placed_documents()});
    return d;
  }
};

}  // namespace zeropar::detail
