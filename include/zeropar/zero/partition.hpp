#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/tensor/parameter.hpp"

namespace zeropar {

/// How ZeRO trades memory for overlap. Sizes count elements; no setting changes the results.
struct ZeroOptions {
  /// Finished units wait until they hold this many gradients, and are then reduced in one launch.
  /// A unit is never split. The default is the size of an average unit.
  std::optional<Index> reduce_bucket{};
  /// Stage 3 gathers the units that come next until this many weights are on their way; 0 is off.
  /// The default is the size of an average unit.
  std::optional<Index> prefetch{};
  /// Whether reductions and gathers run beside the computation, on the side stream.
  bool overlap = true;
};

namespace detail {

/// One buffer of parameters that are gathered and reduced in a single call.
struct Flat {
  struct Slot {
    const ParameterRecord* record;
    Range range;  // of this rank's tp shard, within the flat
  };

  std::size_t index;
  int unit;
  bool trainable;
  /// Split parameters lie apart from replicated ones, whose flats are then alike on all tp ranks.
  bool split;
  std::string name;
  std::vector<Slot> slots{};
  Index size = 0;  // padded, so that it cuts evenly
  Range cut{};     // this rank's even part
  Range owned{};   // what this rank updates: its cut, or everything at stage 0
};

struct Unit {
  std::vector<const Flat*> flats;
  Index elements = 0;
  Index trainable_elements = 0;
};

/// The part of a parameter that this rank owns. It may be empty.
struct OwnedPiece {
  const Flat& flat;
  Range local;   // within the parameter's tp shard
  Index offset;  // from the start of the flat's owned range
};

/// Where each parameter lies in ZeRO's buffers. It holds no device memory.
class Partition {
 public:
  /// 16 bytes in a 16-bit dtype, for vector loads and tensor cores.
  static constexpr Index alignment = 8;

  Partition(const std::deque<ParameterRecord>& parameters, const Mesh& mesh, int dp_index,
            bool sharded) {
    for (const ParameterRecord& record : parameters) {
      Flat& flat = flat_for(record, mesh.tp > 1 && record.split_dim.has_value());
      const Range range{flat.size, flat.size + record.local_shape().elements()};
      flat.slots.push_back({&record, range});
      flat.size = round_up(range.end, alignment);
      locations_.push_back({&flat, range});
    }
    for (Flat& flat : flats_) {
      flat.size = round_up(flat.size, alignment * mesh.dp);
      flat.cut = share_of(flat.size, mesh.dp, dp_index);
      flat.owned = sharded ? flat.cut : Range{0, flat.size};
      Unit& unit = units_[to_size(flat.unit)];
      unit.elements += flat.size;
      elements_ += flat.size;
      unit.trainable_elements += flat.trainable ? flat.size : 0;
      trainable_elements_ += flat.trainable ? flat.size : 0;
    }
  }
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;

  const std::deque<Flat>& flats() const { return flats_; }
  const Unit& unit(int index) const { return units_[to_size(index)]; }
  int units() const { return static_cast<int>(units_.size()); }
  std::size_t parameters() const { return locations_.size(); }
  Index elements() const { return elements_; }
  Index trainable_elements() const { return trainable_elements_; }

  const Flat& flat_of(const ParameterRecord& record) const { return *location(record).flat; }
  Index offset_of(const ParameterRecord& record) const { return location(record).range.begin; }

  OwnedPiece owned_piece(const ParameterRecord& record) const {
    const auto& [flat, range] = location(record);
    const Index begin = std::max(range.begin, flat->owned.begin);
    const Index end = std::min(range.end, flat->owned.end);
    if (begin >= end) return {*flat, {}, 0};
    return {*flat, {begin - range.begin, end - range.begin}, begin - flat->owned.begin};
  }

  /// Overlap needs several units in full at once. In a model of few units that would be all of it,
  /// so by default overlap gives way at this share of `total`.
  static Index overlap_limit(Index total) { return total - (total / 4); }

 private:
  struct Location {
    const Flat* flat;
    Range range;
  };

  const Location& location(const ParameterRecord& record) const {
    return locations_[to_size(record.index)];
  }

  Flat& flat_for(const ParameterRecord& record, bool split) {
    units_.resize(std::max(units_.size(), to_size(record.unit) + 1));
    std::vector<const Flat*>& candidates = units_[to_size(record.unit)].flats;
    for (const Flat* flat : candidates) {
      if (flat->trainable == record.trainable && flat->split == split) return flats_[flat->index];
    }
    flats_.push_back(
        {flats_.size(), record.unit, record.trainable, split, "the unit of " + record.name});
    candidates.push_back(&flats_.back());
    return flats_.back();
  }

  std::deque<Flat> flats_;
  std::vector<Unit> units_;
  std::vector<Location> locations_;
  Index elements_ = 0;
  Index trainable_elements_ = 0;
};

}  // namespace detail
}  // namespace zeropar
