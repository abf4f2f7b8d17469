// generate FOLDER TP ID...: a GPT-2 folder, split over TP ranks, continues these token ids.

#include <cstdio>
#include <string>
#include <zeropar/zeropar.hpp>

namespace zp = zeropar;

int main(int argc, char** argv) {
  if (argc < 4) {
    std::fputs("usage: generate FOLDER TP ID...\n", stderr);
    return 2;
  }
  const zp::GptConfig config = zp::read_gpt_config(argv[1]);
  std::vector<zp::Token> prompt;
  for (int i = 3; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  zp::launch<zp::Cpu>({.tp = std::stoi(argv[2])}, [&](auto& rank) {
    auto gpt = zp::parallelize_model<zp::Policy<>, zp::Gpt<zp::GptTensorParallel>>(rank, config);
    zp::load_model(gpt, argv[1]);
    const zp::Index room = config.max_positions - std::ssize(prompt);
    const auto made =
        zp::generate(gpt, {prompt}, {.max_new_tokens = std::min<zp::Index>(room, 30)});
    if (rank.index() != 0) return;
    for (const zp::Token token : made[0].tokens) std::printf("%d ", token);
    std::puts("");
  });
}
