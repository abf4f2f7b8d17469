#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "zeropar/comm/rank.hpp"
#include "zeropar/tensor/tape.hpp"

namespace zeropar {

/// What a call of the loss function is for.
enum class Pass : std::uint8_t {
  check,     // only shapes flow, and nothing reaches the device: ids are checked before a replay
  weigh,     // only shapes flow, but losses count their weights, ahead of any backward pass
  evaluate,  // values, with nothing kept for gradients
  train,
};

/// What operations work with: the stream, memory, parameters and tape of one rank.
///
/// While only shapes flow, allocations are empty and `run` and `communicate` do nothing, so an
/// operation is written once, with no test for the pass.
template <Backend B>
class Context {
 public:
  Context(Rank<B>& rank, detail::ParameterStore& store)
      : rank_(rank), store_(store), tape_(rank.memory().host_objects()) {}

  Rank<B>& rank() const { return rank_; }
  Pass pass() const { return pass_; }
  bool computes() const { return pass_ >= Pass::evaluate; }

  void begin(Pass pass) {
    tape_.clear();
    pass_ = pass;
  }
  void run_backward() { tape_.run_backward(store_); }

  template <class T>
  Buffer allocate(Index elements, Use use = Use::activations) const {
    return computes() ? rank_.memory().template allocate<T>(elements, use) : Buffer();
  }

  /// Memory for a kernel that can run in place: `saved` itself if nothing else holds it.
  Buffer reuse(const Buffer& saved, Index bytes) const {
    return saved.unique() ? saved : allocate<std::byte>(bytes);
  }

  template <class Kernel>
  void run(const Kernel& kernel) const {
    if (computes()) rank_.stream().run(kernel);
  }

  /// The same for a loss's weight, which is computed while weighing too.
  Buffer allocate_weight() const {
    return pass_ >= Pass::weigh ? rank_.memory().template allocate<float>(1) : Buffer();
  }
  template <class Kernel>
  void weigh(const Kernel& kernel) const {
    if (pass_ >= Pass::weigh) rank_.stream().run(kernel);
  }

  void communicate(const Collective& call) const {
    if (computes()) rank_.communicate(Axis::tp, call);
  }

  /// A table that is the same in every step. `make()` returns its floats, the first time only.
  template <class Key, class Make>
  Buffer constant(const Key& key, const Make& make) {
    if (!computes()) return {};
    for (const Constant& known : constants_) {
      if (known.type == &type_tag<Key> && *static_cast<const Key*>(known.key.get()) == key) {
        return known.data;
      }
    }
    const std::vector<float> values = make();
    const auto count = static_cast<Index>(values.size());
    Buffer data = allocate<float>(count, Use::buffers);
    rank_.stream().upload(data.data(), values.data(), count * bytes_of<float>);
    constants_.push_back({&type_tag<Key>, std::make_shared<Key>(key), data});
    return data;
  }

  // ---- The tape

  NodeRef make_node(bool needs_gradient) const {
    NodeRef node = std::allocate_shared<Node>(
        std::pmr::polymorphic_allocator<>(&rank_.memory().host_objects()));
    node->needs_gradient = needs_gradient && pass_ == Pass::train;
    return node;
  }

  /// Records `closure(gradient of output)`, which gives activations their gradients.
  template <class Closure>
  void on_backward(const NodeRef& output, const Closure& closure) {
    if (output->needs_gradient) tape_.push(output, nullptr, closure);
  }

  /// The same for a closure that writes `gradient(parameter)` if the parameter is trainable.
  template <class Closure>
  void on_backward(const NodeRef& output, Parameter parameter, const Closure& closure) {
    if (!output->needs_gradient) return;
    if (parameter->trainable) store_.expect_gradient(parameter.record());
    tape_.push(output, parameter->trainable ? &parameter.record() : nullptr, closure);
  }

  /// For a kernel that can add to a gradient as it writes.
  template <class T>
  GradientTarget<T> gradient(Node& node, Index elements) const {
    const bool exists = static_cast<bool>(node.gradient);
    if (!exists || !node.gradient.unique()) {
      Buffer own = allocate<T>(elements);
      if (exists) run(kernels::Copy{own.data(), node.gradient.data(), elements * bytes_of<T>});
      node.gradient = std::move(own);
    }
    return {node.gradient.data<T>(), exists};
  }

  /// For a gradient that is already computed. The buffer is shared, never written.
  template <class T>
  void add_gradient(Node& node, const Buffer& gradient, Index elements) const {
    if (!node.needs_gradient) return;
    if (!node.gradient) {
      node.gradient = gradient;
      return;
    }
    Buffer sum = node.gradient.unique() ? node.gradient : allocate<T>(elements);
    run(kernels::Add<T>{sum.data<T>(), node.gradient.data<T>(), gradient.data<T>(), elements});
    node.gradient = std::move(sum);
  }

  // ---- Parameters

  /// This rank's shard. Closures call this again rather than keep it, so that ZeRO-3 can free it.
  Buffer value(Parameter parameter) const {
    return computes() ? store_.value(parameter.record()) : Buffer();
  }

  GradientTarget<float> gradient(Parameter parameter) const {
    return store_.gradient(parameter.record());
  }

  /// Declares the placement of the data that a parameter is applied to. A replicated parameter
  /// that meets different data on each rank has its gradient summed over tp, once per step.
  void apply(Parameter parameter, Placement data) const {
    ParameterRecord& record = parameter.record();
    if (record.split_dim) return;
    const bool fans_out = data.kind != Placement::Kind::replicate;
    detail::require(record.fans_out.value_or(fans_out) == fans_out, "the parameter ", record.name,
                    " is applied both to Replicate data and to sharded or Fanout data; "
                    "redistribute its inputs to one placement");
    record.fans_out = fans_out;
  }

 private:
  template <class Key>
  static constexpr char type_tag = 0;

  struct Constant {
    const char* type;
    std::shared_ptr<const void> key;
    Buffer data;
  };

  Rank<B>& rank_;
  detail::ParameterStore& store_;
  detail::Tape tape_;
  Pass pass_ = Pass::evaluate;
  std::vector<Constant> constants_;
};

}  // namespace zeropar
