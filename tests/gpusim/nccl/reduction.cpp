#include "nccl/reduction.hpp"

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/half.hpp"
#include "core/violation.hpp"

namespace gpusim::nccl {
namespace {

template <class T>
struct Native {
  using Stored = T;
  using Value = T;
  static T widen(T stored) { return stored; }
  static T round(T value) { return value; }
};

template <float (*Widen)(std::uint16_t), std::uint16_t (*Round)(double, Rounding)>
struct Half {
  using Stored = std::uint16_t;
  using Value = float;
  static float widen(Stored stored) { return Widen(stored); }
  static Stored round(float value) { return Round(value, Rounding::Nearest); }
};

template <class Visit>
auto with_format(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclInt8: return visit(Native<std::int8_t>{});
    case ncclUint8: return visit(Native<std::uint8_t>{});
    case ncclInt32: return visit(Native<std::int32_t>{});
    case ncclUint32: return visit(Native<std::uint32_t>{});
    case ncclInt64: return visit(Native<std::int64_t>{});
    case ncclUint64: return visit(Native<std::uint64_t>{});
    case ncclFloat16: return visit(Half<from_f16, to_f16>{});
    case ncclBfloat16: return visit(Half<from_bf16, to_bf16>{});
    case ncclFloat32: return visit(Native<float>{});
    case ncclFloat64: return visit(Native<double>{});
    default: reject("unsupported data type ", type);
  }
}

template <class T>
T combine(ncclRedOp_t operation, T a, T b) {
  // Integers wrap. As with the device's fmin and fmax, a NaN loses to a number.
  using Arithmetic = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  switch (operation) {
    case ncclProd: return static_cast<T>(static_cast<Arithmetic>(a) * static_cast<Arithmetic>(b));
    case ncclMax: return a < b || std::isnan(a) ? b : a;
    case ncclMin: return b < a || std::isnan(a) ? b : a;
    default: return static_cast<T>(static_cast<Arithmetic>(a) + static_cast<Arithmetic>(b));
  }
}

}  // namespace

std::size_t element_bytes(ncclDataType_t type) {
  return with_format(type, []<class Format>(Format) { return sizeof(typename Format::Stored); });
}

void reduce(ncclDataType_t type, ncclRedOp_t operation, std::span<const std::byte* const> inputs,
            std::size_t first, std::size_t begin, std::size_t end, std::byte* output) {
  with_format(type, [&]<class Format>(Format) {
    using Stored = typename Format::Stored;
    using Value = typename Format::Value;
    const std::size_t ranks = inputs.size();
    // An average scales floating-point inputs before the sum, and integers after it.
    const auto scaled = [&](Stored stored, bool now) {
      return now && operation == ncclAvg
                 ? Format::round(Format::widen(stored) / static_cast<Value>(ranks))
                 : stored;
    };
    for (std::size_t i = begin; i < end; ++i) {
      Stored total{};
      for (std::size_t hop = 0; hop < ranks; ++hop) {
        Stored next;
        std::memcpy(&next, inputs[(first + hop) % ranks] + i * sizeof next, sizeof next);
        next = scaled(next, !std::is_integral_v<Value>);
        total = hop == 0
                    ? next
                    : Format::round(combine(operation, Format::widen(total), Format::widen(next)));
      }
      total = scaled(total, std::is_integral_v<Value>);
      std::memcpy(output + i * sizeof total, &total, sizeof total);
    }
  });
}

}  // namespace gpusim::nccl
