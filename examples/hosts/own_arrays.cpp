// A trainer with its own arrays and its own backward pass. zeropar adds up the ranks' gradients,
// and each rank keeps only its share of AdamW's state.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>
#include <zeropar/training.hpp>
namespace zp = zeropar;

constexpr int features = 32, samples = 64;

struct Regression {
  std::vector<float> weights = std::vector<float>(features), gradient = weights;

  /// Returns the mean loss of these samples, and leaves the gradient of that mean in `gradient`.
  float forward_and_backward(zp::Range batch) {
    const auto count = static_cast<float>(batch.size());
    std::ranges::fill(gradient, 0.0F);
    float loss = 0.0F;
    for (zp::Index sample = batch.begin; sample < batch.end; ++sample) {
      const auto input = [&](std::size_t i) {
        return std::sin(static_cast<float>(sample) * static_cast<float>(i + 1));
      };
      float error = input(1) - input(0);  // The target is the first input less the second.
      for (std::size_t i = 0; i < features; ++i) error += weights[i] * input(i);
      for (std::size_t i = 0; i < features; ++i) gradient[i] += 2 * error * input(i) / count;
      loss += error * error / count;
    }
    return loss;
  }
};

void train(int ranks) {
  zp::launch<zp::Cpu>({.dp = ranks}, [&](auto& rank) {
    Regression model;
    const std::vector<zp::BorrowedParameter> parameters{{.name = "weights",
                                                         .weights = model.weights.data(),
                                                         .dtype = zp::DType::fp32,
                                                         .shape = {features},
                                                         .gradient = model.gradient.data()}};
    auto optimizer =
        zp::shard_optimizer<zp::Policy<zp::Zero<2>>>(rank, zp::AdamW{.lr = 0.02F}, parameters);

    const zp::Range batch = rank.share(zp::Axis::dp, samples);
    for (int step = 0; step <= 100; ++step) {
      const float loss = model.forward_and_backward(batch);
      optimizer.add_gradients(static_cast<float>(batch.size()), loss);
      const auto report = optimizer.step();  // It updates model.weights.
      if (rank.index() == 0 && step % 25 == 0)
        std::printf("ranks %d  step %d  loss %.5f\n", ranks, step, report.loss());
    }
  });
}

int main() {
  train(1);
  train(4);
}
