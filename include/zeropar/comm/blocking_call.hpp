#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <variant>

#include "zeropar/comm/communicator.hpp"

namespace zeropar::detail {

/// Shows other threads which call a rank's thread is in, when that call might never return.
class BlockingCall {
 public:
  using What = std::variant<const char*, Collective>;

  /// Marks the call for as long as it lives. Scopes do not nest.
  class Scope {
   public:
    Scope(BlockingCall& call, const What& what) : call_(call) { call_.set(what); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { call_.set(std::nullopt); }

   private:
    BlockingCall& call_;
  };

  /// A number that differs from call to call, or nothing between calls.
  std::optional<std::uint64_t> number() const {
    const std::lock_guard lock(mutex_);
    return what_ ? std::optional(changes_) : std::nullopt;
  }

  std::string name() const {
    const std::lock_guard lock(mutex_);
    if (!what_) return "a call of NCCL";
    return std::visit([](const auto& what) { return concat(what); }, *what_);
  }

 private:
  void set(const std::optional<What>& what) {
    const std::lock_guard lock(mutex_);
    what_ = what;
    ++changes_;
  }

  mutable std::mutex mutex_;
  std::optional<What> what_;
  std::uint64_t changes_ = 0;
};

}  // namespace zeropar::detail
