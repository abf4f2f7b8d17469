// Files: a DeepSpeed config, overrides of it with one on each line, transformers' config.json, and
// more overrides as pairs of bytes.

#include <sstream>

#include "fuzz/target.hpp"
#include "zeropar/huggingface/model_config.hpp"
#include "zeropar/train/deepspeed.hpp"

namespace fuzz {
namespace {

namespace ds = zp::deepspeed;

/// Values of the type, with those at its limits.
std::vector<std::string> values_of(const zp::detail::ds::Type& type) {
  using enum zp::detail::ds::Kind;
  if (type.kind == dtype) return {"fp32", "bf16", "fp16"};
  if (type.kind == betas) return {"[0,0]", "[0.5,0.999999999999]"};
  if (type.kind == block) return {"{}"};
  if (type.kind == flag || type.kind == feature) return {"true", "false"};
  if (type.kind != choice) {
    return {
        concat(type.low), concat(type.high), "1", "2", "3", type.kind == number ? "1e-50" : "4"};
  }
  std::vector<std::string> all;
  std::istringstream choices{std::string(type.choices)};
  for (std::string word; std::getline(choices >> std::ws, word, ',');) all.push_back(word);
  return all;
}

/// Each pair picks a key and a value. Mutated text is rarely valid enough to get far into
/// `resolve`.
std::string picked_overrides(std::string_view picks) {
  const auto keys = zp::detail::ds::all_keys();
  expect(keys.size() <= 256, "a byte to reach every key");
  std::string lines;
  for (std::size_t i = 0; i + 1 < picks.size(); i += 2) {
    const auto& key = keys[static_cast<std::uint8_t>(picks[i]) % keys.size()];
    std::vector<std::string> values = values_of(key.type);
    values.insert(values.end(), {"auto", "null"});
    const std::string& value = values[static_cast<std::uint8_t>(picks[i + 1]) % values.size()];
    lines += concat(key.path, '=', value, '\n');
  }
  return lines;
}

void read_deepspeed(const std::string& file, const std::string& overrides) {
  ds::Config config = file.empty() ? ds::Config() : ds::Config::read(put("ds.json", file));
  std::istringstream lines(overrides);
  for (std::string line; std::getline(lines, line);) config.assign(line);

  ds::Caller caller{.total_steps = 100};
  if (overrides.size() % 2 == 1) {
    caller.mesh.dp = caller.mesh.pp = 2;
    caller.hidden_size = 64;
    caller.steps_of_data = [](Index batch) { return 1000 / batch; };
    caller.warmup_ratio = 0.1;
    caller.precision = zp::DType::fp16;
  }
  const std::string printed = ds::resolve(config, caller).json;
  try {
    const std::string again = ds::resolve(ds::Config::parse(printed), caller).json;
    if (again != printed) throw std::logic_error(concat(printed, "resolves to ", again));
  } catch (const zp::Error& error) {
    throw std::logic_error(concat(printed, "is refused: ", error.what()));
  }
}

void read_transformers(const std::string& file) {
  put("config.json", file);
  const zp::ModelConfig config = zp::read_model_config(folder().path());
  if (const auto* llama = std::get_if<zp::LlamaConfig>(&config))
    expect(llama->heads % llama->kv_heads == 0 && llama->head_size > 0, "usable heads");
  zp::detail::json_lines(zp::detail::model_json(config, zp::DType::bf16, folder().path()));
}

}  // namespace

void read_input(std::string_view input) {
  const std::string deepspeed = next_file(input);
  std::string overrides = next_file(input);
  const std::string transformers = next_file(input);
  if (!transformers.empty()) read_transformers(transformers);
  overrides.insert(0, picked_overrides(input));
  if (!deepspeed.empty() || !overrides.empty()) read_deepspeed(deepspeed, overrides);
}

std::vector<std::string> seeds() {
  std::vector<std::string> all{
      joined({"", "", ""}) + "\1\3\2\3\3\2",
      joined({"", "", R"({"model_type":"pangu","n_embd":8,"n_head":2,"num_experts":4,
          "moe_gate":"switch","moe_capacity":1.5,"eod_token_id":9,"attn_pdrop":0,
          "architectures":["GPT2ForSequenceClassification"],"id2label":{"0":"a"}})"}),
      joined({"{}", "zero_optimization.stage=3", ""}) + "\1\3\2\3\3\2",
      R"({"train_batch_size":8,"fp16":{"enabled":"auto","loss_scale":0,"hysteresis":2}})",
      "{ # Hjson\n bf16: {enabled: True}\n 'zero_optimization': 1 /* old */, steps_per_print: 2}",
      R"({"zero_optimization":{"stage":3,"offload_optimizer":{"device":"cpu"},
          "offload_param":{"device":"cpu","pin_memory":true},"reduce_bucket_size":5e8}})",
      R"({"optimizer":{"type":"Adam","params":{"lr":0.001,"betas":[0.8,0.9]}},
          "scheduler":{"type":"WarmupDecayLR","params":{"warmup_num_steps":"auto"}}})",
      joined({R"({"amp":{"enabled":true},"flops_profiler":{"enabled":false}})",
              "optimizer.type=Lamb\nscheduler.type=WarmupCosineLR"}),
      joined({"", "optimizer={type:'SGD',params:{momentum:0.9}}\nscheduler.type=LinearWarmup"})};
  for (const char* model : {"llama_biased", "llama_extended", "llama_tied", "qwen2",
                            "families/qwen3", "families/gemma2", "families/gemma3_text/with_images",
                            "families/phi3", "families/mixtral", "families/qwen3_moe"}) {
    const auto json =
        zp::detail::read_json_object(concat(ZEROPAR_FIXTURES "/", model, "/config.json"));
    all.push_back(joined({"", "", boost::json::serialize(json)}));
  }
  return all;
}

std::vector<std::string> words() {
  std::vector<std::string> all{"auto",
                               "None",
                               "bf16",
                               "fp16",
                               "mistral",
                               "linear",
                               "llama3",
                               "sliding_attention",
                               "\"rope_scaling\":",
                               "\"is_causal\":"};
  const auto add_key = [&](std::string_view path) {
    all.push_back(concat('"', zp::detail::ds::name_of(path), "\":"));
    if (path.size() <= 60) all.push_back(concat('\n', path, "=1"));  // libFuzzer's longest is 64
  };
  for (const zp::detail::ds::Key& key : zp::detail::ds::all_keys()) {
    add_key(key.path);
    if (!key.type.choices.empty()) std::ranges::copy(values_of(key.type), std::back_inserter(all));
  }
  for (const auto& old : zp::detail::ds::old_names) add_key(old.path);
  return with_json_words(all);
}

}  // namespace fuzz
