// The promise itself: random layouts against one rank. ZEROPAR_LAYOUTS sets how many are drawn.

#include <set>

#include "support/drawn_layouts.hpp"
#include "support/llamas.hpp"

namespace test::layouts_test {

TEST_SUITE_BEGIN("layouts");

TEST_CASE("random layouts agree with one rank in loss, norm and every gradient, with dropout on") {
  const unsigned count = layouts_to_draw(48);
  LlamaJob job{.batches = text_batches({7, 8}, 23, 5)};
  job.config.layers = drawn_layers;
  job.config.init_deviation = 0.1F;
  job.batches = with_short_documents(job.batches, 9);
  const auto choose_documents = [&](bool documents) {
    job.config.end_of_document = documents ? std::optional<zp::Token>(9) : std::nullopt;
  };
  const Run whole = run_llama({.options = {.clip = 1.0F}}, job);
  choose_documents(true);
  const Run packed = run_llama({.options = {.clip = 1.0F}}, job);
  std::set<std::string> covered;
  for (unsigned seed = 0; seed < count; ++seed) {
    const Drawn drawn = draw(seed);
    std::string name = concat("seed ", seed, ": ", drawn.layout.name());
    for (const std::string& feature : drawn.features()) {
      name += ", " + feature;
      covered.insert(feature);
    }
    INFO(name);
    job.sequence_parallel = drawn.sequence_parallel;
    choose_documents(drawn.documents);
    check_agrees(run_llama(drawn.layout, job), drawn.documents ? packed : whole);
  }
  // Four regions, four stages with and without a pipeline, four schedules, three pairs, and
  // documents with no cp, with both kinds, and in a pipeline.
  if (count >= 48) CHECK(covered.size() == 4 + 8 + 4 + 6 + 4);
}

TEST_CASE("bf16 on all four axes stays within 5% of one rank in fp32") {
  LlamaJob job;
  const Run reference = run_llama({}, job);
  job.bf16 = job.sequence_parallel = true;
  for (const zp::ContextMode mode : {zp::ContextMode::ring, zp::ContextMode::all_to_all}) {
    const zp::EngineOptions options{.pipeline = {zp::ScheduleKind::zero_bubble},
                                    .context = mode,
                                    .recompute = {zp::Region::full}};
    const Run run = run_llama({{2, 2, 2, 2}, 3, 2, options}, job);
    check_curves(run, reference, 0.05);
    check_gradients(run.gradients, reference.gradients, 0.1, 0.002);
  }
}

TEST_CASE("evaluation and prediction have no dropout, and agree on all four axes") {
  const LlamaJob job;
  const auto results = [&](const Layout& layout, const zp::LlamaConfig& config) {
    const auto body = [&](auto& rank, auto& engine) {
      const Text& all = job.batches[0];
      const auto logits = [](auto& llama, auto& batch) { return llama(batch.x); };
      const auto embedded = [](auto& llama, auto& batch) { return llama.embed(batch.x); };
      return Run{
          {engine.evaluate(my_share(all, rank), text_loss).loss()},
          {},
          {{"logits", engine.predict(all, logits)}, {"early", engine.predict(all, embedded)}},
          {},
          {}};
    };
    return run_on<SplitLlama>(layout, {}, body, config);
  };
  zp::LlamaConfig plain = job.config;
  plain.attention_dropout = plain.residual_dropout = 0.0F;
  const Run reference = results({}, plain);
  for (const zp::ScheduleKind schedule : all_schedules) {
    const Run run = results({{2, 2, 2, 2}, 3, 3, {.pipeline = {schedule}}}, job.config);
    CHECK(run.losses[0] == doctest::Approx(reference.losses[0]).epsilon(1e-6));
    check_gradients(run.gradients, reference.gradients);
  }
}

}  // namespace test::layouts_test
