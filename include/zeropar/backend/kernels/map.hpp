#pragma once

// One kernel for every element-wise function, over strided arrays that may be broadcast. An output
// may be the very same array as an input.

#include <array>
#include <initializer_list>
#include <span>
#include <utility>

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/functions.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// In elements, for each dimension of a shape. It is 0 where an array is broadcast.
using Strides = std::array<Index, Shape::max_dims>;

/// Those of a dense array of `own`, aligned with the last of `dims` dimensions as in NumPy.
inline Strides strides_of(const Shape& own, int dims) {
  Strides strides{};
  for (int d = 0; d < own.dims(); ++d)
    strides[to_size(dims - own.dims() + d)] = own[d] == 1 ? 0 : own.after(d);
  return strides;
}

/// Where the arrays of a map lie, as rows in which each is contiguous or repeats one element. Slot
/// 0 describes all outputs, and slot i + 1 describes input i.
struct MapLayout {
  static constexpr int slots = 5;

  Index rows = 1, columns = 1;
  int outer_dims = 0;
  Index extents[Shape::max_dims]{};  // that make up the rows, the innermost first
  Index strides[slots][Shape::max_dims]{};
  bool repeats[slots]{};

  static MapLayout dense(Index count) { return {.columns = count}; }

  /// With the distance between rows for each slot.
  static MapLayout matrix(Index rows, Index columns, std::initializer_list<Index> pitches) {
    MapLayout layout{.rows = rows, .columns = columns, .outer_dims = 1, .extents = {rows}};
    for (int slot = 0; const Index pitch : pitches) layout.strides[slot++][0] = pitch;
    return layout;
  }

  /// Neighbouring dimensions merge if they do so in every array.
  static MapLayout of(const Shape& shape, std::span<const Strides> arrays) {
    if (shape.elements() == 0) return dense(0);
    MapLayout layout;
    for (int d = shape.dims() - 1; d >= 0; --d) {
      if (shape[d] > 1) layout.add_dimension(shape[d], arrays, to_size(d));
    }
    return layout;
  }

  /// Where the row starts in each of the first `Count` slots.
  template <int Count>
  ZEROPAR_MATH void locate(Index row, Index (&starts)[Count]) const {
    for (int slot = 0; slot < Count; ++slot) starts[slot] = 0;
    for (int d = 0; d < outer_dims; ++d) {
      const Index further = d + 1 < outer_dims ? row / extents[d] : 0;
      const Index index = row - (further * extents[d]);
      for (int slot = 0; slot < Count; ++slot) starts[slot] += index * strides[slot][d];
      row = further;
    }
  }

 private:
  void add_dimension(Index extent, std::span<const Strides> arrays, std::size_t d) {
    const int last = outer_dims - 1;
    const bool is_first = columns == 1 && outer_dims == 0;
    bool merges = true;
    for (std::size_t slot = 0; slot < arrays.size(); ++slot) {
      const Index stride = arrays[slot][d];
      merges = merges && (is_first    ? stride <= 1
                          : last >= 0 ? stride == strides[slot][last] * extents[last]
                                      : stride == (repeats[slot] ? 0 : columns));
    }
    if (merges && last < 0) {
      for (std::size_t slot = 0; slot < arrays.size(); ++slot) repeats[slot] = arrays[slot][d] == 0;
      columns *= extent;
      return;
    }
    rows *= extent;
    if (merges) {
      extents[last] *= extent;
      return;
    }
    for (std::size_t slot = 0; slot < arrays.size(); ++slot)
      strides[slot][outer_dims] = arrays[slot][d];
    extents[outer_dims++] = extent;
  }
};

/// A null output is left out, and a null input stands for its constant.
template <Real T, int Outputs, int Inputs>
struct MapArrays {
  static_assert(Inputs < MapLayout::slots, "zeropar: map takes at most three operands");
  static constexpr int outputs = Outputs, inputs = Inputs;
  using Element = T;

  T* out[Outputs];
  const T* in[Inputs];
  float constants[Inputs];
  MapLayout layout;

  template <class Function>
  KernelCost cost_with() const {
    int arrays = 0;
    for (const T* array : out) arrays += array != nullptr ? 1 : 0;
    for (int i = 0; i < Inputs; ++i) arrays += in[i] != nullptr && !layout.repeats[i + 1] ? 1 : 0;
    if constexpr (requires { Function::exponentials; }) {
      return passes<T>(layout.rows * layout.columns, arrays, Function::exponentials);
    } else {
      return passes<T>(layout.rows * layout.columns, arrays, 1);
    }
  }
};

template <class Kernel>
concept Maps = requires(const Kernel& kernel) { kernel.layout.repeats; };

/// out = function.value(in...)
template <Real T, class Function, int Arity>
struct MapValues : MapArrays<T, 1, Arity> {
  Function function;

  KernelCost cost() const { return this->template cost_with<Function>(); }

  template <class F>
  ZEROPAR_MATH static void apply(const Function& f, F (&y)[1], const F (&x)[Arity]) {
    if constexpr (Arity == 1) y[0] = f.value(x[0]);
    if constexpr (Arity == 2) y[0] = f.value(x[0], x[1]);
    if constexpr (Arity == 3) y[0] = f.value(x[0], x[1], x[2]);
  }
};

/// The inputs are the value's gradient and then the function's arguments. The outputs are the
/// gradients of the arguments, in the shape of the value.
template <Real T, class Function, int Arity>
struct MapGradients : MapArrays<T, Arity, Arity + 1> {
  Function function;

  KernelCost cost() const { return this->template cost_with<Function>(); }

  template <class F>
  ZEROPAR_MATH static void apply(const Function& f, F (&dx)[Arity], const F (&x)[Arity + 1]) {
    if constexpr (Arity == 1) dx[0] = x[0] * f.derivative(x[1]);
    if constexpr (Arity == 2) weigh(dx, x[0], f.derivative(x[1], x[2]));
    if constexpr (Arity == 3) weigh(dx, x[0], f.derivative(x[1], x[2], x[3]));
  }

 private:
  template <class F, class Each>
  ZEROPAR_MATH static void weigh(F (&dx)[Arity], const F& dy, const Each& slopes) {
    dx[0] = dy * slopes.first;
    dx[1] = dy * slopes.second;
    if constexpr (Arity == 3) dx[2] = dy * slopes.third;
  }
};

template <class Function, Real T, class... Inputs>
MapValues<T, Function, sizeof...(Inputs)> map_values(const Function& function,
                                                     const MapLayout& layout, T* y,
                                                     const Inputs*... x) {
  return {{{y}, {x...}, {}, layout}, function};
}

template <class Function, Real T, class... Inputs>
MapGradients<T, Function, sizeof...(Inputs)> map_gradients(
    const Function& function, const MapLayout& layout, const std::array<T*, sizeof...(Inputs)>& dx,
    const T* dy, const Inputs*... x) {
  MapGradients<T, Function, sizeof...(Inputs)> kernel{{{}, {dy, x...}, {}, layout}, function};
  for (std::size_t i = 0; i < dx.size(); ++i) kernel.out[i] = dx[i];
  return kernel;
}

/// y = factor * x, which with a factor of 1 is a strided copy.
template <Real T>
MapValues<T, functions::Product, 2> map_multiple(const MapLayout& layout, T* y, const T* x,
                                                 float factor = 1.0F) {
  return {{{y}, {x, nullptr}, {0.0F, factor}, layout}, {}};
}

}  // namespace zeropar::detail::kernels
