// The families of decoders on the CUDA back end.

#include "support/families.hpp"
#include "gpu/scenario.hpp"

namespace test::families_test {

TEST_SUITE_BEGIN("training");

TEST_CASE("each family has transformers' logits, loss, gradients and greedy tokens on a GPU") {
  for (const std::string& name : family_names) check_family_on_gpu(name, {});
}

TEST_CASE("the families' parts together stay close to the CPU's fp32 in every precision") {
  for (const Index size : {Index{8}, Index{5}}) {
    Scenario scenario{.config = FamilyCase("gemma2").config,
                      .batches = text_batches({2, 8}, 23, 2)};
    zp::LlamaConfig& config = scenario.config;
    config.intermediate = size;
    config.query_key_norm = zp::QueryKeyNorm::per_head;
    config.experts = {.count = 3, .gate = zp::Gate::softmax};
    config.dense_layers = {0};
    const Run reference = llama_on_cpu(scenario);
    check_agrees(llama_on_gpu(scenario), reference);
    for (const Precision precision : {Precision::bf16, Precision::bf16_products, Precision::fp16}) {
      scenario.precision = precision;
      if (precision == Precision::fp16)
        scenario.layout.options.loss_scale = zp::fixed_loss_scale(64);
      check_curves(llama_on_gpu(scenario), reference, precision == Precision::fp16 ? 0.02 : 0.05);
    }
  }
}

TEST_SUITE_BEGIN("nccl");

TEST_CASE("shared heads, windows and grouped experts have transformers' gradients through NCCL") {
  check_family_on_gpu("gemma3_text", {{.tp = 2, .cp = 2}, 3});
  check_family_on_gpu("qwen3_moe", {{.dp = 2, .tp = 2, .ep = 2}, 3});
}

}  // namespace test::families_test
