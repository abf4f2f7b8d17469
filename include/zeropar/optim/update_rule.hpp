#pragma once

#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>

#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/optim/optimizers.hpp"

namespace zeropar::detail {

/// `kernels::Update` with its rule and dtype left out.
struct UpdateCall {
  kernels::UpdateArrays arrays;
  void* rounded = nullptr;
  DType dtype = DType::bf16;             // of `rounded`
  const float* squared_norms = nullptr;  // for a rule that measures whole tensors
};

/// An optimizer with its type erased, so that ZeRO is compiled once for all of them.
template <Backend B>
struct UpdateRule {
  struct Pass {
    std::function<void(typename B::Stream&, const UpdateCall&)> on_device;
    std::function<void(typename HostOf<B>::Stream&, const UpdateCall&)> on_host;
  };

  const char* name;
  Grouping grouping;
  int states;
  Pass apply;
  std::string settings{};           // for the ranks to compare
  double beta1 = 0.0, beta2 = 0.0;  // for bias correction; 0 has no effect
  /// A first pass, which leaves the update's direction in one more state array. Its norm and the
  /// weights', over each whole tensor, then go to `apply`, which gets no gradient.
  std::optional<Pass> measure{};
};

/// `rule_for(call)` gives one of backend/update_rules.hpp.
template <Backend B, class RuleFor>
typename UpdateRule<B>::Pass pass_of(const RuleFor& rule_for) {
  const auto run = [rule_for](auto& stream, const UpdateCall& call) {
    const auto as = [&]<class T>(T) {
      stream.run(kernels::Update<decltype(rule_for(call)), T>{
          call.arrays, static_cast<T*>(call.rounded), rule_for(call)});
    };
    if (call.dtype == DType::fp16) return as(Float16{});
    as(BFloat16{});
  };
  return {run, run};
}

template <Backend B, class Optimizer, class Rule>
UpdateRule<B> erase_rule(const char* name, const Optimizer& o, const Rule& rule) {
  static_assert(Rule::states >= 0 && Rule::states <= kernels::max_rule_states,
                "zeropar: an update rule can keep 0 to 4 floats per element");
  const auto rule_for = [rule]([[maybe_unused]] const UpdateCall& call) {
    Rule own = rule;
    if constexpr (std::is_same_v<Rule, rules::Lamb<false>>) own.squared_norms = call.squared_norms;
    return own;
  };
  return {
      name, {o.lr, o.weight_decay, o.decay_filter, o.groups}, Rule::states, pass_of<B>(rule_for)};
}

template <class Optimizer>
rules::Moments moments_of(const char* name, const Optimizer& o) {
  require(std::isfinite(o.epsilon) && o.epsilon > 0.0F, name,
          ": epsilon must be finite and positive, but is ", o.epsilon);
  const auto require_beta = [&](double beta) {
    require(beta >= 0.0 && beta < 1.0, name, ": each beta must be in [0, 1), but one is ", beta);
  };
  require_beta(o.beta1);
  require_beta(o.beta2);
  return rules::Moments::of(o.beta1, o.beta2, o.epsilon);
}

template <Backend B, class Optimizer>
void describe_moments(UpdateRule<B>& rule, const Optimizer& o, bool corrects_bias) {
  rule.settings += concat("betas ", o.beta1, " and ", o.beta2, ", epsilon ", o.epsilon,
                          corrects_bias ? "" : ", no bias correction");
  rule.beta1 = corrects_bias ? o.beta1 : 0.0;
  rule.beta2 = corrects_bias ? o.beta2 : 0.0;
}

template <Backend B, bool Decoupled>
UpdateRule<B> update_rule(const BasicAdam<Decoupled>& o) {
  const char* name = Decoupled ? "AdamW" : "Adam";
  UpdateRule<B> rule = erase_rule<B>(name, o, rules::Adam{moments_of(name, o), Decoupled});
  describe_moments(rule, o, o.bias_correction);
  return rule;
}

template <Backend B>
UpdateRule<B> update_rule(const Lamb& o) {
  require(o.min_ratio >= 0.0F && o.min_ratio <= o.max_ratio,
          "Lamb: the ratio's limits must be in order and not negative, but are ", o.min_ratio,
          " and ", o.max_ratio);
  const rules::Moments moments = moments_of("Lamb", o);
  const bool in_moments = o.bias_correction == Lamb::BiasCorrection::moments;
  UpdateRule<B> rule = erase_rule<B>(
      "Lamb", o, rules::Lamb<false>{moments, in_moments, o.min_ratio, o.max_ratio, nullptr});
  const rules::Lamb<true> first{moments, in_moments, o.min_ratio, o.max_ratio, nullptr};
  rule.measure = pass_of<B>([first](const UpdateCall& /*call*/) { return first; });
  rule.settings =
      concat("ratios ", o.min_ratio, " to ", o.max_ratio, in_moments ? ", corrected " : ", ");
  describe_moments(rule, o, o.bias_correction != Lamb::BiasCorrection::none);
  return rule;
}

template <Backend B>
UpdateRule<B> update_rule(const Sgd& o) {
  require_finite_nonnegative(o.momentum, "Sgd", "momentum");
  require_finite_nonnegative(o.dampening, "Sgd", "dampening");
  require(!o.nesterov || (o.momentum > 0.0F && o.dampening == 0.0F),
          "Sgd: nesterov needs a momentum and no dampening");
  UpdateRule<B> rule =
      o.momentum > 0.0F
          ? erase_rule<B>("Sgd", o, rules::Sgd<1>{o.momentum, o.dampening, o.nesterov})
          : erase_rule<B>("Sgd", o, rules::Sgd<0>{0.0F, 0.0F, false});
  rule.settings =
      concat("momentum ", o.momentum, ", dampening ", o.dampening, o.nesterov ? ", nesterov" : "");
  return rule;
}

/// All that checkpoints of format 1 say of a rule that has no name.
inline constexpr std::string_view unnamed_rule = "CustomOptimizer";

/// Such a rule goes by its type, which g++ and clang spell alike but for anonymous namespaces.
template <class Rule>
const char* name_by_type() {
  const std::string_view signature = __PRETTY_FUNCTION__;
  static const std::string name = [&] {
    const std::size_t start = signature.find("Rule = ") + 7;
    std::string type(signature.substr(start, signature.rfind(']') - start));
    for (const std::string_view scope : {"{anonymous}::", "(anonymous namespace)::"}) {
      for (std::size_t at = 0; (at = type.find(scope)) != std::string::npos;)
        type.erase(at, scope.size());
    }
    return concat(unnamed_rule, "<", type, ">");
  }();
  return name.c_str();
}

template <Backend B, class Rule>
UpdateRule<B> update_rule(const CustomOptimizer<Rule>& o) {
  static_assert(std::is_trivially_copyable_v<Rule>,
                "zeropar: an update rule is copied to the device, so it must be a plain struct");
  const char* name = name_by_type<Rule>();
  if constexpr (requires { Rule::name; }) name = Rule::name;
  return erase_rule<B>(name, o, rules::Lanewise<Rule>{o.rule});
}

template <Backend B, class... Optimizers>
UpdateRule<B> update_rule(const std::variant<Optimizers...>& any) {
  return std::visit([](const auto& o) { return update_rule<B>(o); }, any);
}

}  // namespace zeropar::detail
