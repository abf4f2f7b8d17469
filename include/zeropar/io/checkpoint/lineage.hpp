#pragma once

// Gives out the ids in a model's history.

#include <array>
#include <random>
#include <string>

#include "zeropar/io/checkpoint/checksum.hpp"
#include "zeropar/io/checkpoint/history.hpp"

namespace zeropar::detail {

inline std::string random_id() {
  std::random_device entropy;
  const std::array bits{entropy(), entropy()};
  return checksum(bits.data(), sizeof bits);
}

inline void begin_leg(Lineage& lineage) {
  lineage.legs.push_back({random_id()});
  lineage.owns_last_leg = true;
}

/// A model that has loaded no checkpoint gets the identity of a new run.
inline Lineage& identified(Lineage& lineage) {
  if (lineage.engine.empty()) lineage.engine = random_id();
  if (lineage.legs.empty()) begin_leg(lineage);
  return lineage;
}

inline void count_save(Lineage& lineage) {
  if (!identified(lineage).owns_last_leg) begin_leg(lineage);
  ++lineage.legs.back().saves;
}

}  // namespace zeropar::detail
