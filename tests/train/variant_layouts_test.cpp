// The promise for GPT, PanGu, experts, adapters, teachers, DPO and Muon: random layouts against one
// rank.

#include <set>

#include "support/drawn_layouts.hpp"
#include "support/gpts.hpp"
#include "support/temp_folder.hpp"

namespace test::variant_layouts_test {

TEST_SUITE_BEGIN("variant_layouts");

namespace {

struct Variant {
  std::string name;
  GptJob job;
  zp::DType moments = zp::DType::fp32;
  std::optional<Run> reference{};
};

std::vector<Variant> variants() {
  const GptJob gpt{.config = {.vocabulary = 23,
                              .hidden = 16,
                              .intermediate = 11,
                              .layers = drawn_layers,
                              .heads = 4,
                              .max_positions = 8,
                              .init_deviation = 0.1F,
                              .embedding_dropout = 0.1F,
                              .attention_dropout = 0.2F,
                              .residual_dropout = 0.1F},
                   .batches = with_short_documents(text_batches({7, 8}, 23, 3), 9),
                   .before = &randomize_adapters};
  std::vector<Variant> all;
  const auto add = [&](const char* name) -> GptJob& {
    return all.emplace_back(Variant{name, gpt}).job;
  };
  add("GPT");
  zp::GptConfig& pangu = add("PanGu").config = gpt.config.as_pangu();
  pangu.normed_residual = true;
  pangu.end_of_document = 9;
  pangu.unscored_id = 6;
  add("naive").config.experts = {.count = 4, .gate = zp::Gate::naive};
  add("switch").config.experts = {
      .count = 12, .gate = zp::Gate::switch_top1, .balance_weight = 1.0F};
  add("gshard").config.experts = {.count = 4, .capacity = 0.7F, .balance_weight = 1.0F};
  add("gshard with no dropping").config.experts = {.count = 4, .capacity = 0.0F};
  add("LoRA").lora = {
      .rank = 3, .dropout = 0.2F, .trainable = {"*.ln_f.*"}, .biases = zp::TrainedBiases::adapted};
  add("rsLoRA+").lora = {.rank = 3, .rank_stabilized = true, .up_lr_multiplier = 4.0F};
  add("quick LoRA").lora = {
      .rank = 3, .targets = {"*.c_attn", "*.c_proj", "lm_head"}, .quick = true};
  add("LoRA with a bias").lora = {
      .rank = 3, .targets = {"*.c_attn", "*.c_proj", "lm_head"}, .up_bias = true};
  add("LoRA on embeddings").lora = {
      .rank = 3, .dropout = 0.2F, .targets = {"*.wte", "*.wpe", "lm_head"}};
  add("a tied adapter").lora = {.rank = 3, .targets = {"*.wte"}, .tying = zp::Tying::adapter};
  for (const std::string name : {"DPO", "DPO with LoRA", "DPO with experts"}) {
    GptJob& job = add(name.c_str());
    job.dpo = {.beta = 0.5F};
    job.batches = as_pairs(job.batches);
    job.before = &leave_reference;
    if (name.ends_with("LoRA")) job.lora = {.rank = 3, .trainable = {"*.wte.*"}};
    if (name.ends_with("experts")) job.config.experts = {.count = 4, .balance_weight = 1.0F};
  }
  const zp::Muon muon{.lr = 0.01F, .epsilon = 1e-4F, .weight_decay = 0.1F};
  add("Muon").optimizer = muon;
  add("Muon with experts").optimizer = muon;
  all.back().job.config.experts = {.count = 4, .balance_weight = 1.0F};
  add("bf16 moments");
  all.back().moments = zp::DType::bf16;
  add("mixer").lora = {.rank = 3, .mixer = true};
  add("MoRA").lora = {.rank = 2, .dropout = 0.1F, .mora = true};
  GptJob& pissa = add("PiSSA");
  pissa.lora = {.rank = 2, .pissa = true};
  pissa.before = [](Sharded& model) { zp::start_pissa(model); };
  GptJob& tuned = add("LoRA on experts");
  tuned.config.experts.count = 4;
  tuned.lora = {.rank = 2};
  for (const zp::DistillationOptions& losses : {zp::DistillationOptions{.temperature = 2.0F},
                                                {.kl = 0.0F, .hidden = 1.0F},
                                                {.kl = 0.0F, .attention = 9.0F}}) {
    GptJob& job = add(losses.kl > 0.0F       ? "KL"
                      : losses.hidden > 0.0F ? "hidden states"
                                             : "attention scores");
    job.distill = losses;
    job.config.layers = 3;
    job.config.end_of_document = 9;
    job.teacher = job.config.as_pangu();
    job.teacher->layers = 6;
    job.teacher->hidden = 24;
  }
  return all;
}

}  // namespace

TEST_CASE(
    "each variant agrees with one rank under random layouts, with dropout and routing noise") {
  std::vector<Variant> all = variants();
  const unsigned count = layouts_to_draw(75);
  const TempFolder disk;
  std::set<int> eps;
  for (unsigned seed = 0; seed < count; ++seed) {
    Variant& variant = all[seed % all.size()];
    if (!variant.reference) {
      variant.reference = run_gpt(
          {.options = {.clip = 1.0F, .zero = {.state_dtype = variant.moments}}}, variant.job);
    }
    Drawn drawn = draw(1000 + seed);
    Layout& layout = drawn.layout;
    layout.options.zero.state_dtype = variant.moments;
    if (seed % 4 == 0) layout = on_disk(layout, disk.path());
    if (!layout.options.recompute.exempt.empty()) layout.options.recompute.exempt = {"*.h.1"};
    if (const Index experts = variant.job.config.experts.count) {
      layout.mesh.ep = std::gcd(seed % 3 == 0 ? 2 : layout.mesh.dp,
                                std::gcd(layout.mesh.dp, static_cast<int>(experts)));
      eps.insert(layout.mesh.ep);
    }
    std::string name = concat("seed ", seed, ": ", variant.name, " on ", layout.name());
    for (const std::string& feature : drawn.features()) name += ", " + feature;
    INFO(name);
    variant.job.plan = drawn.sequence_parallel ? GptPlan::sequence : GptPlan::tensor;
    const Run run = run_gpt(layout, variant.job);
    check_agrees(run, *variant.reference);
    if (variant.name.starts_with("Muon")) check_updates(run, *variant.reference);
  }
  if (count >= 48) CHECK(eps.size() >= 3);
}

TEST_CASE("FP8 under random layouts has the gradients of one rank, up to its own rounding") {
  std::vector<Variant> all = variants();
  std::erase_if(all, [](const Variant& variant) {
    return !zp::detail::matches_any({"GPT", "naive", "LoRA", "quick LoRA", "DPO"}, variant.name);
  });
  const auto gap = [](const Run& a, const Run& b) {
    double squares = 0.0;
    for (const auto& [name, gradient] : a.gradients)
      squares += std::pow(distance(gradient, b.gradients.at(name)), 2);
    return std::sqrt(squares) / total_norm(b.gradients);
  };
  const bool attention_in_bf16 = zp::detail::cpu::chosen_isa() == zp::detail::cpu::Isa::avx512_bf16;
  // Each tensor counts alike, whatever its norm.
  const auto gap_by_tensor = [](const Run& a, const Run& b) {
    double squares = 0.0;
    for (const auto& [name, gradient] : b.gradients)
      squares += std::pow(distance(gradient, a.gradients.at(name)) / norm(gradient), 2);
    return std::sqrt(squares / static_cast<double>(b.gradients.size()));
  };
  for (unsigned seed = 0; seed < layouts_to_draw(15); ++seed) {
    GptJob job = all[seed % all.size()].job;
    job.config.hidden = job.config.intermediate = 64;
    job.config.init_deviation = 0.03F;
    job.batches.resize(1);
    job.bf16 = true;
    Layout layout = draw(2000 + seed).layout;
    layout.options.recompute.exempt.clear();
    layout.options.fp8 = true;
    INFO(all[seed % all.size()].name, " on ", layout.name());
    const Run one = run_gpt({.options = {.fp8 = true}}, job), run = run_gpt(layout, job);
    const Run wide = run_gpt({}, job);
    const double rounding = gap(one, wide);
    CHECK(rounding < 0.25);
    // tp and cp change bf16's sums a little, and values then round to other codes. Such a run is
    // another draw of the same error.
    CHECK(gap_by_tensor(run, wide) < 1.25 * gap_by_tensor(one, wide));
    // Under quick LoRA two tensors outweigh the rest, so `gap` varies by half between draws. With
    // attention in bf16, the single rank's draw is too small to serve as the measure.
    if (!(job.lora && job.lora->quick && attention_in_bf16))
      CHECK(gap(run, wide) < 1.25 * rounding);
    if (layout.mesh.tp * layout.mesh.cp == 1) CHECK(gap(run, one) < 0.1 * rounding);
  }
}

TEST_CASE("under FP8 an adapter is never rounded with its weight, nor is DPO's reference") {
  const std::vector<Variant> all = variants();
  GptJob job = std::ranges::find(all, "DPO with LoRA", &Variant::name)->job;
  job.config.intermediate = 16;
  job.bf16 = true;
  const Layout layout{.options = {.fp8 = true}};
  const Run plain = run_gpt(layout, job);
  job.lora.value().quick = true;
  CHECK(run_gpt(layout, job).same_bits_as(plain));
}

TEST_CASE("each variant in bf16 stays within 5% of one rank in fp32") {
  for (Variant& variant : variants()) {
    INFO(variant.name);
    const Run reference = run_gpt({}, variant.job);
    variant.job.bf16 = true;
    const int ep = variant.job.config.experts.count > 0 ? 2 : 1;
    check_curves(run_gpt({{.dp = 2, .tp = 2, .ep = ep}, 3}, variant.job), reference, 0.05);
  }
}

}  // namespace test::variant_layouts_test
