#include "memory/access.hpp"

#include <algorithm>
#include <cstring>

#include "core/violation.hpp"

namespace gpusim {

void RangeSet::add(Range range) {
  if (!ranges_.empty() && range.begin >= ranges_.back().begin &&
      range.begin <= ranges_.back().end) {
    ranges_.back().end = std::max(ranges_.back().end, range.end);
    return;
  }
  ranges_.push_back(range);
  if (ranges_.size() >= merge_at_) merge_at_ = std::max(merge_at_, 2 * merged().size());
}

const std::vector<Range>& RangeSet::merged() {
  std::sort(ranges_.begin(), ranges_.end(), [](Range a, Range b) { return a.begin < b.begin; });
  std::size_t kept = 0;
  for (const Range range : ranges_) {
    if (kept > 0 && range.begin <= ranges_[kept - 1].end) {
      ranges_[kept - 1].end = std::max(ranges_[kept - 1].end, range.end);
    } else {
      ranges_[kept++] = range;
    }
  }
  ranges_.resize(kept);
  return ranges_;
}

std::uint64_t RangeSet::bytes() {
  std::uint64_t total = 0;
  for (const Range range : merged()) total += range.end - range.begin;
  return total;
}

Allocation& Access::validate(std::uint64_t address, std::size_t bytes, bool is_write) const {
  const auto what = [&] {
    return text(is_write ? "write" : "read", " of ", bytes, " bytes at ", hex(address));
  };
  Allocation* allocation = space_.find(address).get();
  if (allocation == nullptr) {
    reject(what(), address < 4096 ? ": a null pointer" : ": a host pointer used on the device");
  }
  if (!allocation->holds(address, bytes)) {
    reject("out-of-bounds ", what(), ", offset ",
           static_cast<std::int64_t>(address - allocation->base), " of ", allocation->describe());
  }
  if (allocation->state == Allocation::State::Freed) {
    const bool ordered = allocation->kind == Allocation::Kind::StreamOrdered;
    reject("use after ", ordered ? "a stream-ordered free: " : "free: ", what(), " in ",
           allocation->describe());
  }
  if (allocation->state == Allocation::State::Promised) {
    reject("stream hazard: ", what(), " before its cudaMallocAsync, with no event between them");
  }
  if (allocation->on_device() && ((reachable_devices_ >> allocation->device) & 1) == 0) {
    reject(what(), " in ", allocation->describe(), " without peer access");
  }
  return *allocation;
}

Access::Footprint& Access::footprint_of(Allocation& allocation) {
  for (Footprint& footprint : footprints_) {
    if (footprint.allocation == &allocation) return footprint;
  }
  return footprints_.emplace_back(Footprint{&allocation, {}, {}});
}

Allocation& Access::touch(std::uint64_t address, std::size_t bytes, bool is_write) {
  const auto known = std::ranges::find_if(
      footprints_, [&](const Footprint& f) { return f.allocation->holds(address, bytes); });
  Footprint& footprint =
      known != footprints_.end() ? *known : footprint_of(validate(address, bytes, is_write));
  if (is_write && footprint.allocation->kind == Allocation::Kind::ModuleConstant) {
    reject("write to a __device__ or __constant__ variable: pass mutable state by pointer");
  }
  (is_write ? footprint.writes : footprint.reads).add({address, address + bytes});
  return *footprint.allocation;
}

const std::byte* Access::read(std::uint64_t address, std::size_t bytes) {
  const Allocation& allocation = touch(address, bytes, false);
  const std::uint64_t offset = address - allocation.base;
  if (const std::byte* written = allocation.written.data()) {
    if (const void* hole = std::memchr(written + offset, 0, bytes)) {
      reject("uninitialised read at offset ", static_cast<const std::byte*>(hole) - written, " of ",
             allocation.describe(), " (never written, or written later by an unordered stream)");
    }
  }
  return allocation.contents.data() + offset;
}

std::byte* Access::write(std::uint64_t address, std::size_t bytes) {
  const Allocation& allocation = touch(address, bytes, true);
  const std::uint64_t offset = address - allocation.base;
  if (std::byte* written = allocation.written.data()) std::memset(written + offset, 1, bytes);
  return allocation.contents.data() + offset;
}

void Access::discard(std::uint64_t address, std::size_t bytes) {
  if (bytes == 0) return;
  const Allocation& allocation = touch(address, bytes, true);
  const std::uint64_t offset = address - allocation.base;
  if (std::byte* written = allocation.written.data()) std::memset(written + offset, 0, bytes);
  std::memset(allocation.contents.data() + offset, 0xFF, bytes);
}

void Access::claim(Allocation& allocation) {
  footprint_of(allocation).writes.add({allocation.base, allocation.base + allocation.size});
}

void Access::copy(std::uint64_t to, std::uint64_t from, std::size_t bytes) {
  const Allocation& source = touch(from, bytes, false);
  const Allocation& target = touch(to, bytes, true);
  if (source.written.data() == nullptr || target.written.data() == nullptr) {
    const std::byte* data = read(from, bytes);
    std::memmove(write(to, bytes), data, bytes);
    return;
  }
  const std::uint64_t in = from - source.base;
  const std::uint64_t out = to - target.base;
  std::memmove(target.contents.data() + out, source.contents.data() + in, bytes);
  std::memmove(target.written.data() + out, source.written.data() + in, bytes);
}

std::uint64_t Access::distinct_bytes(bool written) {
  std::uint64_t total = 0;
  for (Footprint& footprint : footprints_) {
    total += (written ? footprint.writes : footprint.reads).bytes();
  }
  return total;
}

void Access::commit(const StampPtr& stamp, const Clock& clock) {
  for (auto& [allocation, reads, writes] : footprints_) {
    if (allocation->kind == Allocation::Kind::ModuleConstant) continue;
    for (const Range range : reads.merged()) allocation->history.record(range, false, stamp, clock);
    for (const Range range : writes.merged()) {
      allocation->history.record(range, true, stamp, clock);
      ++allocation->simulated_writes;
    }
  }
  footprints_.clear();
}

}  // namespace gpusim
