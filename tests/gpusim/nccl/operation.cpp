#include "nccl/operation.hpp"

#include <numeric>

#include "nccl/reduction.hpp"

namespace gpusim::nccl {
namespace {

bool is_transfer(Kind kind) { return kind == Kind::Send || kind == Kind::Recv; }

bool reduces(Kind kind) {
  return kind == Kind::AllReduce || kind == Kind::ReduceScatter || kind == Kind::Reduce;
}

std::size_t block_bytes(const Signature& signature) {
  return signature.count * element_bytes(signature.type);
}

void check_buffer(const Machine& machine, const char* role, Range range,
                  const Operation& operation) {
  if (range.begin == range.end) return;
  const auto allocation = machine.memory.find(range.begin);
  if (!allocation) reject("the ", role, " buffer is null or a host pointer");
  if (!allocation->holds(range.begin, range.end - range.begin)) {
    reject("out-of-bounds: the ", role, " buffer needs ", range.end - range.begin,
           " bytes at offset ", static_cast<std::int64_t>(range.begin - allocation->base), " of ",
           allocation->describe());
  }
  if (allocation->on_device() && allocation->device != operation.communicator->device) {
    reject("the ", role, " buffer is on device ", allocation->device,
           ", the communicator on device ", operation.communicator->device);
  }
  if (range.begin % element_bytes(operation.signature.type) != 0)
    reject("the ", role, " buffer is misaligned");
}

}  // namespace

std::string Signature::describe() const {
  constexpr std::array kinds{"ncclAllReduce", "ncclReduceScatter", "ncclAllGather", "ncclBroadcast",
                             "ncclReduce",    "ncclSend",          "ncclRecv"};
  constexpr std::array types{"int8",   "uint8", "int32", "uint32", "int64",
                             "uint64", "f16",   "f32",   "f64",    "bf16"};
  constexpr std::array reductions{"sum", "product", "max", "min", "average"};
  std::string result = text(kinds[static_cast<int>(kind)], "(", count, " x ", types.at(type));
  if (reduces(kind)) result += text(", ", reductions.at(reduction));
  if (kind == Kind::Broadcast || kind == Kind::Reduce) result += text(", root ", root);
  if (is_transfer(kind)) result += text(", peer ", root);
  return result + (captured ? ", captured)" : ")");
}

Range Operation::input() const {
  std::size_t blocks = signature.kind == Kind::ReduceScatter ? communicator->size() : 1;
  if (signature.kind == Kind::Recv) blocks = 0;
  if (signature.kind == Kind::Broadcast && communicator->rank != signature.root) blocks = 0;
  return {input_address, input_address + blocks * block_bytes(signature)};
}

Range Operation::output() const {
  std::size_t blocks = signature.kind == Kind::AllGather ? communicator->size() : 1;
  if (signature.kind == Kind::Send) blocks = 0;
  if (signature.kind == Kind::Reduce && communicator->rank != signature.root) blocks = 0;
  return {output_address, output_address + blocks * block_bytes(signature)};
}

std::vector<int> Operation::partners() const {
  if (is_transfer(signature.kind)) return {signature.root};
  std::vector<int> ranks(communicator->size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Channel Operation::channel() const {
  if (!is_transfer(signature.kind)) return Channel::Collective;
  return signature.kind == Kind::Send ? Channel::Send : Channel::Receive;
}

void Operation::validate(const Machine& machine) const {
  if (signature.reduction > ncclAvg) reject("unsupported reduction ", signature.reduction);
  if (signature.root < 0 || signature.root >= communicator->size()) {
    reject("rank ", signature.root, " is outside a communicator of ", communicator->size());
  }
  if (stream->device != communicator->device) {
    reject("the stream belongs to device ", stream->device, ", the communicator to device ",
           communicator->device);
  }
  check_buffer(machine, "send", input(), *this);
  check_buffer(machine, "receive", output(), *this);
  const std::size_t own_block = communicator->rank * block_bytes(signature);
  const bool in_place = input_address + (signature.kind == Kind::ReduceScatter ? own_block : 0) ==
                        output_address + (signature.kind == Kind::AllGather ? own_block : 0);
  if (overlap(input(), output()) && !in_place)
    reject("the buffers overlap, but not in the in-place form");
}

Message Operation::message_for(int partner, Access& memory) const {
  const bool wanted = signature.kind != Kind::Reduce || partner == signature.root;
  if (!wanted || input().begin == input().end) return encode(signature);
  const std::size_t bytes = block_bytes(signature);
  const std::size_t offset = signature.kind == Kind::ReduceScatter ? partner * bytes : 0;
  return encode(signature, memory.read(input_address + offset, bytes), bytes);
}

void Operation::check_answer(int partner, const Message& answer) const {
  const auto theirs = header_of<Signature>(answer);
  const Signature& ours = signature;
  const bool same_operation =
      is_transfer(ours.kind) || (theirs.kind == ours.kind && theirs.root == ours.root);
  if (same_operation && theirs.count == ours.count && theirs.type == ours.type &&
      theirs.reduction == ours.reduction && theirs.captured == ours.captured) {
    return;
  }
  reject("mismatch: rank ", communicator->rank, " issued ", ours.describe(), " and rank ", partner,
         " issued ", theirs.describe());
}

void Operation::finish(const std::vector<Message>& answers, Access& memory) const {
  const Range out = output();
  if (out.begin == out.end) return;
  // Only the rank's own shard of an in-place reduce-scatter has a promised value.
  if (signature.kind == Kind::ReduceScatter && overlap(input(), out)) {
    memory.discard(input_address, input().end - input_address);
  }
  std::byte* result = memory.write(out.begin, out.end - out.begin);
  std::vector<const std::byte*> payloads;
  for (const Message& answer : answers) {
    if (answer.size() == sizeof(Signature)) continue;
    payloads.push_back(reinterpret_cast<const std::byte*>(answer.data()) + sizeof(Signature));
  }
  const std::size_t ranks = payloads.size();
  const std::size_t count = signature.count;
  if (!reduces(signature.kind)) {
    const std::size_t bytes = block_bytes(signature);
    for (std::size_t i = 0; i < ranks; ++i) std::memcpy(result + i * bytes, payloads[i], bytes);
  } else if (signature.kind == Kind::AllReduce) {
    // Each chunk goes round from a different rank, and every rank gets the same bits.
    for (std::size_t i = 0; i < ranks; ++i) {
      reduce(signature.type, signature.reduction, payloads, i + 1, count * i / ranks,
             count * (i + 1) / ranks, result);
    }
  } else {
    reduce(signature.type, signature.reduction, payloads, communicator->rank + 1, 0, count, result);
  }
}

}  // namespace gpusim::nccl
