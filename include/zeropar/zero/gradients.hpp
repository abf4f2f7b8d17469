#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "zeropar/zero/lane.hpp"
#include "zeropar/zero/partition.hpp"

namespace zeropar::detail {

/// Accumulates fp32 gradients and sums them over dp, bucket by bucket, while backward goes on.
///
/// Stages 0 and 1 accumulate whole gradients and reduce in the last micro-batch. From stage 2 on, a
/// unit's whole gradient exists only from its first write to its reduction, in every micro-batch.
/// Nothing is zeroed in advance: the first write of a parameter overwrites.
template <Backend B, int Stage>
class Gradients {
  static constexpr bool transient = Stage >= 2;

 public:
  Gradients(Rank<B>& rank, const Partition& partition, const ZeroOptions& options)
      : rank_(rank),
        partition_(partition),
        bucket_(options.reduce_bucket.value_or(partition.trainable_elements() / partition.units())),
        limit_(options.reduce_bucket ? partition.trainable_elements()
                                     : Partition::overlap_limit(partition.trainable_elements())),
        lane_(rank, options.overlap && rank.size(Axis::dp) > 1),
        whole_(partition.flats().size()),
        owned_(partition.flats().size()),
        written_(partition.parameters()),
        units_(to_size(partition.units())) {
    for (const Flat& flat : partition.flats()) {
      if (!flat.trainable) continue;
      const Index kept = transient ? flat.owned.size() : flat.size;
      const Buffer buffer = allocate_cleared(rank, kept * bytes_of<float>, Use::gradients);
      owned_[flat.index] = transient ? buffer : buffer.at(flat.owned.begin * bytes_of<float>);
      if constexpr (!transient) whole_[flat.index] = buffer;
    }
  }

  /// The reduced gradient of this rank's owned range, once the last micro-batch has ended.
  Buffer owned(const Flat& flat) const { return owned_[flat.index]; }

  void begin_micro_batch(bool first, bool last) {
    last_ = last;
    if (first) {  // this also forgets a step that an exception cut short
      std::fill(units_.begin(), units_.end(), Progress{});
      queued_.clear();
      queued_elements_ = 0;
    }
    if (first || transient) std::fill(written_.begin(), written_.end(), false);
  }

  void expect(const ParameterRecord& record) { ++progress(record.unit).closures; }

  GradientTarget<float> target(const ParameterRecord& record) {
    const Buffer& whole = whole_[partition_.flat_of(record).index];
    if constexpr (transient) {
      if (!whole) open(record.unit);
    }
    const bool accumulate = written_[to_size(record.index)];
    written_[to_size(record.index)] = true;
    return {whole.data<float>() + partition_.offset_of(record), accumulate};
  }

  void done(const ParameterRecord& record) {
    if (--progress(record.unit).closures > 0) return;
    if (transient ? progress(record.unit).open : last_) enqueue(record.unit);
  }

  void end_micro_batch() {
    for (int unit = 0; last_ && unit < partition_.units(); ++unit) {
      if (!progress(unit).queued_once) finish_idle(unit);
    }
    flush();
    retire();
  }

 private:
  struct Progress {
    int closures = 0;  // recorded by forward and not yet run
    bool open = false;
    bool queued_once = false;
    bool reduced_once = false;
  };

  Progress& progress(int unit) { return units_[to_size(unit)]; }

  template <class Visit>
  void for_trainable_flats(int unit, const Visit& visit) const {
    for (const Flat* flat : partition_.unit(unit).flats) {
      if (flat->trainable) visit(*flat);
    }
  }

  void open(int unit) {
    const Index elements = partition_.unit(unit).trainable_elements;
    if (open_elements_ + elements > limit_) {
      flush();
      retire();
    }
    for_trainable_flats(unit, [&](const Flat& flat) {
      whole_[flat.index] = rank_.memory().template allocate<float>(flat.size, Use::buffers);
    });
    open_elements_ += elements;
    progress(unit).open = true;
  }

  /// A unit that the last micro-batch did not reach must not keep the step before's gradient.
  void finish_idle(int unit) {
    if constexpr (transient) {
      for_trainable_flats(unit,
                          [&](const Flat& flat) { clear(owned(flat), {0, flat.owned.size()}); });
    } else {
      enqueue(unit);
    }
  }

  void clear(const Buffer& buffer, Range range) const {
    if (range.empty()) return;
    rank_.stream().run(
        kernels::Clear{buffer.data<float>() + range.begin, range.size() * bytes_of<float>});
  }

  void enqueue(int unit) {
    // Padding, and parameters that got no gradient.
    for_trainable_flats(unit, [&](const Flat& flat) {
      Index defined = 0;
      for (const Flat::Slot& slot : flat.slots) {
        if (!written_[to_size(slot.record->index)]) continue;
        clear(whole_[flat.index], {defined, slot.range.begin});
        defined = slot.range.end;
      }
      clear(whole_[flat.index], {defined, flat.size});
    });
    progress(unit).queued_once = true;
    queued_.push_back(unit);
    queued_elements_ += partition_.unit(unit).trainable_elements;
    if (queued_elements_ >= bucket_) flush();
  }

  /// Launches the bucket. At most one is in flight when it holds transient memory.
  void flush() {
    if (queued_.empty()) return;
    if constexpr (transient) retire();
    const auto my_cut = [&](const Flat& flat) {
      return whole_[flat.index].data<float>() + flat.owned.begin;
    };
    for (const int unit : queued_) {
      for_trainable_flats(unit, [&](const Flat& flat) {
        float* to = progress(unit).reduced_once ? my_cut(flat) : owned_[flat.index].data<float>();
        lane_.add({Stage == 0 ? Collective::Kind::all_reduce : Collective::Kind::reduce_scatter, to,
                   whole_[flat.index].data(), flat.owned.size(), DType::fp32, flat.name.c_str()});
      });
    }
    lane_.launch();
    for (const int unit : queued_) {
      if (!std::exchange(progress(unit).reduced_once, true)) continue;
      for_trainable_flats(unit, [&](const Flat& flat) {
        auto* sum = owned_[flat.index].data<float>();
        lane_.stream().run(kernels::Add<float>{sum, sum, my_cut(flat), flat.owned.size()});
      });
    }
    if constexpr (transient) in_flight_ = queued_;
    queued_.clear();
    queued_elements_ = 0;
    if (!lane_.overlaps()) retire();
  }

  void retire() {
    lane_.join();
    for (const int unit : in_flight_) {
      for_trainable_flats(unit, [&](const Flat& flat) { whole_[flat.index] = {}; });
      open_elements_ -= partition_.unit(unit).trainable_elements;
      progress(unit).open = false;
    }
    in_flight_.clear();
  }

  Rank<B>& rank_;
  const Partition& partition_;
  Index bucket_, limit_;
  Lane<B> lane_;
  std::vector<Buffer> whole_, owned_;  // by flat
  std::vector<bool> written_;          // by parameter
  std::vector<Progress> units_;
  std::vector<int> queued_, in_flight_;
  Index queued_elements_ = 0;
  Index open_elements_ = 0;
  bool last_ = true;
};

}  // namespace zeropar::detail
