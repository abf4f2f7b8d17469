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

/// What a step did, the same on every rank. The first read waits for that step to finish; a report
/// that is never read costs no wait. It stays valid after later steps, and after the engine.
class StepReport {
 public:
  explicit StepReport(std::shared_ptr<detail::ReportSlot> slot) : slot_(std::move(slot)) {}

  /// The mean over the global batch; 0 if nothing in it had any weight.
  float loss() const { return slot_->get().loss; }
  /// The total weight of the loss's first term, such as the number of counted tokens.
  float weight() const { return slot_->get().terms[0].weight; }
  /// The loss and its statistics, in a form that adds up over steps.
  Averages averages() const { return {slot_->get(), *slot_->names}; }
  /// Of all gradients, before clipping.
  float grad_norm() const { return slot_->get().gradient_norm; }
  /// What clipping multiplied the gradients by, except in groups with a clip of their own.
  float clip_factor() const { return slot_->get().clip_factors[0]; }
  /// The rate of this step's update, applied unless it was skipped.
  float lr() const { return slot_->get().learning_rate; }
  /// A gradient was not finite, so weights, moments and the schedule were left alone.
  bool skipped() const { return slot_->get().skipped != 0; }
  /// What this step's loss was multiplied by. No other figure here includes it.
  float loss_scale() const { return slot_->get().loss_scale; }
  /// It overflowed at the minimum of a dynamic scale, where DeepSpeed would stop the run.
  bool scale_exhausted() const { return slot_->get().scale_exhausted != 0; }

 private:
  std::shared_ptr<detail::ReportSlot> slot_;
};

namespace detail {

/// Copies step states to the host without waiting, through a small ring of pinned memory. A report
/// that is still unread when its place comes round again is fetched then, many steps late.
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

  /// To be asked after each step's report. A GPU's host must not wait for that step, so it only
  /// looks now and then, at the oldest report that it has, and otherwise answers 0.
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
