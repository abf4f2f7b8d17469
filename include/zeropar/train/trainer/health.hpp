#pragma once

#include <string>

#include "zeropar/train/trainer/step_record.hpp"

namespace zeropar::detail {

/// Whether any of the data counted towards a loss. The experts' balance loss needs no label.
inline bool data_counts(const Averages& averages) {
  return averages.weight() != 0.0 ||
         (averages.loss() != 0.0F && !averages.statistics().contains("balance"));
}

/// Follows a run's steps, and says when it has failed although no step threw. Every rank gets the
/// same reports, and so the same answer.
class RunHealth {
 public:
  /// The run does the steps after `steps.begin`. Something must count in the first `patience` of
  /// them. One that has `learned` before them need not learn again in the few that may be left.
  RunHealth(Range steps, Index patience, Index max_skipped, bool dynamic_scale, bool learned)
      : steps_(steps),
        patience_(patience),
        max_skipped_(max_skipped),
        dynamic_scale_(dynamic_scale),
        learned_(learned) {}

  /// Whether an update has been applied in which something counted.
  bool learned() const { return learned_; }

  /// Why the run cannot go on or count as done after this step, or nothing.
  std::string fault_after(const StepRecord& record) {
    const StepReport& report = record.report;
    const bool counts = data_counts(report.averages());
    skipped_ = report.skipped() ? skipped_ + 1 : 0;
    counted_ = counted_ || counts;
    learned_ = learned_ || (counts && !report.skipped());
    // A skipped step leaves the weights as they are, so a run of them rarely ends by itself.
    if (dynamic_scale_ ? report.scale_exhausted() : skipped_ >= max_skipped_)
      return not_finite(record);
    const bool in_vain = record.step == steps_.end && !learned_;
    if (!counted_ && (in_vain || record.step - steps_.begin == patience_)) {
      return concat("nothing counted towards the loss in steps ", steps_.begin + 1, " to ",
                    record.step, "; check the data's loss mask and labels");
    }
    if (!in_vain) return {};
    if (!dynamic_scale_) return not_finite(record);
    return concat("no update was applied: every step overflowed, and the loss scale is still at ",
                  double{report.loss_scale()}, "; take more steps, or train in bf16");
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
  bool dynamic_scale_, learned_;
  Index skipped_ = 0;  // in a row
  bool counted_ = false;
};

}  // namespace zeropar::detail
