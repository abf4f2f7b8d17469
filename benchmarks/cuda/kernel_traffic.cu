// The traffic of each memory-bound kernel that is written for CUDA, in bf16. Runs only in the
// simulator. Fails if a kernel moves more than 1.1 times the bytes it must.

#include <cmath>
#include <set>
#include <string>
#include <vector>

#include "traffic.hpp"
#include "zeropar/backend/cuda/dropout.hpp"
#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/cuda/embedding.hpp"
#include "zeropar/backend/cuda/loss.hpp"
#include "zeropar/backend/cuda/memory.hpp"
#include "zeropar/backend/cuda/merge_attention.hpp"
#include "zeropar/backend/cuda/norm.hpp"
#include "zeropar/backend/cuda/optimizer.hpp"
#include "zeropar/backend/cuda/portable.hpp"
#include "zeropar/backend/cuda/reduce.hpp"
#include "zeropar/backend/cuda/rotary.hpp"
#include "zeropar/backend/portable/softmax.hpp"
#include "zeropar/ops/gather.hpp"

namespace zeropar::benchmark {
namespace {

void measure_elementwise(TrafficTable& t) {
  const std::string size = matrix(tokens, hidden);
  const auto array = [&] { return t.ones<T>(n); };
  constexpr Index row = hidden * narrow;
  t.measure("Copy, half of each row", size, n * narrow,
            kernels::Copy{array(), array(), row / 2, tokens, row / 2, row});
  t.measure("Fill", size, n * wide, kernels::Fill{t.ones(n), n, 0.0F});
  t.measure("Convert from fp32", size, n * (wide + narrow),
            kernels::Convert<float, T>{array(), t.ones(n), n});
  t.measure("Add", size, 3 * n * narrow, kernels::Add<T>{array(), array(), array(), n});
  t.measure("AddMany of 4", size, 5 * n * narrow,
            kernels::AddMany<T>{array(), {array(), array(), array(), array()}, 4, n});
  t.measure("Accumulate", size, n * (narrow + (2 * wide)),
            kernels::Accumulate<T>{t.ones(n), array(), n});
  t.measure("Weigh", size, n * (narrow + (2 * wide)),
            kernels::Weigh<T, float>{t.ones(n), array(), t.ones(1), n, true});
  const kernels::Noise noise{t.copy_of(std::vector<kernels::StepState>(1)), 1, 0, 6554, 1 / 0.9F};
  t.measure("Dropout", size, 2 * n * narrow,
            kernels::Dropout<T>{array(), array(), 4, tokens / 4, hidden, {}, {}, noise});
  t.measure("GELU", size, 2 * n * narrow,
            kernels::map_values(functions::Gelu{}, kernels::MapLayout::dense(n), array(), array()));
  t.measure("GELU's gradient", size, 3 * n * narrow,
            kernels::map_gradients(functions::Gelu{}, kernels::MapLayout::dense(n), {array()},
                                   array(), array()));
  t.measure("SwiGLU", size, 3 * n * narrow,
            kernels::map_values(functions::SwiGlu{}, kernels::MapLayout::dense(n), array(), array(),
                                array()));
  t.measure("SwiGLU's gradient", size, 5 * n * narrow,
            kernels::map_gradients(functions::SwiGlu{}, kernels::MapLayout::dense(n),
                                   {array(), array()}, array(), array(), array()));
  T* halves = t.ones<T>(2 * n);
  t.measure("SwiGLU, on halves of rows", size, 3 * n * narrow,
            kernels::map_values(
                functions::SwiGlu{},
                kernels::MapLayout::matrix(tokens, hidden, {hidden, 2 * hidden, 2 * hidden}),
                array(), halves, halves + hidden));
  halves = t.ones<T>(2 * n);
  t.measure(
      "SwiGLU's gradient, on halves of rows", size, 5 * n * narrow,
      kernels::map_gradients(
          functions::SwiGlu{},
          kernels::MapLayout::matrix(tokens, hidden, {2 * hidden, hidden, 2 * hidden, 2 * hidden}),
          {halves, halves + hidden}, array(), halves, halves + hidden));
}

/// The kernels behind the tensor algebra, on [4, tokens / 4, hidden].
void measure_algebra(TrafficTable& t) {
  const std::string size = matrix(tokens, hidden);
  const auto array = [&] { return t.ones<T>(n); };
  constexpr Index length = tokens / 4, pass = n * narrow;
  const Shape shape{4, length, hidden};
  const auto combine = [&](const char* name, const Shape& other) {
    const kernels::Strides dense = kernels::strides_of(shape, 3);
    const auto layout =
        kernels::MapLayout::of(shape, std::array{dense, dense, kernels::strides_of(other, 3)});
    t.measure(name, size, (2 * pass) + (other.elements() * narrow),
              kernels::map_values(functions::Sum{-1.0F}, layout, array(), array(),
                                  t.ones<T>(other.elements())));
  };
  combine("a - b", shape);
  combine("x - a vector of features", {hidden});
  combine("x - a table of positions", {length, hidden});
  combine("x - a number for each row", {4, length, 1});
  combine("x - a vector for each sample", {4, 1, hidden});
  t.measure("Scale", size, 2 * pass, kernels::Scale<T>{array(), array(), n, 2.0F});
  t.measure("Transpose", size, 2 * pass,
            kernels::Transpose<T>{array(), array(), 4, length, 1, hidden});
  const Shape by_head{4, hidden / 64, length, 64};
  const std::array swapped{kernels::strides_of(by_head, 4),
                           kernels::Strides{length * hidden, 64, hidden, 1}};
  t.measure("Transpose of heads and positions", size, 2 * pass,
            kernels::map_multiple(kernels::MapLayout::of(by_head, swapped), array(), array()));
  for (const bool largest : {false, true}) {
    t.measure(largest ? "max over features" : "sum over features", size, pass + (tokens * narrow),
              kernels::ReduceRows<T>{{}, array(), array(), tokens, hidden, largest});
  }
  t.measure("sum over positions", size, pass + (4 * hidden * narrow),
            kernels::ReduceColumns<T>{array(), array(), 4, length, hidden, false});
  t.measure("softmax", size, 2 * pass,
            kernels::SoftmaxRows<T>{{}, array(), tokens, hidden, array()});
  t.measure(
      "softmax's gradient", size, 3 * pass,
      kernels::SoftmaxGradients<T>{{}, array(), nullptr, array(), array(), tokens, hidden, false});
  t.measure(
      "gather of positions", size, 2 * pass,
      kernels::PickRows<T>{
          {}, array(), array(), {t.filled<Token>(tokens), length, length, 0}, tokens, hidden});
}

void measure_rotary(TrafficTable& t) {
  constexpr Index sequence = tokens / 4;
  constexpr Index head_size = 64;
  for (const Index heads : {32, 8}) {
    const Index count = tokens * heads * head_size;
    t.measure("Rotary, 4 sequences", concat(tokens, " x ", matrix(heads, head_size)),
              (2 * count * narrow) + (sequence * head_size * wide),
              kernels::Rotary<T>{t.ones<T>(count), t.ones<T>(count), t.ones(sequence * head_size),
                                 tokens, sequence, heads, head_size, false});
  }
}

void measure_merge(TrafficTable& t, Index head_size) {
  const Index heads = hidden / head_size;
  const Index rows = tokens * heads;
  t.measure("MergeAttention", concat(tokens, " x ", matrix(heads, head_size)),
            (n * (narrow + (2 * wide))) + (3 * rows * wide),
            kernels::MergeAttention<T>{t.ones(n), t.ones(rows), t.ones(rows), t.ones<T>(n),
                                       t.ones(rows), 4, tokens / 4, heads, head_size});
}

void measure_sums(TrafficTable& t) {
  const std::string size = matrix(tokens, hidden);
  const auto array = [&] { return t.ones<T>(n); };
  t.measure("ColumnSum", size, (n * narrow) + (hidden * wide),
            kernels::ColumnSum<T>{t.ones(hidden), array(), nullptr, tokens, hidden, false});
  t.measure("Total", size, n * narrow, kernels::Total<T>{t.ones(1), array(), n});
  t.measure("TotalBackward", size, n * narrow, kernels::TotalBackward<T>{array(), t.ones(1), n});
  t.measure("SquaredDistance", size, n * (narrow + wide),
            kernels::SquaredDistance<T>{t.ones(1), array(), t.ones(n), n});
  t.measure("SquaredDistanceBackward", size, n * (narrow + wide + narrow),
            kernels::SquaredDistanceBackward<T>{array(), array(), t.ones(n), t.ones(1), 2.0F, n});
}

void measure_norms(TrafficTable& t, Index columns) {
  const std::string size = matrix(tokens, columns);
  const auto array = [&] { return t.ones<T>(tokens * columns); };
  const auto weight = [&] { return t.ones<T>(columns); };
  const Index pass = tokens * columns * narrow;
  const Index vectors = (tokens * wide) + (columns * narrow);
  t.measure("RmsNormForward", size, (2 * pass) + vectors,
            kernels::RmsNormForward<T>{array(), t.ones(tokens), array(), weight(), tokens, columns,
                                       1e-5F});
  t.measure("RmsNormForward with residual", size, (4 * pass) + vectors,
            kernels::RmsNormForward<T>{array(), t.ones(tokens), array(), weight(), tokens, columns,
                                       1e-5F, array(), array()});
  for (const bool adds : {false, true}) {
    const Index touches = adds ? 2 : 1;
    t.measure(adds ? "RmsNormBackward, accumulating" : "RmsNormBackward", size,
              (2 * pass) + vectors + (touches * (pass + (columns * wide))),
              kernels::RmsNormBackward<T>{array(), t.ones(columns), array(), array(),
                                          t.ones(tokens), weight(), tokens, columns, adds, adds});
  }
}

/// Zipf's law, as in text: the frequency of an id is about inverse to its rank.
std::vector<Token> zipf_ids(Index count, Index vocabulary) {
  std::vector<Token> ids;
  for (std::uint64_t i = 0; i < detail::to_size(count); ++i) {
    const float draw = detail::unit_uniform(detail::philox(1, 0, i).x);
    ids.push_back(static_cast<Token>(std::pow(static_cast<float>(vocabulary), draw)) - 1);
  }
  return ids;
}

/// The sort's traffic depends on the number of tokens, so that is not scaled down.
void measure_embedding(TrafficTable& t) {
  constexpr Index vocabulary = 8192;
  constexpr Index count = 16384;
  t.measure("EmbeddingForward", matrix(tokens, hidden),
            (2 * n * narrow) + (tokens * bytes_of<Token>),
            kernels::EmbeddingForward<T>{t.ones<T>(n), t.ones<T>(vocabulary * hidden),
                                         t.copy_of(zipf_ids(tokens, vocabulary)), tokens, hidden, 0,
                                         vocabulary});
  const std::vector<Token> ids = zipf_ids(count, vocabulary);
  const auto rows = static_cast<Index>(std::set<Token>(ids.begin(), ids.end()).size());
  t.measure("EmbeddingBackward", concat(matrix(count, hidden), ", ", rows, " ids"),
            (count * ((hidden * narrow) + bytes_of<Token>)) + (2 * rows * hidden * wide),
            kernels::EmbeddingBackward<T>{t.ones(vocabulary * hidden), t.ones<T>(count * hidden),
                                          t.copy_of(ids), count, hidden, 0, vocabulary});
}

void measure_cross_entropy(TrafficTable& t, Index vocabulary) {
  constexpr Index rows = 16;  // each block takes one, so their number does not matter
  const std::string size = matrix(rows, vocabulary);
  const Index pass = rows * vocabulary * narrow;
  const Index vectors = rows * (bytes_of<Token> + wide);
  const auto targets = [&] {
    return kernels::Targets{t.copy_of(zipf_ids(rows, vocabulary)), nullptr, rows};
  };
  auto* summaries = t.copy_of(std::vector<kernels::RowSummary>(rows));
  t.measure("SummarizeLogits and CrossEntropyForward", size, pass + vectors,
            kernels::SummarizeLogits<T>{summaries, t.ones<T>(rows * vocabulary), targets(),
                                        vocabulary, 0},
            kernels::CrossEntropyForward{t.ones(1), t.ones(rows), summaries, 1, targets()});
  T* logits = t.ones<T>(rows * vocabulary);
  t.measure("CrossEntropyBackward", size, (2 * pass) + vectors,
            kernels::CrossEntropyBackward<T>{logits, logits, t.ones(rows), t.ones(1), targets(),
                                             vocabulary, 0});
}

/// A ZeRO shard can start at any element of a flat buffer.
void measure_update(TrafficTable& t, Index offset) {
  const std::string size = concat(n, " from element ", offset);
  const auto shard = [&] { return t.ones(n + offset) + offset; };
  t.measure("Gradient norm", size, n * wide,
            kernels::SquaredDistance<float>{t.ones(1), shard(), nullptr, n});
  t.measure("NormPart of order 1", size, n * wide,
            kernels::NormPart<float>{t.ones(1), shard(), n, 1.0F, t.ones(1)});
  t.measure("NormPart, the maximum", size, n * wide,
            kernels::NormPart<float>{t.ones(1), shard(), n, INFINITY, t.ones(1)});

  namespace rules = detail::rules;
  kernels::StepState state{};
  state.clip_factors[0] = state.loss_scale = state.inverse_bias1 = state.inverse_bias2 = 1.0F;
  const auto update = [&]<class Rule>(const char* name, Index wide_accesses, bool has_gradient,
                                      bool rounds, const Rule& rule) {
    t.measure(name, size, n * ((wide_accesses * wide) + (rounds ? narrow : 0)),
              kernels::Update<Rule, T>{{shard(),
                                        {shard(), shard(), shard()},
                                        has_gradient ? shard() : nullptr,
                                        n,
                                        t.copy_of(std::vector{state}),
                                        1.0F,
                                        0.1F,
                                        0},
                                       rounds ? t.ones<T>(n + offset) + offset : nullptr,
                                       rule});
  };
  const auto moments = rules::Moments::of(0.9, 0.95, 1e-8F);
  update("Update, AdamW", 7, true, true, rules::Adam{moments, true});
  update("Update, SGD with momentum", 5, true, true, rules::Sgd<1>{0.9F, 0.0F, false});
  update("Update, LAMB's first pass", 7, true, false,
         rules::Lamb<true>{moments, true, 0.0F, 10.0F, nullptr});
  update("Update, LAMB's second pass", 4, false, true,
         rules::Lamb<false>{moments, true, 0.0F, 10.0F, t.ones(2)});
}

bool measure_all() {
  shrink_machine();
  TrafficTable table(1.1);
  measure_elementwise(table);
  measure_algebra(table);
  measure_rotary(table);
  for (const Index head_size : {64, 128}) measure_merge(table, head_size);
  measure_sums(table);
  for (const Index columns : {hidden, Index{8192}}) measure_norms(table, columns);
  measure_embedding(table);
  for (const Index vocabulary : {128'256, 50'257}) measure_cross_entropy(table, vocabulary);
  for (const Index offset : {0, 3}) measure_update(table, offset);
  return table.within_limit();
}

}  // namespace
}  // namespace zeropar::benchmark

int main() { return zeropar::benchmark::measure_all() ? 0 : 1; }
