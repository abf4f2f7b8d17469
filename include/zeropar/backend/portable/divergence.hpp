#pragma once

// The KL divergence between two softmaxes whose logits are split on the vocabulary.

#include <cfloat>

#include "zeropar/backend/kernels.hpp"
#include "zeropar/backend/portable/portable.hpp"

namespace zeropar::detail::kernels {

/// Of one row of one shard, after the temperature.
struct PairSummary {
  float student_max, student_sum;  // of exp(logit - max)
  float teacher_max, teacher_sum;
  float gap;  // the sum of exp(teacher - max) * (teacher - student)
};

template <Real T>
struct SummarizePairs : PerRow {
  using Element = T;
  PairSummary* summaries;
  const T* student;
  const T* teacher;
  Index rows, columns;
  float inverse_temperature;

  std::uintptr_t addresses() const { return address_bits(student, teacher); }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const auto s = [&](auto lanes) ZEROPAR_INLINE {
      return lanes.load(student + (row * columns)) * inverse_temperature;
    };
    const auto t = [&](auto lanes) ZEROPAR_INLINE {
      return lanes.load(teacher + (row * columns)) * inverse_temperature;
    };
    // Finite, so that an empty shard adds nothing.
    const float s_max = fmaxf(across.max(s), -FLT_MAX);
    const float t_max = fmaxf(across.max(t), -FLT_MAX);
    const float s_sum =
        across.sum([&](auto lanes) ZEROPAR_INLINE { return exponential(s(lanes) - s_max); });
    const float t_sum =
        across.sum([&](auto lanes) ZEROPAR_INLINE { return exponential(t(lanes) - t_max); });
    const float gap = across.sum([&](auto lanes) ZEROPAR_INLINE {
      return exponential(t(lanes) - t_max) * (t(lanes) - s(lanes));
    });
    if (across.leads()) summaries[row] = {s_max, s_sum, t_max, t_sum, gap};
  }

  KernelCost cost() const { return passes<T>(rows * columns, 2, 3); }
};

struct PairTotals {
  float student, teacher;  // their log-sum-exp
};

/// Joins summaries[shards, rows]. losses[row] = its weight * factor * KL(teacher || student).
struct JoinPairs : PerItem {
  float* losses;
  PairTotals* totals;
  const PairSummary* summaries;
  Index shards;
  Targets targets;
  float factor;

  Index items() const { return targets.rows; }
  ZEROPAR_HOST_DEVICE void operator()(Index row) const {
    PairSummary all{-FLT_MAX, 0.0F, -FLT_MAX, 0.0F, 0.0F};
    for (Index s = 0; s < shards; ++s) {
      all.student_max = fmaxf(all.student_max, summaries[(s * targets.rows) + row].student_max);
      all.teacher_max = fmaxf(all.teacher_max, summaries[(s * targets.rows) + row].teacher_max);
    }
    for (Index s = 0; s < shards; ++s) {
      const PairSummary part = summaries[(s * targets.rows) + row];
      const float fade = expf(part.teacher_max - all.teacher_max);
      all.student_sum += part.student_sum * expf(part.student_max - all.student_max);
      all.teacher_sum += part.teacher_sum * fade;
      all.gap += part.gap * fade;
    }
    totals[row] = {all.student_max + logf(all.student_sum),
                   all.teacher_max + logf(all.teacher_sum)};
    const float divergence = (all.gap / all.teacher_sum) + (all.student_max - all.teacher_max) +
                             logf(all.student_sum / all.teacher_sum);
    const float weight = targets.weight(row);
    losses[row] = weight == 0.0F ? 0.0F : weight * factor * divergence;
  }

  KernelCost cost() const { return passes<PairSummary>(items(), shards); }
};

/// dstudent = (its softmax - the teacher's) * temperature * weight * *seed
template <Real T>
struct DivergenceBackward : PerRow {
  using Element = T;
  T* dstudent;
  const T* student;
  const T* teacher;
  const PairTotals* totals;
  const float* seed;
  Targets targets;
  Index rows, columns;
  float inverse_temperature;

  std::uintptr_t addresses() const { return address_bits(dstudent, student, teacher); }

  template <class Across>
  ZEROPAR_MATH void operator()(Index row, const Across& across) const {
    const Index start = row * columns;
    const float scale = targets.weight(row) * *seed / inverse_temperature;
    const PairTotals total = totals[row];
    across.each([&](auto lanes) ZEROPAR_INLINE {
      decltype(lanes.load(student)) slope;
      if (scale != 0.0F) {
        slope = exponential((lanes.load(student + start) * inverse_temperature) - total.student) -
                exponential((lanes.load(teacher + start) * inverse_temperature) - total.teacher);
      }
      lanes.store(dstudent + start, slope * scale);
    });
  }

  KernelCost cost() const { return passes<T>(rows * columns, 3, 2); }
};

}  // namespace zeropar::detail::kernels
