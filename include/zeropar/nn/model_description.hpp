#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "zeropar/nn/lora.hpp"
#include "zeropar/tensor/parameter.hpp"
#include "zeropar/tensor/region.hpp"
#include "zeropar/tensor/sequence_split.hpp"

namespace zeropar {

/// Says whether a model's setting must match when a checkpoint is loaded. See
/// `Scope::compare_across_ranks`.
enum class Setting : std::uint8_t {
  function,  // It changes what the weights compute, so a checkpoint's value must match.
  training,  // It affects only training, as a dropout rate does.
};

}  // namespace zeropar

namespace zeropar::detail {

struct SettingRecord {
  std::string name, value;
  Setting kind;
};

struct RuleInfo {
  std::string_view pattern;
  bool optional;
  bool splits_weights;
};

/// A block that is not inside another. Times count the events of the model's construction.
struct BlockRecord {
  std::string name;
  Range time;
  int chunk = 0;       // of the pipeline
  int next_chunk = 0;  // of what follows it
  Region recomputed = Region::none;
};

/// Starts the name of a parameter's frozen copy.
inline constexpr std::string_view reference_prefix = "reference/";

/// A layer declared this parameter, or tied itself to it.
struct ParameterUse {
  ParameterRecord* record;
  Index time;
};

/// What constructing a model declares: its parameters, units and blocks, and which rules were used.
class ModelDescription {
 public:
  ModelDescription(const SequenceSplit& sequence, int rank, DType dtype,
                   std::optional<LoraOptions> lora = {})
      : sequence_(sequence), rank_(rank), dtype_(dtype), lora_(std::move(lora)) {
    if (lora_) validate(*lora_);
  }

  const Mesh& mesh() const { return sequence_.mesh; }
  DType dtype() const { return dtype_; }
  const SequenceSplit& sequence() const { return sequence_; }
  std::deque<ParameterRecord>& parameters() { return parameters_; }
  const std::deque<ParameterRecord>& parameters() const { return parameters_; }
  std::deque<BlockRecord>& blocks() { return blocks_; }
  const std::deque<BlockRecord>& blocks() const { return blocks_; }
  const std::optional<LoraOptions>& lora() const { return lora_; }
  const std::vector<AdaptedLayer>& adapted() const { return adapted_; }
  int ep_index() const { return mesh().index(rank_, Axis::dp) % mesh().ep; }
  /// Null unless a layer has given one.
  const char*& why_not_capturable() { return why_not_capturable_; }
  const char* why_not_capturable() const { return why_not_capturable_; }
  const std::vector<ParameterUse>& uses() const { return uses_; }
  std::vector<SettingRecord>& settings() { return settings_; }
  const std::vector<SettingRecord>& settings() const { return settings_; }

  ParameterRecord& declare(const std::string& name, const std::string& unit, const Shape& shape,
                           Init init, Placement placement, Index segments) {
    require(shape.elements() > 0, "the parameter ", name, " has the empty shape ", shape);
    elements_ += shape.elements();  // so that no count of bytes overflows
    require(elements_ <= Index{1} << 56, "the model has over 2^56 parameters by ", name);
    const auto index = static_cast<int>(parameters_.size());
    require(indices_.emplace(name, index).second, "two parameters are named ", name,
            "; give each layer its own scope, or tie them by passing the Parameter");
    ParameterRecord& record = parameters_.emplace_back();
    record.name = name;
    record.shape = shape;
    record.init = init;
    record.index = index;
    record.in_block = in_block_;
    record.unit_name = unit;
    record.unit = unit_named(unit);
    if (placement.sharded()) {
      record.split_dim = shape.resolve(placement.dim);
      record.segments = segments;
      record.split =
          share_of(shape[placement.dim] / segments, mesh().tp, mesh().index(rank_, Axis::tp));
    }
    use(record);
    return record;
  }

  void use(ParameterRecord& record) { uses_.push_back({&record, time_++}); }

  /// Gives each trainable parameter a frozen copy, which is split and placed as it is. The copies
  /// are units of their own, so that ZeRO-3 gathers only the side that a pass uses.
  void declare_references() {
    for (std::size_t i = 0, originals = parameters_.size(); i < originals; ++i) {
      ParameterRecord& original = parameters_[i];
      if (!original.trainable) continue;
      ParameterRecord& copy = parameters_.emplace_back(original);
      copy.name.insert(0, reference_prefix);
      copy.unit_name.insert(0, reference_prefix);
      copy.unit = unit_named(copy.unit_name);
      copy.index = static_cast<int>(parameters_.size()) - 1;
      copy.init = Init::constant(0.0F);
      copy.trainable = copy.in_adapter = copy.tied = false;
      copy.is_reference = has_references_ = true;
      copy.follows = original.follows != nullptr ? original.follows->reference : nullptr;
      indices_.emplace(copy.name, copy.index);
      original.reference = &copy;
    }
  }
  bool has_references() const { return has_references_; }

  /// Whether the linear layer of this name is to get an adapter.
  bool wants_adapter(const std::string& layer, bool by_default) {
    if (!lora_) return false;
    if (in_block_ || some_linear_.empty()) some_linear_ = layer;
    return lora_->targets.empty() ? in_block_ && by_default : matches_any(lora_->targets, layer);
  }

  void add(AdaptedLayer layer) { adapted_.push_back(std::move(layer)); }

  /// Calls `construct`. Returns the block's record, or null if it is inside another block.
  template <class Construct>
  const BlockRecord* declare_block(const std::string& name, const Construct& construct) {
    const bool nested = std::exchange(in_block_, true);
    const Index begin = time_++;
    construct();
    in_block_ = nested;
    return nested ? nullptr : &blocks_.emplace_back(BlockRecord{name, {begin, time_}});
  }

  /// The region that some block has to recompute, if any has.
  Region recomputed() const {
    Region region = Region::none;
    for (const BlockRecord& block : blocks_) region = std::max(region, block.recomputed);
    return region;
  }

  bool has(std::string_view name) const { return indices_.contains(name); }

  const ParameterRecord& find(std::string_view name) const {
    const auto found = indices_.find(name);
    if (found == indices_.end()) {
      fail("the model has no parameter named \"", name, "\"; its names look like ",
           parameters_.back().name);
    }
    return parameters_[to_size(found->second)];
  }

  /// A member consulted a plan, and the rule at `winner`, if there is one, decided it.
  void note_member(std::span<const RuleInfo> plan, std::size_t winner, std::string_view member) {
    PlanUse& use = plans_[plan.data()];
    use.rules = plan;
    use.won.resize(plan.size());
    if (winner < plan.size()) use.won[winner] = true;
    if (std::find(use.members.begin(), use.members.end(), member) == use.members.end()) {
      use.members.push_back(member);
    }
  }

  void require_complete() const {
    require(!parameters_.empty(), "the model declares no parameters");
    if (lora_) require_targets_adapted();
    for (const auto& [key, use] : plans_) {
      for (std::size_t r = 0; r < use.rules.size(); ++r) {
        if (use.won[r] || use.rules[r].optional) continue;
        std::string members;
        for (const std::string_view m : use.members)
          members += concat(members.empty() ? "" : ", ", m);
        fail("the plan's rule \"", use.rules[r].pattern,
             "\" matched no member, or only members that an earlier rule took. The members are: ",
             members,
             ". ColWise and RowWise match only a Linear, a convolution or an Embedding. Correct "
             "the rule, or mark "
             "it Optional");
      }
    }
  }

 private:
  int unit_named(const std::string& name) {
    return units_.emplace(name, static_cast<int>(units_.size())).first->second;
  }

  void require_targets_adapted() const {
    const std::vector<std::string>& targets = lora_->targets;
    require(!adapted_.empty() || !some_linear_.empty(),
            "LoRA needs a Linear that is not frozen, but the model has none");
    require(!adapted_.empty() || !targets.empty(),
            "LoRA adapts the layers in Blocks by default, but there is none; a target covers a "
            "whole name, such as ",
            some_linear_);
    for (const std::string& target : targets) {
      // A name and its form "*.name" are one target, which means any layer whose name ends so.
      const std::string other = target.starts_with("*.") ? target.substr(2) : "*." + target;
      const std::vector<std::string> forms{target,
                                           std::ranges::count(targets, other) > 0 ? other : target};
      require(std::ranges::any_of(
                  adapted_, [&](const AdaptedLayer& l) { return matches_any(forms, l.name); }),
              "the LoRA target \"", target,
              "\" matches no Linear or Embedding that can be trained; a target covers a whole "
              "name, such as ",
              some_linear_,
              ", and one that ends in * leaves out embeddings. With no targets, the blocks' linear "
              "layers are adapted");
    }
  }

  struct PlanUse {
    std::span<const RuleInfo> rules;
    std::vector<bool> won;
    std::vector<std::string_view> members;
  };

  SequenceSplit sequence_;
  int rank_;
  DType dtype_;
  std::optional<LoraOptions> lora_;
  std::vector<AdaptedLayer> adapted_;
  std::string some_linear_;
  const char* why_not_capturable_ = nullptr;
  // Deques, because handles point into them.
  std::deque<ParameterRecord> parameters_;
  std::deque<BlockRecord> blocks_;
  std::vector<ParameterUse> uses_;
  std::vector<SettingRecord> settings_;
  Index time_ = 0, elements_ = 0;
  bool in_block_ = false, has_references_ = false;
  std::map<std::string, int, std::less<>> indices_;
  std::map<std::string, int> units_;
  std::map<const RuleInfo*, PlanUse> plans_;
};

}  // namespace zeropar::detail
