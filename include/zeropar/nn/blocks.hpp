#pragma once

#include <concepts>
#include <deque>
#include <string>
#include <type_traits>

#include "zeropar/nn/scope.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {

/// A stack of equal layers, named `<scope>.0`, `<scope>.1` and so on. Each is one ZeRO unit: its
/// weights are gathered together, and its gradients reduced together.
template <class Block>
class Blocks {
 public:
  /// Constructs each block as `Block(scope, arguments...)`.
  template <class... Arguments>
  Blocks(const Scope& scope, Index count, const Arguments&... arguments) {
    detail::require(count >= 0, scope.path(), ": the number of blocks is ", count);
    for (Index i = 0; i < count; ++i) {
      blocks_.emplace_back((scope / std::to_string(i)).as_unit(), arguments...);
    }
  }

  Index size() const { return static_cast<Index>(blocks_.size()); }
  const Block& operator[](Index i) const { return blocks_.at(detail::to_size(i)); }

  /// Runs `x = block(x, extra...)` for each block in turn.
  template <Backend B, Real T, class P, class... Extra>
  Tensor<B, T, P> operator()(Tensor<B, T, P> x, const Extra&... extra) const {
    constexpr bool chains = std::is_same_v<decltype(blocks_.front()(x, extra...)), Tensor<B, T, P>>;
    static_assert(chains,
                  "zeropar: a block must return the placement that it takes; end it with a RowWise "
                  "layer, GatherOutput or redistribute");
    if constexpr (chains) {
      for (const Block& block : blocks_) x = block(x, extra...);
    }
    return x;
  }

 private:
  std::deque<Block> blocks_;
};

}  // namespace zeropar
