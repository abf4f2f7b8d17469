// Random expressions, with random placements and uneven sizes.

#include <random>

#include "support/cpu.hpp"

namespace test::random_test {

TEST_SUITE_BEGIN("algebra");

using Whole = zp::Tensor<zp::Cpu, float, zp::Replicate>;
using Ids = zp::Ids<zp::Cpu, float>;
constexpr Index rows = 5, length = 12, width = 7;
constexpr unsigned kinds = 17;

struct Step {
  unsigned kind, placement;
  int dim;  // the positions or the features
};

/// Each step has parameters of its own, since one may meet only one kind of placement.
struct Weights {
  zp::Parameter vector, split_vector, table, matrix;

  explicit Weights(const zp::Scope& s)
      : vector(s.parameter("vector", {width}, zp::Init::normal(1.0F))),
        split_vector(s.parameter("split", {width}, zp::Init::normal(1.0F), zp::Shard<0>{})),
        table(s.parameter("table", {length, width}, zp::Init::normal(1.0F))),
        matrix(s.parameter("matrix", {width, width}, zp::Init::normal(0.4F))) {}
};

template <class X>
Whole whole(const X& x) {
  return zp::redistribute<zp::Replicate>(x);
}

/// Takes [rows, length, width] to the same shape, through the placement `P`.
template <class P>
Whole apply(Step step, const Weights& w, const Whole& input, const Ids& ids) {
  const auto x = zp::redistribute<P>(input);
  const int dim = step.dim;
  const auto spread = [&](const auto& reduced) {
    return input +
           (dim == zp::seq ? zp::unsqueeze<1>(whole(reduced)) : zp::unsqueeze<2>(whole(reduced)));
  };
  // A whole tensor joins another placement as one that fans out.
  using Beside = std::conditional_t<std::is_same_v<P, zp::Replicate>, P, zp::Fanout>;
  const auto beside = [&](const Whole& other) { return zp::redistribute<Beside>(other); };
  switch (step.kind) {
    case 0: return spread(zp::sum(x, dim) / 4);
    case 1: return spread(zp::mean(x, dim));
    case 2: return whole(zp::transpose<-2, -1>(zp::dropout(zp::transpose<-2, -1>(x), 0.25F)));
    case 3:
      return whole(zp::concatenate(zp::slice(x, dim, {2, x.shape()[dim]}),
                                   zp::pad(zp::slice(x, dim, {1, 2}), dim, 1, 0), dim));
    case 4: return whole(zp::flatten<-3>(zp::unflatten<-2>(x, 6, 2) * w.split_vector));
    case 5: return input + zp::unsqueeze<2>(whole(zp::gather(x, zp::feature, ids)));
    case 6: return whole(zp::gather(x, zp::seq, ids));
    case 7: return whole(x * beside(zp::unsqueeze<2>(zp::sigmoid(zp::sum(input, -1)))));
    case 8: return whole(zp::matmul(x, w.matrix));
    case 9: return whole(zp::matmul(x, beside(zp::matmul(zp::transpose<1, 2>(input), input))) / 40);
    default: break;
  }
  if constexpr (P::placement.summed()) {
    return whole((x * w.table) - (x / beside(zp::exp(input))));
  } else {
    switch (step.kind) {
      case 10: return whole(zp::softmax(x, dim) * 4);
      case 11: return whole(zp::log_softmax(x, dim));
      case 12: return spread(zp::logsumexp(x, dim));
      case 13: return spread(zp::max(x, dim));
      case 14: return whole(zp::gelu_exact(x + w.table) - w.vector);
      case 15:
        return whole(
            zp::log(zp::softplus(x) +
                    zp::pow((x * x) + 1, w.split_vector / beside(zp::exp(zp::abs(input)) + 3))));
      default:
        return whole(zp::where(zp::less(beside(zp::stop_gradient(input) * 0), 1),
                               zp::sqrt((x * x) + 1), w.vector));
    }
  }
}

struct Block {
  Weights weights;
  zp::Parameter gain;

  explicit Block(const zp::Scope& s)
      : weights(s), gain(s.parameter("gain", {width}, zp::Init::normal(1.0F))) {}

  Whole operator()(const Whole& given, Step step, const Ids& ids) const {
    const Whole x = zp::tanh(given) * gain;
    switch (step.placement) {
      case 0: return apply<zp::Replicate>(step, weights, x, ids);
      case 1: return apply<zp::Fanout>(step, weights, x, ids);
      case 2: return apply<zp::Partial>(step, weights, x, ids);
      case 3: return apply<zp::Shard<-1>>(step, weights, x, ids);
      case 4: return apply<zp::Shard<-2>>(step, weights, x, ids);
      default: return apply<zp::Shard<-3>>(step, weights, x, ids);
    }
  }
};

struct Chain {
  zp::Blocks<Block> blocks;

  explicit Chain(const zp::Scope& s) : blocks(s / "blocks", 2) {}
};

TEST_CASE(
    "a random expression agrees with finite differences and one rank, or is refused by name") {
  constexpr unsigned draws = 6 * kinds;
  std::vector<int> accepted(kinds);
  int with_context = 0;
  for (unsigned draw = 0; draw < draws; ++draw) {
    std::mt19937 random(draw);
    const auto below = [&](unsigned n) { return static_cast<unsigned>(random() % n); };
    const auto dim = [&] { return below(2) == 0 ? zp::seq : zp::feature; };
    const std::array steps{Step{draw % kinds, draw / kinds, dim()},
                           Step{below(kinds), below(6), dim()}};
    const zp::Batch batch{random_floats({rows, length, width}, draw),
                          random_tokens({rows, length}, width, draw)};
    const auto loss = [&](const Chain& chain, const auto& micro) {
      const Whole y =
          chain.blocks.run(1, chain.blocks.run(0, micro.x, steps[0], micro.y), steps[1], micro.y);
      return zp::mse(y, micro.x);
    };
    const zp::Region region = below(2) == 0 ? zp::Region::none : zp::Region::full;
    const zp::CheckedLayout spread{
        {.dp = 2, .tp = 2 + static_cast<int>(below(2)), .pp = 1 + static_cast<int>(below(2))},
        static_cast<int>(below(4)),
        1 + static_cast<int>(below(3)),
        {.recompute = {region}}};
    const zp::CheckedLayout with_cp{{.tp = 2, .cp = 2}};
    INFO("draw ", draw, ": kinds ", steps[0].kind, " and ", steps[1].kind, ", placements ",
         steps[0].placement, " and ", steps[1].placement);
    const std::string error =
        error_of([&] { zp::check_model<Chain>(batch, loss, {.layouts = {spread, with_cp}}); });
    const auto says = [&](const char* part) { return error.find(part) != std::string::npos; };
    const bool only_under_cp = says("cp=2") || says("both tp and cp");
    CHECK_MESSAGE(
        (error.empty() || (!says("check_model") && (only_under_cp || says("redistribute")))),
        error);
    if (error.empty() || only_under_cp) ++accepted[steps[0].kind];
    with_context += error.empty() ? 1 : 0;
  }
  for (const int count : accepted) CHECK(count >= 3);
  CHECK(with_context >= 20);
}

}  // namespace test::random_test
