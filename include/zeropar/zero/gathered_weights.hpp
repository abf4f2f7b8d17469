#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "zeropar/zero/lane.hpp"
#include "zeropar/zero/partition.hpp"

namespace zeropar::detail {

/// Weights at stage 3: a rank keeps its cut, and gathers a unit when an operation first asks for
/// it.
///
/// The order in which a micro-batch visits units, forward and then backward, is remembered. While
/// the next one follows that order, the coming units are gathered ahead on the side stream.
template <Backend B>
class GatheredWeights {
 public:
  GatheredWeights(Rank<B>& rank, const Partition& partition, DType dtype,
                  const ZeroOptions& options)
      : rank_(rank),
        partition_(partition),
        dtype_(dtype),
        prefetch_(options.prefetch.value_or(ceil_div(partition.elements(), partition.units()))),
        limit_(options.prefetch ? partition.elements()
                                : Partition::overlap_limit(partition.elements())),
        now_(rank, false),
        ahead_(rank, options.overlap),
        gathered_(partition.flats().size()) {
    for (const Flat& flat : partition.flats()) {
      cuts_.push_back(allocate_cleared(rank, flat.cut.size() * size_of(dtype), Use::parameters));
    }
    for (int unit = 0; unit < partition.units(); ++unit) arrivals_.emplace_back(rank.device());
  }

  Buffer value(const ParameterRecord& record) {
    if (visits_.empty() || visits_.back() != record.unit) visit(record.unit);
    return gathered_[partition_.flat_of(record).index].at(partition_.offset_of(record) *
                                                          size_of(dtype_));
  }

  Buffer owned(const Flat& flat) const { return cuts_[flat.index]; }
  void publish(const Flat& /*flat*/) {}
  void await_published() {}

  void begin_pass(bool training) {
    expected_ = &orders_[training ? 1 : 0];
    visits_.clear();
    as_expected_ = true;
  }

  void end_pass() {
    wanted_.clear();
    release_unwanted();
    *expected_ = visits_;
  }

 private:
  struct Arrival {
    explicit Arrival(typename B::Device& device) : event(device) {}

    typename B::Event event;
    bool pending = false;  // the compute stream has not yet waited for it
  };

  static bool contains(const std::vector<int>& units, int unit) {
    return std::find(units.begin(), units.end(), unit) != units.end();
  }

  void visit(int unit) {
    const std::size_t position = visits_.size();
    as_expected_ = as_expected_ && position < expected_->size() && (*expected_)[position] == unit;
    visits_.push_back(unit);

    wanted_.assign(1, unit);
    Index ahead = 0;
    for (std::size_t next = position + 1;
         as_expected_ && next < expected_->size() && ahead < prefetch_; ++next) {
      const int coming = (*expected_)[next];
      if (contains(wanted_, coming)) continue;
      ahead += partition_.unit(coming).elements;
      if (partition_.unit(unit).elements + ahead > limit_) break;
      wanted_.push_back(coming);
    }
    release_unwanted();
    for (const int wanted : wanted_) {
      if (!contains(resident_, wanted)) gather(wanted, wanted == unit ? now_ : ahead_);
    }
    await(unit);
  }

  void gather(int unit, Lane<B>& lane) {
    for (const Flat* flat : partition_.unit(unit).flats) {
      Buffer& whole = gathered_[flat->index];
      whole = rank_.memory().allocate(flat->size * size_of(dtype_), Use::buffers);
      lane.add({Collective::Kind::all_gather, whole.data(), cuts_[flat->index].data(),
                flat->cut.size(), dtype_, flat->name.c_str()});
    }
    resident_.push_back(unit);
    lane.launch();
    Arrival& arrival = arrivals_[to_size(unit)];
    arrival.pending = lane.overlaps();
    if (arrival.pending) lane.stream().record(arrival.event);
  }

  void await(int unit) {
    Arrival& arrival = arrivals_[to_size(unit)];
    if (arrival.pending) rank_.stream().wait(arrival.event);
    arrival.pending = false;
  }

  void release_unwanted() {
    std::erase_if(resident_, [&](int unit) {
      if (contains(wanted_, unit)) return false;
      await(unit);  // a prefetch that was never used may still be writing
      for (const Flat* flat : partition_.unit(unit).flats) gathered_[flat->index] = {};
      return true;
    });
  }

  Rank<B>& rank_;
  const Partition& partition_;
  DType dtype_;
  Index prefetch_, limit_;
  Lane<B> now_, ahead_;
  std::vector<Buffer> cuts_, gathered_;  // by flat
  std::deque<Arrival> arrivals_;         // by unit
  std::vector<int> resident_, wanted_, visits_;
  std::array<std::vector<int>, 2> orders_;  // of the last evaluation and the last training pass
  std::vector<int>* expected_ = orders_.data();
  bool as_expected_ = false;
};

}  // namespace zeropar::detail
