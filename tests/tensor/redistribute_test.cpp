#include "support/cpu.hpp"

namespace test::redistribute_test {

using zp::Fanout;
using zp::Partial;
using zp::Replicate;
using Features = zp::Shard<zp::feature>;
using Positions = zp::Shard<zp::seq>;

TEST_SUITE_BEGIN("tensor");

static_assert(Partial::placement.gradient() == Replicate::placement);
static_assert(Fanout::placement.gradient() == Partial::placement);
static_assert(Features::placement.gradient() == Features::placement);
static_assert(sizeof(zp::Tensor<zp::Cpu, float, Partial>) ==
              sizeof(zp::Tensor<zp::Cpu, float, Replicate>));

namespace {

using Whole = zp::Tensor<zp::Cpu, float, Replicate>;
using Lookups = zp::Batch<Tokens, Floats>;

/// What a detour through two placements does to a tensor and its gradient.
Run run_detour(int tp, const zp::Shape& shape, Whole (*detour)(const Whole&)) {
  const std::vector<Lookups> batches{
      {random_tokens({shape[0], shape[1]}, 9, 1), random_floats(shape, 2)}};
  const auto loss = [&](auto& bag, auto& micro) {
    return zp::mse(detour(zp::embedding(micro.x, bag["table"])), micro.y);
  };
  return run_on<Bag>(
      {.mesh = {.tp = tp}}, {},
      [&](auto& rank, auto& engine) { return train(rank, engine, batches, loss); },
      Bag::Items{{"table", {9, shape[2]}}});
}

/// The kinds of collective that the conversion alone issues: "forward / backward".
template <class From, class To>
std::string collectives_of() {
  std::string seen;
  with_engine<Bag>(
      {.mesh = {.tp = 2}}, {},
      [&](auto& rank, auto& engine) {
        bool watching = false;
        rank.observe_collectives([&](const zp::Group&, auto calls, auto&) {
          if (watching && rank.index() == 0) seen += to_string(calls[0].kind);
        });
        engine.step(Lookups{Tokens({2, 4}), Floats({2})}, [&](auto& bag, auto& micro) {
          const auto x = zp::redistribute<From>(zp::embedding(micro.x, bag["table"]));
          const auto watch_backward = [&](const auto& tensor, bool on) {
            x.context().on_backward(tensor.node(), [&, on](const zp::Buffer&) { watching = on; });
          };
          watch_backward(x, false);
          watching = true;
          const auto y = zp::redistribute<To>(x);
          watching = false;
          if (rank.index() == 0) seen += " / ";
          watch_backward(y, true);
          return zp::mean_loss(zp::redistribute<Replicate>(y));
        });
        rank.observe_collectives(nullptr);
      },
      Bag::Items{{"table", {3, 4}}});
  return seen;
}

template <class From, class... To>
void check_detours_from() {
  const auto check = [](const std::string& name, Whole (*detour)(const Whole&)) {
    for (const zp::Shape& shape : {zp::Shape{1, 6, 6}, zp::Shape{2, 5, 7}, zp::Shape{3, 2, 1}}) {
      const Run reference = run_detour(1, shape, [](const Whole& x) { return x; });
      for (const int tp : {2, 3}) {
        INFO(name, " at tp ", tp, " on ", to_string(shape));
        check_agrees(run_detour(tp, shape, detour), reference);
      }
    }
  };
  (check(concat(From::placement, " to ", To::placement),
         [](const Whole& x) {
           return zp::redistribute<Replicate>(zp::redistribute<To>(zp::redistribute<From>(x)));
         }),
   ...);
}

}  // namespace

TEST_CASE_TEMPLATE("every conversion keeps the value and the gradient, also on uneven shards", From,
                   Replicate, Fanout, Partial, Features, Positions) {
  check_detours_from<From, Replicate, Fanout, Partial, Features, Positions>();
}

TEST_CASE("a conversion issues the collectives of the table and no other") {
  CHECK(collectives_of<Replicate, Fanout>() == " / all-reduce");
  CHECK(collectives_of<Replicate, Features>() == " / all-gather");
  CHECK(collectives_of<Partial, Replicate>() == "all-reduce / ");
  CHECK(collectives_of<Partial, Positions>() == "reduce-scatter / all-gather");
  CHECK(collectives_of<Features, Replicate>() == "all-gather / ");
  CHECK(collectives_of<Positions, Fanout>() == "all-gather / reduce-scatter");
  CHECK(collectives_of<Positions, Features>() == "all-to-all / all-to-all");
  CHECK(collectives_of<Fanout, Features>() == " / ");
}

TEST_CASE("a replicated parameter on sharded data fans out, and its gradient is summed once") {
  const Bag::Items items{{"norm", {6}}, {"matrix", {6, 6}}, {"gain", {}}, {"bias", {6}}};
  const auto batches = regression_batches({4, 5, 6}, {4, 5, 6});
  const auto loss = [](auto& bag, auto& micro) {
    const auto x = zp::rms_norm(zp::redistribute<Positions>(micro.x), bag["norm"], 1e-6F);
    const auto y = zp::linear(zp::redistribute<Fanout>(x), bag["matrix"]);
    const auto z = zp::scale(zp::redistribute<Features>(y), bag["gain"]);
    return zp::mse(zp::add_bias(zp::redistribute<Replicate>(z), bag["bias"]), micro.y);
  };
  const auto body = [&](auto& rank, auto& engine) {
    Run run = train(rank, engine, batches, loss);
    CHECK(engine.parameter("norm").placement(zp::Axis::tp) == Fanout::placement);
    CHECK(engine.parameter("norm").placement(zp::Axis::dp) == Replicate::placement);
    CHECK(engine.parameter("bias").placement(zp::Axis::tp) == Replicate::placement);
    return run;
  };
  const Run reference = run_on<Bag>({}, {}, body, items);
  for (int stage = 0; stage <= 3; ++stage) {
    check_agrees(run_on<Bag>({{.dp = 2, .tp = 2}, stage, 2}, {}, body, items), reference);
  }

  const auto use_both_ways = [&](auto&, auto& engine) {
    engine.step(batches[0], [](auto& bag, auto& micro) {
      const auto x =
          zp::scale(zp::redistribute<Features>(zp::scale(micro.x, bag["gain"])), bag["gain"]);
      return zp::mean_loss(zp::redistribute<Replicate>(x));
    });
  };
  check_mentions(error_of([&] { with_engine<Bag>({}, {}, use_both_ways, items); }),
                 {"gain", "both"});
}

}  // namespace test::redistribute_test
