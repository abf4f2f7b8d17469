#include "support/speech.hpp"
#include "support/gpts.hpp"

namespace test::speech_test {

TEST_SUITE_BEGIN("variants");

namespace {

Run run_speech(const Layout& layout, const std::function<void(Speech&)>& change = [](Speech&) {}) {
  const GptReference r("speech");
  Speech batch{r.all.at("frames"), r.ids("frame_mask"), r.ids("tokens"), r.ids("mask"),
               r.ids("labels")};
  change(batch);
  zp::GptConfig config = zp::read_gpt_config(gpt_fixture("gpt2"));
  config.residual_dropout = 0.5F;  // which a frozen model must leave off
  const auto body = [&](auto& rank, auto& engine) {
    zp::load_model(engine, config, gpt_fixture("gpt2"), "llm.");
    r.assign_starts(engine);
    return train(rank, engine, std::vector{batch}, speech_loss);
  };
  return run_on<SpeechModel>(layout, {}, body, config);
}

}  // namespace

TEST_CASE("an adaptor trains through a frozen model on padded rows, as with transformers") {
  for (const Layout& layout : fixture_layouts()) {
    INFO(layout.name());
    GptReference("speech").check(run_speech(layout));
  }
}

TEST_CASE("a hole in a mask, too few frames and a stray id are named") {
  const auto error_with = [](const std::function<void(Speech&)>& change) {
    return error_of([&] { run_speech({}, change); });
  };
  check_mentions(error_with([](Speech& batch) { batch.mask[20] = 0; }),
                 {"row 2", "between its tokens"});
  check_mentions(error_with([](Speech& batch) { batch.tokens[0] = 19; }), {"token id 19"});
  check_mentions(error_with([](Speech& batch) {
                   batch.frames = Floats({5, 3, 4});
                   batch.frame_mask = Tokens({5, 3});
                 }),
                 {"4 placeholders", "3 frames"});
}

TEST_CASE("a Llama's padded rows give the logits of those rows alone, with documents too") {
  const zp::LlamaConfig config{.vocabulary = 11,
                               .hidden = 8,
                               .intermediate = 4,
                               .layers = 2,
                               .heads = 2,
                               .init_deviation = 0.3F,
                               .end_of_document = 9};
  const auto body = [&](auto&, auto& engine) {
    const zp::TokenBatch padded{{{1, 7}, {5, 5, 1, 9, 2, 3, 5}}, {{1, 7}, {0, 0, 1, 1, 1, 1, 0}}};
    const Floats all = engine.predict(padded, [](auto& llama, auto& batch) {
      return llama.from_embeddings(llama.embed(batch.x), zp::documents(batch.x, 9, batch.y));
    });
    const Tokens row({1, 4}, {1, 9, 2, 3});
    const Floats alone = engine.predict(zp::TokenBatch{row, row},
                                        [](auto& llama, auto& batch) { return llama(batch.x); });
    CHECK(distance({{1, 4, 11}, {all.begin() + 22, all.begin() + 66}}, alone) <=
          1e-5 * norm(alone));
  };
  with_engine<zp::Llama<>>({}, {}, body, config);
}

}  // namespace test::speech_test
