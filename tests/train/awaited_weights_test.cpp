#include "support/drawn_layouts.hpp"
#include "support/llamas.hpp"

namespace test::awaited_weights_test {

TEST_SUITE_BEGIN("train");

namespace {

constexpr auto llama_loss = [](auto& model, auto& micro) { return model.loss(micro.x, micro.y); };

}  // namespace

TEST_CASE("an engine that awaits its weights ends with the bits of one that initialised them") {
  LlamaJob job;
  job.config.layers = drawn_layers;
  job.batches.resize(1);
  const auto run = [&](const Layout& layout) {
    const auto body = [&](auto& rank, auto& engine) {
      // Every parameter of the first layers is loaded, so some stages have nothing left to fill.
      for (const auto& record : engine.parameters()) {
        if (record.name < "model.layers.5" && record.name != "lm_head.weight")
          engine.assign(record.name, random_floats(record.shape, 1));
      }
      engine.finish_loading();
      return train(rank, engine, job.batches, llama_loss);
    };
    return run_on<SplitLlama>(layout, steady_adamw, body, job.config);
  };
  for (unsigned seed = 0; seed < 6; ++seed) {
    Layout layout = draw(seed).layout;
    CAPTURE(layout.name());
    layout.options.zero.offload_paths = {};
    const Run initialised = run(layout);
    layout.options.awaits_weights = true;
    const Run awaited = run(layout);
    CHECK(same_bits(awaited.initial, initialised.initial));
    CHECK(awaited.same_bits_as(initialised));
  }
}

TEST_CASE("weights that are still awaited cannot be used or read") {
  const LlamaJob job;
  const auto body = [&](auto&, auto& engine) {
    const Text& batch = job.batches.front();
    const auto logits = [](auto& model, auto& all) { return model(all.x); };
    zp::KeyValueCache cache(4);
    const auto next = [](auto& model, auto& ids) { return model(ids); };
    for (const std::string& error : {error_of([&] { engine.step(batch, llama_loss); }),
                                     error_of([&] { engine.evaluate(batch, llama_loss); }),
                                     error_of([&] { engine.predict(batch, logits); }),
                                     error_of([&] { engine.next_logits(cache, {{1, 2}}, next); }),
                                     error_of([&] { engine.weights("model.norm.weight"); })}) {
      check_mentions(error, {"finish_loading"});
    }
    engine.finish_loading();
    CHECK(std::isfinite(engine.step(batch, llama_loss).loss()));
  };
  with_engine<SplitLlama>({.options = {.awaits_weights = true}}, steady_adamw, body, job.config);
}

}  // namespace test::awaited_weights_test
