#include "nccl/launch.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <list>

#include "nccl/deadlock.hpp"
#include "runtime/capture.hpp"

namespace gpusim::nccl {
namespace {

using std::chrono::steady_clock;
constexpr std::chrono::milliseconds patience(20);  // between looks for a deadlock

std::string describe(const std::vector<Operation>& operations) {
  constexpr std::size_t shown = 4;
  std::string result;
  for (std::size_t i = 0; i < std::min(shown, operations.size()); ++i) {
    result += (i == 0 ? "" : " + ") + operations[i].signature.describe();
  }
  return operations.size() > shown ? text(result, " + ", operations.size() - shown, " more")
                                   : result;
}

bool launch_order_is_implicit() {
  std::optional<bool>& known = Machine::instance().nccl_orders_launches;
  if (!known) {
    const char* value = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    known = simulated_version() >= NCCL_VERSION(2, 26, 0) && value != nullptr &&
            std::strtoll(value, nullptr, 0) != 0;
  }
  return *known;
}

class Launch {
 public:
  explicit Launch(const std::vector<Operation>& operations)
      : operations_(operations),
        device_(operations[0].communicator->device),
        is_ordered_by_nccl_(launch_order_is_implicit()) {
    static std::uint64_t launches = 0;
    number_ = ++launches;
    queue().push_back(this);
    for (const Operation& operation : operations_) ++operation.communicator->outstanding;
    Machine::instance().counters.nccl_operations += operations_.size();
  }
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  ~Launch() {
    queue().remove(this);
    for (const Operation& operation : operations_) {
      Communicator& communicator = *operation.communicator;
      --communicator.outstanding;
      if (finished_ || communicator.closed) continue;
      // Dropped by a faulted device. The partners are told, so that a failing test fails at once.
      for (const int partner : operation.partners()) communicator.post(partner, "failed", {});
    }
  }

  bool advance(Execution& execution) {
    if (any_communicator([](const Communicator& one) { return one.closed; })) {
      // An aborted operation ends, and leaves whatever its output happened to hold.
      for (const Operation& operation : operations_) {
        const Range out = operation.output();
        if (out.begin != out.end) execution.memory.write(out.begin, out.end - out.begin);
      }
      return finished_ = true;
    }
    if (any_communicator(
            [](const Communicator& one) { return one.stalled || one.error != ncclSuccess; }))
      return false;
    if (answers_.empty()) {
      if (queue().front() != this) return false;
      require_common_order(execution);
      post_messages(execution.memory);
    }
    const std::vector<Awaited> awaited = collect_answers();
    if (!awaited.empty()) {
      look_for_trouble(awaited);
      return false;
    }
    for (std::size_t i = 0; i < operations_.size(); ++i)
      operations_[i].finish(answers_[i], execution.memory);
    return finished_ = true;
  }

 private:
  struct Expected {
    Awaited message;
    std::size_t operation, slot;
  };

  std::list<const Launch*>& queue() const {
    static auto& queues = *new std::array<std::list<const Launch*>, max_devices>;
    return queues[device_];
  }

  template <class Predicate>
  bool any_communicator(Predicate predicate) const {
    return std::ranges::any_of(operations_,
                               [&](const Operation& one) { return predicate(*one.communicator); });
  }

  /// NCCL's implicit order only keeps launches from deadlocking. They may still run at the same
  /// time, so it joins no clocks, and a buffer that two of them share is a hazard.
  void require_common_order(const Execution& execution) const {
    if (!any_communicator([](const Communicator& one) { return one.size() > 1; })) return;
    bool overlaps = false;
    for (const auto& [handle, other] : communicators()) {
      const StampPtr& earlier = other->last_launch;
      if (other->device != device_ || !earlier ||
          execution.clock.at(earlier->stream) >= earlier->tick)
        continue;
      const Communicator* candidate = other.get();
      if (any_communicator([&](const Communicator& one) { return &one == candidate; })) continue;
      overlaps = true;
      if (is_ordered_by_nccl_) continue;
      reject("could deadlock: nothing orders it after ", earlier->name,
             " of another communicator, on stream ", earlier->stream,
             "; chain them with an event, or with NCCL 2.26 or newer set ",
             "NCCL_LAUNCH_ORDER_IMPLICIT=1 before the first launch");
    }
    if (overlaps) ++Machine::instance().counters.overlapping_nccl_launches;
    for (const Operation& operation : operations_)
      operation.communicator->last_launch = execution.stamp;
  }

  void post_messages(Access& memory) {
    for (std::size_t i = 0; i < operations_.size(); ++i) {
      const Operation& operation = operations_[i];
      Communicator& communicator = *operation.communicator;
      const Channel channel = operation.channel();
      std::vector<Message>& slots = answers_.emplace_back();
      for (const int partner : operation.partners()) {
        const std::uint64_t sequence =
            communicator.peers[partner].posted[static_cast<int>(channel)]++;
        communicator.post(partner, topic_of(channel, sequence),
                          operation.message_for(partner, memory));
        expected_.push_back({{&communicator, partner, channel, sequence}, i, slots.size()});
        slots.emplace_back();
      }
    }
    last_look_ = steady_clock::now();
  }

  /// Returns those still missing.
  std::vector<Awaited> collect_answers() {
    std::vector<Awaited> missing;
    std::erase_if(expected_, [&](const Expected& expected) {
      const auto& [communicator, partner, channel, sequence] = expected.message;
      auto answer = communicator->take(partner, topic_of(opposite(channel), sequence));
      if (!answer) {
        missing.push_back(expected.message);
        return false;
      }
      operations_[expected.operation].check_answer(partner, *answer);
      answers_[expected.operation][expected.slot] = std::move(*answer);
      return true;
    });
    return missing;
  }

  void look_for_trouble(const std::vector<Awaited>& awaited) {
    if (steady_clock::now() - last_look_ < patience) return;
    last_look_ = steady_clock::now();
    for (const Awaited& one : awaited) {
      if (one.communicator->take(one.partner, "failed"))
        reject("rank ", one.partner, " has faulted");
    }
    const std::string line = text("\n  launch ", number_, " of process ", getpid(), " on device ",
                                  device_, ": ", describe(operations_));
    if (!std::exchange(has_probed_, true)) send_probes(awaited, line);
    relay_probes(device_, line, awaited);
  }

  std::vector<Operation> operations_;
  int device_;
  bool is_ordered_by_nccl_;
  std::uint64_t number_;
  std::vector<Expected> expected_;
  std::vector<std::vector<Message>> answers_;  // by operation, then partner
  steady_clock::time_point last_look_;
  bool has_probed_ = false;
  bool finished_ = false;
};

void require_independent(const std::vector<Operation>& operations) {
  for (const Operation& writer : operations) {
    for (const Operation& other : operations) {
      if (&writer == &other) continue;
      if (!overlap(writer.output(), other.input()) && !overlap(writer.output(), other.output()))
        continue;
      reject("in one group, the output of ", writer.signature.describe(), " overlaps a buffer of ",
             other.signature.describe());
    }
  }
}

void require_capturable(const Communicator& communicator, Capture& capture) {
  if (std::ranges::count(communicator.peers, true, &Peer::same_process) > 1) {
    reject_during_capture(
        capture, "NCCL can be captured only with one GPU per process, and these ranks are threads");
  }
}

void order_after(Machine& machine, const StreamPtr& stream, const StreamPtr& earlier) {
  if (earlier->capture) {
    capture_wait(stream, earlier->capture, earlier->last_captured_node);
  } else {
    machine.submit(stream, {"an NCCL group", {}}, {machine.submit(earlier, {"an NCCL group", {}})});
  }
}

}  // namespace

void submit_launch(Machine& machine, std::vector<Operation> operations) {
  require_independent(operations);
  const StreamPtr leader = operations[0].stream;
  machine.require_healthy(leader->device);
  std::vector<StreamPtr> others;
  std::vector<std::shared_ptr<char>> graph_shares;
  for (Operation& operation : operations) {
    const StreamPtr stream = std::exchange(operation.stream, nullptr);
    if (stream->capture != leader->capture)
      reject_as(ncclInvalidUsage, "a group mixes captured and uncaptured streams");
    if (stream != leader && std::ranges::count(others, stream) == 0) others.push_back(stream);
    if (!stream->capture) continue;
    require_capturable(*operation.communicator, *stream->capture);
    operation.signature.captured = true;
    graph_shares.push_back(operation.communicator->graph_share);
  }
  for (const StreamPtr& other : others) order_after(machine, leader, other);
  machine.submit(leader, {describe(operations), [operations, graph_shares]() -> Step {
                            return [launch = std::make_shared<Launch>(operations)](
                                       Execution& execution) { return launch->advance(execution); };
                          }});
  for (const StreamPtr& other : others) order_after(machine, other, leader);
}

}  // namespace gpusim::nccl
