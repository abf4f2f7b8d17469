#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

#include "zeropar/core/attributes.hpp"

namespace zeropar {

/// The type of all sizes, offsets and counts: a signed 64-bit integer.
using Index = std::int64_t;

/// A bfloat16 value, which is the upper half of an fp32. It is only for storage; arithmetic happens
/// in fp32.
struct BFloat16 {
  std::uint16_t bits;
};

/// An IEEE binary16 value. It is only for storage; arithmetic happens in fp32.
struct Float16 {
  std::uint16_t bits;
};

/// Names a `Real` type at run time.
enum class DType : std::uint8_t { fp32, bf16, fp16 };

/// Matches the element types that a tensor can have.
template <class T>
concept Real = std::same_as<T, float> || std::same_as<T, BFloat16> || std::same_as<T, Float16>;

namespace detail {

struct DTypeTraits {
  DType dtype;
  Index bytes;
  const char* name;
  const char* policy;  // the precision that computes in it
  const char *in_torch, *in_safetensors;
};

/// In the order of `DType`.
inline constexpr std::array<DTypeTraits, 3> dtype_table{
    {{DType::fp32, 4, "fp32", "Fp32", "float32", "F32"},
     {DType::bf16, 2, "bf16", "Bf16", "bfloat16", "BF16"},
     {DType::fp16, 2, "fp16", "Fp16", "float16", "F16"}}};

constexpr const DTypeTraits& traits_of(DType dtype) {
  return dtype_table[static_cast<std::size_t>(dtype)];
}

/// For what the table cannot hold, such as a vendor's constants. A call must list one for each
/// dtype.
template <class Value, class... Others>
constexpr Value by_dtype(DType dtype, Value first, Others... others) {
  static_assert(1 + sizeof...(Others) == dtype_table.size(),
                "zeropar: list a value for each DType");
  return std::array<Value, dtype_table.size()>{first, others...}[static_cast<std::size_t>(dtype)];
}

}  // namespace detail

/// The `DType` of the element type `T`.
template <Real T>
inline constexpr DType dtype_of = [] {
  for (const detail::DTypeTraits& row : detail::dtype_table) {
    if (detail::by_dtype(row.dtype, std::same_as<T, float>, std::same_as<T, BFloat16>,
                         std::same_as<T, Float16>))
      return row.dtype;
  }
  return DType{};
}();

/// `sizeof(T)` as an `Index`.
template <class T>
inline constexpr Index bytes_of = static_cast<Index>(sizeof(T));

/// Returns the size of one element in bytes.
constexpr Index size_of(DType dtype) { return detail::traits_of(dtype).bytes; }

/// Returns "fp32", "bf16" or "fp16".
inline std::string to_string(DType dtype) { return detail::traits_of(dtype).name; }

namespace detail {

template <class To, class From>
ZEROPAR_HOST_DEVICE inline To from_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ZEROPAR_HOST_DEVICE inline std::uint16_t bf16_bits(std::uint32_t fp32) {
  if ((fp32 & 0x7fffffffU) > 0x7f800000U) return 0x7fc0;  // rounding could turn a NaN infinite
  return static_cast<std::uint16_t>((fp32 + 0x7fffU + ((fp32 >> 16) & 1U)) >> 16);
}

ZEROPAR_HOST_DEVICE inline std::uint16_t fp16_bits(std::uint32_t fp32) {
  const std::uint32_t magnitude = fp32 & 0x7fffffffU;
  std::uint32_t half = 0;
  if (magnitude >= 0x47800000U) {  // 65536 and beyond
    half = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  } else if (magnitude < 0x38800000U) {  // subnormal: adding 0.5 rounds to multiples of 2^-24
    half = from_bits<std::uint32_t>(from_bits<float>(magnitude) + 0.5F) - 0x3f000000U;
  } else {
    half = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return static_cast<std::uint16_t>(half | ((fp32 >> 16) & 0x8000U));
}

/// Calls `visitor` with a value of the type that a training run can compute in.
template <class Visitor>
void visit_dtype(DType dtype, Visitor&& visitor) {
  switch (dtype) {
    case DType::fp32: visitor(float{}); break;
    case DType::bf16: visitor(BFloat16{}); break;
    case DType::fp16: visitor(Float16{}); break;
  }
}

/// The same for the 16-bit types alone. It does nothing for fp32.
template <class Visitor>
void visit_narrow_dtype(DType dtype, Visitor&& visitor) {
  visit_dtype(dtype, [&]<class T>(T value) {
    if constexpr (!std::is_same_v<T, float>) visitor(value);
  });
}

}  // namespace detail

/// Converts to fp32, which is always exact.
ZEROPAR_HOST_DEVICE inline float to_float(float x) { return x; }

ZEROPAR_HOST_DEVICE inline float to_float(BFloat16 x) {
  return detail::from_bits<float>(static_cast<std::uint32_t>(x.bits) << 16);
}

ZEROPAR_HOST_DEVICE inline float to_float(Float16 x) {
  const std::uint32_t bits = x.bits;
  const std::uint32_t shifted = (bits & 0x7fffU) << 13;
  const float magnitude = (bits & 0x7c00U) == 0x7c00U
                              ? detail::from_bits<float>(shifted | 0x7f800000U)
                              : detail::from_bits<float>(shifted) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

/// Converts from fp32 to `T`, rounding to nearest with ties to even.
template <Real T>
ZEROPAR_HOST_DEVICE inline T from_float(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {detail::bf16_bits(detail::from_bits<std::uint32_t>(x))};
  } else {
    return {detail::fp16_bits(detail::from_bits<std::uint32_t>(x))};
  }
}

}  // namespace zeropar
