#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "zeropar/optim/update_rule.hpp"
#include "zeropar/zero/sharded_state.hpp"

namespace zeropar::detail {

/// The optimizer's state, and the pieces in which a rank updates what it owns.
template <Backend B>
class UpdatePlan {
 public:
  /// One kernel's work: neighbouring parameters with one rule and equal rates, and their padding.
  struct Piece {
    Range range;  // within the flat buffer's owned range
    UpdateRates rates;
    const GroupUpdate<B>* rule;
    const ParameterRecord* record;  // the first of them
    Index first;                    // the element of that one's tp shard at which it starts
  };

  /// The part of a shard that moves between tiers at once. Windows start on disk block boundaries.
  struct Window {
    Range range;
    std::vector<Piece> pieces;
  };

  struct Shard {
    const Flat* flat;
    /// Each state array ends with the last parameter whose rule uses that state.
    std::array<Held, kernels::max_rule_states> states{};
    std::array<Index, kernels::max_rule_states> state_sizes{};
    std::vector<Window> windows{};
  };

  UpdatePlan(ShardedState<B>& state, const UpdateRule<B>& rule)
      : state_(state), rule_(rule), window_(window_size(state)) {
    state.require_room(rule.fewest_states());
    const ZeroSetup<B> zero = state.setup();
    for (const Flat& flat : zero.partition.flats()) {
      if (!flat.trainable) continue;
      Shard& shard = shards_.emplace_back(Shard{&flat});
      std::fill_n(shard.state_sizes.begin(), rule.fewest_states(), flat.owned.size());
      for (const Flat::Slot& slot : flat.slots) add(shard, *slot.record);
      for (std::size_t s = 0; s < to_size(rule.most_states()); ++s) {
        shard.states[s] = zero.allocate(shard.state_sizes[s], zero.options.state_dtype,
                                        Use::optimizer, tier_of(zero.options, Use::optimizer));
      }
    }
  }
  UpdatePlan(const UpdatePlan&) = delete;
  UpdatePlan& operator=(const UpdatePlan&) = delete;
  ~UpdatePlan() = default;

  ShardedState<B>& state() const { return state_; }
  const UpdateRule<B>& rule() const { return rule_; }
  const std::deque<Shard>& shards() const { return shards_; }
  const Shard& shard_of(const Flat& flat) const {
    return *std::partition_point(shards_.begin(), shards_.end(), [&](const Shard& shard) {
      return shard.flat->index < flat.index;
    });
  }
  Index largest_window() const { return largest_window_; }
  bool reaches(Reach reach) const {
    return std::ranges::count(rule_.rules, reach, &GroupUpdate<B>::reach) > 0;
  }

 private:
  /// Offloaded state uses smaller windows, since three of them are in flight at once.
  static Index window_size(ShardedState<B>& state) {
    const Index most = state.offloads() ? Index{1} << 21 : ZeroOptions{}.sub_group;
    return round_up(std::min(state.setup().options.sub_group, most),
                    state.uses_disk() ? OffloadFile::block / 2 : Partition::alignment);
  }

  void add(Shard& shard, const ParameterRecord& record) {
    const OwnedPiece owned = state_.partition().owned_piece(record);
    const UpdateRates rates = rule_.grouping.rates_for(record);
    const GroupUpdate<B>& rule = rule_.rule_for(record);
    // Norms and stochastic rounding work per parameter, so such pieces cannot be merged.
    const bool may_join =
        rule.reach != Reach::norms && state_.setup().options.state_dtype == DType::fp32;
    const Index end = round_up(owned.offset + owned.local.size(), Partition::alignment);
    for (Index at = owned.offset; at < end;) {
      if (at % window_ == 0) shard.windows.push_back({{at, at}, {}});
      Window& window = shard.windows.back();
      std::vector<Piece>& pieces = window.pieces;
      if (pieces.empty() || !may_join || pieces.back().rates != rates ||
          pieces.back().rule != &rule)
        pieces.push_back({{at, at}, rates, &rule, &record, owned.local.begin + at - owned.offset});
      at = pieces.back().range.end = window.range.end = std::min(end, window.range.begin + window_);
      largest_window_ = std::max(largest_window_, window.range.size());
    }
    for (std::size_t s = 0; s < to_size(rule.states); ++s)
      shard.state_sizes[s] = std::max(shard.state_sizes[s], end);
  }

  ShardedState<B>& state_;
  UpdateRule<B> rule_;
  Index window_, largest_window_ = 0;
  std::deque<Shard> shards_;
};

}  // namespace zeropar::detail
