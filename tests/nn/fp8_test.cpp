// FP8 against PyTorch, from tests/fixtures/make_fp8_fixtures.py.

#include "optim/references.hpp"
#include "support/temp_folder.hpp"
#include "support/tower.hpp"

namespace test::fp8_test {

TEST_SUITE_BEGIN("nn");

namespace {

Floats recorded(const std::string& name) {
  static const zp::Safetensors file(ZEROPAR_FIXTURES "/fp8.safetensors");
  return reference(name, file);
}

/// The input is a parameter, so that its gradient can be read.
struct OneLayer {
  zp::Parameter input;
  zp::Blocks<zp::Linear> layers;

  explicit OneLayer(const zp::Scope& s)
      : input(s.parameter("input", {21, 32}, zp::Init::constant(0.0F))),
        layers(s / "layers", 1, 32, 48, zp::LinearOptions{.bias = false}) {}
  auto operator()(const auto& zeros) const { return layers[0](zeros + input); }
};

Floats as_sample(const Floats& rows) {
  return {{1, rows.shape()[0], rows.shape()[1]}, {rows.begin(), rows.end()}};
}

Run run_tower_in_fp8(Layout layout, Index size, float input = 0.5F) {
  layout.options.fp8 = true;
  std::vector<Regression> batches = regression_batches({4, size}, {4, size}, 2);
  batches[1].x[0] = input;
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, batches, regression_loss);
  };
  return run_on<Tower, zp::Bf16>(layout, zp::AnyOptimizer{zp::AdamW{}}, body, Index{3}, size, true);
}

}  // namespace

TEST_CASE("every finite bf16 value in range is rounded as PyTorch's float8 types round it") {
  for (const auto& [name, format] :
       {std::pair{"e4m3", zp::detail::e4m3}, {"e5m2", zp::detail::e5m2}}) {
    const Floats firsts = recorded(name);
    Index wrong = 0;
    for (std::uint32_t code = 0; code + 1 < firsts.size(); ++code) {
      for (auto bits = static_cast<std::uint16_t>(firsts[code]);
           bits < static_cast<std::uint16_t>(firsts[code + 1]); ++bits) {
        const float value = zp::to_float(zp::BFloat16{bits});
        wrong += format.encode(value) != code || format.encode(-value) != code + 128 ? 1 : 0;
      }
      wrong += format.encode(format.decode(code)) != code ? 1 : 0;
    }
    CHECK(firsts.size() > 120);
    CHECK(wrong == 0);
  }
  CHECK(zp::detail::e4m3.scale_for(448.0F) == 1.0F);
  CHECK(zp::detail::e4m3.scale_for(450.0F) == 2.0F);
  CHECK(zp::detail::e5m2.scale_for(0.0F) > 0.0F);
}

TEST_CASE("a layer's three products in FP8 are PyTorch's") {
  const Regression batch{Floats({1, 21, 32}), as_sample(recorded("dy"))};
  for (const int stage : {0, 3}) {
    with_engine<OneLayer, zp::Fp8>({{}, stage}, zp::AdamW{.lr = 0.0F}, [&](auto&, auto& engine) {
      engine.assign("input", recorded("x"));
      engine.assign("layers.0.weight", recorded("w"));
      engine.step(batch, [](auto& model, auto& micro) {
        return zp::sum_loss(model(micro.x) * micro.y, 1.0F);
      });
      const Floats y =
          engine.predict(batch, [](auto& model, auto& micro) { return model(micro.x); });
      const auto check = [](const Floats& found, const Floats& wanted, double tolerance) {
        CHECK(distance(Floats(wanted.shape(), {found.begin(), found.end()}), wanted) <=
              tolerance * norm(wanted));
      };
      // A sum in another order can change the last bit of a few results in bf16.
      check(y, recorded("y"), 1e-4);
      check(engine.gradient("input"), recorded("dx"), 1e-4);
      check(engine.gradient("layers.0.weight"), recorded("dw"), 1e-6);
    });
  }
}

TEST_CASE("weights have the same bits whether they are kept, gathered in 8 bits or offloaded") {
  const Run kept = run_tower_in_fp8({{.dp = 4}, 2, 2}, 48);
  CHECK(run_tower_in_fp8({{.dp = 4}, 3, 2}, 48).same_bits_as(kept));
  const zp::ZeroOptions nearby{.overlap = true, .secondary_size = 2};
  CHECK(run_tower_in_fp8({{.dp = 4}, 3, 2, {.zero = nearby}}, 48).same_bits_as(kept));
  const TempFolder disk;
  CHECK(run_tower_in_fp8(on_disk({{.dp = 4}, 3, 2}, disk.path()), 48).same_bits_as(kept));
}

TEST_CASE("ZeRO-3 gathers a byte for each weight, unless an operation reads the weight itself") {
  const Regression batch{Floats({2, 21, 32}), random_floats({2, 21, 48}, 1)};
  for (const bool reads_weight : {false, true}) {
    const auto loss = [&](auto& model, auto& micro) {
      auto fit = zp::mse(model(micro.x), micro.y);
      if (!reads_weight) return fit;
      const auto row = zp::slice(micro.x + model.input, 1, {0, 1});
      return fit + zp::mean_loss(row * model.layers[0].weight());
    };
    Index gathered = 0;
    const auto run = [&](int stage) {
      return run_on<OneLayer, zp::Fp8>(
          {{.dp = 2}, stage}, zp::AdamW{}, [&](auto& rank, auto& engine) {
            engine.assign("input", recorded("x"));
            rank.observe_collectives([&](const zp::Group&, auto calls, auto&) {
              for (const zp::Collective& call : calls) {
                if (rank.index() == 0 && call.kind == zp::Collective::Kind::all_gather &&
                    std::string_view(call.subject).starts_with("the unit of layers"))
                  gathered = 2 * call.count * zp::size_of(call.dtype);
              }
            });
            return train(rank, engine, std::vector{batch, batch}, loss);
          });
    };
    const Run resident = run(2);
    CHECK(run(3).same_bits_as(resident));
    CHECK(gathered == 32 * 48 * (reads_weight ? 2 : 1));
  }
}

TEST_CASE("a value that is not finite is not hidden by the scale") {
  for (const float bad : {INFINITY, NAN})
    CHECK(!std::isfinite(run_tower_in_fp8({}, 16, bad).norms[1]));
}

TEST_CASE("what FP8 cannot take is refused by name") {
  check_mentions(error_of([] { run_tower_in_fp8({}, 24); }),
                 {"multiples of 16", "layers.0.linear.weight"});
  check_mentions(error_of([] { run_tower_in_fp8({{.tp = 2}}, 48); }), {"split over tp=2"});
  check_mentions(error_of([] {
                   run_tower({.options = {.fp8 = true}}, regression_batches({1, 16}, {1, 16}), 1);
                 }),
                 {"bf16, not fp32"});
}

}  // namespace test::fp8_test
