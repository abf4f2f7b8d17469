#pragma once

#include <span>
#include <type_traits>

#include "zeropar/ops/attention/dispatch.hpp"

namespace zeropar::detail {

/// The 16-bit kernels that fp32 operations use under `Autocast`. They are reached through this
/// table, so that such a model shares the code of its fp32 form, and fp32 compiles none of them.
template <Backend B>
struct Autocaster {
  DType dtype;
  /// The operands are in `dtype`, whatever their pointers say.
  void (*multiply)(Context<B>&, const kernels::Gemm<float, float>&);
  Attended (*attend)(Context<B>&, const AttentionTask&, const Qkv&, Buffer&);
  Qkv (*attend_backward)(Context<B>&, const AttentionTask&, const Attended&, const Buffer&);
};

template <Backend B, Real Narrow>
inline constexpr Autocaster<B> autocaster{
    dtype_of<Narrow>,
    [](Context<B>& context, const kernels::Gemm<float, float>& k) {
      context.run(kernels::Gemm<Narrow, float>{
          k.c, reinterpret_cast<const Narrow*>(k.a), reinterpret_cast<const Narrow*>(k.b), k.m, k.n,
          k.k, k.transpose_a, k.transpose_b, k.accumulate, k.batches});
    },
    &attend<B, Narrow>, &attend_backward<B, Narrow>};

/// How one operation on `T` takes its products, in forward and in backward alike.
template <Backend B, Real T>
class Products {
 public:
  explicit Products(Context<B>& context)
      : context_(&context),
        narrow_(std::is_same_v<T, float> ? context.state().autocaster : nullptr) {}

  /// `count` values of `T`, as the products take them.
  Buffer operand(const Buffer& values, Index count) const {
    return narrow_ ? context_->converted(values, DType::fp32, narrow_->dtype, count) : values;
  }

  /// The address of one element of an operand.
  const T* operand_at(const Buffer& values, Index element) const {
    const Index bytes = narrow_ ? size_of(narrow_->dtype) : bytes_of<T>;
    return reinterpret_cast<const T*>(values.data() + (element * bytes));
  }

  /// `a` and `b` point to operands.
  template <Real Out>
  void multiply(const kernels::Gemm<T, Out>& product) const {
    if constexpr (std::is_same_v<T, float>) {
      if (narrow_) return narrow_->multiply(*context_, product);
    }
    context_->run(product);
  }

  /// cuBLAS has no grouped product from 16 bits to fp32, which `Autocast` would need.
  void multiply_all(std::span<const kernels::Gemm<T, T>> products) const {
    if (!narrow_) return context_->run(kernels::GroupedGemm<T>{products});
    for (const kernels::Gemm<T, T>& product : products) multiply(product);
  }

  Attended attend(const AttentionTask& task, const Qkv& inputs, Buffer& y) const {
    if (!narrow_) return detail::attend<B, T>(*context_, task, inputs, y);
    Attended saved =
        narrow_->attend(*context_, task, convert_all(task, inputs, DType::fp32, narrow_->dtype), y);
    y = context_->converted(y, narrow_->dtype, DType::fp32, task.queries());
    return saved;
  }

  Qkv attend_backward(const AttentionTask& task, const Attended& saved, const Buffer& dy) const {
    if (!narrow_) return detail::attend_backward<B, T>(*context_, task, saved, dy);
    return convert_all(
        task, narrow_->attend_backward(*context_, task, saved, operand(dy, task.queries())),
        narrow_->dtype, DType::fp32);
  }

 private:
  Qkv convert_all(const AttentionTask& task, const Qkv& x, DType from, DType to) const {
    return {context_->converted(x[0], from, to, task.queries()),
            context_->converted(x[1], from, to, task.keys()),
            context_->converted(x[2], from, to, task.keys())};
  }

  Context<B>* context_;
  const Autocaster<B>* narrow_;
};

}  // namespace zeropar::detail
