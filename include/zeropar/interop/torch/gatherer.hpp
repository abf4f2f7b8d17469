#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "zeropar/interop/torch/module_weights.hpp"

namespace zeropar::detail {

/// Follows the wrapped modules through forward and backward at stage 3. A unit's gradients are
/// taken together when backward leaves it, so all ranks reduce at the same point among their
/// gathers, even if one has no gradient for some parameter.
template <class Sharded>
class Gatherer final : public GatherHooks, public std::enable_shared_from_this<Gatherer<Sharded>> {
 public:
  Gatherer(Sharded& sharded, const std::vector<ModuleUnit>& units)
      : sharded_(sharded),
        units_(units),
        weights_(sharded, units),
        calls_(units.size()),
        is_taken_(units.size()) {}

  ModuleWeights<Sharded>& weights() { return weights_; }

  /// `backward()` runs autograd.
  template <class Backward>
  void run_pass(const Backward& backward) {
    leave_backward();
    std::fill(is_taken_.begin(), is_taken_.end(), false);
    pass_began_ = time_;
    backward();
    while (!open_.empty()) end_latest_call();
    for (std::size_t u = units_.size(); u-- > 0;) take_gradients(u);
    pass_began_.reset();
  }

  /// Frees what a failed pass, or one that the optimizer did not run, has left gathered.
  void leave_backward() {
    pass_began_.reset();
    while (!open_.empty()) end_latest_call();
  }

  std::shared_ptr<ModuleCall> enter(std::size_t unit) override {
    // A forward pass within backward recomputes, so the earlier recomputations are done.
    while (pass_began_ && !open_.empty() && open_.back()->begin > *pass_began_) end_latest_call();
    weights_.hold(unit);
    const auto call =
        std::make_shared<ModuleCall>(ModuleCall{unit, ++time_, 0, at::sequence_number::peek()});
    std::erase_if(calls_[unit], [](const auto& earlier) { return earlier.expired(); });
    calls_[unit].push_back(call);
    return call;
  }

  void watch(const std::shared_ptr<ModuleCall>& call, torch::Tensor& result) override {
    const auto is_alias = [&](const ModuleParameter& own) {
      return result.is_alias_of(own.tensor);
    };
    if (std::ranges::any_of(units_[call->unit].parameters, is_alias)) result = result.clone();
    const auto hook = [&](const at::TensorBase& tensor) {
      // An input that is passed on as it is needs no weights.
      if (!tensor.grad_fn() || tensor.grad_fn()->sequence_nr() < call->first_node) return;
      call->awaits_backward = true;
      tensor.register_hook(
          [call, weak = this->weak_from_this()](const at::TensorBase& /*gradient*/) {
            if (const auto self = weak.lock()) self->before_backward(call);
          });
    };
    hook(result);
    // A later write in place takes a view's own node out of the graph.
    if (result.is_view()) hook(result._base());
  }

  void leave(ModuleCall& call) override {
    call.end = ++time_;
    weights_.let_go(call.unit);
  }

 private:
  /// Autograd runs the newest node first, so it is done with the calls that began after this one.
  void before_backward(const std::shared_ptr<ModuleCall>& call) {
    while (!open_.empty() && open_.back()->begin > call->end) end_latest_call();
    const auto place = std::ranges::lower_bound(open_, call->begin, {}, &ModuleCall::begin);
    if (place != open_.end() && *place == call) return;
    weights_.hold(call->unit);
    open_.insert(place, call);
  }

  void end_latest_call() {
    const std::size_t unit = open_.back()->unit;
    if (pass_began_) open_.back()->awaits_backward = false;
    open_.pop_back();
    weights_.let_go(unit);
    const auto awaits = [](const std::weak_ptr<ModuleCall>& other) {
      const auto call = other.lock();
      return call && call->awaits_backward;
    };
    if (pass_began_ && std::ranges::none_of(calls_[unit], awaits)) take_gradients(unit);
  }

  void take_gradients(std::size_t unit) {
    for (const ModuleParameter& parameter : units_[unit].parameters) {
      if (parameter.trainable && !is_taken_[unit]) take_gradient(sharded_, parameter);
      require(
          !parameter.tensor.grad().defined(), "the gradient of ", parameter.name,
          " came after backward had left its Gathered module, as when that is recomputed twice");
    }
    is_taken_[unit] = true;
  }

  Sharded& sharded_;
  const std::vector<ModuleUnit>& units_;
  ModuleWeights<Sharded> weights_;
  std::vector<std::vector<std::weak_ptr<ModuleCall>>> calls_;  // by unit; the graph owns them
  std::vector<bool> is_taken_;                                 // by unit, in this pass
  std::vector<std::shared_ptr<ModuleCall>> open_;  // that backward is in, from the first to begin
  std::optional<std::uint64_t> pass_began_;
  std::uint64_t time_ = 0;
};

}  // namespace zeropar::detail
