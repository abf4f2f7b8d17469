#pragma once

// These operations work over one dimension, which tp may split. Each throws if that dimension holds
// the samples, or if cp splits it.

#include "zeropar/ops/arithmetic.hpp"
#include "zeropar/ops/shapes.hpp"

namespace zeropar {
namespace detail {

/// This rank's part of a tensor as [outer, extent, inner], around the dimension to work over.
template <Backend B, Real T>
struct Lines {
  Context<B>* context;
  Index outer, extent, inner;
  int parts;  // into which tp has cut each line

  Lines(const AnyTensor<B, T>& x, int given, const char* operation) : context(&x.context()) {
    const int dim = x.shape().resolve(given);
    require_unshared(*context, x.shape(), dim, operation);
    const Shape local = x.local_shape();
    outer = local.before(dim), extent = local[dim], inner = local.after(dim);
    parts = x.split_dim() == dim ? context->rank().size(Axis::tp) : 1;
  }

  Index count() const { return outer * inner; }
  Buffer one_each() const { return context->template allocate<T>(count()); }
  Buffer all() const { return context->template allocate<T>(count() * extent); }

  Buffer reduced(const Buffer& x, bool largest, float scale = 1.0F) const {
    Buffer y = one_each();
    reduce_middle<B, T>(*context, {y.data<T>(), x.data<T>(), outer, extent, inner, largest, scale});
    return y;
  }

  /// For a map whose first `whole` slots have whole lines, and whose next has one value for each.
  kernels::MapLayout layout(std::size_t whole) const {
    const Shape shape{outer, extent, inner};
    const auto dense = kernels::strides_of(shape, 3);
    std::array strides{dense, dense, dense};
    strides[whole] = kernels::strides_of(shape.with(1, 1), 3);
    return kernels::MapLayout::of(shape, std::span(strides).first(whole + 1));
  }

  /// The kernels of a softmax need each line to be contiguous.
  Buffer as_rows(const Buffer& x) const {
    return swap_dimensions<T>(*context, x, {outer, extent, 1, inner, 1});
  }
  Buffer from_rows(const Buffer& x) const {
    return swap_dimensions<T>(*context, x, {outer, inner, 1, extent, 1});
  }

  void add_across_ranks(const Buffer& sums, DType dtype) const {
    context->communicate(Axis::tp, {Collective::Kind::all_reduce, sums.data(), sums.data(), count(),
                                    dtype, "a total for each row"});
  }

  /// [parts, count]: the softmax's totals of every rank's part of each row.
  Buffer exponentials(const Buffer& rows) const {
    Buffer all = context->template allocate<kernels::Exponentials>(parts * count());
    kernels::SoftmaxRows<T> measure{{}, rows.data<T>(), count(), extent};
    measure.totals = all.data<kernels::Exponentials>() +
                     (parts > 1 ? context->rank().index(Axis::tp) * count() : 0);
    context->run(measure);
    if (parts > 1) {
      context->communicate(Axis::tp, {Collective::Kind::all_gather, all.data(), measure.totals,
                                      2 * count(), DType::fp32, "softmax summaries"});
    }
    return all;
  }

  /// With empty `totals`, the kernel takes its own.
  kernels::SoftmaxRows<T> softmax(const Buffer& rows, const Buffer& totals) const {
    kernels::SoftmaxRows<T> kernel{{}, rows.data<T>(), count(), extent};
    kernel.parts = totals.data<kernels::Exponentials>();
    kernel.part_count = parts;
    return kernel;
  }
};

/// That of a reduction over `dim`, which gives `if_split` if tp splits that dimension.
template <Backend B, Real T>
Placement reduced_placement(const AnyTensor<B, T>& x, int dim, Placement if_split) {
  return x.split_dim() == dim ? if_split : placement_after(x, dim, 1, 0);
}

template <Backend B, Real T>
AnyTensor<B, T> summed(const AnyTensor<B, T>& x, int given, bool as_mean) {
  const Lines<B, T> lines(x, given, as_mean ? "mean" : "sum");
  const int dim = x.shape().resolve(given);
  const float scale = as_mean ? 1.0F / static_cast<float>(x.shape()[dim]) : 1.0F;
  return record_unary(
      x, spliced(x.shape(), dim, 1), reduced_placement(x, dim, Partial::placement),
      [&](const Buffer& values) { return lines.reduced(values, false, scale); },
      [lines, scale](const Buffer& dy) {
        Buffer dx = lines.all();
        lines.context->run(
            kernels::map_multiple(lines.layout(1), dx.data<T>(), dy.data<T>(), scale));
        return dx;
      });
}

/// Equal maxima share the gradient, as in PyTorch's `amax`, so it does not depend on the split.
template <Backend B, Real T>
Buffer gradient_of_max(const Lines<B, T>& lines, const Buffer& x, const Buffer& y,
                       const Buffer& dy) {
  Context<B>& context = *lines.context;
  Buffer marks = lines.all();
  context.run(kernels::map_values(functions::Comparison{0.0F, 1.0F}, lines.layout(2),
                                  marks.data<T>(), x.data<T>(), y.data<T>()));
  const Buffer shares = lines.reduced(marks, false);
  if (lines.parts > 1) lines.add_across_ranks(shares, dtype_of<T>);
  context.run(kernels::map_values(functions::Quotient{}, kernels::MapLayout::dense(lines.count()),
                                  shares.data<T>(), dy.data<T>(), shares.data<T>()));
  context.run(kernels::map_values(functions::Product{}, lines.layout(2), marks.data<T>(),
                                  marks.data<T>(), shares.data<T>()));
  return marks;
}

template <Backend B, Real T>
AnyTensor<B, T> largest(const AnyTensor<B, T>& x, int given) {
  const Lines<B, T> lines(x, given, "max");
  const int dim = x.shape().resolve(given);
  require(x.shape()[dim] > 0, "max: dimension ", given, " of ", x.shape(), " is empty");
  Context<B>& context = x.context();
  const auto fill = [&](const AnyTensor<B, T>& y) {
    const Buffer own = lines.reduced(x.buffer(), true);
    const Buffer all = lines.parts > 1 ? context.template allocate<T>(lines.parts * y.size()) : own;
    if (lines.parts > 1) {
      context.communicate(Axis::tp, {Collective::Kind::all_gather, all.data(), own.data(), y.size(),
                                     dtype_of<T>, "a maximum for each row"});
    }
    context.run(kernels::ReduceColumns<T>{y.data(), all.data<T>(), 1, lines.parts, y.size(), true});
    context.on_backward(y.node(), [&context, lines, x, result = y.buffer()](const Buffer& dy) {
      context.template add_gradient<T>(*x.node(), gradient_of_max(lines, x.buffer(), result, dy),
                                       x.size());
    });
  };
  return record<B, T>({&x}, spliced(x.shape(), dim, 1),
                      reduced_placement(x, dim, Replicate::placement), fill);
}

template <Backend B, Real T>
AnyTensor<B, T> log_sum_exp(const AnyTensor<B, T>& x, int given) {
  const Lines<B, T> lines(x, given, "logsumexp");
  const int dim = x.shape().resolve(given);
  Context<B>& context = x.context();
  const auto fill = [&](const AnyTensor<B, T>& y) {
    const Buffer rows = lines.as_rows(x.buffer());
    const Buffer totals = lines.exponentials(rows);
    kernels::SoftmaxRows<T> join = lines.softmax(rows, totals);
    join.log_sum_exp = y.data();
    context.run(join);
    context.on_backward(y.node(),
                        [=, &context, input = x.node(), size = x.size()](const Buffer& dy) {
                          const Buffer dx = context.reuse(rows, size * bytes_of<T>);
                          kernels::SoftmaxRows<T> weigh = lines.softmax(rows, totals);
                          weigh.y = dx.data<T>();
                          weigh.factors = dy.data<T>();
                          context.run(weigh);
                          context.template add_gradient<T>(*input, lines.from_rows(dx), size);
                        });
  };
  return record<B, T>({&x}, spliced(x.shape(), dim, 1),
                      reduced_placement(x, dim, Replicate::placement), fill);
}

/// `y` is in rows.
template <Backend B, Real T>
Buffer gradient_of_softmax(const Lines<B, T>& lines, const Buffer& y, const Buffer& gradient,
                           bool logarithm) {
  Context<B>& context = *lines.context;
  const Buffer dy = lines.as_rows(gradient);
  const Buffer totals =
      lines.parts > 1 ? context.template allocate<float>(lines.count()) : Buffer();
  kernels::SoftmaxGradients<T> kernel{{},           nullptr,     totals.data<float>(),
                                      dy.data<T>(), y.data<T>(), lines.count(),
                                      lines.extent, logarithm};
  if (lines.parts > 1) {
    context.run(kernel);
    lines.add_across_ranks(totals, DType::fp32);
  }
  const Buffer dx = context.reuse(y, lines.count() * lines.extent * bytes_of<T>);
  kernel.dx = dx.data<T>();
  context.run(kernel);
  return lines.from_rows(dx);
}

template <Backend B, Real T>
AnyTensor<B, T> normalized(const AnyTensor<B, T>& x, int dim, bool logarithm) {
  const Lines<B, T> lines(x, dim, logarithm ? "log_softmax" : "softmax");
  const Buffer result = lines.all();
  const auto forward = [&](const Buffer& values) {
    const Buffer rows = lines.as_rows(values);
    const Buffer totals = lines.parts > 1 ? lines.exponentials(rows) : Buffer();
    kernels::SoftmaxRows<T> kernel = lines.softmax(rows, totals);
    kernel.y = result.data<T>();
    kernel.logarithm = logarithm;
    x.context().run(kernel);
    return lines.from_rows(result);
  };
  return record_unary(x, x.shape(), x.placed(), forward, [=](const Buffer& dy) {
    return gradient_of_softmax(lines, result, dy, logarithm);
  });
}

template <Placement P>
inline constexpr placing::Ruling kept_unless_partial =
    placing::elementwise(placing::Combination::function, {{P}});

}  // namespace detail

/// Sums x over one dimension, and removes that dimension. With `sum(x, dim)`, any `Shard` gives
/// `Partial`. With `sum<Dim>(x)`, that happens only if `Dim` is the split dimension; otherwise the
/// result stays split.
template <Backend B, Real T, class P>
auto sum(const Tensor<B, T, P>& x, int dim) {
  constexpr detail::placing::Ruling ruling = detail::placing::reduce(P::placement, true);
  return detail::typed<ruling>(detail::moved(detail::summed(x, dim, false), ruling.gives), "sum");
}

template <int Dim, Backend B, Real T, class P>
auto sum(const Tensor<B, T, P>& x) {
  return detail::typed<detail::placing::reduce(P::placement, Dim, true)>(
      detail::summed(x, Dim, false), "sum");
}

/// Averages x over one dimension, and removes that dimension. Placements are those of `sum`.
template <Backend B, Real T, class P>
auto mean(const Tensor<B, T, P>& x, int dim) {
  constexpr detail::placing::Ruling ruling = detail::placing::reduce(P::placement, true);
  return detail::typed<ruling>(detail::moved(detail::summed(x, dim, true), ruling.gives), "mean");
}

template <int Dim, Backend B, Real T, class P>
auto mean(const Tensor<B, T, P>& x) {
  return detail::typed<detail::placing::reduce(P::placement, Dim, true)>(
      detail::summed(x, Dim, true), "mean");
}

/// Returns the maximum over one dimension, and removes that dimension. x cannot be `Partial`. With
/// `max(x, dim)`, any `Shard` gives `Replicate`. With `max<Dim>(x)`, a split of another dimension
/// is kept.
template <Backend B, Real T, class P>
auto max(const Tensor<B, T, P>& x, int dim) {
  constexpr detail::placing::Ruling ruling = detail::placing::reduce(P::placement, false);
  return detail::typed<ruling>(detail::moved(detail::largest(x, dim), ruling.gives), "max");
}

template <int Dim, Backend B, Real T, class P>
auto max(const Tensor<B, T, P>& x) {
  return detail::typed<detail::placing::reduce(P::placement, Dim, false)>(detail::largest(x, Dim),
                                                                          "max");
}

/// Returns log(sum(exp(x))) over one dimension, without overflow. Placements are those of `max`.
template <Backend B, Real T, class P>
auto logsumexp(const Tensor<B, T, P>& x, int dim) {
  constexpr detail::placing::Ruling ruling = detail::placing::reduce(P::placement, false);
  return detail::typed<ruling>(detail::moved(detail::log_sum_exp(x, dim), ruling.gives),
                               "logsumexp");
}

template <int Dim, Backend B, Real T, class P>
auto logsumexp(const Tensor<B, T, P>& x) {
  return detail::typed<detail::placing::reduce(P::placement, Dim, false)>(
      detail::log_sum_exp(x, Dim), "logsumexp");
}

/// Returns exp(x) / sum(exp(x)) over one dimension. The result has the placement of x, which cannot
/// be `Partial`. If tp splits that dimension, the ranks exchange two floats per row.
template <Backend B, Real T, class P>
Tensor<B, T, P> softmax(const Tensor<B, T, P>& x, int dim) {
  return detail::typed<detail::kept_unless_partial<P::placement>>(detail::normalized(x, dim, false),
                                                                  "softmax");
}

/// Returns the logarithm of `softmax(x, dim)`, with the same placements.
template <Backend B, Real T, class P>
Tensor<B, T, P> log_softmax(const Tensor<B, T, P>& x, int dim) {
  return detail::typed<detail::kept_unless_partial<P::placement>>(detail::normalized(x, dim, true),
                                                                  "log_softmax");
}

}  // namespace zeropar
