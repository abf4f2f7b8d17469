// How a broken rule travels from the check that finds it to the call that records it.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace gpusim {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

inline std::string hex(std::uint64_t value) { return text("0x", std::hex, value); }

/// A breach of a contract, recorded as a fault. `status` is what the entry point returns, in the
/// enumeration of its own library; 0 leaves the choice to the entry point.
struct Violation : std::runtime_error {
  Violation(int code, const std::string& message) : std::runtime_error(message), status(code) {}
  int status;
};

/// An error that a correct program may meet, such as exhausted memory. It is no fault.
struct Refusal {
  int status;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject_as(int status, const Parts&... parts) {
  throw Violation(status, text(parts...));
}

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  reject_as(0, parts...);
}

}  // namespace gpusim
