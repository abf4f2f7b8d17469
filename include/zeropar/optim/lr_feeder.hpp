#pragma once

#include <cmath>
#include <cstddef>
#include <utility>

#include "zeropar/comm/rank.hpp"
#include "zeropar/optim/groups.hpp"
#include "zeropar/optim/lr_schedules.hpp"

namespace zeropar::detail {

/// Keeps the coming learning rates on the device. Only the device knows which steps were skipped,
/// so it picks from a table; the host asks how far it got once per `kernels::rate_window` steps.
template <Backend B>
class LrFeeder {
 public:
  LrFeeder(Rank<B>& rank, const kernels::StepState* state)
      : rank_(rank),
        state_(state),
        table_(rank.memory().allocate(bytes_of<kernels::RateTable>, Use::buffers)) {}

  const kernels::RateTable* table() const { return table_.data<kernels::RateTable>(); }

  bool has_schedule() const { return static_cast<bool>(schedule_); }

  void set(float lr) {
    require_finite_nonnegative(lr, "the optimizer", "the learning rate");
    schedule_ = nullptr;
    upload({0, 1, {lr}});
  }

  void set(LrSchedule schedule) {
    schedule_ = std::move(schedule);
    steps_left_ = 0;
  }

  /// The count of updates was changed from outside.
  void restart() { steps_left_ = 0; }

  void before_step() {
    if (schedule_ && steps_left_ == 0) refill();
    --steps_left_;
  }

 private:
  void refill() {
    kernels::RateTable table{};
    rank_.stream().download(&table.first, &state_->applied_updates, bytes_of<Index>);
    rank_.stream().synchronize();
    for (; table.count < kernels::rate_window; ++table.count) {
      const Index updates = table.first + table.count;
      try {
        const auto lr = static_cast<float>(schedule_(updates));
        require(std::isfinite(lr) && lr >= 0.0F, "the rate schedule gives ", lr, " after ", updates,
                " updates, but a rate must be finite and not negative");
        table.rates[table.count] = lr;
      } catch (...) {
        if (table.count == 0) throw;
        break;  // the run may end before it gets there
      }
    }
    upload(table);
    steps_left_ = table.count;
  }

  void upload(const kernels::RateTable& table) {
    rank_.stream().upload(table_.data(), &table, bytes_of<kernels::RateTable>);
  }

  Rank<B>& rank_;
  const kernels::StepState* state_;
  Buffer table_;
  LrSchedule schedule_;
  Index steps_left_ = 0;
};

}  // namespace zeropar::detail
