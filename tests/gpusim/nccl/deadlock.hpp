// Finds cycles of launches that wait for each other, across threads and processes, by edge chasing:
// a blocked launch sends a probe to the ranks that it waits for; a rank that is itself blocked, and
// has not yet posted the awaited message, passes it on. A probe that returns proves a deadlock.
#pragma once

#include "nccl/communicator.hpp"

namespace gpusim::nccl {

/// A message that a launch waits for: the answer to number `sequence` that it posted on `channel`.
struct Awaited {
  Communicator* communicator;
  int partner;
  Channel channel;
  std::uint64_t sequence;
};

/// The channel on which the partner answers.
inline Channel opposite(Channel channel) {
  if (channel == Channel::Send) return Channel::Receive;
  return channel == Channel::Receive ? Channel::Send : channel;
}

inline std::string topic_of(Channel channel, std::uint64_t sequence) {
  return std::to_string(static_cast<int>(channel)) + "-" + std::to_string(sequence);
}

/// `trail` names the launches that the probe has passed, one a line.
void send_probes(const std::vector<Awaited>& awaited, const std::string& trail);

/// Handles the probes sent to `device`, where `launch` is blocked. Rejects a deadlock.
void relay_probes(int device, const std::string& launch, const std::vector<Awaited>& awaited);

}  // namespace gpusim::nccl
