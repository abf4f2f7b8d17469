// A LibTorch model with torch's own autograd, sharded over MPI ranks.
//
//   libtorch_trainer alone WEIGHTS               one process and torch::optim::AdamW
//   mpirun -np 4 libtorch_trainer STAGE WEIGHTS  the same run under ZeRO 0, 1 or 2

#include <mpi.h>
#include <sys/resource.h>
#include <torch/torch.h>

#include <cstdio>
#include <fstream>
#include <string>
#include <vector>
#include <zeropar/interop/torch.hpp>
#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

constexpr int vocabulary = 512, hidden = 1024, layers = 16, rows = 21, steps = 5;

struct Model : torch::nn::Module {
  torch::nn::Embedding table = register_module("table", torch::nn::Embedding(vocabulary, hidden));
  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());
  torch::nn::LayerNorm norm =
      register_module("norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({hidden})));

  Model() {
    torch::nn::init::normal_(table->weight, 0.0, 0.02);
    for (int layer = 0; layer < layers; ++layer)
      blocks->push_back(torch::nn::Linear(hidden, hidden));
  }

  torch::Tensor loss(const torch::Tensor& tokens) {
    torch::Tensor x = table(tokens);
    for (const auto& block : *blocks)
      x = x + torch::tanh(block->as<torch::nn::Linear>()->forward(x));
    const torch::Tensor logits = torch::matmul(norm(x), table->weight.t());
    return torch::nn::functional::cross_entropy(logits, (tokens * 7 + 3) % vocabulary);
  }
};

torch::Tensor global_batch(int step) { return torch::arange(rows) * 5 + step % 2; }

void train_alone(Model& model) {
  torch::optim::AdamW optimizer(model.parameters(),
                                torch::optim::AdamWOptions(1e-4).weight_decay(0.1));
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    const torch::Tensor loss = model.loss(global_batch(step));
    loss.backward();
    const double norm = torch::nn::utils::clip_grad_norm_(model.parameters(), 10.0);
    optimizer.step();
    std::printf("loss %.7f norm %.7f\n", loss.item<double>(), norm);
  }
}

void train_sharded(Model& model, int stage) {
  const auto rank = zp::attach(MPI_COMM_WORLD);
  auto optimizer = zp::shard_optimizer<zp::Policy<zp::Zero<zp::dynamic>>>(
      *rank, zp::AdamW{.lr = 1e-4F, .weight_decay = 0.1F, .decay_filter = nullptr}, model,
      {.clip = 10.0F, .zero_stage = stage});
  for (int step = 0; step < steps; ++step) {
    const zp::Range mine = rank->share(zp::Axis::dp, rows);
    const torch::Tensor tokens = global_batch(step).slice(0, mine.begin, mine.end);
    optimizer.backward(model.loss(tokens), static_cast<float>(mine.size()));
    const zp::StepReport report = optimizer.step();
    if (rank->index() == 0) std::printf("loss %.7f norm %.7f\n", report.loss(), report.grad_norm());
  }
}

long peak_mebibytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss / 1024;
}

int main(int argc, char** argv) {
  if (argc != 3) return std::fputs("usage: libtorch_trainer alone|0|1|2 WEIGHTS\n", stderr), 2;
  int threading = 0;
  int process = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, &process);
  torch::set_num_threads(1);
  torch::manual_seed(1);

  const long before = peak_mebibytes();
  Model model;
  const std::string mode = argv[1];
  mode == "alone" ? train_alone(model) : train_sharded(model, std::stoi(mode));
  if (process == 0) {
    std::printf("memory %ld MiB\n", peak_mebibytes() - before);
    std::ofstream file(argv[2], std::ios::binary);
    const std::vector<char> bytes =
        torch::pickle_save(c10::List<torch::Tensor>(model.parameters()));
    file.write(bytes.data(), std::ssize(bytes));
  }
  MPI_Finalize();
}
