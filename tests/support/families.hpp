#pragma once

// The tiny folder of each family, and what transformers computed from it: see
// tests/fixtures/make_family_fixtures.py.

#include "support/runs.hpp"
#include "zeropar/zeropar.hpp"

namespace test {

inline const std::vector<std::string> family_names{"llama",     "mistral",     "qwen2", "qwen3",
                                                   "gemma2",    "gemma3_text", "phi3",  "mixtral",
                                                   "qwen3_moe", "olmo2"};

inline constexpr auto own_loss = [](auto& llama, auto& micro) {
  return llama.loss(micro.x, micro.y, micro.mask, {.chunk_rows = 24});
};

struct FamilyCase {
  explicit FamilyCase(const std::string& name)
      : folder(ZEROPAR_FIXTURES "/families/" + name), config(zp::read_llama_config(folder)) {
    const zp::Safetensors file(folder + "/reference.safetensors");
    const auto read = [&](const char* key) {
      Floats values(file.shape(key));
      file.read(key, 0, values.size(), values.data());
      return values;
    };
    const auto ids = [&](const char* key) {
      const Floats values = read(key);
      Tokens tokens(values.shape());
      for (Index i = 0; i < values.size(); ++i) tokens[i] = static_cast<zp::Token>(values[i]);
      return tokens;
    };
    batch = {ids("tokens"), ids("labels"), Floats(file.shape("tokens"))};
    std::ranges::fill(batch.mask, 1.0F);
    loss = read("loss")[0];
    logits = read("logits");
    continued = ids("continued");
  }

  /// The rows of the batch that `continued` follows.
  zp::TokenRows prompts() const {
    zp::TokenRows rows;
    for (Index r = 0; r < batch.x.shape()[0]; ++r)
      rows.emplace_back(batch.x.data() + (16 * r), batch.x.data() + (16 * r) + 9);
    return rows;
  }

  /// Compares one step and a greedy continuation with those of transformers.
  template <class Plan, class B = zp::Cpu>
  void check(Layout layout) const {
    INFO(folder, " on ", layout.name());
    if (config.experts.count == 0) layout.mesh.ep = 1;
    const auto body = [&](auto& rank, auto& engine) {
      zp::load_model(engine, folder + "/gradients");
      const Named gradients = all_weights(engine);
      zp::load_model(engine, folder);
      const auto made = zp::generate(engine, prompts(), {.max_new_tokens = 6});
      for (Index r = 0; r < std::ssize(made); ++r)
        CHECK(std::ranges::equal(made[zp::detail::to_size(r)].tokens, continued.rows({r, r + 1})));
      const Floats found =
          engine.predict(batch, [](auto& llama, auto& all) { return llama(all.x); });
      CHECK(distance(found, logits) <= 1e-5 * norm(logits));
      const Run run = train(rank, engine, std::vector{batch}, own_loss);
      CHECK(run.losses[0] == doctest::Approx(loss).epsilon(1e-6));
      check_gradients(run.gradients, gradients);
    };
    with_engine<zp::Llama<Plan>, zp::Fp32, B>(layout, zp::AdamW{}, body, config);
  }

  std::string folder;
  zp::LlamaConfig config;
  Text batch;
  float loss = 0.0F;
  Floats logits;
  Tokens continued;
};

}  // namespace test
