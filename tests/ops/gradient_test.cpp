// Every operation's gradients against central differences. Inputs are rows of a table, so the
// gradient of an input is checked as that of a parameter.

#include <numeric>

#include "support/cpu.hpp"

namespace test::gradient_test {

TEST_SUITE_BEGIN("ops");

namespace {

constexpr Index rows = 2, length = 3, width = 8;

template <class Ids, class Target, class Labels, class Mask>
struct Fields {
  Ids ids;
  Target target;
  Labels labels;
  Mask mask;
};

using Whole = zp::Tensor<zp::Cpu, float, zp::Replicate>;
using Ids = zp::Ids<zp::Cpu, float>;
using Input = zp::Input<zp::Cpu, float>;

struct Inputs {
  const Bag& bag;
  const Fields<Ids, Input, Ids, Input>& micro;

  Whole operator()(const std::string& name) const { return zp::embedding(micro.ids, bag[name]); }
  zp::Loss fit(const Whole& y) const { return zp::mse(y, micro.target); }
};

Bag::Item input(const std::string& name, Index columns = width) {
  return {name, {rows * length, columns}};
}

void check_against_differences(const Bag::Items& items, zp::Loss (*loss_of)(const Inputs&)) {
  Fields<Tokens, Floats, Tokens, Floats> batch{
      Tokens({rows, length}), random_floats({rows, length, width}, 1),
      Tokens({rows, length}, {7, 0, zp::ignored_label, 3, 3, 5}),
      Floats({rows, length}, {1.0F, 0.5F, 1.0F, 0.0F, 2.0F, 1.0F})};
  std::iota(batch.ids.begin(), batch.ids.end(), 0);
  const auto loss = [&](const Bag& bag, auto& micro) { return loss_of({bag, micro}); };
  const auto body = [&](auto&, auto& engine) {
    engine.step(batch, loss);
    for (const Bag::Item& item : items) {
      const Floats weights = engine.weights(item.name);
      Floats slopes(item.shape);
      for (Index i = 0; i < weights.size(); ++i) {
        // Short enough never to cross relu's kink.
        const float h = std::min(0.01F, std::abs(weights[i]) / 2);
        const auto loss_at = [&](float shift) {
          Floats shifted = weights;
          shifted[i] += shift;
          engine.assign(item.name, shifted);
          return engine.evaluate(batch, loss).loss();
        };
        slopes[i] = (loss_at(h) - loss_at(-h)) / (2 * h);
      }
      engine.assign(item.name, weights);
      CAPTURE(item.name);
      REQUIRE(norm(slopes) > 0.0);
      CHECK(distance(engine.gradient(item.name), slopes) <= 3e-3 * norm(slopes));
    }
  };
  with_engine<Bag>({.micro_batches = 2}, {.lr = 0.0F}, body, items);
}

}  // namespace

TEST_CASE("embedding and mse") {
  check_against_differences({input("x")}, [](const Inputs& in) { return in.fit(in("x")); });
  check_against_differences({input("x"), input("y")},
                            [](const Inputs& in) { return zp::mse(in("x"), in("y")); });
}

TEST_CASE("linear") {
  check_against_differences({input("x", 5), {"w", {width, 5}}}, [](const Inputs& in) {
    return in.fit(zp::linear(in("x"), in.bag["w"]));
  });
}

TEST_CASE("add_bias and scale, by a vector and by a scalar") {
  for (const zp::Shape& shape : {zp::Shape{width}, zp::Shape{}}) {
    check_against_differences({input("x"), {"a", shape}, {"b", shape}}, [](const Inputs& in) {
      return in.fit(zp::add_bias(zp::scale(in("x"), in.bag["a"]), in.bag["b"]));
    });
  }
}

TEST_CASE("arithmetic, sums along a dimension, concatenate and binary_cross_entropy") {
  check_against_differences({input("x"), input("y")}, [](const Inputs& in) {
    const Whole x = in("x");
    return in.fit(((x * in("y")) - (-x * x / 4.0F)) * 0.5F);
  });
  check_against_differences({input("x", 3), input("y", 5)}, [](const Inputs& in) {
    return in.fit(zp::concatenate(in("x"), in("y")));
  });
  check_against_differences({input("x")}, [](const Inputs& in) {
    return zp::binary_cross_entropy(zp::sum(in("x"), zp::feature), in.micro.mask) +
           zp::mean_loss(zp::gelu(zp::sum(in("x"), zp::seq)));
  });
}

TEST_CASE("activations") {
  check_against_differences({input("x")},
                            [](const Inputs& in) { return in.fit(zp::sigmoid(in("x"))); });
  check_against_differences({input("x")},
                            [](const Inputs& in) { return in.fit(zp::tanh(in("x"))); });
  check_against_differences({input("x")},
                            [](const Inputs& in) { return in.fit(zp::relu(in("x"))); });
  check_against_differences({input("x")},
                            [](const Inputs& in) { return in.fit(zp::silu(in("x"))); });
  check_against_differences({input("x")},
                            [](const Inputs& in) { return in.fit(zp::gelu(in("x"))); });
  check_against_differences({input("x"), input("y")},
                            [](const Inputs& in) { return in.fit(zp::swiglu(in("x"), in("y"))); });
}

TEST_CASE("rms_norm, alone and with a residual") {
  check_against_differences({input("x"), {"w", {width}}}, [](const Inputs& in) {
    return in.fit(zp::rms_norm(in("x"), in.bag["w"], 0.1F));
  });
  check_against_differences({input("x"), input("y"), {"w", {width}}}, [](const Inputs& in) {
    const auto [sum, normed] = zp::add_rms_norm(in("x"), in("y"), in.bag["w"], 0.1F);
    return in.fit(zp::swiglu(sum, normed));
  });
}

TEST_CASE("rotary") {
  check_against_differences({input("x")}, [](const Inputs& in) {
    return in.fit(zp::rotary(in("x"), {.head_size = 4, .theta = 9.0}));
  });
}

TEST_CASE("attention with grouped heads, causal and not") {
  const Bag::Items items{input("q"), input("k", 4), input("v", 4)};
  check_against_differences(items, [](const Inputs& in) {
    return in.fit(zp::attention(in("q"), in("k"), in("v"), {.head_size = 2}));
  });
  check_against_differences(items, [](const Inputs& in) {
    return in.fit(zp::attention(in("q"), in("k"), in("v"), {.head_size = 4, .causal = false}));
  });
}

TEST_CASE("cross_entropy, with and without a mask") {
  check_against_differences(
      {input("x")}, [](const Inputs& in) { return zp::cross_entropy(in("x"), in.micro.labels); });
  check_against_differences({input("x")}, [](const Inputs& in) {
    return zp::cross_entropy(in("x"), in.micro.labels, in.micro.mask);
  });
}

TEST_CASE("losses of several terms, one of them twice") {
  check_against_differences({input("x")}, [](const Inputs& in) {
    const Whole x = in("x");
    const zp::Loss fit = in.fit(x);
    return fit + (0.5F * zp::mean_loss(x)) + (zp::sum_loss(zp::silu(x), 7.0F) * -0.3F) + fit;
  });
}

TEST_CASE("a tensor with many consumers, some of which work in place or lead nowhere") {
  check_against_differences({input("x"), {"w", {width, width}}}, [](const Inputs& in) {
    const Whole x = in("x");
    const Whole turned = zp::rotary(x, {.head_size = 4});
    const Whole unused = zp::linear(x, in.bag["w"]);
    const Whole y = zp::linear(x + x, in.bag["w"]) + turned + zp::swiglu(x, x);
    return (0.02F * in.fit(y + turned)) + zp::cross_entropy(x, in.micro.labels);
  });
}

}  // namespace test::gradient_test
