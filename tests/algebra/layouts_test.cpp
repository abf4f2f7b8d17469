// What the algebra does under each layout, beyond the random expressions: losses on shards,
// convolutions, blocks that run twice, and what it refuses.

#include <atomic>

#include "support/cpu.hpp"

namespace test::algebra_layouts_test {

TEST_SUITE_BEGIN("algebra");

const zp::CheckedLayout every_axis{{.dp = 2, .tp = 2, .pp = 2, .cp = 2}, 3, 2};
const zp::LlamaConfig tiny{.vocabulary = 11,
                           .hidden = 8,
                           .intermediate = 6,
                           .layers = 2,
                           .heads = 2,
                           .tied_head = true,
                           .init_deviation = 0.3F};

struct Headed {
  zp::Embedding embed;
  zp::Parallel<zp::ColWise, zp::Linear> head;

  explicit Headed(const zp::Scope& s) : embed(s / "embed", 11, 4), head(s / "head", 4, 11) {}
};

TEST_CASE("smoothing, z-loss and log-probabilities work on shards and in chunks, with no gather") {
  const Text batch = text_batches({3, 4}, 11)[0];
  const auto run = [&](const Layout& layout, bool in_chunks) {
    const auto loss = [&](const Headed& m, const auto& b) {
      const auto x = m.embed(b.x);
      const auto p = in_chunks ? zp::head_log_probabilities(m.head, x, b.y, 5)
                               : zp::log_probabilities(m.head(x), b.y);
      return zp::mean_loss(p * p * b.mask) +
             (in_chunks ? zp::head_loss(m.head, x, b.y, b.mask,
                                        {.chunk_rows = 5, .label_smoothing = 0.2F, .z_loss = 0.1F})
                        : zp::cross_entropy(m.head(x), b.y, b.mask,
                                            {.label_smoothing = 0.2F, .z_loss = 0.1F}));
    };
    return run_on<Headed>(layout, {}, [&](auto& rank, auto& engine) {
      const auto launches =
          launches_of(rank, [&] { engine.evaluate(my_share(batch, rank), loss); });
      const Traffic gathered = traffic(launches, zp::Axis::tp, zp::Collective::Kind::all_gather);
      CHECK(gathered.elements <= batch.y.size() * 2 * 3);
      return train(rank, engine, std::vector{batch, batch}, loss);
    });
  };
  const Run reference = run({}, false);
  for (const bool in_chunks : {false, true}) {
    check_agrees(run({{.tp = 3}}, in_chunks), reference);
    check_agrees(run({{.dp = 2, .tp = 2, .cp = 2}, 3, 2}, in_chunks), reference);
  }
}

struct Convolutions {
  using Plan = zp::Plan<zp::Rule<"wide", zp::ColWise>, zp::Rule<"narrow", zp::RowWise>>;
  zp::Planned<Plan, "wide", zp::Conv2d> wide;
  zp::Planned<Plan, "narrow", zp::Conv2d> narrow;

  explicit Convolutions(const zp::Scope& s)
      : wide(s / "wide", 2, 5, {.kernel = {3, 2}, .padding = 1, .bias = true}),
        narrow(s / "narrow", 5, 3, {.kernel = 2, .stride = {2, 3}, .bias = true}) {}
  auto operator()(const auto& x) const { return narrow(zp::tanh(wide(x))); }
};

TEST_CASE("convolutions split unevenly by a plan, and refuse context parallelism") {
  const Regression batch = regression_batches({3, 4, 5, 2}, {3, 2, 2, 3})[0];
  zp::check_model<Convolutions>(batch, regression_loss, {.layouts = {{{.dp = 2, .tp = 3}, 3, 2}}});
  const Regression even = regression_batches({3, 8, 5, 2}, {3, 4, 2, 3})[0];
  check_mentions(error_of([&] {
                   zp::check_model<Convolutions>(even, regression_loss, {.layouts = {{{.cp = 2}}}});
                 }),
                 {"wide.weight", "cp=2"});
}

TEST_CASE("attention by hand equals the fused one, and keeps its heads split") {
  const Regression batch = regression_batches({3, 5, 8}, {3, 4, 8})[0];
  const auto loss = [](const Bag& bag, const auto& b) {
    const auto q = zp::redistribute<zp::Shard<zp::feature>>(b.x * bag["q"]);
    const auto k = zp::redistribute<zp::Shard<zp::feature>>(b.y * bag["k"]);
    const auto heads = [](const auto& x) {
      return zp::transpose<-3, -2>(zp::unflatten<zp::feature>(x, 2, 4));
    };
    const auto weights = zp::softmax(zp::matmul(heads(q), zp::transpose<-2, -1>(heads(k))) / 2, -1);
    const auto mixed = zp::flatten<-2>(zp::transpose<-3, -2>(zp::matmul(weights, heads(k))));
    static_assert(decltype(mixed)::placement == zp::Shard<zp::feature>::placement);
    const auto fused = zp::attention(q, k, k, {.head_size = 4, .causal = false});
    zp::inspect(mixed - fused, [](const Floats& gap) { CHECK(norm(gap) < 1e-5); });
    const auto dropped = zp::attention(q, k, k, {.head_size = 4, .causal = false, .dropout = 0.3F});
    return zp::mean_loss(zp::redistribute<zp::Replicate>(mixed * dropped));
  };
  zp::check_model<Bag>(batch, loss, {.layouts = {{{.dp = 2, .tp = 2}, 3, 2}}},
                       Bag::Items{{"q", {8}}, {"k", {8}}});
}

TEST_CASE("a model runs twice in one loss, under a pipeline too") {
  using Llama = zp::Llama<zp::LlamaTensorParallel>;
  const zp::TokenBatch pairs{random_tokens({4, 4}, 11, 1), random_tokens({4, 4}, 11, 2)};
  const auto loss = [](const Llama& llama, const auto& b) {
    const auto chosen = zp::log_probabilities(llama(b.x), b.y);
    return zp::mean_loss(zp::softplus(zp::log_probabilities(llama(b.y), b.x) - chosen));
  };
  const zp::CheckedLayout deferring{
      {.pp = 2},
      2,
      4,
      {.pipeline = {.schedule = zp::ScheduleKind::zero_bubble}, .recompute = {zp::Region::full}}};
  zp::check_model<Llama>(pairs, loss, {.layouts = {every_axis, deferring}}, tiny);

  const auto looped = [](const Llama& llama, const auto& b) {
    const auto x = llama.embed(b.x);
    const std::optional<std::remove_const_t<decltype(x)>> none;
    return zp::mean_loss(llama.layers(llama.layers(x, none), none));
  };
  zp::check_model<Llama>(pairs, looped, {.layouts = {{{.dp = 2}, 3, 2}}}, tiny);
  check_mentions(
      error_of([&] { zp::check_model<Llama>(pairs, looped, {.layouts = {{{.pp = 2}}}}, tiny); }),
      {"earlier chunk", "pp=1"});
}

TEST_CASE("the last stage can look up a table that its head is tied to") {
  const zp::TokenBatch pairs{random_tokens({4, 4}, 11, 1), random_tokens({4, 4}, 11, 2)};
  using Llama = zp::Llama<zp::LlamaTensorParallel>;
  const auto loss = [](const Llama& llama, const auto& b) {
    const auto x = llama.embed(b.x);
    const auto hidden = llama.layers(x, std::optional<std::remove_const_t<decltype(x)>>());
    return zp::cross_entropy(llama.head(hidden + llama.embed(b.y)), b.x);
  };
  zp::check_model<Llama>(pairs, loss, {.layouts = {every_axis}}, tiny);
}

TEST_CASE("extents of 1 and lengths of the caller's choice are right under a split, or refused") {
  const Regression batch = regression_batches({2, 4, 2}, {2, 4, 1})[0];
  const auto check = [&](const zp::Mesh& mesh, const auto& forward) {
    const auto loss = [&](const Bag& bag, const auto& b) {
      return zp::mean_loss(zp::tanh(zp::redistribute<zp::Replicate>(forward(bag, b))));
    };
    return error_of([&] {
      zp::check_model<Bag>(batch, loss, {.layouts = {{mesh}}},
                           Bag::Items{{"row", {1, 5}}, {"matrix", {2, 6}}, {"square", {2, 2}}});
    });
  };
  CHECK(check({.tp = 2}, [](const Bag& bag, const auto& b) {
          return zp::matmul(zp::redistribute<zp::Shard<-1>>(b.y), bag["row"]);
        }).empty());
  const auto from_the_start = [](const Bag& bag, const auto& b) {
    const auto matrix = zp::redistribute<zp::Shard<1>>(zp::as_tensor(bag["matrix"], b.x));
    return zp::matmul(zp::redistribute<zp::Fanout>(zp::unsqueeze<2>(b.x)), matrix);
  };
  check_mentions(check({.tp = 2}, from_the_start), {"matmul", "from the end"});
  const auto lengthened = [](const Bag& bag, const auto& b) {
    return zp::broadcast(zp::as_tensor(bag["row"], b.x), zp::Shape{b.x.shape()[0], 6, 5});
  };
  check_mentions(check({.cp = 2}, lengthened), {"sequence of 6", "broadcast"});
  const auto of_samples = [](const Bag& bag, const auto& b) {
    return zp::linear(zp::sum(zp::sum(b.x, -1), -1), bag["square"]);
  };
  check_mentions(check({}, of_samples), {"holds the samples"});
}

TEST_CASE("positions make a causal mask for attention by hand") {
  const Regression batch = regression_batches({2, 5, 4}, {2, 5, 4})[0];
  const auto loss = [](const Bag& bag, const auto& b) {
    const auto x = b.x * bag["gain"];
    const auto scores = zp::matmul(x, zp::transpose<-2, -1>(x)) / 2;
    const auto at = zp::cast<float>(zp::positions(x));
    const auto is_later = zp::less(zp::unsqueeze<-1>(at), zp::unsqueeze<-2>(at));
    const auto weights = zp::softmax(zp::where(is_later, -INFINITY, scores), -1);
    const auto mixed = zp::matmul(weights, x);
    zp::inspect(mixed - zp::attention(x, x, x, {.head_size = 4}),
                [](const Floats& gap) { CHECK(norm(gap) < 1e-5); });
    return zp::mse(mixed, b.y);
  };
  zp::check_model<Bag>(batch, loss, {.layouts = {{{.dp = 2}}}}, Bag::Items{{"gain", {4}}});
}

struct WrongSlope {
  ZEROPAR_MATH static auto value(const auto& x) { return x * x; }
  ZEROPAR_MATH static auto derivative(const auto& x) { return 1.9F * x; }
};

TEST_CASE("check_model names the first parameter that differs") {
  const Regression batch = regression_batches({4, 2, 3}, {4, 2, 3})[0];
  const Bag::Items items{{"right", {3}}, {"first", {3}}, {"second", {3}}};
  const auto error_for = [&](const auto& loss, const zp::CheckOptions& options) {
    return error_of([&] { zp::check_model<Bag>(batch, loss, options, items); });
  };
  const auto wrong = [](const Bag& bag, const auto& b) {
    return zp::mse(zp::map(WrongSlope{}, (b.x * bag["first"]) + bag["second"]) + bag["right"], b.y);
  };
  check_mentions(error_for(wrong, {}),
                 {"gradient of first differs from finite differences", "up to second"});
  CHECK(error_for(wrong, {.not_differentiated = {"first", "second"}}).empty());
  const auto by_rank = [](const Bag& bag, const auto& b) {
    const auto rows = static_cast<float>(b.x.shape()[0]);
    return zp::mse(b.x * bag["second"] * rows, b.y);
  };
  check_mentions(error_for(by_rank, {.layouts = {{{.dp = 2}}}}),
                 {"gradient of second differs from that of one rank", "dp=2"});
}

TEST_CASE("inspect sees each micro-batch whole and once, and a field of one column is not split") {
  const zp::Batch batch{random_floats({4, 4, 3}, 1), random_floats({4, 1}, 2)};
  std::atomic<Index> seen = 0;
  const auto loss = [&](const Bag& bag, const auto& b) {
    const auto look = [&](const auto& x, zp::Parameter gain) {
      zp::inspect(zp::redistribute<zp::Shard<zp::feature>>(x), [&](const Floats& values) {
        const Index first = seen.fetch_add(2) % 4;
        CHECK(values == batch.x.rows({first, first + 2}));
      });
      return x * gain;
    };
    return zp::mean_loss(zp::recompute(look, b.x, bag["gain"]) * zp::unsqueeze<2>(b.y));
  };
  const auto run = [&](const Layout& layout) {
    return run_on<Bag>(
        layout, {},
        [&](auto& rank, auto& engine) { return train(rank, engine, std::vector{batch}, loss); },
        Bag::Items{{"gain", {3}}});
  };
  check_agrees(run({{.tp = 2, .cp = 2}, 0, 2}), run({{}, 0, 2}));
  CHECK(seen == 8);
  CHECK(zp::to_string(batch.y.shape()) + zp::to_string(zp::Mesh{}) == "[4, 1]dp=1,tp=1");
}

TEST_CASE("whatever would depend on a rank's samples is refused by name") {
  const Regression batch = regression_batches({4, 4, 4}, {4})[0];
  const auto loss = [](const Bag& bag, const auto& b) {
    const auto refuses = [&](const char* name, const char* cause, const auto& call) {
      // With another number of samples, some shapes do not even fit.
      check_mentions(error_of(call), {name, b.x.shape()[0] == 4 ? cause : ""});
    };
    const auto turned = zp::transpose<0, 2>(b.x);
    refuses("softmax", "holds the samples", [&] { return zp::softmax(turned, zp::feature); });
    refuses("flatten", "holds the samples", [&] { return zp::flatten<0>(b.x); });
    refuses("slice", "holds the samples", [&] { return zp::slice(b.x, 0, {0, 1}); });
    refuses("matmul", "holds the samples", [&] { return zp::matmul(turned, b.x); });
    refuses("square", "holds the samples", [&] { return zp::linear(turned, bag["square"]); });
    refuses("add", "dimension of samples", [&] { return b.x + turned; });
    refuses("product", "dimension of samples", [&] { return b.x * b.y; });
    refuses("add", "dimension of samples", [&] { return zp::sum(b.x, 1) + bag["square"]; });
    refuses("mse", "different dimensions", [&] { return zp::mse(turned, b.x); });
    refuses("attention", "dimension 0",
            [&] { return zp::attention(turned, turned, turned, {.head_size = 2}); });
    refuses("sum", "no dimension of samples",
            [&] { return zp::sum(zp::as_tensor(bag["square"], b.x)); });
    refuses("add", "got a Scalar", [&] { return b.x + zp::sum(b.x); });
    refuses("add", "got a Scalar", [&] { return zp::sum(b.x) + 1; });
    refuses("slice", "no entries", [&] { return zp::slice(b.x, 1, {3, 5}); });
    return zp::mean_loss(zp::pow(zp::as_tensor(bag["square"], b.x), 2)) +
           zp::mean_loss(zp::dropout(turned, 0.5F));
  };
  zp::check_model<Bag>(batch, loss, {.layouts = {{{.dp = 3}, 0, 2}}},
                       Bag::Items{{"square", {4, 4}}});
}

}  // namespace test::algebra_layouts_test
