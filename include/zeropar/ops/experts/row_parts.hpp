#pragma once

#include <algorithm>
#include <span>

#include "zeropar/ops/product.hpp"

namespace zeropar::detail {

/// Takes a matrix apart into runs of rows, and puts the results of those together again. Every part
/// gets a gradient, even one of no rows, so that all ranks run the same closures.
template <Backend B, Real T>
class RowParts {
 public:
  RowParts(Context<B>& context, const LocalMatrix& whole)
      : context_(context), whole_(whole), inputs_(list()), outputs_(list()) {
    const auto join_gradients = [&context, inputs = inputs_, node = whole.node,
                                 size = whole.size()](const Buffer&) {
      const auto has_gradient = [](const LocalMatrix& x) { return !!x.node->gradient; };
      if (std::ranges::none_of(*inputs, has_gradient)) return;
      require(std::ranges::all_of(*inputs, has_gradient), "Experts: an expert must use its input");
      for (LocalMatrix& part : *inputs) part.value = part.node->gradient;
      context.template add_gradient<T>(*node, stacked(context, *inputs, size), size);
    };
    context.on_backward(context.make_trigger(whole.node->needs_gradient), join_gradients);
  }

  /// The next rows, with no copy.
  LocalMatrix take(Index rows) {
    const Index first = std::exchange(taken_, taken_ + rows);
    const NodeRef node = context_.make_node(whole_.node->needs_gradient);
    inputs_->push_back({{}, node, rows, whole_.columns});
    return {context_.computes() ? whole_.value.at(first * whole_.columns * bytes_of<T>) : Buffer(),
            node, rows, whole_.columns};
  }

  void put(const LocalMatrix& result) { outputs_->push_back(result); }

  LocalMatrix joined() const {
    const Index columns = outputs_->front().columns;
    const auto needs_gradient = [](const LocalMatrix& y) { return y.node->needs_gradient; };
    const LocalMatrix all{stacked(context_, *outputs_, taken_ * columns),
                          context_.make_node(std::ranges::any_of(*outputs_, needs_gradient)),
                          taken_, columns};
    for (LocalMatrix& part : *outputs_) part.value = {};
    context_.on_backward(all.node, [&context = context_, outputs = outputs_](const Buffer& dy) {
      Index offset = 0;
      for (const LocalMatrix& part : *outputs) {
        context.template add_gradient<T>(*part.node, dy.at(offset * bytes_of<T>), part.size());
        offset += part.size();
      }
    });
    return all;
  }

 private:
  PooledList<LocalMatrix> list() const {
    return pooled_list<LocalMatrix>(context_.rank().memory());
  }

  static Buffer stacked(Context<B>& context, std::span<const LocalMatrix> parts, Index size) {
    Buffer all = context.template allocate<T>(size);
    T* next = all.data<T>();
    for (const LocalMatrix& part : parts) {
      context.run(kernels::Copy{next, part.value.data(), part.size() * bytes_of<T>});
      next += part.size();
    }
    return all;
  }

  Context<B>& context_;
  LocalMatrix whole_;
  PooledList<LocalMatrix> inputs_, outputs_;
  Index taken_ = 0;
};

}  // namespace zeropar::detail
