#include "ptx/transfer.hpp"

#include <algorithm>

#include "core/violation.hpp"

namespace gpusim::ptx {
namespace {

constexpr Bits sector_bytes = 32;
constexpr std::uint32_t bank_row_bytes = 128;

Bits window_of(Bits address) { return address >> window_shift << window_shift; }

bool is_global(Bits address) { return address - shared_window >= Bits{3} << window_shift; }

std::byte* locate_global(Access& global, Bits address, std::size_t bytes, Intent intent) {
  if (intent == Intent::Read) return const_cast<std::byte*>(global.read(address, bytes));
  if (intent == Intent::Atomic) global.read(address, bytes);
  return global.write(address, bytes);
}

LaneMask lanes_in_shared_memory(const LaneAddresses& addresses) {
  LaneMask lanes = 0;
  for (int lane = 0; lane < warp_size; ++lane) {
    lanes |= LaneMask{window_of(addresses[lane]) == shared_window} << lane;
  }
  return lanes;
}

/// Flattened, since tiled kernels spend most of their time here.
[[gnu::flatten]] void locate_shared(Warp& warp, const LaneAddresses& addresses, std::uint32_t bytes,
                                    LaneMask lanes, Intent intent, LanePointers& pointers) {
  const auto by = [&](auto access) {
    for_each_lane(lanes, [&](int lane) {
      warp.current_lane = lane;
      const auto offset = static_cast<std::uint32_t>(addresses[lane]);
      pointers[lane] =
          const_cast<std::byte*>((warp.block->shared.*access)(offset, bytes, warp.thread(lane)));
    });
  };
  switch (intent) {
    case Intent::Read: return by(&SharedMemory::read);
    case Intent::Write: return by(&SharedMemory::write);
    case Intent::Atomic: return by(&SharedMemory::update_atomically);
    case Intent::AsyncWrite: return by(&SharedMemory::begin_async_write);
  }
}

std::byte* locate_local_or_parameter(Warp& warp, int lane, Bits address, std::uint32_t bytes,
                                     Intent intent) {
  const Block& block = *warp.block;
  const Bits offset = address - window_of(address);
  if (window_of(address) == local_window) {
    const std::size_t frame = block.program.local_bytes;
    if (offset + bytes > frame) reject("out-of-bounds local-memory access at offset ", offset);
    return warp.local_memory + lane * frame + offset;
  }
  if (intent != Intent::Read) reject("write to a kernel parameter");
  if (offset + bytes > block.parameters.size()) reject("out-of-bounds read of the parameters");
  return const_cast<std::byte*>(block.parameters.data()) + offset;
}

void measure_global(KernelStatistics& statistics, const LaneAddresses& addresses, Bits bytes,
                    LaneMask lanes, Intent intent) {
  LaneAddresses sorted;
  std::size_t count = 0;
  for_each_lane(lanes, [&](int lane) { sorted[count++] = addresses[lane]; });
  const std::span used(sorted.data(), count);
  if (!std::is_sorted(used.begin(), used.end())) std::sort(used.begin(), used.end());
  Bits distinct = 1;
  Bits sectors = 1;
  for (std::size_t i = 1; i < count; ++i) {
    distinct += used[i] != used[i - 1] ? 1 : 0;
    sectors += used[i] / sector_bytes != used[i - 1] / sector_bytes ? 1 : 0;
  }
  ++statistics.global_accesses;
  statistics.sectors += sectors;
  statistics.ideal_sectors += (distinct * bytes + sector_bytes - 1) / sector_bytes;
  if (intent != Intent::Write) statistics.global_bytes_read += count * bytes;
  if (intent != Intent::Read) statistics.global_bytes_written += count * bytes;
}

/// The 32 four-byte banks serve 128 bytes a pass: a whole warp of words, half a warp of 8-byte
/// accesses, a quarter of 16-byte ones. Lanes that want the same word share it.
std::uint64_t count_bank_conflicts(const LaneAddresses& addresses, std::uint32_t bytes,
                                   LaneMask lanes) {
  const int unit_shift = std::countr_zero(std::max(bytes, 4U));
  const int units_per_pass = static_cast<int>(bank_row_bytes >> unit_shift);
  const auto unit_of = [&](int lane) {
    return static_cast<std::uint32_t>(addresses[lane]) >> unit_shift;
  };
  // Mostly there is none, and then each bank's last request in a pass is its only one.
  std::array<std::uint32_t, warp_size> last;
  const auto bank_and_pass = [&](int lane) {
    return (unit_of(lane) & (units_per_pass - 1)) | (lane & -units_per_pass);
  };
  std::uint32_t differences = 0;
  for_each_lane(lanes, [&](int lane) { last[bank_and_pass(lane)] = unit_of(lane); });
  for_each_lane(lanes, [&](int lane) { differences |= last[bank_and_pass(lane)] ^ unit_of(lane); });
  if (differences == 0) return 0;

  std::uint64_t conflicts = 0;
  for (int first = 0; first < warp_size; first += units_per_pass) {
    std::array<std::uint8_t, warp_size> depth{};
    std::array<std::array<std::uint32_t, warp_size>, warp_size> units;
    int passes = 1;
    for_each_lane(lanes & (all_lanes >> (warp_size - units_per_pass) << first), [&](int lane) {
      const std::uint32_t unit = unit_of(lane);
      const std::uint32_t bank = unit & (units_per_pass - 1);
      std::uint32_t* end = units[bank].data() + depth[bank];
      if (std::find(units[bank].data(), end, unit) != end) return;
      *end = unit;
      passes = std::max<int>(passes, ++depth[bank]);
    });
    conflicts += passes - 1;
  }
  return conflicts;
}

}  // namespace

LaneAddresses addresses_of(const Warp& warp, const Instruction& instruction, int operand,
                           Space space) {
  const Bits* base = warp.row(instruction.in[operand]);
  const Bits keep = space == Space::Shared ? 0xFFFFFFFF : ~Bits{0};
  const Bits window = space == Space::Shared ? shared_window : 0;
  LaneAddresses addresses;
  for (int lane = 0; lane < warp_size; ++lane) {
    addresses[lane] = ((base[lane] + instruction.offset[operand]) & keep) | window;
  }
  return addresses;
}

void require_aligned(Warp& warp, const LaneAddresses& addresses, std::uint32_t bytes,
                     LaneMask lanes) {
  Bits any = 0;
  for (const Bits address : addresses) any |= address;
  if ((any & (bytes - 1)) == 0) return;
  for_each_lane(lanes, [&](int lane) {
    if ((addresses[lane] & (bytes - 1)) == 0) return;
    warp.current_lane = lane;
    const Bits address = addresses[lane];
    reject("misaligned ", bytes, "-byte access at ", is_global(address) ? "" : "on-chip address ",
           hex(is_global(address) ? address : address - window_of(address)));
  });
}

LanePointers locate(Warp& warp, const LaneAddresses& addresses, std::uint32_t bytes, LaneMask lanes,
                    Intent intent) {
  LanePointers pointers;
  if (const LaneMask shared = lanes & lanes_in_shared_memory(addresses)) {
    locate_shared(warp, addresses, bytes, shared, intent, pointers);
    lanes &= ~shared;
  }
  while (lanes != 0) {
    const int first = warp.current_lane = std::countr_zero(lanes);
    if (!is_global(addresses[first])) {
      pointers[first] = locate_local_or_parameter(warp, first, addresses[first], bytes, intent);
      lanes &= lanes - 1;
      continue;
    }
    // Neighbouring lanes with adjacent or equal addresses are checked as one range.
    int end = first + 1;
    while (end < warp_size && ((lanes >> end) & 1) != 0 &&
           addresses[end] - addresses[end - 1] <= bytes) {
      ++end;
    }
    try {
      const Bits span = addresses[end - 1] - addresses[first] + bytes;
      std::byte* data = locate_global(warp.block->global, addresses[first], span, intent);
      for (int lane = first; lane < end; ++lane)
        pointers[lane] = data + (addresses[lane] - addresses[first]);
    } catch (const Violation&) {
      // Again lane by lane, so that the message names the thread at fault.
      for (; warp.current_lane < end; ++warp.current_lane) {
        locate_global(warp.block->global, addresses[warp.current_lane], bytes, intent);
      }
      throw;
    }
    lanes = end == warp_size ? 0 : lanes >> end << end;
  }
  return pointers;
}

void measure(Warp& warp, const LaneAddresses& addresses, std::uint32_t bytes, LaneMask lanes,
             Intent intent) {
  LaneMask global = 0;
  const LaneMask shared = lanes_in_shared_memory(addresses);
  for (int lane = 0; lane < warp_size; ++lane) {
    global |= LaneMask{is_global(addresses[lane])} << lane;
  }
  KernelStatistics& statistics = warp.block->statistics;
  if ((global & lanes) != 0) measure_global(statistics, addresses, bytes, global & lanes, intent);
  if ((shared & lanes) == 0) return;
  ++statistics.shared_accesses;
  if (const std::uint64_t conflicts = count_bank_conflicts(addresses, bytes, shared & lanes)) {
    statistics.bank_conflicts += conflicts;
    statistics.bank_conflicts_by_opcode[std::string(warp.current->source->name)] += conflicts;
  }
}

}  // namespace gpusim::ptx
