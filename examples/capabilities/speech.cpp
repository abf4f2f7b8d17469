// speech WHISPER GPT2: Whisper's encoder feeds a frozen GPT-2 through an adaptor, and those two
// learn to make it say what a sound stands for. Both arguments are Hugging Face folders.

#include <cstdio>

#include "whisper.hpp"

namespace zp = zeropar;

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: speech WHISPER GPT2\n", stderr);
    return 2;
  }
  const pretrained::Config whisper(argv[1]);
  const zp::GptConfig gpt = zp::read_gpt_config(argv[2]);
  zp::launch<zp::Cpu>({.dp = 2}, [&](auto& rank) {
    auto engine = zp::parallelize<zp::Policy<zp::Zero<3>>, pretrained::Listener>(
        rank, zp::AdamW{.lr = 1e-3F}, whisper, gpt);
    std::vector<std::string> of_encoder;
    for (const zp::ParameterRecord& record : engine.parameters()) {
      if (record.name.starts_with("model.encoder.")) of_encoder.push_back(record.name);
    }
    engine.load(zp::Safetensors(argv[1]), of_encoder);
    zp::load_model(engine, gpt, argv[2], "llm.");
    const auto mine = zp::own_rows(rank, pretrained::two_sounds(whisper, -1));
    const auto loss = [](auto& listener, auto& micro) { return listener.loss(micro); };
    const float before = engine.evaluate(mine, loss).loss();
    for (int step = 0; step < 40; ++step) engine.step(mine, loss);
    const float after = engine.evaluate(mine, loss).loss();
    if (rank.index() == 0) std::printf("loss: from %.3f to %.3f\n", before, after);
  });
}
