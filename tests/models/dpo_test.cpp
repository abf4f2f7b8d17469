// DPO against its formula on each text alone, and against finite differences.

#include "support/drawn_layouts.hpp"
#include "support/gpts.hpp"
#include "support/llamas.hpp"
#include "support/temp_folder.hpp"

namespace test::dpo_test {

TEST_SUITE_BEGIN("variants");

namespace {

constexpr float beta = 0.7F;
const Layout with_reference{.options = {.keeps_reference = true}};

constexpr auto preference_loss = [](auto& model, auto& micro) {
  return zp::dpo_loss(model, micro.x, micro.y, micro.x, {beta});
};

Text pairs() { return as_pairs(text_batches({5, 8}, 23, 1))[0]; }

/// The log-probability of each text's labels, from the logits of that text alone.
template <class Engine>
std::vector<double> scores_of_texts(Engine& engine, const Text& batch) {
  std::vector<double> scores;
  for (Index begin = 0, end = 1; end <= batch.x.size(); ++end) {
    if (batch.x[end - 1] == 1) {
      const Tokens text({1, end - begin}, {batch.x.data() + begin, batch.x.data() + end});
      const Floats logits = engine.predict(Text{text, text, Floats(text.shape())},
                                           [](auto& model, auto& all) { return model(all.x); });
      double& score = scores.emplace_back(0.0);
      for (Index at = begin; at < end; ++at) {
        if (batch.y[at] == zp::ignored_label) continue;
        const float* row = logits.data() + ((at - begin) * 23);
        double sum = 0.0;
        for (Index word = 0; word < 23; ++word) sum += std::exp(double{row[word]});
        score += row[batch.y[at]] - std::log(sum);
      }
    }
    if (batch.x[end - 1] == 1 || end % 8 == 0) begin = end;
  }
  return scores;
}

}  // namespace

TEST_CASE("DPO's loss and rewards are those of each pair alone, and its gradient is their slope") {
  zp::LlamaConfig config = LlamaJob().config;
  config.logit_cap = 2.0F;
  const auto body = [](auto&, auto& engine) {
    const Text batch = pairs();
    const std::vector<double> before = scores_of_texts(engine, batch);
    leave_reference(engine);
    const std::vector<double> after = scores_of_texts(engine, batch);
    REQUIRE(after.size() == 12);
    std::map<std::string, double> expected;
    double loss = 0.0;
    for (std::size_t i = 0; i < after.size(); i += 2) {
      const double chosen = beta * (after[i] - before[i]);
      const double rejected = beta * (after[i + 1] - before[i + 1]);
      loss += std::log1p(std::exp(rejected - chosen)) / 6;
      expected["rewards/chosen"] += chosen / 6;
      expected["rewards/rejected"] += rejected / 6;
      expected["rewards/margins"] += (chosen - rejected) / 6;
      expected["rewards/accuracies"] += chosen > rejected ? 1.0 / 6 : 0.0;
    }
    const zp::StepReport report = engine.step(batch, preference_loss);
    CHECK(report.loss() == doctest::Approx(loss).epsilon(1e-5));
    for (const auto& [name, value] : expected)
      CHECK(report.averages().statistics().at(name) == doctest::Approx(value).epsilon(1e-5));

    for (const char* name : {"model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"}) {
      const Floats start = engine.weights(name), gradient = engine.gradient(name);
      const double length = norm(gradient);
      const auto loss_at = [&](double distance) {
        Floats moved = start;
        for (Index i = 0; i < moved.size(); ++i)
          moved[i] += static_cast<float>(distance * gradient[i] / length);
        engine.assign(name, moved);
        return engine.evaluate(batch, preference_loss).loss();
      };
      CHECK((loss_at(2e-3) - loss_at(-2e-3)) / 4e-3 / length == doctest::Approx(1).epsilon(1e-3));
      engine.assign(name, start);
    }
  };
  with_engine<SplitLlama>(with_reference, zp::AdamW{.lr = 0.0F}, body, config);
}

TEST_CASE("DPO of a Llama agrees with one rank under random layouts") {
  zp::LlamaConfig config = LlamaJob().config;
  config.layers = drawn_layers;
  config.init_deviation = 0.1F;
  const auto body = [](auto& rank, auto& engine) {
    leave_reference(engine);
    return train(rank, engine, as_pairs(text_batches({7, 8}, 23, 3)), preference_loss);
  };
  const auto run = [&](Layout layout) {
    layout.options.keeps_reference = true;
    return run_on<SplitLlama>(layout, steady_adamw, body, config);
  };
  const Run reference = run({.options = {.clip = 1.0F}});
  for (unsigned seed = 0; seed < layouts_to_draw(12); ++seed) {
    const Layout layout = draw(2000 + seed).layout;
    INFO("seed ", seed, ": ", layout.name());
    check_agrees(run(layout), reference);
  }
}

TEST_CASE("under LoRA the reference holds no base weight, and the first rewards are exactly 0") {
  const Layout layout{
      {.dp = 2, .pp = 2}, 3, 2, {.lora = {{.rank = 2, .dropout = 0.5F}}, .keeps_reference = true}};
  const auto body = [](auto& rank, auto& engine) {
    for (const zp::ParameterRecord& record : engine.parameters())
      CHECK((record.reference != nullptr) == record.in_adapter);
    zp::take_reference(engine);
    const zp::StepReport report = engine.step(my_share(pairs(), rank), preference_loss);
    CHECK(report.loss() == doctest::Approx(std::log(2.0)));
    CHECK(report.averages().statistics().at("rewards/chosen") == 0.0F);
    CHECK(report.grad_norm() > 0.0F);
  };
  with_engine<SplitLlama>(layout, {}, body, LlamaJob().config);
}

TEST_CASE("a checkpoint brings its reference, but its weights alone do not") {
  const TempFolder folder;
  const zp::LlamaConfig config = LlamaJob().config;
  float expected = 0.0F;
  const auto save = [&](auto& rank, auto& engine) {
    leave_reference(engine);
    expected = engine.evaluate(pairs(), preference_loss).loss();
    zp::CheckpointSaver(rank, folder.path()).save(engine, {});
  };
  with_engine<SplitLlama>(with_reference, {}, save, config);
  const auto load = [&](auto&, auto& engine) {
    zp::load_checkpoint(engine, folder.path());
    CHECK(engine.evaluate(pairs(), preference_loss).loss() == doctest::Approx(expected));
    zp::load_checkpoint(engine, folder.path(), zp::Restore::weights);
    check_mentions(error_of([&] { engine.step(pairs(), preference_loss); }), {"take_reference"});
  };
  with_engine<SplitLlama>({{.tp = 2, .pp = 2}, 0, 1, with_reference.options}, {}, load, config);
  const auto load_without = [&](auto&, auto& engine) {
    zp::load_checkpoint(engine, folder.path(), zp::Restore::weights);
    check_mentions(error_of([&] { engine.step(pairs(), preference_loss); }), {"keeps_reference"});
    check_mentions(error_of([&] { zp::take_reference(engine); }), {"keeps_reference"});
  };
  with_engine<SplitLlama>({}, {}, load_without, config);
}

TEST_CASE("a text with no partner is refused") {
  const auto body = [](auto&, auto& engine) {
    zp::take_reference(engine);
    Text batch = pairs();
    batch.x[8 + 3] = 1;
    check_mentions(error_of([&] { engine.step(batch, preference_loss); }), {"row 1", "5 ends"});
  };
  with_engine<SplitLlama>(with_reference, {}, body, LlamaJob().config);
}

}  // namespace test::dpo_test
