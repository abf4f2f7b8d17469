// Against what transformers and PyTorch computed; tests/fixtures/make_fixtures.py has their side.

#include "support/cpu.hpp"
#include "support/temp_folder.hpp"
#include "zeropar/zeropar.hpp"

namespace test::transformers_test {

using Split = zp::Llama<zp::LlamaTensorParallel>;

TEST_SUITE_BEGIN("models");

namespace {

std::string fixture(const std::string& name) { return ZEROPAR_FIXTURES "/" + name; }

struct Reference {
  explicit Reference(const std::string& folder) {
    const zp::Safetensors file(folder + "/reference.safetensors");
    Named all;
    for (const std::string& name : file.names()) {
      Floats& values = all[name] = Floats(file.shape(name));
      file.read(name, 0, values.size(), values.data());
      if (name.starts_with("gradient.")) run.gradients[name.substr(9)] = values;
      if (name.starts_with("final.")) run.final[name.substr(6)] = values;
    }
    run.losses.assign(all["losses"].begin(), all["losses"].end());
    run.norms.assign(all["norms"].begin(), all["norms"].end());
    logits = all["logits"];
    const zp::Shape shape{all["mask"].shape()[1], all["mask"].shape()[2]};
    for (Index step = 0; step < all["mask"].shape()[0]; ++step) {
      Text& batch = batches.emplace_back(Text{Tokens(shape), Tokens(shape), Floats(shape)});
      for (Index i = 0, at = step * shape.elements(); i < shape.elements(); ++i, ++at) {
        batch.x[i] = static_cast<zp::Token>(all["tokens"][at]);
        batch.y[i] = static_cast<zp::Token>(all["labels"][at]);
        batch.mask[i] = all["mask"][at];
      }
    }
  }

  Run run;
  Floats logits;
  std::vector<Text> batches;
};

void check_fixture(const std::string& name, const zp::AdamW& optimizer,
                   const zp::EngineOptions& options, int cp = 1) {
  const Reference reference(fixture(name));
  const auto body = [&](auto& rank, auto& engine) {
    zp::load_model(engine, fixture(name));
    const Floats logits =
        engine.predict(reference.batches[0], [](auto& llama, auto& all) { return llama(all.x); });
    CHECK(distance(logits, reference.logits) <= 1e-5 * norm(reference.logits));
    return train(rank, engine, reference.batches, text_loss);
  };
  for (const Layout& layout :
       {Layout{{}, 0, 1, options}, Layout{{.dp = 2, .tp = 2}, 3, 2, options},
        Layout{{.dp = 3, .tp = 4}, 1, 1, options}, Layout{{.dp = 4}, 2, 3, options},
        Layout{{2, 2, 2, cp}, 3, 2, options}}) {
    INFO(layout.name());
    const Run run = run_on<Split>(layout, optimizer, body, zp::read_llama_config(fixture(name)));
    check_agrees(run, reference.run);
    check_updates(run, reference.run);
  }
}

constexpr const char* sizes =
    R"("model_type": "llama", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 4,
                                 "num_hidden_layers": 1, "num_attention_heads": 2)";

zp::LlamaConfig read_config(const std::string& text) {
  const TempFolder folder;
  folder.write("config.json", text);
  return zp::read_llama_config(folder.path());
}

std::string safetensors_of(const Named& tensors) {
  std::string header, data;
  for (const auto& [name, values] : tensors) {
    const std::size_t begin = data.size();
    data.append(reinterpret_cast<const char*>(values.data()),
                zp::detail::to_size(4 * values.size()));
    header += concat(header.empty() ? "{" : ",", '"', name, R"(":{"dtype":"F32","shape":)",
                     values.shape(), R"(,"data_offsets":[)", begin, ",", data.size(), "]}");
  }
  const std::uint64_t length = (header += "}").size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string config_error(const std::string& extra) {
  return error_of([&] { read_config(concat("{", sizes, ", ", extra, "}")); });
}

}  // namespace

TEST_CASE("grouped heads, biases and llama3 positions agree with transformers") {
  check_fixture("llama_biased", {.weight_decay = 0.1F}, {.clip = 1.0F});
}

TEST_CASE(
    "a tied head in indexed bf16 files, with groups and a frozen layer, agrees with transformers") {
  check_fixture("llama_tied", {.weight_decay = 0.1F, .groups = {{"*.mlp.*", 3.0F, 0.5F}}},
                {.clip = 1.0F, .frozen = {"model.layers.0.self_attn.*"}});
}

TEST_CASE("learned positions and a global layer agree with PyTorch, on all four axes") {
  check_fixture("llama_extended", {.weight_decay = 0.1F}, {.clip = 1.0F}, 2);
}

TEST_CASE("a Qwen2 folder agrees with transformers") {
  check_fixture("qwen2", {.weight_decay = 0.1F}, {.clip = 1.0F});
}

TEST_CASE("Qwen2 and Mistral have the biases, windows and defaults that transformers gives them") {
  const auto read = [](const char* type, const char* extra) {
    return read_config(concat("{", sizes, R"(, "num_key_value_heads": null, "model_type": ")", type,
                              "\", ", extra, "}"));
  };
  const zp::LlamaConfig mistral = read("mistral", R"("attention_bias": true)");
  CHECK_FALSE((mistral.attention_bias || mistral.qkv_bias));
  CHECK(mistral.kv_heads == 2);
  CHECK(mistral.max_positions == 131072);
  CHECK(mistral.sliding_window == 4096);
  CHECK(read("mistral", R"("sliding_window": null)").sliding_window == 0);
  CHECK(read("llama", R"("sliding_window": 4)").sliding_window == 0);
  check_mentions(config_error(R"("model_type": "mistral")"), {"8 key/value"});

  const auto qwen2_window = [&](const char* extra) { return read("qwen2", extra).sliding_window; };
  CHECK(qwen2_window(R"("sliding_window": 4, "max_window_layers": 0)") == 0);
  CHECK(qwen2_window(R"("use_sliding_window": true, "max_window_layers": 1)") == 0);
  CHECK(qwen2_window(R"("use_sliding_window": true, "max_window_layers": 0)") == 4096);
  CHECK(qwen2_window(R"("use_sliding_window": true, "layer_types": ["sliding_attention"])") ==
        4096);
  check_mentions(error_of([&] { qwen2_window(R"("layer_types": ["chunked_attention"])"); }),
                 {"layer_types", "chunked_attention"});
}

TEST_CASE("weights that do not fit the config are named, and nothing is loaded") {
  const auto refusal = [&](void (*change)(zp::LlamaConfig&)) {
    zp::LlamaConfig config = zp::read_llama_config(fixture("llama_biased"));
    change(config);
    std::string message;
    const auto body = [&](auto&, auto& engine) {
      const Named before = all_weights(engine);
      message = error_of([&] { zp::load_model(engine, fixture("llama_biased")); });
      CHECK(same_bits(all_weights(engine), before));
    };
    with_engine<Split>({}, {}, body, config);
    return message;
  };
  check_mentions(refusal([](auto& c) { c.layers = 3; }),
                 {"llama_biased", "no tensor named model.layers.2."});
  check_mentions(refusal([](auto& c) { c.tied_head = true; }), {"lm_head.weight differs"});
  check_mentions(refusal([](auto& c) { c.mlp_bias = false; }),
                 {"mlp.down_proj.bias", "does not have"});
  check_mentions(refusal([](auto& c) { c.intermediate = 28; }),
                 {"gate_proj.weight", "[28, 24]", "[27, 24]"});
}

TEST_CASE("config.json is read with defaults, in either spelling, and as editors save it") {
  const zp::LlamaConfig plain = read_config(concat("{", sizes, R"(, "head_dim": null})"));
  CHECK(plain.kv_heads == 2);
  CHECK(plain.head_size == 4);
  CHECK(plain.rope_theta == 10000.0);
  const zp::LlamaConfig old = read_config(concat(
      "\xEF\xBB\xBF{\r\n// by hand\r\n", sizes,
      R"(, "num_key_value_heads": 1.0, "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2},})"));
  CHECK(old.kv_heads == 1);
  CHECK(old.rope_theta == 5e5);
  CHECK(old.rope_scaling == zp::RotaryScaling{zp::RotaryScaling::Kind::linear, 2.0});
}

TEST_CASE("rotary settings have the defaults and the precedence that transformers gives them") {
  const auto read = [](const auto&... extra) {
    return read_config(concat("{", sizes, ", ", extra..., "}"));
  };
  const char* newer =
      R"("rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 500})";
  const zp::LlamaConfig both = read(newer, R"(, "rope_scaling": {"type": "linear", "factor": 2})");
  CHECK(both.rope_scaling.factor == 2.0);
  CHECK(both.rope_theta == 10000.0);
  CHECK(read(newer, R"(, "rope_scaling": {}, "rope_theta": 7)").rope_theta == 500.0);

  const char* llama3 = R"("max_position_embeddings": 300, "rope_scaling": {"rope_type": "llama3",
                          "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4)";
  const char* original = R"(, "original_max_position_embeddings": )";
  CHECK(read(llama3, "}").rope_scaling.original_context == 300);
  CHECK(read(llama3, original, "100}").rope_scaling.original_context == 100);
  CHECK(read(llama3, original, "100}", original, "50").rope_scaling.original_context == 50);
}

TEST_CASE("a tied head may be stored under either name or both, but both must be the same") {
  const zp::LlamaConfig config = zp::read_llama_config(fixture("llama_tied"));
  const zp::Safetensors original(fixture("llama_tied"));
  const std::string table = "model.embed_tokens.weight", head = "lm_head.weight";
  Named stored;
  for (const std::string& name : original.names()) {
    Floats& values = stored[name] = Floats(original.shape(name));
    original.read(name, 0, values.size(), values.data());
  }
  const auto load = [&] {
    const TempFolder folder;
    folder.write("model.safetensors", safetensors_of(stored));
    Floats loaded;
    const auto body = [&](auto&, auto& engine) {
      zp::load_model(engine, folder.path());
      loaded = engine.weights(table);
    };
    with_engine<Split>({}, {}, body, config);
    return loaded;
  };
  stored[head] = stored[table];
  CHECK(same_bits(load(), stored[head]));
  stored[table][0] += 1.0F;
  check_mentions(error_of(load), {"lm_head.weight differs"});
  stored.erase(table);
  CHECK(same_bits(load(), stored[head]));
}

TEST_CASE("a classifier whose loss in transformers is no cross-entropy opens, but has no loss") {
  const auto refusal = [](const char* extra) {
    const TempFolder folder;
    folder.write(
        "config.json",
        concat(R"({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"], )",
               R"("vocab_size": 4, "n_embd": 4, "n_head": 1, "n_layer": 1, )", extra, "}"));
    const auto body = [](auto&, auto& engine) {
      engine.evaluate(zp::TokenBatch{Tokens({1, 2}), Tokens({1})},
                      [](auto& model, auto& micro) { return model.loss(micro.x, micro.y); });
    };
    const zp::GptConfig config = zp::read_gpt_config(folder.path());
    return error_of([&] { with_engine<zp::GptClassifier<>>({}, {}, body, config); });
  };
  CHECK(refusal(R"("problem_type": "single_label_classification")").empty());
  check_mentions(refusal(R"("problem_type": "regression")"), {"problem_type", "regression"});
  check_mentions(refusal(R"("problem_type": "multi_label_classification")"), {"problem_type"});
  check_mentions(refusal(R"("num_labels": 1)"), {"one label"});
  check_mentions(refusal(R"("id2label": {"0": "score"})"), {"one label"});
}

TEST_CASE("a config.json that is wrong, or of a model that would be misread, is refused by key") {
  check_mentions(config_error(R"("model_type": "gpt2")"), {"config.json", "model_type", "gpt2"});
  check_mentions(config_error(R"("hidden_act": "gelu")"), {"hidden_act", "gelu"});
  check_mentions(config_error(R"("partial_rotary_factor": 0.5)"), {"partial_rotary_factor"});
  check_mentions(config_error(R"("is_causal": false)"), {"is_causal"});
  check_mentions(config_error(R"("attention_dropout": 1)"), {"attention_dropout", "below 1"});
  check_mentions(config_error(R"("rope_scaling": {"rope_type": "dynamic"})"),
                 {"rope_scaling", "dynamic"});
  check_mentions(config_error(R"("head_dim": 2.5)"), {"head_dim", "integer"});
  check_mentions(config_error(R"("head_dim": 1e18)"), {"head_dim", "16777216"});
  check_mentions(config_error(R"("mlp_bias": 3)"), {"mlp_bias", "true or false"});
  check_mentions(config_error(R"("num_key_value_heads": 3)"),
                 {"config.json", "2 heads", "3 key/value"});
  check_mentions(config_error("oops"), {"config.json", "line 2"});
  check_mentions(config_error("\"a\": " + std::string(100000, '[')), {"limit of 32"});
  check_mentions(error_of([] { read_config("{}"); }), {"model_type", "missing"});
  check_mentions(error_of([] { read_config(R"({"model_type": "llama"})"); }),
                 {"vocab_size", "missing"});
  check_mentions(config_error(R"("rope_parameters": {"full_attention": {"rope_theta": 5}})"),
                 {"rope_parameters", "all types of layer"});
  check_mentions(error_of([] { read_config(concat("{", sizes)); }), {"config.json", "truncated"});
  check_mentions(error_of([] { read_config(""); }), {"config.json is empty"});
}

}  // namespace test::transformers_test
