// Compiled as C++ or as CUDA. Starting ranks needs every library of their back end.

#include <zeropar/backend/cpu/cpu.hpp>
#include <zeropar/comm/launch.hpp>
#ifdef __CUDACC__
#include <zeropar/comm/cuda_launch.hpp>
#endif
namespace zp = zeropar;

template <class Backend>
float sum_over_two_ranks(float value) {
  float sum = 0.0F;
  zp::launch<Backend>({.dp = 2}, {.share_device = true}, [&](zp::Rank<Backend>& rank) {
    const zp::Buffer data = rank.memory().template allocate<float>(1);
    rank.stream().upload(data.data(), &value, 4);
    rank.communicate(zp::Axis::dp, {zp::Collective::Kind::all_reduce, data.data(), data.data(), 1});
    if (rank.index() == 0) rank.stream().download(&sum, data.data(), 4);
    rank.synchronize();
  });
  return sum;
}

bool works(int steps) {
  const auto value = static_cast<float>(steps);
#ifdef EXPECTS_CUDNN
  if (zp::detail::cudnn::installation().version == 0) return false;
#elif defined(__CUDACC__)
  if (zp::detail::cudnn::installation().version != 0) return false;
#endif
#ifdef __CUDACC__
  if (zp::Cuda::device_count() > 0) return sum_over_two_ranks<zp::Cuda>(value) == 2 * value;
#endif
  return sum_over_two_ranks<zp::Cpu>(value) == 2 * value;
}
