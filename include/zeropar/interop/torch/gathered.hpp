#pragma once

// A LibTorch module has no hooks around its forward pass, so stage 3 needs a wrapper.

#include <torch/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>

namespace zeropar {
namespace detail {

/// One run of a wrapped module. The times count the beginnings and ends of all such runs.
struct ModuleCall {
  std::size_t unit;
  std::uint64_t begin, end;
  std::uint64_t first_node;  // Autograd's nodes from this number on are the call's own.
  bool awaits_backward = false;
};

class GatherHooks {
 public:
  GatherHooks() = default;
  GatherHooks(const GatherHooks&) = delete;
  GatherHooks& operator=(const GatherHooks&) = delete;
  virtual ~GatherHooks() = default;

  virtual std::shared_ptr<ModuleCall> enter(std::size_t unit) = 0;
  /// Has the unit gathered again before backward reaches what made this result.
  virtual void watch(const std::shared_ptr<ModuleCall>& call, torch::Tensor& result) = 0;
  virtual void leave(ModuleCall& call) = 0;
};

/// What the optimizer knows of any `Gathered` module.
struct GatherPoint {
  std::weak_ptr<GatherHooks> gather_hooks;
  std::size_t gather_unit = 0;
};

template <class Result, class Visit>
void for_each_tensor(Result& result, const Visit& visit) {
  if constexpr (std::is_same_v<Result, torch::Tensor>) {
    if (result.defined()) visit(result);
  } else if constexpr (requires { *result, result.has_value(); }) {
    if (result) for_each_tensor(*result, visit);
  } else if constexpr (std::ranges::range<Result>) {
    for (auto& element : result) for_each_tensor(element, visit);
  } else if constexpr (requires { std::tuple_size<Result>::value; }) {
    std::apply([&](auto&... element) { (for_each_tensor(element, visit), ...); }, result);
  } else {
    static_assert(std::is_arithmetic_v<Result>,
                  "zeropar: a Gathered module must return tensors, or tuples, vectors or optionals "
                  "of them, so that backward can be seen to reach it");
  }
}

}  // namespace detail

/// Wraps a LibTorch `Module` so that, at ZeRO stage 3, its weights are gathered only for its
/// forward and backward passes. Its parameters keep their names. Below stage 3, or without an
/// optimizer, it behaves exactly like `Module`.
template <class Module>
class Gathered : public Module, public detail::GatherPoint {
 public:
  using Module::Module;

  template <class... Inputs>
  auto forward(Inputs&&... inputs) {
    return with_weights([&] { return Module::forward(std::forward<Inputs>(inputs)...); });
  }

  /// Runs `work()` with the weights gathered, for uses other than `forward`. `work()` must return
  /// every tensor through which the backward pass will reach them.
  template <class Work>
  auto with_weights(const Work& work) {
    const std::shared_ptr<detail::GatherHooks> hooks = gather_hooks.lock();
    if (!hooks) return work();
    const std::shared_ptr<detail::ModuleCall> call = hooks->enter(gather_unit);
    const auto leave = [&](detail::ModuleCall* running) { hooks->leave(*running); };
    const std::unique_ptr<detail::ModuleCall, decltype(leave)> running(call.get(), leave);
    auto result = work();
    detail::for_each_tensor(result, [&](torch::Tensor& tensor) { hooks->watch(call, tensor); });
    return result;
  }
};

}  // namespace zeropar
