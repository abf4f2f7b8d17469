#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "zeropar/core/error.hpp"

namespace zeropar {

/// The part of each block that the backward pass recomputes, so that the forward pass need not save
/// its activations.
enum class Region : std::uint8_t {
  none,
  core_attn,  // `attention` itself
  full_attn,  // what the model marks as its attention, projections included
  full,       // the whole block
};

/// Returns the enumerator's name.
inline std::string to_string(Region region) {
  return std::array{"none", "core_attn", "full_attn", "full"}[static_cast<std::size_t>(region)];
}

namespace detail {

/// What the policy recomputes of the running block, during one forward pass.
class Recomputation {
 public:
  void ask_for(Region region) { wanted_ = region; }

  /// Whether the caller, which is such a region, is to be recomputed.
  bool claim(Region region) {
    const bool claimed = region == wanted_ && region != Region::none;
    found_ = found_ || claimed;
    return claimed;
  }

  void require_found(Region asked) const {
    require(found_ || asked == Region::none, "the engine is to recompute ", asked,
            ", but the loss function ran no such region; call blocks as blocks(x) or "
            "blocks.run(i, x), and mark their attention with recompute_if");
  }

 private:
  Region wanted_ = Region::none;

  bool found_ = false;
};

}  // namespace detail
}  // namespace zeropar
