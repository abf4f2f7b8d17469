// own_family GPT2_FOLDER OUTPUT_FOLDER: a family of the user's own learns with Muon in FP8, with
// its state on a disk. It uses only the second folder.

#include <cmath>
#include <filesystem>
#include <fstream>
#include <source_location>
#include <stdexcept>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;
namespace keys = zp::config_keys;
using Config = zp::LlamaConfig;

void require(bool holds, std::source_location at = std::source_location::current()) {
  if (!holds) throw std::runtime_error("line " + std::to_string(at.line()) + " does not hold");
}

Config read_config(const std::string& folder, const std::string& own_keys) {
  std::filesystem::create_directories(folder);
  std::ofstream(folder + "/config.json")
      << R"({"vocab_size": 16, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2,
             "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, )"
      << own_keys << '}';
  return zp::read_llama_config(folder);
}

void register_own_family() {
  const zp::ConfigKey sandwich{
      .name = "sandwich",
      .read =
          [](const zp::ConfigJson& json, const char* name, Config& config) {
            if (json.flag(name)) config.norms = zp::NormPlaces::around;
          },
      .write =
          [](const Config& config, const char* name, boost::json::object& json) {
            json[name] = config.norms == zp::NormPlaces::around;
          }};
  zp::register_family(zp::Family{
      .model_type = "own",
      .architecture = "OwnForCausalLM",
      .defaults = {.full_layers = {1},
                   .norm_gain = zp::NormGain::one_plus_weight,
                   .query_key_norm = zp::QueryKeyNorm::whole,
                   .scales_embeddings = true,
                   .dense_layers = {0}},
      .keys = {keys::size<&Config::expert_intermediate>("expert_size"),
               keys::positive<&Config::logit_cap>("logit_cap"),
               keys::optional<&Config::sliding_window>("window"),
               keys::rate<&Config::residual_dropout>("dropout"),
               keys::flag<&Config::qkv_bias>("qkv_bias"), keys::activation("hidden_act"),
               keys::rotary(), keys::routing("num_experts"), keys::renormalizes("norm_topk_prob"),
               keys::refused("bidirectional"), sandwich},
      .spelling = zp::Spelling{.renamings = {zp::Renaming{".gate_proj.", ".w1."}}},
      .container = zp::Container{.model_type = "own_vision", .config_key = "text_config"}});
}

int main(int /*argc*/, char** argv) {
  const std::string out = argv[2];
  std::filesystem::remove_all(out);
  std::filesystem::create_directories(out + "/state");

  require(read_config(out + "/qwen3", R"("model_type": "qwen3")").query_key_norm ==
          zp::QueryKeyNorm::per_head);
  require(read_config(out + "/olmo2", R"("model_type": "olmo2")").norms == zp::NormPlaces::after);
  const Config phi = read_config(out + "/phi3", R"("model_type": "phi3", "pad_token_id": 0,
      "original_max_position_embeddings": 4, "max_position_embeddings": 16,
      "rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [4, 4, 4, 4]})");
  const std::vector<float> fours(4, 4.0F);
  zp::RotaryScaling by_hand = phi.rope_scaling;
  by_hand.long_factors = zp::PairFactors(fours);
  require(phi.fused_projections && by_hand.kind == zp::RotaryScaling::Kind::longrope &&
          zp::to_string(by_hand) == zp::to_string(phi.rope_scaling));

  register_own_family();
  const Config config = read_config(out + "/own", R"("model_type": "own", "sandwich": true,
      "expert_size": 16, "logit_cap": 30, "window": 2, "dropout": 0, "qkv_bias": true,
      "hidden_act": "gelu_pytorch_tanh", "num_experts": 2, "num_experts_per_tok": 1,
      "norm_topk_prob": false,
      "rope_scaling": {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 4})");
  require(config.norms == zp::NormPlaces::around && config.activation == zp::Activation::gelu &&
          config.sliding_window == 2 && config.experts.gate == zp::Gate::softmax &&
          !config.experts.renormalizes &&
          config.rope_scaling.kind == zp::RotaryScaling::Kind::yarn);

  zp::TokenBatch all{zp::HostTensor<zp::Token>({2, 4}), zp::HostTensor<zp::Token>({2, 4})};
  for (int i = 0; i < all.x.size(); ++i) all.y[i] = (all.x[i] = i) + 1;
  const auto loss = [](auto& model, auto& micro) { return model.loss(micro.x, micro.y); };

  using Policy = zp::Policy<zp::Zero<3>, zp::Fp8, zp::Bf16Moments, zp::OffloadOptimizer,
                            zp::OffloadGradients, zp::OffloadParameters>;
  const zp::Muon muon{.momentum = 0.9F,
                      .steps = 3,
                      .scaling = zp::Muon::Scaling::match_rms_adamw,
                      .groups = {{.pattern = "*.down_proj.*", .rule = zp::GroupRule::adamw}},
                      .matrices = zp::is_block_matrix};
  const std::string state = out + "/state";
  const zp::EngineOptions options{
      .zero = {.offload_paths =
                   zp::OffloadPaths{.optimizer = state, .parameters = state, .gradients = state}},
      .lr_schedule =
          zp::WarmupStableDecay{.lr = 0.03, .warmup_steps = 1, .decay_steps = 2, .total_steps = 8}};
  const zp::LaunchOptions launching{
      .threads = 1, .attention = zp::AttentionKernels::builtin, .ignores_launcher = true};

  zp::launch<zp::Cpu>({.dp = 2}, launching, [&](auto& rank) {
    require(!rank.describe_transport().empty() && !rank.is_attached());
    auto engine = zp::parallelize<Policy, zp::Llama<>>(rank, muon, options, config);
    const zp::TokenBatch mine = zp::own_rows(rank, all);
    const float before = engine.evaluate(mine, loss).loss();
    for (int step = 0; step < 7; ++step) engine.step(mine, loss);
    require(std::abs(engine.step(mine, loss).lr() - 0.015F) < 1e-6F);
    const float after = engine.evaluate(mine, loss).loss();
    require(after < 0.5F * before);

    zp::export_model(engine, out + "/trained", {.source_folder = out + "/own"});
    auto fresh =
        zp::parallelize<Policy, zp::Llama<>>(rank, muon, zp::EngineOptions{.awaits_weights = true},
                                             zp::read_llama_config(out + "/trained"));
    zp::load_model(fresh, out + "/trained");
    fresh.finish_loading();
    require(std::abs(fresh.evaluate(mine, loss).loss() - after) < 0.01F * after);
  });
  require(zp::Safetensors(out + "/trained").shape("model.layers.0.mlp.w1.weight") ==
          zp::Shape{32, 16});
}
