#pragma once

// A thread's few neighbouring elements: as stored (`Pack`) and as fp32 values (`Vec`).

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "zeropar/core/dtype.hpp"

#define ZEROPAR_DEVICE __device__ __forceinline__

namespace zeropar::detail::cuda {

/// Elements in a 16-byte access. A kernel that mixes types uses the width of the largest, so that
/// each access of a warp is one unbroken run.
template <class T>
inline constexpr int pack_width = 16 / static_cast<int>(sizeof(T));

/// Supplies what math.hpp asks of a vector type. A float converts to a `Vec` of equal values.
template <int Width>
struct Vec {
  static constexpr int lanes = Width;

  float values[Width];

  ZEROPAR_DEVICE Vec(float value = 0.0F) {
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] = value;
  }

  ZEROPAR_DEVICE float lane(int i) const { return values[i]; }
  ZEROPAR_DEVICE void set_lane(int i, float x) { values[i] = x; }

  template <class Function, class... Vecs>
  static ZEROPAR_DEVICE Vec map(Function function, const Vecs&... arguments) {
    Vec result;
#pragma unroll
    for (int i = 0; i < Width; ++i) result.values[i] = function(arguments.values[i]...);
    return result;
  }

  ZEROPAR_DEVICE float sum() const {
    float result = values[0];
#pragma unroll
    for (int i = 1; i < Width; ++i) result += values[i];
    return result;
  }

  /// Passes over NaNs.
  ZEROPAR_DEVICE float max() const {
    float result = values[0];
#pragma unroll
    for (int i = 1; i < Width; ++i) result = fmaxf(result, values[i]);
    return result;
  }

  friend ZEROPAR_DEVICE Vec operator-(const Vec& a) {
    return map([](float x) { return -x; }, a);
  }
  friend ZEROPAR_DEVICE Vec operator+(const Vec& a, const Vec& b) {
    return map([](float x, float y) { return x + y; }, a, b);
  }
  friend ZEROPAR_DEVICE Vec operator-(const Vec& a, const Vec& b) {
    return map([](float x, float y) { return x - y; }, a, b);
  }
  friend ZEROPAR_DEVICE Vec operator*(const Vec& a, const Vec& b) {
    return map([](float x, float y) { return x * y; }, a, b);
  }
  friend ZEROPAR_DEVICE Vec magnitude(const Vec& a) {
    return map([](float x) { return fabsf(x); }, a);
  }
  friend ZEROPAR_DEVICE Vec square_root(const Vec& a) {
    return map([](float x) { return sqrtf(x); }, a);
  }
  friend ZEROPAR_DEVICE Vec logarithm(const Vec& a) {
    return map([](float x) { return logf(x); }, a);
  }
  friend ZEROPAR_DEVICE Vec maximum(const Vec& a, const Vec& b) { return where(a > b, a, b); }

  // A comparison gives 1 or 0 in each lane.
  friend ZEROPAR_DEVICE Vec operator<(const Vec& a, const Vec& b) {
    return map([](float x, float y) { return x < y ? 1.0F : 0.0F; }, a, b);
  }
  friend ZEROPAR_DEVICE Vec operator<=(const Vec& a, const Vec& b) {
    return map([](float x, float y) { return x <= y ? 1.0F : 0.0F; }, a, b);
  }
  friend ZEROPAR_DEVICE Vec operator>(const Vec& a, const Vec& b) { return b < a; }
  friend ZEROPAR_DEVICE Vec operator>=(const Vec& a, const Vec& b) { return b <= a; }
  friend ZEROPAR_DEVICE Vec equal(const Vec& a, const Vec& b) {
    return map([](float x, float y) { return x == y ? 1.0F : 0.0F; }, a, b);
  }
  friend ZEROPAR_DEVICE Vec where(const Vec& condition, const Vec& a, const Vec& b) {
    return map([](float c, float x, float y) { return c == 0.0F ? y : x; }, condition, a, b);
  }

  // The hardware's approximations, a few units in the last place off. With the exact forms, a
  // softmax or an activation of 2-byte elements has about as much arithmetic as memory time.
  friend ZEROPAR_DEVICE Vec operator/(const Vec& a, const Vec& b) {
    return map([](float x, float y) { return __fdividef(x, y); }, a, b);
  }
  friend ZEROPAR_DEVICE Vec exponential(const Vec& a) {
    return map([](float x) { return __expf(x); }, a);
  }
};

/// The alignment that lets `Width` elements move in the fewest accesses.
template <class T, int Width>
inline constexpr std::size_t pack_alignment = Width * sizeof(T) < 16 ? Width * sizeof(T) : 16;

/// Held as 32-bit words, so that two 2-byte elements share a register.
template <class T, int Width>
struct alignas(pack_alignment<T, Width>) Pack {
  using Word = std::conditional_t<(sizeof(T) < 4 && Width * sizeof(T) >= 4), std::uint32_t, T>;
  static constexpr int word_count = Width * sizeof(T) / sizeof(Word);

  Word words[word_count];
};

template <int Width, class T>
ZEROPAR_DEVICE Pack<T, Width> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, Width>*>(from);
}

/// To global memory. Spelled in PTX because nvcc 13 splits a plain assignment into 4-byte stores in
/// some loops, rotary's and the cross-entropy gradient's among them.
template <class T, int Width>
ZEROPAR_DEVICE void store_pack(T* to, const Pack<T, Width>& pack) {
  if constexpr (sizeof pack == 16) {
    const auto w = from_bits<uint4>(pack);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w)
                 : "memory");
  } else {
    *reinterpret_cast<Pack<T, Width>*>(to) = pack;
  }
}

/// Two 2-byte elements in one word, the first in the low half.
template <Real T>
ZEROPAR_DEVICE float2 widen_pair(std::uint32_t word) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000U)};
  } else {
    return {__half2float(__ushort_as_half(static_cast<std::uint16_t>(word))),
            __half2float(__ushort_as_half(static_cast<std::uint16_t>(word >> 16)))};
  }
}

template <Real T>
ZEROPAR_DEVICE std::uint32_t narrow_pair(float first, float second) {
  std::uint32_t word = 0;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800  // so that nvcc's default target still compiles
  word = from_float<T>(first).bits | (std::uint32_t{from_float<T>(second).bits} << 16);
#else
  if constexpr (std::is_same_v<T, BFloat16>) {  // NOLINT(bugprone-branch-clone): the texts differ
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
#endif
  return word;
}

template <Real T, int Width>
ZEROPAR_DEVICE Vec<Width> widen(const Pack<T, Width>& pack) {
  Vec<Width> vec;
#pragma unroll
  for (int w = 0; w < Pack<T, Width>::word_count; ++w) {
    if constexpr (std::is_same_v<T, float>) {
      vec.values[w] = pack.words[w];
    } else if constexpr (Width == 1) {
      vec.values[w] = widen_pair<T>(pack.words[w].bits).x;
    } else {
      const float2 pair = widen_pair<T>(pack.words[w]);
      const int first = 2 * w;
      vec.values[first] = pair.x;
      vec.values[first + 1] = pair.y;
    }
  }
  return vec;
}

/// Rounds to nearest, ties to even.
template <Real T, int Width>
ZEROPAR_DEVICE Pack<T, Width> narrow(const Vec<Width>& vec) {
  Pack<T, Width> pack;
#pragma unroll
  for (int w = 0; w < Pack<T, Width>::word_count; ++w) {
    if constexpr (std::is_same_v<T, float>) {
      pack.words[w] = vec.values[w];
    } else if constexpr (Width == 1) {
      pack.words[w].bits = static_cast<std::uint16_t>(narrow_pair<T>(vec.values[w], 0.0F));
    } else {
      const int first = 2 * w;
      pack.words[w] = narrow_pair<T>(vec.values[first], vec.values[first + 1]);
    }
  }
  return pack;
}

/// Elements [first, first + Width) of whichever array it is applied to.
template <int Width>
struct Lanes {
  Index first;

  template <Real T>
  ZEROPAR_DEVICE Vec<Width> load(const T* array) const {
    return widen(load_pack<Width>(array + first));
  }
  template <Real T>
  ZEROPAR_DEVICE void store(T* array, const Vec<Width>& vec) const {
    store_pack(array + first, narrow<T>(vec));
  }
};

template <Real T>
ZEROPAR_DEVICE float load_one(const T* element) {
  return Lanes<1>{0}.load(element).values[0];
}

}  // namespace zeropar::detail::cuda
