#pragma once

#include <memory>
#include <memory_resource>
#include <utility>
#include <vector>

#include "zeropar/tensor/parameter.hpp"

namespace zeropar {

/// A tensor's place in the backward pass. It does not hold the value, so an activation that no
/// closure needs is freed as soon as the forward pass drops it.
struct Node {
  bool needs_gradient = false;
  Buffer gradient;  // empty until a consumer has written it; may be shared, so copy before writing

  // The tensor's conversion to `Fanout`, shared by all its consumers.
  std::shared_ptr<Node> fanout;
  Buffer fanout_value;  // only if the conversion moved data
};

using NodeRef = std::shared_ptr<Node>;

namespace detail {

/// The backward closures of one micro-batch. Each is destroyed right after it runs, which returns
/// what it held to the pool.
class Tape {
 public:
  explicit Tape(std::pmr::memory_resource& objects) : objects_(objects) {}

  /// `closure(gradient)` will get the gradient of `output`. It may write that of `parameter`.
  template <class Closure>
  void push(NodeRef output, const ParameterRecord* parameter, const Closure& closure) {
    entries_.push_back(
        {std::move(output), parameter,
         std::allocate_shared<Closure>(std::pmr::polymorphic_allocator<>(&objects_), closure),
         [](void* erased, const Buffer& gradient) { (*static_cast<Closure*>(erased))(gradient); }});
  }

  void run_backward(ParameterStore& store) {
    while (!entries_.empty()) {
      const Entry& entry = entries_.back();
      // An output with no gradient did not lead to the loss.
      if (entry.output->gradient) entry.call(entry.closure.get(), entry.output->gradient);
      const ParameterRecord* parameter = entry.parameter;
      entries_.pop_back();
      if (parameter != nullptr) store.gradient_done(*parameter);
    }
  }

  void clear() { entries_.clear(); }

 private:
  struct Entry {
    NodeRef output;
    const ParameterRecord* parameter;
    std::shared_ptr<void> closure;
    void (*call)(void*, const Buffer&);
  };

  std::pmr::memory_resource& objects_;
  std::vector<Entry> entries_;
};

}  // namespace detail
}  // namespace zeropar
