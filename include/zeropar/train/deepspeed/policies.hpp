#pragma once

#include <initializer_list>
#include <string>

#include "zeropar/train/deepspeed/settings.hpp"

namespace zeropar {
namespace detail::ds {

/// What a config and a Policy both decide.
struct PolicyChoice {
  int stage, micro_batches;
  DType compute, products;
  bool offloads_optimizer, offloads_parameters, offloads_gradients, has_bf16_moments, uses_fp8;

  template <class ThePolicy>
  static PolicyChoice of() {
    return {ThePolicy::zero_stage,
            ThePolicy::micro_batches,
            dtype_of<typename ThePolicy::Compute>,
            ThePolicy::products,
            ThePolicy::offloads_optimizer,
            ThePolicy::offloads_parameters,
            ThePolicy::offloads_gradients,
            ThePolicy::has_bf16_moments,
            ThePolicy::uses_fp8};
  }

  static PolicyChoice of(const deepspeed::Settings& settings) {
    const EngineOptions& options = settings.options;
    return {options.zero_stage.value_or(0),
            options.micro_batches.value_or(1),
            settings.compute,
            settings.products,
            options.zero.offload_optimizer,
            options.zero.offload_parameters,
            options.zero.offload_gradients,
            options.zero.state_dtype == DType::bf16,
            options.fp8};
  }

  /// Any Policy can offload at run time, but one that names an offload always does.
  bool serves(const PolicyChoice& wanted) const {
    return (stage == dynamic || stage == wanted.stage) &&
           (micro_batches == dynamic || micro_batches == wanted.micro_batches) &&
           compute == wanted.compute && products == wanted.products &&
           (!offloads_optimizer || wanted.offloads_optimizer) &&
           (!offloads_parameters || wanted.offloads_parameters) &&
           (!offloads_gradients || wanted.offloads_gradients) &&
           (!has_bf16_moments || wanted.has_bf16_moments) && (!uses_fp8 || wanted.uses_fp8);
  }

  std::string name() const {
    const auto count = [](int n) { return n == dynamic ? "dynamic" : concat(n); };
    const std::string type = uses_fp8 ? "Fp8" : traits_of(products).policy;
    return concat("Policy<Zero<", count(stage), ">, ",
                  compute == products ? type : concat("Autocast<", type, ">"), ", Accumulate<",
                  count(micro_batches), ">", offloads_optimizer ? ", OffloadOptimizer" : "",
                  offloads_parameters ? ", OffloadParameters" : "",
                  offloads_gradients ? ", OffloadGradients" : "",
                  has_bf16_moments ? ", Bf16Moments" : "", ">");
  }
};

/// The place of the first that serves.
inline int choose_policy(const PolicyChoice& wanted, std::initializer_list<PolicyChoice> built) {
  int place = 0;
  std::string names;
  for (const PolicyChoice& policy : built) {
    if (policy.serves(wanted)) return place;
    names += concat(place++ == 0 ? "" : "; ", policy.name());
  }
  fail("the config asks for ", wanted.name(), ", but this program was built only with ", names);
}

}  // namespace detail::ds

namespace deepspeed {

/// Calls `body(Policy{})` with the first of `Policies` that can run the settings. If none can, it
/// throws an error that lists them.
template <class... Policies, class Body>
void select_policy(const Settings& settings, Body&& body) {
  static_assert(sizeof...(Policies) > 0,
                "zeropar: select_policy has nothing to choose from; list one Policy or more");
  using detail::ds::PolicyChoice;
  int place =
      detail::ds::choose_policy(PolicyChoice::of(settings), {PolicyChoice::of<Policies>()...});
  ((place-- == 0 ? static_cast<void>(body(Policies{})) : void()), ...);
}

/// Throws unless this policy can run the settings. The message names it and the policy needed.
template <class ThePolicy>
void check_policy(const Settings& settings) {
  select_policy<ThePolicy>(settings, [](ThePolicy /*policy*/) {});
}

}  // namespace deepspeed
}  // namespace zeropar
