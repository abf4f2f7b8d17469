// A caller's buffers, stream, cuBLAS handle, allocator and NCCL communicator.

#include <atomic>
#include <latch>
#include <thread>

#include "support/standalone.hpp"

namespace test::embedding_test {

namespace {

using Rank = zp::Rank<zp::Cuda>;

/// What a trainer has before it meets zeropar.
struct Host {
  Host(const ncclUniqueId& id, int rank, int size) {
    REQUIRE(cudaSetDevice(rank) == cudaSuccess);
    REQUIRE(ncclCommInitRank(&communicator, size, id, rank) == ncclSuccess);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaStreamCreateWithFlags(&other_stream, cudaStreamNonBlocking);
    cublasCreate(&cublas);
  }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() {
    if (communicator != nullptr) CHECK(ncclCommDestroy(communicator) == ncclSuccess);
    CHECK(cublasDestroy(cublas) == CUBLAS_STATUS_SUCCESS);
    CHECK(cudaStreamDestroy(stream) == cudaSuccess);
    CHECK(cudaStreamDestroy(other_stream) == cudaSuccess);
  }

  /// Its blocks are 4 bytes off any alignment.
  zp::Allocator allocator() {
    return {[this](Index bytes) {
              char* data = nullptr;
              cudaMalloc(&data, zp::detail::to_size(bytes + 4));
              lent += bytes;
              return data + 4;
            },
            [this](void* data, Index bytes) {
              cudaFree(static_cast<char*>(data) - 4);
              lent -= bytes;
            }};
  }

  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr, other_stream = nullptr;
  cublasHandle_t cublas = nullptr;
  Index lent = 0;
};

void on_hosts(int size, const std::function<void(Host&, int)>& body) {
  ncclUniqueId id{};
  REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
  std::vector<std::jthread> threads;
  threads.reserve(zp::detail::to_size(size));
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      Host host(id, rank, size);
      CHECK(error_of([&] { body(host, rank); }) == "");
    });
  }
}

}  // namespace

TEST_SUITE_BEGIN("training");

TEST_CASE("a caller's buffers on a GPU get plain AdamW, also offloaded") {
  for (const Foreign& how :
       {Foreign{0, 2},
        {2, 2, zp::DType::bf16},
        {1, 1, zp::DType::fp32, {.clip = 2.0F, .zero = {.offload_optimizer = true}}},
        {3,
         2,
         zp::DType::fp16,
         {.clip = 2.0F, .zero = {.offload_optimizer = true, .offload_parameters = true}}}}) {
    CAPTURE(how.stage);
    zp::launch<zp::Cuda>({.dp = 2}, {.share_device = true}, [&](Rank& rank) {
      check_is_plain_adamw(ForeignTrainer(rank, how).train(), how);
    });
  }
}

TEST_CASE("writes to a caller's weights on a GPU are kept, also with the master copy on the host") {
  zp::launch<zp::Cuda>({}, [](Rank& rank) {
    for (const zp::DType dtype : {zp::DType::bf16, zp::DType::fp16})
      check_writes_are_kept(rank, dtype);
    for (const zp::DType dtype : {zp::DType::bf16, zp::DType::fp32})
      check_writes_are_kept(rank, dtype, {.offload_optimizer = true});
  });
}

TEST_CASE("a replayed step reports the numbers of its own call, and refuses new coefficients") {
  zp::launch<zp::Cuda>({}, [](Rank& rank) {
    auto engine = zp::parallelize<AnyLayout<>, zp::Linear>(rank, zp::AdamW{},
                                                           Layout{{}, 0, 2}.engine_options(), 4, 4);
    const Regression batch = regression_batches({2, 4}, {2, 4})[0];
    std::optional<double> number;
    float coefficient = 1.0F;
    auto step = engine.capture([&](auto& model, auto& micro) {
      return (coefficient * zp::mse(model(micro.x), micro.y)).with("number", number);
    });
    for (const int value : {1, 2, 0, 4, 0, 6}) {
      number = value > 0 ? std::optional<double>(value) : std::nullopt;
      auto statistics = step(batch).averages().statistics();
      CHECK(statistics.contains("number") == (value > 0));
      CHECK(statistics["number"] == static_cast<float>(value));
    }
    coefficient = 2.0F;
    check_mentions(error_of([&] { step(batch); }), {"coefficients"});
  });
}

TEST_CASE("a GPU's engine that stays stuck throws, though its host never waits for a step") {
  zp::launch<zp::Cuda>({}, [](Rank& rank) {
    auto engine = zp::parallelize<AnyLayout<>, zp::Linear>(rank, zp::AdamW{},
                                                           Layout{}.engine_options(), 4, 4);
    Regression batch = regression_batches({2, 4}, {2, 4})[0];
    batch.x[0] = NAN;
    const auto run = [&] {
      for (int step = 0; step < 50; ++step) engine.step(batch, regression_loss);
    };
    check_mentions(error_of(run), {"not been finite"});
  });
}

TEST_SUITE_BEGIN("nccl");

TEST_CASE(
    "an attached rank keeps its collectives on the caller's stream unless it is told to overlap") {
  on_hosts(2, [](Host& host, int /*index*/) {
    const auto rank = zp::attach(host.communicator, {host.stream});
    bool beside = false;
    rank->observe_collectives(
        [&](const auto&, auto, auto& stream) { beside = beside || &stream != &rank->stream(); });
    ForeignTrainer(*rank, {.stage = 2, .overlap = std::nullopt}).train();
    CHECK_FALSE(beside);
    ForeignTrainer(*rank, {2}).train();
    CHECK(beside);
  });
}

TEST_CASE("an attached rank uses what it borrows, and leaves it as it was") {
  on_hosts(4, [](Host& host, int index) {
    cudaStream_t of_cublas = index % 2 == 0 ? host.stream : host.other_stream;
    cublasSetStream(host.cublas, of_cublas);
    cublasSetPointerMode(host.cublas, CUBLAS_POINTER_MODE_DEVICE);
    cublasSetMathMode(host.cublas, CUBLAS_TF32_TENSOR_OP_MATH);
    {
      const auto layers = zp::attach(host.communicator, {host.stream, host.cublas, host.allocator(),
                                                         zp::Mesh{.dp = 2, .tp = 2}});
      CHECK(layers->stream().handle() == host.stream);
      CHECK(host.lent > 0);
      check_standalone_linear(*layers);
      const auto on_default_stream = zp::attach(host.communicator);
      check_mentions(on_default_stream->why_not_capturable(), {"legacy stream"});
      CHECK((layers->why_not_capturable() == nullptr) == (of_cublas == host.stream));
      const Foreign how{3, 2};
      check_is_plain_adamw(ForeignTrainer(*on_default_stream, how).train(), how);
      check_standalone_linear(*layers);
    }
    CHECK(host.lent == 0);
    cudaStream_t stream = nullptr;
    cublasPointerMode_t pointers{};
    cublasMath_t math{};
    int device = -1;
    cublasGetStream(host.cublas, &stream);
    cublasGetPointerMode(host.cublas, &pointers);
    cublasGetMathMode(host.cublas, &math);
    cudaGetDevice(&device);
    CHECK(stream == of_cublas);
    CHECK(pointers == CUBLAS_POINTER_MODE_DEVICE);
    CHECK(math == CUBLAS_TF32_TENSOR_OP_MATH);
    CHECK(device == index);
    CHECK(zp::attach(host.communicator)->first_text("still here", "a test") == "still here");
  });
}

TEST_CASE("buffers on the host or on another GPU are named") {
  std::array<float*, 2> on_gpu{};
  std::latch allocated(2);
  on_hosts(2, [&](Host& host, int index) {
    cudaMalloc(&on_gpu.at(zp::detail::to_size(index)), 4);
    allocated.arrive_and_wait();
    const auto rank = zp::attach(host.communicator, {host.stream});
    float on_host = 0.0F;
    for (float* weights : {&on_host, on_gpu[0]}) {
      check_mentions(error_of([&] {
                       zp::shard_optimizer<AnyLayout<>>(*rank, zp::AdamW{}, {{"w", weights}},
                                                        Layout{}.engine_options());
                     }),
                     {"weights of w do not lie on GPU"});
    }
    cudaFree(on_gpu.at(zp::detail::to_size(index)));
  });
}

TEST_CASE("a peer that never comes is an error, and aborting stays the caller's decision") {
  for (const bool in_callback : {true, false}) {
    std::latch failed(1);
    on_hosts(2, [&](Host& host, int index) {
      zp::CudaAttachOptions options{.stream = host.stream, .deadline = std::chrono::seconds(3)};
      const auto abort = [&] {
        CHECK(ncclCommAbort(std::exchange(host.communicator, nullptr)) == ncclSuccess);
      };
      if (in_callback) options.on_failure = abort;
      const std::string error = error_of([&] {
        const auto rank = zp::attach(host.communicator, options);
        if (index == 1) return failed.wait();
        const zp::Buffer values = zp::detail::allocate_cleared(*rank, 4, zp::Use::buffers);
        check_mentions(error_of([&] { rank->first_text("", "a lonely call"); }), {"lonely"});
        float gone_before_the_abort = 0.0F;
        rank->stream().download(&gone_before_the_abort, values.data(), 4);
      });
      if (index == 1) return abort();
      check_mentions(error, {"rank 0 did not get through", "a lonely call"});
      CHECK((host.communicator == nullptr) == in_callback);
      if (!in_callback) {
        CHECK(cudaStreamQuery(host.stream) == cudaErrorNotReady);
        abort();
      }
      failed.count_down();
    });
  }
}

}  // namespace test::embedding_test

TEST_SUITE_END();  // the kernels' tests follow in the same unit
