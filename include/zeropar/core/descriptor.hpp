#pragma once

#include <unistd.h>

#include <utility>

namespace zeropar::detail {

/// Owns an open file.
struct Descriptor {
  explicit Descriptor(int opened) : value(opened) {}
  Descriptor(Descriptor&& other) noexcept : value(std::exchange(other.value, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (value >= 0) ::close(value);
  }

  int value;
};

}  // namespace zeropar::detail
