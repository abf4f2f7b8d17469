#pragma once

// Finds a forward pass that is not const. Calling it would compile its body with the wrong types,
// so this only asks whether it would compete with a rival in overload resolution.

#include <type_traits>

namespace zeropar::detail::const_forward {

struct Argument {};
struct RivalWon {};

/// For an object that is not const, each of these beats a const member and ties with any other.
struct Rival {
  RivalWon operator()(Argument&) volatile;
  RivalWon operator()(Argument&, Argument&) volatile;
  RivalWon operator()(Argument&, Argument&, Argument&) volatile;
};

template <class Layer>
struct Merged : Layer, Rival {};

template <class Layer>
struct Contest : Layer, Rival {
  using Layer::operator();
  using Rival::operator();
};

/// The name is ambiguous in `Merged` exactly if the layer has it too.
template <class Layer>
concept IsCallable = std::is_class_v<Layer> && !std::is_final_v<Layer> &&
                     !requires(Merged<Layer>& merged, Argument& x) { merged(x); };

template <class Layer>
concept RivalAlwaysWins = requires(Contest<Layer>& contest, Argument& x) {
  contest(x);
  contest(x, x);
  contest(x, x, x);
};

template <class Layer>
concept IsMutating = IsCallable<Layer> && !RivalAlwaysWins<Layer>;

}  // namespace zeropar::detail::const_forward

namespace zeropar::detail {

template <class Layer>
constexpr bool check_const_forward() {
  static_assert(!const_forward::IsMutating<Layer>,
                "zeropar: a forward pass may run several times, so it must be const; write "
                "auto operator()(const auto& x) const");
  return !const_forward::IsMutating<Layer>;
}

}  // namespace zeropar::detail
