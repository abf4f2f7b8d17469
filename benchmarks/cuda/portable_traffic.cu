// The traffic of the kernels that share one source with the CPU, in bf16. Runs only in the
// simulator. They count on the cache for what they read again, so they have no upper limit.

#include <cmath>
#include <numeric>
#include <vector>

#include "traffic.hpp"
#include "zeropar/backend/cuda/cuda.hpp"
#include "zeropar/backend/portable/divergence.hpp"
#include "zeropar/backend/portable/layer_norm.hpp"
#include "zeropar/backend/portable/mora.hpp"
#include "zeropar/backend/portable/routing.hpp"
#include "zeropar/backend/portable/score_gap.hpp"
#include "zeropar/backend/portable/softmax.hpp"
#include "zeropar/ops/binary_cross_entropy.hpp"
#include "zeropar/ops/convolution.hpp"

namespace zeropar::benchmark {
namespace {

using kernels::RowNumber;

constexpr Index samples = 4, sequence = tokens / samples, id = bytes_of<Token>;
constexpr Index heads = 32, head_size = 64;

void measure_rows(TrafficTable& t) {
  const std::string size = matrix(tokens, hidden);
  const auto array = [&] { return t.ones<T>(n); };
  const auto vector = [&] { return t.ones<T>(hidden); };
  t.measure("LayerNormForward", size, 3 * n * narrow,
            kernels::LayerNormForward<T>{{},
                                         array(),
                                         array(),
                                         t.ones(tokens),
                                         array(),
                                         vector(),
                                         vector(),
                                         tokens,
                                         hidden,
                                         1e-5F});
  t.measure("LayerNormBackward", size, 3 * n * narrow,
            kernels::LayerNormBackward<T>{
                {}, array(), array(), array(), t.ones(tokens), vector(), tokens, hidden, false});
  const kernels::Slide still{1, 1, 1, 0}, sliding{sequence, 3, 1, 1};
  t.measure(
      "Patches, a window of 3", size, 4 * n * narrow,
      kernels::Patches<T>{{}, t.ones<T>(3 * n), array(), samples, hidden, still, sliding, false});
  t.measure("BinaryCrossEntropy", size, 3 * n * (narrow + wide),
            kernels::BinaryCrossEntropy<T>{t.ones(n), array(), t.ones(n), n},
            kernels::BinaryCrossEntropyBackward<T>{array(), array(), t.ones(n), t.ones(1), n});
  std::vector<RowNumber> reversed(tokens);
  std::iota(reversed.rbegin(), reversed.rend(), 1);
  t.measure(
      "GatherRows", size, 2 * n * narrow,
      kernels::GatherRows<T>{{}, array(), array(), t.copy_of(reversed), nullptr, tokens, hidden});
  t.measure("GatheredDots", size, 2 * n * narrow,
            kernels::GatheredDots<T>{
                {}, t.ones(tokens), array(), array(), t.copy_of(reversed), tokens, hidden, 1});
  const kernels::MoraShape mora{tokens, 256, hidden / 256, hidden, hidden, {}};
  t.measure("MoraCompress", size, 2 * n * narrow,
            kernels::MoraCompress<T>{{}, array(), array(), t.ones(hidden), mora, false});
  t.measure("MoraExpand", size, 3 * n * narrow,
            kernels::MoraExpand<T>{{}, array(), array(), mora, false});
}

void measure_distillation(TrafficTable& t) {
  constexpr Index rows = 16, vocabulary = 128'256, pass = rows * vocabulary * narrow;
  const auto logits = [&] { return t.ones<T>(rows * vocabulary); };
  const auto targets = [&] { return kernels::Targets{t.filled<Token>(rows), nullptr, rows}; };
  const auto totals = [&] { return t.filled<kernels::PairTotals>(rows); };
  auto* summaries = t.filled<kernels::PairSummary>(rows);
  t.measure("SummarizePairs and JoinPairs", matrix(rows, vocabulary), 2 * pass,
            kernels::SummarizePairs<T>{{}, summaries, logits(), logits(), rows, vocabulary, 1.0F},
            kernels::JoinPairs{{}, t.ones(rows), totals(), summaries, 1, targets(), 1.0F});
  t.measure("DivergenceBackward", matrix(rows, vocabulary), 3 * pass,
            kernels::DivergenceBackward<T>{{},
                                           logits(),
                                           logits(),
                                           logits(),
                                           totals(),
                                           t.ones(1),
                                           targets(),
                                           rows,
                                           vocabulary,
                                           1.0F});
  const kernels::HeadPacking packing{samples,   sequence,  heads, heads,
                                     head_size, head_size, 0,     1.0F};
  t.measure("PackHeads", matrix(tokens, hidden), n * (narrow + wide),
            kernels::PackHeads<T>{{}, t.ones(n), t.ones<T>(n), packing});
  t.measure("UnpackHeads", matrix(tokens, hidden), n * (narrow + wide),
            kernels::UnpackHeads<T>{{}, t.ones<T>(n), t.ones(n), t.ones(1), packing});
  t.measure("ZeroMaskedScores", matrix(tokens, tokens), tokens * (tokens - 1) / 2 * wide,
            kernels::ZeroMaskedScores{{}, t.ones(tokens * tokens), 0, 0, tokens, tokens, true, {}});
}

void measure_generation(TrafficTable& t) {
  const kernels::Span* spans = t.filled(samples, kernels::Span{1 - sequence, 1});
  const kernels::CacheShape shape{samples, heads, heads, head_size, sequence, sequence, spans};
  const auto token = [&] { return t.ones<T>(samples * hidden); };
  T* keys = t.ones<T>(n);
  T* values = t.ones<T>(n);
  t.measure("AppendToCache and AttendToCache", matrix(tokens, hidden), 2 * n * narrow,
            kernels::AppendToCache<T>{{}, keys, values, token(), token(), shape},
            kernels::AttendToCache<T>{token(), token(), keys, values, shape, 1.0F});
}

void measure_fp8(TrafficTable& t) {
  const auto codes = [&] { return t.filled<std::uint8_t>(n); };
  const std::string shape = matrix(tokens, hidden);
  t.measure("FindLargest", shape, n * narrow, kernels::FindLargest{t.ones(1), t.ones<T>(n), n});
  t.measure(
      "QuantizeFp8", shape, n * (narrow + 2),
      kernels::QuantizeFp8{
          {codes(), codes(), tokens, hidden}, t.ones(1), t.ones<T>(n), detail::e4m3, t.ones(1)});
  t.measure("TransposeFp8", shape, 2 * n,
            kernels::TransposeFp8{{nullptr, codes(), tokens, hidden}, codes()});
}

void measure_routing(TrafficTable& t) {
  constexpr Index experts = 8, sent = 2 * tokens;
  const kernels::Routing r{Gate::gshard,
                           {samples, sequence, sequence, {}},
                           experts,
                           2,
                           sequence,
                           t.ones(tokens * experts),
                           t.filled<kernels::Choice>(sent),
                           t.filled<kernels::Load>(samples * experts),
                           t.filled<RowNumber>(sent),
                           t.ones(sent)};
  const kernels::Noise quiet{t.filled<kernels::StepState>(1)};
  t.measure("ChooseExperts to GateBackward", matrix(tokens, experts),
            ((3 * tokens * experts) + (5 * sent)) * wide,
            kernels::ChooseExperts{{}, r, t.ones(tokens * experts), quiet},
            kernels::AdmitTokens{{}, r}, kernels::PlaceLoads{{}, r, 0, t.filled<Index>(experts)},
            kernels::PlaceTokens{{}, r, t.filled<RowNumber>(sent), t.ones(sent)},
            kernels::BalanceTerms{{}, r, t.ones(tokens)},
            kernels::GateBackward{{}, r, t.ones(tokens * experts), t.ones(sent), t.ones(1)});
}

void measure_ids(TrafficTable& t) {
  const std::string size = matrix(samples, sequence);
  const auto ids = [&] { return t.filled<Token>(tokens); };
  const kernels::HeldPositions at{samples, sequence, sequence, {}};
  t.measure("ReplaceIds", size, 3 * tokens * id,
            kernels::ReplaceIds{{}, ids(), ids(), ids(), tokens, {1, 2}, 0});
  t.measure("LabelLastTokens", size, tokens * id,
            kernels::LabelLastTokens{{}, ids(), ids(), ids(), at, 1});
  t.measure("PairPlaceholders", size, 2 * tokens * id,
            kernels::PairPlaceholders{{}, ids(), ids(), ids(), ids(), at, 1});
  t.measure("FindDocuments", size, tokens * (id + bytes_of<kernels::Span>),
            kernels::FindDocuments{t.filled<kernels::Span>(tokens), ids(), samples, sequence, 1});
  t.measure("CountPositions", size, tokens * id,
            kernels::CountPositions{ids(), samples, sequence, {}});
  t.measure("Initialize", matrix(tokens, hidden), n * wide,
            kernels::Initialize{t.ones(n), n, 0, {}, 1, 1, kernels::Distribution::constant, 1.0F});
}

bool measure_all() {
  shrink_machine();
  TrafficTable table(INFINITY);
  measure_rows(table);
  measure_distillation(table);
  measure_generation(table);
  measure_fp8(table);
  measure_routing(table);
  measure_ids(table);
  return table.within_limit();
}

}  // namespace
}  // namespace zeropar::benchmark

int main() { return zeropar::benchmark::measure_all() ? 0 : 1; }
