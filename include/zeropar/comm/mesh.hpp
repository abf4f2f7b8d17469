#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "zeropar/core/error.hpp"

namespace zeropar {

enum class Axis : std::uint8_t {
  dp,  // data parallel: different samples, and ZeRO's shards
  tp,  // tensor parallel: the same samples, different parts of each layer
};

inline constexpr std::array all_axes{Axis::dp, Axis::tp};

inline std::string to_string(Axis axis) { return axis == Axis::dp ? "dp" : "tp"; }

/// A grid of ranks with named axes. Neighbouring ranks differ in tp, which talks the most.
struct Mesh {
  static constexpr int max_ranks = 1 << 20;

  int dp = 1;
  int tp = 1;

  int extent(Axis axis) const { return axis == Axis::dp ? dp : tp; }
  int size() const { return dp * tp; }
  int coordinate(int rank, Axis axis) const { return rank / stride(axis) % extent(axis); }

  /// The ranks that differ from `rank` on `axis` alone, itself included, in order.
  std::vector<int> line(int rank, Axis axis) const {
    std::vector<int> ranks;
    ranks.reserve(static_cast<std::size_t>(extent(axis)));
    const int first = rank - (coordinate(rank, axis) * stride(axis));
    for (int i = 0; i < extent(axis); ++i) ranks.push_back(first + (i * stride(axis)));
    return ranks;
  }

  void validate() const {
    detail::require(dp >= 1 && tp >= 1, "the mesh ", *this,
                    " needs an extent of 1 or more on each axis");
    detail::require(dp <= max_ranks / tp, "the mesh ", *this, " has more than ", max_ranks,
                    " ranks");
  }

  friend std::string to_string(const Mesh& mesh) {
    return detail::concat("dp=", mesh.dp, ",tp=", mesh.tp);
  }

 private:
  int stride(Axis axis) const { return axis == Axis::dp ? tp : 1; }
};

}  // namespace zeropar
