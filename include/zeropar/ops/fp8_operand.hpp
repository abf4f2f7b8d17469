#pragma once

// Rounding a product's operand to 8 bits. Its scale depends on its largest magnitude, so no kernel
// can write codes as it computes values, but it can find that magnitude.

#include <type_traits>

#include "zeropar/tensor/context.hpp"

namespace zeropar::detail {

template <Backend B>
Buffer zero_magnitude(Context<B>& context) {
  Buffer largest = context.template allocate<float>(1);
  context.run(kernels::Clear{largest.data(), bytes_of<float>});
  return largest;
}

/// Runs a kernel that writes all `count` elements of `result`, which a product in FP8 is `likely`
/// to take next.
template <Real T, Backend B, class Kernel>
void run_before_product(Context<B>& context, const Kernel& kernel,
                        [[maybe_unused]] const Buffer& result, [[maybe_unused]] Index count,
                        [[maybe_unused]] bool likely = true) {
  if constexpr (!B::is_host && std::is_same_v<T, BFloat16>) {
    if (likely && context.fp8().measures() && context.computes()) {
      const Buffer largest = zero_magnitude(context);
      context.run(kernels::Measured<Kernel>{kernel, largest.data<float>()});
      return context.fp8().remember(result, count, largest);
    }
  }
  context.run(kernel);
}

struct Fp8Forms {
  bool straight, transposed;
};

template <Backend B>
Fp8Matrix quantized(Context<B>& context, const Buffer& values, Index rows, Index columns,
                    Fp8Format format, Fp8Forms forms, Use use = Use::activations) {
  Buffer largest = context.fp8().largest_of(values, rows * columns);
  if (!largest) {
    largest = zero_magnitude(context);
    context.run(
        kernels::FindLargest{largest.data<float>(), values.data<BFloat16>(), rows * columns});
  }
  const auto codes = [&](bool wanted, Index count) {
    return wanted ? context.template allocate<std::uint8_t>(count * columns, use) : Buffer();
  };
  Fp8Matrix made{codes(forms.straight, rows),
                 codes(forms.transposed, round_up(rows, kernels::fp8_multiple)),
                 context.template allocate<float>(1, use), format, rows};
  context.run(kernels::QuantizeFp8{
      {made.straight.data<std::uint8_t>(), made.transposed.data<std::uint8_t>(), rows, columns},
      made.scale.data<float>(),
      values.data<BFloat16>(),
      format,
      largest.data<float>()});
  return made;
}

/// A weight of [out, in] from ZeRO-3's gather or from earlier in the step, and otherwise rounded
/// from `values()`.
template <Backend B, class Values>
Fp8Matrix quantized_weight(Context<B>& context, Parameter weight, Index out, Index in,
                           Fp8Forms forms, const Values& values) {
  if (Fp8Matrix gathered = context.gathered_in_fp8(weight, out * in); gathered.straight) {
    if (!forms.transposed) return gathered;
    gathered.transposed = context.template allocate<std::uint8_t>(out * in, Use::buffers);
    context.run(kernels::TransposeFp8{{nullptr, gathered.transposed.data<std::uint8_t>(), out, in},
                                      gathered.straight.data<std::uint8_t>()});
    return gathered;
  }
  Fp8Matrix* kept = context.kept_in_fp8(weight);
  if (kept == nullptr) return quantized(context, values(), out, in, e4m3, forms, Use::buffers);
  // The same parameter may also be the first of a joint product, which has more rows.
  if (kept->rows != out)
    *kept = quantized(context, values(), out, in, e4m3, {true, true}, Use::buffers);
  return *kept;
}

}  // namespace zeropar::detail
