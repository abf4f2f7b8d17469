#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "zeropar/engine/runner.hpp"

namespace zeropar::detail {

/// A step that runs twice to warm up, is then recorded as a graph, and from there on is replayed.
template <Backend B>
class StepGraph {
 public:
  using LossFunction = typename Runner<B>::LossFunction;

  explicit StepGraph(Runner<B>& runner)
      : rank_(runner.rank()), runner_(runner), inputs_(runner.make_batch()) {
    const char* obstacle = runner.state().offloads() ? "offloading involves the host in every step"
                                                     : rank_.why_not_capturable();
    if (const char* own = runner.model().why_not_capturable()) obstacle = own;
    if (obstacle != nullptr) fail("a step cannot be captured here: ", obstacle);
    runner.keep_gradients_in_place();
  }
  StepGraph(const StepGraph&) = delete;
  StepGraph& operator=(const StepGraph&) = delete;
  ~StepGraph() { rank_.drain(); }

  StepReport step(std::span<const HostField> fields, const LossFunction& loss_of) {
    runner_.together([&] { require_same_shapes(fields); });
    // The second step is the first that prefetches; it leaves the pool as every later one needs it.
    if (warm_steps_ < 2) {
      StepReport report = runner_.step(fields, loss_of);
      ++warm_steps_;
      return report;
    }
    runner_.together([&] {
      // A graph holds dropout's seed, which a checkpoint may have changed.
      if (std::exchange(seed_, runner_.noise_seed()) != runner_.noise_seed() && replay_) {
        rank_.synchronize();
        replay_ = nullptr;
        addresses_.clear();
      }
      if (!replay_) inputs_.release();
      inputs_.stage(fields, runner_.micro_batches(), runner_.model().sequence());
      check(loss_of);
      runner_.rates().before_step();
      if (!replay_) {
        addresses_ = rank_.memory().hold_memory_of([&] { record(loss_of); });
      }
      replay_();
    });
    return runner_.report_step();
  }

 private:
  /// Runs the loss function on shapes only. The host values of its statistics are uploaded for each
  /// replay, but its coefficients are fixed in the graph.
  void check(const LossFunction& loss_of) {
    constexpr Index terms = kernels::max_statistic_terms;
    numbers_.resize(to_size(runner_.micro_batches() * terms));
    bool has_statistics = false;
    for (int micro = 0; micro < runner_.micro_batches(); ++micro) {
      const Loss loss = runner_.check(inputs_, loss_of, micro);
      std::ranges::transform(loss.statistics(), numbers_.begin() + (micro * terms),
                             &StatisticTerm::number);
      has_statistics = has_statistics || !loss.statistics().empty();
      std::array<float, kernels::max_loss_terms> coefficients{};
      std::ranges::transform(loss.terms(), coefficients.begin(), &LossTerm::coefficient);
      require(!replay_ || coefficients == coefficients_,
              "a captured step cannot change the coefficients of its loss; use engine.step for a "
              "loss whose terms are weighted by a schedule");
      coefficients_ = coefficients;
    }
    if (!has_statistics) return;
    const Index bytes = std::ssize(numbers_) * bytes_of<kernels::HostNumber>;
    if (!numbers_on_device_) numbers_on_device_ = rank_.memory().allocate(bytes, Use::buffers);
    rank_.stream().upload(numbers_on_device_.data(), numbers_.data(), bytes);
  }

  void record(const LossFunction& loss_of) {
    runner_.ledger().read_numbers_at(numbers_on_device_.data<kernels::HostNumber>());
    try {
      replay_ = rank_.capture([&] { runner_.train(inputs_, loss_of); });
    } catch (...) {
      runner_.ledger().read_numbers_at(nullptr);
      throw;
    }
    runner_.ledger().read_numbers_at(nullptr);
  }

  void require_same_shapes(std::span<const HostField> fields) {
    if (warm_steps_ == 0) {
      shapes_.clear();
      for (const HostField& field : fields) shapes_.push_back(field.shape);
    }
    require(fields.size() == shapes_.size(), "a captured step takes batches of ", shapes_.size(),
            " fields, but got one of ", fields.size());
    for (std::size_t f = 0; f < fields.size(); ++f) {
      require(fields[f].shape == shapes_[f], "a captured step takes batches of one shape: field ",
              f, " was ", shapes_[f], " and is now ", fields[f].shape,
              "; have all ranks use engine.step for such a batch");
    }
  }

  Rank<B>& rank_;
  Runner<B>& runner_;
  std::vector<Shape> shapes_;
  int warm_steps_ = 0;
  std::uint64_t seed_ = 0;
  StagedBatch<B> inputs_;          // refilled in place, because the graph has their addresses
  std::vector<Buffer> addresses_;  // of the graph's activations, which nothing else may take
  std::vector<kernels::HostNumber> numbers_;  // [micro-batches, max_statistic_terms]
  Buffer numbers_on_device_;
  std::array<float, kernels::max_loss_terms> coefficients_{};
  std::function<void()> replay_;
};

}  // namespace zeropar::detail
