// The head fused with its loss, against the whole logits on one rank.

#include "support/drawn_layouts.hpp"
#include "support/gpts.hpp"
#include "support/llamas.hpp"
#include "zeropar/train/planner/dry_run.hpp"

namespace test::head_loss_test {

TEST_SUITE_BEGIN("nn");

namespace {

constexpr Index vocabulary = 23, hidden = 6;

using Split =
    zp::Plan<zp::Rule<"embed", zp::RowWise, zp::ScatterSequence>, zp::Rule<"head", zp::ColWise>>;

template <class Plan>
struct Speller {
  zp::Planned<Plan, "embed", zp::Embedding> embed;
  zp::Blocks<zp::Linear> layers;
  zp::Planned<Plan, "head", zp::Linear> head;

  Speller(const zp::Scope& s, Index words, bool tied, bool bias = false)
      : embed(s / "embed", words, hidden, {.init = zp::Init::normal(1.0F)}),
        layers(s / "layers", drawn_layers, hidden, hidden,
               zp::LinearOptions{.init = zp::Init::normal(0.4F)}),
        head(s / "head", hidden, words,
             {.bias = bias, .tied_to = tied ? embed.weight() : zp::Parameter()}) {}

  /// Unfused if `chunk_rows` is 0. The head's input has a second consumer.
  zp::Loss loss(const auto& micro, Index chunk_rows) const {
    const auto x = layers(embed(micro.x));
    const zp::Loss words = chunk_rows == 0
                               ? zp::cross_entropy(head(x), micro.y, micro.mask)
                               : zp::head_loss(head, x, micro.y, micro.mask, {chunk_rows});
    return ((3.0F * words) + zp::mean_loss(zp::redistribute<zp::Replicate>(x)))
        .with("words", words);
  }
};

/// Its last loss is an evaluation's.
template <class Plan, class Precision = zp::Fp32>
Run run(const Layout& layout, Index chunk_rows, bool tied, bool bias = false) {
  const std::vector<Text> batches = text_batches({7, 8}, vocabulary, 3);
  const auto loss = [=](auto& model, auto& micro) { return model.loss(micro, chunk_rows); };
  const auto body = [&](auto& rank, auto& engine) {
    randomize_adapters(engine);
    Run result = train(rank, engine, batches, loss);
    result.losses.push_back(engine.evaluate(my_share(batches[0], rank), loss).loss());
    result.norms.push_back(0.0F);
    return result;
  };
  return run_on<Speller<Plan>, Precision>(layout, steady_adamw, body, vocabulary, tied, bias);
}

template <class Body>
void with_speller(Index words, const Body& body) {
  with_engine<Speller<Split>>({}, {}, body, words, false, false);
}

const zp::LoraOptions on_head{.rank = 2,
                              .dropout = 0.2F,
                              .targets = {"head", "layers.0"},
                              .biases = zp::TrainedBiases::adapted,
                              .up_bias = true};

}  // namespace

TEST_CASE("chunks of any size agree with the whole logits, on random layouts") {
  for (const bool tied : {false, true}) {
    const Run reference = run<Split>({.options = {.clip = 1.0F}}, 0, tied);
    for (unsigned seed = tied ? 1 : 0; seed < 32; seed += 2) {
      Layout layout = draw(seed).layout;
      layout.options.recompute = {};
      const Index chunk_rows = std::array{1, 3, 5, 1000}[seed / 2 % 4];
      INFO("seed ", seed, ": ", layout.name(), " in chunks of ", chunk_rows);
      check_agrees(run<Split>(layout, chunk_rows, tied), reference);
    }
  }
}

TEST_CASE("so do a whole head, a head with a bias, and ranks with no rows") {
  const Run reference = run<Split>({}, 0, false);
  check_agrees(run<zp::Plan<>>({{.dp = 2}, 3}, 5, false), reference);
  check_agrees(run<Split>({{.dp = 8}, 3, 2}, 3, false), reference);
  check_agrees(run<Split>({{.tp = 2}}, 3, false, true), run<Split>({}, 0, false, true));
}

TEST_CASE("so does a tied head with a bias and an adapter") {
  const Run reference = run<Split>({.options = {.clip = 1.0F, .lora = on_head}}, 0, true, true);
  for (unsigned seed = 0; seed < 8; ++seed) {
    Layout layout = draw(seed).layout;
    layout.options.recompute = {};
    layout.options.lora = on_head;
    INFO("seed ", seed, ": ", layout.name());
    check_agrees(run<Split>(layout, 3, true, true), reference);
  }
}

TEST_CASE("the accuracy is the share of labels at the first largest logit, in evaluation only") {
  for (const Layout& layout : {Layout{}, {{2, 4, 2}, 3, 2}, {{.tp = 2, .cp = 2}}}) {
    const auto body = [](auto& rank, auto& engine) {
      Text batch = text_batches({6, 8}, vocabulary)[0];
      // Every eighth row picks the same feature, so each largest logit has exact ties, some of them
      // across shards.
      Floats head({vocabulary, hidden});
      for (Index word = 0; word < vocabulary; ++word)
        head[(word * hidden) + (word % 8 % hidden)] = word % 8 < hidden ? 1.0F : -1.0F;
      engine.assign("head.weight", head);
      const Floats logits = engine.predict(batch, [](auto& model, auto& all) {
        return model.head(model.layers(model.embed(all.x)));
      });
      double hits = 0.0, all = 0.0;
      for (Index row = 0; row < batch.y.size(); ++row) {
        if (batch.y[row] == zp::ignored_label) continue;
        const float* own = logits.data() + (row * vocabulary);
        const Index best = std::max_element(own, own + vocabulary) - own;
        batch.y[row] =
            static_cast<zp::Token>(best + std::array{0, 8, 1}[zp::detail::to_size(row % 3)]);
        hits += row % 3 == 0 ? batch.mask[row] : 0.0F;
        all += batch.mask[row];
      }
      const auto loss = [](auto& model, auto& micro) {
        return zp::head_loss(model.head, model.layers(model.embed(micro.x)), micro.y, micro.mask,
                             {.chunk_rows = 5, .accuracy = true});
      };
      const Text mine = my_share(batch, rank);
      CHECK(engine.evaluate(mine, loss).statistics().at("accuracy") == doctest::Approx(hits / all));
      CHECK(engine.step(mine, loss).averages().statistics().empty());
    };
    with_engine<Speller<Split>>(layout, {}, body, vocabulary, false, false);
  }
}

TEST_CASE("in one chunk, autocast has the bits of the whole logits") {
  using Autocast = zp::Autocast<zp::Bf16>;
  const Run fused = run<Split, Autocast>({}, 1000, false);
  CHECK(fused.same_bits_as(run<Split, Autocast>({}, 0, false)));
  CHECK(!fused.same_bits_as(run<Split>({}, 1000, false)));
}

TEST_CASE("as a statistic alone it has its value, and gives the head no gradient") {
  with_speller(vocabulary, [](auto&, auto& engine) {
    const Text batch = text_batches({2, 8}, vocabulary)[0];
    const auto loss = [](auto& model, auto& micro) {
      const auto x = model.layers(model.embed(micro.x));
      return zp::mean_loss(zp::redistribute<zp::Replicate>(x))
          .with("fused", zp::head_loss(model.head, x, micro.y, {3}))
          .with("whole", zp::cross_entropy(model.head(x), micro.y));
    };
    const auto statistics = engine.step(batch, loss).averages().statistics();
    CHECK(statistics.at("fused") > 1.0F);
    CHECK(statistics.at("fused") == doctest::Approx(statistics.at("whole")));
    CHECK(norm(engine.gradient("head.weight")) == 0.0);
  });
}

TEST_CASE("a loop by hand reports it") {
  const Text batch = text_batches({2, 8}, vocabulary)[0];
  with_speller(vocabulary, [&](auto&, auto& engine) {
    const auto whole = [](auto& model, auto& micro) { return model.loss(micro, 0); };
    const float expected = engine.evaluate(batch, whole).loss();
    engine.forward(batch, [](auto& model, auto& micro) { return model.loss(micro, 3); });
    engine.backward();
    CHECK(engine.step().loss() == doctest::Approx(expected));
  });
}

TEST_CASE("one chunk of logits exists at a time, with a bias and an adapter too") {
  static constexpr Index words = 4000, rows = 64, logits = rows * words * zp::bytes_of<float>;
  const auto body = [](auto& rank, auto& engine) {
    const auto peak = [&](Index chunk_rows) {
      rank.memory().reset_peak();
      engine.step(text_batches({1, rows}, words)[0],
                  [=](auto& model, auto& micro) { return model.loss(micro, chunk_rows); });
      return rank.memory().peak()[zp::Use::activations];
    };
    CHECK(peak(0) > logits);
    CHECK(peak(rows / 8) < logits / 6);
    check_mentions(error_of([&] { peak(-1); }), {"chunk_rows", "-1"});
  };
  with_speller(words, body);
  with_engine<Speller<Split>>({.options = {.lora = on_head}}, {}, body, words, true, true);
}

TEST_CASE("by default a GPU takes 4,096 rows at a time, or fewer if its memory is small") {
  // The first tp rank has 65,537 of the words, one too many for 4,096 rows in 1 GiB.
  static constexpr Index words = (2 * Index{65536}) + 1, rows = 8192;
  const auto chunk_rows = [](const zp::DryRunOptions& machine) {
    const zp::DryRun run = zp::dry_run({.tp = 2}, machine, [](zp::Rank<zp::Meta>& rank) {
      auto engine = zp::parallelize<zp::Policy<>, Speller<Split>>(rank, zp::AdamW{}, words, false);
      engine.step(text_batches({1, rows}, words, 1)[0], [](auto& model, auto& micro) {
        return zp::head_loss(model.head, model.embed(micro.x), micro.y);
      });
    });
    return rows / std::ranges::count_if(run.ranks.back().launches(), [](const auto* launch) {
             return std::string_view(launch->calls.front().subject) == "softmax summaries";
           });
  };
  constexpr auto all = zp::DryRunOptions::Ranks::all;
  CHECK(chunk_rows({.ranks = all}) == 4096);
  CHECK(chunk_rows({.ranks = all, .memory = 40 * 0x1p30}) == 2048);
  CHECK(chunk_rows({.ranks = all, .memory = 2 * 0x1p30}) == 1024);
  CHECK(chunk_rows({.ranks = all, .on_cpu = true}) == 1024);
}

TEST_CASE("Llama's own loss is the cross-entropy of its logits") {
  LlamaJob job;
  job.config.end_of_document = 9;
  job.batches = with_short_documents(job.batches, 9);
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, job.batches,
                 [](auto& llama, auto& micro) { return llama.loss(micro.x, micro.y, micro.mask); });
  };
  check_agrees(run_on<SplitLlama>({{2, 2, 2, 2}, 3, 2}, steady_adamw, body, job.config),
               run_llama({}, job));
}

}  // namespace test::head_loss_test
