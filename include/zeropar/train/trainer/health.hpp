#pragma once

#include <string>

#include "zeropar/train/trainer/step_record.hpp"

namespace zeropar::detail {

/// Follows a run's steps, and says when it has failed although no step threw. Every rank gets the
/// same reports, and so the same answer.
class RunHealth {
 public:
  /// The run does the steps after `steps.begin`. Something must count in the first `patience` of
  /// them.
  RunHealth(Range steps, Index patience, Index max_skipped, bool dynamic_scale)
      : steps_(steps),
        patience_(patience),
        max_skipped_(max_skipped),
        dynamic_scale_(dynamic_scale) {}

  /// Why the run cannot go on or count as done after this step, or nothing.
  std::string fault_after(const StepRecord& record) {
    const StepReport& report = record.report;
    skipped_ = report.skipped() ? skipped_ + 1 : 0;
    counted_ = counted_ || report.weight() != 0.0F || report.grad_norm() != 0.0F;
    // A resumed run may have only a few steps left, and have learned before them.
    const bool whole_run = steps_.begin == 0 && record.step == steps_.end;
    // A skipped step leaves the weights as they are, so a run of them rarely ends by itself.
    if (dynamic_scale_ ? report.scale_exhausted() : skipped_ >= max_skipped_)
      return not_finite(record);
    if (whole_run && skipped_ == record.step) {
      return dynamic_scale_
                 ? concat(
                       "no update was applied: every step overflowed, and the loss "
                       "scale is still at ",
                       double{report.loss_scale()}, "; take more steps, or train in bf16")
                 : not_finite(record);
    }
    if (!counted_ && (whole_run || record.step - steps_.begin == patience_)) {
      return concat("nothing counted towards the loss in steps ", steps_.begin + 1, " to ",
                    record.step, "; check the data's loss mask and labels");
    }
    return {};
  }

 private:
  std::string not_finite(const StepRecord& record) const {
    const double scale = record.report.loss_scale();
    return concat(
        "the gradients have not been finite since step ", record.step + 1 - skipped_,
        dynamic_scale_ ? concat(", and the loss scale is at its minimum of ", scale) : "",
        "; check the weights and the data, or lower the learning rate",
        scale > 1.0 ? dynamic_scale_ ? " or that minimum" : " or the loss scale" : "",
        dynamic_scale_ || scale > 1.0 ? ", or train in bf16, which has fp32's range" : "");
  }

  Range steps_;
  Index patience_, max_skipped_;
  bool dynamic_scale_;
  Index skipped_ = 0;  // in a row
  bool counted_ = false;
};

}  // namespace zeropar::detail
