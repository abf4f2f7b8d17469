#pragma once

#include <array>
#include <utility>
#include <vector>

#include "zeropar/zero/setup.hpp"

namespace zeropar::detail {

/// Lays out an array with two squared norms for each trainable tensor, and sums it over ranks.
template <Backend B>
class TensorNorms {
 public:
  explicit TensorNorms(const ZeroSetup<B>& zero)
      : zero_(zero), places_(zero.partition.parameters()) {
    for (std::size_t kind = 0; kind + 1 < starts_.size(); ++kind) {
      Index& next = starts_[kind + 1] = starts_[kind];
      for (const Flat& flat : zero.partition.flats()) {
        if (!flat.trainable || kind_of(flat) != kind) continue;
        for (const Flat::Slot& slot : flat.slots)
          places_[to_size(slot.record->index)] = std::exchange(next, next + 2);
      }
    }
  }

  Index count() const { return starts_.back(); }
  Index place_of(const ParameterRecord& record) const { return places_[to_size(record.index)]; }

  /// Sums the shards' norms on the device into those of the full tensors.
  void share(float* norms) const {
    const auto sum = [&](const Group& group, std::size_t first_kind) {
      float* first = norms + starts_[first_kind];
      const Index count = starts_[first_kind + 2] - starts_[first_kind];
      if (count == 0) return;
      zero_.rank.communicate(group, {Collective::Kind::all_reduce, first, first, count, DType::fp32,
                                     "the tensors' norms"});
    };
    sum(zero_.sharding.shards, 0);
    sum(zero_.rank.groups().along(Axis::tp), 1);
    sum(zero_.expert_sharding.shards, 2);
  }

 private:
  /// Norms lie in this order, so that each group sums two neighbouring kinds: dense and whole,
  /// dense and split over tp, experts and split, experts and whole.
  static std::size_t kind_of(const Flat& flat) {
    if (flat.first().expert_rank) return flat.split ? 2 : 3;
    return flat.split ? 1 : 0;
  }

  ZeroSetup<B> zero_;
  std::vector<Index> places_;      // by parameter
  std::array<Index, 5> starts_{};  // of each kind, and then the count of all
};

}  // namespace zeropar::detail
