#pragma once

#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/zero/setup.hpp"
#include "zeropar/zero/visit_order.hpp"

namespace zeropar::detail {

/// Weights at stage 3: a rank keeps its shard, perhaps offloaded, and gathers a unit when an
/// operation asks for it. The units that come next are gathered ahead on the side stream.
template <Backend B>
class GatheredWeights {
 public:
  explicit GatheredWeights(const ZeroSetup<B>& zero)
      : zero_(zero),
        rank_(zero.rank),
        partition_(zero.partition),
        order_(partition_, zero.options),
        now_(rank_, false),
        ahead_(rank_, *zero.options.overlap),
        copies_(partition_.flats().size()) {
    for (const Flat& flat : partition_.flats()) {
      if (!flat.gathered) continue;
      Copies& copies = copies_[flat.index];
      copies.owned = zero.allocate(flat.owned.size(), flat.dtype, Use::parameters,
                                   tier_of(zero.options, Use::parameters));
      if (flat.sharding->secondary.size() > 1)
        copies.secondary = rank_.memory().allocate(secondary_bytes(flat), Use::parameters);
    }
    for (int unit = 0; unit < partition_.units(); ++unit) arrivals_.emplace_back(rank_.device());
  }

  Buffer value(const ParameterRecord& record) {
    if (!order_.is_running(record.unit)) visit(record.unit);
    return copies_[partition_.flat_of(record).index].whole.at(partition_.offset_of(record) *
                                                              size_of(record.dtype));
  }

  Held owned(const Flat& flat) const { return copies_[flat.index].owned; }

  void begin_step(bool training) {
    for (Arrival& arrival : arrivals_) arrival.in_secondary = false;
    order_.begin_step(training);
    release_unwanted();  // what a step left that an exception cut short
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

  static Index secondary_bytes(const Flat& flat) {
    return flat.size / flat.sharding->secondary.size() * size_of(flat.dtype);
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

  /// Ranks that run different layers may gather the same one ahead, so the subject names both.
  const char* subject(const Flat& flat, int running) {
    if (flat.unit == running) return flat.name.c_str();
    std::string& name = subjects_ahead_[{flat.index, running}];
    if (name.empty())
      name = flat.name + ", while running " + partition_.unit(running).gathered[0]->name;
    return name.c_str();
  }

  void gather(int unit, int running) {
    Lane<B>& lane = unit == running ? now_ : ahead_;
    Arrival& arrival = arrivals_[to_size(unit)];
    const Sharding& sharding = *partition_.unit(unit).gathered[0]->sharding;
    const bool nearby = std::exchange(arrival.in_secondary, sharding.secondary.size() > 1);
    const Group& group = nearby ? sharding.secondary : sharding.shards;
    for (const Flat* flat : partition_.unit(unit).gathered) {
      Copies& copies = copies_[flat->index];
      const Index width = size_of(flat->dtype);
      copies.whole = rank_.memory().allocate(flat->size * width, Use::buffers);
      std::byte* mine = nearby ? copies.secondary.data() : copies.owned.at(0);
      if (!nearby && copies.owned.tier != Tier::device) {
        mine = copies.whole.data() + (flat->owned.begin * width);
        zero_.load(mine, copies.owned, flat->owned.size(), lane.follow());
      }
      lane.add({Collective::Kind::all_gather, copies.whole.data(), mine, flat->size / group.size(),
                flat->dtype, subject(*flat, running)});
    }
    lane.launch(group);
    if (arrival.in_secondary && !nearby) keep_secondary(unit, lane);
    resident_.push_back(unit);
    arrival.resident = true;
    arrival.pending = lane.overlaps();
    if (arrival.pending) lane.stream().record(arrival.event);
  }

  void keep_secondary(int unit, Lane<B>& lane) const {
    for (const Flat* flat : partition_.unit(unit).gathered) {
      const Copies& copies = copies_[flat->index];
      const Index bytes = secondary_bytes(*flat);
      lane.stream().run(
          kernels::Copy{copies.secondary.data(),
                        copies.whole.data() + (flat->sharding->secondary.index * bytes), bytes});
    }
  }

  void await(int unit) {
    Arrival& arrival = arrivals_[to_size(unit)];
    if (arrival.pending) rank_.stream().wait(arrival.event);
    arrival.pending = false;
  }

  void release_unwanted() {
    std::erase_if(resident_, [&](int unit) {
      if (order_.is_wanted(unit)) return false;
      await(unit);  // a prefetch that was never used may still be writing
      for (const Flat* flat : partition_.unit(unit).gathered) copies_[flat->index].whole = {};
      arrivals_[to_size(unit)].resident = false;
      return true;
    });
  }

  ZeroSetup<B> zero_;
  Rank<B>& rank_;
  const Partition& partition_;
  VisitOrder order_;
  Lane<B> now_, ahead_;
  std::vector<Copies> copies_;    // by flat
  std::deque<Arrival> arrivals_;  // by unit
  std::map<std::pair<std::size_t, int>, std::string> subjects_ahead_;
  std::vector<int> resident_;
};

}  // namespace zeropar::detail
