// The promise for every family, and what windows, shared heads and grouped experts may cost.

#include "support/drawn_layouts.hpp"
#include "support/families.hpp"
#include "support/temp_folder.hpp"

namespace test::families_layouts_test {

TEST_SUITE_BEGIN("families");

using Split = zp::Llama<zp::LlamaTensorParallel>;
using Sequenced = zp::Llama<zp::LlamaSequenceParallel>;

const zp::AdamW steady{.epsilon = 1e-5F, .weight_decay = 0.1F};
const std::vector<Text> batches = with_short_documents(text_batches({5, 16}, 23, 3), 9);

const auto training = [](auto& rank, auto& engine) {
  return train(rank, engine, batches, own_loss);
};

/// A norm after a sublayer starts by giving it the size of the whole residual. Eight such layers
/// magnify fp32's rounding beyond the tolerance even between two instruction sets on one rank, so
/// these norms start with a smaller gain.
const auto damped_training = [](auto& rank, auto& engine) {
  const zp::LlamaConfig& config = engine.model().config;
  for (const zp::ParameterRecord& record : engine.parameters()) {
    if (config.norms == zp::NormPlaces::before || record.name.find(".post_") == std::string::npos)
      continue;
    Floats gains(record.shape);
    std::ranges::fill(gains, config.norm_gain == zp::NormGain::weight ? 0.05F : -0.8F);
    engine.assign(record.name, gains);
  }
  return training(rank, engine);
};

TEST_CASE("each family agrees with one rank under random layouts, with dropout and documents") {
  const unsigned count = layouts_to_draw(30);
  for (unsigned seed = 0; seed < count; ++seed) {
    const std::string& name = family_names[seed % family_names.size()];
    zp::LlamaConfig config = FamilyCase(name).config;
    config.layers = drawn_layers;
    config.init_deviation = 0.1F;
    config.attention_dropout = config.residual_dropout = 0.1F;
    Drawn drawn = draw(2000 + seed);
    Layout& layout = drawn.layout;
    if (drawn.documents) config.end_of_document = 9;
    layout.mesh.ep =
        std::gcd(layout.mesh.dp, static_cast<int>(std::max<Index>(1, config.experts.count)));
    std::string text = concat("seed ", seed, ": ", name, " on ", layout.name());
    for (const std::string& feature : drawn.features()) text += ", " + feature;
    INFO(text);
    check_agrees(drawn.sequence_parallel
                     ? run_on<Sequenced>(layout, steady, damped_training, config)
                     : run_on<Split>(layout, steady, damped_training, config),
                 run_on<Split>({.options = {.clip = 1.0F}}, steady, damped_training, config));
  }
}

TEST_CASE(
    "tp and all-to-all cp need not divide the key/value heads, in training or in a checkpoint") {
  zp::LlamaConfig config = FamilyCase("qwen3").config;
  config.heads = 12;
  config.kv_heads = 3;
  const Run reference = run_on<Split>({}, steady, training, config);
  const zp::EngineOptions by_heads{.context = zp::ContextMode::all_to_all};
  for (const Layout& layout :
       {Layout{{.tp = 2}}, Layout{{.tp = 6}}, Layout{{.tp = 2, .cp = 2}, 1, 1, by_heads}})
    check_agrees(run_on<Split>(layout, steady, training, config), reference);
  check_mentions(error_of([&] { run_on<Split>({{.tp = 8}}, steady, training, config); }),
                 {"12 heads", "tp=8"});

  const TempFolder folder;
  const auto save = [&](auto& rank, auto& engine) {
    Run run = training(rank, engine);
    zp::CheckpointSaver<zp::Cpu>(rank, folder.path(), {.background = false}).save(engine, {});
    return run;
  };
  const Run saved = run_on<Split>({{.tp = 6}}, steady, save, config);
  const auto load = [&](auto&, auto& engine) {
    zp::load_checkpoint(engine, folder.path());
    CHECK(same_bits(all_weights(engine), saved.final));
  };
  with_engine<Split>({}, steady, load, config);
  config.sliding_window = 4;
  check_mentions(error_of([&] { with_engine<Split>({}, steady, load, config); }),
                 {"sliding_window 4"});
}

template <class Plan>
struct SparseBlock {
  zp::RmsNorm norm;
  zp::SelfAttention<Plan> attention;
  zp::Experts<zp::GatedMlp<Plan>> experts;

  SparseBlock(const zp::Scope& s, Index hidden)
      : norm(s / "norm", hidden),
        attention(s / "self_attn", hidden,
                  {.heads = 4,
                   .kv_heads = 1,
                   .attention = {.head_size = 4, .window = s.block_index() % 2 == 0 ? 3 : 0},
                   .norm = zp::QueryKeyNorm::per_head}),
        experts(s / "mlp", hidden, {.count = 4, .gate = zp::Gate::softmax}, hidden, 8) {}

  auto operator()(const auto& x) const {
    const auto y = x + attention(x);
    return y + experts(norm(y));
  }
};

TEST_CASE("a user's model of the decoder's parts passes check_model, though its routing jumps") {
  using Plan = zp::Plan<zp::Rule<"*.o_proj", zp::RowWise>, zp::Rule<"*.down_proj", zp::RowWise>,
                        zp::Rule<"*_proj", zp::ColWise>>;
  const auto loss = [](const auto& model, const auto& b) {
    return zp::with_balance(zp::mse(model(b.x), b.y), b.x);
  };
  for (const Index hidden : {6, 10, 14}) {
    zp::check_model<zp::Blocks<SparseBlock<Plan>>>(
        regression_batches({4, 8, hidden}, {4, 8, hidden})[0], loss,
        {.layouts = {{{.dp = 2, .tp = 2, .ep = 2}, 3}}}, 2, hidden);
  }
}

TEST_CASE("the cache follows the window, the cap and the documents") {
  zp::LlamaConfig config = FamilyCase("gemma2").config;
  config.init_deviation = 0.3F;
  config.sliding_window = 3;
  config.end_of_document = 9;
  const auto forward = [](auto& model, const auto& tokens) { return model(tokens); };
  const auto body = [&](auto&, auto& engine) {
    const zp::TokenBatch row{batches[0].x.rows({0, 1}), batches[0].y.rows({0, 1})};
    const Floats whole = engine.predict(row, [](auto& model, auto& all) { return model(all.x); });
    const Floats by_position({16, 23}, {whole.begin(), whole.end()});
    zp::KeyValueCache cache(16);
    for (Index length = 2; length <= 16; ++length) {
      const Floats next =
          engine.next_logits(cache, {{row.x.data(), row.x.data() + length}}, forward);
      CHECK(distance(next, by_position.rows({length - 1, length})) <= 1e-5 * norm(next));
    }
  };
  with_engine<Split>({{.tp = 4}}, {}, body, config);
}

TEST_CASE("a layer of experts makes one reduction each way, and waits for the host once") {
  const FamilyCase family("mixtral");
  const auto body = [&](auto& rank, auto& engine) {
    const auto launches =
        launches_of(rank, [&] { engine.step(my_share(family.batch, rank), own_loss); });
    using Kind = zp::Collective::Kind;
    // Two in each of two blocks and directions, and one each for the table and the head.
    const Traffic sums = traffic(launches, zp::Axis::tp, Kind::all_reduce, "an activation");
    CHECK(sums.calls == 10);
    CHECK(traffic(launches, zp::Axis::dp, Kind::all_gather, "the experts' loads").calls == 2);
  };
  with_engine<Split>({{.dp = 2, .tp = 2, .ep = 2}}, {}, body, family.config);
}

TEST_CASE("the load is the busiest expert's, as a multiple of an even one, in every layout") {
  const FamilyCase family("mixtral");
  const auto body = [&](auto& rank, auto& engine) {
    // With equal logits every token takes the first two of four experts.
    for (const char* name : {"model.layers.0.mlp.gate.weight", "model.layers.1.mlp.gate.weight"})
      engine.assign(name, Floats({4, 16}));
    const zp::StepReport report = engine.step(my_share(family.batch, rank), own_loss);
    CHECK(report.averages().statistics().at("load") == doctest::Approx(2.0));
    CHECK(report.averages().statistics().at("balance") == doctest::Approx(2.0));
  };
  for (const Layout& layout :
       {Layout{}, Layout{{.dp = 2, .tp = 2, .pp = 2, .cp = 2, .ep = 2}, 3, 2}})
    with_engine<Split>(layout, {}, body, family.config);
}

TEST_CASE(
    "experts take adapters that are asked for, and only a merged export has a place for them") {
  const FamilyCase family("qwen3_moe");
  const auto body = [&](auto& rank, auto& engine) {
    zp::load_model(engine, family.folder);
    check_mentions(error_of([&] { zp::check_adapter_export(engine); }), {"experts", "merged"});
    Run run = training(rank, engine);
    run.gradients = all_gradients(engine);  // At first the second factors are zero.
    return run;
  };
  Layout layout{
      .options = {.lora = zp::LoraOptions{.rank = 2, .targets = {"*.up_proj", "*.down_proj"}}}};
  const Run reference = run_on<Split>(layout, steady, body, family.config);
  CHECK(norm(reference.gradients.at("model.layers.0.mlp.experts.3.up_proj.lora_A.weight")) > 0.0);
  layout.mesh = {.dp = 2, .tp = 2, .ep = 2};
  layout.stage = 3;
  check_agrees(run_on<Split>(layout, steady, body, family.config), reference);
}

}  // namespace test::families_layouts_test
