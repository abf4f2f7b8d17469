#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/backend/step_state.hpp"
#include "zeropar/core/error.hpp"

namespace zeropar {
namespace detail {

/// The name of each statistic term of a step, in the order of `StepState::statistics`.
using SharedNames = std::shared_ptr<const std::vector<std::string>>;

}  // namespace detail

/// A loss and its named statistics, as weighted means over one or more batches. `+=` combines two
/// of them into the exact means over all their batches, even if the batches differ in size.
class Averages {
 public:
  /// Constructs the averages of no batches.
  Averages() = default;

  Averages(const detail::kernels::StepState& step, const std::vector<std::string>& names) {
    detail::require(step.names_differ == 0,
                    "the ranks' losses have different statistics; name the same ones in the same "
                    "order on every rank, with std::nullopt where a rank has no value");
    const detail::kernels::Tally* next = &step.terms[0];
    for (Mean& term : terms_) term = Mean::of(*next++);
    next = &step.statistics[0];
    for (const std::string& name : names) statistics_[name].push_back(Mean::of(*next++));
  }

  /// Returns the mean loss, or 0 if the total weight is 0.
  float loss() const { return total(terms_).value_or(0.0F); }
  /// Returns the total weight of the loss's first term, such as the number of counted tokens.
  double weight() const { return terms_[0].weight; }

  /// Returns the mean of each statistic by name. One that had no value in any batch is left out.
  std::map<std::string, float> statistics() const {
    std::map<std::string, float> present;
    for (const auto& [name, terms] : statistics_) {
      if (const std::optional<float> value = total(terms)) present[name] = *value;
    }
    return present;
  }

  Averages& operator+=(const Averages& other) {
    add(terms_, other.terms_);
    for (const auto& [name, terms] : other.statistics_) add(statistics_[name], terms);
    return *this;
  }

 private:
  struct Mean {
    double sum = 0.0, weight = 0.0;

    static Mean of(detail::kernels::Tally tally) { return {tally.sum, tally.weight}; }
  };
  using Terms = std::vector<Mean>;

  /// Each term is rounded as on the device, so that one step's loss equals its report bit for bit.
  static std::optional<float> total(const Terms& terms) {
    std::optional<float> sum;
    for (const Mean& term : terms) {
      if (term.weight != 0.0) sum = sum.value_or(0.0F) + static_cast<float>(term.sum / term.weight);
    }
    return sum;
  }

  static void add(Terms& to, const Terms& more) {
    if (to.size() < more.size()) to.resize(more.size());
    for (std::size_t t = 0; t < more.size(); ++t) {
      to[t].sum += more[t].sum;
      to[t].weight += more[t].weight;
    }
  }

  Terms terms_ = Terms(detail::kernels::max_loss_terms);
  std::map<std::string, Terms> statistics_;
};

}  // namespace zeropar
