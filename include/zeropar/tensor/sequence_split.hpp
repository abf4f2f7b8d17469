#pragma once

#include <cstdint>
#include <string>

#include "zeropar/comm/mesh.hpp"
#include "zeropar/core/shape.hpp"
#include "zeropar/tensor/placement.hpp"

namespace zeropar {

/// How attention reaches the positions that other cp ranks hold.
enum class ContextMode : std::uint8_t {
  ring,        // keys and values travel round the ranks
  all_to_all,  // each rank trades its positions of all heads for all positions of some heads
};

/// Returns "ring" or "all-to-all".
inline std::string to_string(ContextMode mode) {
  return mode == ContextMode::ring ? "ring" : "all-to-all";
}

namespace detail {

/// Says which positions of a sequence each cp rank holds. All-to-all cuts the sequence into cp
/// pieces, one per rank. The ring cuts it into 2 * cp pieces and gives rank r the r-th from each
/// end, which balances the work of causal attention.
struct SequenceSplit {
  Mesh mesh{};
  int index = 0;  // of this rank on cp
  ContextMode mode = ContextMode::ring;

  /// Returns the dimension that cp splits, or `Roles::none`. An extent of 1 is broadcast, not
  /// split.
  int split_dim(const Shape& shape) const {
    const int dim = shape.roles().positions;
    return mesh.cp > 1 && dim != Roles::none && shape[dim] != 1 ? dim : Roles::none;
  }

  /// What this rank holds of a tensor.
  Shape local(const Shape& shape) const {
    const int dim = split_dim(shape);
    return dim == Roles::none ? shape : shape.with(dim, shape[dim] / mesh.cp);
  }

  PositionMap positions(Index length) const { return positions_of(index, length); }

  PositionMap positions_of(int member, Index length) const {
    const Index piece = length / pieces(mesh.cp);
    if (mesh.cp == 1 || mode == ContextMode::all_to_all) return {member * piece};
    return {member * piece, piece, 2 * piece * (mesh.cp - 1 - member)};
  }

  /// Calls `visit(local, global, count)` for each run of this rank's positions.
  template <class Visit>
  void for_each_run(Index length, const Visit& visit) const {
    const PositionMap map = positions(length);
    if (map.split > 0) visit(Index{0}, map.first, map.split);
    visit(map.split, map.global(map.split), (length / mesh.cp) - map.split);
  }

  /// The same mesh with every cp rank holding all positions.
  SequenceSplit unsplit() const {
    SequenceSplit whole{mesh, 0, mode};
    whole.mesh.cp = 1;
    return whole;
  }

  /// Throws unless cp can split this length. `whose` describes the sequence in the error message.
  void require_length(Index length, const std::string& whose = "") const {
    const Index parts = pieces(mesh.cp);
    if (can_cut(length)) return;
    fail("a sequence of ", length, whose, " cannot be cut into the ", parts, " equal pieces that ",
         mode, " attention needs at cp=", mesh.cp, "; use a length of ", round_up(length, parts),
         ", or the mesh ",
         mesh.narrowed(Axis::cp, [&](int cp) { return length % pieces(cp) == 0; }));
  }

  bool can_cut(Index length) const { return length % pieces(mesh.cp) == 0; }

  /// `kv_heads` is what one tp rank holds.
  template <class Name>
  void require_heads(Index kv_heads, const Name& attention) const {
    if (mode == ContextMode::ring || kv_heads % mesh.cp == 0) return;
    fail(attention, ": all-to-all attention cannot split the ", kv_heads,
         " key/value heads of a tp rank over cp=", mesh.cp, "; use the ring, or the mesh ",
         mesh.narrowed(Axis::cp, [&](int cp) { return kv_heads % cp == 0; }));
  }

 private:
  Index pieces(Index cp) const { return cp > 1 && mode == ContextMode::ring ? 2 * cp : cp; }
};

}  // namespace detail
}  // namespace zeropar
