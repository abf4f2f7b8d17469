#include "support/cpu.hpp"

namespace test::parallel_test {

using zp::ColWise;
using zp::RowWise;
using zp::Rule;
using Kind = zp::Collective::Kind;

TEST_SUITE_BEGIN("nn");

namespace {

constexpr Index vocabulary = 11;

/// No size is a multiple of any tp, and the inner size is below the largest.
template <class Plan>
struct Stack {
  zp::Planned<Plan, "embed", zp::Embedding> embed;
  zp::Planned<Plan, "mlp.up", zp::Linear> up;
  zp::Planned<Plan, "mlp.down", zp::Linear> down;
  zp::Planned<Plan, "head", zp::Linear> head;

  Stack(const zp::Scope& s, bool tied)
      : embed(s / "embed", vocabulary, 7),
        up(s / "up", 7, 3, {.bias = true}),
        down(s / "down", 3, 7, {.bias = true}),
        head(s / "head", 7, vocabulary,
             {.bias = true, .tied_to = tied ? embed.weight() : zp::Parameter()}) {}

  auto operator()(const auto& ids) const { return head(down(zp::gelu(up(embed(ids))))); }
};

using Megatron = zp::Plan<Rule<"embed", RowWise>, Rule<"*.down", RowWise>, Rule<"*", ColWise>>;
using Gathered =
    zp::Plan<Rule<"embed", ColWise, zp::GatherOutput>, Rule<"mlp.up", ColWise, zp::GatherOutput>,
             Rule<"*", RowWise, zp::SplitInput>>;
using SplitHidden = zp::Plan<Rule<"embed", ColWise>, Rule<"mlp.up", RowWise>,
                             Rule<"mlp.down", ColWise>, Rule<"head", RowWise>>;

static_assert(std::is_same_v<zp::Planned<zp::Plan<>, "mlp.up", zp::Linear>, zp::Linear>);
static_assert(std::is_base_of_v<zp::Parallel<RowWise, zp::Linear>,
                                zp::Planned<Megatron, "mlp.down", zp::Linear>>);
static_assert(std::is_base_of_v<zp::Linear,
                                zp::Planned<zp::Plan<Rule<"a", zp::Replicate>, Rule<"*", ColWise>>,
                                            "a", zp::Linear>>);

/// The last token is among both inputs and targets, where padding would sit.
std::vector<Text> batches() {
  std::vector<Text> all = text_batches({4, 5}, vocabulary);
  for (Text& batch : all) batch.x[0] = batch.y[0] = 10, batch.mask[0] = 1.0F;
  return all;
}

template <class Plan>
Run run_stack(const Layout& layout, bool tied) {
  const auto body = [](auto& rank, auto& engine) {
    return train(rank, engine, batches(), text_loss);
  };
  return run_on<Stack<Plan>>(layout, {.lr = 0.01F}, body, tied);
}

template <class Plan>
std::string construction_error(bool tied = false) {
  return error_of(
      [&] { with_engine<Stack<Plan>>({.mesh = {.tp = 2}}, {}, [](auto&, auto&) {}, tied); });
}

}  // namespace

TEST_CASE_TEMPLATE("every style gives the serial model's numbers, tied or not", Plan, Megatron,
                   Gathered, SplitHidden) {
  for (const bool tied : {false, true}) {
    const Run reference = run_stack<zp::Plan<>>({}, tied);
    CHECK(reference.final.contains("head.weight") != tied);
    for (const Layout& layout :
         {Layout{{.tp = 2}}, Layout{{.tp = 4}}, Layout{{.dp = 2, .tp = 3}, 3, 2}}) {
      INFO(layout.name(), ", tied ", tied);
      const Run run = run_stack<Plan>(layout, tied);
      CHECK(same_bits(run.initial, reference.initial));
      check_agrees(run, reference);
      check_updates(run, reference);
    }
  }
}

TEST_CASE("a vocabulary of 11 at tp 2 and 4 has 11 rows, which hold all the probability") {
  for (const int tp : {2, 4}) {
    const auto body = [](auto&, auto& engine) {
      CHECK(engine.weights("embed.weight").shape() == zp::Shape{11, 7});
      CHECK(engine.parameter("head.weight").placement(zp::Axis::tp) == zp::Shard<0>::placement);
      CHECK(engine.parameter("down.weight").placement(zp::Axis::tp) == zp::Shard<1>::placement);
      CHECK(engine.parameter("down.bias").placement(zp::Axis::tp) == zp::Replicate::placement);
      double probability = 0.0;
      for (zp::Token label = 0; label < vocabulary; ++label) {
        const Text one{Tokens({1, 1}, {10}), Tokens({1, 1}, {label}), Floats({1, 1}, {1.0F})};
        probability += std::exp(-engine.evaluate(one, text_loss).loss());
      }
      CHECK(probability == doctest::Approx(1.0).epsilon(1e-6));
    };
    with_engine<Stack<Megatron>>({.mesh = {.tp = tp}}, {}, body, false);
  }
}

TEST_CASE("two Partial outputs add up before one all-reduce, and one Fanout serves two layers") {
  struct Branches {
    zp::Linear enter;
    zp::Parallel<ColWise, zp::Linear> a, b;
    zp::Parallel<RowWise, zp::Linear, zp::PartialOutput> c, d;

    explicit Branches(const zp::Scope& s)
        : enter(s / "enter", 4, 4),
          a(s / "a", 4, 6),
          b(s / "b", 4, 6),
          c(s / "c", 6, 4),
          d(s / "d", 6, 4) {}
  };
  const auto data = regression_batches({3, 4}, {3, 4});
  const auto loss = [](auto& m, auto& micro) {
    const auto x = m.enter(micro.x);
    return zp::mse(zp::redistribute<zp::Replicate>(m.c(m.a(x)) + m.d(m.b(x))), micro.y);
  };
  const auto body = [&](auto& rank, auto& engine) {
    const auto seen = launches_of(rank, [&] { engine.step(data[0], loss); });
    CHECK(traffic(seen, zp::Axis::tp, Kind::all_reduce, "an activation").calls ==
          (rank.mesh().tp > 1 ? 2 : 0));
    return train(rank, engine, data, loss);
  };
  check_agrees(run_on<Branches>({.mesh = {.tp = 2}}, {}, body), run_on<Branches>({}, {}, body));
}

TEST_CASE("a rule that decides no member throws, unless it is optional") {
  check_mentions(construction_error<zp::Plan<Rule<"mlp.upp", ColWise>>>(),
                 {"\"mlp.upp\"", "mlp.up, mlp.down", "Optional"});
  check_mentions(construction_error<zp::Plan<Rule<"mlp.*", ColWise>, Rule<"*.down", RowWise>>>(),
                 {"\"*.down\"", "earlier rule"});
  CHECK(construction_error<zp::Plan<Rule<"mlp.upp", ColWise, zp::Optional>,
                                    Rule<"head", ColWise, zp::Optional, zp::GatherOutput>>>()
            .empty());
}

TEST_CASE("layers refuse a tie across placements, a repeated name and a wrong input size") {
  check_mentions(construction_error<zp::Plan<Rule<"head", ColWise>>>(true),
                 {"head", "Shard<0>", "embed.weight", "Replicate"});
  const auto bag_error = [](const Bag::Items& items) {
    const auto body = [](auto&, auto& engine) {
      engine.step(regression_batches({2, 5}, {2, 3})[0], [](auto& bag, auto& micro) {
        return zp::mse(zp::linear(micro.x, bag["w"]), micro.y);
      });
    };
    return error_of([&] { with_engine<Bag>({}, {}, body, items); });
  };
  check_mentions(bag_error({{"w", {3, 5}}, {"w", {1}}}), {"two parameters are named w"});
  check_mentions(bag_error({{"w", {3, 4}}}), {"w is [3, 4]", "[2, 5]"});
  check_mentions(bag_error({{"w", {4, 5}}}), {"mse", "[2, 4]", "[2, 3]"});
  check_mentions(bag_error({}), {"no parameters"});
}

}  // namespace test::parallel_test
