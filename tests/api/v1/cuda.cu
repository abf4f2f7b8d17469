// What only a CUDA unit can name. It is type-checked, not run.

#include <zeropar/training.hpp>
namespace zp = zeropar;

void on_own_resources(ncclComm_t communicator, cudaStream_t stream, cublasHandle_t cublas) {
  const auto rank = zp::attach(communicator, {.stream = stream,
                                              .cublas = cublas,
                                              .allocator = {},
                                              .mesh = zp::Mesh{},
                                              .deadline = std::chrono::seconds(9),
                                              .on_failure = [] {}});
  rank->synchronize();
}

#ifdef ZEROPAR_WITH_MPI
void on_own_processes(MPI_Comm communicator) {
  zp::attach(
      communicator,
      {.allocator = {}, .mesh = zp::Mesh{}, .deadline = std::chrono::seconds(9), .threads = 1});
}
#endif

int main() {
  if (zp::Cuda::device_count() == 0) return 0;
  zp::launch<zp::Cuda>({}, [](auto& rank) {
    auto engine = zp::parallelize<zp::Policy<zp::Bf16>, zp::Linear>(rank, zp::AdamW{}, 8, 8);
    auto step =
        engine.capture([](auto& line, auto& micro) { return zp::mse(line(micro.x), micro.y); });
    step(zp::Batch{zp::HostTensor<float>({2, 8}), zp::HostTensor<float>({2, 8})});
  });
  return 0;
}
