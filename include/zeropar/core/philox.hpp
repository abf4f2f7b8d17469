#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "zeropar/core/attributes.hpp"

namespace zeropar::detail {

struct Bits128 {
  std::uint32_t x, y, z, w;
};

/// Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a key and a counter.
ZEROPAR_HOST_DEVICE constexpr Bits128 philox(std::uint64_t key, Bits128 counter) {
  auto key0 = static_cast<std::uint32_t>(key);
  auto key1 = static_cast<std::uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t a = std::uint64_t{0xD2511F53U} * counter.x;
    const std::uint64_t b = std::uint64_t{0xCD9E8D57U} * counter.z;
    counter = {
        static_cast<std::uint32_t>(b >> 32) ^ counter.y ^ key0, static_cast<std::uint32_t>(b),
        static_cast<std::uint32_t>(a >> 32) ^ counter.w ^ key1, static_cast<std::uint32_t>(a)};
    key0 += 0x9E3779B9U;
    key1 += 0xBB67AE85U;
  }
  return counter;
}

/// Draw `index` of the sequence that `stream` selects.
ZEROPAR_HOST_DEVICE constexpr Bits128 philox(std::uint64_t seed, std::uint64_t stream,
                                             std::uint64_t index) {
  return philox(seed,
                {static_cast<std::uint32_t>(index), static_cast<std::uint32_t>(index >> 32),
                 static_cast<std::uint32_t>(stream), static_cast<std::uint32_t>(stream >> 32)});
}

/// In (0, 1), never at either end.
ZEROPAR_HOST_DEVICE inline float unit_uniform(std::uint32_t bits) {
  return (static_cast<float>(bits >> 9) + 0.5F) * 0x1p-23F;
}

/// The Box-Muller transform.
ZEROPAR_HOST_DEVICE inline float unit_normal(std::uint32_t radius, std::uint32_t angle) {
  return sqrtf(-2.0F * logf(unit_uniform(radius))) * cosf(6.2831853F * unit_uniform(angle));
}

/// 64-bit FNV-1a: turns a parameter's name into its random stream.
constexpr std::uint64_t hash_name(std::string_view name) {
  std::uint64_t hash = 0xcbf29ce484222325ULL;
  for (const char c : name) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3ULL;
  return hash;
}

}  // namespace zeropar::detail
