// whisper FOLDER: loads a Whisper, such as openai/whisper-tiny, and teaches it two sounds.

#include "whisper.hpp"

#include <cstdio>

namespace zp = zeropar;

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: whisper FOLDER\n", stderr);
    return 2;
  }
  const pretrained::Config config(argv[1]);
  zp::launch<zp::Cpu>({.dp = 2}, [&](auto& rank) {
    auto engine = zp::parallelize<zp::Policy<zp::Zero<3>>, pretrained::Whisper>(
        rank, zp::AdamW{.lr = 1e-3F}, config);
    zp::load_model(engine, argv[1]);
    const auto mine = zp::own_rows(rank, pretrained::two_sounds(config, 1));
    const auto loss = [](auto& whisper, auto& micro) { return whisper.loss(micro); };
    const float before = engine.evaluate(mine, loss).loss();
    for (int step = 0; step < 20; ++step) engine.step(mine, loss);
    const float after = engine.evaluate(mine, loss).loss();
    if (rank.index() == 0) std::printf("loss: from %.3f to %.3f\n", before, after);
  });
}
