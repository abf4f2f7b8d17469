#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/optim/newton_schulz.hpp"
#include "zeropar/optim/optimizers.hpp"

namespace zeropar::detail {

/// `kernels::Update` with its rule and dtype left out.
struct UpdateCall {
  kernels::UpdateArrays arrays;
  void* rounded = nullptr;
  DType dtype = DType::bf16;             // of `rounded`
  const float* squared_norms = nullptr;  // for a rule that measures whole tensors
};

/// What a rule must see at once.
enum class Reach : std::uint8_t {
  elements,
  norms,   // of each whole tensor's weights, and of its direction
  matrix,  // each whole direction
};

/// How one set of parameters is updated.
template <Backend B>
struct GroupUpdate {
  struct Pass {
    std::function<void(typename B::Stream&, const UpdateCall&)> on_device;
    std::function<void(typename HostOf<B>::Stream&, const UpdateCall&)> on_host;
  };

  int states;
  Pass apply;
  /// A rule that reaches further than elements has a first pass, `prepare`. That takes the
  /// gradient, advances the states, and leaves a direction in one more state array. `apply` then
  /// gets the states and the two norms, or else only the transformed direction.
  Reach reach = Reach::elements;
  Pass prepare{};
  /// Works in place on the whole direction of a parameter, in fp32 on the device.
  std::function<void(Rank<B>&, const ParameterRecord&, float*)> transform{};
};

/// An optimizer with its type erased, so that ZeRO is compiled once for all of them.
template <Backend B>
struct UpdateRule {
  const char* name;
  Grouping grouping;
  std::vector<GroupUpdate<B>> rules;
  /// The place of a parameter's rule among those.
  std::function<std::size_t(const ParameterRecord&)> choose = [](const ParameterRecord&) {
    return 0;
  };
  std::string settings{};           // for the ranks to compare
  double beta1 = 0.0, beta2 = 0.0;  // for bias correction; 0 has no effect

  const GroupUpdate<B>& rule_for(const ParameterRecord& record) const {
    return rules[choose(record)];
  }
  int most_states() const { return std::ranges::max(rules, {}, &GroupUpdate<B>::states).states; }
  int fewest_states() const { return std::ranges::min(rules, {}, &GroupUpdate<B>::states).states; }

  void validate(const std::deque<ParameterRecord>& parameters) const {
    grouping.validate(parameters, name);
    for (const ParameterGroup& group : grouping.groups)
      require(!group.rule || rules.size() > 1, name, ": the group ", group.pattern,
              " names a rule, but only Muon has two");
    if (std::ranges::count(rules, Reach::matrix, &GroupUpdate<B>::reach) == 0) return;
    bool has_matrix = false;
    for (const ParameterRecord& record : parameters) {
      if (!record.trainable || rule_for(record).reach != Reach::matrix) continue;
      require(record.shape.dims() == 2, name, " needs matrices, but ", record.name, " is ",
              record.shape);
      has_matrix = true;
    }
    require(has_matrix, name,
            " has no matrix to train. By default it takes those inside Blocks; choose others with "
            "Muon::matrices or a group's rule");
  }
};

template <class Rule>
void take_norms([[maybe_unused]] Rule& rule, [[maybe_unused]] const UpdateCall& call) {
  if constexpr (requires { rule.squared_norms; }) rule.squared_norms = call.squared_norms;
}

/// `rule` is one of backend/update_rules.hpp.
template <Backend B, class Rule>
typename GroupUpdate<B>::Pass pass_of(const Rule& rule) {
  const auto run = [rule](auto& stream, const UpdateCall& call) {
    Rule own = rule;
    take_norms(own, call);
    visit_narrow_dtype(call.dtype, [&]<class T>(T) {
      stream.run(kernels::Update<Rule, T>{call.arrays, static_cast<T*>(call.rounded), own});
    });
  };
  return {run, run};
}

template <Backend B, class Optimizer, class Rule>
UpdateRule<B> erase_rule(const char* name, const Optimizer& o, const Rule& rule) {
  static_assert(Rule::states >= 0 && Rule::states <= kernels::max_rule_states,
                "zeropar: an update rule can keep 0 to 4 floats per element");
  return {
      name, {o.lr, o.weight_decay, o.decay_filter, o.groups}, {{Rule::states, pass_of<B>(rule)}}};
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
  rule.rules.front().reach = Reach::norms;
  rule.rules.front().prepare =
      pass_of<B>(rules::Lamb<true>{moments, in_moments, o.min_ratio, o.max_ratio, nullptr});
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

template <Backend B>
UpdateRule<B> update_rule(const Muon& o) {
  require(o.momentum >= 0.0F && o.momentum < 1.0F && o.steps >= 0 && o.steps < 100,
          "Muon: the momentum must be in [0, 1) and the steps below 100, but they are ", o.momentum,
          " and ", o.steps);
  require(o.dtype != DType::fp16, "Muon: its dtype must be fp32 or bf16");
  const auto transform = [o](Rank<B>& rank, const ParameterRecord& record, float* direction) {
    const Index rows = record.shape[0] / record.parts, columns = record.shape[1];
    const auto longer = static_cast<float>(std::max(rows, columns));
    const float factor = o.scaling == Muon::Scaling::original
                             ? std::sqrt(longer / static_cast<float>(columns))
                             : 0.2F * std::sqrt(longer);
    const auto turn = o.dtype.value_or(record.dtype) == DType::fp32 ? &orthogonalize<float, B>
                                                                    : &orthogonalize<BFloat16, B>;
    for (Index part = 0; part < record.parts; ++part)
      turn(rank, direction + (part * rows * columns), rows, columns, o.steps, factor);
  };
  UpdateRule<B> rule = erase_rule<B>("Muon", o, rules::Adam{moments_of("Muon", o), true});
  rule.rules.push_back({1, pass_of<B>(rules::Descend{}), Reach::matrix,
                        pass_of<B>(rules::MuonMomentum{o.momentum, o.nesterov ? o.momentum : 1.0F}),
                        transform});
  rule.choose = [o](const ParameterRecord& record) -> std::size_t {
    const auto group = std::ranges::find_if(
        o.groups, [&](const ParameterGroup& g) { return glob_matches(g.pattern, record.name); });
    if (group != o.groups.end() && group->rule) return group->rule == GroupRule::muon ? 1 : 0;
    return o.matrices && o.matrices(record) ? 1 : 0;
  };
  rule.settings = concat("momentum ", o.momentum, o.nesterov ? ", nesterov, " : ", ", o.steps,
                         " steps in ", o.dtype ? to_string(*o.dtype) : "the default dtype",
                         o.scaling == Muon::Scaling::original ? ", the original scaling, " : ", ");
  describe_moments(rule, o, true);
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
