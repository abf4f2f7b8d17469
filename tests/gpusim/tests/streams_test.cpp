// Ordering between streams, threads and the host; copies; stream-ordered memory.
#include <future>
#include <set>
#include <thread>

#include "support.hpp"

namespace {

void fill(char* pointer, int value, std::size_t bytes, cudaStream_t stream) {
  cudaMemsetAsync(pointer, value, bytes, stream);
}

void copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

template <class F>
void for_each_seed(F body) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    CAPTURE(seed);
    const gpusim::ScopedSettings settings({.seed = seed});
    body();
  }
}

}  // namespace

TEST_SUITE_BEGIN("streams");

TEST_CASE("streams may share an allocation, but no byte of it without an event") {
  for_each_seed([] {
    const Buffer<char> data(100, 0);
    const Buffer<char> other(100, 0);
    const Stream first;
    const Stream second;
    fill(data, 1, 50, first);
    fill(data + 50, 2, 50, second);
    check_clean();
    fill(data, 1, 51, first);
    fill(data + 50, 2, 50, second);
    check_fault({"cudaMemsetAsync", "stream hazard", "writes 1 bytes"});
    copy(other, data, 50, first);
    copy(other + 50, data, 50, second);
    check_clean();
    copy(other, data, 100, first);
    fill(data + 99, 3, 1, second);
    check_fault({"cudaMemcpyAsync", "cudaMemsetAsync", "stream hazard"});
    fill(data, 7, 100, first);
    second.wait_for(first);
    copy(other, data, 100, second);
    check_clean();
    CHECK(other.read() == std::vector<char>(100, 7));
  });
}

TEST_CASE("a wait binds to the record before it, and to nothing if there was none") {
  for_each_seed([] {
    const Buffer<char> data(8, 0);
    const Stream first;
    const Stream second;
    cudaEvent_t event = nullptr;
    REQUIRE_CUDA(cudaEventCreate(&event));
    for (int round = 0; round < 2; ++round) {
      REQUIRE_CUDA(cudaStreamWaitEvent(second, event));
      fill(data, 1, 8, first);
      REQUIRE_CUDA(cudaEventRecord(event, first));
      fill(data, 2, 8, second);
      check_fault({"stream hazard"});
    }
    REQUIRE_CUDA(cudaEventDestroy(event));
  });
}

TEST_CASE("the legacy stream orders blocking streams only") {
  const Buffer<char> data(8, 0);
  cudaStream_t blocking = nullptr;
  REQUIRE_CUDA(cudaStreamCreate(&blocking));
  fill(data, 1, 8, blocking);
  fill(data, 2, 8, nullptr);
  fill(data, 3, 8, blocking);
  CHECK(data.read()[0] == 3);
  const Stream independent;
  REQUIRE_CUDA(cudaMemset(data, 0, 8));
  fill(data, 3, 8, independent);
  check_fault({"stream hazard", "cudaMemset on stream"});
  REQUIRE_CUDA(cudaStreamDestroy(blocking));
  fill(data, 3, 8, blocking);
  check_fault({"cudaMemsetAsync", "destroyed"});
}

TEST_CASE("polling makes progress, and orders what any thread issues afterwards") {
  for_each_seed([] {
    const Buffer<char> data(8, 0);
    std::thread([&] {
      const Stream stream;
      for (int i = 0; i < 20; ++i) fill(data, i, 8, stream);
      while (cudaStreamQuery(stream) == cudaErrorNotReady) continue;
    }).join();
    CHECK(data.read()[0] == 19);
    check_clean();
  });
}

TEST_CASE("seeds give different orders") {
  std::set<std::string> orders;
  for_each_seed([&] {
    std::string order;
    const Stream first;
    const Stream second;
    for (int i = 0; i < 3; ++i) {
      static std::mutex mutex;
      cudaLaunchHostFunc(
          first,
          [](void* log) {
            const std::lock_guard lock(mutex);
            *static_cast<std::string*>(log) += 'a';
          },
          &order);
      cudaLaunchHostFunc(
          second,
          [](void* log) {
            const std::lock_guard lock(mutex);
            *static_cast<std::string*>(log) += 'b';
          },
          &order);
    }
    check_clean();
    orders.insert(order);
  });
  CHECK(orders.size() >= 3);
}

TEST_CASE("a callback runs even if nobody polls, and may make no CUDA call") {
  const Stream stream;
  std::promise<cudaError_t> result;
  const cudaHostFn_t callback = [](void* promise) {
    static_cast<std::promise<cudaError_t>*>(promise)->set_value(cudaSetDevice(0));
  };
  REQUIRE_CUDA(cudaLaunchHostFunc(stream, callback, &result));
  CHECK(result.get_future().get() != cudaSuccess);
  check_fault({"cudaSetDevice", "host callback"});
}

TEST_CASE("a pinned buffer belongs to its copy until the stream has passed it") {
  const Buffer<char> data(4, 5);
  const Stream stream;
  char* pinned = nullptr;
  REQUIRE_CUDA(cudaMallocHost(&pinned, 4));
  const gpusim::ScopedSettings held_back({.runs_unasked = false});
  copy(pinned, data, 4, stream);
  copy(data, pinned, 4, stream);
  CHECK(pinned[0] != 5);
  check_clean();
  CHECK(pinned[0] == 5);

  copy(data, pinned, 4, stream);
  CHECK(cudaFreeHost(pinned) != cudaSuccess);
  pinned[0] = 6;
  check_fault({"cudaFreeHost", "still needs it", "cudaMemcpyAsync", "the host rewrote"});
  REQUIRE_CUDA(cudaFreeHost(pinned));
}

TEST_CASE("copies check their direction, bounds and overlap") {
  const Buffer<char> data({'a', 'b', 'c', 'd', 'e', 'f'});
  std::string host = "....";
  REQUIRE_CUDA(cudaMemcpy2DAsync(host.data(), 2, data + 1, 3, 2, 2, cudaMemcpyDeviceToHost));
  check_clean();
  CHECK(host == "bcef");
  cudaMemcpy(data, host.data(), 4, cudaMemcpyDeviceToDevice);
  check_fault({"cudaMemcpy", "the source is a host pointer"});
  cudaMemcpy(data, data + 3, 3, cudaMemcpyDeviceToHost);
  check_fault({"cudaMemcpy", "the destination is a device pointer"});
  cudaMemcpy(data + 3, host.data(), 4, cudaMemcpyHostToDevice);
  check_fault({"cudaMemcpy", "out-of-bounds destination"});
  cudaMemcpy(data + 2, data, 3, cudaMemcpyDeviceToDevice);
  check_fault({"cudaMemcpy", "overlap"});

  const Buffer<char> fresh(4);
  copy(data, fresh, 4, nullptr);
  check_clean();
  copy(host.data(), data, 4, nullptr);
  check_fault({"cudaMemcpyAsync", "uninitialised"});
}

TEST_CASE("stream-ordered memory lives between two points of its streams") {
  for_each_seed([] {
    const Stream owner;
    const Stream user;
    const auto use = [&](bool wait_before_use, bool wait_before_free) {
      char* pointer = nullptr;
      REQUIRE_CUDA(cudaMallocAsync(&pointer, 16, owner));
      if (wait_before_use) user.wait_for(owner);
      fill(pointer, 0, 16, user);
      if (wait_before_free) owner.wait_for(user);
      REQUIRE_CUDA(cudaFreeAsync(pointer, owner));
      return pointer;
    };
    char* freed = use(true, true);
    check_clean();
    fill(freed, 0, 16, owner);
    check_fault({"cudaMemsetAsync", "use after a stream-ordered free"});
    use(false, true);
    check_fault({"stream hazard", "cudaMallocAsync"});
    use(true, false);
    // The order decides which of the two operations is caught.
    const std::string found = faults();
    CHECK((found.find("use after a stream-ordered free") != std::string::npos ||
           found.find("stream hazard") != std::string::npos));
    cudaFree(freed);
    check_fault({"cudaFree", "double free"});
  });
}

TEST_CASE("a full launch queue blocks a record, and with the driver's lock a query too") {
  using namespace std::chrono_literals;
  for (const bool driver_lock : {false, true}) {
    const gpusim::ScopedSettings settings({.launch_queue = 2, .driver_lock = driver_lock});
    const Stream stream;
    cudaEvent_t event = nullptr;
    REQUIRE_CUDA(cudaEventCreate(&event));
    std::promise<void> gate;
    std::future<void> opened = gate.get_future();
    const auto hold = [](void* future) { static_cast<std::future<void>*>(future)->wait(); };
    REQUIRE_CUDA(cudaLaunchHostFunc(stream, hold, &opened));
    REQUIRE_CUDA(cudaEventRecord(event, stream));
    auto record = std::async(std::launch::async, cudaEventRecord, event, cudaStream_t{stream});
    CHECK(record.wait_for(200ms) == std::future_status::timeout);
    // Queries get through until the record has reached the queue.
    auto queries = std::async(std::launch::async, [&] {
      for (int i = 0; i < 200; ++i, std::this_thread::sleep_for(1ms)) cudaEventQuery(event);
    });
    CHECK((queries.wait_for(driver_lock ? 1s : 50s) == std::future_status::timeout) == driver_lock);
    gate.set_value();
    REQUIRE_CUDA(record.get());
    queries.get();
    check_clean();
    REQUIRE_CUDA(cudaEventDestroy(event));
  }
}

TEST_CASE("events keep to their device, and are timed only if asked") {
  const Stream stream;
  cudaEvent_t timed = nullptr;
  cudaEvent_t untimed = nullptr;
  REQUIRE_CUDA(cudaEventCreate(&timed));
  REQUIRE_CUDA(cudaEventCreateWithFlags(&untimed, cudaEventDisableTiming));
  REQUIRE_CUDA(cudaEventRecord(timed, stream));
  REQUIRE_CUDA(cudaEventRecord(untimed, stream));
  REQUIRE_CUDA(cudaEventSynchronize(untimed));
  float milliseconds = -1;
  REQUIRE_CUDA(cudaEventElapsedTime(&milliseconds, timed, timed));
  CHECK(milliseconds == 0);
  cudaEventElapsedTime(&milliseconds, timed, untimed);
  check_fault({"cudaEventElapsedTime", "timing enabled"});
  REQUIRE_CUDA(cudaSetDevice(1));
  cudaEventRecord(timed, nullptr);
  REQUIRE_CUDA(cudaSetDevice(0));
  check_fault({"cudaEventRecord", "an event of device 0"});
}

TEST_SUITE_END();
