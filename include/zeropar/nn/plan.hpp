#pragma once

#include <array>
#include <cstddef>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "zeropar/core/glob.hpp"
#include "zeropar/nn/in_fp32.hpp"
#include "zeropar/nn/parallel.hpp"

namespace zeropar {

/// A rule with this option need not match any member. For other rules, that is an error.
struct Optional {};
/// Use this as a rule's style or option to wrap the matching members in `InFp32`.
struct KeepFp32 {};

namespace detail {

/// `Parallel<Style, Layer, Options...>` without the options that are for the rule alone.
template <class Built, class... Options>
struct WithOptions {
  using Type = Built;
};

template <class Style, class Layer, class... Kept, class Next, class... Rest>
struct WithOptions<Parallel<Style, Layer, Kept...>, Next, Rest...>
    : WithOptions<
          std::conditional_t<is_one_of<Next, Optional, KeepFp32>, Parallel<Style, Layer, Kept...>,
                             Parallel<Style, Layer, Kept..., Next>>,
          Rest...> {};

struct NoRule {
  template <class Layer>
  using Apply = Layer;
};

/// Returns the pattern's suffix ".weight" or ".bias", or an empty string.
constexpr std::string_view tensor_of(std::string_view pattern) {
  return pattern.ends_with(".weight") ? ".weight" : pattern.ends_with(".bias") ? ".bias" : "";
}

}  // namespace detail

/// One rule of a `Plan`: members whose name matches the glob `Pattern` become
/// `Parallel<Style, Layer, Options...>`. The style `Replicate` leaves them unchanged, which exempts
/// them from later rules. A pattern that ends in ".weight" or ".bias" splits only that parameter.
///
/// `ColWise` and `RowWise` rules match only linear layers, convolutions and embeddings, and an
/// `RmsNorm` if the pattern ends in ".weight".
template <detail::FixedString Pattern, class Style, class... Options>
struct Rule {
  static constexpr detail::RuleInfo info{Pattern.view(), detail::is_one_of<Optional, Options...>,
                                         detail::is_one_of<Style, ColWise, RowWise>};
  static constexpr std::string_view tensor = detail::tensor_of(Pattern.view());
  using Target = std::conditional_t<
      tensor.empty(), Optional,
      std::conditional_t<tensor == ".bias", detail::OnlyBias, detail::OnlyWeight>>;

  template <class Layer>
  using Placed = std::conditional_t<
      detail::is_one_of<Style, Replicate, KeepFp32>, Layer,
      typename detail::WithOptions<Parallel<Style, Layer>, Target, Options...>::Type>;
  template <class Layer>
  using Apply = std::conditional_t<detail::is_one_of<KeepFp32, Style, Options...>,
                                   InFp32<Placed<Layer>>, Placed<Layer>>;
};

/// A list of `Rule`s that says how to split a model over the tp ranks. The first rule that matches
/// a member applies, and a member that no rule matches stays replicated. `Plan<>` splits nothing.
template <class... Rules>
struct Plan {
  static constexpr std::array<detail::RuleInfo, sizeof...(Rules)> rules{Rules::info...};

  /// Returns the index of the first rule that matches `member`, or the number of rules if none
  /// does.
  template <class Layer>
  static constexpr std::size_t winner(std::string_view member) {
    std::size_t position = 0;
    for (const detail::RuleInfo& rule : rules) {
      const std::string_view tensor = detail::tensor_of(rule.pattern);
      const bool applies =
          !rule.splits_weights || std::is_same_v<Layer, Linear> ||
          ((detail::is_fused_linear<Layer> || requires { Layer::is_convolution; }) &&
           tensor.empty()) ||
          (std::is_same_v<Layer, Embedding> && tensor != ".bias") ||
          (std::is_same_v<Layer, RmsNorm> && tensor == ".weight");
      const std::string_view layers = rule.pattern.substr(0, rule.pattern.size() - tensor.size());
      if (applies && detail::glob_matches(layers, member)) break;
      ++position;
    }
    return position;
  }

  template <std::size_t Position>
  using RuleAt = std::tuple_element_t<Position, std::tuple<Rules..., detail::NoRule>>;
};

namespace detail {

/// The layer that the plan chose. It also reports the choice, so that unused rules can be detected.
template <class ThePlan, FixedString Name, std::size_t Winner, class Chosen>
class PlannedLayer : public Chosen {
 public:
  template <class... Arguments>
  explicit PlannedLayer(const Scope& scope, const Arguments&... arguments)
      : Chosen(scope, arguments...) {
    report(scope);
  }

  // This overload lets callers write the options of a Linear or an Embedding in braces.
  template <class Layer = Chosen>
  PlannedLayer(const Scope& scope, Index first, Index second,
               const typename Layer::Settings& options)
      : Chosen(scope, first, second, options) {
    report(scope);
  }

 private:
  static void report(const Scope& scope) {
    scope.model().note_member(ThePlan::rules, Winner, Name.view());
  }
};

template <class Layer>
struct Unplanned {
  using Type = Layer;
};
template <class ThePlan, FixedString Name, std::size_t Winner, class Chosen>
struct Unplanned<PlannedLayer<ThePlan, Name, Winner, Chosen>> : Unplanned<Chosen> {};

template <class ThePlan, FixedString Name, class Layer>
struct PlanChoice {
  static constexpr std::size_t winner = ThePlan::template winner<Layer>(Name.view());
  using Chosen = typename ThePlan::template RuleAt<winner>::template Apply<Layer>;
  using Type = std::conditional_t<ThePlan::rules.empty(), Layer,
                                  PlannedLayer<ThePlan, Name, winner, Chosen>>;
};

}  // namespace detail

/// The type of a model's member: `Layer` with the matching rule of `ThePlan` applied. Rules are
/// matched against `Name`, which has no layer index, as in "mlp.up_proj". Under `Plan<>` the type
/// is `Layer` itself.
template <class ThePlan, detail::FixedString Name, class Layer>
using Planned = typename detail::PlanChoice<ThePlan, Name, Layer>::Type;

}  // namespace zeropar
