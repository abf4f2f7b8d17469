#pragma once

#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/zero/rounded_shards.hpp"
#include "zeropar/zero/visit_order.hpp"

namespace zeropar::detail {

/// Weights at stage 3: a rank keeps its shard, perhaps offloaded, and gathers a unit when an
/// operation asks for it. The units that come next are gathered ahead on the side stream.
template <Backend B>
class GatheredWeights {
 public:
  explicit GatheredWeights(const ZeroSetup<B>& zero)
      : zero_(zero),
        order_(zero.partition, zero.options),
        rounded_(zero),
        now_(zero_.rank, false),
        ahead_(zero_.rank, *zero.options.overlap),
        copies_(zero_.partition.flats().size()) {
    for (const Flat& flat : zero_.partition.flats()) {
      if (!flat.gathered) continue;
      Copies& copies = copies_[flat.index];
      copies.owned = zero.allocate(flat.owned.size(), flat.dtype, Use::parameters,
                                   tier_of(zero.options, Use::parameters));
      if (flat.sharding->secondary.size() > 1)
        copies.secondary = zero_.rank.memory().allocate(
            flat.size / flat.sharding->secondary.size() * size_of(flat.dtype), Use::parameters);
    }
    for (int unit = 0; unit < zero_.partition.units(); ++unit)
      arrivals_.emplace_back(zero_.rank.device());
  }

  Buffer value(const ParameterRecord& record) {
    const Flat& flat = zero_.partition.flat_of(record);
    if (rounded_.codes(flat)) stop_rounding(flat);
    return whole(record);
  }

  Fp8Matrix codes(const ParameterRecord& record, Index elements) {
    const Buffer scale = rounded_.scale(record, elements);
    return scale ? Fp8Matrix{.straight = whole(record), .scale = scale} : Fp8Matrix{};
  }

  Held owned(const Flat& flat) const { return copies_[flat.index].owned; }

  void begin_step(bool training) {
    for (Arrival& arrival : arrivals_) arrival.in_secondary = false;
    order_.begin_step(training);
    release_unwanted();  // what a step left that an exception cut short
    rounded_.round([&](const Flat& flat) { return owned(flat); });
  }

  void end_step() {
    order_.end_step();
    release_unwanted();
  }

 private:
  struct Copies {
    Held owned;
    Buffer secondary, whole;
  };

  struct Arrival {
    explicit Arrival(typename B::Device& device) : event(device) {}

    typename B::Event event;
    bool resident = false;
    bool pending = false;       // the compute stream has not yet waited for it
    bool in_secondary = false;  // the second partition has this step's weights
  };

  /// Returns the size in bytes of one gathered element.
  Index width_of(const Flat& flat) const { return rounded_.codes(flat) ? 1 : size_of(flat.dtype); }

  Buffer whole(const ParameterRecord& record) {
    if (!order_.is_running(record.unit)) visit(record.unit);
    const Flat& flat = zero_.partition.flat_of(record);
    return copies_[flat.index].whole.at(zero_.partition.offset_of(record) * width_of(flat));
  }

  /// Stops gathering this flat buffer in FP8. If its unit is running, that is gathered again.
  void stop_rounding(const Flat& flat) {
    if (std::erase(resident_, flat.unit) > 0) release(flat.unit);
    rounded_.withdraw(flat);
    arrivals_[to_size(flat.unit)].in_secondary = false;
    if (order_.is_running(flat.unit)) gather(flat.unit, flat.unit);
  }

  void visit(int unit) {
    const auto resident = [&](int other) { return arrivals_[to_size(other)].resident; };
    const std::vector<int>& wanted = order_.visit(unit, resident);
    release_unwanted();
    for (const int other : wanted) {
      if (!resident(other)) gather(other, unit);
    }
    await(unit);
  }

  /// Names the collective. Ranks that wrongly run different layers may prefetch the same unit, so
  /// the name includes both the prefetched and the running unit.
  const char* subject(const Flat& flat, int running) {
    if (flat.unit == running) return flat.name.c_str();
    std::string& name = subjects_ahead_[{flat.index, running}];
    if (name.empty())
      name = flat.name + ", while running " + zero_.partition.unit(running).gathered[0]->name;
    return name.c_str();
  }

  void gather(int unit, int running) {
    Lane<B>& lane = unit == running ? now_ : ahead_;
    Arrival& arrival = arrivals_[to_size(unit)];
    const Sharding& sharding = *zero_.partition.unit(unit).gathered[0]->sharding;
    const bool nearby = std::exchange(arrival.in_secondary, sharding.secondary.size() > 1);
    const Group& group = nearby ? sharding.secondary : sharding.shards;
    for (const Flat* flat : zero_.partition.unit(unit).gathered) {
      Copies& copies = copies_[flat->index];
      const Index width = width_of(*flat);
      const Buffer codes = rounded_.codes(*flat);
      copies.whole = zero_.rank.memory().allocate(flat->size * width, Use::buffers);
      std::byte* mine = (nearby ? copies.secondary : codes ? codes : copies.owned.buffer).data();
      if (!nearby && copies.owned.tier != Tier::device) {
        mine = copies.whole.data() + (flat->owned.begin * width);
        zero_.load(mine, copies.owned, flat->owned.size(), lane.follow());
      }
      // FP8 values are sent in pairs, as if each pair were one 16-bit element.
      const Index count = flat->size / group.size() * width / size_of(flat->dtype);
      lane.add({Collective::Kind::all_gather, copies.whole.data(), mine, count, flat->dtype,
                subject(*flat, running)});
    }
    lane.launch(group);
    if (arrival.in_secondary && !nearby) keep_secondary(unit, lane);
    resident_.push_back(unit);
    arrival.resident = true;
    arrival.pending = lane.overlaps();
    if (arrival.pending) lane.stream().record(arrival.event);
  }

  void keep_secondary(int unit, Lane<B>& lane) const {
    for (const Flat* flat : zero_.partition.unit(unit).gathered) {
      const Copies& copies = copies_[flat->index];
      const Index bytes = flat->size / flat->sharding->secondary.size() * width_of(*flat);
      lane.stream().run(
          kernels::Copy{copies.secondary.data(),
                        copies.whole.data() + (flat->sharding->secondary.index * bytes), bytes});
    }
  }

  void await(int unit) {
    Arrival& arrival = arrivals_[to_size(unit)];
    if (arrival.pending) zero_.rank.stream().wait(arrival.event);
    arrival.pending = false;
  }

  void release(int unit) {
    await(unit);  // a prefetch that was never used may still be writing
    for (const Flat* flat : zero_.partition.unit(unit).gathered) copies_[flat->index].whole = {};
    arrivals_[to_size(unit)].resident = false;
  }

  void release_unwanted() {
    std::erase_if(resident_, [&](int unit) {
      if (order_.is_wanted(unit)) return false;
      release(unit);
      return true;
    });
  }

  ZeroSetup<B> zero_;
  VisitOrder order_;
  RoundedShards<B> rounded_;
  Lane<B> now_, ahead_;
  std::vector<Copies> copies_;    // by flat
  std::deque<Arrival> arrivals_;  // by unit
  std::map<std::pair<std::size_t, int>, std::string> subjects_ahead_;
  std::vector<int> resident_;
};

}  // namespace zeropar::detail
