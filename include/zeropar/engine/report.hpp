#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <utility>

#include "zeropar/comm/rank.hpp"
#include "zeropar/engine/averages.hpp"

namespace zeropar {
namespace detail {

struct ReportSlot {
  kernels::StepState state{};
  SharedNames names;
  std::function<void()> fetch;  // waits for the device and fills `state`
  bool fetched = true;

  const kernels::StepState& get() {
    if (!fetched) fetch();
    fetched = true;
    return state;
  }
};

}  // namespace detail

/// The results of one step, which are the same on every rank. The first read waits for the step to
/// finish, so a report that is never read does not block the host. A report stays valid after later
/// steps, and after the engine is destroyed.
class StepReport {
 public:
  explicit StepReport(std::shared_ptr<detail::ReportSlot> slot) : slot_(std::move(slot)) {}

  /// Returns the mean loss over the global batch, or 0 if the batch's total weight is 0.
  float loss() const { return slot_->get().loss; }
  /// The total weight of the loss's first term, such as the number of counted tokens.
  float weight() const { return slot_->get().terms[0].weight; }
  /// Returns the loss and its statistics in a form that can be accumulated over steps.
  Averages averages() const { return {slot_->get(), *slot_->names}; }
  /// Returns the global gradient norm before clipping.
  float grad_norm() const { return slot_->get().gradient_norm; }
  /// Returns the factor by which clipping scaled the gradients. Parameter groups with their own
  /// `clip` have other factors.
  float clip_factor() const { return slot_->get().clip_factors[0]; }
  /// Returns this step's learning rate, even if the update was skipped.
  float lr() const { return slot_->get().learning_rate; }
  /// Returns whether the update was skipped because a gradient was not finite. A skipped step
  /// changes neither the weights nor the optimizer state, and does not advance the schedule.
  bool skipped() const { return slot_->get().skipped != 0; }
  /// Returns the loss scale that this step used. All other figures in the report are unscaled.
  float loss_scale() const { return slot_->get().loss_scale; }
  /// Returns whether the gradients overflowed although the dynamic loss scale was at its minimum.
  /// DeepSpeed would stop the run at this point.
  bool scale_exhausted() const { return slot_->get().scale_exhausted != 0; }

 private:
  std::shared_ptr<detail::ReportSlot> slot_;
};

namespace detail {

/// Copies step states to the host asynchronously, through a small ring buffer in pinned memory. If
/// a report is still unread when its slot is needed again, it is fetched at that point.
template <Backend B>
class Reporter {
 public:
  explicit Reporter(Rank<B>& rank)
      : rank_(rank),
        pinned_(static_cast<kernels::StepState*>(rank.device().allocate_host(ring * bytes))) {
    for (Index i = 0; i < ring; ++i) transfers_.emplace_back(rank.device(), pinned_ + i);
  }
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;

  /// The streams must be idle.
  ~Reporter() {
    for (Transfer& transfer : transfers_) {
      if (!transfer.slot->fetched) transfer.slot->state = *transfer.host;
      transfer.slot->fetched = true;
    }
    rank_.device().release_host(pinned_, ring * bytes);
  }

  StepReport report(const kernels::StepState* on_device, const SharedNames& names) {
    Transfer& transfer = transfers_[to_size(reports_++ % ring)];
    if (transfer.slot.use_count() > 1) {
      transfer.slot->get();
      transfer.renew_slot();
    }
    rank_.stream().download(transfer.host, on_device, bytes);
    rank_.stream().record(transfer.arrived);
    transfer.slot->fetched = false;
    transfer.slot->names = names;
    return StepReport(transfer.slot);
  }

  /// Returns the number of consecutive skipped steps. Call it after each step's report. With a GPU
  /// the host must not wait for the current step, so this reads the oldest report in the ring every
  /// `steps_between_looks` steps, and returns 0 otherwise.
  Index steps_stuck() {
    if constexpr (DryBackend<B>) return 0;
    if (!B::is_host && ++steps_ % steps_between_looks != 0) return 0;
    const Index place = (reports_ - (B::is_host ? 1 : ring)) % ring;
    return transfers_[to_size(place)].slot->get().steps_stuck;
  }

 private:
  static constexpr Index ring = 8;
  static constexpr Index steps_between_looks = 32;
  static constexpr Index bytes = bytes_of<kernels::StepState>;

  struct Transfer {
    Transfer(typename B::Device& device, kernels::StepState* pinned)
        : arrived(device), host(pinned) {
      renew_slot();
    }

    void renew_slot() {
      slot = std::make_shared<ReportSlot>();
      slot->fetch = [this] {
        arrived.synchronize();
        slot->state = *host;
      };
    }

    typename B::Event arrived;
    kernels::StepState* host;
    std::shared_ptr<ReportSlot> slot;
  };

  Rank<B>& rank_;
  kernels::StepState* pinned_;
  std::deque<Transfer> transfers_;
  Index reports_ = 0, steps_ = 0;
};

}  // namespace detail
}  // namespace zeropar
