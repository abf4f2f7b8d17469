#pragma once

#include "zeropar/backend/portable/mora.hpp"
#include "zeropar/backend/portable/rows.hpp"
#include "zeropar/ops/dropout.hpp"
#include "zeropar/ops/product.hpp"
#include "zeropar/ops/rotary_table.hpp"

namespace zeropar::detail {

/// What LoRA adds to a linear layer: scale * (dropout(x) down^T mixer^T up^T + up_bias). Each
/// factor is split as the side of the weight that it shares, so an adapter adds no collective to a
/// layer.
struct Adapter {
  Parameter down{};     // [rank, in]
  Parameter mixer{};    // [rank, rank], or empty
  Parameter up{};       // [out, rank]
  Parameter up_bias{};  // [out], or empty
  Parameter square{};   // MoRA's, in place of those four
  float scale = 1.0F;
  float dropout = 0.0F;
  bool quick = false;  // computed as one product with the merged weight

  explicit operator bool() const { return down || square; }

  bool trains() const {
    const auto trainable = [](Parameter factor) { return factor && factor->trainable; };
    return trainable(down) || trainable(mixer) || trainable(up) || trainable(up_bias) ||
           trainable(square);
  }
};

/// The input with which a bias [out] acts as a weight [out, 1].
template <Real T, Backend B>
LocalMatrix constant_column(Context<B>& context, Index rows, float value) {
  const Buffer wide = context.template allocate<float>(rows);
  context.run(kernels::Fill{wide.data<float>(), rows, value});
  return {context.converted(wide, DType::fp32, dtype_of<T>, rows), context.make_node(false), rows,
          1};
}

/// y = x (weight + adapter)^T on one rank's shards.
template <Backend B, Real T>
class AdaptedProduct {
 public:
  AdaptedProduct(Context<B>& context, Parameter weight, const Adapter& adapter)
      : context_(context), weight_(weight), adapter_(adapter) {}

  /// `shape` and `placement` are those of the whole input.
  void record(const LocalMatrix& x, const Shape& shape, Placement placement,
              const LocalMatrix& y) const;

  /// The inputs of `up` and `up_bias`, for a caller that takes those products itself.
  LocalMatrix input_of_up(const LocalMatrix& x, const Shape& shape, Placement placement) const;
  LocalMatrix input_of_bias(Index rows) const {
    // The shards of a weight that is split on its inputs give parts of one sum.
    const bool adds = weight_->split_dim != 1 || context_.rank().index(Axis::tp) == 0;
    return constant_column<T>(context_, rows, adds ? adapter_.scale : 0.0F);
  }

  void apply_factors(Placement placement) const {
    for (const Parameter factor : std::array{adapter_.down, adapter_.mixer, adapter_.up,
                                             adapter_.up_bias, adapter_.square}) {
      if (factor) context_.apply(factor, placement);
    }
  }

 private:
  LocalMatrix make(Index rows, Index columns, bool needs_gradient) const {
    return {context_.template allocate<T>(rows * columns), context_.make_node(needs_gradient), rows,
            columns};
  }

  LocalMatrix times(const LocalMatrix& x, Parameter factor) const {
    LocalMatrix y = make(x.rows, factor->shape[0], x.node->needs_gradient || factor->trainable);
    record_product<T>(context_, x, factor, y);
    return y;
  }

  /// A fixed linear map: `map(to, from, transposed)`.
  template <class Map>
  void record_map(const LocalMatrix& x, const LocalMatrix& y, const Map& map) const {
    map(y.value.data<T>(), x.value.data<T>(), false);
    if (!x.node->needs_gradient) return;
    context_.on_backward(
        y.node, [&context = context_, map, input = x.node, size = x.size()](const Buffer& dy) {
          const Buffer dx = context.template allocate<T>(size);
          map(dx.data<T>(), dy.data<T>(), true);
          context.template add_gradient<T>(*input, dx, size);
        });
  }

  template <class Map>
  LocalMatrix mapped(const LocalMatrix& x, Index rows, Index columns, const Map& map) const {
    LocalMatrix y = make(rows, columns, x.node->needs_gradient);
    record_map(x, y, map);
    return y;
  }

  LocalMatrix dropped(const LocalMatrix& x, const Shape& shape, Placement placement) const {
    const kernels::Noise noise = context_.draw(adapter_.dropout);
    if (noise.threshold == 0) return x;
    const DropoutMask<B, T> mask(context_, shape, placement, noise);
    return mapped(x, x.rows, x.columns,
                  [mask](T* to, const T* from, bool /*transposed*/) { mask(to, from); });
  }

  kernels::MoraShape mora_shape(const LocalMatrix& held, int dim) const {
    const Index side = adapter_.square->shape[0];
    const Index whole = weight_->shape[dim];
    const Range split = weight_->split;
    return {held.rows,
            side,
            ceil_div(weight_->shape[1], side),
            whole,
            held.columns,
            weight_->split_dim == dim
                ? ShardMap{split.size(), whole / weight_->segments, split.begin}
                : ShardMap{}};
  }

  void add_mora(const LocalMatrix& x, const LocalMatrix& y) const {
    const kernels::MoraShape in = mora_shape(x, 1);
    const RotaryTable table{{.head_size = in.side}, in.chunks};
    const auto compress = [&context = context_, in, angles = context_.constant(table, table)](
                              T* to, const T* from, bool transposed) {
      context.run(
          kernels::MoraCompress<T>{{}, to, from, angles.template data<float>(), in, transposed});
    };
    const auto expand = [&context = context_, out = mora_shape(y, 0)](T* to, const T* from,
                                                                      bool transposed) {
      context.run(kernels::MoraExpand<T>{{}, to, from, out, transposed});
    };
    record_map(times(mapped(x, x.rows * in.chunks, in.side, compress), adapter_.square), y, expand);
  }

  /// Backward keeps only x, and merges again.
  void record_merged(const LocalMatrix& x, const LocalMatrix& y) const {
    const Index rank = adapter_.down->shape[0];
    const auto merged = [&context = context_, weight = weight_, adapter = adapter_, rank,
                         out = y.columns, in = x.columns] {
      Buffer sum = context.template allocate<T>(out * in);
      const Buffer scaled = context.template allocate<T>(out * rank);
      const Buffer base = context.template value<T>(weight);
      const Buffer up = context.template value<T>(adapter.up);
      const Buffer down = context.template value<T>(adapter.down);
      context.run(kernels::Copy{sum.data(), base.data(), out * in * bytes_of<T>});
      context.run(kernels::Scale<T>{scaled.data<T>(), up.data<T>(), out * rank, adapter.scale});
      context.run(kernels::Gemm<T, T>{sum.data<T>(), scaled.data<T>(), down.data<T>(), out, in,
                                      rank, false, false, true});
      return sum;
    };
    record_factor_gradient(x, y, true);
    record_factor_gradient(x, y, false);
    record_product<T>(context_, x, weight_, y, false, merged);
  }

  /// dup = dy^T (scale x down^T), or ddown = (scale dy up)^T x.
  void record_factor_gradient(const LocalMatrix& x, const LocalMatrix& y, bool of_up) const {
    const Parameter factor = of_up ? adapter_.up : adapter_.down;
    const Parameter other = of_up ? adapter_.down : adapter_.up;
    const auto closure = [=, &context = context_, scale = adapter_.scale, saved = x.value,
                          rows = x.rows, in = x.columns, out = y.columns,
                          rank = adapter_.down->shape[0]](const Buffer& gradient) {
      const T* input = saved.data<T>();
      const T* dy = gradient.data<T>();
      const Buffer known = context.template value<T>(other);
      const Buffer scratch = context.template allocate<T>(rows * rank);
      T* thin = scratch.data<T>();
      context.run(kernels::Gemm<T, T>{thin, of_up ? input : dy, known.data<T>(), rows, rank,
                                      of_up ? in : out, false, of_up});
      context.run(kernels::Scale<T>{thin, thin, rows * rank, scale});
      const GradientTarget<float> d = context.gradient(factor);
      using Product = kernels::Gemm<T, float>;
      context.run(of_up ? Product{d.data, dy, thin, out, rank, rows, true, false, d.accumulate}
                        : Product{d.data, thin, input, rank, in, rows, true, false, d.accumulate});
    };
    context_.on_weight_backward(y.node, factor, closure);
  }

  Context<B>& context_;
  Parameter weight_;
  const Adapter& adapter_;
};

template <Backend B, Real T>
void AdaptedProduct<B, T>::record(const LocalMatrix& x, const Shape& shape, Placement placement,
                                  const LocalMatrix& y) const {
  apply_factors(placement);
  if (adapter_.quick && !weight_->in_fp8) {  // Rounding the sum to 8 bits would lose the adapter.
    record_merged(x, y);
  } else {
    record_product<T>(context_, x, weight_, y);
    if (adapter_.square) return add_mora(dropped(x, shape, placement), y);
    record_product<T>(context_, input_of_up(x, shape, placement), adapter_.up, y, true);
  }
  if (adapter_.up_bias)
    record_product<T>(context_, input_of_bias(x.rows), adapter_.up_bias, y, true);
}

template <Backend B, Real T>
LocalMatrix AdaptedProduct<B, T>::input_of_up(const LocalMatrix& x, const Shape& shape,
                                              Placement placement) const {
  LocalMatrix thin = times(dropped(x, shape, placement), adapter_.down);
  if (adapter_.mixer) thin = times(thin, adapter_.mixer);
  const auto scale = [&context = context_, size = thin.size(), factor = adapter_.scale](
                         T* to, const T* from, bool /*transposed*/) {
    context.run(kernels::Scale<T>{to, from, size, factor});
  };
  return mapped(thin, thin.rows, thin.columns, scale);
}

}  // namespace zeropar::detail
