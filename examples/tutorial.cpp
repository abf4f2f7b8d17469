// tutorial DP TP PP STEPS FOLDER: the program of docs/tutorial.md. It trains until STEPS, from the
// newest checkpoint in FOLDER if there is one.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

template <class Plan>
struct Residual {
  zp::LayerNorm norm;
  zp::Planned<Plan, "up", zp::Linear> up;
  zp::Planned<Plan, "down", zp::Linear> down;

  Residual(const zp::Scope& s, int width)
      : norm(s / "norm", width),
        up(s / "up", width, 4 * width, {.bias = true}),
        down(s / "down", 4 * width, width) {}

  auto operator()(const auto& x) const { return x + down(zp::gelu(up(norm(x)))); }
};

template <class Plan>
struct Classifier {
  zp::Linear stem;  // members stand in the order in which they run
  zp::Blocks<Residual<Plan>> blocks;
  zp::Linear head;

  Classifier(const zp::Scope& s, int features, int width, int classes)
      : stem(s / "stem", features, width),
        blocks(s / "blocks", 4, width),
        head(s / "head", width, classes) {}

  auto operator()(const auto& x) const { return head(blocks(stem(x))); }
};

/// A sample has eight numbers, and its class is the index of the largest of the first four.
struct Points {
  zp::Index size() const { return 4096; }

  auto operator[](zp::Index i) const {
    zp::HostTensor<float> x({8});
    for (int f = 0; f < 8; ++f) x[f] = std::sin(static_cast<float>(i * (f + 1) * (f + 3)));
    const auto largest = std::max_element(x.begin(), x.begin() + 4) - x.begin();
    return zp::Batch{x, zp::HostTensor<zp::Token>(zp::Shape{}, {static_cast<zp::Token>(largest)})};
  }
};

const auto loss = [](auto& model, auto& micro) {
  return zp::cross_entropy(model(micro.x), micro.y);
};

using Split = zp::Plan<zp::Rule<"up", zp::ColWise>, zp::Rule<"down", zp::RowWise>>;
using Policy = zp::Policy<zp::Zero<3>, zp::Accumulate<4>, zp::OneFOneB>;

void train(const zp::Mesh& mesh, zp::Index steps, const std::string& folder) {
  const Points points;
  zp::launch<zp::Cpu>(mesh, [&](auto& rank) {
    auto engine =
        zp::parallelize<Policy, Classifier<Split>>(rank, zp::AdamW{.lr = 3e-3F}, 8, 32, 4);
    zp::DataLoader data(rank, points, {.global_batch = 64, .shuffle_seed = 1});

    zp::TrainerOptions options{.steps = steps, .save_to = folder, .save_every = {.steps = 100}};
    if (zp::find_checkpoint(folder)) options.resume_from = folder;
    if (zp::Trainer(options).fit(engine, data, loss).stopped) throw zp::Error("stopped early");
  });
}

int main(int argc, char** argv) try {
  if (argc != 6) throw zp::Error("the arguments are DP TP PP STEPS FOLDER");
  train({.dp = std::stoi(argv[1]), .tp = std::stoi(argv[2]), .pp = std::stoi(argv[3])},
        std::stoi(argv[4]), argv[5]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "tutorial: %s\n", error.what());
  return 1;
}
