#pragma once

// The CPU kernels that the target zeropar::precompiled compiles once.

#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/backend/portable/accuracy.hpp"
#include "zeropar/backend/portable/divergence.hpp"
#include "zeropar/backend/portable/layer_norm.hpp"
#include "zeropar/backend/portable/mora.hpp"
#include "zeropar/backend/portable/routing.hpp"
#include "zeropar/backend/portable/score_gap.hpp"
#include "zeropar/backend/portable/softmax.hpp"
#include "zeropar/backend/portable/stochastic_rounding.hpp"

#ifndef ZEROPAR_KERNEL_INSTANCE
#define ZEROPAR_KERNEL_INSTANCE extern template
#endif

namespace zeropar::detail::cpu {

#define ZEROPAR_KERNEL(...) \
  ZEROPAR_KERNEL_INSTANCE void compute(Workers&, const kernels::__VA_ARGS__&);
#define ZEROPAR_FUNCTION(T, Function, arity)               \
  ZEROPAR_KERNEL(MapValues<T, functions::Function, arity>) \
  ZEROPAR_KERNEL(MapGradients<T, functions::Function, arity>)
#define ZEROPAR_KERNELS(T)                        \
  ZEROPAR_KERNEL(Convert<T, float>)               \
  ZEROPAR_KERNEL(Gemm<T, float>)                  \
  ZEROPAR_KERNEL(Add<T>)                          \
  ZEROPAR_KERNEL(AddMany<T>)                      \
  ZEROPAR_KERNEL(Accumulate<T>)                   \
  ZEROPAR_KERNEL(Weigh<T, float>)                 \
  ZEROPAR_KERNEL(Dropout<T>)                      \
  ZEROPAR_KERNEL(MapValues<T, functions::Sum, 2>) \
  ZEROPAR_FUNCTION(T, Product, 2)                 \
  ZEROPAR_FUNCTION(T, Relu, 1)                    \
  ZEROPAR_FUNCTION(T, Silu, 1)                    \
  ZEROPAR_FUNCTION(T, Gelu, 1)                    \
  ZEROPAR_FUNCTION(T, SwiGlu, 2)                  \
  ZEROPAR_FUNCTION(T, GeGlu, 2)                   \
  ZEROPAR_FUNCTION(T, SoftCap, 1)                 \
  ZEROPAR_KERNEL(Transpose<T>)                    \
  ZEROPAR_KERNEL(ReduceRows<T>)                   \
  ZEROPAR_KERNEL(ReduceColumns<T>)                \
  ZEROPAR_KERNEL(TotalBackward<T>)                \
  ZEROPAR_KERNEL(Rotary<T>)                       \
  ZEROPAR_KERNEL(ColumnSum<T>)                    \
  ZEROPAR_KERNEL(Total<T>)                        \
  ZEROPAR_KERNEL(SquaredDistance<T>)              \
  ZEROPAR_KERNEL(RmsNormForward<T>)               \
  ZEROPAR_KERNEL(RmsNormBackward<T>)              \
  ZEROPAR_KERNEL(EmbeddingBackward<T>)            \
  ZEROPAR_KERNEL(AttentionForward<T>)             \
  ZEROPAR_KERNEL(AttentionBackward<T>)            \
  ZEROPAR_KERNEL(MergeAttention<T>)               \
  ZEROPAR_KERNEL(SummarizeLogits<T>)              \
  ZEROPAR_KERNEL(CrossEntropyBackward<T>)         \
  ZEROPAR_KERNEL(SquaredDistanceBackward<T>)      \
  ZEROPAR_KERNEL(LayerNormForward<T>)             \
  ZEROPAR_KERNEL(LayerNormBackward<T>)            \
  ZEROPAR_KERNEL(Scale<T>)                        \
  ZEROPAR_KERNEL(GatherRows<T>)                   \
  ZEROPAR_KERNEL(GatheredDots<T>)                 \
  ZEROPAR_KERNEL(AttendToCache<T>)                \
  ZEROPAR_KERNEL(FindHits<T>)                     \
  ZEROPAR_KERNEL(MoraCompress<T>)                 \
  ZEROPAR_KERNEL(MoraExpand<T>)                   \
  ZEROPAR_KERNEL(SummarizePairs<T>)               \
  ZEROPAR_KERNEL(DivergenceBackward<T>)           \
  ZEROPAR_KERNEL(PackHeads<T>)                    \
  ZEROPAR_KERNEL(UnpackHeads<T>)                  \
  ZEROPAR_KERNEL(NormPart<T>)
#define ZEROPAR_NARROW_KERNELS(T)                                                      \
  ZEROPAR_KERNELS(T)                                                                   \
  ZEROPAR_KERNEL(Convert<float, T>)                                                    \
  ZEROPAR_KERNEL(Gemm<T, T>)                                                           \
  ZEROPAR_KERNEL(Update<rules::Adam, T>)                                               \
  ZEROPAR_KERNEL(Update<rules::MuonMomentum, T>)                                       \
  ZEROPAR_KERNEL(Update<rules::Descend, T>)                                            \
  ZEROPAR_KERNEL(Update<rules::Sgd<0>, T>)                                             \
  ZEROPAR_KERNEL(Update<rules::Sgd<1>, T>)                                             \
  ZEROPAR_KERNEL(Update<rules::Lamb<true>, T>)                                         \
  ZEROPAR_KERNEL(Update<rules::Lamb<false>, T>)                                        \
  ZEROPAR_KERNEL_INSTANCE void builtin_gemm(Workers&, const kernels::Gemm<T, float>&); \
  ZEROPAR_KERNEL_INSTANCE void builtin_gemm(Workers&, const kernels::Gemm<T, T>&);

ZEROPAR_KERNEL(SoftmaxRows<float>)
ZEROPAR_KERNEL(ZeroMaskedScores)
ZEROPAR_KERNEL(RoundStochastically)
ZEROPAR_KERNEL(FindLargest)
ZEROPAR_KERNEL(QuantizeFp8)
ZEROPAR_KERNEL(TransposeFp8)
ZEROPAR_KERNEL(Fp8Gemm<float>)
ZEROPAR_KERNEL(Fp8Gemm<BFloat16>)
ZEROPAR_KERNEL(Normalize<float>)
ZEROPAR_KERNEL(Normalize<BFloat16>)
ZEROPAR_KERNEL(Blend<float>)
ZEROPAR_KERNEL(Blend<BFloat16>)
ZEROPAR_KERNELS(float)
ZEROPAR_NARROW_KERNELS(BFloat16)
ZEROPAR_NARROW_KERNELS(Float16)
ZEROPAR_KERNEL_INSTANCE void builtin_gemm(Workers&, const kernels::Gemm<float, float>&);

#undef ZEROPAR_NARROW_KERNELS
#undef ZEROPAR_KERNELS
#undef ZEROPAR_FUNCTION
#undef ZEROPAR_KERNEL

}  // namespace zeropar::detail::cpu
