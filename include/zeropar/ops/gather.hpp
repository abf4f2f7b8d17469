#pragma once

#include "zeropar/backend/portable/portable.hpp"
#include "zeropar/ops/operation.hpp"

namespace zeropar {
namespace detail {
namespace kernels {

/// ids[outer, picks] name entries of the middle of [outer, extent, inner], which starts at `first`.
struct Picks {
  const Token* ids;
  Index picks, extent, first;

  /// The row of the [outer * extent, inner] matrix, or -1 if this rank lacks it.
  ZEROPAR_HOST_DEVICE Index source(Index pick) const {
    const Index entry = ids[pick] - first;
    return entry < 0 || entry >= extent ? -1 : (pick / picks * extent) + entry;
  }
};

/// y[outer * picks, inner] = the rows that are named, or zeros.
template <Real T>
struct PickRows : PerRow {
  using Element = T;
  T* y;
  const T* x;
  Picks chosen;
  Index rows, columns;

  KernelCost cost() const { return passes<T>(rows * columns, 2); }
  std::uintptr_t addresses() const { return address_bits(y, x); }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const Index source = chosen.source(row);
    across.each([&](auto lanes) ZEROPAR_INLINE {
      decltype(lanes.load(x)) value;
      if (source >= 0) value = lanes.load(x + (source * columns));
      lanes.store(y + (row * columns), value);
    });
  }
};

/// dx += its transpose. A row is one of `outer`, whose picks are added in order.
template <Real T>
struct ReturnRows : PerRow {
  using Element = T;
  T* dx;
  const T* dy;
  Picks chosen;
  Index rows, columns;

  KernelCost cost() const { return passes<T>(rows * chosen.picks * columns, 3); }
  std::uintptr_t addresses() const { return address_bits(dx, dy); }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    for (Index pick = row * chosen.picks; pick < (row + 1) * chosen.picks; ++pick) {
      const Index source = chosen.source(pick);
      if (source < 0) continue;
      T* sum = dx + (source * columns);
      across.each([&](auto lanes) ZEROPAR_INLINE {
        lanes.store(sum, lanes.load(sum) + lanes.load(dy + (pick * columns)));
      });
    }
  }
};

}  // namespace kernels

/// Whether the ids have a dimension of picks. Throws unless they fit x.
template <Backend B, Real T, Real Compute>
bool has_picks(const AnyTensor<B, T>& x, int dim, const Ids<B, Compute>& ids) {
  const Shape& shape = x.shape();
  const SequenceSplit& split = x.context().sequence();
  bool fits = ids.shape().dims() == dim || ids.shape().dims() == dim + 1;
  for (int d = 0; fits && d < dim; ++d) fits = ids.shape()[d] == shape[d];
  require(fits && shape.roles().samples == 0, "gather: the ids must be like the first ", dim,
          " dimensions of ", shape, ", samples first, with or without one more, but are ",
          ids.shape());
  const int position_dim = split.split_dim(shape) < dim ? split.split_dim(shape) : Roles::none;
  if (split.split_dim(ids.shape()) != position_dim)
    x.context().require_whole_sequences("gather", ids.shape());
  ids.require_within(shape[dim], true, "gather");
  return ids.shape().dims() > dim;
}

template <Backend B, Real T, Real Compute>
AnyTensor<B, T> gathered(const AnyTensor<B, T>& x, int given, const Ids<B, Compute>& ids) {
  Context<B>& context = x.context();
  const int dim = x.shape().resolve(given);
  require_unshared(context, x.shape(), dim, "gather");
  const bool several = has_picks(x, dim, ids);
  const Index picks = several ? ids.shape()[dim] : 1;
  const Shape shape = several ? spliced(x.shape(), dim, 1, {picks}) : spliced(x.shape(), dim, 1);
  const bool is_split = x.split_dim() == dim;
  Buffer own = ids.buffer();
  if (x.placed().sharded() && x.split_dim() < dim) {  // An id is as wide as a float.
    own = Relayout<B>(context, context.sequence().local(ids.shape()), DType::fp32, "ids")
              .move(own, Replicate::placement, shard_on(x.split_dim()));
  }
  const Shape local = x.local_shape();
  const Index outer = local.before(dim), inner = local.after(dim);
  const kernels::Picks chosen{own.data<Token>(), picks, local[dim],
                              is_split ? context.rank().share(Axis::tp, x.shape()[dim]).begin : 0};
  const auto forward = [&](const Buffer& values) {
    Buffer y = context.template allocate<T>(outer * picks * inner);
    context.run(
        kernels::PickRows<T>{{}, y.data<T>(), values.data<T>(), chosen, outer * picks, inner});
    return y;
  };
  const auto backward = [=, &context, held = own, size = x.size()](const Buffer& dy) {
    Buffer dx = context.template allocate<T>(size);
    context.run(kernels::Clear{dx.data(), size * bytes_of<T>});
    context.run(kernels::ReturnRows<T>{{}, dx.data<T>(), dy.data<T>(), chosen, outer, inner});
    return dx;
  };
  return record_unary(x, shape,
                      is_split ? Partial::placement : placement_after(x, dim, 1, several ? 1 : 0),
                      forward, backward);
}

}  // namespace detail

/// Selects entries of dimension `dim` by `ids`. The leading dimensions of the ids must be those of
/// x before `dim`. If the ids have no further dimension, `dim` is removed. If they have one more,
/// it replaces `dim`:
///
///     gather(logits[batch, seq, classes], feature, ids[batch, seq]) is [batch, seq]
///     gather(x[batch, seq, hidden], seq, ids[batch, k])             is [batch, k, hidden]
///
/// An `ignored_label` selects zeros. If x is a `Shard`, the result is `Partial`.
template <Backend B, Real T, class P, Real Compute>
auto gather(const Tensor<B, T, P>& x, int dim, const Ids<B, Compute>& ids) {
  constexpr detail::placing::Ruling ruling = detail::placing::reduce(P::placement, true);
  return detail::typed<ruling>(detail::moved(detail::gathered(x, dim, ids), ruling.gives),
                               "gather");
}

}  // namespace zeropar
