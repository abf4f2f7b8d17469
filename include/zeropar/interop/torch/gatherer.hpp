#pragma once

#include <torch/utils.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "zeropar/interop/torch/inventory.hpp"

namespace zeropar::detail {

/// Stage 3 for a module. A wrapped parameter keeps its storage object, which the views that
/// autograd has saved share. That storage points into a gathered unit, or nowhere.
template <class Sharded>
class Gatherer final : public GatherHooks, public std::enable_shared_from_this<Gatherer<Sharded>> {
 public:
  Gatherer(Sharded& sharded, const std::vector<ModuleUnit>& units)
      : sharded_(sharded), units_(units), holders_(units.size()) {}

  /// Frees the wrapped weights, which the optimizer has taken.
  void take_over() {
    for (std::size_t u = 0; u < units_.size(); ++u) {
      if (units_[u].wrapper == nullptr) continue;
      *units_[u].wrapper = {this->weak_from_this(), u};
      for (const auto& [name, tensor] : units_[u].parameters) {
        // Its storage may have held other tensors too.
        tensor.set_data(torch::empty(tensor.sizes(), tensor.options()));
        take_memory(name, tensor);
      }
    }
    refresh(true);
  }

  /// After the weights have changed: the unwrapped ones get their new values.
  void refresh(bool frozen_too) {
    is_whole_ = false;
    for (const ModuleUnit& unit : units_) {
      if (unit.wrapper != nullptr) {
        for (const auto& [name, tensor] : unit.parameters) take_memory(name, tensor);
      } else if (frozen_too || unit.parameters.front().tensor.requires_grad()) {
        copy_out(unit);
      }
    }
    versions_ = versions();
  }

  /// Until the next `refresh`, every parameter has memory of its own with its values.
  void make_whole() {
    if (std::exchange(is_whole_, true)) return;
    for (const ModuleUnit& unit : units_) {
      if (unit.wrapper == nullptr) continue;
      for (const auto& [name, tensor] : unit.parameters) {
        const torch::Tensor own = torch::empty(tensor.sizes(), tensor.options());
        give_memory(tensor, own.storage().set_data_ptr({}));
      }
      copy_out(unit);
    }
  }

  /// The module has only copies of the weights, so a write to one would be lost.
  void require_unwritten() const {
    const std::vector<std::int64_t> now = versions();
    auto before = versions_.begin();
    for (auto current = now.begin(); const ModuleUnit& unit : units_) {
      for (const ModuleParameter& parameter : unit.parameters) {
        require(*current++ == *before++, parameter.name,
                " was written in place, which stage 3 would lose; load the weights before "
                "shard_optimizer, or use the optimizer's assign");
      }
    }
  }

  void end_backward() {
    while (!in_backward_.empty()) end_latest_call();
  }

  ModuleCall enter(std::size_t unit) override {
    hold(unit);
    return {unit, ++time_, 0};
  }

  void watch(const std::shared_ptr<ModuleCall>& call, torch::Tensor& result) override {
    const auto is_alias = [&](const ModuleParameter& own) {
      return result.is_alias_of(own.tensor);
    };
    if (std::ranges::any_of(units_[call->unit].parameters, is_alias)) result = result.clone();
    const auto hook = [call, weak = this->weak_from_this()](const at::TensorBase& /*gradient*/) {
      if (const auto self = weak.lock()) self->before_backward(*call);
    };
    if (result.grad_fn()) result.register_hook(hook);
    // A later write in place takes a view's own node out of the graph.
    if (result.is_view() && result._base().grad_fn()) result._base().register_hook(hook);
  }

  void leave(ModuleCall& call) override {
    call.end = ++time_;
    let_go(call.unit);
  }

 private:
  static void take_memory(const std::string& name, const torch::Tensor& tensor) {
    c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
    if (storage.nbytes() == 0) return;
    storage.set_data_ptr_noswap({nullptr, tensor.device()});
    storage.set_nbytes(0);
    storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
        concat("zeropar: ", name,
               " is sharded, and exists only in the forward and with_weights of its "
               "Gathered module; to read the whole model, call the optimizer's gather_weights"));
  }

  static void give_memory(const torch::Tensor& tensor, c10::DataPtr memory) {
    c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
    storage.clear_data_ptr_access_error_msg_();
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(tensor.nbytes());
  }

  void* gathered(const ModuleParameter& parameter) const {
    const void* data = parameter.tensor.element_size() == bytes_of<float>
                           ? static_cast<const void*>(sharded_.template data<float>(parameter.name))
                           : sharded_.template data<BFloat16>(parameter.name);
    return const_cast<void*>(data);
  }

  /// `variable_data` has a version counter of its own, so this does not count as a write.
  void copy_out(const ModuleUnit& unit) {
    sharded_.acquire(unit.block);
    for (const ModuleParameter& parameter : unit.parameters) {
      const torch::Tensor own = parameter.tensor.variable_data();
      own.copy_(torch::from_blob(gathered(parameter), own.sizes(), own.options()));
    }
    sharded_.release(unit.block);
  }

  std::vector<std::int64_t> versions() const {
    std::vector<std::int64_t> all;
    for (const ModuleUnit& unit : units_) {
      for (const ModuleParameter& parameter : unit.parameters)
        all.push_back(parameter.tensor._version());
    }
    return all;
  }

  void hold(std::size_t u) {
    if (holders_[u] == 0 && !is_whole_) {
      sharded_.acquire(units_[u].block);
      for (const ModuleParameter& parameter : units_[u].parameters)
        give_memory(parameter.tensor, {gathered(parameter), parameter.tensor.device()});
    }
    ++holders_[u];
  }

  void let_go(std::size_t u) {
    if (--holders_[u] > 0 || is_whole_) return;
    for (const auto& [name, tensor] : units_[u].parameters) take_memory(name, tensor);
    sharded_.release(units_[u].block);
  }

  /// Autograd runs the newest node first, so it is done with the calls that began after this one.
  void before_backward(const ModuleCall& call) {
    while (!in_backward_.empty() && in_backward_.back().begin > call.end) end_latest_call();
    const auto place = std::ranges::lower_bound(in_backward_, call.begin, {}, &ModuleCall::begin);
    if (place != in_backward_.end() && place->begin == call.begin) return;
    hold(call.unit);
    in_backward_.insert(place, call);
  }

  void end_latest_call() {
    let_go(in_backward_.back().unit);
    in_backward_.pop_back();
  }

  Sharded& sharded_;
  const std::vector<ModuleUnit>& units_;
  std::vector<int> holders_;             // by unit
  std::vector<ModuleCall> in_backward_;  // in the order in which they began
  std::vector<std::int64_t> versions_;
  std::uint64_t time_ = 0;
  bool is_whole_ = false;
};

}  // namespace zeropar::detail
