#include "memory/address_space.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <string_view>

#include "core/violation.hpp"

namespace gpusim {
namespace {

constexpr std::uint64_t region_bytes = 1ULL << 42;
constexpr std::uint64_t gap_bytes = 1ULL << 20;

std::byte* map_pages(std::size_t bytes, int protection) {
  void* pages =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) reject("the simulator could not map ", bytes, " bytes of host memory");
  return static_cast<std::byte*>(pages);
}

std::uint64_t region_base = 0;
struct sigaction displaced_action;

void explain_segfault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  if (address_of(info->si_addr) - region_base < region_bytes) {
    constexpr std::string_view message = "gpusim: the host dereferenced a device pointer\n";
    [[maybe_unused]] const auto ignored = write(STDERR_FILENO, message.data(), message.size());
  }
  // The instruction faults again on return, and whoever handled that before us takes over.
  sigaction(SIGSEGV, &displaced_action, nullptr);
}

// Test frameworks install their own handler for each test, so this is repeated at each allocation.
void watch_for_host_access() {
  struct sigaction wanted = {};
  struct sigaction previous = {};
  wanted.sa_sigaction = explain_segfault;
  wanted.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &wanted, &previous);
  if (previous.sa_sigaction != explain_segfault) displaced_action = previous;
}

}  // namespace

Pages::Pages(std::size_t bytes) : data_(map_pages(bytes, PROT_READ | PROT_WRITE), Unmap{bytes}) {}

void Pages::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

std::string Allocation::describe() const {
  if (kind == Kind::Pinned) return text("the ", size, "-byte pinned buffer at ", hex(base));
  if (kind == Kind::ModuleConstant) return text("a ", size, "-byte module variable");
  return text("the ", size, "-byte allocation at ", hex(base), " on device ", device);
}

std::shared_ptr<Allocation> AddressSpace::allocate(Allocation::Kind kind, int device,
                                                   std::size_t bytes) {
  if (region_base == 0) region_base = address_of(map_pages(region_bytes, PROT_NONE));
  watch_for_host_access();
  auto allocation = std::make_shared<Allocation>();
  allocation->kind = kind;
  allocation->device = device;
  allocation->size = bytes;
  allocation->contents = Pages(bytes);
  if (allocation->on_device()) allocation->written = Pages(bytes);
  if (kind == Allocation::Kind::Pinned) {
    allocation->base = address_of(allocation->contents.data());
    // Pinned memory is not cleared either; this pattern is a NaN in every format.
    std::memset(allocation->contents.data(), 0xFF, std::min<std::size_t>(bytes, gap_bytes));
  } else {
    // Aligned to 256 bytes and deliberately to no more.
    allocation->base = region_base + used_ + gap_bytes + 256;
    used_ += (bytes / gap_bytes + 3) * gap_bytes;
    if (used_ > region_bytes) reject("the simulator has run out of device addresses");
  }
  allocations_[allocation->base] = allocation;
  return allocation;
}

void AddressSpace::release(Allocation& allocation) {
  allocation.state = Allocation::State::Freed;
  allocation.contents = {};
  allocation.written = {};
  allocation.history = {};
  // The system reuses host addresses, so a pinned buffer leaves no record.
  if (allocation.kind == Allocation::Kind::Pinned) allocations_.erase(allocation.base);
}

std::shared_ptr<Allocation> AddressSpace::find(std::uint64_t address) const {
  const bool in_region = region_base != 0 && address - region_base < region_bytes;
  const auto after = allocations_.upper_bound(in_region ? address + gap_bytes : address);
  if (after == allocations_.begin()) return nullptr;
  const auto& nearest = std::prev(after)->second;
  return in_region || nearest->holds(address, 1) ? nearest : nullptr;
}

}  // namespace gpusim
