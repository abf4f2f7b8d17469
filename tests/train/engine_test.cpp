#include "support/cpu.hpp"

namespace test::engine_test {

TEST_SUITE_BEGIN("train");

using Reordered = zp::Policy<zp::Accumulate<4>, zp::Bf16, zp::Zero<3>>;
static_assert(Reordered::zero_stage == 3 && Reordered::micro_batches == 4);
static_assert(std::is_same_v<Reordered::Compute, zp::BFloat16>);
static_assert(zp::Policy<>::zero_stage == 0 && zp::Policy<>::micro_batches == 1);
static_assert(std::is_same_v<zp::Policy<>::Compute, float>);

namespace {

const Bag::Items& table() {
  static const Bag::Items items{{"logits", {2, 2}}};
  return items;
}

constexpr auto bigram_loss = [](auto& bag, auto& micro) {
  return zp::cross_entropy(zp::embedding(micro.x, bag["logits"]), micro.y, micro.mask);
};

}  // namespace

TEST_CASE("micro-batches of 1, 7, 0 and 24 targets give the exact global mean") {
  // Label 0 costs 4 after token 0, and 1 after token 1.
  const Floats logits({2, 2}, {0.0F, std::log(std::expm1(4.0F)), 0.0F, std::log(std::expm1(1.0F))});
  for (const bool by_mask : {false, true}) {
    Text batch{Tokens({4, 24}), Tokens({4, 24}), Floats({4, 24})};
    const Index counts[] = {1, 7, 0, 24};
    for (Index i = 0; i < batch.x.size(); ++i) {
      const bool counted = i % 24 < counts[i / 24];
      batch.x[i] = i < 24 ? 0 : 1;
      batch.y[i] = counted || by_mask ? 0 : zp::ignored_label;
      batch.mask[i] = counted || !by_mask ? 1.0F : 0.0F;
    }
    const auto after_zero = static_cast<float>(-std::expm1(-4.0) / 32);
    const auto after_one = static_cast<float>(-std::expm1(-1.0) * 31 / 32);
    const Named expected{
        {"logits", Floats({2, 2}, {-after_zero, after_zero, -after_one, after_one})}};
    for (int stage = 0; stage <= 3; ++stage) {
      const auto body = [&](auto& rank, auto& engine) {
        engine.assign("logits", logits);
        CHECK(engine.evaluate(my_share(batch, rank), bigram_loss).loss() ==
              doctest::Approx(35.0 / 32).epsilon(1e-6));
        const zp::StepReport report = engine.step(my_share(batch, rank), bigram_loss);
        CHECK(report.loss() == doctest::Approx(35.0 / 32).epsilon(1e-6));
        CHECK(report.weight() == 32.0F);
        check_gradients(all_gradients(engine), expected);
      };
      with_engine<Bag>({{.dp = 2}, stage, 2}, {}, body, table());
    }
  }
}

TEST_CASE("a step with no target at all has loss 0 and gradient 0") {
  const auto body = [](auto&, auto& engine) {
    const auto report =
        engine.step(Text{Tokens({2, 3}), Tokens({2, 3}), Floats({2, 3})}, bigram_loss);
    CHECK(report.loss() == 0.0F);
    CHECK(report.grad_norm() == 0.0F);
  };
  with_engine<Bag>({{.dp = 2}, 2}, {}, body, table());
}

TEST_CASE("a bad id is named with its place, and a lone engine goes on unharmed") {
  const auto batches = text_batches({4, 3}, 2);
  const auto body = [&](bool stumbles) {
    return [&, stumbles](auto& rank, auto& engine) {
      for (const Index at : {1, 11}) {
        Text bad_token = batches[0], bad_label = batches[0];
        bad_token.x[at] = 2;
        bad_label.y[at] = -1;
        if (!stumbles) continue;
        const std::string place = concat("row ", at / 3, ", position ", at % 3);
        check_mentions(error_of([&] { engine.step(bad_token, bigram_loss); }),
                       {"logits", "token id 2", "vocabulary of 2", place});
        check_mentions(error_of([&] { engine.step(bad_label, bigram_loss); }), {"label -1", place});
      }
      return train(rank, engine, batches, bigram_loss);
    };
  };
  const Layout layout{.micro_batches = 2};
  CHECK(run_on<Bag>(layout, {}, body(true), table())
            .same_bits_as(run_on<Bag>(layout, {}, body(false), table())));
}

TEST_CASE("an error in one rank's step ends the job, even if that rank swallows it") {
  const auto body = [](auto& rank, auto& engine) {
    Text batch = text_batches({2, 3}, 2)[0];
    engine.step(batch, bigram_loss);
    if (rank.index() == 2) batch.x[0] = 77;
    for (int step = 0; step < 2; ++step) {
      check_mentions(error_of([&] { engine.step(batch, bigram_loss); }), {"token id 77", "rank 2"});
    }
  };
  check_mentions(error_of([&] { with_engine<Bag>({{.dp = 3}, 3, 2}, {}, body, table()); }),
                 {"token id 77"});
}

TEST_CASE("a batch with ragged fields, or a loss that changes its terms, is refused") {
  const auto body = [](auto&, auto& engine) {
    check_mentions(error_of([&] {
                     engine.step(Text{Tokens({2, 3}), Tokens({1, 3}), Floats({2, 3})}, bigram_loss);
                   }),
                   {"[2, 3]", "field 1 is [1, 3]"});
    const auto by_rows = [](auto& bag, auto& micro) {
      return static_cast<float>(micro.x.shape()[0]) * bigram_loss(bag, micro);
    };
    check_mentions(error_of([&] { engine.step(text_batches({3, 3}, 2)[0], by_rows); }),
                   {"coefficient"});
    check_mentions(error_of([&] { engine.weights("logit"); }), {"\"logit\"", "logits"});
    check_mentions(error_of([&] { engine.assign("logits", Floats({4})); }), {"[2, 2]", "[4]"});
  };
  with_engine<Bag>({.micro_batches = 2}, {}, body, table());
}

TEST_CASE("options must settle a dynamic policy, and must not contradict a fixed one") {
  zp::launch<zp::Cpu>({}, [](auto& rank) {
    const auto refusal = [&](const zp::EngineOptions& options) {
      using Policy = zp::Policy<zp::Zero<zp::dynamic>, zp::Accumulate<2>>;
      return error_of([&] { zp::parallelize<Policy, Bag>(rank, {}, options, table()); });
    };
    check_mentions(refusal({}), {"zero_stage", "must set"});
    check_mentions(refusal({.zero_stage = 4}), {"0, 1, 2 or 3", "4"});
    check_mentions(refusal({.zero_stage = 1, .micro_batches = 3}), {"micro_batches to 3", "at 2"});
    CHECK(refusal({.zero_stage = 1, .micro_batches = 2}).empty());
    CHECK(rank.memory().live().total == 0);
  });
}

TEST_CASE("a report keeps its own step's values after later steps and after the job") {
  const auto batches = text_batches({2, 3}, 2, 20);
  std::vector<zp::StepReport> late;
  std::vector<float> prompt;
  with_engine<Bag>(
      {}, {},
      [&](auto&, auto& engine) {
        for (const Text& batch : batches) late.push_back(engine.step(batch, bigram_loss));
      },
      table());
  with_engine<Bag>(
      {}, {},
      [&](auto&, auto& engine) {
        for (const Text& batch : batches) prompt.push_back(engine.step(batch, bigram_loss).loss());
      },
      table());
  for (std::size_t step = 0; step < prompt.size(); ++step) CHECK(late[step].loss() == prompt[step]);
}

}  // namespace test::engine_test
