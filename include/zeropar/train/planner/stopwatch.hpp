#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "zeropar/backend/convert.hpp"
#include "zeropar/backend/cost.hpp"
#include "zeropar/comm/lane.hpp"

namespace zeropar::detail {

/// Times kernels and collectives on all replicas at once, each on a problem that it has grown until
/// it lasts long enough to be timed. Its calls are collective.
template <Backend B>
class Stopwatch {
 public:
  /// It spends about `seconds` on each figure.
  Stopwatch(Rank<B>& rank, double seconds) : rank_(rank), seconds_(seconds) {}

  /// Of the kernels that were last timed.
  const KernelCost& cost() const { return cost_; }

  /// `make(size)` gives the work for a size, which doubles from `first` while that is short. The
  /// result is the slowest member's median for the last size, so all of `group` decide alike.
  template <class Make>
  double time(const Group& group, Index first, Index largest, const Make& make) {
    for (Index size = first;; size *= 2) {
      arrays_.clear();
      const auto work = make(size);
      const auto once = [&] {
        cost_ = {};
        const Clock::time_point start = Clock::now();
        work();
        rank_.stream().synchronize();
        rank_.gather_counts(group, std::chrono::nanoseconds(Clock::now() - start).count(), times_,
                            "a time");
        return 1e-9 * static_cast<double>(*std::max_element(times_.begin(), times_.end()));
      };
      once();
      std::vector<double> times{once()};
      if (times[0] < seconds_ / 8 && size < largest) continue;
      for (double spent = times[0]; spent < seconds_ && times.size() < 99;)
        spent += times.emplace_back(once());
      std::sort(times.begin(), times.end());
      return times[times.size() / 2];
    }
  }

  template <class Make>
  double time(Index first, Index largest, const Make& make) {
    return time(rank_.groups().replicas(), first, largest, make);
  }

  // For `make` and the work that it gives.

  template <class T>
  T* array(Index count) {
    return arrays_.emplace_back(allocate_cleared(rank_, count * bytes_of<T>, Use::buffers))
        .template data<T>();
  }

  /// A GPU multiplies zeros faster than it does real values.
  template <class T>
  T* random_array(Index count) {
    T* values = array<T>(count);
    const Buffer wide = rank_.memory().template allocate<float>(count);
    rank_.stream().run(kernels::Initialize{
        wide.data<float>(), count, 0, {}, 1, arrays_.size(), kernels::Distribution::uniform, 1.0F});
    convert(rank_.stream(), values, dtype_of<T>, wide.data(), DType::fp32, count);
    return values;
  }

  template <class Kernel>
  void run(const Kernel& kernel) {
    const KernelCost cost = kernel.cost();
    cost_.bytes += cost.bytes;
    cost_.operations += cost.operations;
    rank_.stream().run(kernel);
  }

  /// The seconds of the three products of a linear layer.
  template <class T>
  double products() {
    return time(16, 4096, [&](Index n) {
      return [this, n, x = random_array<T>(n * n), w = random_array<T>(2 * n * n),
              y = array<T>(2 * n * n), dx = array<T>(n * n), dw = array<float>(2 * n * n)] {
        run(kernels::Gemm<T, T>{y, x, w, n, 2 * n, n, false, true});
        run(kernels::Gemm<T, T>{dx, y, w, n, n, 2 * n});
        run(kernels::Gemm<T, float>{dw, y, x, 2 * n, n, n, true});
      };
    });
  }

  /// The seconds of an all-gather and a reduce-scatter of one float for each member.
  double link_round(const Group& group) { return exchange(group, 1, 1); }

  /// Bytes per second in each direction, from the same pair on about `most` floats in all.
  double link_bandwidth(const Group& group, Index most) {
    const double seconds = exchange(group, Index{1} << 10, most / group.size());
    return times(2, share_, bytes_of<float>, std::max(1, group.size() - 1)) / seconds;
  }

 private:
  using Clock = std::chrono::steady_clock;

  double exchange(const Group& group, Index first, Index largest) {
    return time(group, first, largest, [&](Index count) {
      share_ = count;
      return [this, &group, count, whole = array<float>(count * group.size()),
              part = array<float>(count)] {
        rank_.communicate(group, {Collective::Kind::all_gather, whole, part, count});
        rank_.communicate(group, {Collective::Kind::reduce_scatter, part, whole, count});
      };
    });
  }

  Rank<B>& rank_;
  double seconds_;
  KernelCost cost_;
  Index share_ = 0;  // each member's floats in the last exchange
  std::vector<Buffer> arrays_;
  std::vector<Index> times_;
};

}  // namespace zeropar::detail
