// The runtime's calls that copy and fill memory.
#include <cstring>

#include "runtime/capture.hpp"
#include "runtime/machine.hpp"

namespace gpusim {
namespace {

/// One end of a copy.
struct Side {
  std::uint64_t address;
  std::size_t pitch;
  std::shared_ptr<Allocation> allocation;  // null for pageable memory

  std::uint64_t row(std::size_t index) const { return address + index * pitch; }
  std::byte* host_row(std::size_t index) const { return reinterpret_cast<std::byte*>(row(index)); }
  bool is_pageable() const { return !allocation; }
  bool is_pinned() const { return allocation && allocation->kind == Allocation::Kind::Pinned; }
  bool on_device() const { return allocation && !is_pinned(); }
};

struct Copy {
  Side to, from;
  std::size_t width, height;

  /// Empty if the source is on a device, or is a pinned buffer that a graph has outlived.
  std::vector<std::byte> host_source() const {
    if (from.on_device() ||
        (from.is_pinned() && from.allocation->state == Allocation::State::Freed))
      return {};
    std::vector<std::byte> bytes(width * height);
    for (std::size_t i = 0; i < height; ++i)
      std::memcpy(&bytes[i * width], from.host_row(i), width);
    return bytes;
  }
};

Side make_side(Machine& machine, const char* role, const void* pointer, std::size_t pitch,
               std::size_t width, std::size_t height) {
  if (pointer == nullptr) reject("the ", role, " is null");
  if (pitch < width)
    reject_as(cudaErrorInvalidPitchValue, "the ", role, " pitch ", pitch, " is below the width ",
              width);
  Side side{address_of(pointer), pitch, machine.memory.find(address_of(pointer))};
  const std::size_t span = (height - 1) * pitch + width;
  if (side.allocation && !side.allocation->holds(side.address, span)) {
    reject("out-of-bounds ", role, ": ", span, " bytes at offset ",
           static_cast<std::int64_t>(side.address - side.allocation->base), " of ",
           side.allocation->describe());
  }
  return side;
}

void check_direction(const Copy& copy, cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDefault) return;
  const auto check = [](const char* role, const Side& side, bool wants_device) {
    if (side.on_device() == wants_device) return;
    reject("the ", role, " is a ", wants_device ? "host pointer" : "device pointer",
           ", but the copy's kind says otherwise");
  };
  check("source", copy.from, kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice);
  check("destination", copy.to, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice);
}

void check_overlap(const Copy& copy) {
  for (std::size_t to = 0, from = 0; to < copy.height && from < copy.height;) {
    const auto [low, high] = std::minmax({copy.to.row(to), copy.from.row(from)});
    if (high - low < copy.width) reject("the source and the destination overlap");
    ++(copy.to.row(to) == low ? to : from);
  }
}

std::shared_ptr<void> hold_if_pinned(const Side& side) {
  if (!side.is_pinned()) return nullptr;
  std::shared_ptr<void> share = side.allocation->pending_copies.lock();
  if (!share) side.allocation->pending_copies = share = std::make_shared<char>();
  return share;
}

/// Changes whenever something other than the issuing code may have written the pinned source.
std::uint64_t legitimate_writes(const Side& source) {
  const Machine& machine = Machine::instance();
  return source.is_pinned() ? source.allocation->simulated_writes + machine.callbacks_finished : 0;
}

/// A pageable source is staged at once. A pinned one is read when the stream gets there, and the
/// staged bytes then show whether the host rewrote it too early.
Step issue_copy(const Copy& copy) {
  ++Machine::instance().counters.copies;
  return [copy, staged = copy.host_source(), writes = legitimate_writes(copy.from),
          holds = std::array{hold_if_pinned(copy.to), hold_if_pinned(copy.from)}](
             Execution& execution) {
    Access& memory = execution.memory;
    memory.reach_all_devices();
    const auto& [to, from, width, height] = copy;
    if (from.is_pinned() && writes == legitimate_writes(from) && staged != copy.host_source()) {
      reject("the host rewrote ", from.allocation->describe(), " before the copy had read it");
    }
    for (std::size_t i = 0; i < height; ++i) {
      if (!from.is_pageable() && !to.is_pageable()) {
        memory.copy(to.row(i), from.row(i), width);
        continue;
      }
      const std::byte* source =
          from.is_pageable() ? &staged[i * width] : memory.read(from.row(i), width);
      std::memcpy(to.is_pageable() ? to.host_row(i) : memory.write(to.row(i), width), source,
                  width);
    }
    return true;
  };
}

cudaError_t copy_rows(const char* name, void* to, std::size_t to_pitch, const void* from,
                      std::size_t from_pitch, std::size_t width, std::size_t height,
                      cudaMemcpyKind kind, cudaStream_t handle, bool blocking) {
  return cuda_call(name, [&](Machine& machine) {
    const StreamPtr stream = machine.stream(handle);
    machine.require_healthy(stream->device);
    if (width == 0 || height == 0) return;
    const Copy copy{make_side(machine, "destination", to, to_pitch, width, height),
                    make_side(machine, "source", from, from_pitch, width, height), width, height};
    check_direction(copy, kind);
    check_overlap(copy);
    if (stream->capture && (copy.to.is_pageable() || copy.from.is_pageable())) {
      reject_during_capture(*stream->capture, "a copy to or from pageable memory");
    }
    const MarkerPtr done = machine.submit(stream, {name, [copy] { return issue_copy(copy); }});
    // Even the blocking call returns early from a device-to-device copy and a staged upload.
    if (!blocking || (copy.to.on_device() && !copy.from.is_pinned())) {
      machine.counters.host_synchronizations += blocking ? 1 : 0;
      return;
    }
    machine.wait_for(done);
    machine.require_healthy(stream->device);
  });
}

cudaError_t fill_rows(const char* name, void* pointer, std::size_t pitch, int value,
                      std::size_t width, std::size_t height, cudaStream_t handle) {
  return cuda_call(name, [&](Machine& machine) {
    const StreamPtr stream = machine.stream(handle);
    machine.require_healthy(stream->device);
    if (width == 0 || height == 0) return;
    const Side side = make_side(machine, "destination", pointer, pitch, width, height);
    if (side.is_pageable()) reject("the destination is a host pointer");
    Step step = [=](Execution& execution) {
      for (std::size_t i = 0; i < height; ++i)
        std::memset(execution.memory.write(side.row(i), width), value, width);
      return true;
    };
    machine.submit(stream, {name, [step] { return step; }});
  });
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  return copy_rows(__func__, to, bytes, from, bytes, bytes, 1, kind, nullptr, true);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy_rows(__func__, to, bytes, from, bytes, bytes, 1, kind, stream, false);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                std::size_t bytes, cudaStream_t stream) {
  return copy_rows(__func__, to, bytes, from, bytes, bytes, 1, cudaMemcpyDeviceToDevice, stream,
                   false);
}

cudaError_t cudaMemcpy2DAsync(void* to, std::size_t to_pitch, const void* from,
                              std::size_t from_pitch, std::size_t width, std::size_t height,
                              cudaMemcpyKind kind, cudaStream_t stream) {
  return copy_rows(__func__, to, to_pitch, from, from_pitch, width, height, kind, stream, false);
}

cudaError_t cudaMemset(void* pointer, int value, std::size_t bytes) {
  return fill_rows(__func__, pointer, bytes, value, bytes, 1, nullptr);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, std::size_t bytes, cudaStream_t stream) {
  return fill_rows(__func__, pointer, bytes, value, bytes, 1, stream);
}

cudaError_t cudaMemset2DAsync(void* pointer, std::size_t pitch, int value, std::size_t width,
                              std::size_t height, cudaStream_t stream) {
  return fill_rows(__func__, pointer, pitch, value, width, height, stream);
}
