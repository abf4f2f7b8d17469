#pragma once

#include <cstdint>

#include "zeropar/backend/step_state.hpp"
#include "zeropar/core/philox.hpp"

namespace zeropar::detail::kernels {

/// The randomness of one call of dropout. A mask is a pure function of the seed, the call, the
/// attempted step, the sample's place in the global batch and the element's place in the sample, so
/// no layout and no recomputation changes it.
struct Noise {
  const StepState* state = nullptr;  // gives the step and the rank's first sample
  std::uint64_t seed = 0;
  std::uint32_t call = 0;       // its ordinal within the forward pass
  std::uint32_t threshold = 0;  // a draw of 16 bits below this drops its element; 0 is off
  float scale = 1.0F;           // of what is kept
  Index first_row = 0;          // of the array's first sample, within the rank's batch
};

}  // namespace zeropar::detail::kernels

namespace zeropar::detail {

/// Draw `index` of the eight that one Philox call gives: the words in order, low half first.
ZEROPAR_HOST_DEVICE constexpr std::uint32_t draw_of(Bits128 bits, int index) {
  const std::uint32_t word =
      index < 4 ? (index < 2 ? bits.x : bits.y) : (index < 6 ? bits.z : bits.w);
  return index % 2 == 0 ? word & 0xffffU : word >> 16;
}

/// What all masks of one call share. Their Philox key is itself drawn from the seed, the step and
/// the call, which leaves the whole counter for indices and parts them from the initial weights.
struct MaskSource {
  std::uint64_t key = 0;
  std::uint32_t first_sample = 0;

  ZEROPAR_HOST_DEVICE MaskSource(const kernels::Noise& noise, std::uint32_t kind) {
    if (noise.threshold == 0) return;  // any draws will do, and there may be no state
    const Bits128 bits = philox(noise.seed, (std::uint64_t{kind} << 32) | noise.call,
                                static_cast<std::uint64_t>(noise.state->attempted_steps));
    key = (std::uint64_t{bits.y} << 32) | bits.x;
    first_sample = static_cast<std::uint32_t>(noise.state->first_sample + noise.first_row);
  }
};

/// The mask of one position of one sample. A Philox call serves a group of neighbouring elements.
/// `row` counts within the array; every other index is global.
class ElementMask {
 public:
  static constexpr int group = 8;

  ZEROPAR_HOST_DEVICE static MaskSource source(const kernels::Noise& noise) { return {noise, 1}; }

  ZEROPAR_HOST_DEVICE ElementMask(const MaskSource& source, Index row, Index position)
      : key_(source.key),
        position_(static_cast<std::uint32_t>(position)),
        sample_(source.first_sample + static_cast<std::uint32_t>(row)) {}

  ZEROPAR_HOST_DEVICE std::uint64_t key() const { return key_; }
  ZEROPAR_HOST_DEVICE Bits128 counter(Index group_index) const {
    return {static_cast<std::uint32_t>(group_index), static_cast<std::uint32_t>(group_index >> 32),
            position_, sample_};
  }
  ZEROPAR_HOST_DEVICE Bits128 draws(Index group_index) const {
    return philox(key_, counter(group_index));
  }
  ZEROPAR_HOST_DEVICE std::uint32_t draw(Index inner) const {
    return draw_of(draws(inner / group), static_cast<int>(inner % group));
  }

 private:
  std::uint64_t key_;
  std::uint32_t position_, sample_;
};

/// The mask of one head's attention weights. A Philox call serves a patch of four queries (a word
/// each) by two keys (a half each), both `gap` apart: one lane of a tensor-core tile holds such
/// elements at any offset, whether queries or keys are its rows. Indices are as in `ElementMask`.
class WeightMask {
 public:
  static constexpr int gap = 8;
  static constexpr int patch_queries = 4;
  static constexpr int patch_keys = 2;
  static constexpr int query_span = gap * patch_queries;  // what `gap` patches cover together
  static constexpr int key_span = gap * patch_keys;

  ZEROPAR_HOST_DEVICE static MaskSource source(const kernels::Noise& noise) { return {noise, 2}; }

  ZEROPAR_HOST_DEVICE WeightMask(const MaskSource& source, Index row, Index head)
      : key_(source.key),
        head_(static_cast<std::uint32_t>(head)),
        sample_(source.first_sample + static_cast<std::uint32_t>(row)) {}

  template <class Int>
  ZEROPAR_HOST_DEVICE static constexpr Int query_patch(Int query) {
    return (query / query_span * gap) + (query % gap);
  }
  template <class Int>
  ZEROPAR_HOST_DEVICE static constexpr Int key_patch(Int key) {
    return (key / key_span * gap) + (key % gap);
  }
  template <class Int>
  ZEROPAR_HOST_DEVICE static constexpr int word_of(Int query) {
    return static_cast<int>(query / gap % patch_queries);
  }
  template <class Int>
  ZEROPAR_HOST_DEVICE static constexpr int half_of(Int key) {
    return static_cast<int>(key / gap % patch_keys);
  }

  ZEROPAR_HOST_DEVICE std::uint64_t key() const { return key_; }
  ZEROPAR_HOST_DEVICE Bits128 counter(Index of_queries, Index of_keys) const {
    return {static_cast<std::uint32_t>(of_queries), static_cast<std::uint32_t>(of_keys), head_,
            sample_};
  }
  ZEROPAR_HOST_DEVICE Bits128 draws(Index of_queries, Index of_keys) const {
    return philox(key_, counter(of_queries, of_keys));
  }
  ZEROPAR_HOST_DEVICE std::uint32_t draw(Index query, Index key) const {
    return draw_of(draws(query_patch(query), key_patch(key)),
                   (patch_keys * word_of(query)) + half_of(key));
  }

 private:
  std::uint64_t key_;
  std::uint32_t head_, sample_;
};

// The masks one element at a time: what every kernel must agree with.

ZEROPAR_HOST_DEVICE inline bool keeps_element(const kernels::Noise& noise, Index row,
                                              Index position, Index inner) {
  return ElementMask(ElementMask::source(noise), row, position).draw(inner) >= noise.threshold;
}

ZEROPAR_HOST_DEVICE inline bool keeps_weight(const kernels::Noise& noise, Index row, Index head,
                                             Index query, Index key) {
  return WeightMask(WeightMask::source(noise), row, head).draw(query, key) >= noise.threshold;
}

}  // namespace zeropar::detail
