// A LibTorch model with torch's own autograd, sharded over MPI ranks on the CPU.
//
//   libtorch_trainer alone WEIGHTS               one process and torch::optim::AdamW
//   mpirun -np 4 libtorch_trainer STAGE WEIGHTS  the same run under ZeRO 0 to 3

#include <ATen/Parallel.h>
#include <mpi.h>

#include <zeropar/zeropar.hpp>

#include "training.hpp"

int main(int argc, char** argv) {
  const std::string mode = argc == 3 ? argv[1] : "";
  if (mode != "alone" && (mode.size() != 1 || mode < "0" || mode > "3"))
    return std::fputs("usage: libtorch_trainer alone|0|1|2|3 WEIGHTS\n", stderr), 2;
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
  at::set_num_threads(1);
  torch::manual_seed(1);
  gpt::Transformer model;
  if (mode == "alone") {
    gpt::train_alone(model, argv[2]);
  } else {
    const auto rank = zp::attach(MPI_COMM_WORLD, {.threads = 1});
    gpt::train_sharded(*rank, model, std::stoi(mode), argv[2]);
  }
  MPI_Finalize();
}
