// Instantiates the kernels of 16-bit training and generation, for ptxas to report on.

#include "zeropar/backend/cuda/cuda.hpp"
#include "zeropar/backend/portable/accuracy.hpp"
#include "zeropar/backend/portable/divergence.hpp"
#include "zeropar/backend/portable/layer_norm.hpp"
#include "zeropar/backend/portable/mora.hpp"
#include "zeropar/backend/portable/preference.hpp"
#include "zeropar/backend/portable/routing.hpp"
#include "zeropar/backend/portable/score_gap.hpp"
#include "zeropar/backend/portable/softmax.hpp"
#include "zeropar/backend/portable/stochastic_rounding.hpp"
#include "zeropar/ops/activations.hpp"
#include "zeropar/ops/binary_cross_entropy.hpp"
#include "zeropar/ops/convolution.hpp"
#include "zeropar/ops/functions.hpp"
#include "zeropar/ops/gather.hpp"

namespace zeropar::detail::kernels {

template <class... Kernels>
static void run_each(Cuda::Stream& stream) {
  (stream.run(Kernels{}), ...);
}

template <class T, class Function, int Arity>
static void run_map(Cuda::Stream& stream) {
  run_each<MapValues<T, Function, Arity>, MapGradients<T, Function, Arity>>(stream);
}

template <class T>
void instantiate(Cuda::Stream& s) {
  run_each<Copy, Fill, Initialize, Convert<float, T>, Convert<T, float>>(s);
  run_each<AttentionForward<T>, AttentionBackward<T>, MergeAttention<T>, Rotary<T>>(s);
  run_each<RmsNormForward<T>, RmsNormBackward<T>, LayerNormForward<T>, LayerNormBackward<T>>(s);
  run_map<T, functions::SwiGlu, 2>(s);
  run_map<T, functions::GeGlu, 2>(s);
  run_map<T, functions::SoftCap, 1>(s);
  run_map<T, functions::Gelu, 1>(s);
  run_map<T, functions::ExactGelu, 1>(s);
  run_map<T, functions::Product, 2>(s);
  run_map<T, functions::Clamp, 3>(s);
  run_each<MapValues<T, functions::Sum, 2>, Dropout<T>, Transpose<T>>(s);
  run_each<Add<T>, AddMany<T>, Accumulate<T>, Weigh<T, float>, Scale<T>>(s);
  run_each<ReduceRows<T>, ReduceColumns<T>, SoftmaxRows<T>, SoftmaxGradients<T>>(s);
  run_each<PickRows<T>, ReturnRows<T>, Patches<T>>(s);
  run_each<EmbeddingForward<T>, EmbeddingBackward<T>, GatherRows<T>, GatheredDots<T>>(s);
  run_each<CountTargets, SummarizeLogits<T>, CrossEntropyForward, CrossEntropyBackward<T>>(s);
  run_each<ColumnSum<T>, Total<T>, TotalBackward<T>, SquaredDistance<float>, SquaredDistance<T>,
           SquaredDistanceBackward<T>, NormPart<T>>(s);
  run_each<Update<rules::Adam, T>, Update<rules::Sgd<1>, T>, Update<rules::Lamb<true>, T>,
           Update<rules::Lamb<false>, T>, Update<rules::MuonMomentum, T>,
           Update<rules::Descend, T>>(s);
  run_each<Normalize<T>, Blend<T>, RoundStochastically>(s);
  run_each<FindLargest, QuantizeFp8, TransposeFp8, Measured<RmsNormForward<BFloat16>>,
           Measured<RmsNormBackward<BFloat16>>, Measured<MapValues<BFloat16, functions::SwiGlu, 2>>,
           Measured<MapGradients<BFloat16, functions::SwiGlu, 2>>>(s);
  run_each<SeedLoss, WeighPass, AddToTally, FinishLoss, LocateSamples, LargestParts,
           ChooseNormUnits, PlanUpdate>(s);
  run_each<ChooseExperts, AdmitTokens, PlaceLoads, PlaceTokens, BalanceTerms, MeasureLoads,
           GateBackward>(s);
  run_each<SummarizePairs<T>, JoinPairs, DivergenceBackward<T>, PackHeads<T>, UnpackHeads<T>,
           ZeroMaskedScores, MoraCompress<T>, MoraExpand<T>>(s);
  run_each<BinaryCrossEntropy<T>, BinaryCrossEntropyBackward<T>>(s);
  run_each<AppendToCache<T>, AttendToCache<T>>(s);
  run_each<FindHits<T>, CountPairs, ComparePairs, SeedSlopes>(s);
  run_each<ReplaceIds, LabelLastTokens, PairPlaceholders, FindDocuments, CountPositions>(s);
}

template void instantiate<BFloat16>(Cuda::Stream&);
template void instantiate<Float16>(Cuda::Stream&);

}  // namespace zeropar::detail::kernels
