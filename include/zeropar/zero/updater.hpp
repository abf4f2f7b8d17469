#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "zeropar/backend/loss_scale.hpp"
#include "zeropar/zero/gradient_norm.hpp"
#include "zeropar/zero/update_driver.hpp"

namespace zeropar::detail {

struct UpdateSettings {
  float clip;
  float clip_order;
  LossScale loss_scale;
};

/// Turns reduced gradients into new weights. It computes the norm, decides whether to skip the
/// step, clips, and updates the owned ranges. Every decision is made on the device.
template <Backend B>
class Updater {
 public:
  /// Collective over the whole job. The streams must be idle.
  Updater(ShardedState<B>& state, const std::deque<ParameterRecord>& parameters,
          const UpdateRule<B>& rule, const UpdateSettings& settings)
      : rank_(state.setup().rank),
        state_(state),
        plan_(state, rule),
        driver_(plan_),
        norm_(state, rule.grouping, settings.clip_order),
        decision_{{},           nullptr,    nullptr,
                  nullptr,      {},         settings.clip_order,
                  rule.beta1,   rule.beta2, settings.loss_scale,
                  norm_.units()} {
    const std::vector<float> limits = rule.grouping.clip_limits(settings.clip);
    std::copy(limits.begin(), limits.end(), &decision_.limits[0]);
    rank_.synchronize();
    for (const ParameterRecord& record : parameters) {
      if (record.trainable) rank_.groups().on_stages(record.stages);
    }
  }

  const UpdatePlan<B>& plan() const { return plan_; }

  /// Multiplies the reduced gradients by a number on the device.
  void correct(const float* factor) const {
    for (const auto& shard : plan_.shards()) {
      const Held gradients = state_.storage().owned_gradients(*shard.flat);
      visit_dtype(gradients.dtype, [&]<class T>(T) {
        T* values = gradients.buffer.data<T>();
        rank_.stream().run(kernels::Weigh<T, T>{values, values, factor, shard.flat->owned.size()});
      });
      state_.storage().stow_gradients();
    }
  }

  /// Completes the gradients, and puts this rank's part of their norms into `totals`. Returns
  /// whether the caller must still sum those over the replicas and the stages.
  bool measure(kernels::StepTotals* totals, const kernels::StepState* step) {
    sum_fanned_out_gradients();
    sum_tied_gradients();
    state_.storage().stow_gradients();
    norm_.measure(totals, step);
    return norm_.is_sum();
  }

  void update(kernels::StepState* step, const kernels::StepTotals* totals,
              const kernels::RateTable* rates) {
    decision_.state = step;
    decision_.totals = totals;
    decision_.rates = rates;
    rank_.stream().run(decision_);
    state_.update_whole([&] { driver_.run(step); });
    state_.storage().await_published();
  }

 private:
  Collective sum_of(const Flat& flat, Range range, const std::string& subject) const {
    const Held gradients = state_.storage().owned_gradients(flat);
    return {Collective::Kind::all_reduce,
            gradients.at(range.begin),
            gradients.at(range.begin),
            range.size(),
            gradients.dtype,
            subject.c_str()};
  }

  void sum_fanned_out_gradients() {
    calls_.clear();
    if (rank_.size(Axis::tp) == 1) return;
    for (const auto& shard : plan_.shards()) {
      for (const Flat::Slot& slot : shard.flat->slots) {
        if (slot.record->placement(Axis::tp) != Fanout::placement) continue;
        const OwnedPiece piece = state_.partition().owned_piece(*slot.record);
        if (piece.local.empty()) continue;
        calls_.push_back(sum_of(piece.flat, {piece.offset, piece.offset + piece.local.size()},
                                slot.record->name));
      }
    }
    rank_.communicate(rank_.groups().along(Axis::tp), calls_, rank_.stream());
  }

  /// Sums a tied parameter's gradients over the stages that hold a copy. They all get identical
  /// bits, so their weights stay equal.
  void sum_tied_gradients() {
    for (const auto& shard : plan_.shards()) {
      const Flat& flat = *shard.flat;
      if (flat.first().stages.size() == 1) continue;
      rank_.communicate(rank_.groups().on_stages(flat.first().stages),
                        sum_of(flat, {0, flat.owned.size()}, flat.name));
    }
  }

  Rank<B>& rank_;
  ShardedState<B>& state_;
  UpdatePlan<B> plan_;
  UpdateDriver<B> driver_;
  GradientNorm<B> norm_;
  kernels::PlanUpdate decision_;
  std::vector<Collective> calls_;
};

}  // namespace zeropar::detail
