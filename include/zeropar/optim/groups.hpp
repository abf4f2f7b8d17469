#pragma once

#include <cmath>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/core/glob.hpp"
#include "zeropar/tensor/parameter.hpp"

namespace zeropar {

/// The update rule that the optimizer `Muon` applies to a parameter group.
enum class GroupRule : std::uint8_t { muon, adamw };

/// Optimizer settings for the parameters whose full name matches the glob `pattern`.
struct ParameterGroup {
  std::string pattern;
  float lr_multiplier = 1.0F;
  /// If set, this decay replaces the optimizer's `weight_decay`, whatever `decay_filter` says.
  std::optional<float> weight_decay{};
  /// If set, the group's gradients are clipped to this norm, separately from all other gradients. 0
  /// leaves them unclipped.
  std::optional<float> clip{};
  /// If set, this chooses the group's rule under `Muon`, overriding `Muon::matrices`.
  std::optional<GroupRule> rule{};
};

/// Returns whether weight decay applies to a parameter. With an empty filter it applies to all.
using DecayFilter = std::function<bool(const ParameterRecord&)>;

/// The usual decay filter: no decay on biases, norms and scalars.
inline bool is_matrix(const ParameterRecord& parameter) { return parameter.shape.dims() >= 2; }

/// The default for `Muon::matrices`. It selects the matrices inside `Blocks`, which leaves out the
/// embedding and the output head.
inline bool is_block_matrix(const ParameterRecord& parameter) {
  return parameter.in_block && parameter.shape.dims() == 2;
}

namespace detail {

inline void require_finite_nonnegative(double value, const char* owner, const char* what) {
  require(std::isfinite(value) && value >= 0.0, owner, ": ", what,
          " must be finite and not negative, but is ", value);
}

/// How one parameter is updated.
struct UpdateRates {
  float lr_multiplier;
  float weight_decay;
  int clip_set;  // 0 for the engine's limit, or else its group's

  bool operator==(const UpdateRates&) const = default;
};

/// The settings that every optimizer has.
struct Grouping {
  float lr;
  float weight_decay;
  DecayFilter decay_filter;
  std::vector<ParameterGroup> groups;

  void validate(const std::deque<ParameterRecord>& parameters, const char* name) const {
    require_finite_nonnegative(lr, name, "lr");
    require_finite_nonnegative(weight_decay, name, "weight_decay");
    for (const ParameterGroup& group : groups) {
      require_matches({group.pattern}, parameters, concat(name, ": the group").c_str(),
                      "parameter");
      require_finite_nonnegative(group.lr_multiplier, name, "a group's lr_multiplier");
      require_finite_nonnegative(group.weight_decay.value_or(0.0F), name, "a group's weight_decay");
      require_finite_nonnegative(group.clip.value_or(0.0F), name, "a group's clip");
    }
    require(std::ssize(clip_limits(0.0F)) <= kernels::max_clip_sets, name, ": at most ",
            kernels::max_clip_sets - 1, " groups can have a clip of their own");
  }

  /// Returns the limit of each clip set: first `others`, then that of each group with its own clip.
  std::vector<float> clip_limits(float others) const {
    std::vector<float> limits{others};
    for (const ParameterGroup& group : groups) {
      if (group.clip) limits.push_back(*group.clip);
    }
    return limits;
  }

  UpdateRates rates_for(const ParameterRecord& parameter) const {
    const float decay = !decay_filter || decay_filter(parameter) ? weight_decay : 0.0F;
    int clip_sets = 0;
    for (const ParameterGroup& group : groups) {
      clip_sets += group.clip ? 1 : 0;
      if (!glob_matches(group.pattern, parameter.name)) continue;
      return {group.lr_multiplier * parameter.lr_multiplier, group.weight_decay.value_or(decay),
              group.clip ? clip_sets : 0};
    }
    return {parameter.lr_multiplier, decay, 0};
  }
};

}  // namespace detail
}  // namespace zeropar
