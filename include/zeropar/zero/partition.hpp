#pragma once

#include <algorithm>
#include <deque>
#include <string>
#include <vector>

#include "zeropar/tensor/parameter.hpp"
#include "zeropar/zero/options.hpp"

namespace zeropar::detail {

/// A flat buffer: parameters laid end to end, so that one call gathers or reduces them all.
struct Flat {
  struct Slot {
    const ParameterRecord* record;
    Range range;  // of this rank's tp shard, within the flat buffer
  };

  std::size_t index;
  int unit;
  bool trainable;
  /// Whether tp splits these parameters. Replicated ones get separate flat buffers, which are then
  /// identical on all tp ranks.
  bool split;
  DType dtype;
  bool gathered;  // for each use; otherwise it is always resident
  bool in_fp8;    // It has only weights of FP8 products, and can be gathered in 8 bits.
  std::string name;
  const Sharding* sharding;  // the same for all flats of a unit
  std::vector<Slot> slots{};
  Index size = 0;   // padded, so that it cuts evenly
  Range owned{};    // what this rank updates
  Range counted{};  // the part of that, from its start, which no other replica counts in a norm

  /// All of a flat buffer's parameters lie in the same pipeline chunks.
  const ParameterRecord& first() const { return *slots.front().record; }
};

struct Unit {
  std::vector<const Flat*> flats, gathered;
  Index elements = 0;  // of the gathered flats
  Index trainable_elements = 0;
};

/// The part of a parameter that this rank owns. It may be empty.
struct OwnedPiece {
  const Flat& flat;
  Range local;   // within the parameter's tp shard
  Index offset;  // from the start of the flat buffer's owned range

  /// Returns the part of this piece that lies in the flat buffer's counted range.
  Range counted() const {
    return {std::max(offset, flat.counted.begin),
            std::min(offset + local.size(), flat.counted.end)};
  }
};

/// Where each parameter of this stage lies in ZeRO's buffers. It holds no device memory.
class Partition {
 public:
  /// Eight 16-bit elements make 16 bytes, which vector loads and tensor cores need.
  static constexpr Index alignment = 8;
  /// Shards that are rounded to FP8 are treated as matrices with this many columns.
  static constexpr Index fp8_alignment = 64;

  Partition(const std::deque<ParameterRecord>& parameters, int tp, const Sharding& dense,
            const Sharding& experts, int stage, const ZeroOptions& options)
      : locations_(parameters.size()) {
    Index persistent = 0;
    for (const ParameterRecord& record : parameters) {
      // Persistence goes by full sizes and counts all stages, so that every rank decides alike.
      const Index size = record.shape.elements();
      const bool persists =
          !record.expert_rank && size <= options.persistence_threshold &&
          persistent + size <= options.persistence_limit.value_or(persistent + size);
      persistent += persists ? size : 0;
      if (!record.held) continue;
      const Sharding& sharding = record.expert_rank ? experts : dense;
      const bool gathered =
          stage == 3 && !persists && (sharding.shards.size() > 1 || options.offload_parameters);
      // Offloaded shards would have to come to the device once more, for their scales.
      const bool in_fp8 = gathered && record.in_fp8 && !options.offload_parameters;
      Flat& flat =
          flat_for(record, tp > 1 && record.split_dim.has_value(), gathered, in_fp8, sharding);
      const auto leader = std::ranges::find(flat.slots, record.follows, &Flat::Slot::record);
      // A block's vectors come first, so that state which only they need is a short prefix.
      const auto place = std::ranges::find_if(flat.slots, [&](const Flat::Slot& slot) {
        return record.in_block && record.shape.dims() < 2 && slot.record->shape.dims() >= 2;
      });
      flat.slots.insert(leader == flat.slots.end() ? place : leader + 1, {&record, {}});
    }
    for (Flat& flat : flats_) {
      for (Flat::Slot& slot : flat.slots) {
        slot.range = {flat.size, flat.size + slot.record->local_shape().elements()};
        flat.size = round_up(slot.range.end, alignment);
        locations_[to_size(slot.record->index)] = {&flat, slot.range};
      }
      const Sharding& sharding = *flat.sharding;
      const Group& shards = sharding.shards;
      flat.size = round_up(flat.size, (flat.in_fp8 ? fp8_alignment : alignment) * shards.size());
      flat.owned = share_of(flat.size, shards.size(), shards.index);
      const Range lines =
          share_of(flat.owned.size() / alignment, sharding.copies.size(), sharding.copies.index);
      flat.counted = {lines.begin * alignment, lines.end * alignment};
      Unit& unit = units_[to_size(flat.unit)];
      if (flat.gathered) unit.gathered.push_back(&flat);
      unit.elements += flat.gathered ? flat.size : 0;
      elements_ += flat.gathered ? flat.size : 0;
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
  Index elements() const { return elements_; }  // that are gathered for each use
  Index trainable_elements() const { return trainable_elements_; }
  Index per_unit(Index total) const { return ceil_div(total, std::max(1, units())); }

  const Flat& flat_of(const ParameterRecord& record) const { return *location(record).flat; }
  Index offset_of(const ParameterRecord& record) const { return location(record).range.begin; }

  /// Returns whether `next` directly follows `record` in memory. It is false if this stage does not
  /// hold them.
  bool adjoins(const ParameterRecord& record, const ParameterRecord& next) const {
    const Location &first = location(record), &second = location(next);
    return first.flat != nullptr && first.flat == second.flat &&
           first.range.end == second.range.begin;
  }

  OwnedPiece owned_piece(const ParameterRecord& record) const {
    const auto& [flat, range] = location(record);
    const Index begin = std::max(range.begin, flat->owned.begin);
    const Index end = std::min(range.end, flat->owned.end);
    if (begin >= end) return {*flat, {}, 0};
    return {*flat, {begin - range.begin, end - range.begin}, begin - flat->owned.begin};
  }

  /// Overlap needs several full units in memory at once, which could be all of a model with few
  /// units. So by default it is limited to this many of `total` elements.
  static Index overlap_limit(Index total) { return total - (total / 4); }

 private:
  struct Location {
    const Flat* flat = nullptr;
    Range range;
  };

  const Location& location(const ParameterRecord& record) const {
    return locations_[to_size(record.index)];
  }

  Flat& flat_for(const ParameterRecord& record, bool split, bool gathered, bool in_fp8,
                 const Sharding& sharding) {
    units_.resize(std::max(units_.size(), to_size(record.unit) + 1));
    std::vector<const Flat*>& candidates = units_[to_size(record.unit)].flats;
    for (const Flat* flat : candidates) {
      if (flat->trainable == record.trainable && flat->split == split &&
          flat->dtype == record.dtype && flat->gathered == gathered && flat->in_fp8 == in_fp8) {
        return flats_[flat->index];
      }
    }
    flats_.push_back(
        {flats_.size(), record.unit, record.trainable, split, record.dtype, gathered, in_fp8,
         "the unit of " + (record.expert_rank ? record.unit_name : record.name), &sharding});
    candidates.push_back(&flats_.back());
    return flats_.back();
  }

  std::deque<Flat> flats_;
  std::vector<Unit> units_;
  std::vector<Location> locations_;
  Index elements_ = 0;
  Index trainable_elements_ = 0;
};

}  // namespace zeropar::detail
