// speech FOLDER: frames pass through an encoder and an adaptor into a frozen GPT-2's embeddings,
// and those two learn to make it say what the frames stand for.

#include <cstdio>
#include <zeropar/zeropar.hpp>

namespace zp = zeropar;

template <class Frames, class FrameMask, class Tokens, class Labels>
struct Utterances {
  Frames frames;         // [rows, frames, 4]
  FrameMask frame_mask;  // 0 for padding
  Tokens tokens;         // negative where a frame goes
  Labels labels;         // -1 is ignored
};

struct Listener {
  zp::Linear encoder, adaptor;
  zp::Frozen<zp::Gpt<>> language;

  Listener(const zp::Scope& s, const zp::GptConfig& config)
      : encoder(s / "encoder", 4, 16),
        adaptor(s / "adaptor", 16, config.hidden),
        language(s / "llm", config) {}

  zp::Loss loss(const auto& batch) const {
    const auto x = encoder(batch.frames);
    const auto heard = x + zp::attention(x, x, x, {.head_size = 8, .causal = false},
                                         zp::padding(batch.frame_mask));
    const auto frames = adaptor(zp::gelu(heard));
    const auto text = language.embed(zp::replace_negative(batch.tokens, 0));
    const auto logits = language.from_embeddings(zp::splice(text, frames, batch.tokens));
    return zp::cross_entropy(logits, zp::replace_negative(batch.labels, zp::ignored_label));
  }
};

/// Row r has a prompt of r tokens, then r + 1 frames of its own sound, and should answer 10 + r.
auto utterances() {
  using Ids = zp::HostTensor<zp::Token>;
  Utterances<zp::HostTensor<float>, Ids, Ids, Ids> batch{zp::HostTensor<float>({4, 4, 4}),
                                                         Ids({4, 4}), Ids({4, 8}), Ids({4, 8})};
  std::fill(batch.labels.begin(), batch.labels.end(), -1);
  for (zp::Index row = 0; row < 4; ++row) {
    for (zp::Index frame = 0; frame <= row; ++frame) {
      batch.frames[(16 * row) + (4 * frame) + row] = 1.0F;
      batch.frame_mask[(4 * row) + frame] = 1;
      batch.tokens[(8 * row) + row + frame] = -1;
    }
    batch.labels[(8 * row) + (2 * row)] = static_cast<zp::Token>(10 + row);
  }
  return batch;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: speech FOLDER\n", stderr);
    return 2;
  }
  const zp::GptConfig config = zp::read_gpt_config(argv[1]);
  zp::launch<zp::Cpu>({.dp = 2}, [&](auto& rank) {
    auto engine =
        zp::parallelize<zp::Policy<zp::Zero<3>>, Listener>(rank, zp::AdamW{.lr = 0.02F}, config);
    zp::load_model(engine, config, argv[1], "llm.");
    const auto mine = zp::own_rows(rank, utterances());
    const auto loss = [](auto& listener, auto& micro) { return listener.loss(micro); };
    const float before = engine.evaluate(mine, loss).loss();
    for (int step = 0; step < 60; ++step) engine.step(mine, loss);
    const float after = engine.evaluate(mine, loss).loss();
    if (rank.index() == 0) std::printf("loss: from %.3f to %.3f\n", before, after);
  });
}
