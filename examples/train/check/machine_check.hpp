#pragma once

#include <algorithm>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../job.hpp"
#include "collective_trials.hpp"
#include "kernel_trials.hpp"
#include "zeropar/comm/launch.hpp"
#include "zeropar/core/version.hpp"
#include "zeropar/train/planner/stopwatch.hpp"

namespace train::check {

using zp::detail::concat;

/// One rank's part of `train --check`. All calls are collective, and all ranks learn every verdict.
template <zp::Backend B>
class MachineCheck {
 public:
  explicit MachineCheck(zp::Rank<B>& rank) : rank_(rank), table_(rank.index() == 0) {}

  zp::Rank<B>& rank() { return rank_; }
  void state(const std::string& name, const std::string& value) const { table_.state(name, value); }

  /// The row shows the first rank's fault, or else the first rank's `value`.
  void test(const std::string& name, const std::string& fault, const std::string& value) {
    const std::string placed = concat("on rank ", rank_.index(), ": ", fault);
    table_.test(name, rank_.first_text(fault.empty() ? "" : placed, "a check's result"), value);
  }

  void test_kernels(const std::vector<Trial>& reference, const JobsKernels& kernels) {
    const std::vector<Trial> trials = try_kernels(rank_.stream(), rank_.memory(), kernels);
    std::set<std::string_view> shown;
    for (const Trial& first : trials) {
      if (!shown.insert(first.family).second) continue;
      Verdict worst;
      for (std::size_t t = 0; t < trials.size() && worst.fault.empty(); ++t) {
        if (std::string_view(trials[t].family) != first.family) continue;
        const Verdict verdict = judge(trials[t], reference[t]);
        worst = {std::max(worst.share, verdict.share), verdict.fault};
      }
      test(concat("Kernels: ", first.family), worst.fault,
           concat(static_cast<int>(100 * worst.share), "% of the allowed difference"));
    }
  }

  void measure_products() {
    zp::detail::Stopwatch<B> watch(rank_, seconds_per_figure);
    const auto measure = [&]<class T>(T) {
      const double seconds = watch.template products<T>();
      state(concat("Matrix products in ", zp::dtype_of<T>),
            rounded(1e-12 * slowest(watch.cost().operations / seconds)) + " TFLOP/s");
    };
    measure(zp::BFloat16{});
    measure(float{});
  }

  void test_links() {
    const zp::Mesh& mesh = rank_.mesh();
    if (mesh.size() == 1)
      state("Collectives", "not tested on one rank; name the ranks with --mesh");
    for (const zp::Axis axis : zp::detail::all_axes)
      test_group(to_string(axis), rank_.groups().along(axis));
    if (mesh.dp > 1 && mesh.cp > 1) test_group("dp and cp", rank_.groups().replicas());
    if (mesh.ep < mesh.dp) test_group("ep", rank_.groups().experts());
  }

  void finish() const { table_.finish(); }

 private:
  static constexpr double seconds_per_figure = 0.3;

  void test_group(const std::string& name, const zp::Group& group) {
    if (group.size() == 1) return;
    for (const Kind kind : collective_kinds) {
      std::string fault;
      for (const std::string& found : {try_collective<float>(rank_, {kind, group}),
                                       try_collective<zp::BFloat16>(rank_, {kind, group}),
                                       try_collective<zp::Float16>(rank_, {kind, group})}) {
        if (fault.empty()) fault = found;
      }
      test(concat(name, ": ", kind == Kind::send ? "send and receive" : to_string(kind)), fault,
           concat("exact on ", group.size(), " ranks"));
    }
    zp::detail::Stopwatch<B> watch(rank_, seconds_per_figure);
    const double bandwidth = watch.link_bandwidth(group, Index{1} << (B::is_host ? 24 : 26));
    state(concat(name, ": link bandwidth"), rounded(1e-9 * slowest(bandwidth)) + " GB/s");
  }

  /// The least of all ranks' rates.
  double slowest(double rate) {
    auto least = static_cast<Index>(rate);
    std::vector<Index> all;
    for (const zp::Axis axis : zp::detail::all_axes) {
      rank_.gather_counts(rank_.groups().along(axis), least, all, "a rate");
      least = std::ranges::min(all);
    }
    return static_cast<double>(least);
  }

  zp::Rank<B>& rank_;
  Table table_;
};

/// The rows that only one back end has.
template <zp::Backend B>
struct OwnRows {
  std::function<void(MachineCheck<B>&)> versions;
  /// Before any other kernel has run.
  std::function<void(MachineCheck<B>&)> paths = [](MachineCheck<B>&) {};
};

inline JobsKernels kernels_of(const Job& job) {
  // Unless cuDNN is demanded, it matters whether the sequence ends within one of its tiles.
  const Index partial =
      job.flags.machine.attention == zp::AttentionKernels::cudnn ? 0 : job.flags.seq % 128;
  const auto of_model = [&](const auto& config) {
    return JobsKernels{job.settings.products,
                       job.model.head_size,
                       256 + partial,
                       config.end_of_document.has_value(),
                       config.attention_dropout > 0.0F,
                       job.settings.options.fp8};
  };
  return std::visit(of_model, job.model.config);
}

template <zp::Backend B>
void check_machine(const Job& job, const OwnRows<B>& own) {
  const JobsKernels kernels = kernels_of(job);
  const std::vector<Trial> reference = reference_trials(kernels);
  zp::LaunchOptions options = launch_options(job.flags);
  // The trials include problems that cuDNN never takes, so a demand for it is judged afterwards.
  if (options.attention == zp::AttentionKernels::cudnn)
    options.attention = zp::AttentionKernels::automatic;
  zp::launch<B>(job.settings.mesh, options, [&](zp::Rank<B>& rank) {
    MachineCheck<B> check(rank);
    check.state("zeropar", concat(ZEROPAR_VERSION_MAJOR, '.', ZEROPAR_VERSION_MINOR, '.',
                                  ZEROPAR_VERSION_PATCH));
    check.state("Device of rank 0", rank.device().describe());
    own.versions(check);
    check.state("Mesh", concat(rank.mesh()));
    if (rank.mesh().size() > 1) check.state("Transport", rank.describe_transport());
    own.paths(check);
    check.test_kernels(reference, kernels);
    check.measure_products();
    check.test_links();
    check.finish();
  });
}

}  // namespace train::check
