#pragma once

// How shapes change, and which dimensions an operation may work across without making its result
// depend on the layout.

#include <algorithm>

#include "zeropar/tensor/context.hpp"

namespace zeropar::detail {

/// The shape with `removed` dimensions from `dim` on replaced by `inserted` ones, which have no
/// role.
inline Shape spliced(const Shape& shape, int dim, int removed,
                     std::initializer_list<Index> inserted = {}) {
  Shape result;
  for (int d = 0; d < dim; ++d) result.push_back(shape[d]);
  for (const Index extent : inserted) result.push_back(extent);
  for (int d = dim + removed; d < shape.dims(); ++d) result.push_back(shape[d]);
  const auto moved = [&](int role) {
    return role < dim             ? role
           : role < dim + removed ? Roles::none
                                  : role + result.dims() - shape.dims();
  };
  return result.with(Roles{moved(shape.roles().samples), moved(shape.roles().positions)});
}

/// Refuses a `Scalar`, which is a partial sum, as the input of an operation that is not linear.
inline void require_no_scalar(const Shape& shape, const char* operation) {
  require(!shape.is_share(), operation,
          " got a Scalar, which holds only this rank's share of a sum, so the result would depend "
          "on the layout; add or scale it and end with sum_loss, or use sum(x, dim)");
}

/// Refuses an operation that combines or rearranges the entries along `dim` if dp or cp splits that
/// dimension. `dim` counts from 0.
template <Backend B, class Name>
void require_unshared(const Context<B>& context, const Shape& shape, int dim,
                      const Name& operation) {
  require(
      dim != shape.roles().samples, operation, ": dimension ", dim, " of ", shape,
      " holds the samples, of which a rank has only some; use sum(x) or a loss to combine them");
  if (dim == context.sequence().split_dim(shape)) context.require_whole_sequences(operation, shape);
}

/// Applies `require_unshared` to the last dimension.
template <Backend B, class Name>
void require_features_apart(const Context<B>& context, const Shape& shape, const Name& consumer) {
  if (shape.dims() > 0) require_unshared(context, shape, shape.dims() - 1, consumer);
}

/// Checks that cp can split the positions of a shape that the caller chose. An expert's rows are
/// not a sequence, so it may have any number of them.
template <Backend B>
void require_cuttable(Context<B>& context, const Shape& shape, const char* operation) {
  const SequenceSplit& split = context.sequence();
  const int dim = split.split_dim(shape);
  if (dim == Roles::none || context.state().noise.in_expert || split.can_cut(shape[dim])) return;
  split.require_length(shape[dim], concat(" in the result of ", operation));
}

/// Checks that dimension 0 holds the samples and, under cp, that dimension 1 holds the positions.
template <Backend B, class Name>
void require_batch_and_sequence(const Context<B>& context, const Shape& shape,
                                const Name& consumer) {
  const SequenceSplit& split = context.sequence();
  require(shape.roles().samples == 0 && (split.mesh.cp == 1 || split.split_dim(shape) == seq),
          consumer, " needs the samples in dimension 0 of ", shape,
          split.mesh.cp > 1 ? ", and the positions that cp splits in dimension 1" : "",
          "; transpose or broadcast it first");
}

/// Checks that a sum over all elements counts each sample and position on exactly one rank.
template <Backend B>
void require_shared_out(const Context<B>& context, const Shape& shape, const char* operation) {
  if (shape.is_share()) return;
  require(shape.roles().samples != Roles::none, operation, ": ", shape,
          " has no dimension of samples, so every rank and micro-batch would count it again; use "
          "mean_loss");
  if (context.sequence().split_dim(shape) == Roles::none)
    context.require_whole_sequences(operation, shape);
}

/// Checks that two tensors of equal extents can be paired element by element in storage order.
template <Backend B>
void require_paired(const Context<B>& context, const Shape& a, const Shape& b,
                    const char* operation) {
  const SequenceSplit& split = context.sequence();
  require(a.roles().samples == b.roles().samples && split.split_dim(a) == split.split_dim(b),
          operation, ": the samples or the positions lie in different dimensions of ", a, " and ",
          b, "; transpose or broadcast one of them");
}

/// Broadcasts two shapes as NumPy does. The sample dimension may pair only with another sample
/// dimension or an extent of 1, so that the result never depends on the micro-batch size.
inline Shape broadcast_shapes(const Shape& a, const Shape& b, const SequenceSplit& split,
                              const char* operation) {
  const int dims = std::max(a.dims(), b.dims());
  const auto extent = [&](const Shape& s, int d) { return d < dims - s.dims() ? 1 : s[d - dims]; };
  const auto aligned = [&](const Shape& s, int d) { return d < 0 ? d : d + dims - s.dims(); };
  const auto positions = [&](const Shape& s) {
    const int dim = s.roles().positions;
    return dim == Roles::none || s[dim] == 1 ? Roles::none : aligned(s, dim);
  };
  const int samples_a = aligned(a, a.roles().samples), samples_b = aligned(b, b.roles().samples);
  Roles roles{std::max(samples_a, samples_b), std::max(positions(a), positions(b))};
  const auto keeps_samples_apart = [&](const Shape& s, int own) {
    return own == roles.samples || (own == Roles::none && extent(s, roles.samples) == 1);
  };
  require(keeps_samples_apart(a, samples_a) && keeps_samples_apart(b, samples_b), operation,
          ": broadcasting ", a, " with ", b,
          " would pair the dimension of samples with another; align them with unsqueeze");
  if (std::min(positions(a), positions(b)) != Roles::none && positions(a) != positions(b)) {
    require(split.mesh.cp == 1, operation, ": broadcasting ", a, " with ", b,
            " would pair positions that cp=", split.mesh.cp, " puts on different ranks; use cp=1");
    roles.positions = Roles::none;
  }
  Shape result;
  for (int d = 0; d < dims; ++d) {
    const Index left = extent(a, d), right = extent(b, d);
    require(left == right || left == 1 || right == 1, operation, ": the shapes ", a, " and ", b,
            " differ, and cannot be broadcast");
    result.push_back(left == 1 ? right : left);
  }
  return result.with(a.is_share() || b.is_share() ? Roles{} : roles);
}

}  // namespace zeropar::detail
