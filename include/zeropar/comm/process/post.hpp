#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar::detail {

/// A message: serialised values, which another process of the same program reads in the same order.
class Letter {
 public:
  Letter() = default;
  explicit Letter(std::string bytes) : bytes_(std::move(bytes)) {}

  template <class... Values>
  static Letter of(const Values&... values) {
    Letter letter;
    (letter.put(values), ...);
    return letter;
  }

  const std::string& bytes() const { return bytes_; }
  bool exhausted() const { return read_ == bytes_.size(); }

  template <class T>
  void put(const T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      put(value.size());
      for (const auto& element : value) put(element);
    }
  }

  template <class T>
  T get() {
    T value{};
    if constexpr (std::is_trivially_copyable_v<T>) {
      require_left(sizeof value);
      std::memcpy(&value, bytes_.data() + read_, sizeof value);
      read_ += sizeof value;
    } else {
      const auto size = get<std::size_t>();
      require_left(size);
      value.resize(size);
      for (auto& element : value) element = get<typename T::value_type>();
    }
    return value;
  }

 private:
  void require_left(std::size_t bytes) const {
    require(bytes <= bytes_.size() - read_,
            "a message from another process is cut short; all must run the same program");
  }

  std::string bytes_;
  std::size_t read_ = 0;
};

/// Carries small control messages between the processes of a job, separately from its collectives.
/// No call waits for a peer. Messages from one sender keep their order; those to a process that is
/// gone are lost.
class Post {
 public:
  struct Delivery {
    int from;
    Letter letter;
  };

  Post() = default;
  Post(const Post&) = delete;
  Post& operator=(const Post&) = delete;
  virtual ~Post() = default;

  virtual void send(int process, const Letter& letter) = 0;

  /// Advances sends and receives, and appends new messages to `inbox`. Returns true if no send is
  /// pending.
  virtual bool poll() = 0;

  /// Returns how often all processes may poll and send without overloading the transport.
  virtual std::chrono::milliseconds period() const = 0;

  std::deque<Delivery> inbox;
};

}  // namespace zeropar::detail
