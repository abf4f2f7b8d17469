#pragma once

// One linear layer of all a rank's experts, as one grouped product.

#include <algorithm>

#include "zeropar/ops/adapter.hpp"
#include "zeropar/ops/experts/row_parts.hpp"

namespace zeropar::detail {

template <Backend B, Real T>
class GroupedLinear {
 public:
  explicit GroupedLinear(Context<B>& context)
      : context_(&context),
        products_(context),
        members_(pooled_list<Member>(context.rank().memory())) {}

  /// The layer of the next expert, which takes the next `rows`.
  void add(Parameter weight, const Adapter& adapter, Index rows) const {
    const Index first = members_->empty() ? 0 : members_->back().rows.end;
    members_->push_back({weight, &adapter, {first, first + rows}});
  }

  /// `data` is the placement of x.
  LocalMatrix operator()(const LocalMatrix& x, Placement data) const {
    bool trains = false;
    for (const Member& member : *members_) {
      context_->require_here(member.weight);
      context_->apply(member.weight, data);
      trains = trains || member.weight->trainable;
    }
    if (std::ranges::any_of(*members_,
                            [](const Member& m) { return !!*m.adapter || m.weight->in_fp8; }))
      return one_by_one(x, data);
    const LocalMatrix y = result(x.rows, x.node->needs_gradient || trains);
    if (!context_->computes()) return y;
    const Buffer saved = products_.operand(x.value, x.size());
    multiply(y.value.data<T>(), saved, false, false);
    for (const Member& member : *members_) record_weight_gradient(member, saved, y);
    if (!x.node->needs_gradient) return y;
    context_->on_backward(y.node, [*this, input = x.node, rows = x.rows](const Buffer& dy) {
      const GradientTarget<T> dx = context_->template gradient<T>(*input, rows * in());
      multiply(dx.data, products_.operand(dy, rows * out()), true, dx.accumulate);
    });
    return y;
  }

 private:
  struct Member {
    Parameter weight;
    const Adapter* adapter;
    Range rows;
  };

  Index out() const { return members_->front().weight->local_shape()[0]; }
  Index in() const { return members_->front().weight->local_shape()[1]; }

  LocalMatrix result(Index rows, bool needs_gradient) const {
    return {context_->template allocate<T>(rows * out()), context_->make_node(needs_gradient), rows,
            out()};
  }

  /// to = from w^T for each expert's rows, or from w on the way back.
  void multiply(T* to, const Buffer& from, bool back, bool accumulate) const {
    const Index columns = back ? in() : out(), depth = back ? out() : in();
    const auto weights = pooled_list<Buffer>(context_->rank().memory());
    const auto all = pooled_list<kernels::Gemm<T, T>>(context_->rank().memory());
    for (const Member& member : *members_) {
      const Buffer& w = weights->emplace_back(
          products_.operand(context_->template value<T>(member.weight), columns * depth));
      if (member.rows.empty()) continue;
      all->push_back({to + (member.rows.begin * columns),
                      products_.operand_at(from, member.rows.begin * depth), w.data<T>(),
                      member.rows.size(), columns, depth, false, !back, accumulate});
    }
    products_.multiply_all(*all);
  }

  /// These are in fp32, which cuBLAS does not group with 16-bit operands.
  void record_weight_gradient(const Member& member, const Buffer& x, const LocalMatrix& y) const {
    context_->on_weight_backward(y.node, member.weight, [*this, member, x](const Buffer& all) {
      const Range rows = member.rows;
      const Buffer dy =
          products_.operand(all.at(rows.begin * out() * bytes_of<T>), rows.size() * out());
      const GradientTarget<float> dw = context_->gradient(member.weight);
      products_.multiply(kernels::Gemm<T, float>{dw.data, dy.data<T>(),
                                                 products_.operand_at(x, rows.begin * in()), out(),
                                                 in(), rows.size(), true, false, dw.accumulate});
    });
  }

  LocalMatrix one_by_one(const LocalMatrix& x, Placement data) const {
    RowParts<B, T> parts(*context_, x);
    for (const Member& member : *members_) {
      const LocalMatrix own = parts.take(member.rows.size());
      const LocalMatrix y = result(own.rows, own.node->needs_gradient || member.weight->trainable ||
                                                 member.adapter->trains());
      if (*member.adapter) {
        AdaptedProduct<B, T>(*context_, member.weight, *member.adapter)
            .record(own, Shape{1, own.rows, member.weight->shape[1]}, data, y);
      } else {
        record_product<T>(*context_, own, member.weight, y);
      }
      parts.put(y);
    }
    return parts.joined();
  }

  Context<B>* context_;
  Products<B, T> products_;
  PooledList<Member> members_;
};

}  // namespace zeropar::detail
