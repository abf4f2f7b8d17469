#pragma once

#include <cstdio>
#include <string>
#include <zeropar/training.hpp>

namespace zp = zeropar;

/// The text file that the first argument names, one token per byte, in samples of 32.
struct ByteText {
  ByteText(int argc, char** argv)
      : files({argc > 1 ? argv[1] : "LICENSE"}, 256), samples(files, 32) {}

  zp::TokenFiles files;
  zp::TokenSamples samples;
};

inline constexpr auto own_loss = [](auto& model, auto& micro) {
  return model.loss(micro.x, micro.y);
};

/// Trains on the text, and prints the first and the last loss.
void train_on(auto& engine, const ByteText& text, int steps) {
  zp::DataLoader data(engine.rank(), text.samples, {.global_batch = 8, .shuffle_seed = 1});
  const float first = engine.step(data.next(), own_loss).loss();
  float last = first;
  for (int step = 1; step < steps; ++step) last = engine.step(data.next(), own_loss).loss();
  if (engine.rank().index() == 0) std::printf("loss: from %.3f to %.3f\n", first, last);
}
