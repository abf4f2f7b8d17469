#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/backend/convert.hpp"
#include "zeropar/comm/lane.hpp"
#include "zeropar/tensor/constants.hpp"
#include "zeropar/tensor/crossings.hpp"
#include "zeropar/tensor/forward_state.hpp"
#include "zeropar/tensor/fp8_matrix.hpp"
#include "zeropar/tensor/sequence_split.hpp"

namespace zeropar {
namespace detail {

/// The purpose of one call of the loss function.
enum class Pass : std::uint8_t {
  check,     // only shapes flow, and nothing reaches the device
  weigh,     // only shapes flow, but losses count their weights, ahead of any backward pass
  evaluate,  // values, with nothing kept for gradients
  train,
};

}  // namespace detail

/// A context gives operations one rank's stream, memory, parameters and autograd tape.
///
/// Some passes compute only shapes, as do the layers that belong to other pipeline stages. There,
/// `allocate` returns an empty buffer, and `run` and `communicate` do nothing. So an operation is
/// written once, and need not test which pass it is in.
template <Backend B>
class Context {
 public:
  Context(Rank<B>& rank, detail::ParameterStore& store, const detail::SequenceSplit& sequence,
          const detail::NoiseSource<B>& noise, const detail::Autocaster<B>* autocaster)
      : rank_(rank),
        store_(store),
        sequence_(sequence),
        noise_(noise),
        lane_(rank, true),
        policy_autocaster_(autocaster) {}

  Rank<B>& rank() const { return rank_; }
  detail::Pass pass() const { return pass_; }
  bool computes() const { return pass_ >= detail::Pass::evaluate && chunk_ == active_chunk_; }
  const detail::SequenceSplit& sequence() const { return sequence_; }
  detail::NoiseSource<B>& noise() { return noise_; }
  detail::ForwardState<B>& state() { return state_; }
  /// Returns the hook of a key/value cache during generation, and null otherwise.
  detail::SequenceHook<B>* sequence_hook() const { return hook_; }
  /// Returns the longest that a sequence can become: the cache's capacity during generation, and
  /// `length` otherwise.
  Index full_length(Index length) const { return hook_ != nullptr ? hook_->capacity() : length; }
  /// Returns the random state for one call of dropout.
  detail::kernels::Noise draw(float rate) { return noise_.draw(state_.noise, rate, computes()); }
  /// Returns the lane for transfers that overlap an operation's kernels. The operation must join it
  /// before returning.
  detail::Lane<B>& lane() { return lane_; }

  template <class T>
  Buffer allocate(Index elements, Use use = Use::activations) const {
    return computes() ? rank_.memory().template allocate<T>(elements, use) : Buffer();
  }

  /// Returns output memory for a kernel that can run in place: `saved` itself if nothing else holds
  /// it, and otherwise a new buffer.
  Buffer reuse(const Buffer& saved, Index bytes) const {
    return is_writable(saved) ? saved : allocate<std::byte>(bytes);
  }

  template <class Kernel>
  void run(const Kernel& kernel) const {
    if (computes()) rank_.stream().run(kernel);
  }

  /// Returns `count` values converted between fp32 and another dtype. If the dtypes are equal, it
  /// returns `values` itself.
  Buffer converted(const Buffer& values, DType from, DType to, Index count) const {
    if (from == to || !computes()) return from == to ? values : Buffer();
    Buffer result = allocate<std::byte>(count * size_of(to));
    detail::convert(rank_.stream(), result.data(), to, values.data(), from, count);
    return result;
  }

  /// These two are `allocate` and `run` for a loss's weight, such as its token count. They also
  /// work in the shape-only pass that totals those weights.
  Buffer allocate_weight() const {
    return pass_ >= detail::Pass::weigh ? rank_.memory().template allocate<float>(1) : Buffer();
  }
  template <class Kernel>
  void weigh(const Kernel& kernel) const {
    if (pass_ >= detail::Pass::weigh) rank_.stream().run(kernel);
  }

  void communicate(Axis axis, const Collective& call) const {
    if (computes()) rank_.communicate(axis, call);
  }

  /// Returns a table that is the same in every step. `make()` returns its floats, and is called
  /// only the first time that `key` is used.
  template <class Key, class Make>
  Buffer constant(const Key& key, const Make& make) {
    return computes() ? constants_.find(rank_, key, make) : Buffer();
  }

  /// Throws if cp > 1. Call it from an operation that mixes positions and does not support context
  /// parallelism.
  template <class Name>
  void require_whole_sequences(const Name& operation, const Shape& input) const {
    const int dim = input.roles().positions;
    detail::require(sequence_.mesh.cp == 1, operation, " works across dimension ",
                    dim == detail::Roles::none ? seq : dim, " of ", input,
                    ", which cp=", sequence_.mesh.cp,
                    " splits as the sequence; use cp=1, or tensors of [batch, seq, features]");
  }

  // ---- The tape

  NodeRef make_node(bool needs_gradient) const {
    NodeRef node = std::allocate_shared<Node>(
        std::pmr::polymorphic_allocator<>(&rank_.memory().host_objects()));
    node->needs_gradient = needs_gradient && pass_ == detail::Pass::train && !state_.as_reference;
    node->discarded = discarding();
    return node;
  }

  /// Returns a node that already has a gradient, so its backward closure always runs. Use it for a
  /// closure that serves several outputs.
  NodeRef make_trigger(bool needs_gradient) const {
    NodeRef node = make_node(needs_gradient);
    if (node->needs_gradient) node->gradient = allocate<float>(1);
    return node;
  }

  /// Records `closure(gradient of output)` for the backward pass. The closure writes the gradients
  /// of the operation's inputs.
  template <class Closure>
  void on_backward(const NodeRef& output, const Closure& closure) {
    record(output, nullptr, When::in_order, closure);
  }

  /// Records a closure that also writes `gradient(parameter)` if the parameter is trainable.
  template <class Closure>
  void on_backward(const NodeRef& output, Parameter parameter, const Closure& closure) {
    record(output, parameter->trainable ? &parameter.record() : nullptr, When::in_order, closure);
  }

  /// Records a closure that writes `gradient(parameter)` and nothing else. A pipeline schedule may
  /// defer it, and it never runs if the parameter is frozen.
  template <class Closure>
  void on_weight_backward(const NodeRef& output, Parameter parameter, const Closure& closure) {
    if (parameter->trainable) record(output, &parameter.record(), When::any_time, closure);
  }

  /// Returns where a kernel should write a tensor's gradient, and whether it must add to it.
  template <class T>
  GradientTarget<T> gradient(Node& node, Index elements) const {
    const bool exists = static_cast<bool>(node.gradient);
    if (!exists || !is_writable(node.gradient)) {
      Buffer own = allocate<T>(elements);
      if (exists)
        run(detail::kernels::Copy{own.data(), node.gradient.data(), elements * bytes_of<T>});
      node.gradient = std::move(own);
    }
    return {node.gradient.data<T>(), exists};
  }

  /// Adds an already computed gradient to a tensor's. The buffer may be shared rather than copied,
  /// and is not modified while the caller holds it.
  template <class T>
  void add_gradient(Node& node, const Buffer& gradient, Index elements) const {
    if (!node.needs_gradient) return;
    if (!node.gradient) {
      node.gradient = gradient;
      return;
    }
    Buffer sum = is_writable(node.gradient) ? node.gradient : allocate<T>(elements);
    run(detail::kernels::Add<T>{sum.data<T>(), node.gradient.data<T>(), gradient.data<T>(),
                                elements});
    node.gradient = std::move(sum);
  }

  // ---- Parameters

  /// Throws unless the current pipeline chunk holds the parameter.
  void require_here(Parameter parameter) const {
    parameter->require_in_chunk(chunk_);
    detail::require(
        !state_.as_reference || !parameter->trainable || parameter->reference != nullptr,
        "the model has no reference; set EngineOptions::keeps_reference");
  }

  /// Returns this rank's tp shard of a parameter. A backward closure should call this again rather
  /// than keep the buffer, so that ZeRO-3 can free it in between.
  template <Real T>
  Buffer value(Parameter parameter) const {
    require_here(parameter);
    if (!computes()) return {};
    Buffer stored = store_.value(in_use(parameter));
    if (parameter->dtype == dtype_of<T>) return stored;
    return converted(stored, parameter->dtype, dtype_of<T>, parameter->local_shape().elements());
  }

  /// Returns where this step caches the FP8 form of a weight, or null if it caches none.
  detail::Fp8Matrix* kept_in_fp8(Parameter weight) { return fp8_.place_of(in_use(weight).index); }

  /// Returns the first `elements` values of a weight if ZeRO-3 gathers them in FP8, and otherwise
  /// an empty matrix.
  detail::Fp8Matrix gathered_in_fp8(Parameter weight, Index elements) const {
    return store_.codes(in_use(weight), elements);
  }

  /// Whether `next` is stored right after `parameter`, so that a kernel can take them as one.
  bool adjoins(Parameter parameter, Parameter next) const {
    return store_.adjoins(in_use(parameter), in_use(next));
  }

  GradientTarget<float> gradient(Parameter parameter) {
    if (!tape_->defers()) return store_.gradient(parameter.record());
    // Set aside, so that all of a unit's gradient arrives in one pass and is reduced once.
    const Buffer aside = allocate<float>(parameter->local_shape().elements());
    add_gradient(parameter, aside);
    return {aside.data<float>(), false};
  }

  /// Adds an already computed fp32 gradient to that of this rank's shard of the parameter.
  void add_gradient(Parameter parameter, const Buffer& gradient) {
    const auto add = [this, parameter](const Buffer& part) {
      const Index count = parameter->local_shape().elements();
      const GradientTarget<float> sum = store_.gradient(parameter.record());
      if (sum.accumulate) {
        run(detail::kernels::Add<float>{sum.data, sum.data, part.data<float>(), count});
      } else {
        run(detail::kernels::Copy{sum.data, part.data(), count * bytes_of<float>});
      }
    };
    if (!tape_->defers()) return add(gradient);
    const NodeRef holder = make_node(true);
    holder->gradient = gradient;
    on_weight_backward(holder, parameter, add);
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

  // ---- For tensors, `Blocks` and `recompute`

  void note_made(const NodeRef& node, Buffer& value, Index elements, DType dtype) {
    crossings_.made(node, value, elements, dtype, chunk_);
  }

  void note_read(const Node& node, const Buffer& value) {
    detail::require(!node.discarded || discarding(),
                    "a tensor from inside a recomputed region is used outside it; only the "
                    "region's result may leave");
    crossings_.read(node, value, chunk_);
  }

  void note_fanout(const NodeRef& converted) { fanned_out_.emplace_back(converted); }

  /// Drops the cached conversions to `Fanout`. Consumers may share one only within the same
  /// pipeline chunk and recomputed region.
  void forget_fanouts() {
    for (const std::weak_ptr<Node>& converted : fanned_out_) {
      if (const NodeRef node = converted.lock()) {
        node->fanout.reset();
        node->fanout_value = {};
      }
    }
    fanned_out_.clear();
  }

  int chunk() const { return chunk_; }

  /// Assigns the operations that follow to this pipeline chunk. It may be an earlier chunk, as long
  /// as no tensor then flows backwards.
  void enter_chunk(int chunk, const std::string& block) {
    if (chunk == chunk_) return;
    detail::require(!discarding(), "a recomputed region spans the pipeline cut at ", block,
                    "; recompute each block instead");
    forget_fanouts();
    chunk_ = chunk;
  }

  /// Between `begin_discarding` and `end_discarding`, nothing is saved for the backward pass.
  void begin_discarding() {
    forget_fanouts();
    ++open_regions_;
  }
  void end_discarding() {
    forget_fanouts();
    --open_regions_;
  }
  bool discarding() const { return open_regions_ > 0; }

  std::vector<detail::Tap>& taps() { return taps_; }

  // ---- For the step

  detail::Crossings& crossings() { return crossings_; }
  detail::Fp8Memory& fp8() { return fp8_; }

  void use(const detail::SequenceSplit& sequence, detail::SequenceHook<B>* hook) {
    sequence_ = sequence;
    hook_ = hook;
  }

  /// Starts a call of the loss function that computes only `chunk`. `tape` is for `Pass::train`.
  void begin_forward(detail::Pass pass, int chunk = 0, detail::Tape* tape = nullptr) {
    fanned_out_.clear();
    crossings_.stop();
    pass_ = pass;
    tape_ = tape;
    chunk_ = 0;
    active_chunk_ = chunk;
    open_regions_ = 0;
    state_ = {};
    state_.autocaster = policy_autocaster_;
    taps_.clear();
    if (hook_ != nullptr) hook_->begin_forward();
  }

  void end_forward() {
    crossings_.finish();
    taps_.clear();

    forget_fanouts();
    chunk_ = active_chunk_;
  }

  void begin_backward(int chunk, detail::Tape& tape) {
    begin_forward(detail::Pass::train, chunk, &tape);
    chunk_ = chunk;
  }

 private:
  bool is_writable(const Buffer& buffer) const {
    fp8_.forget(buffer);
    return buffer.unique();
  }

  using When = detail::Tape::When;

  const ParameterRecord& in_use(Parameter parameter) const {
    const ParameterRecord* copy = state_.as_reference ? parameter->reference : nullptr;
    return copy != nullptr ? *copy : parameter.record();
  }

  template <class Closure>
  void record(const NodeRef& output, const ParameterRecord* parameter, When when,
              const Closure& closure) {
    if (!output->needs_gradient || !computes()) return;
    if (!discarding()) {
      tape_->push(output, parameter, when, {rank_.memory().host_objects(), closure});
    } else if (parameter != nullptr) {
      tape_->reserve(*parameter);
    }
  }

  Rank<B>& rank_;
  detail::ParameterStore& store_;
  detail::SequenceSplit sequence_;
  detail::NoiseSource<B> noise_;
  detail::Lane<B> lane_;
  const detail::Autocaster<B>* policy_autocaster_;
  detail::ForwardState<B> state_;
  detail::Constants constants_;
  mutable detail::Fp8Memory fp8_;
  detail::Crossings crossings_;
  std::vector<std::weak_ptr<Node>> fanned_out_;
  detail::Tape* tape_ = nullptr;
  detail::Pass pass_ = detail::Pass::evaluate;
  int chunk_ = 0;  // that the running operation belongs to
  int active_chunk_ = 0;
  int open_regions_ = 0;
  std::vector<detail::Tap> taps_;
  detail::SequenceHook<B>* hook_ = nullptr;
};

}  // namespace zeropar
