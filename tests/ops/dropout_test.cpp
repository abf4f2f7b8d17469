#include <algorithm>
#include <numeric>

#include "support/llamas.hpp"

namespace test::dropout_test {

TEST_SUITE_BEGIN("ops");

namespace {

/// What `dropout(ones)` was in each step, read from the gradient of a table with a row per
/// position.
template <class P>
std::vector<Floats> masks(const Layout& layout, float rate, int steps = 1) {
  const zp::Shape shape{6, 8, 5, 7};
  zp::Batch batch{Tokens({6, 8, 5}), Floats(shape)};
  std::iota(batch.x.begin(), batch.x.end(), 0);
  const auto loss = [&](auto& bag, auto& micro) {
    const auto x = zp::redistribute<P>(zp::embedding(micro.x, bag["table"]));
    return static_cast<float>(shape.elements()) *
           zp::mean_loss(zp::redistribute<zp::Replicate>(zp::dropout(x, rate)));
  };
  std::vector<Floats> all;
  const auto body = [&](auto& rank, auto& engine) {
    for (int step = 0; step < steps; ++step) {
      engine.step(my_share(batch, rank), loss);
      const Floats mask = engine.gradient("table");
      if (rank.index() == 0) all.push_back(mask);
    }
  };
  with_engine<Bag>(layout, {}, body, Bag::Items{{"table", {240, 7}}});
  return all;
}

double share_of_equal(const Floats& a, const Floats& b) {
  double equal = 0.0;
  for (Index i = 0; i < a.size(); ++i) equal += (a[i] == 0.0F) == (b[i] == 0.0F) ? 1.0 : 0.0;
  return equal / static_cast<double>(a.size());
}

}  // namespace

TEST_CASE("dropout keeps the stated share, scaled, and no placement or layout changes its mask") {
  const Floats mask = masks<zp::Replicate>({}, 0.25F)[0];
  CHECK(share_of_equal(mask, Floats(mask.shape())) == doctest::Approx(0.25).epsilon(0.03));
  CHECK(*std::max_element(mask.begin(), mask.end()) == doctest::Approx(4.0 / 3));
  for (const zp::ContextMode mode : {zp::ContextMode::ring, zp::ContextMode::all_to_all}) {
    // Four data ranks get 2, 2, 1 and 1 samples.
    const Layout layout{{.dp = 4, .tp = 3, .cp = 2}, 1, 2, {.context = mode}};
    for (const auto& masks_of :
         {masks<zp::Shard<0>>, masks<zp::Shard<zp::seq>>, masks<zp::Shard<2>>,
          masks<zp::Shard<zp::feature>>, masks<zp::Partial>}) {
      CHECK(distance(masks_of(layout, 0.25F, 1)[0], mask) < 1e-4);
    }
  }
}

TEST_CASE("masks differ between steps, micro-batches and seeds") {
  const std::vector<Floats> steps = masks<zp::Replicate>({.micro_batches = 2}, 0.5F, 3);
  const Floats reseeded = masks<zp::Replicate>({.options = {.seed = 1}}, 0.5F)[0];
  for (const double share : {share_of_equal(steps[0], steps[1]), share_of_equal(steps[1], steps[2]),
                             share_of_equal(steps[0].rows({0, 120}), steps[0].rows({120, 240})),
                             share_of_equal(steps[0], reseeded)}) {
    CHECK(std::abs(share - 0.5) < 0.06);
  }
  check_mentions(error_of([] { masks<zp::Replicate>({}, 1.0F); }), {"dropout", "[0, 1)"});
}

TEST_CASE("with both dropouts on, a Llama's gradient is the slope of its loss") {
  const LlamaJob job{.batches = text_batches({2, 8}, 23, 1)};
  const Run run = run_llama({}, job);
  LlamaJob plain = job;
  plain.config.attention_dropout = 0.0F;
  CHECK(run_llama({}, plain).losses != run.losses);

  const double length = total_norm(run.gradients);
  const auto loss_at = [&](double distance) {  // a new engine draws the first step's masks again
    const auto body = [&](auto& rank, auto& engine) {
      for (const auto& [name, gradient] : run.gradients) {
        Floats moved = run.initial.at(name);
        for (Index i = 0; i < moved.size(); ++i)
          moved[i] += static_cast<float>(distance * gradient[i] / length);
        engine.assign(name, moved);
      }
      return train(rank, engine, job.batches, text_loss);
    };
    return double{run_on<SplitLlama>({}, {}, body, job.config).losses[0]};
  };
  CHECK((loss_at(1e-3) - loss_at(-1e-3)) / 2e-3 == doctest::Approx(length).epsilon(1e-3));
}

}  // namespace test::dropout_test
