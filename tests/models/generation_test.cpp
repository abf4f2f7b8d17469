#include "support/gpts.hpp"
#include "support/llamas.hpp"

namespace test::generation_test {

TEST_SUITE_BEGIN("variants");

namespace {

using Row = std::vector<zp::Token>;
using SequencedGpt = zp::Gpt<zp::GptSequenceParallel>;

/// Row r has the first r + 1 tokens of the fixtures' batch.
zp::TokenRows prompts_of(zp::Range rows) {
  const Tokens tokens = GptReference("batch").ids("tokens");
  zp::TokenRows prompts;
  for (Index r = rows.begin; r < rows.end; ++r)
    prompts.emplace_back(tokens.data() + (8 * r), tokens.data() + (9 * r) + 1);
  return prompts;
}

std::vector<zp::Continuation> continue_fixture(const Layout& layout,
                                               const zp::GenerationOptions& options,
                                               Index* passes = nullptr) {
  std::vector<zp::Continuation> all(5);
  const auto body = [&](auto& rank, auto& engine) {
    zp::load_model(engine, gpt_fixture("gpt2"));
    const zp::Range rows = rank.share(zp::Axis::dp, 5);
    const auto made =
        zp::generate(engine, prompts_of(rows), options, [&](auto& gpt, const auto& tokens) {
          if (passes != nullptr) ++*passes;
          return gpt(tokens);
        });
    if (rank.index() ==
        rank.mesh().peers(rank.index(), {zp::Axis::tp, zp::Axis::pp, zp::Axis::cp}).back())
      std::copy(made.begin(), made.end(), all.begin() + rows.begin);
  };
  with_engine<SequencedGpt>(layout, {}, body, zp::read_gpt_config(gpt_fixture("gpt2")));
  return all;
}

/// Feeds rows their next tokens at different paces, and compares with a pass over all of each.
template <class Model, class Config>
void check_cache(const Layout& layout, const Config& config) {
  const Text batch = with_short_documents(text_batches({3, 8}, config.vocabulary), 9)[0];
  const auto forward = [](auto& model, const auto& tokens) { return model(tokens); };
  const auto body = [&](auto&, auto& engine) {
    const Floats whole =
        engine.predict(batch, [&](auto& model, auto& all) { return model(all.x); });
    const Floats by_position({24, config.vocabulary}, {whole.begin(), whole.end()});
    zp::KeyValueCache cache(8);
    std::array<Index, 3> lengths{1, 5, 3};
    for (int step = 0; step < 7; ++step) {
      zp::TokenRows rows;
      for (std::size_t r = 0; r < 3; ++r)
        rows.emplace_back(batch.x.data() + (8 * r), batch.x.data() + (8 * r) + lengths[r]);
      const Floats next = engine.next_logits(cache, rows, forward);
      for (Index r = 0; r < 3; ++r) {
        Index& length = lengths[zp::detail::to_size(r)];
        const Floats expected = by_position.rows({(8 * r) + length - 1, (8 * r) + length});
        CHECK(distance(next.rows({r, r + 1}), expected) <= 1e-5 * norm(expected));
        length += length < 8 && step != r ? 1 : 0;
      }
    }
  };
  with_engine<Model>(layout, {}, body, config);
}

/// How often each token is drawn, of 1000 even draws.
std::vector<int> draws(const std::vector<float>& probabilities,
                       const zp::GenerationOptions& options) {
  std::vector<int> counts(probabilities.size());
  for (int i = 0; i < 1000; ++i) {
    std::vector<float> logits = probabilities;
    for (float& logit : logits) logit = std::log(logit);
    ++counts[zp::detail::to_size(
        zp::detail::sample(logits, {}, 0, options, (i + 0.5) / 1000).token)];
  }
  return counts;
}

}  // namespace

TEST_CASE("greedy and penalised text agrees with transformers, from prompts of five lengths") {
  const GptReference reference("gpt2");
  std::vector<Layout> layouts = fixture_layouts();
  layouts.push_back({{.dp = 6}, 3});  // the last rank has no prompt
  for (const Layout& layout : layouts) {
    INFO(layout.name());
    const auto greedy = continue_fixture(layout, {.max_new_tokens = 9});
    const auto penalised = continue_fixture(
        layout,
        {.max_new_tokens = 9, .min_new_tokens = 2, .repetition_penalty = 1.7F, .end_id = 2});
    for (std::size_t r = 0; r < 5; ++r) {
      const Tokens plain = reference.ids(concat("greedy.", r));
      const Tokens varied = reference.ids(concat("penalised.", r));
      CHECK(greedy[r].tokens == Row(plain.begin(), plain.end()));
      CHECK(penalised[r].tokens == Row(varied.begin(), varied.end()));
      CHECK(penalised[r].ended == (penalised[r].tokens.back() == 2));
    }
  }
}

TEST_CASE(
    "the cache gives the logits of a whole pass, with rotary positions, documents and experts") {
  zp::LlamaConfig llama = LlamaJob{}.config;
  zp::GptConfig pangu = zp::read_gpt_config(gpt_fixture("pangu"));
  pangu.init_deviation = 0.3F;
  pangu.experts = {.count = 4, .evaluation_capacity = 0.0F};
  for (const std::optional<zp::Token> end : {std::optional<zp::Token>(), {9}}) {
    llama.end_of_document = pangu.end_of_document = end;
    check_cache<SplitLlama>(
        {{.tp = 2, .pp = 2, .cp = 2}, 3, 1, {.pipeline = {zp::ScheduleKind::interleaved}}}, llama);
    check_cache<SequencedGpt>({{.dp = 2, .tp = 2, .ep = 2}, 3}, pangu);
  }
}

TEST_CASE("temperature, top-k with its ties, and top-p give these shares") {
  const std::vector<float> p{0.1F, 0.4F, 0.2F, 0.1F, 0.2F};
  CHECK(draws(p, {.temperature = 1.0F}) == std::vector{100, 400, 200, 100, 200});
  CHECK(draws(p, {.temperature = 0.5F}) == std::vector{38, 616, 154, 38, 154});
  CHECK(draws(p, {.temperature = 1.0F, .top_k = 2}) == std::vector{0, 500, 250, 0, 250});
  CHECK(draws(p, {.temperature = 1.0F, .top_p = 0.5F}) == std::vector{0, 667, 333, 0, 0});
  // Renormalised after top-k, the likeliest alone would reach 0.45.
  CHECK(draws(p, {.temperature = 1.0F, .top_k = 2, .top_p = 0.45F}) ==
        std::vector{0, 667, 333, 0, 0});
  CHECK(draws(p, {}) == std::vector{0, 1000, 0, 0, 0});
  std::vector<float> logits{std::log(0.75F), std::log(0.25F)};
  CHECK(zp::detail::sample(logits, {-1, 1 << 30}, 0, {.repetition_penalty = 9.0F}, 0.5).token == 0);
  CHECK(zp::detail::sample(logits, {}, 0, {.temperature = 9.0F}, 0.99).log_probability ==
        doctest::Approx(std::log(0.25)));
}

TEST_CASE("sampled text depends on the seed and not on the layout") {
  zp::GenerationOptions options{
      .max_new_tokens = 6, .temperature = 2.0F, .top_k = 12, .top_p = 0.9F};
  const auto alone = continue_fixture({}, options);
  const auto spread = continue_fixture(fixture_layouts().back(), options);
  options.seed = 1;
  const auto other = continue_fixture({}, options);
  for (std::size_t r = 0; r < 5; ++r) {
    CHECK(spread[r].tokens == alone[r].tokens);
    CHECK(spread[r].score == doctest::Approx(alone[r].score));
    CHECK(other[r].tokens != alone[r].tokens);
  }
}

TEST_CASE(
    "generation ends with the last row unless told to run on, and not before its least length") {
  zp::GenerationOptions options{.max_new_tokens = 9, .end_id = 7};  // what every row says first
  Index passes = 0;
  CHECK(continue_fixture({}, options, &passes)[4].tokens == Row{7});
  CHECK(std::exchange(passes, 0) == 2);
  options.early_finish = false;
  CHECK(continue_fixture({}, options, &passes)[4].tokens == Row{7});
  CHECK(passes == 10);
  options.min_new_tokens = 3;
  for (const zp::Continuation& row : continue_fixture({}, options)) CHECK(row.tokens.size() > 3);
}

TEST_CASE("generation that cannot work is refused before the first token") {
  const auto error_with = [](const zp::GenerationOptions& options) {
    return error_of([&] { continue_fixture({{.dp = 2}}, options); });
  };
  check_mentions(error_with({.max_new_tokens = 14}), {"wpe", "16 positions", "18"});
  check_mentions(error_with({.top_k = 3}), {"temperature"});
  check_mentions(error_with({.max_new_tokens = 1, .min_new_tokens = 2}), {"at least 2"});
  check_mentions(error_with({.max_new_tokens = 1, .end_id = 19}), {"end token 19"});
}

}  // namespace test::generation_test
