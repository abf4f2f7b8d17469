#pragma once

// Marks mathematics that every back end shares. Only the attribute differs under a CUDA compiler,
// never a definition, so units built by different compilers link soundly.
#ifdef __CUDACC__
#define ZEROPAR_HOST_DEVICE __host__ __device__
#else
#define ZEROPAR_HOST_DEVICE
#endif

// Vector code takes the instruction set of the function that it is inlined into.
#define ZEROPAR_INLINE __attribute__((always_inline))
