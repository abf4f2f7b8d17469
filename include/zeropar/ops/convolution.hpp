#pragma once

// A convolution is a product of its weight with the input's patches.

#include <algorithm>

#include "zeropar/backend/portable/portable.hpp"
#include "zeropar/ops/product.hpp"

namespace zeropar::detail {
namespace kernels {

/// How a window moves along one dimension.
struct Slide {
  Index input, kernel, stride, padding;

  ZEROPAR_HOST_DEVICE Index output() const {
    return ((input + (2 * padding) - kernel) / stride) + 1;
  }

  /// The windows that cover an entry of the input.
  ZEROPAR_HOST_DEVICE Range covering(Index entry) const {
    const Index last = (entry + padding) / stride;
    const Index reach = entry + padding - kernel + 1;
    return {reach > 0 ? ceil_div(reach, stride) : 0, last < output() ? last + 1 : output()};
  }
};

/// patches[samples, down.output, across.output, channels, down.kernel, across.kernel] from
/// x[samples, down.input, across.input, channels]. The order within a patch is that of a weight's
/// row. The transpose sums each entry's patches.
template <Real T>
struct Patches : PerItem {
  static constexpr Index grain = 256;
  T* to;
  const T* from;
  Index samples, channels;
  Slide down, across;
  bool transposed;

  Index items() const {
    return samples * channels *
           (transposed ? down.input * across.input : down.output() * across.output());
  }
  KernelCost cost() const {
    const Index patches = down.output() * across.output() * down.kernel * across.kernel;
    return passes<T>(samples * channels * (patches + (down.input * across.input)), 1);
  }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    transposed ? sum_patches(i) : copy_patch(i);
  }

  ZEROPAR_HOST_DEVICE void copy_patch(Index i) const {
    const Index place = i / channels, line = place / across.output();
    const Index left = ((place - (line * across.output())) * across.stride) - across.padding;
    const Index sample = line / down.output();
    const Index top = ((line - (sample * down.output())) * down.stride) - down.padding;
    const T* image =
        from + (sample * down.input * across.input * channels) + (i - (place * channels));
    T* next = to + (i * down.kernel * across.kernel);
    for (Index y = top; y < top + down.kernel; ++y) {
      for (Index x = left; x < left + across.kernel; ++x) {
        const bool inside = y >= 0 && y < down.input && x >= 0 && x < across.input;
        *next++ = inside ? image[((y * across.input) + x) * channels] : T{};
      }
    }
  }

  ZEROPAR_HOST_DEVICE void sum_patches(Index i) const {
    const Index place = i / channels, line = place / across.input, sample = line / down.input;
    const Index x = place - (line * across.input), y = line - (sample * down.input);
    const Range rows = down.covering(y), columns = across.covering(x);
    float sum = 0.0F;
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index column = columns.begin; column < columns.end; ++column) {
        const Index window = (((sample * down.output()) + row) * across.output()) + column;
        const Index patch = (window * channels) + (i - (place * channels));
        const Index at = (patch * down.kernel) + y + down.padding - (row * down.stride);
        sum += to_float(from[(at * across.kernel) + x + across.padding - (column * across.stride)]);
      }
    }
    to[i] = from_float<T>(sum);
  }
};

}  // namespace kernels

/// The steps and the padding of a window, down and across. A 1D window only moves across.
struct WindowSteps {
  std::array<Index, 2> stride, padding;
};

/// x[batch, (height,) width, in] with weight[out, in, (height,) width], on this rank's shards. The
/// caller knows which placement that gives.
template <Backend B, Real T>
AnyTensor<B, T> convolved(const AnyTensor<B, T>& x, Parameter weight, const WindowSteps& steps,
                          Placement placed) {
  const Shape &shape = x.shape(), &filter = weight->shape;
  const bool is_2d = filter.dims() == 4;
  require(shape.dims() == filter.dims() && shape[feature] == filter[1], weight->name, " is ",
          filter, ", so it takes [batch, ", is_2d ? "height, width, " : "length, ", filter[1],
          "], with the channels last, but got ", shape);
  Context<B>& context = x.context();
  for (int d = 1; d < shape.dims(); ++d) require_unshared(context, shape, d, weight->name);
  const kernels::Slide down{is_2d ? shape[1] : 1, is_2d ? filter[2] : 1, steps.stride[0],
                            steps.padding[0]};
  const kernels::Slide across{shape[-2], filter[-1], steps.stride[1], steps.padding[1]};
  for (const kernels::Slide& slide : {down, across}) {
    require(slide.input + (2 * slide.padding) >= slide.kernel, weight->name, ": the window of ",
            filter, " is larger than the padded input ", shape);
  }
  context.apply(weight, x.placed());
  context.require_here(weight);
  const Shape line = shape.with(-2, across.output()).with(feature, filter[0]);
  AnyTensor<B, T> y(context, is_2d ? line.with(1, down.output()) : line, placed,
                    x.needs_gradient() || weight->trainable);
  kernels::Patches<T> cut{{},          nullptr, x.data(), x.local_shape()[0],
                          x.columns(), down,    across,   false};
  const Index width = x.columns() * down.kernel * across.kernel;
  const LocalMatrix patches{context.template allocate<T>(y.rows() * width),
                            context.make_node(x.needs_gradient()), y.rows(), width};
  cut.to = patches.value.data<T>();
  context.run(cut);
  context.on_backward(patches.node,
                      [&context, cut, input = x.node(), size = x.size()](const Buffer& dy) {
                        const Buffer dx = context.template allocate<T>(size);
                        kernels::Patches<T> join = cut;
                        join.to = dx.data<T>();
                        join.from = dy.data<T>();
                        join.transposed = true;
                        context.run(join);
                        context.template add_gradient<T>(*input, dx, size);
                      });
  record_product<T>(context, patches, weight, local_matrix(y));
  return y;
}

}  // namespace zeropar::detail
