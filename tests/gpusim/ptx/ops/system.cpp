// What the driver provides to a kernel: trap, assert and printf.
#include <cstdio>
#include <cstring>
#include <string>

#include "core/violation.hpp"
#include "ptx/opcode.hpp"
#include "ptx/transfer.hpp"

namespace gpusim::ptx {
namespace {

template <class T>
T read_value(Warp& warp, int lane, Bits address) {
  LaneAddresses addresses{};
  addresses[lane] = address;
  T value{};
  const std::byte* from = locate(warp, addresses, sizeof(T), 1U << lane, Intent::Read)[lane];
  if (from != nullptr) std::memcpy(&value, from, sizeof(T));
  return value;
}

std::string read_string(Warp& warp, int lane, Bits address) {
  std::string result;
  while (const char c = read_value<char>(warp, lane, address++)) result += c;
  return result;
}

template <class T>
T argument(Warp& warp, const Instruction& call, int lane, int index) {
  return read_value<T>(warp, lane, warp.row(call.in[index])[lane]);
}

void trap(Warp& warp, const Instruction& /*instruction*/, LaneMask lanes) {
  warp.current_lane = std::countr_zero(lanes);
  reject("the kernel executed a trap");
}

void fail_assertion(Warp& warp, const Instruction& call, LaneMask lanes) {
  const int lane = std::countr_zero(lanes);
  const std::string condition = read_string(warp, lane, argument<Bits>(warp, call, lane, 0));
  const std::string file = read_string(warp, lane, argument<Bits>(warp, call, lane, 1));
  reject("assertion '", condition, "' failed at ", file, ":", argument<int>(warp, call, lane, 2));
}

/// Arguments lie one after another, each aligned to its size.
template <class T>
T next_value(Warp& warp, int lane, Bits& cursor) {
  cursor = (cursor + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T);
  return read_value<T>(warp, lane, cursor - sizeof(T));
}

void print_for_lane(Warp& warp, const Instruction& call, int lane) {
  const std::string format = read_string(warp, lane, argument<Bits>(warp, call, lane, 0));
  Bits cursor = argument<Bits>(warp, call, lane, 1);
  for (std::size_t at = 0; at < format.size(); ++at) {
    const std::size_t end = format.find_first_of("%cdiouxXpeEfFgGaAs", at + 1);
    if (format[at] != '%' || end == std::string::npos) {
      std::putchar(format[at]);
      continue;
    }
    const std::string field = format.substr(at, end - at + 1);
    if (format[end] == '%') {
      std::putchar('%');
    } else if (format[end] == 's') {
      std::printf(field.c_str(),
                  read_string(warp, lane, next_value<Bits>(warp, lane, cursor)).c_str());
    } else if (std::strchr("eEfFgGaA", format[end]) != nullptr) {
      std::printf(field.c_str(), next_value<double>(warp, lane, cursor));
    } else if (field.find_first_of("lzp") != std::string::npos) {
      std::printf(field.c_str(), next_value<Bits>(warp, lane, cursor));
    } else {
      std::printf(field.c_str(), next_value<int>(warp, lane, cursor));
    }
    at = end;
  }
}

void print(Warp& warp, const Instruction& call, LaneMask lanes) {
  for_each_lane(lanes, [&](int lane) { print_for_lane(warp, call, lane); });
}

}  // namespace

Handler select_system_call(std::string_view name, Instruction& instruction) {
  if (name == "vprintf") return print;
  instruction.flow = Flow::Trap;
  if (name == "trap") return trap;
  return name == "__assertfail" ? fail_assertion : nullptr;
}

}  // namespace gpusim::ptx
