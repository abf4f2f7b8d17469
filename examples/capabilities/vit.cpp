// vit FOLDER: loads a vision transformer, such as google/vit-base-patch16-224, and teaches it that
// two striped images are classes 0 and 1.

#include "vit.hpp"

#include <cstdio>

namespace zp = zeropar;

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: vit FOLDER\n", stderr);
    return 2;
  }
  const pretrained::Config config(argv[1]);
  const zp::Index side = config["image_size"];
  zp::Batch images{zp::HostTensor<float>({2, config["num_channels"], side, side}),
                   zp::HostTensor<zp::Token>({2}, {0, 1})};
  for (zp::Index i = 0; i < images.x.size(); ++i)
    images.x[i] = (i < images.x.size() / 2 ? i : i / side) % 2 == 0 ? 1.0F : -1.0F;

  zp::launch<zp::Cpu>({.tp = 2}, [&](auto& rank) {
    auto engine =
        zp::parallelize<zp::Policy<>, pretrained::Vit>(rank, zp::AdamW{.lr = 3e-4F}, config);
    zp::load_model(engine, argv[1]);
    const auto loss = [](auto& vit, auto& micro) {
      return zp::cross_entropy(vit(micro.x), micro.y, {.label_smoothing = 0.1F});
    };
    const float before = engine.evaluate(images, loss).loss();
    for (int step = 0; step < 20; ++step) engine.step(images, loss);
    const float after = engine.evaluate(images, loss).loss();
    if (rank.index() == 0) std::printf("loss: from %.3f to %.3f\n", before, after);
  });
}
