// Loads, stores, atomics and asynchronous copies.
#include <algorithm>
#include <cstring>

#include "core/violation.hpp"
#include "ptx/ops/formats.hpp"
#include "ptx/ops/lanewise.hpp"
#include "ptx/transfer.hpp"

namespace gpusim::ptx {
namespace {

template <class T>
void load_element(Warp& warp, Row row, const LanePointers& from, std::size_t offset,
                  LaneMask lanes) {
  Bits* out = warp.row(row);
  for_each_lane(lanes, [&](int lane) {
    auto value = static_cast<T>(-1);
    if (from[lane] != nullptr) {
      std::memcpy(&value, from[lane] + offset, sizeof value);
    } else {
      warp.mark_undefined(row, lane);
    }
    out[lane] = static_cast<Bits>(static_cast<std::int64_t>(value));
  });
}

template <class T>
void load(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const std::uint32_t bytes = sizeof(T) * instruction.elements;
  LaneAddresses addresses = addresses_of(warp, instruction, 0, instruction.space);
  const std::uint32_t used_bytes = instruction.source->used_bytes;
  if (used_bytes == ~0U) {
    const LanePointers from = transfer(warp, addresses, bytes, lanes, Intent::Read);
    for (int i = 0; i < instruction.elements; ++i) {
      load_element<T>(warp, instruction.out[i], from, i * sizeof(T), lanes);
    }
    return;
  }
  // The elements that the compiler added to fill the vector may be anything, or anybody's.
  require_aligned(warp, addresses, bytes, lanes);
  measure(warp, addresses, bytes, lanes, Intent::Read);
  for (int i = 0; i < instruction.elements; ++i) {
    if (((used_bytes >> (i * sizeof(T))) & ((1U << sizeof(T)) - 1)) != 0) {
      const LanePointers from = locate(warp, addresses, sizeof(T), lanes, Intent::Read);
      load_element<T>(warp, instruction.out[i], from, 0, lanes);
    }
    for (Bits& address : addresses) address += sizeof(T);
  }
}

/// Kernels start with many of these, and every lane reads the same bytes.
template <class T>
void load_parameter(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const Bits* base = warp.row(instruction.in[0]);
  const Bits offset = base[0] + instruction.offset[0] - parameter_window;
  const std::span<const std::byte> parameters = warp.block->parameters;
  if (lanes != all_lanes || offset > parameters.size() ||
      offset + sizeof(T) * instruction.elements > parameters.size() ||
      !std::equal(base + 1, base + warp_size, base)) {
    load<T>(warp, instruction, lanes);
    return;
  }
  for (int i = 0; i < instruction.elements; ++i) {
    T value;
    std::memcpy(&value, parameters.data() + offset + i * sizeof(T), sizeof value);
    std::fill_n(warp.row(instruction.out[i]), warp_size,
                static_cast<Bits>(static_cast<std::int64_t>(value)));
  }
}

template <class T>
void store(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const LanePointers to = transfer(warp, addresses_of(warp, instruction, 0, instruction.space),
                                   sizeof(T) * instruction.elements, lanes, Intent::Write);
  for (int i = 0; i < instruction.elements; ++i) {
    const Bits* values = warp.row(instruction.in[1 + i]);
    for_each_lane(
        lanes, [&](int lane) { std::memcpy(to[lane] + i * sizeof(T), &values[lane], sizeof(T)); });
  }
}

template <class Signed>
Handler select_sized(const Opcode& opcode, bool is_parameter) {
  using Unsigned = std::make_unsigned_t<Signed>;
  if (opcode.is("st")) return store<Unsigned>;
  if (is_parameter)
    return opcode.type().is_signed() ? load_parameter<Signed> : load_parameter<Unsigned>;
  return opcode.type().is_signed() ? load<Signed> : load<Unsigned>;
}

enum class Atomic { Add, Min, Max, And, Or, Xor, Exchange, CompareAndSwap, Increment, Decrement };

Bits combine_integers(const Instruction& instruction, Bits old, Bits a, Bits b) {
  old = extend(old, instruction.element_bytes, instruction.is_signed);
  a = extend(a, instruction.element_bytes, instruction.is_signed);
  const bool less = instruction.is_signed ? std::int64_t(a) < std::int64_t(old) : a < old;
  switch (static_cast<Atomic>(instruction.variant)) {
    case Atomic::Add: return old + a;
    case Atomic::Min: return less ? a : old;
    case Atomic::Max: return less ? old : a;
    case Atomic::And: return old & a;
    case Atomic::Or: return old | a;
    case Atomic::Xor: return old ^ a;
    case Atomic::Exchange: return a;
    case Atomic::CompareAndSwap: return old == a ? b : old;
    case Atomic::Increment: return old >= a ? 0 : old + 1;
    case Atomic::Decrement: return old == 0 || old > a ? a : old - 1;
  }
  return old;
}

template <class Format>
Bits add_floats(const Instruction& /*instruction*/, Bits old, Bits a, Bits /*b*/) {
  return apply<Format>([](auto x, auto y) { return x + y; }, old, a);
}

template <auto Combine>
void atomic(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const LanePointers at = transfer(warp, addresses_of(warp, instruction, 0, instruction.space),
                                   instruction.element_bytes, lanes, Intent::Atomic);
  for_each_lane(lanes, [&](int lane) {
    Bits old = 0;
    std::memcpy(&old, at[lane], instruction.element_bytes);
    const Bits updated = Combine(instruction, old, warp.row(instruction.in[1])[lane],
                                 warp.row(instruction.in[2])[lane]);
    std::memcpy(at[lane], &updated, instruction.element_bytes);
    warp.row(instruction.out[0])[lane] = old;
  });
}

Handler select_atomic(Opcode& opcode, Instruction& instruction) {
  const int operation =
      opcode.take_one_of({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
  if (operation < 0) return nullptr;
  instruction.variant = operation;
  if (opcode.type().is_integer()) return atomic<combine_integers>;
  if (static_cast<Atomic>(operation) != Atomic::Add) return nullptr;
  opcode.ignore({"noftz"});
  return with_format(opcode.type(), false,
                     []<class Format>(Format) -> Handler { return atomic<add_floats<Format>>; });
}

/// The bytes arrive at once, but shared memory refuses them to everyone until the wait.
void copy_async(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const std::uint32_t bytes = instruction.element_bytes;
  const LaneAddresses targets = addresses_of(warp, instruction, 0, Space::Shared);
  const LaneAddresses sources = addresses_of(warp, instruction, 1, Space::Global);
  const LanePointers to = transfer(warp, targets, bytes, lanes, Intent::AsyncWrite);

  std::array<std::uint32_t, warp_size> source_bytes{};
  LaneMask whole = 0;
  LaneMask reading = 0;
  for_each_lane(lanes, [&](int lane) {
    const auto given = static_cast<std::uint32_t>(warp.row(instruction.in[3])[lane]);
    const bool is_ignore_flag = instruction.variant != 0;
    const std::uint32_t size = is_ignore_flag           ? (~given & 1) * bytes
                               : instruction.inputs > 3 ? given
                                                        : bytes;
    warp.current_lane = lane;
    if (size > bytes) reject("cp.async source size ", size, " exceeds its copy size ", bytes);
    source_bytes[lane] = size;
    whole |= LaneMask{size == bytes} << lane;
    reading |= LaneMask{size > 0} << lane;
  });
  require_aligned(warp, sources, bytes, reading);
  measure(warp, sources, bytes, reading, Intent::Read);
  LanePointers from = locate(warp, sources, bytes, whole, Intent::Read);
  for_each_lane(reading & ~whole, [&](int lane) {
    from[lane] = locate(warp, sources, source_bytes[lane], 1U << lane, Intent::Read)[lane];
  });
  for_each_lane(lanes, [&](int lane) {
    std::memset(to[lane], 0, bytes);
    if (source_bytes[lane] > 0) std::memcpy(to[lane], from[lane], source_bytes[lane]);
    warp.copies_in_flight.push_back(
        {lane, warp.committed_groups[lane], {static_cast<std::uint32_t>(targets[lane]), bytes}});
  });
}

void commit_group(Warp& warp, const Instruction& /*instruction*/, LaneMask lanes) {
  for_each_lane(lanes, [&](int lane) { ++warp.committed_groups[lane]; });
}

void wait_group(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const Bits may_remain = warp.row(instruction.in[0])[0];
  std::erase_if(warp.copies_in_flight, [&](const AsyncCopy& copy) {
    if (((lanes >> copy.lane) & 1) == 0) return false;
    if (copy.group + may_remain >= warp.committed_groups[copy.lane]) return false;
    warp.block->shared.finish_async_write(copy.destination.offset, copy.destination.bytes);
    return true;
  });
}

void wait_all(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  commit_group(warp, instruction, lanes);
  wait_group(warp, instruction, lanes);
}

Handler select_async_copy(Opcode& opcode, Instruction& instruction) {
  if (!opcode.take("async")) return nullptr;
  if (opcode.take("commit_group")) return commit_group;
  if (opcode.take("wait_group")) return wait_group;
  if (opcode.take("wait_all")) return wait_all;
  const int level = opcode.take_one_of({"ca", "cg"});
  if (level < 0 || instruction.inputs < 3 || !opcode.take("global")) return nullptr;
  const std::vector<Operand>& operands = instruction.source->operands;
  const Bits bytes = literal_bits(operands[2]);
  if (bytes != 16 && (level == 1 || (bytes != 4 && bytes != 8))) {
    reject(instruction.source->name, " cannot copy ", bytes, " bytes");
  }
  instruction.element_bytes = static_cast<std::uint8_t>(bytes);
  // The optional last operand is a size, or a predicate that says to ignore the source.
  const std::string_view last = operands.back().word;
  instruction.variant = last.starts_with("%p") || last.starts_with('p') ? 1 : 0;
  return copy_async;
}

}  // namespace

Handler select_memory(Opcode& opcode, Instruction& instruction) {
  // One block runs at a time against one copy of memory, so caching and scope change nothing.
  opcode.ignore({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "gpu",
                 "sys", "gl", "L2::64B", "L2::128B", "L2::256B"});
  instruction.on_undefined = OnUndefined::Reject;
  if (opcode.take_one_of({"shared", "shared::cta"}) >= 0) instruction.space = Space::Shared;
  if (opcode.is("cp")) return select_async_copy(opcode, instruction);
  if (opcode.take_one_of({"global", "const"}) >= 0) instruction.space = Space::Global;
  const bool is_parameter = opcode.take("param");
  opcode.ignore({"local", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1", "L2",
                 "L1::no_allocate", "L1::evict_first", "L1::evict_last", "L1::evict_normal"});
  if (opcode.is("fence") || opcode.is("membar") || opcode.is("prefetch")) return do_nothing;

  instruction.element_bytes = opcode.type().bytes();
  instruction.is_signed = opcode.type().is_signed();
  if (opcode.is("atom") || opcode.is("red")) return select_atomic(opcode, instruction);
  if (!opcode.is("ld") && !opcode.is("ldu") && !opcode.is("st")) return nullptr;
  instruction.elements = 1 << (opcode.take_one_of({"v2", "v4"}) + 1);
  switch (instruction.element_bytes) {
    case 1: return select_sized<std::int8_t>(opcode, is_parameter);
    case 2: return select_sized<std::int16_t>(opcode, is_parameter);
    case 4: return select_sized<std::int32_t>(opcode, is_parameter);
    case 8: return select_sized<std::int64_t>(opcode, is_parameter);
    default: return nullptr;
  }
}

}  // namespace gpusim::ptx
