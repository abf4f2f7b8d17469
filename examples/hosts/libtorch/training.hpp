#pragma once

// The loops of the CPU's trainer and of the GPU's.

#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <chrono>
#include <cstdio>
#include <fstream>

#include "transformer.hpp"

namespace gpt {

constexpr int rows = 8, steps = 6;

inline torch::Tensor global_batch(int step, torch::Device device) {
  return (torch::arange(rows * length, device).view({rows, length}) * 5 + step % 2) % vocabulary;
}

/// The whole model, for torch.load.
inline void write_weights(const Transformer& model, const char* path) {
  c10::List<torch::Tensor> weights;
  for (const torch::Tensor& parameter : model.parameters())
    weights.push_back(parameter.detach().cpu());
  const std::vector<char> bytes = torch::jit::pickle_save(weights);
  std::ofstream(path, std::ios::binary).write(bytes.data(), std::ssize(bytes));
}

inline void train_alone(Transformer& model, const char* path) {
  torch::optim::AdamW optimizer(model.parameters(),
                                torch::optim::AdamWOptions(1e-4).weight_decay(0.1).eps(1e-6));
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    const torch::Tensor loss = model.loss(global_batch(step, model.positions.device()));
    loss.backward();
    const double norm = nn::utils::clip_grad_norm_(model.parameters(), 1.0);
    optimizer.step();
    std::printf("loss %.7f norm %.7f\n", loss.item<double>(), norm);
  }
  write_weights(model, path);
}

/// The module's own memory for its parameters.
inline zp::Index bytes_of(const Transformer& model) {
  std::size_t bytes = 0;
  for (const torch::Tensor& parameter : model.parameters()) bytes += parameter.storage().nbytes();
  return static_cast<zp::Index>(bytes);
}

template <class Rank>
void train_sharded(Rank& rank, Transformer& model, int stage, const char* path) {
  const zp::AdamW adamw{
      .lr = 1e-4F, .epsilon = 1e-6F, .weight_decay = 0.1F, .decay_filter = nullptr};
  auto optimizer = zp::shard_optimizer<zp::Policy<zp::Zero<zp::dynamic>>>(
      rank, adamw, model, {.clip = 1.0F, .zero_stage = stage});
  const zp::Range mine = rank.share(zp::Axis::dp, rows);
  for (int step = 0; step < steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    const torch::Tensor tokens =
        global_batch(step, model.positions.device()).slice(0, mine.begin, mine.end);
    optimizer.backward(model.loss(tokens), static_cast<float>(mine.size()));
    const zp::StepReport report = optimizer.step();
    const float loss = report.loss();  // On a GPU, this is the step's only wait.
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    if (rank.index() == 0)
      std::printf("loss %.7f norm %.7f ms %.1f\n", loss, report.grad_norm(), time.count());
  }
  const zp::Index held = rank.memory().peak().total + bytes_of(model);
  optimizer.gather_weights();
  if (rank.index() != 0) return;
  std::printf("state %ld bytes\n", held);
  write_weights(model, path);
}

}  // namespace gpt
