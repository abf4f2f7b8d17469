#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/backend/kernels.hpp"
#include "zeropar/comm/mesh.hpp"
#include "zeropar/core/memory.hpp"
#include "zeropar/tensor/fp8_matrix.hpp"
#include "zeropar/tensor/placement.hpp"

namespace zeropar {

/// The initial distribution of a parameter. Random values depend only on the seed, the parameter's
/// name and the element's index, so they are the same in every layout.
struct Init {
  detail::kernels::Distribution distribution = detail::kernels::Distribution::constant;
  float scale = 0.0F;

  static Init constant(float value) { return {detail::kernels::Distribution::constant, value}; }
  static Init uniform(float bound) { return {detail::kernels::Distribution::uniform, bound}; }
  static Init normal(float deviation) { return {detail::kernels::Distribution::normal, deviation}; }
};

/// Describes one parameter to ZeRO and the optimizer. It holds no values.
struct ParameterRecord {
  std::string name;
  Shape shape;                   // of the whole parameter
  std::optional<int> split_dim;  // the dimension that tp splits, if any
  Range split;                   // this rank's part of that dimension
  Init init;
  int unit = 0;   // parameters of one unit are gathered and reduced together
  int index = 0;  // in the order of declaration
  bool trainable = true;
  DType dtype = DType::fp32;  // of its working weights
  /// Whether each tp rank computes only a part of the gradient. It is unset until the first use.
  std::optional<bool> fans_out;
  // The pipeline chunks and stages that hold the parameter, in ascending order. A tied or shared
  // parameter has a copy in several.
  std::vector<int> chunks{0}, stages{0};
  bool on_every_stage = true;
  bool held = true;  // false if only other pipeline stages or ep ranks hold it

  /// `split_dim` consists of this many equal parts, such as q, k and v. `split` applies to each.
  Index segments = 1;
  std::string unit_name{};
  std::optional<int> expert_rank{};  // the ep rank that holds this expert weight, if ep > 1
  bool tied = false;
  bool in_adapter = false;
  bool trains_under_lora = false;  // set for a new head, for example
  float lr_multiplier = 1.0F;      // applied on top of its optimizer group's multiplier
  void* borrowed = nullptr;        // this rank's shard, if it lies in the caller's memory
  /// If possible, ZeRO stores this parameter right after `follows`, so that one matrix product can
  /// use both.
  const ParameterRecord* follows = nullptr;
  std::vector<std::string> tied_layers{};  // the paths of the other layers that use it
  /// Under `EngineOptions::keeps_reference`, a trainable parameter has this frozen copy.
  const ParameterRecord* reference = nullptr;
  bool is_reference = false;
  bool may_be_unsaved = false;  // A checkpoint need not have it.
  bool in_block = false;
  bool of_linear = false;  // It is the weight of a linear layer.
  bool in_fp8 = false;     // Its products take 8-bit operands.
  Index parts = 1;         // the number of layers that a fused weight stacks, such as q, k and v

  /// Returns whether the parameter belongs to the model itself, and so is neither an adapter nor a
  /// reference copy.
  bool is_of_base_model() const { return !in_adapter && !is_reference; }

  Shape local_shape() const {
    return split_dim ? shape.with(*split_dim, segments * split.size()) : shape;
  }

  detail::ShardMap shard_map() const {
    if (!split_dim) return {};
    const Index inner = shape.after(*split_dim);
    return {split.size() * inner, shape[*split_dim] / segments * inner, split.begin * inner};
  }

  void require_in_chunk(int chunk) const {
    if (std::find(chunks.begin(), chunks.end(), chunk) != chunks.end()) return;
    detail::fail(
        "the parameter ", name, " was declared in pipeline chunk ", chunks.front(),
        ", but is used in chunk ", chunk,
        "; declare layers in the order in which they run, and run a block beside each cut through "
        "Blocks, or list it in PipelineOptions::shared");
  }

  /// Returns the parameter's placement on a mesh axis. ZeRO's sharding does not count, so it is
  /// `Replicate` on dp and cp, except that on dp an expert weight gives its ep rank. On pp it gives
  /// the first stage that holds the parameter, or `Replicate` if all stages do.
  Placement placement(Axis axis) const {
    if (axis == Axis::pp && !on_every_stage) return {Placement::Kind::stage, stages.front()};
    if (axis == Axis::dp && expert_rank) return {Placement::Kind::stage, *expert_rank};
    if (axis != Axis::tp) return Replicate::placement;
    if (split_dim) return {Placement::Kind::shard, *split_dim};
    return fans_out.value_or(false) ? Fanout::placement : Replicate::placement;
  }
};

/// A layer's handle to a parameter. Copying it ties two layers to the same weights.
class Parameter {
 public:
  Parameter() = default;
  explicit Parameter(ParameterRecord& record) : record_(&record) {}

  explicit operator bool() const { return record_ != nullptr; }
  ParameterRecord& record() const {
    detail::require(record_ != nullptr, "this Parameter is empty; get one from Scope::parameter");
    return *record_;
  }
  const ParameterRecord* operator->() const { return &record(); }

 private:
  ParameterRecord* record_ = nullptr;
};

/// Where a kernel puts a gradient, and whether it must add to what is there.
template <class T>
struct GradientTarget {
  T* data = nullptr;
  bool accumulate = false;
};

namespace detail {

/// The storage behind the records, as the forward and backward passes see it. ZeRO implements it,
/// so a model's code is the same for every stage.
class ParameterStore {
 public:
  ParameterStore() = default;
  ParameterStore(const ParameterStore&) = delete;
  ParameterStore& operator=(const ParameterStore&) = delete;
  virtual ~ParameterStore() = default;

  /// This rank's tp shard in the record's dtype, ready on the compute stream.
  virtual Buffer value(const ParameterRecord& record) = 0;
  /// Returns the weight's first `elements` values in FP8, untransposed, if they are stored that
  /// way.
  virtual Fp8Matrix codes(const ParameterRecord& /*record*/, Index /*elements*/) { return {}; }
  /// Whether the value and the gradient of `next` begin where those of `record` end.
  virtual bool adjoins(const ParameterRecord& record, const ParameterRecord& next) const = 0;

  /// Announces that a closure of the running backward pass may write this gradient.
  virtual void expect_gradient(const ParameterRecord& record) = 0;
  /// The caller must write every element unless told to accumulate.
  virtual GradientTarget<float> gradient(const ParameterRecord& record) = 0;
  /// One expected closure has run, or was not needed.
  virtual void gradient_done(const ParameterRecord& record) = 0;
};

}  // namespace detail
}  // namespace zeropar
