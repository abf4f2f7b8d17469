#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "zeropar/tensor/parameter.hpp"

namespace zeropar {
namespace detail {

struct RuleInfo {
  std::string_view pattern;
  bool optional;
};

/// What constructing a model declares: its parameters, their units, and which rules were used.
class ModelDescription {
 public:
  ModelDescription(const Mesh& mesh, int tp_index) : mesh_(mesh), tp_index_(tp_index) {}

  const Mesh& mesh() const { return mesh_; }
  std::deque<ParameterRecord>& parameters() { return parameters_; }
  const std::deque<ParameterRecord>& parameters() const { return parameters_; }

  ParameterRecord& declare(const std::string& name, const std::string& unit, const Shape& shape,
                           Init init, Placement placement) {
    require(shape.elements() > 0, "the parameter ", name, " has the empty shape ", shape);
    const auto index = static_cast<int>(parameters_.size());
    require(indices_.emplace(name, index).second, "two parameters are named ", name,
            "; give each layer its own scope, or tie them by passing the Parameter");
    ParameterRecord& record = parameters_.emplace_back();
    record.name = name;
    record.shape = shape;
    record.init = init;
    record.index = index;
    record.unit = units_.emplace(unit, static_cast<int>(units_.size())).first->second;
    if (placement.sharded()) {
      record.split_dim = shape.resolve(placement.dim);
      record.split = share_of(shape[placement.dim], mesh_.tp, tp_index_);
    }
    return record;
  }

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
    for (const auto& [key, use] : plans_) {
      for (std::size_t r = 0; r < use.rules.size(); ++r) {
        if (use.won[r] || use.rules[r].optional) continue;
        std::string members;
        for (const std::string_view m : use.members)
          members += concat(members.empty() ? "" : ", ", m);
        fail("the plan's rule \"", use.rules[r].pattern,
             "\" matched no member, or only members that an earlier rule took. The members are: ",
             members, ". Correct the rule, or mark it Optional");
      }
    }
  }

 private:
  struct PlanUse {
    std::span<const RuleInfo> rules;
    std::vector<bool> won;
    std::vector<std::string_view> members;
  };

  Mesh mesh_;
  int tp_index_;
  std::deque<ParameterRecord> parameters_;  // a deque, because handles point into it
  std::map<std::string, int, std::less<>> indices_;
  std::map<std::string, int> units_;
  std::map<const RuleInfo*, PlanUse> plans_;
};

}  // namespace detail

/// A layer's place in the model, such as `model.layers.3.mlp`. Layers declare their parameters on
/// it, which allocates nothing on the device.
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

  /// Declares `<path>.<name>`, with the shape of the whole parameter. `placement` is `Replicate`
  /// or a `Shard`. Throws if the name is taken.
  template <PlacementTag P = Replicate>
  Parameter parameter(std::string_view name, const Shape& shape, Init init,
                      P /*placement*/ = {}) const {
    static_assert(P::placement.sharded() || std::is_same_v<P, Replicate>,
                  "zeropar: declare a parameter as Replicate or Shard<dim>; whether it fans out "
                  "follows from the data it meets");
    return Parameter(
        model_->declare(name_of(name), unit_.value_or(path_), shape, init, P::placement));
  }

  /// Makes everything declared below one ZeRO unit. Elsewhere each scope is a unit of its own.
  Scope as_unit() const {
    Scope scope = *this;
    scope.unit_ = path_;
    return scope;
  }

  detail::ModelDescription& model() const { return *model_; }

 private:
  std::string name_of(std::string_view child) const {
    return detail::concat(path_, path_.empty() ? "" : ".", child);
  }

  detail::ModelDescription* model_;
  std::string path_;
  std::optional<std::string> unit_;
};

}  // namespace zeropar
