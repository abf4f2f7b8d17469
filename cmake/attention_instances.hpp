#pragma once

// Attention takes longer to compile than all other kernels, so this project's programs share it.

#include "zeropar/backend/cuda/attention.hpp"

#ifndef ZEROPAR_ATTENTION_INSTANCE
#define ZEROPAR_ATTENTION_INSTANCE extern template
#endif

namespace zeropar::detail::cuda {

#define ZEROPAR_ATTENTION(T)                                                            \
  ZEROPAR_ATTENTION_INSTANCE void compute(Queue&, const kernels::AttentionForward<T>&); \
  ZEROPAR_ATTENTION_INSTANCE void compute(Queue&, const kernels::AttentionBackward<T>&);
ZEROPAR_ATTENTION(float)
ZEROPAR_ATTENTION(BFloat16)
ZEROPAR_ATTENTION(Float16)
#undef ZEROPAR_ATTENTION

}  // namespace zeropar::detail::cuda
