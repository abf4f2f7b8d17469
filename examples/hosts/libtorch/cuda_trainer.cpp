// The same on GPUs, in a file that the C++ compiler builds.
//
//   libtorch_cuda_trainer alone WEIGHTS
//   torchrun --nproc-per-node 4 --no-python libtorch_cuda_trainer STAGE WEIGHTS

#include <c10/cuda/CUDAFunctions.h>
#include <nccl.h>

#include <cstdlib>
#include <stdexcept>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <zeropar/interop/torch_cuda.hpp>

#include "training.hpp"

namespace {

int variable(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : otherwise;
}

void check(ncclResult_t status) {
  if (status != ncclSuccess) throw std::runtime_error(ncclGetErrorString(status));
}

/// The first process hands NCCL's id to the others through a file.
ncclComm_t connect(const std::string& file) {
  const int process = variable("RANK", 0), processes = variable("WORLD_SIZE", 1);
  c10d::FileStore store(file, processes);
  ncclUniqueId id{};
  if (process == 0) {
    check(ncclGetUniqueId(&id));
    store.set("id", std::vector<std::uint8_t>(std::begin(id.internal), std::end(id.internal)));
  }
  std::ranges::copy(store.get("id"), std::begin(id.internal));
  ncclComm_t communicator = nullptr;
  check(ncclCommInitRank(&communicator, processes, id, process));
  return communicator;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3)
    return std::fputs("usage: libtorch_cuda_trainer alone|0|1|2|3 WEIGHTS\n", stderr), 2;
  if (c10::cuda::device_count() == 0) throw std::runtime_error("there is no GPU");
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(variable("LOCAL_RANK", 0)), true);
  torch::manual_seed(1);
  gpt::Transformer model;
  model.to(torch::kCUDA);
  const std::string mode = argv[1];
  if (mode == "alone") return gpt::train_alone(model, argv[2]), 0;
  ncclComm_t communicator = connect(std::string(argv[2]) + ".nccl");
  {
    const auto rank = zp::attach(communicator, zp::torch_attach_options());
    gpt::train_sharded(*rank, model, std::stoi(mode), argv[2]);
  }
  check(ncclCommDestroy(communicator));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
