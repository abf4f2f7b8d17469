#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <vector>

#include "zeropar/backend/cpu/courtesy.hpp"
#include "zeropar/backend/cpu/vec.hpp"
#include "zeropar/core/unit_settings.hpp"

namespace zeropar::detail::cpu {

/// Aligned memory that grows during warm-up and is then reused. Growing drops the contents.
class Scratch {
 public:
  template <class T = float>
  T* reserve(Index count) {
    if (const Index bytes = count * bytes_of<T>; bytes > bytes_) {
      data_.reset(::operator new(to_size(bytes), alignment));
      bytes_ = bytes;
    }
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t alignment{256};
  struct Delete {
    void operator()(void* data) const { ::operator delete(data, alignment); }
  };

  std::unique_ptr<void, Delete> data_;
  Index bytes_ = 0;
};

#ifdef _OPENMP
inline constexpr bool has_openmp = true;
#else
inline constexpr bool has_openmp = false;
#endif

class Courtesy;
class OneDnn;

/// The threads and the working memory that run one stream's kernels.
///
/// Kernels cut their work into tasks by size alone and combine partial results in task order, so
/// the number of threads does not change their bits.
class Workers {
 public:
  /// Elements in one task of an element-wise kernel.
  static constexpr Index grain = 1 << 14;

  Workers(int threads, Isa isa) : threads_(threads), isa_(isa) {
    depend_on(every_unit_or_none_must_have_openmp);
#ifdef _OPENMP
    if (threads > 1) courtesy_ = std::make_shared<Courtesy>(threads);
#endif
  }

  int threads() const { return threads_; }
  Isa isa() const { return isa_; }

  /// Calls `task(index, scratch)` for each index below `tasks`, with `floats` of scratch.
  template <class Task>
  void parallel_for(Index tasks, Index floats, const Task& task) {
    const Index stride = round_up(floats, 64);
    float* scratch = per_thread_.reserve(stride * threads_);
    const auto call = [](const void* erased, Index index, float* memory) {
      (*static_cast<const Task*>(erased))(index, memory);
    };
    deal(tasks, call, &task, scratch, stride);
  }

  /// Calls `body(set, range)`, vectorized, for each piece of `count` items cut every `piece`.
  template <class Body>
  void for_ranges(Index count, Index piece, const Body& body) {
    parallel_for(ceil_div(count, piece), 0, [&](Index task, float*) {
      const Range range{task * piece, std::min(count, (task + 1) * piece)};
      vectorized(isa_, [&](auto set) ZEROPAR_INLINE { body(set, range); });
    });
  }

  /// Calls `body(lanes)` for each register's worth of `count` elements.
  template <class Body>
  void for_elements(Index count, const Body& body) {
    for_ranges(count, grain, [&](auto set, Range range) ZEROPAR_INLINE {
      const Body local = body;  // a copy that stores cannot alias, so it stays in registers
      for_lanes(set, range, local);
    });
  }

  /// Calls `body(set, row)` for each row.
  template <class Body>
  void for_rows(Index rows, Index columns, const Body& body) {
    const Index piece = ceil_div(grain, std::max<Index>(columns, 1));
    for_ranges(rows, piece, [&](auto set, Range range) ZEROPAR_INLINE {
      const Body local = body;
      for (Index row = range.begin; row < range.end; ++row) local(set, row);
    });
  }

  /// For partial results that outlive the tasks which wrote them.
  Scratch& shared() { return shared_; }
  /// For the operands of an 8-bit product, which then uses `shared` itself.
  Scratch& widened() { return widened_; }

  /// Created by the first product that oneDNN runs.
  std::shared_ptr<OneDnn>& onednn() { return onednn_; }

 private:
  using Call = void (*)(const void*, Index, float*);

  void deal(Index tasks, Call call, const void* task, float* scratch,
            [[maybe_unused]] Index stride) const {
    depend_on(every_unit_or_none_must_have_openmp);
#ifdef _OPENMP
    if (threads_ > 1 && tasks > 1) {
      if (courtesy_) courtesy_->look();
#pragma omp parallel for num_threads(threads_) schedule(guided)
      for (Index i = 0; i < tasks; ++i) call(task, i, scratch + (omp_get_thread_num() * stride));
      return;
    }
#endif
    for (Index i = 0; i < tasks; ++i) call(task, i, scratch);
  }

  int threads_;
  Isa isa_;
  Scratch per_thread_;
  Scratch shared_, widened_;
  std::shared_ptr<OneDnn> onednn_;
  std::shared_ptr<Courtesy> courtesy_;
};

}  // namespace zeropar::detail::cpu
