#include "nccl/communicator.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>

namespace gpusim::nccl {
namespace {

/// Collects one message from every rank, over as many calls as that takes.
template <class Header>
class Gathering {
 public:
  Gathering(const Communicator& communicator, std::string topic, const Header& own)
      : topic_(std::move(topic)) {
    for (int peer = 0; peer < communicator.size(); ++peer)
      communicator.post(peer, topic_, encode(own));
  }

  bool complete(const Communicator& communicator) {
    while (std::ssize(headers) < communicator.size()) {
      const auto message = communicator.take(static_cast<int>(headers.size()), topic_);
      if (!message) return false;
      headers.push_back(header_of<Header>(*message));
    }
    return true;
  }

  std::vector<Header> headers;

 private:
  std::string topic_;
};

struct Introduction {
  std::int64_t process;
  std::int64_t size;
  std::size_t gpu;  // equal only for ranks that NCCL would see as sharing one
};

std::size_t gpu_identity(int device) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return value == nullptr ? "" : value;
  };
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return std::hash<std::string>{}(text(host.data(), "/", variable("NCCL_HOSTID"), "/",
                                       variable("CUDA_VISIBLE_DEVICES"), "/", device));
}

struct SplitChoice {
  int color, key;
};

}  // namespace

std::map<ncclComm_t, CommunicatorPtr>& communicators() {
  static auto& table = *new std::map<ncclComm_t, CommunicatorPtr>;
  return table;
}

CommunicatorPtr find_communicator(ncclComm_t handle) {
  return find_handle(communicators(), handle, "communicator", ncclInvalidArgument);
}

CommunicatorPtr ready_communicator(ncclComm_t handle) {
  CommunicatorPtr communicator = find_communicator(handle);
  if (communicator->error != ncclSuccess) throw Refusal{communicator->error};
  if (communicator->pending) {
    reject_as(ncclInvalidUsage,
              "an earlier call is still in progress: poll ncclCommGetAsyncError first");
  }
  if (communicator->finalized) reject_as(ncclInvalidUsage, "the communicator has been finalised");
  return communicator;
}

ncclComm_t register_communicator(const CommunicatorPtr& communicator) {
  const auto handle = new_handle<ncclComm_t>();
  communicators()[handle] = communicator;
  return handle;
}

std::string& last_error_text() {
  static auto& message = *new std::string;
  return message;
}

int simulated_version() {
  const int chosen = Machine::instance().settings.nccl_version;
  return chosen != 0 ? chosen : NCCL_VERSION_CODE;
}

ncclResult_t nccl_call(const char* name, const std::function<void(Machine&)>& body) {
  const int status = guarded_call(name, ncclInvalidArgument, [&](Machine& machine) {
    try {
      body(machine);
    } catch (const Violation& violation) {
      last_error_text() = violation.what();
      throw;
    }
  });
  // Larger values are the runtime's: a poisoned device or a broken capture.
  return status >= ncclNumResults ? ncclUnhandledCudaError : static_cast<ncclResult_t>(status);
}

std::string new_communicator_id() {
  std::random_device entropy;
  return text("gpusim-nccl-", getpid(), "-", entropy(), entropy());
}

CommunicatorPtr begin_init(const std::string& id, int rank, int size, int device, bool blocking) {
  auto communicator = std::make_shared<Communicator>(id, rank, size, device, blocking);
  Gathering gathering(*communicator, "init", Introduction{getpid(), size, gpu_identity(device)});
  communicator->pending = [gathering, &self = *communicator]() mutable {
    const bool complete = gathering.complete(self);
    for (const Introduction& other : gathering.headers) {
      if (other.size != self.size())
        reject("ranks disagree on their number: ", self.size(), " and ", other.size);
    }
    if (!complete) return false;
    std::set<std::size_t> gpus;
    for (int peer = 0; peer < self.size(); ++peer) {
      self.peers[peer].same_process = gathering.headers[peer].process == getpid();
      if (gpus.insert(gathering.headers[peer].gpu).second) continue;
      last_error_text() =
          text("Duplicate GPU detected: rank ", peer, " shares one with a lower rank");
      throw Refusal{ncclInvalidUsage};
    }
    return true;
  };
  return communicator;
}

void begin_split(const CommunicatorPtr& parent, int color, int key, bool blocking,
                 ncclComm_t* result) {
  if (parent->outstanding > 0)
    reject_as(ncclInvalidUsage, "the parent has operations outstanding during a split");
  if (blocking) ++Machine::instance().counters.blocking_nccl_splits;
  const std::string topic = text("split", parent->splits++);
  parent->pending = [=, gathering = Gathering(*parent, topic, SplitChoice{color, key}),
                     &self = *parent]() mutable {
    if (!gathering.complete(self)) return false;
    if (color == NCCL_SPLIT_NOCOLOR) return true;
    std::vector<int> members;
    for (int peer = 0; peer < self.size(); ++peer) {
      if (gathering.headers[peer].color == color) members.push_back(peer);
    }
    std::ranges::sort(members, {},
                      [&](int peer) { return std::pair(gathering.headers[peer].key, peer); });
    const auto rank = static_cast<int>(std::ranges::find(members, self.rank) - members.begin());
    const auto child = std::make_shared<Communicator>(
        text(self.mailbox.communicator(), "-", topic, "-", color), rank,
        static_cast<int>(members.size()), self.device, blocking);
    for (std::size_t i = 0; i < members.size(); ++i)
      child->peers[i].same_process = self.peers[members[i]].same_process;
    *result = register_communicator(child);
    return true;
  };
}

ncclResult_t poll_state(Communicator& communicator) {
  if (communicator.pending && communicator.error == ncclSuccess) {
    try {
      if (!communicator.pending()) return ncclInProgress;
    } catch (const Violation& violation) {
      last_error_text() = violation.what();
      Machine::instance().record_fault(
          text("an NCCL call of rank ", communicator.rank, ": ", violation.what()));
      communicator.error = ncclInvalidUsage;
    } catch (const Refusal& refusal) {
      communicator.error =
          refusal.status == ncclInvalidUsage ? ncclInvalidUsage : ncclUnhandledCudaError;
    }
  }
  communicator.pending = nullptr;
  return communicator.error;
}

void finish_calls(Machine& machine, const std::vector<CommunicatorPtr>& started) {
  if (!std::ranges::all_of(started, &Communicator::blocking)) throw Refusal{ncclInProgress};
  machine.wait_until([&] {
    return std::ranges::count_if(
               started, [](const auto& one) { return poll_state(*one) == ncclInProgress; }) == 0;
  });
  for (const CommunicatorPtr& communicator : started) {
    if (communicator->error != ncclSuccess) throw Refusal{communicator->error};
  }
}

}  // namespace gpusim::nccl
