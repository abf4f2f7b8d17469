#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "zeropar/backend/cost.hpp"
#include "zeropar/backend/spans.hpp"
#include "zeropar/core/memory.hpp"

namespace zeropar::detail::meta {

enum class Track : std::uint8_t { compute, side, host };

struct Operation {
  enum class Kind : std::uint8_t {
    kernel,
    host_copy,
    disk,
    launch,  // the rank's next collectives
    record,
    wait,   // on the host's track, for the host to wait
    drain,  // the host waits for this track
    begin,
    end
  };

  Kind kind;
  Track track;
  int event = 0;
  const char* phase = nullptr;
  KernelCost cost{};
  Index live = 0, activations = 0, buffers = 0;  // bytes, as it is issued
};

/// What one rank has asked of its device in its latest step.
class Recording {
 public:
  static constexpr std::size_t max_operations = std::size_t{1} << 22;

  /// Without `keeps_operations` it only counts.
  explicit Recording(bool keeps_operations) : keeps_(keeps_operations) {}

  void add(Operation operation) {
    if (operation.kind == Operation::Kind::launch) ++launches_;
    if (!in_step_) return;
    if (operation.cost.arithmetic != Arithmetic::exponentials) flops += operation.cost.operations;
    if (!keeps_) return;
    if (operations.size() >= max_operations && operation.kind == Operation::Kind::kernel) {
      fail("a dry run keeps up to ", max_operations,
           " operations of one rank's step; use fewer micro-batches");
    }
    const MemoryUsage& live = memory->live();
    operation.live = live.total;
    operation.activations = live[Use::activations];
    operation.buffers = live[Use::buffers];
    operations.push_back(operation);
  }

  /// Spans other than phases are left out.
  void begin_span(std::string_view name) {
    const char* phase = nullptr;
    for (const char* known :
         {phases::step, phases::forward, phases::backward, phases::weights, phases::update}) {
      if (name == known) phase = known;
    }
    open_.push_back(phase);
    if (phase == phases::step) {
      in_step_ = true;
      operations.clear();
      flops = 0.0;
      step_launches.begin = launches_;
    } else if (phase != nullptr) {
      add({Operation::Kind::begin, Track::compute, 0, phase});
    }
  }

  void end_span() {
    const char* phase = open_.back();
    open_.pop_back();
    if (phase == phases::step) {
      in_step_ = false;
      step_launches.end = launches_;
    } else if (phase != nullptr) {
      add({Operation::Kind::end, Track::compute, 0, phase});
    }
  }

  void count_on_host(Use use, Index bytes) {
    on_host[use] += bytes;
    on_host.total += bytes;
  }

  void count_on_disk(Use use, Index bytes) {
    on_disk[use] += bytes;
    on_disk.total += bytes;
  }

  const MemoryPool* memory = nullptr;  // while the rank runs
  std::vector<Operation> operations;
  Range step_launches{};
  double flops = 0.0;
  MemoryUsage on_host, on_disk;
  int events = 0;
  bool depends_on_data = false;

 private:
  bool keeps_;
  bool in_step_ = false;
  Index launches_ = 0;
  std::vector<const char*> open_;
};

}  // namespace zeropar::detail::meta
