#include "support/standalone.hpp"

namespace test::standalone_test {

TEST_SUITE_BEGIN("embedding");

TEST_CASE("a ColWise Linear runs on the caller's arrays") {
  for (const int tp : {1, 2, 3}) zp::launch<zp::Cpu>({.tp = tp}, check_standalone_linear<zp::Cpu>);
}

TEST_CASE("a standalone norm on sequence shards sums its gradient over tp, once per pass") {
  const Floats x = random_floats({1, 4, 3}, 1);
  const Floats dy = random_floats({1, 4, 3}, 2);
  const auto gradient_on = [&](int tp) {
    Floats result({3});
    zp::launch<zp::Cpu>({.tp = tp}, [&](zp::Rank<zp::Cpu>& rank) {
      const zp::Range mine = rank.share(zp::Axis::tp, 4);
      const auto own = [&](const Floats& all) {
        return std::span(all.data() + (3 * mine.begin), zp::detail::to_size(3 * mine.size()));
      };
      const Floats weight({3}, {1, 2, 3});
      Floats gradient({3});
      std::vector<float> y(own(x).size());
      auto layer = zp::standalone<zp::RmsNorm>(rank, 3);
      layer.bind("weight", weight.data(), gradient.data());
      for (int pass = 0; pass < 2; ++pass)
        layer.backward(layer.forward<zp::Shard<zp::seq>>(x.shape(), own(x), y), own(dy));
      const std::vector<float> trained = y;
      layer.evaluate<zp::Shard<zp::seq>>(x.shape(), own(x), y);
      CHECK(y == trained);
      CHECK(rank.memory().live()[zp::Use::activations] == 0);
      if (rank.index() == 0) result = gradient;
    });
    return result;
  };
  const Floats whole = gradient_on(1);
  CHECK(norm(whole) > 1.0);
  CHECK(distance(gradient_on(2), whole) <= 1e-5 * norm(whole));
}

struct Dropping {
  explicit Dropping(const zp::Scope& /*scope*/) {}
  auto operator()(const zp::Tensor<zp::Cpu, float, zp::Replicate>& x) const {
    return zp::dropout(x, 0.5F);
  }
};

TEST_CASE("a standalone layer's masks are those of one rank, however dp shares the rows") {
  const auto masks_on = [](int dp) {
    const std::vector<float> ones(std::size_t{6} * 32, 1.0F);
    std::vector<float> y(ones.size());
    zp::launch<zp::Cpu>({.dp = dp}, [&](zp::Rank<zp::Cpu>& rank) {
      const zp::Range rows = rank.share(zp::Axis::dp, 6);
      const std::size_t count = zp::detail::to_size(32 * rows.size());
      auto layer = zp::standalone<Dropping>(rank);
      if (6 % dp != 0) layer.set_first_row(rows.begin);
      layer.forward({rows.size(), 1, 32}, {ones.data(), count},
                    {y.data() + (32 * rows.begin), count});
    });
    return y;
  };
  for (const int dp : {2, 3, 4}) CHECK(masks_on(dp) == masks_on(1));
}

TEST_CASE("standalone layers draw masks of their own, and keep their input") {
  zp::launch<zp::Cpu>({}, [](zp::Rank<zp::Cpu>& rank) {
    std::vector<float> ones(64, 1.0F);
    const auto mask_of = [&](auto& layer) {
      std::vector<float> y(64);
      layer.forward({1, 1, 64}, ones, y);
      return y;
    };
    auto first = zp::standalone<Dropping>(rank);
    auto second = zp::standalone<Dropping>(rank);
    auto twin = zp::standalone<Dropping>(rank);
    twin.set_seed(0);
    const std::vector<float> mask = mask_of(first);
    CHECK(mask_of(second) != mask);
    CHECK(mask_of(twin) == mask);
    CHECK(mask_of(first) != mask);
    check_mentions(error_of([&] { first.forward({1, 1, 64}, ones, ones); }),
                   {"overlaps the input"});
  });
}

}  // namespace test::standalone_test
