#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <string>
#include <vector>

#include "zeropar/core/error.hpp"

namespace zeropar {

/// The axes of a mesh, one for each kind of parallelism.
enum class Axis : std::uint8_t {
  dp,  // data parallel: different samples
  tp,  // tensor parallel: different parts of each layer
  pp,  // pipeline parallel: different layers
  cp,  // context parallel: different positions of each sample
};

namespace detail {

inline constexpr std::array all_axes{Axis::dp, Axis::tp, Axis::pp, Axis::cp};

}  // namespace detail

/// Returns "dp", "tp", "pp" or "cp".
inline std::string to_string(Axis axis) {
  return std::array{"dp", "tp", "pp", "cp"}[static_cast<std::size_t>(axis)];
}

/// A grid of ranks with named axes.
struct Mesh {
  static constexpr int max_ranks = 1 << 20;

  int dp = 1;
  int tp = 1;
  int pp = 1;
  int cp = 1;
  /// Expert parallelism adds no axis. The experts are distributed over each group of `ep`
  /// consecutive dp ranks, so `ep` must divide `dp`.
  int ep = 1;
  /// The axes from outermost to innermost: consecutive ranks differ in the last one. By default
  /// that is tp, which communicates the most and so should stay within a host.
  std::array<Axis, detail::all_axes.size()> order{Axis::pp, Axis::dp, Axis::cp, Axis::tp};

  int size(Axis axis) const { return this->*member(axis); }
  int& size(Axis axis) { return this->*member(axis); }
  int size() const { return dp * tp * pp * cp; }
  int index(int rank, Axis axis) const { return rank / stride(axis) % size(axis); }

  /// Returns the ranks that differ from `rank` only on these axes, itself included, in ascending
  /// order.
  std::vector<int> peers(int rank, std::initializer_list<Axis> axes) const {
    for (const Axis axis : axes) rank -= index(rank, axis) * stride(axis);
    std::vector<int> ranks{rank};
    for (const Axis axis : axes) {
      const std::size_t known = ranks.size();
      for (int i = 1; i < size(axis); ++i) {
        for (std::size_t r = 0; r < known; ++r) ranks.push_back(ranks[r] + (i * stride(axis)));
      }
    }
    std::sort(ranks.begin(), ranks.end());
    return ranks;
  }

  void validate() const {
    int room = max_ranks;
    for (const Axis axis : detail::all_axes) {
      detail::require(size(axis) >= 1, "the mesh ", *this,
                      " needs an extent of 1 or more on each axis");
      room /= size(axis);
      detail::require(std::count(order.begin(), order.end(), axis) == 1,
                      "the order of the mesh must name each axis once, but does not name ", axis,
                      " once");
    }
    detail::require(room >= 1, "the mesh ", *this, " has more than ", max_ranks, " ranks");
    detail::require(ep >= 1 && dp % ep == 0, "the mesh ", *this,
                    " needs an ep that divides dp, since dp ranks share out the experts");
  }

  /// Throws unless the mesh has `started` ranks. The message suggests a mesh that would fit.
  void require_size(int started) const {
    if (started == size()) return;
    Mesh fitting = started % (size() / dp) == 0 ? *this : Mesh{};
    fitting.dp = started / (fitting.size() / fitting.dp);
    fitting.ep = std::gcd(fitting.ep, fitting.dp);
    detail::fail("the mesh ", *this, " has ", size(), " ranks, but ", started,
                 " processes were started; start ", size(), ", or use the mesh ", fitting);
  }

  /// Returns a mesh of the same size in which `axis` shrinks to the largest divisor that `fits`
  /// accepts. The freed ranks move to dp. Error messages use it to suggest a mesh.
  template <class Fits>
  Mesh narrowed(Axis axis, const Fits& fits) const {
    Mesh mesh = *this;
    int& narrow = mesh.size(axis);
    while (narrow > 1 && (size(axis) % narrow != 0 || !fits(narrow))) --narrow;
    mesh.dp *= size(axis) / narrow;
    return mesh;
  }

 private:
  using Extent = int Mesh::*;  // nvcc would put parentheses around the plain type, and g++ warn

  static constexpr Extent member(Axis axis) {
    return std::array{&Mesh::dp, &Mesh::tp, &Mesh::pp, &Mesh::cp}[static_cast<std::size_t>(axis)];
  }

  int stride(Axis axis) const {
    int ranks = 1;
    for (auto inner = order.rbegin(); *inner != axis; ++inner) ranks *= size(*inner);
    return ranks;
  }
};

/// Formats the mesh, as in "dp=2,tp=2".
inline std::string to_string(const Mesh& mesh) {
  std::string text = detail::concat("dp=", mesh.dp, ",tp=", mesh.tp);
  for (const Axis axis : {Axis::pp, Axis::cp}) {
    if (mesh.size(axis) != 1) text += detail::concat(",", axis, "=", mesh.size(axis));
  }
  return mesh.ep != 1 ? detail::concat(text, ",ep=", mesh.ep) : text;
}

}  // namespace zeropar
