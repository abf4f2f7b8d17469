// One rank's view of a communicator.
#pragma once

#include <nccl.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "nccl/mailbox.hpp"
#include "runtime/machine.hpp"

namespace gpusim::nccl {

/// A numbered sequence of messages between two ranks. A send and its receive answer each other.
enum class Channel { Collective, Send, Receive, Probe };
constexpr std::size_t channel_count = 4;

struct Peer {
  bool same_process = false;
  std::array<std::uint64_t, channel_count> posted{};
  std::uint64_t probes_taken = 0;
};

struct Communicator {
  Communicator(const std::string& id, int own_rank, int size, int own_device, bool is_blocking)
      : mailbox(id, own_rank),
        rank(own_rank),
        device(own_device),
        blocking(is_blocking),
        peers(size) {}

  Mailbox mailbox;
  int rank;
  int device;
  bool blocking;
  std::vector<Peer> peers;

  /// The rest of a call that returned ncclInProgress; true when it has finished.
  std::function<bool()> pending;
  ncclResult_t error = ncclSuccess;
  bool stalled = false;  // its operations never finish, and it reports no error
  bool finalized = false;
  bool closed = false;
  int splits = 0;
  int outstanding = 0;  // issued and unfinished operations
  StampPtr last_launch;
  std::shared_ptr<char> graph_share = std::make_shared<char>();  // each graph that uses it has one

  int size() const { return static_cast<int>(peers.size()); }
  void post(int to, const std::string& topic, Message message) const {
    mailbox.post(to, peers[to].same_process, topic, std::move(message));
  }
  std::optional<Message> take(int from, const std::string& topic) const {
    return mailbox.take(from, peers[from].same_process, topic);
  }
};
using CommunicatorPtr = std::shared_ptr<Communicator>;

std::map<ncclComm_t, CommunicatorPtr>& communicators();
CommunicatorPtr find_communicator(ncclComm_t handle);
/// Also requires that no call is in progress, and that it has neither failed nor been finalised.
CommunicatorPtr ready_communicator(ncclComm_t handle);

/// A guarded call that keeps its message for ncclGetLastError.
ncclResult_t nccl_call(const char* name, const std::function<void(Machine&)>& body);
std::string& last_error_text();
/// The version that the settings ask for, as NCCL_VERSION encodes it.
int simulated_version();

std::string new_communicator_id();
/// Starts to join; `pending` finishes that.
CommunicatorPtr begin_init(const std::string& id, int rank, int size, int device, bool blocking);
/// Sets the parent's `pending`, which stores the child's handle when it finishes.
void begin_split(const CommunicatorPtr& parent, int color, int key, bool blocking,
                 ncclComm_t* result);
ncclComm_t register_communicator(const CommunicatorPtr& communicator);

/// Advances `pending`, and returns the state that ncclCommGetAsyncError reports.
ncclResult_t poll_state(Communicator& communicator);
/// Completes the pending calls, or throws ncclInProgress if a communicator is non-blocking.
void finish_calls(Machine& machine, const std::vector<CommunicatorPtr>& started);

}  // namespace gpusim::nccl
