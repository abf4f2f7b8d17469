#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <string>

#include "zeropar/backend/backend.hpp"
#include "zeropar/backend/meta/recording.hpp"

namespace zeropar {
namespace detail::meta {

/// Its memory is only addresses, in a range that no process has.
class Device {
 public:
  static constexpr Index usual_gpu_bytes = Index{80} << 30;

  /// It stands for a GPU of `gpu_bytes`, or for the CPU if that is 0.
  explicit Device(const DeviceOptions& options, Index gpu_bytes = usual_gpu_bytes,
                  bool keeps_operations = true)
      : options_(options),
        shared_(std::make_shared<Shared>(keeps_operations)),
        gpu_bytes_(gpu_bytes) {}

  Recording& recording() const { return shared_->recording; }
  Index gpu_bytes() const { return gpu_bytes_; }
  bool is_host_side() const { return host_side_; }

  /// What an offloaded update runs on.
  Device host() const {
    Device beside = *this;
    beside.host_side_ = true;
    return beside;
  }

  void* allocate(Index bytes) const {
    if (bytes > (Index{1} << 60) - shared_->used) return nullptr;
    const std::uintptr_t address = first_address + to_size(shared_->used);
    shared_->used += round_up(bytes, MemoryPool::alignment);
    return reinterpret_cast<void*>(address);
  }
  static void release(void* /*data*/, Index /*bytes*/) {}

  /// Small blocks are real, since the host reads reports from them.
  void* allocate_host(Index bytes) const {
    return bytes > max_real_bytes ? allocate(bytes) : ::operator new(to_size(bytes));
  }
  static void release_host(void* data, Index /*bytes*/) {
    if (!holds(data)) ::operator delete(data);
  }

  static bool holds(const void* address) {
    return reinterpret_cast<std::uintptr_t>(address) >= first_address;
  }
  static Index capacity() { return Index{1} << 46; }
  const DeviceOptions& options() const { return options_; }
  static std::string describe() { return "a dry run's limit (64 TiB)"; }

 private:
  static constexpr std::uintptr_t first_address = std::uintptr_t{1} << 62;
  static constexpr Index max_real_bytes = Index{1} << 16;

  struct Shared {
    explicit Shared(bool keeps_operations) : recording(keeps_operations) {}

    Recording recording;
    Index used = 0;
  };

  DeviceOptions options_;
  std::shared_ptr<Shared> shared_;
  Index gpu_bytes_;
  bool host_side_ = false;
};

class Event {
 public:
  explicit Event(Device& device) : recording_(&device.recording()), number_(recording_->events++) {}

  int number() const { return number_; }
  void synchronize() const { recording_->add({Operation::Kind::wait, Track::host, number_}); }

 private:
  Recording* recording_;
  int number_;
};

class Stream {
 public:
  Stream(Device& device, StreamRole role)
      : recording_(device.recording()),
        track_(device.is_host_side()      ? Track::host
               : role == StreamRole::side ? Track::side
                                          : Track::compute) {}

  template <class Kernel>
  void run(const Kernel& kernel) {
    constexpr bool has_cost = requires { kernel.cost(); };
    static_assert(has_cost,
                  "zeropar: the planner cannot guess what this kernel costs; give it a member such "
                  "as KernelCost cost() const { return {.bytes = 8.0 * count}; }");
    if constexpr (has_cost) add(Kind::kernel, kernel.cost());
  }

  template <class Work>
  void compose(const Work& work) {
    work(*this);
  }

  void upload(void* /*device*/, const void* /*host*/, Index bytes) {
    add(Kind::host_copy, {times(bytes)});
  }
  void fetch(void* device, const void* host, Index bytes) { upload(device, host, bytes); }

  /// Every value reads as zero.
  void download(void* host, const void* /*device*/, Index bytes) {
    if (bytes > 0 && !Device::holds(host)) std::memset(host, 0, to_size(bytes));
    add(Kind::host_copy, {times(bytes)});
  }

  void use_disk(Index bytes) { add(Kind::disk, {times(bytes)}); }

  void record(Event& event) { recording_.add({Kind::record, track_, event.number()}); }
  void wait(const Event& event) { recording_.add({Kind::wait, track_, event.number()}); }
  void synchronize() { add(Kind::drain, {}); }
  void launch() { add(Kind::launch, {}); }

  static bool tracing() { return true; }
  void begin_span(std::string_view name) { recording_.begin_span(name); }
  void end_span() { recording_.end_span(); }

 private:
  using Kind = Operation::Kind;

  void add(Kind kind, const KernelCost& cost) { recording_.add({kind, track_, 0, nullptr, cost}); }

  Recording& recording_;
  Track track_;
};

}  // namespace detail::meta

/// The back end of `dry_run`. It computes nothing, and records the work that a real back end would
/// do.
struct Meta {
  using Device = detail::meta::Device;
  using Stream = detail::meta::Stream;
  using Event = detail::meta::Event;
  struct ProfileRange {
    explicit ProfileRange(const char* /*name*/) {}
  };

  static constexpr bool is_host = false;
  static constexpr bool is_dry = true;
};

static_assert(Backend<Meta> && detail::DryBackend<Meta>);

}  // namespace zeropar
