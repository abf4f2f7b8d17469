#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "zeropar/zero/reducer.hpp"

namespace zeropar::detail {

/// Accumulates gradients, and reduces them bucket by bucket while the backward pass continues. They
/// are first reduced to their owners in the sharding group, and once per step across the groups.
///
/// Kernels write full gradients in fp32. Stages 0 and 1 keep those buffers, and reduce them in a
/// unit's last backward pass. If the gradients are `Sharded` or kept in 16 bits, the fp32 buffers
/// are transient: in each pass they live from a unit's first write until the unit is finished.
///
/// Nothing is zeroed in advance, because a parameter's first write overwrites. Offloaded shards are
/// on the device only while they change.
template <Backend B, bool Sharded>
class Gradients {
 public:
  explicit Gradients(const ZeroSetup<B>& zero)
      : zero_(zero),
        dtype_(zero.options.gradient_dtype),
        transient_(Sharded || zero.options.gradient_dtype != DType::fp32),
        bucket_(zero.options.reduce_bucket.value_or(zero_.partition.trainable_elements() /
                                                    std::max(1, zero_.partition.units()))),
        limit_(zero.options.reduce_bucket
                   ? zero_.partition.trainable_elements()
                   : Partition::overlap_limit(zero_.partition.trainable_elements())),
        reducer_(zero),
        whole_(zero_.partition.flats().size()),
        kept_(zero_.partition.flats().size()),
        offloaded_(zero_.partition.flats().size()),
        written_(zero_.partition.parameters()),
        units_(to_size(zero_.partition.units())) {
    for (const Flat& flat : zero_.partition.flats()) {
      if (!flat.trainable) continue;
      const Tier tier = tier_of(zero.options, Use::gradients);
      (tier == Tier::device ? kept_ : offloaded_)[flat.index] =
          zero.allocate(kept_size(flat), dtype_, Use::gradients, tier);
      if (!transient_) whole_[flat.index] = kept_[flat.index].buffer;
    }
  }

  /// Returns the reduced gradient of this rank's owned range, after the step has ended. An
  /// offloaded gradient is loaded to the device, unless the caller `overwrites` it, and stays there
  /// until `stow`.
  Held owned(const Flat& flat, bool overwrites = false) {
    Held& kept = kept_[flat.index];
    if (!kept) {
      kept = {zero_.rank.memory().allocate(kept_size(flat) * size_of(dtype_), Use::gradients),
              dtype_};
      if (const Held& away = offloaded_[flat.index]; away && !overwrites)
        zero_.load(kept.at(0), away, flat.owned.size(), zero_.rank.stream());
    }
    return kept.from(Sharded ? 0 : flat.owned.begin);
  }

  /// Returns the same range for reading only, in whichever tier holds it.
  Held stored(const Flat& flat) {
    return offloaded_[flat.index] ? offloaded_[flat.index] : owned(flat);
  }

  void stow() {
    if (!zero_.options.offload_gradients) return;
    for (const Flat& flat : zero_.partition.flats()) {
      if (const Held kept = std::exchange(kept_[flat.index], {}))
        zero_.save(offloaded_[flat.index], kept.at(0), flat.owned.size());
    }
  }

  /// Frees the last step's gradient shards. Each is allocated again when its unit is next reduced.
  void drop() {
    if constexpr (Sharded) {
      for (Held& kept : kept_) kept.buffer = {};
    }
  }

  /// This also forgets a step that an exception cut short.
  void begin_step() {
    for (int unit = 0; unit < zero_.partition.units(); ++unit) {
      if (progress(unit).open) close(unit);
      progress(unit) = {};
    }
    std::fill(written_.begin(), written_.end(), false);
    queued_.clear();
    in_flight_.clear();
    queued_elements_ = 0;
  }

  /// `last` if no later pass of this step belongs to the same pipeline chunk.
  void begin_backward(bool last) { last_ = last; }

  void expect(const ParameterRecord& record) { ++progress(record.unit).closures; }

  GradientTarget<float> target(const ParameterRecord& record) {
    const Buffer& whole = whole_[zero_.partition.flat_of(record).index];
    if (!whole) open(record.unit);
    const bool accumulate = written_[to_size(record.index)];
    written_[to_size(record.index)] = true;
    return {whole.data<float>() + zero_.partition.offset_of(record), accumulate};
  }

  void done(const ParameterRecord& record) {
    if (--progress(record.unit).closures > 0) return;
    const bool complete = last_ && record.chunks.size() == 1;
    if (transient_ ? progress(record.unit).open : complete) finish_pass(record.unit, complete);
  }

  void end_backward() {
    flush();
    if (transient_) retire();
  }

  /// Finishes the units that the last pass did not reach, and those that several chunks share.
  void end_step() {
    if constexpr (Sharded) {
      reductions_.clear();
      for (int unit = 0; unit < zero_.partition.units(); ++unit) {
        if (progress(unit).complete) continue;
        list(unit);
        // A unit that no pass reached must not keep the previous step's gradient.
        for_trainable_flats(unit, [&](const Flat& flat) {
          if (!progress(unit).stored) clear(owned(flat), {0, flat.owned.size()});
        });
      }
      reducer_.across_copies(reductions_);
    } else {
      for (int unit = 0; unit < zero_.partition.units(); ++unit) {
        if (progress(unit).complete) continue;
        if (transient_) open(unit);
        finish_pass(unit, true);
      }
      flush();
    }
    retire();
  }

 private:
  struct Progress {
    int closures = 0;  // of the running pass, that have not yet run
    bool open = false;
    bool stored = false;    // an earlier pass has left its gradient in `kept_`
    bool complete = false;  // it was queued with the whole step's gradient
  };

  Progress& progress(int unit) { return units_[to_size(unit)]; }

  static Index kept_size(const Flat& flat) { return Sharded ? flat.owned.size() : flat.size; }

  template <class Visit>
  void for_trainable_flats(int unit, const Visit& visit) const {
    for (const Flat* flat : zero_.partition.unit(unit).flats) {
      if (flat->trainable) visit(*flat);
    }
  }

  void open(int unit) {
    const Index elements = zero_.partition.unit(unit).trainable_elements;
    if (open_elements_ + elements > limit_) {
      flush();
      retire();
    }
    for_trainable_flats(unit, [&](const Flat& flat) {
      whole_[flat.index] = zero_.rank.memory().template allocate<float>(flat.size, Use::buffers);
      for (const Flat::Slot& slot : flat.slots) written_[to_size(slot.record->index)] = false;
    });
    open_elements_ += elements;
    progress(unit).open = true;
  }

  void close(int unit) {
    for_trainable_flats(unit, [&](const Flat& flat) { whole_[flat.index] = {}; });
    open_elements_ -= zero_.partition.unit(unit).trainable_elements;
    progress(unit).open = false;
  }

  void clear(const Held& array, Range range) const {
    if (range.empty()) return;
    zero_.rank.stream().run(
        kernels::Clear{array.at(range.begin), range.size() * size_of(array.dtype)});
  }

  /// Zeroes the padding, and the parameters that got no gradient.
  void clear_unwritten(const Flat& flat) const {
    const Held whole{whole_[flat.index]};
    Index defined = 0;
    for (const Flat::Slot& slot : flat.slots) {
      if (!written_[to_size(slot.record->index)]) continue;
      clear(whole, {defined, slot.range.begin});
      defined = slot.range.end;
    }
    clear(whole, {defined, flat.size});
  }

  void finish_pass(int unit, bool complete) {
    for_trainable_flats(unit, [&](const Flat& flat) { clear_unwritten(flat); });
    if (!Sharded && transient_) {
      for_trainable_flats(unit, [&](const Flat& flat) {
        const Held& kept = kept_[flat.index];
        auto* sum = whole_[flat.index].data<float>();
        if (progress(unit).stored)
          accumulate(zero_.rank.stream(), sum, kept.at(0), kept.dtype, flat.size);
        if (!complete)
          convert(zero_.rank.stream(), kept.at(0), kept.dtype, sum, DType::fp32, flat.size);
      });
      progress(unit).stored = !complete;
      if (!complete) return close(unit);
    }
    progress(unit).complete = complete;
    queued_.push_back(unit);
    queued_elements_ += zero_.partition.unit(unit).trainable_elements;
    if (queued_elements_ >= bucket_) flush();
  }

  void list(int unit) {
    for_trainable_flats(unit, [&](const Flat& flat) {
      reductions_.push_back({&flat, whole_[flat.index].data<float>(),
                             owned(flat, !progress(unit).stored), progress(unit).stored});
    });
  }

  /// Launches the reduction of the queued units. If a bucket in flight holds temporary memory, it
  /// is awaited first.
  void flush() {
    if (queued_.empty()) return;
    if (transient_ || reducer_.holds_memory()) retire();
    reductions_.clear();
    for (const int unit : queued_) list(unit);
    reducer_.to_owners(reductions_);
    std::erase_if(reductions_,
                  [&](const Reduction& r) { return !progress(r.flat->unit).complete; });
    reducer_.across_copies(reductions_);
    for (const int unit : queued_) progress(unit).stored = true;
    if (transient_) in_flight_ = queued_;
    queued_.clear();
    queued_elements_ = 0;
    if (!reducer_.overlaps()) retire();
  }

  void retire() {
    reducer_.join();
    for (const int unit : in_flight_) close(unit);
    in_flight_.clear();
    stow();
  }

  ZeroSetup<B> zero_;
  DType dtype_;
  bool transient_;
  Index bucket_, limit_;
  Reducer<B> reducer_;
  std::vector<Buffer> whole_;    // by flat
  std::vector<Held> kept_;       // by flat: its owned range if sharded, and else all of it
  std::vector<Held> offloaded_;  // by flat
  std::vector<bool> written_;    // by parameter
  std::vector<Progress> units_;
  std::vector<int> queued_, in_flight_;
  std::vector<Reduction> reductions_;
  Index queued_elements_ = 0;
  Index open_elements_ = 0;
  bool last_ = true;
};

}  // namespace zeropar::detail
