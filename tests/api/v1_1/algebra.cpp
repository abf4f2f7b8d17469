// algebra GPT2_FOLDER OUTPUT_FOLDER: the tensor algebra, and a model with operations of the user's
// own that is checked, trained and exported. It uses only the second folder.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <source_location>
#include <stdexcept>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

static_assert(ZEROPAR_VERSION >= 10100);

void require(bool holds, std::source_location at = std::source_location::current()) {
  if (!holds) throw std::runtime_error("line " + std::to_string(at.line()) + " does not hold");
}

bool is_near(float a, float b) { return std::abs(a - b) < 1e-4F; }

void expect(const auto& x, const std::vector<float>& wanted,
            std::source_location at = std::source_location::current()) {
  bool same = false;
  zp::inspect(x, [&](const zp::HostTensor<float>& values) {
    same = std::ranges::equal(values, wanted, is_near);
  });
  require(same, at);
}

struct TimesSquare {
  ZEROPAR_MATH static auto value(const auto& a, const auto& b) { return a * b * b; }
  ZEROPAR_MATH static auto derivative(const auto& a, const auto& b) {
    return zp::Slopes{b * b, 2.0F * a * b};
  }
};

struct Centred {
  ZEROPAR_MATH static void forward(const auto& row) {
    const float mean =
        row.sum([](const auto& x) ZEROPAR_INLINE { return x; }) / static_cast<float>(row.size());
    row.write([&](const auto& x) ZEROPAR_INLINE { return x - mean; });
  }
  ZEROPAR_MATH static void backward(const auto& row) {
    const float mean = row.sum([](const auto& /*x*/, const auto& dy) ZEROPAR_INLINE {
      return dy;
    }) / static_cast<float>(row.size());
    row.write([&](const auto& /*x*/, const auto& dy) ZEROPAR_INLINE { return dy - mean; });
  }
};

struct Twice : zp::PerItem {
  float* to;
  const float* from;
  zp::Index count;

  zp::Index items() const { return count; }
  ZEROPAR_HOST_DEVICE void operator()(zp::Index i) const { to[i] = 2 * from[i]; }
  zp::KernelCost cost() const { return {.bytes = 8.0 * static_cast<double>(count)}; }
};

auto doubled(const auto& x) {
  const auto twice = [&context = x.context(), count = x.size()](float* to, const float* from) {
    context.run(Twice{{}, to, from, count});
  };
  const auto backward = [twice](const float* dy, const auto& dx, const float* /*from*/) {
    twice(dx[0], dy);
  };
  return zp::operation<zp::Replicate>(x.shape(), twice, backward, x);
}

using Plan = zp::Plan<zp::Rule<"*.o_proj", zp::RowWise>, zp::Rule<"*.down_proj", zp::RowWise>,
                      zp::Rule<"*_proj", zp::ColWise>>;

struct Block {
  zp::RmsNorm norm;
  zp::SelfAttention<Plan> attention;
  zp::GatedMlp<Plan> mlp;

  explicit Block(const zp::Scope& s)
      : norm(s / "norm", 8, 1e-6F, zp::NormGain::one_plus_weight),
        attention(s / "self_attn", 8,
                  zp::SelfAttentionOptions{
                      .heads = 2,
                      .kv_heads = 1,
                      .attention = {.head_size = 4, .window = s.block_index() + 2, .score_cap = 5},
                      .rotary = {.share = 0.5},
                      .norm = zp::QueryKeyNorm::per_head}),
        mlp(s / "mlp", 8, 8, zp::GatedMlpOptions{.activation = zp::Activation::gelu}) {}

  auto operator()(const auto& x) const {
    return x + mlp(norm(zp::add_in_next_norm(x, attention(x))));
  }
};

struct Model {
  zp::Conv2d patches;
  zp::Conv1d smooth;
  zp::Parameter gain;
  zp::Blocks<Block> blocks;
  zp::Linear head;

  explicit Model(const zp::Scope& s)
      : patches(s / "patches", 1, 8, {.kernel = zp::Extents2d(1, 2)}),
        smooth(s / "smooth", 8, 8, zp::ConvOptions<zp::Index>{.kernel = 3, .padding = 1}),
        gain(s.parameter("gain", {}, zp::Init::constant(0.5F))),
        blocks(s / "blocks", 1),
        head(s / "head", 8, 2) {
    s.compare_across_ranks("smoothing", 0.1F, zp::Setting::training);
  }

  // The input is [batch, seq, 2], which is read as an image with one channel.
  auto operator()(const auto& x) const {
    const auto state = smooth(zp::flatten<1>(patches(zp::unsqueeze<-1>(x))));
    return blocks(doubled(zp::map_rows(Centred{}, zp::map(TimesSquare{}, state + 1.0F, gain))));
  }
};

// Here x is [[[1, 2], [3, 5]]], and the ids are [[1, 0]].
zp::Loss known_values(const Model& model, const auto& x, const auto& ids) {
  expect((zp::pow(x, 2.0F) / x) - 1.0F, {0, 1, 2, 4});
  expect(zp::where(zp::less(x, 2.5F), -x, zp::clamp(x, 0.0F, 4.0F)), {-1, -2, 3, 4});
  expect(zp::equal(x, 2.0F), {0, 1, 0, 0});
  expect(zp::log(zp::exp(zp::stop_gradient(zp::sqrt(zp::abs(-x * x))))), {1, 2, 3, 5});
  expect(zp::softplus(x) - zp::softplus(-x), {1, 2, 3, 5});
  expect(zp::gelu_exact(x), {0.841345F, 1.9545F, 2.99595F, 5});
  expect(zp::soft_cap(x, 2.0F), {0.924234F, 1.523188F, 1.810297F, 1.973229F});
  expect(zp::gated(x, x, zp::Activation::gelu) / zp::gelu(x), {1, 2, 3, 5});
  expect(x * zp::as_tensor(model.gain, x), {0.5F, 1, 1.5F, 2.5F});
  expect(zp::cast<float>(ids), {1, 0});

  expect(zp::matmul(x, zp::transpose<-2, -1>(x)), {5, 13, 13, 34});
  expect(zp::sum(zp::unflatten<zp::feature>(x, 1, 2), -1), {3, 8});
  expect(zp::pad(zp::slice(x, zp::feature, {1, 2}), zp::feature, 0, 1), {2, 0, 5, 0});
  expect(zp::concatenate(x, -x, zp::seq), {1, 2, 3, 5, -1, -2, -3, -5});
  expect(zp::broadcast(zp::unsqueeze<-1>(zp::max(x, -1)), x.shape()), {2, 2, 5, 5});
  expect(zp::gather(x, zp::feature, ids), {2, 3});
  expect(zp::mean<zp::seq>(x), {2, 3.5F});
  expect(zp::softmax(x, -1), {0.268941F, 0.731059F, 0.119203F, 0.880797F});
  expect(zp::log_softmax(x, -1) + zp::unsqueeze<-1>(zp::logsumexp(x, -1)), {1, 2, 3, 5});
  expect(zp::attention(x, x, x, {.head_size = 2, .window = 1}), {1, 2, 3, 5});
  expect(zp::attention(zp::slice(x, zp::seq, {1, 2}), x, x, {.head_size = 2, .causal = false},
                       zp::KeyPadding(ids)),
         {1, 2});

  expect(zp::map(TimesSquare{}, x, x), {1, 8, 27, 125});
  expect(doubled(zp::map_rows(Centred{}, x)), {-1, 1, -2, 2});

  expect(zp::log_probabilities(x, ids), {-0.313262F, -2.126928F});
  const auto state = model(x);
  expect(zp::head_log_probabilities(model.head, state, ids) -
             zp::log_probabilities(model.head(state), ids),
         {0, 0});
  return zp::cross_entropy(
      x, ids, zp::CrossEntropyOptions{.label_smoothing = 0.2F, .z_loss = 0.1F, .accuracy = true});
}

int main(int /*argc*/, char** argv) {
  const std::string out = argv[2];
  std::filesystem::remove_all(out);

  const zp::Batch batch{zp::HostTensor<float>({2, 2, 2}, {1, 2, 3, 5, -1, 0, 2, -2}),
                        zp::HostTensor<zp::Token>({2, 2}, {1, 0, 0, 1})};
  const auto loss = [](auto& model, auto& micro) {
    return zp::head_loss(model.head, model(micro.x), micro.y,
                         {.label_smoothing = 0.1F, .z_loss = 1e-3F, .logit_cap = 10});
  };
  const zp::CheckedLayout split{.mesh = {.dp = 2, .tp = 2}, .zero_stage = 3};
  zp::check_model<Model>(batch, loss, zp::CheckOptions{.layouts = {split}});

  zp::launch<zp::Cpu>({}, {.threads = 1}, [&](auto& rank) {
    auto engine = zp::parallelize<zp::Policy<>, Model>(rank, zp::AdamW{.lr = 0.01F});
    const zp::Averages known = engine.evaluate(
        zp::Batch{batch.x.rows({0, 1}), batch.y.rows({0, 1})},
        [](auto& model, auto& micro) { return known_values(model, micro.x, micro.y); });
    require(is_near(known.loss(), 2.751924F) && is_near(known.statistics().at("accuracy"), 0.5F));

    const float before = engine.evaluate(batch, loss).loss();
    for (int step = 0; step < 30; ++step) engine.step(batch, loss);
    const float after = engine.evaluate(batch, loss).loss();
    require(after < 0.5F * before);

    zp::export_model(engine, out);
    auto fresh = zp::parallelize<zp::Policy<>, Model>(rank, zp::AdamW{});
    zp::load_model(fresh, out);
    require(is_near(fresh.evaluate(batch, loss).loss(), after));
  });
}
