#pragma once

// Optional: it needs LibTorch.

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include "zeropar/hosted/sharded_optimizer.hpp"

namespace zeropar {

/// ZeRO 0 to 2 for a LibTorch module, in place of its optimizer. Each gradient is taken and freed
/// as soon as autograd has it. Made by `shard_optimizer`.
template <class ThePolicy, Backend B>
class TorchOptimizer {
 public:
  template <class Optimizer>
  TorchOptimizer(Rank<B>& rank, const Optimizer& optimizer, torch::nn::Module& module,
                 const EngineOptions& options)
      : sharded_(
            shard_optimizer<ThePolicy>(rank, optimizer, describe(rank, module, options), options)) {
    for (Tracked& tracked : tracked_) {
      if (!tracked.tensor.requires_grad()) continue;
      tracked.tensor.mutable_grad().reset();
      tracked.accumulator = torch::autograd::impl::grad_accumulator(tracked.tensor);
      const auto hook = [this, &tracked](const torch::autograd::variable_list& outputs,
                                         const torch::autograd::variable_list& /*inputs*/) {
        take_gradient(tracked);
        return outputs;
      };
      tracked.hook = tracked.accumulator->add_post_hook(
          std::make_unique<torch::autograd::utils::LambdaPostHook>(hook));
    }
  }
  TorchOptimizer(const TorchOptimizer&) = delete;
  TorchOptimizer& operator=(const TorchOptimizer&) = delete;

  ~TorchOptimizer() {
    for (Tracked& tracked : tracked_) {
      if (tracked.accumulator) tracked.accumulator->del_post_hook(tracked.hook);
    }
  }

  /// In place of `loss.backward()`, for a mean over `weight` samples or tokens. It applies the loss
  /// scale.
  void backward(const torch::Tensor& loss, float weight = 1.0F) {
    sharded_.begin_backward(weight, loss.item<float>());
    (loss * sharded_.loss_scale()).backward();
    sharded_.end_backward();
  }

  StepReport step() { return sharded_.step(); }

  /// For checkpoints, the learning rate and the rest.
  ShardedOptimizer<B>& sharded() { return sharded_; }

 private:
  struct Tracked {
    std::string name;
    torch::Tensor tensor;
    decltype(torch::autograd::impl::grad_accumulator(tensor)) accumulator{};
    std::uintptr_t hook = 0;
  };

  std::vector<BorrowedParameter> describe(Rank<B>& rank, torch::nn::Module& module,
                                          const EngineOptions& options) {
    static_assert(ThePolicy::zero_stage != 3,
                  "zeropar: a LibTorch module has no hook before its layers, which stage 3 needs; "
                  "use Zero<2>, or shard_optimizer with acquire and release");
    std::vector<BorrowedParameter> parameters;
    rank.all_or_none("reading a module", [&] {
      detail::require(
          options.zero_stage != 3 && options.frozen.empty(),
          "a LibTorch module takes stages 0 to 2, and is frozen by requires_grad alone");
      std::unordered_set<const void*> seen;  // autograd sums the gradients of a tied tensor itself
      for (const auto& item : module.named_parameters()) {
        const torch::Tensor& tensor = item.value();
        if (!tensor.defined() || tensor.numel() == 0) continue;
        if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
        tracked_.push_back({item.key(), tensor});
        parameters.push_back(describe(item.key(), tensor));
      }
    });
    return parameters;
  }

  static BorrowedParameter describe(const std::string& name, const torch::Tensor& tensor) {
    const torch::ScalarType type = tensor.scalar_type();
    detail::require(type == torch::kFloat || type == torch::kBFloat16 || type == torch::kHalf, name,
                    " is ", c10::toString(type), ", not fp32, bf16 or fp16");
    detail::require(tensor.is_contiguous(), name, " is not contiguous");
    Shape shape;
    for (const std::int64_t extent : tensor.sizes()) shape.push_back(extent);
    return {.name = name,
            .weights = tensor.data_ptr(),
            .dtype = type == torch::kFloat  ? DType::fp32
                     : type == torch::kHalf ? DType::fp16
                                            : DType::bf16,
            .shape = shape,
            .block = name.substr(0, name.rfind('.')),
            .trainable = tensor.requires_grad()};
  }

  void take_gradient(Tracked& tracked) {
    torch::Tensor& gradient = tracked.tensor.mutable_grad();
    if (!gradient.defined()) return sharded_.ready(tracked.name, nullptr);
    const torch::Tensor dense =
        (gradient.is_sparse() ? gradient.to_dense() : gradient).contiguous();
    sharded_.ready(tracked.name, dense.data_ptr());
    gradient.reset();
  }

  std::vector<Tracked> tracked_;  // first: it is filled while `sharded_` is made
  ShardedOptimizer<B> sharded_;
};

/// Shards `optimizer` over a module, whose parameters must stay where they are. Collective. Every
/// rank starts from the first one's parameters; buffers stay each rank's own.
template <class ThePolicy, Backend B, class Optimizer = AdamW>
TorchOptimizer<ThePolicy, B> shard_optimizer(Rank<B>& rank, const Optimizer& optimizer,
                                             torch::nn::Module& module,
                                             const EngineOptions& options = {}) {
  return {rank, optimizer, module, options};
}

}  // namespace zeropar
