#pragma once

#include <numeric>
#include <optional>
#include <string>
#include <string_view>

#include "zeropar/nn/model_description.hpp"

namespace zeropar {

/// A scope names a layer's place in the model, such as `model.layers.3.mlp`. Layers declare their
/// parameters on it. A declaration allocates nothing on the device.
class Scope {
 public:
  explicit Scope(detail::ModelDescription& model) : model_(&model) {}

  Scope operator/(std::string_view child) const {
    Scope scope = *this;
    scope.path_ = name_of(child);
    return scope;
  }

  const std::string& path() const { return path_; }
  const Mesh& mesh() const { return model_->mesh(); }
  const detail::SequenceSplit& sequence() const { return model_->sequence(); }

  /// Declares the parameter `<path>.<name>`. `shape` is its full shape, before any split. The
  /// placement is `Replicate` or a `Shard`. Throws if the name is taken.
  template <PlacementTag P = Replicate>
  Parameter parameter(std::string_view name, const Shape& shape, Init init,
                      P /*placement*/ = {}) const {
    static_assert(P::placement.sharded() || std::is_same_v<P, Replicate>,
                  "zeropar: declare a parameter as Replicate or Shard<dim>; whether it fans out "
                  "follows from the data it meets");
    return parameter(name, shape, init, P::placement, 1);
  }

  /// This overload takes the placement as a run-time value. The split dimension consists of
  /// `segments` equal parts, such as q, k and v, and each of them is split separately.
  Parameter parameter(std::string_view name, const Shape& shape, Init init, Placement placement,
                      Index segments) const {
    ParameterRecord& record =
        model_->declare(name_of(name), unit_.value_or(path_), shape, init, placement, segments);
    record.dtype = in_fp32_ ? DType::fp32 : model_->dtype();
    record.trainable = !frozen_;
    record.expert_rank = expert_rank_;
    record.held = expert_rank_.value_or(model_->ep_index()) == model_->ep_index();
    return Parameter(record);
  }

  /// Declares that the layer being constructed uses another layer's parameter. Under a pipeline,
  /// its stage then holds a copy, and the copies' gradients are summed.
  Parameter tie(Parameter parameter) const {
    model_->use(parameter.record());
    parameter.record().tied = true;
    parameter.record().tied_layers.push_back(path_);
    return parameter;
  }

  /// Records a setting that the parameters' shapes do not reveal, such as the number of heads. All
  /// ranks must agree on it. With `Setting::function`, checkpoints also store it, and load only
  /// into a model with the same value.
  template <class Value>
  void compare_across_ranks(std::string_view name, const Value& value,
                            Setting kind = Setting::function) const {
    model_->settings().push_back({name_of(name), detail::concat(value), kind});
  }

  /// Returns a scope whose parameters, including those of its children, form one ZeRO unit: they
  /// are gathered and reduced together. By default, each scope is a separate unit.
  Scope as_unit() const {
    Scope scope = *this;
    if (!in_expert_) scope.unit_ = path_;
    return scope;
  }

  /// Returns the scope `<path>.<index>` of one block of `Blocks`. A block is one ZeRO unit.
  Scope block(Index index) const {
    Scope scope = (*this / std::to_string(index)).as_unit();
    scope.block_index_ = index;
    return scope;
  }
  /// Returns the index of the innermost enclosing block, for layers that differ between blocks.
  Index block_index() const { return block_index_; }

  /// Returns the scope `<path>.<index>` of one of `count` experts. Only one ep rank holds its
  /// parameters, and all experts of a rank form one ZeRO unit. Throws unless ep divides `count`.
  Scope expert(Index index, Index count) const {
    const int ep = mesh().ep;
    detail::require(!in_expert_, path_, ": experts cannot lie within an expert");
    detail::require(count % ep == 0, path_, ": ", count,
                    " experts cannot be shared out over ep=", ep, "; use an ep that divides ",
                    count, ", such as ", std::gcd(count, Index{ep}));
    Scope scope = as_unit() / std::to_string(index);
    scope.in_expert_ = true;
    if (ep > 1) scope.expert_rank_ = static_cast<int>(index / (count / ep));
    return scope;
  }

  /// Returns a scope whose parameters are not trained, and whose layers get no adapters.
  Scope frozen() const {
    Scope scope = *this;
    scope.frozen_ = true;
    return scope;
  }
  bool is_frozen() const { return frozen_; }

  /// Returns a scope whose layers get an adapter only if `LoraOptions::targets` names them.
  Scope adapted_on_request() const {
    Scope scope = *this;
    scope.adapted_by_default_ = false;
    return scope;
  }
  bool is_adapted_by_default() const { return adapted_by_default_; }

  /// Returns the scope of a Linear that other libraries store as some rows of the fused layer
  /// `whole`. LoRA targets it by the fused name, and all parts share the adapter's A matrix.
  Scope part_of(const Scope& whole) const {
    Scope scope = *this;
    scope.whole_ = whole.path_;
    return scope;
  }
  /// Returns the fused scope that was given to `part_of`, or this scope if there is none.
  Scope whole() const {
    Scope scope = *this;
    scope.path_ = whole_.value_or(path_);
    return scope;
  }

  /// Returns how many blocks the model has declared so far, not counting nested ones.
  Index blocks_so_far() const { return std::ssize(model_->blocks()); }

  /// Makes `Engine::capture` throw with `reason`, which must be a string literal. Call it from a
  /// layer whose kernels or sizes depend on its data.
  void forbid_capture(const char* reason) const { model_->why_not_capturable() = reason; }

  /// Returns a scope whose weights stay in fp32 under any precision.
  Scope in_fp32() const {
    Scope scope = *this;
    scope.in_fp32_ = true;
    return scope;
  }

  detail::ModelDescription& model() const { return *model_; }

 private:
  std::string name_of(std::string_view child) const {
    return detail::concat(path_, path_.empty() ? "" : ".", child);
  }

  detail::ModelDescription* model_;
  std::string path_;
  std::optional<std::string> unit_, whole_;
  std::optional<int> expert_rank_;
  bool in_fp32_ = false, frozen_ = false, in_expert_ = false, adapted_by_default_ = true;
  Index block_index_ = 0;
};

}  // namespace zeropar
