#include "support/tower.hpp"

namespace test::statistics_test {

TEST_SUITE_BEGIN("train");

namespace {

double mean_of(const Floats& values) {
  double sum = 0.0;
  for (const float value : values) sum += value;
  return sum / static_cast<double>(values.size());
}

doctest::Approx near(double value) { return doctest::Approx(value).epsilon(1e-5); }

template <class Body>
void with_tower(const Layout& layout, const Body& body) {
  with_engine<Tower>(layout, {.lr = 0.01F}, body, Index{2}, Index{4}, true);
}

}  // namespace

TEST_CASE("statistics are global means under every layout, and change no gradient") {
  const std::vector<Regression> batches = regression_batches({5, 4, 4}, {5, 4, 4}, 2);
  const Run plain = run_tower({}, batches, 2);
  const auto loss = [](auto& tower, auto& micro) {
    const auto y = tower(micro.x);
    const zp::Loss error = zp::mse(y, micro.y);
    return error.with("input", zp::mean_loss(micro.x))
        .with("rows", static_cast<double>(micro.x.shape()[0]))
        .with("both", (2.0F * error) + zp::sum_loss(zp::silu(y), 0.0F) + zp::mean_loss(micro.y))
        .with("never", std::nullopt);
  };
  struct Case {
    Layout layout;
    double rows;  // of a sample's micro-batch, on average
  };
  for (const Case& c : {Case{{}, 5.0}, Case{{{.dp = 2, .tp = 2}, 3, 2}, 7.0 / 5},
                        Case{{{.pp = 2, .cp = 2}, 2, 3}, 9.0 / 5}, Case{{{.dp = 7}, 1}, 1.0}}) {
    INFO(c.layout.name());
    with_tower(c.layout, [&](auto& rank, auto& engine) {
      for (std::size_t step = 0; step < batches.size(); ++step) {
        const Regression& all = batches[step];
        const zp::Averages evaluated = engine.evaluate(my_share(all, rank), loss);
        const zp::StepReport report = engine.step(my_share(all, rank), loss);
        if (step == 0) check_gradients(all_gradients(engine), plain.gradients);
        CHECK(report.loss() == near(plain.losses[step]));
        CHECK(report.averages().loss() == report.loss());
        for (const zp::Averages& averages : {evaluated, report.averages()}) {
          const auto statistics = averages.statistics();
          CHECK(statistics.size() == 3);
          CHECK(statistics.at("input") == near(mean_of(all.x)));
          CHECK(statistics.at("rows") == near(c.rows));
          CHECK(statistics.at("both") == near((2 * plain.losses[step]) + mean_of(all.y)));
        }
      }
    });
  }
}

TEST_CASE("a statistic that some ranks lack is the mean over the others, by weight") {
  const Regression all = regression_batches({4, 1, 4}, {4, 1, 4})[0];
  with_tower({{.dp = 3}}, [&](auto& rank, auto& engine) {  // 2, 1 and 1 rows
    const std::optional<double> values[] = {1.0, std::nullopt, 7.0};
    const auto loss = [&](auto& tower, auto& micro) {
      return regression_loss(tower, micro).with("some", values[rank.index()]);
    };
    CHECK(engine.step(my_share(all, rank), loss).averages().statistics().at("some") == near(3.0));
    CHECK(engine.step(my_share(all, rank), regression_loss).averages().statistics().empty());
  });
}

TEST_CASE("averages of uneven batches add up to those of one batch with all their samples") {
  const Regression all = regression_batches({5, 2, 4}, {5, 2, 4})[0];
  const auto loss = [](auto& tower, auto& micro) {
    return (regression_loss(tower, micro) + (0.5F * zp::mean_loss(micro.y)))
        .with("x", zp::mean_loss(micro.x));
  };
  with_tower({}, [&](auto& /*rank*/, auto& engine) {
    zp::Averages sum;
    for (const zp::Range rows : {zp::Range{0, 4}, zp::Range{4, 4}, zp::Range{4, 5}})
      sum += engine.evaluate(Regression{all.x.rows(rows), all.y.rows(rows)}, loss);
    CHECK(sum.loss() == near(engine.evaluate(all, loss).loss()));
    CHECK(sum.weight() == 40.0);
    CHECK(sum.statistics().at("x") == near(mean_of(all.x)));
  });
}

TEST_CASE("ranks that name different statistics are told, and so is a bad name") {
  const Regression batch = regression_batches({1, 1, 4}, {1, 1, 4})[0];
  const auto error_with = [&](auto& engine, const std::vector<std::string>& names) {
    return error_of([&] {
      engine.evaluate(batch, [&](auto& tower, auto& micro) {
        zp::Loss loss = regression_loss(tower, micro);
        for (const std::string& name : names) loss = loss.with(name, 1.0);
        return loss;
      });
    });
  };
  using Names = std::vector<std::string>;
  for (const Names& second : {Names{}, Names{"b", "a"}, Names{"a", "c"}}) {
    with_tower({{.dp = 2}}, [&](auto& rank, auto& engine) {
      check_mentions(error_with(engine, rank.index() == 0 ? Names{"a", "b"} : second),
                     {"different statistics", "nullopt"});
    });
  }
  with_tower({}, [&](auto& /*rank*/, auto& engine) {
    check_mentions(error_with(engine, {"a", "a"}), {"two statistics named a"});
    for (const std::string& name : {std::string(), std::string("a\nb"), std::string(48, 'a')})
      check_mentions(error_with(engine, {name}), {"1 to 47 printable"});
    for (int i = 0; i < 16; ++i) CHECK(error_with(engine, {concat(i)}).empty());
    check_mentions(error_with(engine, {"more"}), {"more", "at most 16"});
  });
}

}  // namespace test::statistics_test
