#pragma once

// This header is optional, because it needs LibTorch.

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/hosted/prebuilt.hpp"
#include "zeropar/hosted/sharded_optimizer.hpp"
#include "zeropar/interop/torch/buffers.hpp"
#include "zeropar/interop/torch/gatherer.hpp"

namespace zeropar {
namespace detail {

template <class B>
struct ShardedTypes {
  using OwnRank = Rank<B>;
  using Sharded = ShardedOptimizer<B>;
};

template <>
struct ShardedTypes<PrebuiltCuda> {
  using OwnRank = PrebuiltRank;
  using Sharded = PrebuiltOptimizer;
};

}  // namespace detail

/// A ZeRO optimizer for a LibTorch module, which replaces torch's own. Create one with
/// `shard_optimizer`. It takes and frees each gradient as soon as autograd has computed it.
/// `CheckpointSaver` and `load_checkpoint` accept it in place of an engine.
template <class ThePolicy, class B>
class TorchOptimizer final : private detail::StateObserver {
  using OwnRank = typename detail::ShardedTypes<B>::OwnRank;
  using Sharded = typename detail::ShardedTypes<B>::Sharded;

 public:
  template <class Optimizer>
  TorchOptimizer(OwnRank& rank, const Optimizer& optimizer, torch::nn::Module& module,
                 const EngineOptions& options)
      : sharded_(
            shard_optimizer<ThePolicy>(rank, optimizer, describe(rank, module, options), options)),
        scale_(torch::from_blob(const_cast<float*>(sharded_.loss_scale_on_device()), {},
                                torch::device(device()).dtype(torch::kFloat))) {
    if (is_stage_3(options)) {
      gatherer_ = std::make_shared<detail::Gatherer<Sharded>>(sharded_, units_);
      buffers_.free_parameters();
    }
    for (std::size_t u = 0; u < units_.size(); ++u) {
      if (units_[u].wrapper != nullptr) *units_[u].wrapper = {gatherer_, u};
      for (const detail::ModuleParameter& parameter : units_[u].parameters) {
        if (parameter.trainable && !gatherer_) watch(parameter);
      }
    }
    drop_gradients();
    sharded_.observe(this);
  }
  TorchOptimizer(const TorchOptimizer&) = delete;
  TorchOptimizer& operator=(const TorchOptimizer&) = delete;

  ~TorchOptimizer() override {
    for (const Hook& hook : hooks_) hook.accumulator->del_post_hook(hook.key);
    if (gatherer_) gatherer_->leave_backward();
  }

  /// Call this instead of `loss.backward()`. `loss` is a mean over `weight` samples or tokens. It
  /// applies the loss scale, and does not wait for the device. If autograd throws, the step is
  /// abandoned.
  void backward(const torch::Tensor& loss, float weight = 1.0F) {
    detail::require(loss.numel() == 1, "backward takes one number, but the loss has ",
                    loss.numel());
    detail::require_own_stream(sharded_.rank(), device());
    require_untouched_gradients();
    const torch::Tensor wide = loss.to(device(), torch::kFloat);
    sharded_.begin_backward_at(weight, wide.template data_ptr<float>());
    try {
      const auto run_autograd = [&] { (wide * scale_).backward(); };
      gatherer_ ? gatherer_->run_pass(run_autograd) : run_autograd();
    } catch (...) {
      if (gatherer_) gatherer_->leave_backward();
      drop_gradients();
      sharded_.abandon_step(std::current_exception());
    }
    sharded_.end_backward();
  }

  StepReport step() { return sharded_.step(); }

  /// At stage 3, gathers all weights into the module, for example for `torch::save`. They stay
  /// there until they next change, even if the optimizer is destroyed. All ranks must call this
  /// together.
  void gather_weights() {
    if (!gatherer_) return;
    gatherer_->leave_backward();
    gatherer_->weights().make_whole();
  }

  /// Returns the underlying `ShardedOptimizer`, for `set_lr`, `gradient`, `assign` and so on.
  Sharded& sharded() { return sharded_; }

 private:
  friend struct detail::StateAccess;

  struct Hook {
    decltype(torch::autograd::impl::grad_accumulator(torch::Tensor())) accumulator;
    std::uintptr_t key;
  };

  static bool is_stage_3(const EngineOptions& options) {
    return detail::with_policy<ThePolicy>(options).zero_stage == 3;
  }

  torch::Device device() const { return units_.front().parameters.front().tensor.device(); }

  std::vector<BorrowedParameter> describe(OwnRank& rank, torch::nn::Module& module,
                                          const EngineOptions& options) {
    std::vector<BorrowedParameter> list;
    rank.all_or_none("reading a module", [&] {
      detail::require(options.frozen.empty(), "a LibTorch module is frozen by requires_grad alone");
      const detail::ModuleInventory inventory(module);
      units_ = is_stage_3(options) ? inventory.by_wrapper() : inventory.by_layer();
      detail::require(!units_.empty(), "there are no parameters to optimize");
      detail::require_own_stream(rank, device());
      for (const detail::ModuleUnit& unit : units_) {
        for (const detail::ModuleParameter& parameter : unit.parameters)
          list.push_back(detail::borrowed(parameter.name, parameter.tensor, unit.block));
      }
      buffers_.describe(module, device(), list);
    });
    return list;
  }

  void watch(const detail::ModuleParameter& parameter) {
    const auto accumulator = torch::autograd::impl::grad_accumulator(parameter.tensor);
    const auto hook = [this, &parameter](const torch::autograd::variable_list& outputs,
                                         const torch::autograd::variable_list& /*inputs*/) {
      detail::take_gradient(sharded_, parameter);
      return outputs;
    };
    hooks_.push_back(
        {accumulator, accumulator->add_post_hook(
                          std::make_unique<torch::autograd::utils::LambdaPostHook>(hook))});
  }

  void drop_gradients() const {
    for (const detail::ModuleUnit& unit : units_) {
      for (const detail::ModuleParameter& parameter : unit.parameters)
        parameter.tensor.mutable_grad().reset();
    }
  }

  void require_untouched_gradients() const {
    for (const detail::ModuleUnit& unit : units_) {
      for (const auto& [name, tensor, trainable] : unit.parameters) {
        detail::require(
            trainable || !tensor.requires_grad(), name,
            " was frozen when the optimizer was made, so it needs a new optimizer to train");
        if (!tensor.grad().defined()) continue;
        drop_gradients();
        detail::fail(
            name,
            " has a gradient from elsewhere; call the optimizer's backward, and not the loss's");
      }
    }
  }

  void before(Change change) override {
    detail::require_own_stream(sharded_.rank(), device());
    if (gatherer_) gatherer_->leave_backward();
    for (std::size_t u = 0; gatherer_ && change == Change::step && u < units_.size(); ++u)
      gatherer_->weights().require_unwritten(u);
    if (change != Change::checkpoint) return;
    // A buffer's parameter is no weight of the module, so assigning it needs no `after`.
    const auto observe_again = [](TorchOptimizer* self) { self->sharded_.observe(self); };
    const std::unique_ptr<TorchOptimizer, decltype(observe_again)> unobserved(this);
    sharded_.observe(nullptr);
    buffers_.store(sharded_);
  }

  void after(Change change) override {
    if (change == Change::checkpoint) buffers_.restore(sharded_);
    if (gatherer_) gatherer_->weights().refresh(change != Change::step);
  }

  // For checkpoints.
  auto& training() { return detail::StateAccess::of(sharded_); }
  void after_load() { detail::StateAccess::after_load(sharded_); }

  // These two come first, because they are filled while `sharded_` is made.
  std::vector<detail::ModuleUnit> units_;
  detail::ModuleBuffers buffers_;
  Sharded sharded_;
  torch::Tensor scale_;
  std::shared_ptr<detail::Gatherer<Sharded>> gatherer_;  // at stage 3
  std::vector<Hook> hooks_;
};

/// Creates a ZeRO optimizer for a LibTorch module, whose parameters must not be moved afterwards.
/// All ranks must call this together. Every rank starts from the first rank's parameters, but keeps
/// its own buffers.
template <class ThePolicy, Backend B, class Optimizer = AdamW>
TorchOptimizer<ThePolicy, B> shard_optimizer(Rank<B>& rank, const Optimizer& optimizer,
                                             torch::nn::Module& module,
                                             const EngineOptions& options = {}) {
  return {rank, optimizer, module, options};
}

template <class ThePolicy>
TorchOptimizer<ThePolicy, PrebuiltCuda> shard_optimizer(PrebuiltRank& rank,
                                                        const AnyOptimizer& optimizer,
                                                        torch::nn::Module& module,
                                                        const EngineOptions& options = {}) {
  return {rank, optimizer, module, options};
}

}  // namespace zeropar
