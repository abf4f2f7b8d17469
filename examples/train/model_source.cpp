#include "model_source.hpp"

#include <filesystem>
#include <set>
#include <stdexcept>

#include "keyed_flags.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
namespace zp = zeropar;
using zp::detail::concat;

std::optional<zp::ModelConfig> preset(const std::string& name) {
  if (name.empty() || name == "llama-tiny") {
    return zp::LlamaConfig{
        .vocabulary = 256, .hidden = 128, .intermediate = 384, .layers = 4, .heads = 4};
  }
  if (name == "llama-small") {
    return zp::LlamaConfig{
        .vocabulary = 8192, .hidden = 512, .intermediate = 2048, .layers = 2, .heads = 8};
  }
  if (name == "llama-1b") {
    return zp::LlamaConfig{.vocabulary = 128256,
                           .hidden = 2048,
                           .intermediate = 8192,
                           .layers = 16,
                           .heads = 32,
                           .kv_heads = 8,
                           .max_positions = 8192,
                           .tied_head = true};
  }
  if (name == "llama-70b") {
    return zp::LlamaConfig{.vocabulary = 128256,
                           .hidden = 8192,
                           .intermediate = 28672,
                           .layers = 80,
                           .heads = 64,
                           .kv_heads = 8,
                           .max_positions = 8192};
  }
  zp::LlamaConfig qwen3{.vocabulary = 151936,
                        .hidden = 4096,
                        .intermediate = 12288,
                        .layers = 36,
                        .heads = 32,
                        .kv_heads = 8,
                        .head_size = 128,
                        .max_positions = 40960,
                        .rope_theta = 1e6,
                        .query_key_norm = zp::QueryKeyNorm::per_head};
  if (name == "qwen3-8b") return qwen3;
  if (name == "qwen3-30b-a3b") {
    qwen3.hidden = 2048;
    qwen3.intermediate = 6144;
    qwen3.layers = 48;
    qwen3.kv_heads = 4;
    qwen3.experts = {.count = 128, .gate = zp::Gate::softmax, .top_k = 8, .balance_weight = 0.0F};
    qwen3.expert_intermediate = 768;
    return qwen3;
  }
  const zp::GptConfig gpt{.vocabulary = 256, .hidden = 128, .layers = 4, .heads = 4};
  if (name == "gpt-tiny") return gpt;
  if (name == "pangu-tiny") return gpt.as_pangu();
  return std::nullopt;
}

zp::ModelConfig model_config(const char* flag, const ModelName& named) {
  const std::string& model = named.name;
  if (!named.config.empty()) {
    const std::string origin = "the checkpoint's config of " + model;
    return zp::detail::model_config_of(zp::detail::parse_json_object(named.config, origin), origin);
  }
  if (const auto config = preset(model)) {
    if (!fs::exists(fs::path(model) / "config.json") || model.empty()) return *config;
    throw std::runtime_error(concat(flag, " ", model,
                                    " is both a preset and a model folder; write ./", model,
                                    " for the folder"));
  }
  if (!fs::is_directory(model)) {
    throw std::runtime_error(
        concat(flag, " ", model,
               " is neither a folder with a config.json nor a preset "
               "(llama-tiny, llama-small, llama-1b, llama-70b, qwen3-8b, "
               "qwen3-30b-a3b, gpt-tiny, pangu-tiny). For a model on the Hugging Face hub, "
               "first run: hf download NAME --local-dir DIR"));
  }
  if (!fs::exists(fs::path(model) / "config.json") &&
      fs::exists(fs::path(model) / "adapter_config.json")) {
    throw std::runtime_error(
        concat(flag, " ", model, " holds only an adapter; name its base model, and add --adapter ",
               model));
  }
  return zp::read_model_config(model);
}

/// Starting from random weights beside a folder's real ones would be a costly surprise.
std::shared_ptr<const zp::Safetensors> model_weights(const std::string& model, const char* cure) {
  if (preset(model)) return nullptr;
  if (zp::Safetensors::found_in(model)) return std::make_shared<zp::Safetensors>(model);
  for (const fs::directory_entry& entry : fs::directory_iterator(model)) {
    const fs::path& path = entry.path();
    const std::set<fs::path> weight_formats{".safetensors", ".pth", ".pt",     ".ckpt",
                                            ".gguf",        ".h5",  ".msgpack"};
    if (weight_formats.contains(path.extension()) ||
        path.filename().string().starts_with("pytorch_model")) {
      throw std::runtime_error(concat(
          model, " has ", path.filename().string(),
          ", but weights are read only from model.safetensors or model.safetensors.index.json; "
          "save the model with transformers' save_pretrained"));
    }
  }
  const char* tokenizer = tokenizer_in(model);
  if (tokenizer != nullptr || fs::exists(fs::path(model) / "generation_config.json")) {
    throw std::runtime_error(
        concat(model, " has ", tokenizer != nullptr ? tokenizer : "generation_config.json",
               " as a pretrained model does, but no weights; download it again", cure));
  }
  return nullptr;
}

/// All else about the experts of these families is in their config.json.
void set_balance(zp::ExpertOptions& experts, const Flags& flags) {
  if (experts.count == 0) {
    throw std::runtime_error(
        "--experts needs a model that has experts, or a GPT or a PanGu, such as --model gpt-tiny");
  }
  for (const std::string& text : flags.experts) {
    const zp::ExpertOptions asked = parse_experts(text, experts);
    experts.balance_weight = asked.balance_weight;
    if (asked != experts.resolved()) {
      throw std::runtime_error(concat("--experts ", text, ": the experts of ", flags.model.name,
                                      " are as its config defines them; only balance can be set"));
    }
  }
}

Index head_size_of(const zp::LlamaConfig& config) { return config.head_size; }
Index head_size_of(const zp::GptConfig& config) { return config.head_size(); }

Index kv_heads_of(const zp::LlamaConfig& config) { return config.kv_heads; }
Index kv_heads_of(const zp::GptConfig& config) { return config.heads; }

ModelSource open_model(zp::ModelConfig config, const std::string& name, const Flags& flags,
                       const char* prefix) {
  const bool teaches = std::string_view(prefix) == "teacher.";
  const bool replaces_teacher = teaches && flags.weights_only && flags.names("--teacher");
  const bool needs_no_weights = flags.plan || (!flags.resume.empty() && !replaces_teacher) ||
                                (flags.from_scratch && !teaches);
  const auto complete = [&](auto& c) {
    if (flags.eod) c.end_of_document = flags.eod;
    return ModelSource{
        c.resolved(),
        preset(name) ? "" : name,
        needs_no_weights
            ? nullptr
            : model_weights(name,
                            teaches ? "" : ", or pass --from-scratch to train from random weights"),
        prefix,
        c.vocabulary,
        c.hidden,
        c.heads,
        kv_heads_of(c.resolved()),
        head_size_of(c.resolved()),
        c.layers};
  };
  return std::visit(complete, config);
}

}  // namespace

const char* tokenizer_in(const std::string& folder) {
  for (const char* name : {"tokenizer.json", "tokenizer.model", "tokenizer_config.json",
                           "vocab.json", "vocab.txt", "spiece.model"}) {
    if (fs::exists(fs::path(folder) / name)) return name;
  }
  return nullptr;
}

ModelSource ModelSource::student(const Flags& flags) {
  zp::ModelConfig config = model_config("--model", flags.model);
  const auto set_dropout = [&](auto& c) {
    c.residual_dropout = static_cast<float>(flags.dropout.value_or(c.residual_dropout));
    c.attention_dropout = static_cast<float>(flags.attention_dropout.value_or(c.attention_dropout));
  };
  std::visit(set_dropout, config);
  if (auto* gpt = std::get_if<zp::GptConfig>(&config)) {
    if (gpt->classes > 0)
      throw std::runtime_error(
          concat(flags.model.name, " is a classifier, but train predicts tokens"));
    gpt->embedding_dropout = static_cast<float>(flags.dropout.value_or(gpt->embedding_dropout));
    for (const std::string& text : flags.experts) gpt->experts = parse_experts(text, gpt->experts);
  } else if (!flags.experts.empty()) {
    set_balance(std::get<zp::LlamaConfig>(config).experts, flags);
  }
  return open_model(config, flags.model.name, flags, flags.teacher.name.empty() ? "" : "student.");
}

std::optional<ModelSource> ModelSource::teacher(const Flags& flags) {
  if (flags.teacher.name.empty()) return std::nullopt;
  return open_model(model_config("--teacher", flags.teacher), flags.teacher.name, flags,
                    "teacher.");
}

ModelName ModelSource::described(const ModelName& named) const {
  ModelName stored = named;
  stored.config = boost::json::serialize(zp::detail::model_json(config, zp::DType::fp32, ""));
  if (folder.empty() || !named.config.empty()) return stored;
  stored.name = fs::weakly_canonical(fs::absolute(folder));
  stored.has_tokenizer = tokenizer_in(folder) != nullptr;
  return stored;
}

std::string ModelSource::family() const {
  if (const auto* gpt = std::get_if<zp::GptConfig>(&config))
    return gpt->top_query ? "PanGu" : "GPT";
  const std::string& name =
      zp::detail::family_for(std::get<zp::LlamaConfig>(config), nullptr).architecture;
  return name.substr(0, name.find("ForCausalLM"));
}

std::string ModelSource::block_name(Index layer) const {
  const auto* gpt = std::get_if<zp::GptConfig>(&config);
  if (gpt != nullptr && gpt->top_query && layer == layers - 1)
    return prefix + "transformer.top_query_layer.0";
  return concat(prefix, gpt != nullptr ? "transformer.h." : "model.layers.", layer);
}

Index ModelSource::room_after(Index prompt, Index wanted) const {
  const Index positions = std::visit([](const auto& c) { return c.max_positions; }, config);
  if (prompt >= positions) {
    throw std::runtime_error(concat("the prompt has ", prompt,
                                    " tokens, which leaves none of the model's ", positions,
                                    " positions for an answer"));
  }
  return std::min(wanted, positions - prompt);
}

void ModelSource::check_length(Index length, std::vector<std::string>& warnings) const {
  const auto* llama = std::get_if<zp::LlamaConfig>(&config);
  const Index positions = std::visit([](const auto& c) { return c.max_positions; }, config);
  if (length <= positions) return;
  const std::string excess =
      concat("--seq ", length, " exceeds the ", prefix == "teacher." ? "teacher" : "model", "'s ");
  if (llama == nullptr || llama->learned_positions)
    throw std::runtime_error(concat(excess, "table of ", positions, " positions"));
  warnings.push_back(concat(excess, positions, " positions"));
}

}  // namespace train
