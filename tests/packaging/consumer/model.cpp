// Compiled as C++ or as CUDA. It trains on a GPU if it can.

#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

template <class Backend>
float fit_a_line(int steps) {
  float loss = 0.0F;
  zp::launch<Backend>({.dp = 2}, {.share_device = true}, [&](auto& rank) {
    auto engine =
        zp::parallelize<zp::Policy<zp::Zero<1>>, zp::Linear>(rank, zp::AdamW{.lr = 0.1F}, 1, 1);
    const zp::Batch batch{zp::HostTensor<float>({2, 1}, {1.0F, 2.0F}),
                          zp::HostTensor<float>({2, 1}, {3.0F, 6.0F})};
    for (int step = 0; step < steps; ++step) {
      const auto report = engine.step(
          batch, [](auto& line, auto& micro) { return zp::mse(line(micro.x), micro.y); });
      if (rank.index() == 0) loss = report.loss();
    }
  });
  return loss;
}

bool works(int steps) {
#ifdef __CUDACC__
  if (zp::Cuda::device_count() > 0)
    return fit_a_line<zp::Cuda>(steps) < 0.9F * fit_a_line<zp::Cuda>(1);
#endif
  return fit_a_line<zp::Cpu>(steps) < 0.9F * fit_a_line<zp::Cpu>(1);
}
