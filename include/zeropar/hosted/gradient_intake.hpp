#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "zeropar/engine/training_state.hpp"
#include "zeropar/hosted/registry.hpp"

namespace zeropar::detail {

/// Hands the caller's gradients to ZeRO, as a tape hands it the engine's. They may come in any
/// order, or not at all; units are reduced from the last to the first, so all ranks agree.
template <Backend B>
class GradientIntake {
 public:
  GradientIntake(TrainingState<B>& training, const Registry& registry)
      : training_(training),
        rank_(training.rank()),
        storage_(training.state().storage()),
        partition_(training.state().partition()),
        registry_(registry),
        entries_(registry.entries()),
        marks_(entries_.size()),
        missing_(to_size(partition_.units())),
        weight_and_sum_(rank_.memory().template allocate<float>(2, Use::buffers)) {}

  /// The loss is `loss` times *`on_device`, if that is given.
  void begin(float weight, float loss, const float* on_device = nullptr) {
    require(std::isfinite(weight) && weight >= 0.0F,
            "the weight of a micro-batch must be finite and not negative, but is ", weight);
    training_.require_room_for_pass();
    end();
    weighs_ = weight > 0.0F;  // the mean of nothing may be NaN, and so may its gradients
    training_.together([&] {
      const LossTerm term{weight_and_sum_.at(bytes_of<float>), weight_and_sum_, nullptr};
      rank_.stream().run(kernels::Fill{term.weight.data<float>(), 1, weight});
      auto* sum = term.sum.data<float>();
      rank_.stream().run(kernels::Fill{sum, 1, weighs_ ? weight * loss : 0.0F});
      if (weighs_ && on_device != nullptr)
        rank_.stream().run(kernels::Weigh<float, float>{sum, sum, on_device, 1});
      training_.open_step();
      training_.add_pass(Loss(term), weight);
      training_.begin_backward();
    });
    std::fill(missing_.begin(), missing_.end(), 0);
    for (std::size_t e = 0; e < entries_.size(); ++e) {
      marks_[e].ready = marks_[e].due = false;
      marks_[e].sharers = 0;
      if (!entries_[e].record->trainable) continue;
      ++missing_[to_size(entries_[e].record->unit)];
      ++marks_[entries_[e].gradient_owner].sharers;
    }
    for (const ParameterRecord& record : training_.model().parameters()) {
      if (record.trainable) storage_.expect_gradient(record);
    }
    unreduced_ = partition_.units();
    ended_ = false;
  }

  void ready(std::size_t index, const void* gradient) {
    const Registry::Entry& entry = entries_[index];
    const BorrowedParameter& given = entry.given;
    Mark& mark = marks_[index];
    require(entry.record->trainable, given.name, " is frozen, so it takes no gradient");
    require(training_.passes() == 0 || !mark.ready, "the gradient of ", given.name,
            " was marked ready twice; call begin_backward before each micro-batch's");
    require(is_open(), "the gradient of ", given.name, " came outside a backward pass; call ",
            "begin_backward first");
    if (gradient != nullptr && gradient != given.gradient && gradient != mark.checked) {
      const Index count = entry.record->local_shape().elements();
      require_usable(rank_.device(), gradient, count, *given.gradient_dtype, "gradient",
                     given.name);
      registry_.require_apart_from_weights(gradient, count * size_of(*given.gradient_dtype),
                                           given.name);
      mark.checked = gradient;
    }
    mark.ready = true;
    training_.together([&] {
      Mark& owner = marks_[entry.gradient_owner];
      if (gradient != nullptr && gradient == given.gradient) {
        owner.due = true;
      } else if (gradient != nullptr) {
        add(entry, gradient);
      }
      // Tied names that share their gradient's memory count it once, when all have written it.
      if (--owner.sharers == 0) add_if_due(entry.gradient_owner);
      --missing_[to_size(entry.record->unit)];
      while (unreduced_ > 0 && missing_[to_size(unreduced_ - 1)] == 0) reduce(--unreduced_);
      if (unreduced_ == 0) storage_.end_backward();
    });
  }

  /// What has not come counts as zero.
  void end() {
    if (!is_open()) return;
    ended_ = true;
    if (unreduced_ == 0) return;
    training_.together([&] {
      for (std::size_t e = 0; e < entries_.size(); ++e) add_if_due(e);
      while (unreduced_ > 0) reduce(--unreduced_);
      storage_.end_backward();
    });
  }

 private:
  struct Mark {
    bool ready = false;
    // Of the entry that owns registered gradient memory.
    bool due = false;
    int sharers = 0;  // that are not yet ready
    const void* checked = nullptr;
  };

  bool is_open() const { return !ended_ && training_.passes() > 0; }

  void add_if_due(std::size_t owner) {
    if (std::exchange(marks_[owner].due, false))
      add(entries_[owner], entries_[owner].given.gradient);
  }

  void add(const Registry::Entry& entry, const void* gradient) {
    if (!weighs_) return;
    const GradientTarget<float> sum = storage_.gradient(*entry.record);
    visit_dtype(*entry.given.gradient_dtype, [&]<class T>(T) {
      rank_.stream().run(kernels::Weigh<T, float>{
          sum.data, static_cast<const T*>(gradient), &training_.ledger().running()->own_factor,
          entry.record->local_shape().elements(), sum.accumulate});
    });
  }

  void reduce(int unit) {
    for (const Flat* flat : partition_.unit(unit).flats) {
      if (!flat->trainable) continue;
      for (const Flat::Slot& slot : flat->slots) {
        // A rank with no gradient must still take part.
        if (const GradientTarget<float> sum = storage_.gradient(*slot.record); !sum.accumulate)
          rank_.stream().run(kernels::Clear{sum.data, slot.range.size() * bytes_of<float>});
        storage_.gradient_done(*slot.record);
      }
    }
  }

  TrainingState<B>& training_;
  Rank<B>& rank_;
  Storage& storage_;
  const Partition& partition_;
  const Registry& registry_;
  const std::vector<Registry::Entry>& entries_;
  std::vector<Mark> marks_;   // by entry
  std::vector<int> missing_;  // by unit
  Buffer weight_and_sum_;
  int unreduced_ = 0;  // the units from the first on that wait for a gradient, or for a later unit
  bool weighs_ = false;
  bool ended_ = true;
};

}  // namespace zeropar::detail
