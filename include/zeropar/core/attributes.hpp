#pragma once

// The vector exponential depends on exact rounding, and skipping a bad step on seeing a NaN.
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "zeropar: fast math gives wrong results here; compile this unit with -fno-fast-math"
#endif

// Marks mathematics that every back end shares. Only the attribute differs under a CUDA compiler,
// never a definition, so units built by different compilers link soundly.
#ifdef __CUDACC__
#define ZEROPAR_HOST_DEVICE __host__ __device__
#else
#define ZEROPAR_HOST_DEVICE
#endif

// Vector code takes the instruction set of the function that it is inlined into.
#define ZEROPAR_INLINE __attribute__((always_inline))
