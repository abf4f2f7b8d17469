// lora FOLDER ADAPTER: adapters teach a frozen GPT-2 to count, and are saved for PEFT.

#include <cstdio>
#include <zeropar/zeropar.hpp>

namespace zp = zeropar;

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: lora FOLDER ADAPTER\n", stderr);
    return 2;
  }
  const zp::GptConfig config = zp::read_gpt_config(argv[1]);
  zp::TokenBatch counting{zp::HostTensor<zp::Token>({2, 8}), zp::HostTensor<zp::Token>({2, 8})};
  for (int i = 0; i < 16; ++i) counting.y[i] = (counting.x[i] = i) + 1;
  const auto loss = [](auto& gpt, auto& micro) { return gpt.loss(micro.x, micro.y); };

  zp::launch<zp::Cpu>({.dp = 2}, [&](auto& rank) {
    const zp::EngineOptions options{.lora = {{.rank = 4, .targets = {"*.c_attn", "*.mlp.*"}}}};
    auto engine = zp::parallelize<zp::Policy<zp::Zero<3>>, zp::Gpt<>>(rank, zp::AdamW{.lr = 0.01F},
                                                                      options, config);
    zp::load_model(engine, argv[1]);
    zp::check_export_folder(engine, argv[2]);  // now, rather than after the training
    const auto mine = zp::own_rows(rank, counting);
    const float before = engine.evaluate(mine, loss).loss();
    for (int step = 0; step < 40; ++step) engine.step(mine, loss);
    const float after = engine.evaluate(mine, loss).loss();
    zp::export_adapter(engine, argv[2], {.source_folder = argv[1]});
    if (rank.index() == 0) std::printf("loss: from %.3f to %.3f\n", before, after);
  });
}
