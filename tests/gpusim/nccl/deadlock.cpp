#include "nccl/deadlock.hpp"

namespace gpusim::nccl {
namespace {

struct Probe {
  Channel channel;
  std::uint64_t sequence;
};

}  // namespace

void send_probes(const std::vector<Awaited>& awaited, const std::string& trail) {
  for (const auto& [communicator, partner, channel, sequence] : awaited) {
    std::uint64_t& posted = communicator->peers[partner].posted[static_cast<int>(Channel::Probe)];
    communicator->post(partner, topic_of(Channel::Probe, posted++),
                       encode(Probe{opposite(channel), sequence}) + trail);
  }
}

void relay_probes(int device, const std::string& launch, const std::vector<Awaited>& awaited) {
  for (const auto& [handle, communicator] : communicators()) {
    if (communicator->device != device) continue;
    for (int rank = 0; rank < communicator->size(); ++rank) {
      Peer& peer = communicator->peers[rank];
      while (const auto message =
                 communicator->take(rank, topic_of(Channel::Probe, peer.probes_taken))) {
        ++peer.probes_taken;
        const auto probe = header_of<Probe>(*message);
        if (peer.posted[static_cast<int>(probe.channel)] > probe.sequence) continue;
        const std::string trail = message->substr(sizeof(Probe));
        if (const std::size_t start = trail.find(launch); start != std::string::npos) {
          reject("deadlock: each of these waits for the next, and the last for the first:",
                 trail.substr(start));
        }
        send_probes(awaited, trail + launch);
      }
    }
  }
}

}  // namespace gpusim::nccl
