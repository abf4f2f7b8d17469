#pragma once

#include <cmath>
#include <deque>
#include <type_traits>

#include "zeropar/nn/scope.hpp"
#include "zeropar/ops/affine.hpp"
#include "zeropar/ops/cast.hpp"
#include "zeropar/ops/experts.hpp"
#include "zeropar/ops/linear.hpp"
#include "zeropar/tensor/redistribute.hpp"

namespace zeropar {

/// A mixture-of-experts layer, which maps x[batch, seq, hidden] to the same shape and placement. It
/// declares the router as `<scope>.gate` and the experts as `<scope>.experts.0` and so on. The
/// experts are distributed over the ep ranks; the constructor throws unless ep divides their count.
///
/// `Expert` is any layer that processes each row independently, and it may be split over tp. Use
/// `with_balance` to add the load-balancing loss.
template <class Expert>
class Experts {
 public:
  /// Constructs each expert as `Expert(scope, arguments...)`.
  template <class... Arguments>
  Experts(const Scope& scope, Index hidden, const ExpertOptions& options,
          const Arguments&... arguments)
      : options_(options.resolved()),
        weight_((scope / "gate")
                    .parameter("weight", {options.count, hidden},
                               options.init_deviation
                                   ? Init::normal(*options.init_deviation)
                                   : Init::uniform(1.0F / std::sqrt(static_cast<float>(hidden))))),
        bias_(options.gate == Gate::softmax
                  ? Parameter()
                  : (scope / "gate").parameter("bias", {options.count}, Init::constant(0.0F))) {
    for (Index e = 0; e < options.count; ++e)
      experts_.emplace_back((scope / "experts").expert(e, options.count), arguments...);
    const ExpertOptions& o = options_;
    scope.compare_across_ranks("gate", o.gate);
    scope.compare_across_ranks("top_k", *o.top_k);
    if (o.gate == Gate::softmax)
      scope.compare_across_ranks("renormalizes", o.renormalizes ? "true" : "false");
    scope.compare_across_ranks(
        "routing",
        detail::concat(o.noisy ? "with" : "without", " noise, capacity ", *o.capacity, " and ",
                       *o.evaluation_capacity, ", balance ", o.balance_weight),
        Setting::training);
    if (o.capacity == 0.0F || (scope.is_frozen() && o.evaluation_capacity == 0.0F)) {
      scope.forbid_capture(
          "experts that drop no token read their loads on the host; give them a capacity");
    }
  }

  const Expert& operator[](Index e) const { return experts_.at(detail::to_size(e)); }

  template <Backend B, Real T, class P>
  Tensor<B, T, P> operator()(const Tensor<B, T, P>& x) const {
    if constexpr (requires { requires Expert::runs_grouped; }) {
      // The experts' parts of the sum are mixed first, so the layer makes one reduction each way.
      using Input = std::conditional_t<Expert::is_split, Fanout, Replicate>;
      using Output = std::conditional_t<Expert::is_split, Partial, Replicate>;
      const auto whole = redistribute<Input>(x);
      const auto all = [&](const detail::LocalMatrix& rows, const auto& exchange) {
        return Expert::template run_grouped<T>(x.context(), experts_, rows, exchange);
      };
      return redistribute<P>(Tensor<B, T, Output>(
          detail::mix(whole, logits_of(whole), options_, Output::placement, all), "Experts"));
    } else {
      const auto whole = redistribute<Replicate>(x);
      return redistribute<P>(mixture(
          whole, logits_of(whole), options_,
          [this](Index e, const auto& rows) { return redistribute<Replicate>((*this)[e](rows)); }));
    }
  }

 private:
  auto logits_of(const auto& x) const {
    const auto products = linear(x, weight_);
    return cast<float>(bias_ ? add_bias(products, bias_) : products);
  }

  ExpertOptions options_;
  Parameter weight_, bias_;
  std::deque<Expert> experts_;
};

}  // namespace zeropar
