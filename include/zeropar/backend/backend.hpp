#pragma once

#include <concepts>
#include <cstdint>
#include <string>

#include "zeropar/backend/kernels.hpp"
#include "zeropar/backend/spans.hpp"

namespace zeropar {

/// Chooses which attention kernels a GPU uses.
enum class AttentionKernels : std::uint8_t {
  automatic,  // cuDNN's if they support the case and match ours in a trial, or else ours
  cudnn,      // cuDNN's, or an error that says why they cannot be used
  builtin,
};

namespace detail {

struct DeviceOptions {
  int local_rank = 0;         // among the ranks of this host
  int local_ranks = 1;        // how many share this host
  int threads = 0;            // CPU threads of this rank; 0 shares the cores evenly
  bool share_device = false;  // all local ranks use the first GPU
  int cores = 0;              // its share of the host; 0 is an even one
  AttentionKernels attention = AttentionKernels::automatic;
};

enum class StreamRole : std::uint8_t {
  compute,  // the forward pass, the backward pass and the update
  side,     // transfers that overlap them
};

}  // namespace detail

/// The interface that the library needs from a kind of processor, such as `Cpu` or `Cuda`.
///
/// Work on a stream runs in order, at some time after the call that issues it. `record(event)`
/// marks everything issued so far. `wait(event)` holds a stream until the event's latest mark, as
/// of that call, is reached. An event that was never recorded is complete.
template <class B>
concept Backend =
    requires(typename B::Device device, typename B::Stream stream, typename B::Event event,
             void* memory, Index bytes, void (*work)(typename B::Stream&)) {
      requires std::constructible_from<typename B::Device, detail::DeviceOptions>;
      requires std::constructible_from<typename B::Stream, typename B::Device&, detail::StreamRole>;
      requires std::constructible_from<typename B::Event, typename B::Device&>;
      // True if device memory is the host's memory, so that there is nowhere to offload to.
      { B::is_host } -> std::convertible_to<bool>;
      // Names a stretch of host time for a profiler, until it is destroyed.
      requires std::constructible_from<typename B::ProfileRange, const char*>;

      // Returns memory aligned to 256 bytes, or null if there is none left. Memory may still be in
      // use on the compute stream when it is released.
      { device.allocate(bytes) } -> std::same_as<void*>;
      device.release(memory, bytes);
      // Returns host memory that `download` can write without blocking.
      { device.allocate_host(bytes) } -> std::same_as<void*>;
      device.release_host(memory, bytes);
      // Returns whether this device's kernels can access the caller's memory at that address.
      { device.holds(memory) } -> std::same_as<bool>;
      // Returns the most bytes that this rank could ever allocate.
      { device.capacity() } -> std::same_as<Index>;
      { device.options() } -> std::convertible_to<detail::DeviceOptions>;
      { device.describe() } -> std::convertible_to<std::string>;

      // Runs any kernel struct of kernels.hpp. The struct is copied; what it points to is not.
      stream.run(detail::kernels::Clear{});
      stream.run(detail::kernels::Gemm<float, float>{});
      // Copies to the device, as (device, host, bytes). The host memory may be reused as soon as
      // the call returns.
      stream.upload(memory, memory, bytes);
      // Like `upload`, but without a staging copy. Pinned memory is read when the stream reaches
      // the copy, and other memory at any time until then.
      stream.fetch(memory, memory, bytes);
      // Copies to the host, as (host, device, bytes), when the stream reaches the copy. Unless the
      // host memory is from `allocate_host`, this and `fetch` may first wait for the stream.
      stream.download(memory, memory, bytes);
      // Calls a function that issues work to the stream it is given, and may wait for other
      // threads. Such waits block the stream. They block the caller only if the back end cannot
      // avoid it.
      stream.compose(work);
      stream.record(event);
      stream.wait(event);
      stream.synchronize();
      event.synchronize();
    };

namespace detail {

/// A back end that computes nothing, so that the host cannot learn a value from it.
template <class B>
concept DryBackend = requires { B::is_dry; };

/// A back end that can record the work which a function issues, and issue it again as one launch.
template <class B>
concept GraphBackend = Backend<B> && requires(typename B::Stream stream, void (*work)()) {
  { stream.capture(work) } -> std::same_as<typename B::Graph>;
  stream.replay(stream.capture(work));
};

/// The memory of the GPU that a device is or stands for, and 0 for the CPU.
template <class B>
Index gpu_bytes_of(const typename B::Device& device) {
  if constexpr (DryBackend<B>) {
    return device.gpu_bytes();
  } else {
    return B::is_host ? 0 : device.capacity();
  }
}

/// `MemoryPool::System::lazy_bytes`, for a device that has any.
template <class Device>
Index lazy_bytes_of(const Device& device) {
  if constexpr (requires { device.lazy_bytes(); }) {
    return device.lazy_bytes();
  } else {
    return 0;
  }
}

}  // namespace detail
}  // namespace zeropar
