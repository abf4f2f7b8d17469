#pragma once

#include <type_traits>

#include "zeropar/ops/autocast.hpp"
#include "zeropar/ops/broadcast.hpp"

namespace zeropar {
namespace detail {

/// Writes y = a b, and records both gradients. `b` has a's batch dimensions, or none.
template <Backend B, Real T>
void multiply_batches(const AnyTensor<B, T>& y, const AnyTensor<B, T>& a,
                      const AnyTensor<B, T>& b) {
  Context<B>& context = y.context();
  const Shape left = a.local_shape();
  const bool shares_b = b.shape().dims() == 2;
  const Index batches = shares_b ? 1 : left.before(-2);
  const Index m = shares_b ? left.before(-1) : left[-2], k = left[-1], n = b.columns();
  const Products<B, T> products(context);
  const Buffer first = products.operand(a.buffer(), a.size());
  const Buffer second = products.operand(b.buffer(), b.size());
  using Gemm = kernels::Gemm<T, T>;
  products.multiply(
      Gemm{y.data(), first.data<T>(), second.data<T>(), m, n, k, false, false, false, batches});

  context.on_backward(
      y.node(), [=, &context, of_a = a.node(), of_b = b.node(),
                 a_kept = b.needs_gradient() ? first : Buffer(),
                 b_kept = a.needs_gradient() ? second : Buffer()](const Buffer& gradient) {
        const Buffer dy = products.operand(gradient, batches * m * n);
        if (of_a->needs_gradient) {
          const GradientTarget<T> da = context.template gradient<T>(*of_a, batches * m * k);
          products.multiply(Gemm{da.data, dy.data<T>(), b_kept.template data<T>(), m, k, n, false,
                                 true, da.accumulate, batches});
        }
        if (of_b->needs_gradient) {
          const GradientTarget<T> db = context.template gradient<T>(*of_b, batches * k * n);
          products.multiply(Gemm{db.data, a_kept.template data<T>(), dy.data<T>(), k, n, m, true,
                                 false, db.accumulate, batches});
        }
      });
}

/// One operand with the batch dimensions of the `result`. Its summed dimension is `inner`, from the
/// end, and the result's dimension there belongs to the other operand.
template <Backend B, Real T>
AnyTensor<B, T> factor_of(const AnyTensor<B, T>& x, int inner, const Shape& result,
                          Placement placed, bool splits_inner) {
  const int dim = result.resolve(inner);
  const bool shares_split = placed.sharded() && result.resolve(placed.dim) != dim;
  const Placement own = splits_inner ? shard_on(inner) : shares_split ? placed : x.placed();
  require(splits_inner || shares_split || !own.sharded(),
          "matmul: both operands are split, and not",
          " in the same batch dimension; redistribute one of them");
  const bool is_one_matrix = inner == -2 && x.shape().dims() == 2 &&
                             x.shape().roles() == no_roles &&
                             result.roles().positions != result.dims() - 1;
  if (is_one_matrix) {
    const int from_end = own.sharded() ? result.resolve(own.dim) - result.dims() : 0;
    require(!x.placed().sharded() || x.split_dim() - 2 == from_end, "matmul: ", x.shape(), " is ",
            x.placed(), ", which is another dimension of the result ", result,
            "; count the split from the end");
    const bool cut = !x.placed().sharded() && (from_end == -1 || from_end == -2);
    return cut ? moved(x, shard_on(from_end)) : x;
  }
  return expanded(x, spliced(result, dim, 1, {x.shape()[inner]}), own, "matmul");
}

template <Backend B, Real T>
AnyTensor<B, T> matrix_product(const AnyTensor<B, T>& a, const AnyTensor<B, T>& b,
                               Placement placed) {
  const Shape &left = a.shape(), &right = b.shape();
  require(left.dims() >= 2 && right.dims() >= 2 && left[-1] == right[-2],
          "matmul: expected [..., m, k] and [..., k, n], but got ", left, " and ", right);
  Context<B>& context = a.context();
  require_unshared(context, left, left.dims() - 1, "matmul");
  require_unshared(context, right, right.dims() - 2, "matmul");
  const bool splits_inner = a.split_dim() == left.dims() - 1 || b.split_dim() == right.dims() - 2;
  require(!splits_inner || placed.summed(), "matmul: tp splits the summed dimension of ", left,
          " and ", right, "; spell those placements Shard<-1> and Shard<-2>");
  const Shape shape =
      broadcast_shapes(spliced(left, left.dims() - 1, 1, {1}),
                       spliced(right, right.dims() - 2, 1, {1}), context.sequence(), "matmul");
  const AnyTensor<B, T> first = factor_of(a, -1, shape, placed, splits_inner);
  const AnyTensor<B, T> second = factor_of(b, -2, shape, placed, splits_inner);
  return record<B, T>({&first, &second}, shape, placed,
                      [&](const AnyTensor<B, T>& y) { multiply_batches(y, first, second); });
}

}  // namespace detail

/// Multiplies a[..., m, k] by b[..., k, n], broadcasting the leading dimensions. One operand may be
/// a parameter.
///
/// If both operands are unsplit, or both are split on the same batch dimension, the result keeps
/// that placement. If one is `Fanout`, the result takes the other's placement. If k is split, the
/// result is `Partial`.
template <class X, class Y>
  requires detail::AreOperands<X, Y> && (!std::is_arithmetic_v<X> && !std::is_arithmetic_v<Y>)
auto matmul(const X& a, const Y& b) {
  constexpr detail::placing::Ruling ruling =
      detail::placing::matmul(detail::operand_kind<X>(), detail::operand_kind<Y>());
  constexpr Placement data =
      ruling.gives == Replicate::placement ? ruling.gives : Fanout::placement;
  const auto& leader = detail::leading_tensor(a, b);
  const std::array both{detail::operand_of(leader, a, data), detail::operand_of(leader, b, data)};
  return detail::typed<ruling>(
      detail::matrix_product(*both[0].tensor, *both[1].tensor, ruling.gives), "matmul");
}

}  // namespace zeropar
