#pragma once

#include "zeropar/backend/portable/rows.hpp"
#include "zeropar/ops/experts/exchange.hpp"
#include "zeropar/ops/product.hpp"

namespace zeropar::detail {

/// Takes tokens to their experts, and adds up what those give back. The rows of all this rank's
/// experts form one matrix.
template <Backend B, Real T>
class Dispatch {
 public:
  Dispatch(const AnyTensor<B, T>& x, const Router<B>& router)
      : context_(&x.context()),
        router_(router),
        exchange_(*context_, router, x.columns(), dtype_of<T>),
        width_(x.columns()) {}

  const ExpertExchange<B>& exchange() const { return exchange_; }

  LocalMatrix spread(const AnyTensor<B, T>& x) const {
    const LocalMatrix rows{to_experts(x.data(), nullptr), context_->make_node(x.needs_gradient()),
                           exchange_.received_rows(), width_};
    context_->on_backward(rows.node, [*this, input = x.node()](const Buffer& gradient) {
      const Buffer returned = exchange_.moved(Towards::tokens, gradient);
      const kernels::Routing& r = router_.routing();
      const GradientTarget<T> dx = context_->template gradient<T>(*input, r.held_tokens() * width_);
      context_->run(Gather{{},
                           dx.data,
                           returned.data<T>(),
                           r.rows,
                           nullptr,
                           r.held_tokens(),
                           width_,
                           r.top_k,
                           dx.accumulate});
    });
    return rows;
  }

  /// If the outputs are `Partial`, so are the result and the gradient of the weights.
  AnyTensor<B, T> combined(const LocalMatrix& outputs, const Shape& shape, Placement placed) const {
    const Buffer rows = exchange_.moved(Towards::tokens, outputs.value);
    AnyTensor<B, T> y(*context_, shape, placed,
                      outputs.node->needs_gradient || router_.needs_gradient());
    const kernels::Routing& r = router_.routing();
    context_->run(
        Gather{{}, y.data(), rows.data<T>(), r.rows, r.weights, y.rows(), width_, r.top_k});
    // Recorded last, so it runs first and frees the rows.
    const auto weigh = [*this, rows](const Buffer& dy) { give_weights_gradient(dy, rows); };
    if (outputs.node->needs_gradient) {
      context_->on_backward(y.node(),
                            [*this, node = outputs.node, size = outputs.size()](const Buffer& dy) {
                              context_->template add_gradient<T>(
                                  *node, to_experts(dy.data<T>(), router_.weight_of()), size);
                            });
    }
    if (router_.needs_gradient()) context_->on_backward(y.node(), weigh);
    return y;
  }

 private:
  using Gather = kernels::GatherRows<T>;
  using Towards = typename ExpertExchange<B>::Towards;

  Buffer to_experts(const T* of_tokens, const float* weights) const {
    const Buffer rows = context_->template allocate<T>(exchange_.sent_rows() * width_);
    context_->run(Gather{
        {}, rows.data<T>(), of_tokens, router_.token_of(), weights, exchange_.sent_rows(), width_});
    return exchange_.moved(Towards::experts, rows);
  }

  void give_weights_gradient(const Buffer& dy, const Buffer& rows) const {
    const kernels::Routing& r = router_.routing();
    const Buffer dweights = context_->template allocate<float>(router_.choices());
    context_->run(kernels::GatheredDots<T>{{},
                                           dweights.data<float>(),
                                           dy.data<T>(),
                                           rows.data<T>(),
                                           r.rows,
                                           router_.choices(),
                                           width_,
                                           r.top_k});
    router_.add_gradient(dweights.data<float>(), nullptr);
  }

  Context<B>* context_;
  Router<B> router_;
  ExpertExchange<B> exchange_;
  Index width_;
};

}  // namespace zeropar::detail
