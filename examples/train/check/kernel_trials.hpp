#pragma once

// A small problem for each family of kernels, forward and backward.

#include <array>
#include <cmath>
#include <exception>
#include <utility>
#include <vector>

#include "bench.hpp"
#include "zeropar/backend/kernels.hpp"
#include "zeropar/backend/portable/divergence.hpp"
#include "zeropar/backend/portable/layer_norm.hpp"
#include "zeropar/backend/portable/routing.hpp"

namespace train::check {

namespace kernels = zp::detail::kernels;

/// What the job would run: its kind of attention, on a short sequence, and its products.
struct JobsKernels {
  zp::DType dtype;
  Index head_size, length;
  bool packed, drops;
  bool has_fp8 = false;  // Not every GPU can run 8-bit products.
};

/// Calls that make arrays stand in braces or in statements, where all compilers keep their order.
template <class Stream, zp::Real T>
class KernelTrials {
 public:
  static Trial run_jobs_attention(Stream& stream, zp::MemoryPool& memory, const JobsKernels& job) {
    return KernelTrials(stream, memory, job)
        .run("the job's attention", &KernelTrials::jobs_attention);
  }

  /// Runs attention of this shape on zeros, to learn which kernels serve it and that they run.
  static void run_unchecked(Stream& stream, zp::MemoryPool& memory, const JobsKernels& job,
                            const kernels::AttentionShape& shape) {
    KernelTrials trials(stream, memory, job);
    const auto zeros = [&](Index count) { return trials.bench_.template zeros<T>(count); };
    trials.attend(shape, job.packed, job.drops, zeros);
    stream.synchronize();
  }

  static void run_all(Stream& stream, zp::MemoryPool& memory, const JobsKernels& job,
                      std::vector<Trial>& trials) {
    using Family = std::pair<const char*, void (KernelTrials::*)()>;
    for (const auto& [name, work] :
         std::array{Family{"copies and conversions", &KernelTrials::conversions},
                    Family{"matrix products", &KernelTrials::products},
                    Family{"element-wise operations", &KernelTrials::elementwise},
                    Family{"norms", &KernelTrials::norms},
                    Family{"rotary positions", &KernelTrials::rotary},
                    Family{"builtin attention", &KernelTrials::attention},
                    Family{"dropout", &KernelTrials::dropout},
                    Family{"embeddings", &KernelTrials::embeddings},
                    Family{"losses", &KernelTrials::losses}, Family{"sums", &KernelTrials::sums},
                    Family{"routing to experts", &KernelTrials::routing},
                    Family{"optimizers", &KernelTrials::optimizers}}) {
      trials.push_back(KernelTrials(stream, memory, job).run(name, work));
    }
    if constexpr (std::is_same_v<T, zp::BFloat16>) {
      if (job.has_fp8)
        trials.push_back(
            KernelTrials(stream, memory, job).run("FP8 products", &KernelTrials::fp8_products));
    }
  }

 private:
  static constexpr Index rows = 24, columns = 264, size = rows * columns;

  KernelTrials(Stream& stream, zp::MemoryPool& memory, const JobsKernels& job)
      : bench_(stream, memory), job_(job) {}

  Trial run(const char* family, void (KernelTrials::*work)()) {
    try {
      (this->*work)();
      return {family, zp::dtype_of<T>, bench_.read()};
    } catch (const std::exception& error) {
      return {family, zp::dtype_of<T>, {}, error.what()};
    }
  }

  T* input(Index count = size) { return bench_.template random<T>(count); }
  T* output(const char* name, Index count = size) { return bench_.template output<T>(name, count); }
  float* floats(const char* name, Index count) {
    return bench_.template output<float>(name, count);
  }
  const float* number(float value) { return bench_.copy_of(std::vector{value}); }

  void conversions() {
    constexpr Index run = 40 * zp::bytes_of<T>;
    bench_.run(kernels::Copy{output("copied rows", rows * 40), input(), run, rows, run,
                             columns * zp::bytes_of<T>});
    bench_.run(kernels::Initialize{
        floats("initial weights", size), size, 0, {}, 1, 2, kernels::Distribution::normal, 1.0F});
    if constexpr (!std::is_same_v<T, float>) {
      bench_.run(kernels::Convert<T, float>{floats("the widened array", size), input(), size});
      bench_.run(kernels::Convert<float, T>{output("the rounded array"),
                                            bench_.template random<float>(size), size});
    }
  }

  /// The three of a linear layer.
  void products() {
    constexpr Index out = 72;
    const T *x = input(), *w = input(out * columns), *dy = input(rows * out);
    float* dw = bench_.output("dw", out * columns, bench_.template random<float>(out * columns));
    bench_.run(kernels::Gemm<T, T>{output("y", rows * out), x, w, rows, out, columns, false, true});
    bench_.run(kernels::Gemm<T, T>{output("dx"), dy, w, rows, columns, out});
    bench_.run(kernels::Gemm<T, float>{dw, dy, x, out, columns, rows, true, false, true});
  }

  void fp8_products() {
    constexpr Index in = 272, out = 80, padded = 32;
    const auto rounded = [&](Index height, Index width, zp::detail::Fp8Format format) {
      auto* largest = bench_.template zeros<float>(1);
      const kernels::QuantizeFp8 k{
          {bench_.template zeros<std::uint8_t>(height * width),
           bench_.template zeros<std::uint8_t>(std::max(height, padded) * width), height, width},
          floats("a scale", 1),
          input(height * width),
          format,
          largest};
      bench_.run(kernels::FindLargest{largest, k.x, height * width});
      bench_.run(k);
      return std::array<kernels::Fp8Operand, 2>{
          {{k.to.straight, format, k.scale}, {k.to.transposed, format, k.scale}}};
    };
    const auto x = rounded(rows, in, zp::detail::e4m3);
    const auto w = rounded(out, in, zp::detail::e4m3);
    const auto dy = rounded(rows, out, zp::detail::e5m2);
    // It is compared as bf16, since the tensor cores keep fewer bits of an 8-bit product's sum.
    auto* dw = bench_.template random<float>(out * in);
    bench_.run(kernels::Fp8Gemm<T>{output("y", rows * out), x[0], w[0], rows, out, in});
    bench_.run(kernels::Fp8Gemm<T>{output("dx", rows * in), dy[0], w[1], rows, in, out});
    bench_.run(kernels::Fp8Gemm<float>{dw, dy[1], x[1], out, in, padded, true});
    bench_.run(kernels::Convert<float, T>{output("dw", out * in), dw, out * in});
  }

  void elementwise() {
    const T *a = input(), *b = input(), *dy = input();
    bench_.run(kernels::Add<T>{output("the sum"), a, b, size});
    const auto by_column = kernels::MapLayout::matrix(rows, columns, {columns, columns, 0});
    bench_.run(kernels::map_values(zp::detail::functions::Sum{}, by_column,
                                   output("the biased rows"), a, b));
    bench_.run(kernels::Transpose<T>{output("the transpose"), a, 1, rows, 1, columns});
    bench_.run(kernels::ReduceColumns<T>{output("the columns' maxima", columns), a, 1, rows,
                                         columns, true});
    bench_.run(kernels::map_values(zp::detail::functions::Gelu{}, kernels::MapLayout::dense(size),
                                   output("GELU"), a));
    bench_.run(kernels::map_gradients(zp::detail::functions::Gelu{},
                                      kernels::MapLayout::dense(size), {output("GELU's gradient")},
                                      dy, a));
    bench_.run(kernels::map_values(zp::detail::functions::SwiGlu{}, kernels::MapLayout::dense(size),
                                   output("SwiGLU"), a, b));
    T* both = output("SwiGLU's gradients", 2 * size);
    const T* halves = input(2 * size);
    bench_.run(kernels::map_gradients(
        zp::detail::functions::SwiGlu{},
        kernels::MapLayout::matrix(rows, columns, {2 * columns, columns, 2 * columns, 2 * columns}),
        {both, both + columns}, dy, halves, halves + columns));
  }

  void norms() {
    const T *x = input(), *weight = input(columns), *dy = input();
    T* sum = output("the residual sum");
    float* inverses = floats("RMSNorm's inverses", rows);
    bench_.run(kernels::RmsNormForward<T>{output("RMSNorm"), inverses, x, weight, rows, columns,
                                          1e-6F, input(), sum});
    bench_.run(kernels::RmsNormBackward<T>{output("RMSNorm's dx"), floats("RMSNorm's dw", columns),
                                           dy, sum, inverses, weight, rows, columns, false, false});
    T* standard = output("the standardised rows");
    inverses = floats("LayerNorm's inverses", rows);
    bench_.run(kernels::LayerNormForward<T>{
        {}, output("LayerNorm"), standard, inverses, x, weight, dy, rows, columns, 1e-5F});
    bench_.run(kernels::LayerNormBackward<T>{
        {}, output("LayerNorm's dx"), dy, standard, inverses, weight, rows, columns, false});
  }

  void rotary() {
    const Index count = rows * 3 * 32;
    bench_.run(kernels::Rotary<T>{output("the turned heads", count), input(count),
                                  bench_.template random<float>(rows * 32), rows, rows / 2, 3, 32,
                                  false});
  }

  /// cuDNN does not take this length unasked, so these are the builtin kernels.
  void attention() {
    attend(136, false, false);
    attend(136, true, false);
  }

  void jobs_attention() { attend(job_.length, job_.packed, job_.drops); }

  kernels::Noise noise() {
    return {bench_.template zeros<kernels::StepState>(1), 1, 0, 16384, 4.0F / 3};
  }

  void dropout() {
    bench_.run(kernels::Dropout<T>{
        output("the kept elements"), input(), 2, rows / 2, columns, {}, {}, noise()});
    attend(40, false, true);
  }

  /// Two query heads share one of keys and values.
  void attend(Index length, bool packed, bool drops) {
    const float scale = 1.0F / std::sqrt(static_cast<float>(job_.head_size));
    attend({1, length, 2, 1, job_.head_size, scale, true}, packed, drops,
           [&](Index count) { return input(count); });
  }

  template <class Input>
  void attend(const kernels::AttentionShape& shape, bool packed, bool drops, const Input& given) {
    const kernels::AttentionDropout dropping{drops ? noise() : kernels::Noise{}};
    const Index tokens = shape.batch * shape.sequence;
    kernels::AttentionDocuments documents;
    if (packed) {
      auto* spans = bench_.template zeros<kernels::Span>(tokens);
      bench_.run(
          kernels::FindDocuments{spans, bench_.ids(tokens, 30), shape.batch, shape.sequence, 0});
      documents.table = {spans, shape.sequence};
    }
    const Index queries = tokens * shape.heads * shape.head_size;
    const Index keys = tokens * shape.kv_heads * shape.head_size;
    const kernels::AttentionForward<T> f{output("attention's output", queries),
                                         floats("attention's log-sum-exp", tokens * shape.heads),
                                         given(queries),
                                         given(keys),
                                         given(keys),
                                         shape,
                                         dropping,
                                         documents};
    bench_.run(f);
    bench_.run(kernels::AttentionBackward<T>{output("dq", queries), output("dk", keys),
                                             output("dv", keys), given(queries), f.q, f.k, f.v,
                                             f.out, f.log_sum_exp, shape, dropping, documents});
  }

  void embeddings() {
    constexpr Index words = 10;
    const zp::Token* ids = bench_.ids(rows, words);
    bench_.run(kernels::EmbeddingForward<T>{output("the rows"), input(words * columns), ids, rows,
                                            columns, 0, words});
    bench_.run(kernels::EmbeddingBackward<T>{floats("the table's gradient", words * columns),
                                             input(), ids, rows, columns, 0, words});
  }

  void losses() {
    // Far apart, since a small divergence is a difference of nearly equal numbers.
    const T* logits = bench_.template random<T>(size, -4.0F, 4.0F);
    const T* teacher = bench_.template random<T>(size, -4.0F, 4.0F);
    const kernels::Targets targets{bench_.ids(rows, columns), nullptr, rows};
    auto* summaries = bench_.template zeros<kernels::RowSummary>(rows);
    float* log_sum_exp = floats("the log-sum-exp", rows);
    bench_.run(kernels::SummarizeLogits<T>{summaries, logits, targets, columns, 0});
    bench_.run(kernels::CrossEntropyForward{floats("the cross-entropy", 1), log_sum_exp, summaries,
                                            1, targets});
    bench_.run(kernels::CrossEntropyBackward<T>{output("its gradient"), logits, log_sum_exp,
                                                number(1.0F), targets, columns, 0});
    auto* pairs = bench_.template zeros<kernels::PairSummary>(rows);
    auto* totals = bench_.template zeros<kernels::PairTotals>(rows);
    bench_.run(kernels::SummarizePairs<T>{{}, pairs, logits, teacher, rows, columns, 1.0F});
    bench_.run(
        kernels::JoinPairs{{}, floats("the divergence", rows), totals, pairs, 1, targets, 1.0F});
    bench_.run(kernels::DivergenceBackward<T>{{},
                                              output("the divergence's gradient"),
                                              logits,
                                              teacher,
                                              totals,
                                              number(1.0F),
                                              targets,
                                              rows,
                                              columns,
                                              1.0F});
  }

  void sums() {
    const T* x = bench_.template random<T>(size, 0.0F, 1.0F);
    bench_.run(kernels::Total<T>{floats("the total", 1), x, size});
    bench_.run(kernels::ColumnSum<T>{floats("the columns' sums", columns), x, nullptr, rows,
                                     columns, false});
    bench_.run(kernels::NormPart<T>{floats("the squared norm", 1), x, size, 2.0F, number(2.0F)});
  }

  void routing() {
    constexpr Index experts = 8;
    const kernels::Routing r{zp::Gate::naive,
                             {1, rows, rows, {}},
                             experts,
                             2,
                             rows,
                             floats("the experts' probabilities", rows * experts),
                             bench_.template zeros<kernels::Choice>(2 * rows),
                             bench_.template zeros<kernels::Load>(experts),
                             bench_.template zeros<kernels::RowNumber>(2 * rows),
                             floats("the chosen experts' weights", 2 * rows)};
    bench_.run(kernels::ChooseExperts{{}, r, bench_.template random<float>(rows * experts), {}});
    bench_.run(kernels::AdmitTokens{{}, r});
  }

  void optimizers() {
    if constexpr (!std::is_same_v<T, float>) {  // the same kernels serve fp32 weights
      namespace rules = zp::detail::rules;
      const auto moments = rules::Moments::of(0.9, 0.999, 1e-8F);
      update("AdamW's weights", rules::Adam{moments, true});
      update("SGD's weights", rules::Sgd<1>{0.9F, 0.0F, false});
      update("LAMB's weights", rules::Lamb<false>{moments, true, 0.0F, 10.0F,
                                                  bench_.template random<float>(2, 1.0F, 2.0F)});
    }
  }

  template <class Rule>
  void update(const char* name, const Rule& rule) {
    kernels::StepState step{};
    step.applied_updates = 2;
    step.learning_rate = 0.1F;
    step.clip_factors[0] = step.loss_scale = step.inverse_bias1 = step.inverse_bias2 = 1.0F;
    const auto state = [&] { return bench_.template random<float>(size, 0.5F, 1.0F); };
    bench_.run(kernels::Update<Rule, T>{{bench_.output(name, size, state()),
                                         {state(), state()},
                                         state(),
                                         size,
                                         bench_.copy_of(std::vector{step}),
                                         1.0F,
                                         0.1F,
                                         0},
                                        output("the rounded weights"),
                                        rule});
  }

  Bench<Stream> bench_;
  JobsKernels job_;
};

/// The job's attention first, and then every family in every dtype.
template <class Stream>
std::vector<Trial> try_kernels(Stream& stream, zp::MemoryPool& memory, const JobsKernels& job) {
  std::vector<Trial> trials;
  zp::detail::visit_dtype(job.dtype, [&]<class T>(T) {
    trials.push_back(KernelTrials<Stream, T>::run_jobs_attention(stream, memory, job));
  });
  KernelTrials<Stream, float>::run_all(stream, memory, job, trials);
  KernelTrials<Stream, zp::BFloat16>::run_all(stream, memory, job, trials);
  KernelTrials<Stream, zp::Float16>::run_all(stream, memory, job, trials);
  return trials;
}

/// The same on one thread of the CPU, without its vector extensions and without oneDNN.
std::vector<Trial> reference_trials(const JobsKernels& job);

}  // namespace train::check
