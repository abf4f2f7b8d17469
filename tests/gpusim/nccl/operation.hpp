// One rank's part in one collective or transfer: what it tells each partner, and what it makes of
// their answers. Every partner answers, so nothing finishes before all have started.
#pragma once

#include "nccl/communicator.hpp"

namespace gpusim::nccl {

enum class Kind { AllReduce, ReduceScatter, AllGather, Broadcast, Reduce, Send, Recv };

/// What the ranks must agree on.
struct Signature {
  Kind kind;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int root = 0;  // or the peer of a transfer
  bool captured = false;

  std::string describe() const;
};

struct Operation {
  Signature signature;
  CommunicatorPtr communicator;
  std::uint64_t input_address;
  std::uint64_t output_address;
  StreamPtr stream;

  /// Empty where this rank has none.
  Range input() const;
  Range output() const;
  /// Includes this rank for a collective.
  std::vector<int> partners() const;
  Channel channel() const;

  /// Rejects illegal arguments at the call.
  void validate(const Machine& machine) const;
  Message message_for(int partner, Access& memory) const;
  void check_answer(int partner, const Message& answer) const;
  /// `answers` follow `partners()`.
  void finish(const std::vector<Message>& answers, Access& memory) const;
};

inline bool overlap(Range a, Range b) {
  return std::max(a.begin, b.begin) < std::min(a.end, b.end);
}

}  // namespace gpusim::nccl
