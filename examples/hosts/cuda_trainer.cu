// A plain CUDA trainer with its own flat buffers, kernels, stream, allocator and NCCL communicator.
//
//   cuda_trainer alone               as it was: one GPU, and its own AdamW
//   mpirun -np 4 cuda_trainer STAGE  the same run under ZeRO; at stage 3 it keeps no weights

#include <mpi.h>
#include <nccl.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>
#include <zeropar/training.hpp>

#include "cuda_kernels.cuh"
namespace zp = zeropar;

constexpr int steps = 3, parameters = layers * layer_size;

void check(int status) {
  if (status != 0) throw std::runtime_error("CUDA or NCCL failed with " + std::to_string(status));
}

struct Gpu {
  cudaStream_t stream = nullptr;
  std::map<void*, long> allocations;
  long in_use = 0, peak = 0;

  void* allocate(long bytes) {
    void* data = nullptr;
    check(cudaMalloc(&data, static_cast<std::size_t>(bytes)));
    peak = std::max(peak, in_use += allocations[data] = bytes);
    return data;
  }
  void release(void* data) {
    in_use -= allocations.extract(data).mapped();
    check(cudaFree(data));
  }
  float* zeros(int count) {
    void* data = allocate(4L * count);
    check(cudaMemsetAsync(data, 0, 4UL * static_cast<unsigned>(count), stream));
    return static_cast<float*>(data);
  }
  template <class Kernel, class... Arguments>
  void run(Kernel kernel, float* result, int count, Arguments... arguments) const {
    kernel<<<static_cast<unsigned>(count + 127) / 128, 128, 0, stream>>>(result, count,
                                                                         arguments...);
  }
};

/// One process's rows. `with_layer(l, use)` calls `use(w, b)`.
class Network {
 public:
  Network(Gpu& gpu, int first_row, int rows) : gpu_(gpu), rows_(rows), size_(rows * width) {
    for (int l = 0; l <= layers; ++l) x_.push_back(gpu.zeros(size_));
    gpu.run(fill_with_waves, x_[0], size_, first_row * width, 0.5F);
  }

  float predict(const auto& with_layer) {
    for (int l = 0; l < layers; ++l) {
      with_layer(l, [&](const float* w, const float* b) {
        gpu_.run(forward, x(l + 1), size_, x(l), w, b);
      });
    }
    const std::vector<float> input = download(x(0));
    const std::vector<float> output = download(x(layers));
    double squares = 0.0;
    for (std::size_t i = 0; i < input.size(); ++i) squares += std::pow(output[i] - input[i], 2);
    return static_cast<float>(squares / size_);
  }

  /// Writes each layer's gradient to `gradient_of(l)`, and then calls `done(l)`.
  void backward(const auto& with_layer, const auto& gradient_of, const auto& done) {
    gpu_.run(loss_backward, dy_, size_, x(layers), x(0));
    for (int l = layers - 1; l >= 0; --l) {
      gpu_.run(tanh_backward, dy_, size_, x(l + 1));
      with_layer(
          l, [&](const float* w, const float*) { gpu_.run(input_backward, dx_, size_, dy_, w); });
      gpu_.run(layer_backward, gradient_of(l), layer_size, dy_, x(l), rows_);
      done(l);
      std::swap(dx_, dy_);
    }
  }

 private:
  float* x(int l) const { return x_[static_cast<std::size_t>(l)]; }

  std::vector<float> download(const float* values) const {
    std::vector<float> host(static_cast<std::size_t>(size_));
    check(
        cudaMemcpyAsync(host.data(), values, 4 * host.size(), cudaMemcpyDeviceToHost, gpu_.stream));
    check(cudaStreamSynchronize(gpu_.stream));
    return host;
  }

  Gpu& gpu_;
  int rows_, size_;
  std::vector<float*> x_;
  float* dy_ = gpu_.zeros(size_);
  float* dx_ = gpu_.zeros(size_);
};

float* layer_of(float* flat, int l) { return flat + (std::ptrdiff_t{l} * layer_size); }
float* bias_of(float* layer) { return layer + (std::ptrdiff_t{width} * width); }

void train_alone(Gpu& gpu, float* weights) {
  float* gradients = gpu.zeros(parameters);
  float* m = gpu.zeros(parameters);
  float* v = gpu.zeros(parameters);
  Network network(gpu, 0, global_rows);
  const auto with_layer = [&](int l, const auto& use) {
    use(layer_of(weights, l), bias_of(layer_of(weights, l)));
  };
  for (int step = 1; step <= steps; ++step) {
    std::printf("loss %.8f\n", network.predict(with_layer));
    network.backward(with_layer, [&](int l) { return layer_of(gradients, l); }, [](int) {});
    const auto unbias = [&](double beta) {
      return static_cast<float>(1 / (1 - std::pow(beta, step)));
    };
    gpu.run(adamw, weights, parameters, gradients, m, v, unbias(0.9), unbias(0.999));
  }
}

void train_sharded(Gpu& gpu, float* weights, ncclComm_t communicator, int stage) {
  const auto rank =
      zp::attach(communicator, {.stream = gpu.stream,
                                .allocator = {[&](zp::Index bytes) { return gpu.allocate(bytes); },
                                              [&](void* data, zp::Index) { gpu.release(data); }},
                                .on_failure = [=] { ncclCommAbort(communicator); }});
  const auto name = [](int l, const char* part = "") { return "layer" + std::to_string(l) + part; };
  std::vector<zp::BorrowedParameter> list;
  for (int l = 0; l < layers; ++l) {
    float* w = layer_of(weights, l);
    list.push_back(
        {.name = name(l, ".w"), .weights = w, .shape = {width, width}, .block = name(l)});
    list.push_back(
        {.name = name(l, ".b"), .weights = bias_of(w), .shape = {width}, .block = name(l)});
  }
  auto optimizer = zp::shard_optimizer<zp::Policy<zp::Zero<zp::dynamic>>>(
      *rank, zp::AdamW{.lr = learning_rate, .weight_decay = weight_decay, .decay_filter = nullptr},
      list, {.zero_stage = stage});
  if (stage == 3) gpu.release(weights);
  // From stage 2 on, one layer's worth of gradients serves all.
  float* gradients = gpu.zeros(stage >= 2 ? layer_size : parameters);
  gpu.peak = gpu.in_use;

  const zp::Range mine = rank->share(zp::Axis::dp, global_rows);
  Network network(gpu, static_cast<int>(mine.begin), static_cast<int>(mine.size()));
  const auto with_layer = [&](int l, const auto& use) {
    optimizer.acquire(name(l));
    use(optimizer.data<float>(name(l, ".w")), optimizer.data<float>(name(l, ".b")));
    optimizer.release(name(l));
  };
  const auto gradient_of = [&](int l) { return layer_of(gradients, stage >= 2 ? 0 : l); };
  for (int step = 1; step <= steps; ++step) {
    optimizer.begin_backward(static_cast<float>(mine.size()), network.predict(with_layer));
    network.backward(with_layer, gradient_of, [&](int l) {
      optimizer.ready(name(l, ".w"), gradient_of(l));
      optimizer.ready(name(l, ".b"), bias_of(gradient_of(l)));
    });
    const zp::StepReport report = optimizer.step();
    if (rank->index() == 0) std::printf("loss %.8f\n", report.loss());
  }
}

int main(int argc, char** argv) {
  if (argc != 2) return std::fputs("usage: cuda_trainer alone|0|1|2|3\n", stderr), 2;
  int process = 0;
  int processes = 0;
  int gpus = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &process);
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  check(cudaGetDeviceCount(&gpus));
  check(cudaSetDevice(process % gpus));
  Gpu gpu;
  check(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking));
  float* weights = gpu.zeros(parameters);
  gpu.run(fill_with_waves, weights, parameters, 1 << 20, 0.13F);

  if (const std::string mode = argv[1]; mode == "alone") {
    train_alone(gpu, weights);
  } else {
    ncclUniqueId id{};
    ncclComm_t communicator = nullptr;
    if (process == 0) check(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    check(ncclCommInitRank(&communicator, processes, id, process));
    train_sharded(gpu, weights, communicator, std::stoi(mode));
    check(ncclCommDestroy(communicator));
  }
  check(cudaStreamSynchronize(gpu.stream));
  if (process == 0) std::printf("memory %ld KiB\n", gpu.peak / 1024);
  MPI_Finalize();
}
