#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "zeropar/zero/partition.hpp"

namespace zeropar::detail {

/// Decides which units stage 3 has gathered at each moment. It remembers the order in which a step
/// visits them; while the next step follows that order, it knows what is coming.
class VisitOrder {
 public:
  VisitOrder(const Partition& partition, const ZeroOptions& options)
      : partition_(partition),
        prefetch_(options.prefetch.value_or(
            *options.overlap ? partition.per_unit(partition.elements()) : 0)),
        reuse_distance_(options.reuse_distance),
        limit_(options.live_limit.value_or(options.prefetch || reuse_distance_ > 0
                                               ? partition.elements()
                                               : Partition::overlap_limit(partition.elements()))),
        chosen_at_(to_size(partition.units())) {}

  void begin_step(bool training) {
    expected_ = &orders_[training ? 1 : 0];
    visits_.clear();
    as_expected_ = true;
    ++choices_;
  }

  void end_step() {
    *expected_ = visits_;
    ++choices_;
  }

  bool is_running(int unit) const { return !visits_.empty() && visits_.back() == unit; }
  bool is_wanted(int unit) const { return chosen_at_[to_size(unit)] == choices_; }

  /// Records a visit, and returns the units that should now be gathered: this one, those to
  /// prefetch, and those that are `resident(unit)` and soon needed again.
  template <class Resident>
  const std::vector<int>& visit(int unit, const Resident& resident) {
    const std::size_t position = visits_.size();
    as_expected_ = as_expected_ && position < expected_->size() && (*expected_)[position] == unit;
    visits_.push_back(unit);
    ++choices_;
    wanted_.clear();
    Index live = choose(unit);
    Index distance = 0;  // the weights that are used between now and `next`
    Index ahead = 0;
    for (std::size_t next = position + 1; as_expected_ && next < expected_->size(); ++next) {
      const bool prefetches = ahead < prefetch_;
      const bool keeps = distance < reuse_distance_;
      if ((!prefetches && !keeps) || live == partition_.elements()) break;
      const int coming = (*expected_)[next];
      const Index elements = partition_.unit(coming).elements;
      distance += elements;
      if (is_wanted(coming) || (!prefetches && !resident(coming))) continue;
      if (live + elements > limit_) break;
      ahead += elements;
      live += choose(coming);
    }
    return wanted_;
  }

 private:
  Index choose(int unit) {
    wanted_.push_back(unit);
    chosen_at_[to_size(unit)] = choices_;
    return partition_.unit(unit).elements;
  }

  const Partition& partition_;
  Index prefetch_, reuse_distance_, limit_;
  std::vector<Index> chosen_at_;  // by unit
  Index choices_ = 1;
  std::vector<int> wanted_, visits_;
  std::array<std::vector<int>, 2> orders_;  // of the last evaluation and the last training step
  std::vector<int>* expected_ = orders_.data();
  bool as_expected_ = false;
};

}  // namespace zeropar::detail
