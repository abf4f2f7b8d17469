#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "zeropar/interop/torch/host.hpp"

namespace zeropar::detail {

/// The memory of a module's parameters at stage 3. A wrapped parameter keeps its storage object,
/// which the views that autograd has saved share. That storage points into a gathered unit, or
/// nowhere. An unwrapped parameter is a copy of its weights.
template <class Sharded>
class ModuleWeights {
 public:
  /// Frees the wrapped weights, which the optimizer has taken.
  ModuleWeights(Sharded& sharded, const std::vector<ModuleUnit>& units)
      : sharded_(sharded), units_(units), holders_(units.size()), marks_(units.size()) {
    for (std::size_t u = 0; u < units.size(); ++u) claim(u);
    refresh(true);
  }

  /// After the weights have changed.
  void refresh(bool frozen_too) {
    for (const ModuleUnit& unit : units_) {
      if (unit.wrapper == nullptr && (frozen_too || unit.parameters.front().trainable))
        copy_out(unit);
    }
    if (std::exchange(is_whole_, false)) free_wrapped();
  }

  /// Until the next `refresh`, every parameter has memory of its own with its values.
  void make_whole() {
    if (is_whole_) return;
    try {
      for (std::size_t u = 0; u < units_.size(); ++u) {
        if (units_[u].wrapper == nullptr) continue;
        require_unwritten(u);
        for (const ModuleParameter& parameter : units_[u].parameters) {
          const torch::Tensor own =
              torch::empty(parameter.tensor.sizes(), parameter.tensor.options());
          give_memory(parameter.tensor, own.storage().set_data_ptr({}));
        }
        copy_out(units_[u]);
      }
    } catch (...) {
      free_wrapped();
      throw;
    }
    is_whole_ = true;
  }

  /// A write to a copy would be lost. Each one is reported once, and the optimizer can go on.
  void require_unwritten(std::size_t u) {
    for (std::size_t p = 0; p < marks_[u].size(); ++p) {
      const ModuleParameter& parameter = units_[u].parameters[p];
      if (marks_[u][p] == mark_of(parameter.tensor)) continue;
      claim(u);
      if (std::exchange(is_whole_, false)) free_wrapped();
      fail(
          parameter.name,
          " was written, which stage 3 would lose; load the weights before shard_optimizer, or use "
          "the optimizer's assign");
    }
  }

  void hold(std::size_t u) {
    if (holders_[u] == 0) require_unwritten(u);
    if (holders_[u] == 0 && !is_whole_) {
      acquire(units_[u]);
      for (const ModuleParameter& parameter : units_[u].parameters)
        give_memory(parameter.tensor, {gathered(parameter), parameter.tensor.device()});
    }
    ++holders_[u];
  }

  void let_go(std::size_t u) {
    if (--holders_[u] > 0 || is_whole_) return;
    take_memory(units_[u]);
    sharded_.release(units_[u].block);
  }

 private:
  /// A write in place changes the version, and `set_data` the storage.
  using Mark = std::pair<std::int64_t, const void*>;

  static Mark mark_of(const torch::Tensor& tensor) {
    return {tensor._version(), tensor.storage().unsafeGetStorageImpl()};
  }

  void claim(std::size_t u) {
    const ModuleUnit& unit = units_[u];
    marks_[u].clear();
    for (const ModuleParameter& parameter : unit.parameters) {
      const torch::Tensor& tensor = parameter.tensor;
      // Its storage may hold other tensors too.
      if (unit.wrapper != nullptr) tensor.set_data(torch::empty(tensor.sizes(), tensor.options()));
      marks_[u].push_back(mark_of(tensor));
    }
    if (unit.wrapper != nullptr) take_memory(unit);
  }

  void free_wrapped() const {
    for (const ModuleUnit& unit : units_) {
      if (unit.wrapper != nullptr) take_memory(unit);
    }
  }

  static void take_memory(const ModuleUnit& unit) {
    for (const ModuleParameter& parameter : unit.parameters) {
      c10::StorageImpl& storage = *parameter.tensor.storage().unsafeGetStorageImpl();
      storage.set_data_ptr_noswap({nullptr, parameter.tensor.device()});
      storage.set_nbytes(0);
      storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
          "zeropar: " + parameter.name +
          " is sharded, and exists only in the forward and with_weights of its Gathered module; to "
          "read the whole model, call the optimizer's gather_weights");
    }
  }

  static void give_memory(const torch::Tensor& tensor, c10::DataPtr memory) {
    c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
    storage.clear_data_ptr_access_error_msg_();
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(tensor.nbytes());
  }

  void acquire(const ModuleUnit& unit) {
    require_own_stream(sharded_.rank(), unit.parameters.front().tensor.device());
    sharded_.acquire(unit.block);
  }

  void* gathered(const ModuleParameter& parameter) const {
    const void* data = parameter.tensor.element_size() == bytes_of<float>
                           ? static_cast<const void*>(sharded_.template data<float>(parameter.name))
                           : sharded_.template data<BFloat16>(parameter.name);
    return const_cast<void*>(data);
  }

  /// `variable_data` has a version counter of its own, so this does not count as a write.
  void copy_out(const ModuleUnit& unit) {
    acquire(unit);
    for (const ModuleParameter& parameter : unit.parameters) {
      const torch::Tensor own = parameter.tensor.variable_data();
      own.copy_(torch::from_blob(gathered(parameter), own.sizes(), own.options()));
    }
    sharded_.release(unit.block);
  }

  Sharded& sharded_;
  const std::vector<ModuleUnit>& units_;
  std::vector<int> holders_;              // by unit
  std::vector<std::vector<Mark>> marks_;  // by unit and parameter
  bool is_whole_ = false;
};

}  // namespace zeropar::detail
