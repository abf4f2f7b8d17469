#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "zeropar/tensor/closure.hpp"
#include "zeropar/tensor/parameter.hpp"

namespace zeropar {

/// A tensor's node in the autograd graph. It does not hold the value, so an activation that no
/// backward closure needs is freed as soon as the forward pass drops it.
struct Node {
  bool needs_gradient = false;
  bool discarded = false;  // made in the first run of a recomputed region, and so on no tape
  int ordinal = -1;        // among the tensors of a pipeline's forward pass; -1 for a batch field
  Buffer gradient;  // empty until a consumer has written it; may be shared, so copy before writing

  // The tensor's conversion to `Fanout`, shared by all its consumers.
  std::shared_ptr<Node> fanout;
  Buffer fanout_value;  // only if it is not the tensor's own

  /// While these are set, the tensor is their sum, which its first reader has yet to compute.
  std::array<Buffer, 2> addends;
};

/// A handle to a `Node`. A backward closure captures it when it needs a tensor's gradient but not
/// its value.
using NodeRef = std::shared_ptr<Node>;

namespace detail {

/// The backward closures of one micro-batch in one pipeline chunk. Each is destroyed right after it
/// runs, which returns what it held to the pool.
class Tape {
 public:
  enum class When : std::uint8_t {
    in_order,
    any_time,  // it writes nothing but a parameter's gradient, so a schedule may defer it
  };

  /// `closure` will get the gradient of `output`. It may write that of `parameter`.
  void push(NodeRef output, const ParameterRecord* parameter, When when, Closure closure) {
    entries_.push_back({std::move(output), parameter, when, std::move(closure)});
  }

  /// Keeps this gradient unfinished until the entries pushed later have run, for closures that a
  /// recomputation has yet to record.
  void reserve(const ParameterRecord& parameter) { entries_.push_back({nullptr, &parameter}); }

  /// While this holds, closures must leave the store's gradients alone.
  bool defers() const { return defers_; }

  /// A closure may push more entries, which then run next. With `defer`, those that may run at any
  /// time are kept for `run_deferred`.
  void run_backward(ParameterStore& store, bool defer) {
    defers_ = defer;
    for (std::size_t announced = 0; !entries_.empty();) {
      for (; !defer && announced < entries_.size(); ++announced)
        announce(entries_[announced], store);
      Entry entry = std::move(entries_.back());
      entries_.pop_back();
      announced = entries_.size();
      if (defer && entry.when == When::any_time) {
        deferred_.push_back(std::move(entry));
      } else {
        run(std::move(entry), store);
      }
    }
    defers_ = false;
  }

  void run_deferred(ParameterStore& store) {
    for (const Entry& entry : deferred_) announce(entry, store);
    for (Entry& entry : deferred_) run(std::move(entry), store);
    deferred_.clear();
  }

  void clear() {
    entries_.clear();
    deferred_.clear();
    defers_ = false;
  }

 private:
  struct Entry {
    NodeRef output;
    const ParameterRecord* parameter;
    When when = When::in_order;
    Closure closure{};
  };

  static void announce(const Entry& entry, ParameterStore& store) {
    if (entry.parameter != nullptr) store.expect_gradient(*entry.parameter);
  }

  void run(Entry&& entry, ParameterStore& store) const {
    const ParameterRecord* parameter = entry.parameter;
    // An output with no gradient did not lead to the loss.
    if (const Entry last = std::move(entry); last.output && last.output->gradient) {
      last.closure(last.output->gradient);
    }
    if (parameter != nullptr && !defers_) store.gradient_done(*parameter);
  }

  std::vector<Entry> entries_, deferred_;
  bool defers_ = false;
};

}  // namespace detail
}  // namespace zeropar
