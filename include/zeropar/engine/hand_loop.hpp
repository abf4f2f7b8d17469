#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "zeropar/engine/runner.hpp"

namespace zeropar::detail {

/// Implements `Engine::forward`, `backward` and `step()`, for a loop that the user writes.
template <Backend B>
class HandLoop {
 public:
  explicit HandLoop(Runner<B>& runner)
      : runner_(runner), training_(runner), batch_(runner.make_batch()) {
    require(runner.rank().size(Axis::pp) == 1,
            "a pipeline interleaves its passes by its schedule, so they cannot be called one by "
            "one; use step(batch, loss)");
  }

  void forward(std::span<const HostField> fields, const typename Runner<B>::LossFunction& loss_of) {
    require(!awaits_backward(), "forward was called twice; call backward in between");
    runner_.require_started();
    training_.require_room_for_pass();
    guarded([&] {
      training_.open_step();
      batch_.stage(with_own_ids(fields), 1, training_.model().sequence());
      Context<B>& context = runner_.context();
      context.noise().begin_step(batch_.rows());
      context.begin_forward(Pass::train, 0, &tape_);
      const auto first_draw = static_cast<std::uint32_t>(training_.passes()) * draws_per_pass;
      const Loss loss = runner_.call(loss_of, batch_, 0, true, first_draw);
      training_.add_pass(loss);
      training_.ledger().seed(loss, context, training_.step_state());
    });
    awaits_backward_ = true;
  }

  void backward() {
    require(awaits_backward(), "backward needs a forward pass before it");
    awaits_backward_ = false;
    guarded([&] {
      Storage& storage = training_.state().storage();
      runner_.context().begin_backward(0, tape_);
      training_.begin_backward();
      tape_.run_backward(storage, false);
      storage.end_backward();
    });
    batch_.release();
  }

  StepReport step() {
    require(!awaits_backward(), "step was called right after forward; call backward in between");
    return training_.close_step();
  }

 private:
  /// Samples are numbered from 0 in every micro-batch here. To get different dropout masks, each
  /// pass therefore uses its own range of draw numbers.
  static constexpr std::uint32_t draws_per_pass = 1U << 16;

  bool awaits_backward() const { return awaits_backward_ && training_.passes() > 0; }

  template <class Work>
  void guarded(const Work& work) {
    try {
      training_.together(work);
    } catch (...) {
      tape_.clear();
      batch_.release();
      throw;
    }
  }

  /// Copies the ids. A recomputed layer checks them on the host during the backward pass, when the
  /// caller's batch may be gone.
  std::span<const HostField> with_own_ids(std::span<const HostField> fields) {
    fields_.assign(fields.begin(), fields.end());
    ids_.resize(fields.size());
    for (std::size_t f = 0; f < fields.size(); ++f) {
      if (fields[f].floating) continue;
      const auto* first = static_cast<const Token*>(fields[f].data);
      ids_[f].assign(first, first + fields[f].shape.elements());
      fields_[f].data = ids_[f].data();
    }
    return fields_;
  }

  Runner<B>& runner_;
  TrainingState<B>& training_;
  StagedBatch<B> batch_;
  Tape tape_;
  std::vector<HostField> fields_;
  std::vector<std::vector<Token>> ids_;
  bool awaits_backward_ = false;
};

}  // namespace zeropar::detail
