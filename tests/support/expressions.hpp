#pragma once

// The expressions of tests/fixtures/make_algebra_fixtures.py, on any back end.

#include "support/pretrained.hpp"
#include "support/runs.hpp"

namespace test {

/// x and y are parameters with one row for each sample, so that their gradients can be read.
struct Operands : Bag {
  zp::Conv1d line;
  zp::Conv2d plane;

  explicit Operands(const zp::Scope& s)
      : Bag(s, {{"x", {2, 5, 6}}, {"y", {2, 5, 6}}, {"w", {6}}, {"m", {6, 4}}}),
        line(s / "line", 6, 4, {.kernel = 3, .stride = 2, .padding = 1, .bias = true}),
        plane(s / "plane", 2, 3, {.kernel = {3, 2}, .stride = {1, 2}, .padding = {2, 1}}) {}
};

template <class X, class Ids>
X expression(const std::string& name, const Operands& bag, const X& x, const X& y, const Ids& ids,
             const Ids& mask) {
  const zp::Parameter w = bag["w"];
  const zp::AttentionOptions heads{.head_size = 3, .causal = false};
  if (name == "sum") return x + y - w;
  if (name == "numbers") return 2 - (x / 4) + (3 / ((y * y) + 1));
  if (name == "row_product")
    return x * zp::unsqueeze<-1>(zp::sum(y, -1)) / (zp::pow(zp::as_tensor(w, x), 2) + 1);
  if (name == "exp_log")
    return zp::log(zp::exp(x * 3)) + zp::log(zp::abs(y) * 1e-3F) + zp::sqrt(zp::abs(y));
  if (name == "pow")
    return zp::pow(zp::abs(x) + 0.5F, y) + zp::pow((x * x) + 1, -1.5F) + zp::pow(x / 2, 9) +
           zp::pow(2, x);
  if (name == "clamp") return zp::clamp(x, -0.5F, 0.7F) + zp::clamp(x, y, w);
  if (name == "where") return zp::where(zp::less(x, y), x * y, w);
  if (name == "activations") return zp::gelu_exact(3 * x) + zp::softplus(9 * y);
  if (name == "stop_gradient") return x * zp::stop_gradient(x + y);
  if (name == "reductions") return (zp::mean(x, 1) * zp::max(y, 1)) + zp::logsumexp(x * y, 1);
  if (name == "row_reductions")
    return (zp::mean<-1>(x) * zp::max<-1>(zp::clamp(y, -9, 0.2F))) + zp::logsumexp<-1>(x);
  if (name == "softmax") return zp::softmax(x, -1) + (zp::log_softmax(y, -1) * zp::softmax(y, 1));
  if (name == "heads") return zp::flatten<-2>(zp::transpose<-3, -2>(zp::unflatten<-1>(x, 2, 3)));
  if (name == "far_transpose") return zp::transpose<1, 3>(zp::unflatten<-1>(x, 2, 3));
  if (name == "slices")
    return zp::concatenate(zp::concatenate(zp::pad(zp::slice(x, 1, {1, 3}), 1, 2, 1), y, 1),
                           zp::slice(x, 1, {0, 2}), 1);
  if (name == "gather") return zp::gather(x, -1, ids);
  if (name == "gather_rows") return zp::gather(x, 1, ids);
  if (name == "matmul")
    return zp::matmul(zp::matmul(x, zp::transpose<-2, -1>(y)), zp::matmul(x, bag["m"]));
  if (name == "broadcast_matmul")
    return zp::matmul(zp::unflatten<-1>(x, 2, 3), zp::unsqueeze<1>(zp::slice(y, 1, {0, 3})));
  if (name == "cross_attention")
    return zp::attention(x, zp::slice(y, 1, {0, 3}), zp::slice(x, 1, {2, 5}), heads);
  if (name == "padded_keys")
    return zp::attention(zp::slice(x, 1, {0, 2}), y, x, heads, zp::KeyPadding(mask));
  if (name == "log_probabilities") return zp::log_probabilities(x, ids);
  if (name == "conv1d") return bag.line(x);
  if (name == "conv2d") return bag.plane(zp::unflatten<-1>(x, 3, 2));
  throw std::runtime_error("there is no expression " + name);
}

/// Each value, loss and gradient must be PyTorch's.
template <class B>
void check_expressions() {
  const zp::Safetensors file(ZEROPAR_FIXTURES "/algebra.safetensors");
  const zp::Batch batch{stored_ids(file, "ids"), stored_ids(file, "mask")};
  const auto check = [&](auto& engine, const std::string& name) {
    INFO(name);
    const auto loss = [&](const Operands& bag, const auto& micro) {
      using X = zp::Tensor<B, float, zp::Replicate>;
      const auto rows_of = [&](const char* parameter) {
        const auto all =
            zp::detail::parameter_tensor<float>(micro.x.context(), bag[parameter], X::placement);
        return X(zp::detail::reshaped(all, {2, 5, 6}, X::placement), "a test");
      };
      const X x = rows_of("x"), y = rows_of("y");
      if (name == "smoothed")
        return zp::cross_entropy(x, micro.x, {.label_smoothing = 0.2F, .z_loss = 0.3F});
      const X value = expression(name, bag, x, y, micro.x, micro.y);
      zp::inspect(value, [&](const Floats& found) {
        const Floats expected = stored_floats(file, name + "/value");
        CHECK(distance(found, expected) <= 1e-6 * norm(expected));
      });
      return zp::mean_loss(value * (value + 1));
    };
    CHECK(engine.step(batch, loss).loss() ==
          doctest::Approx(stored_floats(file, name + "/loss")[0]).epsilon(1e-5));
    Named expected;
    for (const auto& record : engine.parameters())
      expected[record.name] = stored_floats(file, concat(name, "/", record.name));
    check_gradients(all_gradients(engine), expected);
  };
  int cases = 0;
  with_engine<Operands, zp::Fp32, B>({}, {.lr = 0.0F}, [&](auto&, auto& engine) {
    engine.load(file);
    for (const std::string& key : file.names()) {
      if (!key.ends_with("/loss")) continue;
      check(engine, key.substr(0, key.find('/')));
      ++cases;
    }
  });
  CHECK(cases == 25);
}

}  // namespace test
