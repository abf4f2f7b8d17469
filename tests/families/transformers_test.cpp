// Each family against transformers: training, generation, and its folders in and out.

#include "../../examples/capabilities/own_family.hpp"
#include "support/families.hpp"
#include "support/temp_folder.hpp"

namespace test::families_transformers_test {

TEST_SUITE_BEGIN("families");

using Split = zp::Llama<zp::LlamaTensorParallel>;

Named weights_in(const std::string& folder) {
  Named weights;
  const auto body = [&](auto&, auto& engine) {
    zp::load_model(engine, folder);
    weights = all_weights(engine);
  };
  with_engine<Split>({}, {}, body, zp::read_llama_config(folder));
  return weights;
}

Named tensors_in(const std::string& path) {
  const zp::Safetensors file(path);
  Named all;
  for (const std::string& name : file.names()) {
    Floats& values = all[name] = Floats(file.shape(name));
    file.read(name, 0, values.size(), values.data());
  }
  return all;
}

TEST_CASE("each family has transformers' logits, loss, gradients and greedy tokens") {
  for (const std::string& name : family_names) {
    const FamilyCase family(name);
    family.check<zp::LlamaTensorParallel>({});
    family.check<zp::LlamaTensorParallel>({{.dp = 2, .tp = 4, .ep = 2}, 3, 2});
    family.check<zp::LlamaSequenceParallel>({{.tp = 2, .pp = 2, .cp = 2}, 2, 3});
  }
}

TEST_CASE("a family that a user registers is read and exported like the others") {
  check_mentions(error_of([] { FamilyCase("gemma"); }), {"model_type", "gemma2", "qwen3_moe"});
  outside::register_first_gemma();
  const FamilyCase gemma("gemma");
  gemma.check<zp::LlamaTensorParallel>({{.tp = 2}});
  CHECK(zp::detail::model_json(gemma.config, zp::DType::fp32, "").at("model_type") == "gemma");
  check_mentions(error_of(outside::register_first_gemma), {"gemma", "taken"});
}

TEST_CASE(
    "stacked experts, and the text part of a model with images, load as the plain folders do") {
  const std::string all = ZEROPAR_FIXTURES "/families/";
  for (const std::string other : {"mixtral/in_memory_form", "qwen3_moe/in_memory_form",
                                  "gemma3_text/in_memory_form", "gemma3_text/with_images"}) {
    CAPTURE(other);
    const std::string plain = all + other.substr(0, other.find('/'));
    CHECK(zp::read_llama_config(all + other) == zp::read_llama_config(plain));
    CHECK(same_bits(weights_in(all + other), weights_in(plain)));
  }
}

TEST_CASE("an export has the published tensors, and a config that reads back") {
  for (const std::string& name : family_names) {
    const FamilyCase family(name);
    for (const std::string& source : {family.folder, std::string(), FamilyCase("phi3").folder}) {
      INFO(name, " from ", source);
      const TempFolder folder;
      const auto body = [&](auto&, auto& engine) {
        zp::load_model(engine, family.folder);
        zp::export_model(engine, folder.path(), {.source_folder = source});
      };
      with_engine<Split>({{.tp = 4}}, {}, body, family.config);
      CHECK(zp::read_llama_config(folder.path()) == family.config);
      CHECK(zp::detail::read_json_object(folder.path() + "/config.json").at("model_type") ==
            name.c_str());
      CHECK(same_bits(tensors_in(folder.path() + "/model.safetensors"),
                      tensors_in(family.folder + "/model.safetensors")));
    }
  }
}

TEST_CASE("a model without its source's experts is exported as a family that has none") {
  const FamilyCase mixtral("mixtral");
  zp::LlamaConfig dense = mixtral.config;
  dense.experts = {};
  CHECK(zp::detail::model_json(dense, zp::DType::fp32, mixtral.folder).at("model_type") ==
        "mistral");
}

TEST_CASE("each family's adapter loads back, and merges into the same function") {
  for (const std::string& name : family_names) {
    CAPTURE(name);
    const FamilyCase family(name);
    const TempFolder adapter, merged;
    const auto loss_of = [&](auto& engine) {
      return engine.evaluate(family.batch, own_loss).loss();
    };
    float trained = 0.0F;
    const auto tune = [&](auto& rank, auto& engine) {
      zp::load_model(engine, family.folder);
      train(rank, engine, std::vector(3, family.batch), own_loss);
      const float loss = loss_of(engine);
      if (rank.index() == 0) trained = loss;
      zp::export_adapter(engine, adapter.path(), {.source_folder = family.folder});
      zp::export_model(engine, merged.path());
    };
    with_engine<Split>({{.tp = 4}, 0, 1, {.lora = zp::LoraOptions{.rank = 2}}}, {.lr = 0.01F}, tune,
                       family.config);
    CHECK(trained < 0.99F * family.loss);
    const auto reload = [&](auto&, auto& engine) {
      zp::load_model(engine, engine.lora() ? family.folder : merged.path());
      if (engine.lora()) zp::load_adapter(engine, adapter.path());
      CHECK(loss_of(engine) == doctest::Approx(trained).epsilon(1e-5));
    };
    with_engine<Split>({}, {}, reload, family.config);
    with_engine<Split>({.options = {.lora = zp::read_adapter_config(adapter.path())}}, {}, reload,
                       family.config);
    if (name != "phi3") continue;
    const Named factors = tensors_in(adapter.path() + "/adapter_model.safetensors");
    const std::string fused = "base_model.model.model.layers.0.self_attn.qkv_proj";
    CHECK(factors.at(fused + ".lora_A.weight").shape() == zp::Shape{2, 24});
    CHECK(factors.at(fused + ".lora_B.weight").shape() == zp::Shape{48, 2});
  }
}

TEST_CASE("a LoRA target that is only a part of a fused layer is refused, and not passed over") {
  const Layout layout{.options = {.lora = zp::LoraOptions{.targets = {"*.v_proj", "*.o_proj"}}}};
  check_mentions(error_of([&] {
                   with_engine<Split>(layout, {}, [](auto&, auto&) {}, FamilyCase("phi3").config);
                 }),
                 {"v_proj", "self_attn.qkv_proj"});
}

TEST_CASE("published configs leave keys out, and use the older spellings") {
  const auto read = [](const std::string& text) {
    const TempFolder folder;
    folder.write("config.json", text);
    return zp::read_llama_config(folder.path());
  };
  const zp::LlamaConfig gemma =
      read(R"({"model_type": "gemma3", "text_config": {"hidden_size": 2560,
      "num_hidden_layers": 13, "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8}}})");
  CHECK(gemma.vocabulary == 262208);
  CHECK(gemma.full_layers == std::vector<Index>{5, 11});
  CHECK(gemma.rotary(0) == zp::RotaryOptions{256, 1e4});
  CHECK(gemma.rotary(5) == zp::RotaryOptions{256, 1e6, {zp::RotaryScaling::Kind::linear, 8.0}});
  CHECK(read(R"({"model_type": "gemma2", "num_hidden_layers": 4})").full_layers ==
        std::vector<Index>{1, 3});

  const auto with = [&](const char* type, const char* extra) {
    return read(concat(R"({"vocab_size": 40000, "hidden_size": 32, "intermediate_size": 4,
        "num_hidden_layers": 4, "num_attention_heads": 8, "model_type": ")",
                       type, "\", ", extra, "}"));
  };
  const zp::LlamaConfig phi = with("phi3", R"("max_position_embeddings": 131072, "rope_scaling":
      {"type": "su", "short_factor": [1, 2], "long_factor": [3, 4]})");
  CHECK(phi.rope_scaling.gain() == doctest::Approx(1.1902380714238083));
  const zp::LlamaConfig sparse =
      with("qwen3_moe", R"("decoder_sparse_step": 2, "router_aux_loss_coef": 0.1)");
  CHECK(sparse.dense_layers == std::vector<Index>{0, 2});
  CHECK(sparse.experts.balance_weight == 0.0F);

  CHECK(with("qwen2", R"("num_key_value_heads": 8, "sliding_window": 0)").sliding_window == 0);
  CHECK(with("ministral", R"("a": 0)") == with("mistral", R"("a": 0)"));

  const auto refuses = [&](const char* type, const char* extra, const char* cause) {
    check_mentions(error_of([&] { with(type, extra); }), {"config.json", cause});
  };
  refuses("qwen3_next", R"("a": 0)", "qwen3_next");
  refuses("mixtral", R"("router_jitter_noise": 0.01)", "router_jitter_noise");
  refuses("mixtral", R"("num_experts_per_tok": 9)", "9 of 8");
  refuses("gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention");
  refuses("gemma3_text", R"("attn_logit_softcapping": 50)", "attn_logit_softcapping");
  refuses("gemma2", R"("layer_types": ["full_attention"])", "each of the 4 layers");
  refuses("gemma2", R"("hidden_activation": "relu")", "hidden_activation");
  refuses("qwen3", R"("rope_scaling": {"rope_type": "dynamic", "factor": 2})", "dynamic");
  refuses("phi3",
          R"("rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]})",
          "needs 2 short and long");
  refuses("phi3", R"("vocab_size": 9)", "pad_token_id");
  refuses("gemma3", R"("a": 0)", "text_config");
}

}  // namespace test::families_transformers_test
