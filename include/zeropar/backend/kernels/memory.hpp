#pragma once

#include <cstdint>

#include "zeropar/core/philox.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

struct Clear {
  void* data;
  Index bytes;
};

/// `rows` runs of `bytes`, a pitch apart. The two sides do not overlap.
struct Copy {
  void* to;
  const void* from;
  Index bytes;
  Index rows = 1;
  Index to_pitch = 0;
  Index from_pitch = 0;
};

struct Fill {
  float* data;
  Index count;
  float value;
};

template <Real From, Real To>
struct Convert {
  To* to;
  const From* from;
  Index count;
};

enum class Distribution : std::uint8_t { constant, uniform, normal };

/// Initial weights for elements `first` onwards of a shard, keyed by their place in the whole.
struct Initialize {
  float* data;
  Index count;
  Index first;
  ShardMap map;
  std::uint64_t seed;
  std::uint64_t stream;
  Distribution distribution;
  float scale;  // the constant, the bound or the standard deviation

  ZEROPAR_HOST_DEVICE float value(Index i) const {
    if (distribution == Distribution::constant) return scale;
    const Bits128 bits = philox(seed, stream, static_cast<std::uint64_t>(map.global(first + i)));
    return scale * (distribution == Distribution::uniform ? (2.0F * unit_uniform(bits.x)) - 1.0F
                                                          : unit_normal(bits.x, bits.y));
  }
};

}  // namespace zeropar::detail::kernels
