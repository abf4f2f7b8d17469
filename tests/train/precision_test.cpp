#include "support/llamas.hpp"
#include "support/tower.hpp"

namespace test::precision_test {

using zp::Use;

TEST_SUITE_BEGIN("train");

namespace {

template <class Precision, class Model = SplitLlama>
Run llama_in(const Layout& layout, const LlamaJob& job) {
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, job.batches, text_loss);
  };
  return run_on<Model, Precision>(layout, steady_adamw, body, job.config);
}

double relative_error(const Named& tensors, const Named& reference) {
  double squares = 0.0;
  for (const auto& [name, values] : reference)
    squares += std::pow(distance(tensors.at(name), values), 2);
  return std::sqrt(squares) / total_norm(reference);
}

struct Mixed {
  zp::Linear narrow;
  zp::InFp32<zp::Linear> wide;

  explicit Mixed(const zp::Scope& s) : narrow(s / "narrow", 1, 1), wide(s / "wide", 1, 1, {}) {}
};

}  // namespace

TEST_CASE("fp16 and both kinds of autocast stay close to fp32, on one rank and on all axes") {
  LlamaJob job{.batches = text_batches({6, 8}, 23, 5)};
  job.config.init_deviation = 0.1F;
  const Run reference = run_llama({}, job);
  const zp::EngineOptions options{.recompute = {zp::Region::full},
                                  .loss_scale = {{.initial = 1024}}};
  for (const Layout& layout : {Layout{.options = options}, Layout{{2, 2, 2, 2}, 3, 2, options}}) {
    INFO(layout.name());
    const Run half = llama_in<zp::Fp16>(layout, job);
    const Run half_products = llama_in<zp::Autocast<zp::Fp16>>(layout, job);
    const Run brain_products = llama_in<zp::Autocast<zp::Bf16>>(layout, job);
    check_curves(half, reference, 0.02);
    check_curves(half_products, reference, 0.02);
    check_curves(brain_products, reference, 0.05);
    // Each rounds as its type does: 2^-11 in fp16, and eight times that in bf16.
    const double error = relative_error(half_products.gradients, reference.gradients);
    CHECK(error > 1e-4);
    CHECK(error < relative_error(half.gradients, reference.gradients));
    CHECK(relative_error(half.gradients, reference.gradients) < 0.005);
    CHECK(relative_error(brain_products.gradients, reference.gradients) > 4 * error);
    CHECK(relative_error(brain_products.gradients, reference.gradients) < 0.02);
  }
}

TEST_CASE_TEMPLATE("a layer in fp32 keeps what 16 bits would round away", Precision, zp::Bf16,
                   zp::Fp16, zp::Autocast<zp::Bf16>) {
  const float fine = 1.0F + 0x1p-13F;
  const Regression batch{Floats({1, 1}, {fine}), Floats({1, 1})};
  const auto body = [&](auto&, auto& engine) {
    engine.step(batch, [](auto& m, auto& micro) {
      return zp::mean_loss(m.narrow(micro.x) + m.wide(micro.x));
    });
    CHECK(engine.gradient("narrow.weight")[0] == 1.0F);
    CHECK(engine.gradient("wide.weight")[0] == fine);
    const Floats widened =
        engine.predict(batch, [](auto&, auto& all) { return zp::cast<float>(all.x); });
    CHECK(widened[0] == (std::is_same_v<typename Precision::Type, float> ? fine : 1.0F));
    CHECK(engine.parameter("wide.weight").dtype == zp::DType::fp32);
    CHECK(engine.parameter("narrow.weight").dtype == zp::dtype_of<typename Precision::Type>);
  };
  with_engine<Mixed, Precision>({.options = {.loss_scale = zp::fixed_loss_scale(4)}}, {}, body);
}

TEST_CASE("a plan keeps chosen layers in fp32, a tied one among them") {
  using Careful =
      zp::Plan<zp::Rule<"lm_head", zp::ColWise, zp::KeepFp32>,
               zp::Rule<"embed_tokens", zp::RowWise>, zp::Rule<"self_attn", zp::KeepFp32>,
               zp::Rule<"position_embedding", zp::KeepFp32>, zp::Rule<"*norm", zp::KeepFp32>>;
  const LlamaJob job;
  const Run run = llama_in<zp::Bf16, zp::Llama<Careful>>(
      {{.dp = 2, .tp = 2, .pp = 2}, 3, 2, {.recompute = {zp::Region::core_attn}}}, job);
  const Run reference = run_llama({}, job);
  check_curves(run, reference, 0.05);
  CHECK(relative_error(run.gradients, reference.gradients) < 0.05);
}

TEST_CASE("gradients add up in fp32 unless 16 bits are asked for, at every stage") {
  // Each replica adds 1, and then 2^-9 for each of 16 more micro-batches.
  Regression batch{Floats({17, 1}, std::vector(17, 0x1p-9F)), Floats({17, 1})};
  batch.x[0] = 1.0F;
  for (int stage = 0; stage <= 3; ++stage) {
    for (const zp::DType dtype : {zp::DType::fp32, zp::DType::bf16}) {
      const auto body = [&](auto& rank, auto& engine) {
        engine.step(batch, [](auto& linear, auto& micro) {
          return 34.0F * zp::mean_loss(linear(micro.x));
        });
        CHECK(engine.gradient("weight")[0] == (dtype == zp::DType::fp32 ? 2.0625F : 2.0F));
        CHECK(rank.memory().live()[Use::gradients] == size_of(dtype) * (stage == 1 ? 16 : 8));
      };
      with_engine<zp::Linear, zp::Bf16>({{.dp = 2}, stage, 17, {.zero = {.gradient_dtype = dtype}}},
                                        {}, body, 1, 1);
    }
  }
}

TEST_CASE("any dtype of accumulation and of reduction works in any layout") {
  const LlamaJob job{.sequence_parallel = true};
  const Run reference = run_llama({}, job);
  using enum zp::DType;
  for (const auto& [kept, sent] :
       {std::pair{bf16, bf16}, {bf16, fp32}, {fp32, bf16}, {fp16, fp16}}) {
    for (int stage = 0; stage <= 3; ++stage) {
      Layout layout{{.dp = 4, .tp = 2, .pp = 2}, stage, 2};
      layout.options.zero = {.sub_group = 64, .gradient_dtype = kept, .reduce_dtype = sent};
      if (stage % 2 == 1) layout.options.zero.shard_size = 2;
      layout.options.zero.reduce_scatter = kept == sent;
      layout.options.pipeline.schedule = all_schedules[zp::detail::to_size(stage)];
      INFO(concat(layout.name(), " ", kept, " ", sent));
      const Run run = run_llama(layout, job);
      check_curves(run, reference, 0.01);
      const double error = relative_error(run.gradients, reference.gradients);
      CHECK(error > 1e-5);
      CHECK(error < 0x1p-7);
    }
  }
}

}  // namespace test::precision_test
