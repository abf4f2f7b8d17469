#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "zeropar/optim/groups.hpp"
#include "zeropar/zero/sharded_state.hpp"

namespace zeropar::detail {

/// Computes the gradient norm, counting each element once however it is replicated.
template <Backend B>
class GradientNorm {
 public:
  GradientNorm(ShardedState<B>& state, const Grouping& grouping, float order)
      : zero_(state.setup()), storage_(state.storage()), order_(order) {
    if (order > 2.0F && is_sum()) units_ = zero_.rank.memory().allocate(set_bytes, Use::buffers);
    const auto& flats = state.partition().flats();
    any_split_ = std::any_of(flats.begin(), flats.end(),
                             [](const Flat& f) { return f.trainable && f.split; });
    const bool counts_replicated = !any_split_ || zero_.rank.index(Axis::tp) == 0;
    for (const Flat& flat : flats) {
      if (flat.trainable && (flat.split || counts_replicated) &&
          flat.first().stages.front() == zero_.rank.index(Axis::pp)) {
        add_runs(flat, state.partition(), grouping);
      }
    }
  }

  /// Whether the caller must still sum the parts over the replicas and the stages.
  bool is_sum() const { return std::isfinite(order_); }

  /// Returns the divisors that keep high powers within fp32, for `kernels::PlanUpdate`.
  const float* units() const { return units_.data<float>(); }

  void measure(kernels::StepTotals* totals, const kernels::StepState* step) const {
    float* parts = &totals->norm_parts[0];
    if (!is_sum()) return find_largest(parts, step);
    if (units_) {  // a high power stays within fp32 only if it is of a fraction of the largest
      zero_.rank.stream().run(kernels::Clear{units_.data(), set_bytes});
      find_largest(units_.data<float>(), step);
      zero_.rank.stream().run(kernels::ChooseNormUnits{{}, units_.data<float>(), step});
    }
    add_parts(parts, order_, step, units());
    if (!any_split_) return;
    zero_.rank.communicate(Axis::tp, {Collective::Kind::all_reduce, parts, parts,
                                      kernels::max_clip_sets, DType::fp32, subject});
  }

 private:
  static constexpr const char* subject = "the gradient norm";

  static constexpr Index set_bytes = kernels::max_clip_sets * bytes_of<float>;

  /// A range of adjacent parameters in one clip set, including the zero padding between them.
  struct Run {
    const Flat* flat;
    Range range;  // within the owned range
    int clip_set;
  };

  void add_runs(const Flat& flat, const Partition& partition, const Grouping& grouping) {
    for (const Flat::Slot& slot : flat.slots) {
      const Range range = partition.owned_piece(*slot.record).counted();
      if (range.empty()) continue;
      const int clip_set = grouping.rates_for(*slot.record).clip_set;
      if (runs_.empty() || runs_.back().flat != &flat || runs_.back().clip_set != clip_set) {
        runs_.push_back({&flat, range, clip_set});
      }
      runs_.back().range.end = range.end;
    }
  }

  void add_parts(float* parts, float order, const kernels::StepState* step,
                 const float* units) const {
    for (const Run& run : runs_) {
      const Held gradients = zero_.on_device(
          storage_.stored_gradients(*run.flat).from(run.range.begin), run.range.size());
      visit_dtype(gradients.dtype, [&]<class T>(T) {
        const T* x = gradients.buffer.data<T>();
        float* part = parts + run.clip_set;
        if (order == 2.0F) {
          zero_.rank.stream().run(kernels::SquaredDistance<T>{part, x, nullptr, run.range.size()});
        } else {
          const float* divisor = units != nullptr ? units + run.clip_set : &step->next_loss_scale;
          zero_.rank.stream().run(kernels::NormPart<T>{part, x, run.range.size(), order, divisor});
        }
      });
    }
  }

  void find_largest(float* parts, const kernels::StepState* step) const {
    add_parts(parts, std::numeric_limits<float>::infinity(), step, nullptr);
    take_largest(zero_.rank.groups().along(Axis::tp), parts);
    take_largest(zero_.rank.groups().replicas(), parts);
    take_largest(zero_.rank.groups().along(Axis::pp), parts);
  }

  void take_largest(const Group& group, float* parts) const {
    if (group.size() == 1) return;
    const Buffer all = zero_.rank.memory().template allocate<float>(
        Index{group.size()} * kernels::max_clip_sets, Use::buffers);
    zero_.rank.communicate(group, {Collective::Kind::all_gather, all.data(), parts,
                                   kernels::max_clip_sets, DType::fp32, subject});
    zero_.rank.stream().run(kernels::LargestParts{{}, parts, all.data<float>(), group.size()});
  }

  ZeroSetup<B> zero_;
  Storage& storage_;
  float order_;
  bool any_split_;
  std::vector<Run> runs_;
  Buffer units_;
};

}  // namespace zeropar::detail
