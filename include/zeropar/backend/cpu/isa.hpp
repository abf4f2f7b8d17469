#pragma once

// Builds each vector kernel once per instruction set and picks one at run time, so that a program
// compiled with no -march flag still uses the whole processor.

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include "zeropar/core/attributes.hpp"
#include "zeropar/core/dtype.hpp"
#include "zeropar/core/error.hpp"

namespace zeropar::detail::cpu {

/// `avx512_bf16` runs the kernels of `avx512`, but multiplies bf16 without widening it.
enum class Isa : std::uint8_t { portable, avx2, avx512, avx512_bf16 };

inline constexpr std::array all_isas{Isa::portable, Isa::avx2, Isa::avx512, Isa::avx512_bf16};

inline std::string to_string(Isa isa) {
  constexpr std::array names{"portable", "avx2", "avx512", "avx512_bf16"};
  return names.at(static_cast<std::size_t>(isa));
}

inline Isa widest_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return __builtin_cpu_supports("avx512bf16") ? Isa::avx512_bf16 : Isa::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::avx2;
#endif
  return Isa::portable;
}

/// The bf16 instructions make attention faster on AMD's Zen 5. They have not been timed on Intel's
/// processors, which keep to fp32.
inline Isa default_isa() {
#ifdef __x86_64__
  if (widest_isa() == Isa::avx512_bf16 && !__builtin_cpu_is("amd")) return Isa::avx512;
#endif
  return widest_isa();
}

/// The default, unless ZEROPAR_CPU_ISA names another set.
inline Isa chosen_isa() {
  const char* request = std::getenv("ZEROPAR_CPU_ISA");
  if (request == nullptr || *request == '\0') return default_isa();
  for (const Isa isa : all_isas) {
    if (to_string(isa) != request) continue;
    require(isa <= widest_isa(), "ZEROPAR_CPU_ISA asks for ", isa, ", but this processor stops at ",
            widest_isa());
    return isa;
  }
  fail("ZEROPAR_CPU_ISA is \"", request, "\"; use portable, avx2, avx512 or avx512_bf16");
}

// Each set supplies what the compiler's vector extension cannot express well: a square root, a
// widening multiplication, conversions of 16-bit types, and a broadcast (g++ fills lanes one by one
// unless the function itself has the target).

struct Portable {
  static constexpr int lanes = 4;
  static constexpr int tile_vectors = 2;  // the width of a matrix tile that stays in registers
  using Floats = float __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Halves = std::uint16_t __attribute__((vector_size(8)));
  using Longs = std::uint64_t __attribute__((vector_size(16)));
  using LowHalves = std::uint32_t __attribute__((vector_size(8)));  // of `Longs`

  static void broadcast(Floats& v, float x) { v = x - Floats{}; }
  static void square_root(Floats& v) {
    for (int lane = 0; lane < lanes; ++lane) v[lane] = std::sqrt(v[lane]);
  }
  static void multiply_low_halves(Longs& v, const Longs& by) {
    v = Longs{(v[0] & 0xffffffffU) * (by[0] & 0xffffffffU),
              (v[1] & 0xffffffffU) * (by[1] & 0xffffffffU)};
  }
  static void widen(Words& to, const Halves& from) { to = __builtin_convertvector(from, Words); }
  static void widen_fp16(Floats& to, const Halves& from) {
    to = Floats{to_float(Float16{from[0]}), to_float(Float16{from[1]}), to_float(Float16{from[2]}),
                to_float(Float16{from[3]})};
  }
  static void narrow_fp16(Halves& to, const Floats& from) {
    to = Halves{from_float<Float16>(from[0]).bits, from_float<Float16>(from[1]).bits,
                from_float<Float16>(from[2]).bits, from_float<Float16>(from[3]).bits};
  }
  template <class Body>
  __attribute__((flatten, noinline)) static void run(const Body& body) {
    body(Portable{});
  }
};

#ifdef __x86_64__

#define ZEROPAR_AVX2 __attribute__((target("avx2,fma")))
#define ZEROPAR_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")))

struct Avx2 {
  static constexpr int lanes = 8;
  static constexpr int tile_vectors = 2;
  using Floats = float __attribute__((vector_size(32)));
  using Words = std::uint32_t __attribute__((vector_size(32)));
  using Halves = std::uint16_t __attribute__((vector_size(16)));
  using Longs = std::uint64_t __attribute__((vector_size(32)));
  using LowHalves = std::uint32_t __attribute__((vector_size(16)));  // of `Longs`

  ZEROPAR_AVX2 static void broadcast(Floats& v, float x) { v = x - Floats{}; }
  ZEROPAR_AVX2 static void square_root(Floats& v) { asm("vsqrtps %0, %0" : "+x"(v)); }
  ZEROPAR_AVX2 static void multiply_low_halves(Longs& v, const Longs& by) {
    asm("vpmuludq %2, %1, %0" : "=x"(v) : "x"(v), "x"(by));
  }
  ZEROPAR_AVX2 static void widen(Words& to, const Halves& from) {
    asm("vpmovzxwd %1, %0" : "=x"(to) : "x"(from));
  }
  // F16C, which every processor with AVX2 has. The 0 rounds to nearest, ties to even.
  ZEROPAR_AVX2 static void widen_fp16(Floats& to, const Halves& from) {
    asm("vcvtph2ps %1, %0" : "=x"(to) : "x"(from));
  }
  ZEROPAR_AVX2 static void narrow_fp16(Halves& to, const Floats& from) {
    asm("vcvtps2ph $0, %1, %0" : "=x"(to) : "x"(from));
  }
  template <class Body>
  ZEROPAR_AVX2 __attribute__((flatten, noinline)) static void run(const Body& body) {
    body(Avx2{});
  }
};

struct Avx512 {
  static constexpr int lanes = 16;
  static constexpr int tile_vectors = 4;
  using Floats = float __attribute__((vector_size(64)));
  using Words = std::uint32_t __attribute__((vector_size(64)));
  using Halves = std::uint16_t __attribute__((vector_size(32)));
  using Longs = std::uint64_t __attribute__((vector_size(64)));
  using LowHalves = std::uint32_t __attribute__((vector_size(32)));  // of `Longs`

  ZEROPAR_AVX512 static void broadcast(Floats& v, float x) { v = x - Floats{}; }
  ZEROPAR_AVX512 static void square_root(Floats& v) { asm("vsqrtps %0, %0" : "+v"(v)); }
  ZEROPAR_AVX512 static void multiply_low_halves(Longs& v, const Longs& by) {
    asm("vpmuludq %2, %1, %0" : "=v"(v) : "v"(v), "v"(by));
  }
  ZEROPAR_AVX512 static void widen(Words& to, const Halves& from) {
    asm("vpmovzxwd %1, %0" : "=v"(to) : "v"(from));
  }
  ZEROPAR_AVX512 static void widen_fp16(Floats& to, const Halves& from) {
    asm("vcvtph2ps %1, %0" : "=v"(to) : "v"(from));
  }
  ZEROPAR_AVX512 static void narrow_fp16(Halves& to, const Floats& from) {
    asm("vcvtps2ph $0, %1, %0" : "=v"(to) : "v"(from));
  }

  // These serve `Isa::avx512_bf16`. Each lane of `pairs`, `a` and `b` holds two bf16 values.

  /// Unlike `broadcast` it does no arithmetic, which could change a pair's bits.
  ZEROPAR_AVX512 static void broadcast_pair(Floats& pairs, const float& pair) {
    asm("vbroadcastss %1, %0" : "=v"(pairs) : "m"(pair));
  }
  ZEROPAR_AVX512 static void add_pair_products(Floats& sum, const Floats& a, const Floats& b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
  /// Rounds the 32 values of `first` and `second`, and keeps their order.
  ZEROPAR_AVX512 static void pair_neighbours(Floats& pairs, const Floats& first,
                                             const Floats& second) {
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  }
  /// Rounds them, and pairs each lane of `first` with the same lane of `second`.
  ZEROPAR_AVX512 static void pair_lanes(Floats& pairs, const Floats& first, const Floats& second) {
    const Words lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Words order = lane | ((lane + 16U) << 16U);
    pair_neighbours(pairs, first, second);
    asm("vpermw %0, %1, %0" : "+v"(pairs) : "v"(order));
  }

  template <class Body>
  ZEROPAR_AVX512 __attribute__((flatten, noinline)) static void run(const Body& body) {
    body(Avx512{});
  }
};

#undef ZEROPAR_AVX2
#undef ZEROPAR_AVX512

#else
using Avx2 = Portable;
using Avx512 = Portable;
#endif

/// Calls `body(set)` compiled for `isa`. The body and all it calls must be ZEROPAR_INLINE.
template <class Widest = Avx512, class Body>
void vectorized([[maybe_unused]] Isa isa, [[maybe_unused]] const Body& body) {
#ifndef __CUDA_ARCH__  // nvcc's device pass would try to build the shared mathematics for vectors
  switch (isa) {
    case Isa::avx512_bf16:
    case Isa::avx512: Widest::run(body); break;
    case Isa::avx2: Avx2::run(body); break;
    case Isa::portable: Portable::run(body); break;
  }
#endif
}

/// Calls `body(set)` compiled for `Isa::avx512_bf16`, which the processor must have.
template <class Body>
void with_bf16_instructions([[maybe_unused]] const Body& body) {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  Avx512::run(body);
#endif
}

}  // namespace zeropar::detail::cpu
