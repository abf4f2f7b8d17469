// gpt_logits FOLDER TP ID...: the logits of these tokens, as raw fp32 on standard output.

#include <cstdio>
#include <string>
#include <zeropar/zeropar.hpp>

namespace zp = zeropar;

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  zp::HostTensor<zp::Token> tokens({1, argc - 3});
  for (int i = 3; i < argc; ++i) tokens[i - 3] = std::stoi(argv[i]);
  zp::launch<zp::Cpu>({.tp = std::stoi(argv[2])}, [&](auto& rank) {
    auto gpt = zp::parallelize_model<zp::Policy<>, zp::Gpt<zp::GptTensorParallel>>(
        rank, zp::read_gpt_config(argv[1]));
    zp::load_model(gpt, argv[1]);
    const auto logits =
        gpt.predict(zp::Batch{tokens, tokens}, [](auto& model, auto& all) { return model(all.x); });
    if (rank.index() == 0)
      std::fwrite(logits.data(), sizeof(float), zp::detail::to_size(logits.size()), stdout);
  });
}
