#include <atomic>
#include <numbers>
#include <thread>

#include "backend/cpu/arrays.hpp"

namespace test::vector_test {

namespace functions = zp::detail::functions;

TEST_SUITE_BEGIN("backend");

namespace {

/// Calls `body(workers, rows, columns)` on every path, with sizes that have tails and many tasks.
template <class Body>
void for_each_size(const Body& body) {
  const Index sizes[][2] = {{0, 5}, {1, 1}, {70, 1}, {3, 16}, {131, 277}};
  for_each_path([&](cpu::Workers& workers) {
    for (const auto& size : sizes) {
      INFO(size[0], " x ", size[1]);
      body(workers, size[0], size[1]);
    }
  });
}

double silu(double x) { return x / (1 + std::exp(-x)); }
double relu(double x) { return std::max(x, 0.0); }
double gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x))));
}
double slope(double (*f)(double), double x) { return (f(x + 1e-7) - f(x - 1e-7)) / 2e-7; }

template <class T, class Function>
void check_activation(cpu::Workers& workers, Index n, double (*f)(double)) {
  Array<T> x(n, 1, 3.0F), dy(n, 2), y(n, 3);
  if (n > 2) x.data()[0] = zp::from_float<T>(-200.0F), x.data()[1] = zp::from_float<T>(200.0F);
  cpu::compute(workers,
               kernels::map_values(Function{}, kernels::MapLayout::dense(n), y.data(), x.data()));
  y.check([&](Index i) { return f(x[i]); });
  cpu::compute(workers, kernels::map_gradients(Function{}, kernels::MapLayout::dense(n), {y.data()},
                                               dy.data(), x.data()));
  y.check([&](Index i) { return dy[i] * slope(f, x[i]); }, 1e-5);
}

/// An element's sample, its position or query, and its inner index or key; then its head.
struct Place {
  Index row = 0, down = 0, across = 0, head = 0;
};

/// 256 x 256 elements of either kind of mask, from `first`.
std::vector<bool> mask_from(bool of_weights, const kernels::Noise& noise, Place first = {}) {
  std::vector<bool> kept;
  for (Index down = first.down; down < first.down + 256; ++down) {
    for (Index across = first.across; across < first.across + 256; ++across) {
      kept.push_back(of_weights
                         ? zp::detail::keeps_weight(noise, first.row, first.head, down, across)
                         : zp::detail::keeps_element(noise, first.row, down, across));
    }
  }
  return kept;
}

/// Both masks keep an element with this probability, to within five standard deviations.
void check_overlap(const std::vector<bool>& a, const std::vector<bool>& b, double probability) {
  double both = 0.0;
  for (std::size_t i = 0; i < a.size(); ++i) both += a[i] && b[i] ? 1 : 0;
  const auto n = static_cast<double>(a.size());
  CHECK(std::abs((both / n) - probability) < 5 * std::sqrt(probability * (1 - probability) / n));
}

}  // namespace

TEST_CASE_TEMPLATE("element-wise kernels match fp64", T, float, zp::BFloat16, zp::Float16) {
  for_each_size([](cpu::Workers& workers, Index rows, Index columns) {
    const Index n = rows * columns;
    check_activation<T, functions::Relu>(workers, n, relu);
    check_activation<T, functions::Silu>(workers, n, silu);
    check_activation<T, functions::Gelu>(workers, n, gelu);
    check_activation<T, functions::Sigmoid>(workers, n,
                                            [](double x) { return 1 / (1 + std::exp(-x)); });
    check_activation<T, functions::Tanh>(workers, n, [](double x) { return std::tanh(x); });

    Array<T> a(n, 1), b(n, 2), c(n, 3), y(n, 4), z(n, 5), factor(columns, 6);
    cpu::compute(workers, kernels::Add<T>{y.data(), a.data(), b.data(), n});
    y.check([&](Index i) { return a[i] + b[i]; });
    cpu::compute(workers, kernels::AddMany<T>{y.data(), {a.data(), b.data(), c.data()}, 3, n});
    y.check([&](Index i) { return a[i] + b[i] + c[i]; });
    cpu::compute(workers, kernels::map_values(functions::SwiGlu{}, kernels::MapLayout::dense(n),
                                              y.data(), a.data(), b.data()));
    y.check([&](Index i) { return silu(a[i]) * b[i]; });
    cpu::compute(workers,
                 kernels::map_gradients(functions::SwiGlu{}, kernels::MapLayout::dense(n),
                                        {y.data(), z.data()}, c.data(), a.data(), b.data()));
    y.check([&](Index i) { return c[i] * b[i] * slope(silu, a[i]); });
    z.check([&](Index i) { return c[i] * silu(a[i]); });
    const auto by_column = kernels::MapLayout::matrix(rows, columns, {columns, columns, 0});
    cpu::compute(workers, kernels::map_values(functions::Product{}, by_column, y.data(), a.data(),
                                              factor.data()));
    y.check([&](Index i) { return a[i] * factor[i % columns]; });
  });
}

TEST_CASE("powers of two are within 3 ulp, vanish for masked scores, and pass a NaN on") {
  std::vector<float> x{-INFINITY, -126.6F, NAN};
  const std::size_t special = x.size();
  for (int step = -125000; step <= 127000; step += 7) x.push_back(static_cast<float>(step) / 1000);
  for_each_path([&](cpu::Workers& workers) {
    std::vector<float> y(x.size());
    workers.for_elements(std::ssize(x),
                         [from = x.data(), to = y.data()](auto lanes)
                             ZEROPAR_INLINE { lanes.store(to, power_of_two(lanes.load(from))); });
    CHECK(y[0] == 0.0F);
    CHECK(y[1] == 0.0F);
    CHECK(std::isnan(y[2]));
    double worst = 0.0;
    for (std::size_t i = special; i < x.size(); ++i) {
      const double wanted = std::exp2(double{x[i]});
      worst = std::max(worst, std::abs(y[i] - wanted) / std::ldexp(0x1p-23, std::ilogb(wanted)));
    }
    CHECK(worst <= 3.0);
  });
}

TEST_CASE_TEMPLATE("Accumulate adds in fp32", T, float, zp::BFloat16, zp::Float16) {
  for_each_size([](cpu::Workers& workers, Index rows, Index columns) {
    Array<T> x(rows * columns, 1);
    Array<float> total(rows * columns, 2);
    const Array<float> before = total;
    cpu::compute(workers, kernels::Accumulate<T>{total.data(), x.data(), rows * columns});
    total.check([&](Index i) { return before[i] + x[i]; });
  });
}

TEST_CASE_TEMPLATE("a shard's dropout has the whole tensor's mask", T, float, zp::BFloat16,
                   zp::Float16) {
  struct Case {
    Index samples, sequence, inner;
    zp::detail::ShardMap map;
  };
  const Case cases[] = {{0, 3, 5, {}},
                        {2, 0, 5, {}},
                        {2, 3, 0, {}},
                        {2, 3, 1, {}},
                        {2, 4, 2501, {}},
                        {2, 3, 37, {1, 3, 2}},
                        {2, 3, 35, {7, 21, 7}},
                        {1, 3, 2200, {1100, 3300, 1100}},
                        {1, 3, 150, {150, Index{1} << 36, (Index{1} << 35) - 77}}};
  const kernels::Noise noise = quarter_noise(some_step);
  for (const Case& c : cases) {
    INFO(c.samples, " x ", c.sequence, " x ", c.inner);
    const Array<T> x(c.samples * c.sequence * c.inner, 1);
    for_each_path([&](cpu::Workers& workers) {
      Array<T> y = x;
      cpu::compute(
          workers,
          kernels::Dropout<T>{
              y.data(), y.data(), c.samples, c.sequence, c.inner, {4, 2, 10}, c.map, noise});
      y.check(
          [&](Index i) {
            const Index position = i / c.inner % c.sequence;
            const bool kept = zp::detail::keeps_element(noise, i / c.inner / c.sequence,
                                                        position + (position < 2 ? 4 : 14),
                                                        c.map.global(i % c.inner));
            return kept ? x[i] * 4 / 3 : 0.0;
          },
          0.0);
    });
  }
}

TEST_CASE("masks keep the share asked for, and are unrelated wherever anything differs") {
  const kernels::Noise noise = quarter_noise(some_step);
  for (const bool of_weights : {false, true}) {
    CAPTURE(of_weights);
    const std::vector<bool> mask = mask_from(of_weights, noise);
    check_overlap(mask, mask, 0.75);
    const auto unrelated = [&](const std::vector<bool>& other) {
      check_overlap(mask, other, 0.75 * 0.75);
    };
    const auto changed = [&](const auto& change) {
      kernels::StepState state = some_step;
      kernels::Noise other = quarter_noise(state);
      change(other, state);
      return mask_from(of_weights, other);
    };
    unrelated(changed([](auto& n, auto&) { n.seed ^= 1; }));
    unrelated(changed([](auto& n, auto&) { n.seed ^= std::uint64_t{1} << 63; }));
    unrelated(changed([](auto& n, auto&) { ++n.call; }));
    unrelated(changed([](auto&, auto& s) { ++s.attempted_steps; }));
    unrelated(changed([](auto&, auto& s) { s.attempted_steps += Index{1} << 32; }));
    unrelated(changed([](auto& n, auto& s) { ++n.call, --s.attempted_steps; }));
    unrelated(mask_from(!of_weights, noise));
    if (of_weights) unrelated(mask_from(true, noise, {.head = 1}));
    for (const Index shift : {1, 2, 4, 8, 16, 32}) {  // within a Philox call, and between two
      unrelated(mask_from(of_weights, noise, {.down = shift}));
      unrelated(mask_from(of_weights, noise, {.across = shift}));
    }
    const std::vector<bool> next_sample = mask_from(of_weights, noise, {.row = 1});
    unrelated(next_sample);
    CHECK((next_sample == changed([](auto& n, auto&) { ++n.first_row; })));
    CHECK((next_sample == changed([](auto&, auto& s) { ++s.first_sample; })));
  }
}

TEST_CASE("dropout compares its threshold exactly, and drops a NaN too") {
  const kernels::Noise noise = quarter_noise(some_step);
  const zp::detail::ElementMask mask(zp::detail::ElementMask::source(noise), 0, 0);
  for_each_path([&](cpu::Workers& workers) {
    const auto keeps = [&](const kernels::StepState* state, std::uint32_t threshold) {
      float x = NAN;
      kernels::Dropout<float> dropout{&x, &x, 1, 1, 1, {}, {}, noise};
      dropout.noise.state = state;
      dropout.noise.threshold = threshold;
      cpu::compute(workers, dropout);
      return x != 0.0F;
    };
    CHECK(keeps(nullptr, 0));
    CHECK(keeps(&some_step, mask.draw(0)));
    CHECK(!keeps(&some_step, mask.draw(0) + 1));
    CHECK(!keeps(&some_step, 1 << 16));
  });
}

TEST_CASE("CountPositions and Rotary follow a map of positions") {
  const zp::detail::PositionMap map{2, 1, 3};
  const std::vector<zp::Token> wanted{2, 6, 7, 2, 6, 7};
  constexpr Index pairs = 19;
  Array<float> x(pairs * 2 * 6, 1), table(pairs * 2 * 8, 2);
  for_each_path([&](cpu::Workers& workers) {
    std::vector<zp::Token> ids(6);
    cpu::compute(workers, kernels::CountPositions{nullptr, 2, 0, map});
    cpu::compute(workers, kernels::CountPositions{ids.data(), 2, 3, map});
    CHECK((ids == wanted));
    Array<float> y = x;
    cpu::compute(workers, kernels::Rotary<float>{y.data(), x.data(), table.data(), 6, 3, 1,
                                                 2 * pairs, false, map});
    y.check([&](Index i) {
      const Index angle = (pairs * 2 * wanted[zp::detail::to_size(i / pairs / 2)]) + (i % pairs);
      const double partner = i / pairs % 2 == 0 ? -x[i + pairs] : x[i - pairs];
      return (x[i] * table[angle]) + (partner * table[angle + pairs]);
    });
  });
}

TEST_CASE_TEMPLATE("reductions match fp64", T, float, zp::BFloat16, zp::Float16) {
  for_each_size([](cpu::Workers& workers, Index rows, Index columns) {
    const Index n = rows * columns;
    Array<T> a(n, 1), b(n, 2);
    Array<float> target(n, 3), sums(columns, 4), total(1, 5);
    const Array<float> sums_before = sums, total_before = total;
    cpu::compute(workers,
                 kernels::ColumnSum<T>{sums.data(), a.data(), b.data(), rows, columns, true});
    sums.check(
        [&](Index c) {
          return sums_before[c] + sum_over(rows, [&](Index r) {
                   return a[(r * columns) + c] * b[(r * columns) + c];
                 });
        },
        2e-5);
    cpu::compute(workers, kernels::Total<T>{total.data(), a.data(), n});
    cpu::compute(workers, kernels::SquaredDistance<T>{total.data(), a.data(), target.data(), n});
    total.check([&](Index) {
      return total_before[0] +
             sum_over(n, [&](Index i) { return a[i] + std::pow(a[i] - target[i], 2); });
    });
  });
}

TEST_CASE_TEMPLATE("RMSNorm with a residual matches fp64", T, float, zp::BFloat16, zp::Float16) {
  for_each_size([](cpu::Workers& workers, Index rows, Index columns) {
    const Index n = rows * columns;
    Array<T> a(n, 1), b(n, 2), w(columns, 3), x(n, 4), y(n, 5), dy(n, 6), dx(n, 7);
    Array<float> inverse(rows, 8), dw(columns, 9);
    const Array<T> dx_before = dx;
    cpu::compute(workers, kernels::RmsNormForward<T>{y.data(), inverse.data(), a.data(), w.data(),
                                                     rows, columns, 0.5F, b.data(), x.data()});
    cpu::compute(workers,
                 kernels::RmsNormBackward<T>{dx.data(), dw.data(), dy.data(), x.data(),
                                             inverse.data(), w.data(), rows, columns, true, false});
    const auto row_mean = [&](Index row, const auto& term) {
      return sum_over(columns, [&](Index c) { return term((row * columns) + c); }) /
             static_cast<double>(columns);
    };
    const auto normed = [&](Index i) { return x[i] * inverse[i / columns]; };
    x.check([&](Index i) { return a[i] + b[i]; });
    inverse.check([&](Index r) {
      return 1 / std::sqrt(row_mean(r, [&](Index i) { return x[i] * x[i]; }) + 0.5);
    });
    y.check([&](Index i) { return normed(i) * w[i % columns]; });
    dw.check(
        [&](Index c) {
          return sum_over(
              rows, [&](Index r) { return dy[(r * columns) + c] * normed((r * columns) + c); });
        },
        2e-5);
    double overlap = 0.0;
    dx.check([&](Index i) {
      if (i % columns == 0) {
        overlap =
            row_mean(i / columns, [&](Index j) { return dy[j] * w[j % columns] * normed(j); });
      }
      return dx_before[i] +
             (((dy[i] * w[i % columns]) - (normed(i) * overlap)) * inverse[i / columns]);
    });
  });
}

TEST_CASE_TEMPLATE("cross-entropy matches fp64, also on large logits", T, float, zp::BFloat16,
                   zp::Float16) {
  for_each_size([](cpu::Workers& workers, Index rows, Index columns) {
    Array<T> logits(rows * columns, 1, 40.0F), dlogits(rows * columns, 2);
    Array<float> mask(rows, 3), log_sum_exp(rows, 4), total(1, 5, 1e-20F);
    Tokens labels = random_tokens({rows}, columns, 6);
    if (rows > 1) labels[1] = zp::ignored_label;
    const kernels::Targets targets{labels.data(), mask.data(), rows};
    std::vector<kernels::RowSummary> summaries(zp::detail::to_size(rows));
    const float seed = 0.25F;
    cpu::compute(workers,
                 kernels::SummarizeLogits<T>{summaries.data(), logits.data(), targets, columns, 0});
    cpu::compute(workers, kernels::CrossEntropyForward{total.data(), log_sum_exp.data(),
                                                       summaries.data(), 1, targets});
    cpu::compute(workers,
                 kernels::CrossEntropyBackward<T>{dlogits.data(), logits.data(), log_sum_exp.data(),
                                                  &seed, targets, columns, 0});
    log_sum_exp.check([&](Index r) {
      return std::log(
          sum_over(columns, [&](Index c) { return std::exp(logits[(r * columns) + c]); }));
    });
    const auto row_loss = [&](Index r) {
      return r == 1 ? 0.0 : mask[r] * (log_sum_exp[r] - logits[(r * columns) + labels[r]]);
    };
    total.check([&](Index) { return sum_over(rows, row_loss); }, 2e-4);
    dlogits.check([&](Index i) {
      const Index r = i / columns;
      const double p = std::exp(logits[i] - log_sum_exp[r]);
      return r == 1 ? 0.0 : (p - (labels[r] == i % columns ? 1 : 0)) * mask[r] * seed;
    });
  });
}

TEST_CASE("every fp16 value widens exactly, and every boundary between two rounds to even") {
  // One step past the largest is 2^16, from halfway to which a value becomes infinite.
  const auto value = [](int bits) {
    const int exponent = bits >> 10;
    return std::ldexp(static_cast<float>((bits & 0x3ff) + (exponent > 0 ? 0x400 : 0)),
                      std::max(exponent, 1) - 25);
  };
  constexpr int infinite = 0x7c00;
  std::vector<float> wide;
  std::vector<zp::Float16> nearest;
  const auto add = [&](float x, int bits) {
    wide.insert(wide.end(), {x, -x});
    for (const int sign : {0, 0x8000}) nearest.push_back({static_cast<std::uint16_t>(bits | sign)});
  };
  for (int bits = 0; bits < infinite; ++bits) add(value(bits), bits);
  add(INFINITY, infinite);
  const Index exact = std::ssize(wide);
  for (int bits = 0; bits < infinite; ++bits) {
    const float middle = (value(bits) + value(bits + 1)) / 2;
    add(std::nextafter(middle, 0.0F), bits);
    add(middle, bits + (bits % 2));
    add(std::nextafter(middle, INFINITY), bits + 1);
  }
  add(1e-40F, 0);
  add(3e38F, infinite);
  for_each_path([&](cpu::Workers& workers) {
    std::vector<zp::Float16> narrowed(wide.size());
    std::vector<float> widened(zp::detail::to_size(exact));
    cpu::compute(workers, kernels::Convert<float, zp::Float16>{narrowed.data(), wide.data(),
                                                               std::ssize(wide)});
    cpu::compute(workers,
                 kernels::Convert<zp::Float16, float>{widened.data(), nearest.data(), exact});
    CHECK(std::ranges::equal(narrowed, nearest, {}, &zp::Float16::bits, &zp::Float16::bits));
    CHECK(std::equal(widened.begin(), widened.end(), wide.begin(), [](float a, float b) {
      return a == b && std::signbit(a) == std::signbit(b);
    }));
  });
}

TEST_CASE_TEMPLATE("a NaN survives vector code and rounding", T, zp::BFloat16, zp::Float16) {
  for_each_path([](cpu::Workers& workers) {
    for (const std::uint32_t bits : {0x7fffffffU, 0x7f800001U}) {
      std::vector<float> x(19, zp::detail::from_bits<float>(bits));
      std::vector<T> y(x.size());
      cpu::compute(workers, kernels::Convert<float, T>{y.data(), x.data(), 19});
      cpu::compute(workers, kernels::map_values(functions::Relu{}, kernels::MapLayout::dense(19),
                                                y.data(), y.data()));
      CHECK(std::all_of(y.begin(), y.end(), [](T v) { return std::isnan(zp::to_float(v)); }));
    }
  });
}

TEST_CASE("each kernel of a backward pass carries an fp16 overflow on, for loss scaling to see") {
  using T = zp::Float16;
  constexpr Index rows = 3, columns = 20, n = rows * columns;
  for_each_path([&](cpu::Workers& workers) {
    Array<T> dy(n, 1), x(n, 2), a(n, 3), b(n, 4), c(n, 5);
    Array<float> wide(n, 6), any(n, 7);
    dy.data()[0] = zp::from_float<T>(INFINITY);
    x.data()[0] = zp::from_float<T>(-200.0F);  // where no activation has a slope
    const auto overflows = [&](const auto& kernel, auto&... outputs) {
      ((outputs.data()[0] = {}), ...);
      cpu::compute(workers, kernel);
      return (!std::isfinite(outputs[0]) && ...);
    };
    const float scale = 0x1p32F;
    const zp::Token ids[rows] = {};
    CHECK(overflows(kernels::TotalBackward<T>{a.data(), &scale, n}, a));
    CHECK(overflows(
        kernels::SquaredDistanceBackward<T>{a.data(), x.data(), any.data(), &scale, 2.0F, n}, a));
    CHECK(overflows(
        kernels::CrossEntropyBackward<T>{
            a.data(), x.data(), any.data(), &scale, {ids, nullptr, rows}, columns, 0},
        a));
    CHECK(overflows(kernels::map_gradients(functions::Relu{}, kernels::MapLayout::dense(n),
                                           {a.data()}, dy.data(), x.data()),
                    a));
    CHECK(overflows(kernels::map_gradients(functions::Gelu{}, kernels::MapLayout::dense(n),
                                           {a.data()}, dy.data(), x.data()),
                    a));
    CHECK(overflows(kernels::map_gradients(functions::SwiGlu{}, kernels::MapLayout::dense(n),
                                           {a.data(), b.data()}, dy.data(), x.data(), x.data()),
                    a, b));
    CHECK(overflows(
        kernels::Rotary<T>{a.data(), dy.data(), any.data(), rows, rows, 1, columns, true}, a));
    CHECK(overflows(kernels::RmsNormBackward<T>{a.data(), wide.data(), dy.data(), x.data(),
                                                any.data(), x.data(), rows, columns, false, false},
                    a, wide));
    CHECK(overflows(kernels::ColumnSum<T>{wide.data(), dy.data(), nullptr, rows, columns, false},
                    wide));
    CHECK(overflows(kernels::EmbeddingBackward<T>{wide.data(), dy.data(), ids, rows, columns, 0, 1},
                    wide));
    CHECK(overflows(kernels::Gemm<T, T>{a.data(), dy.data(), x.data(), rows, rows, columns}, a));
    CHECK(overflows(
        kernels::Gemm<T, float>{wide.data(), dy.data(), x.data(), columns, 1, rows, true}, wide));

    Array<T> qkv(n, 8), out(n, 9);
    const kernels::AttentionShape shape{1, rows, 1, 1, columns, 0.2F, true};
    const T* q = qkv.data();
    cpu::compute(workers, kernels::AttentionForward<T>{out.data(), any.data(), q, q, q, shape});
    CHECK(overflows(kernels::AttentionBackward<T>{a.data(), b.data(), c.data(), dy.data(), q, q, q,
                                                  out.data(), any.data(), shape},
                    a, b, c));
  });
}

TEST_CASE("a side stream runs beside its caller, and an event holds the record it was waited at") {
  zp::Cpu::Device device({});
  zp::Cpu::Stream side(device, zp::detail::StreamRole::side),
      other(device, zp::detail::StreamRole::side);
  zp::Cpu::Event event(device);
  std::atomic<int> allowed = 0, finished = 0;
  const auto gated = [&](int gate) {
    side.compose([&, gate](auto&) {
      while (allowed < gate) std::this_thread::yield();
      finished = gate;
    });
    side.record(event);
  };
  gated(1);
  other.wait(event);
  gated(2);
  CHECK(finished == 0);
  allowed = 1;
  other.synchronize();
  CHECK(finished == 1);
  allowed = 2;
  event.synchronize();
  CHECK(finished == 2);
}

}  // namespace test::vector_test
