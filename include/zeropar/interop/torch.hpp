#pragma once

// Optional: it needs LibTorch.

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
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

/// ZeRO for a LibTorch module, in place of its optimizer. Each gradient is taken and freed as soon
/// as autograd has it. `CheckpointSaver` and `load_checkpoint` take it in place of an engine. Made
/// by `shard_optimizer`.
template <class ThePolicy, class B>
class TorchOptimizer {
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
      gatherer_->take_over();
    }
    for (const detail::ModuleUnit& unit : units_) {
      for (const detail::ModuleParameter& parameter : unit.parameters) watch(parameter);
    }
  }
  TorchOptimizer(const TorchOptimizer&) = delete;
  TorchOptimizer& operator=(const TorchOptimizer&) = delete;

  ~TorchOptimizer() {
    for (const Hook& hook : hooks_) hook.accumulator->del_post_hook(hook.key);
    if (gatherer_) gatherer_->end_backward();
  }

  /// In place of `loss.backward()`, for a mean over `weight` samples or tokens. It applies the loss
  /// scale, and does not wait for the device.
  void backward(const torch::Tensor& loss, float weight = 1.0F) {
    detail::require(loss.numel() == 1, "backward takes one number, but the loss has ",
                    loss.numel());
    require_own_stream(sharded_.rank());
    const torch::Tensor wide = loss.to(device(), torch::kFloat);
    sharded_.begin_backward_at(weight, wide.template data_ptr<float>());
    (wide * scale_).backward();
    if (gatherer_) gatherer_->end_backward();
    sharded_.end_backward();
  }

  StepReport step() {
    require_own_stream(sharded_.rank());
    settle();
    StepReport report = sharded_.step();
    if (gatherer_) gatherer_->refresh(false);
    return report;
  }

  /// At stage 3, gives the module all its weights until the next step, as for `torch::save`. They
  /// outlast the optimizer. Collective.
  void gather_weights() {
    settle();
    if (gatherer_) gatherer_->make_whole();
  }

  /// Replaces a parameter's values, at any stage. Collective.
  void assign(std::string_view name, const HostTensor<float>& values) {
    settle();
    sharded_.assign(name, values);
    if (gatherer_) gatherer_->refresh(true);
  }

  /// For the learning rate, gradients and the rest.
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
      require_own_stream(rank);
      for (const detail::ModuleUnit& unit : units_) {
        for (const auto& [name, tensor] : unit.parameters)
          list.push_back(detail::borrowed(name, tensor, unit.block));
      }
      buffers_.describe(module, device(), list);
    });
    return list;
  }

  /// Only the order of one stream keeps torch's kernels and the rank's from racing.
  void require_own_stream([[maybe_unused]] OwnRank& rank) const {
    if (!device().is_cuda()) return;
    void* own = nullptr;
    if constexpr (std::is_same_v<B, PrebuiltCuda>) {
      own = rank.stream();
    } else if constexpr (!B::is_host) {
      own = rank.stream().handle();
    }
    const c10::Stream current = c10::impl::VirtualGuardImpl(device().type()).getStream(device());
    detail::require(current.native_handle() == own,
                    "torch's current stream is not the rank's; attach with torch_attach_options(), "
                    "and train on the stream that was current then");
  }

  void watch(const detail::ModuleParameter& parameter) {
    if (!parameter.tensor.requires_grad()) return;
    parameter.tensor.mutable_grad().reset();
    const auto accumulator = torch::autograd::impl::grad_accumulator(parameter.tensor);
    const auto hook = [this, &parameter](const torch::autograd::variable_list& outputs,
                                         const torch::autograd::variable_list& /*inputs*/) {
      take_gradient(parameter);
      return outputs;
    };
    hooks_.push_back(
        {accumulator, accumulator->add_post_hook(
                          std::make_unique<torch::autograd::utils::LambdaPostHook>(hook))});
  }

  void take_gradient(const detail::ModuleParameter& parameter) {
    torch::Tensor& gradient = parameter.tensor.mutable_grad();
    if (!gradient.defined()) return sharded_.ready(parameter.name, nullptr);
    const torch::Tensor dense =
        (gradient.is_sparse() ? gradient.to_dense() : gradient).contiguous();
    sharded_.ready(parameter.name, dense.data_ptr());
    gradient.reset();
  }

  /// A backward pass that threw may have left units gathered.
  void settle() {
    if (!gatherer_) return;
    gatherer_->end_backward();
    gatherer_->require_unwritten();
  }

  auto& training() {
    settle();
    buffers_.store(sharded_);
    return detail::StateAccess::of(sharded_);
  }

  void after_load() {
    buffers_.restore(sharded_);
    if (gatherer_) gatherer_->refresh(true);
  }

  // These two come first, because they are filled while `sharded_` is made.
  std::vector<detail::ModuleUnit> units_;
  detail::ModuleBuffers buffers_;
  Sharded sharded_;
  torch::Tensor scale_;
  std::shared_ptr<detail::Gatherer<Sharded>> gatherer_;  // at stage 3
  std::vector<Hook> hooks_;
};

/// Shards `optimizer` over a module, whose parameters must stay where they are. Collective. Every
/// rank starts from the first one's parameters; buffers stay each rank's own.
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
