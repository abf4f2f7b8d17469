#pragma once

#include <optional>

#include "zeropar/ops/adapter.hpp"
#include "zeropar/ops/documents.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

/// Looks ids up in this rank's shard of table[vocabulary, columns]; rows it lacks give zeros.
template <Backend B, Real T>
void record_look_up(const Ids<B, T>& ids, Parameter table, std::optional<Token> padding_id,
                    const LocalMatrix& y) {
  Context<B>& context = ids.context();
  const Index rows = table->local_shape()[0];
  const Index columns = y.columns;
  const Index first_row = table->split_dim == 0 ? table->split.begin : 0;
  const Buffer values = context.template value<T>(table);
  context.run(kernels::EmbeddingForward<T>{y.value.data<T>(), values.data<T>(), ids.data(),
                                           ids.size(), columns, first_row, rows});

  context.on_weight_backward(y.node, table, [=, &context](const Buffer& dy) {
    const GradientTarget<float> dtable = context.gradient(table);
    if (!dtable.accumulate)
      context.run(kernels::Clear{dtable.data, rows * columns * bytes_of<float>});
    const kernels::EmbeddingBackward<T> scatter{dtable.data, dy.data<T>(), ids.data(), ids.size(),
                                                columns,     first_row,    rows};
    const Index padding_row = padding_id.value_or(-1) - first_row;
    if (padding_row < 0 || padding_row >= rows) return context.run(scatter);
    // Put back rather than cleared: a tied head's gradient may be in that row already.
    float* row = dtable.data + (padding_row * columns);
    const Buffer kept = context.template allocate<float>(columns);
    context.run(kernels::Copy{kept.data(), row, columns * bytes_of<float>});
    context.run(scatter);
    context.run(kernels::Copy{row, kept.data(), columns * bytes_of<float>});
  });
}

/// y += scale * up[ids] down, on this rank's shards. `placement` is that of y.
template <Backend B, Real T>
void add_adapted_rows(const Ids<B, T>& ids, const Adapter& adapter, std::optional<Token> padding_id,
                      Placement placement, const LocalMatrix& y) {
  Context<B>& context = ids.context();
  const Parameter down = adapter.down;
  context.apply(adapter.up, placement);
  context.apply(down, placement);
  const Index rank = down->shape[0];
  const LocalMatrix thin{context.template allocate<T>(y.rows * rank),
                         context.make_node(adapter.up->trainable), y.rows, rank};
  record_look_up(ids, adapter.up, padding_id, thin);
  const auto rescale = [&context, size = thin.size(), scale = adapter.scale](const Buffer& values) {
    context.run(kernels::Scale<T>{values.data<T>(), values.data<T>(), size, scale});
  };
  rescale(thin.value);
  const Buffer factor = context.template value<T>(down);
  context.run(kernels::Gemm<T, T>{y.value.data<T>(), thin.value.data<T>(), factor.data<T>(), y.rows,
                                  y.columns, rank, false, false, true});

  context.on_weight_backward(y.node, down, [=, &context, columns = y.columns](const Buffer& dy) {
    const GradientTarget<float> d = context.gradient(down);
    context.run(kernels::Gemm<T, float>{d.data, thin.value.data<T>(), dy.data<T>(), rank, columns,
                                        thin.rows, true, false, d.accumulate});
  });
  if (!thin.node->needs_gradient) return;
  context.on_backward(y.node, [=, &context, columns = y.columns](const Buffer& dy) {
    const Buffer current = context.template value<T>(down);
    const Buffer dthin = context.template allocate<T>(thin.size());
    context.run(kernels::Gemm<T, T>{dthin.data<T>(), dy.data<T>(), current.data<T>(), thin.rows,
                                    rank, columns, false, true});
    rescale(dthin);
    context.template add_gradient<T>(*thin.node, dthin, thin.size());
  });
}

/// This rank's part of the rows of table[vocabulary, hidden]. The caller knows which placement that
/// is.
template <class Out, Backend B, Real T>
Tensor<B, T, Out> look_up(const Ids<B, T>& ids, Parameter table, std::optional<Token> padding_id,
                          const Adapter& adapter = {}) {
  require(table->shape.dims() == 2, "embedding: ", table->name, " is ", table->shape,
          ", but must be [vocabulary, hidden]");
  ids.require_within(table->shape[0], false, table->name);
  Context<B>& context = ids.context();
  context.apply(table, Replicate::placement);
  Shape shape = ids.shape();
  shape.push_back(table->shape[1]);
  Tensor<B, T, Out> y(context, shape, table->trainable || adapter.trains());
  const LocalMatrix rows{y.buffer(), y.node(), ids.size(), y.columns()};
  record_look_up(ids, table, padding_id, rows);
  if (adapter) add_adapted_rows(ids, adapter, padding_id, Out::placement, rows);
  return y;
}

}  // namespace detail

/// Looks up ids [...] in a replicated table[vocabulary, hidden], and returns [..., hidden]. The row
/// `padding_id` gets no gradient. Throws on an id outside the vocabulary.
template <Backend B, Real T>
Tensor<B, T, Replicate> embedding(const Ids<B, T>& ids, Parameter table,
                                  std::optional<Token> padding_id = {}) {
  detail::require(!table->split_dim, "embedding: ", table->name,
                  " is sharded; apply it through Parallel<ColWise | RowWise, Embedding>");
  return detail::look_up<Replicate>(ids, table, padding_id);
}

/// Returns the position ids [batch, seq] of x[batch, seq, ...], for a learned position embedding. x
/// is ids or a tensor. Positions count from 0 in the full sequence, even under cp, and restart in
/// each of `documents`. Throws if x has fewer than two dimensions.
template <class X>
auto positions(const X& x, const Documents& documents = {}) {
  return [&]<Backend B>(Context<B>& context) -> Ids<B, typename X::Element> {
    detail::require(x.shape().dims() >= 2, "positions: expected [batch, seq], but got ", x.shape());
    detail::require_batch_and_sequence(context, x.shape(), "positions");
    const Shape shape{x.shape()[0], x.shape()[seq]};
    const Shape local = context.sequence().local(shape);
    const Documents placed = documents.for_shape(context, shape, "positions");
    Buffer ids;
    if (context.pass() >=
        detail::Pass::weigh) {  // on every pipeline stage, like a field of the batch
      ids = context.rank().memory().template allocate<Token>(local.elements());
      context.rank().stream().run(detail::kernels::CountPositions{
          ids.data<Token>(), shape[0], local[seq], context.sequence().positions(shape[seq]),
          placed.table()});
    }
    return {context, shape, ids, nullptr, 0};
  }(x.context());
}

}  // namespace zeropar
