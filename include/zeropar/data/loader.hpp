#pragma once

#include <concepts>
#include <cstdint>
#include <future>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "zeropar/data/collate.hpp"
#include "zeropar/data/sample_order.hpp"

namespace zeropar {

/// Samples of any type, by index. Ranks that are threads read it at the same time. An optional
/// `identity()` returns text that changes when the data does.
template <class Data>
concept Dataset = requires(const Data& data) {
  { data.size() } -> std::convertible_to<Index>;
  data[0];
};

/// For a `DataLoader`. `global_batch` has no default.
struct LoaderOptions {
  /// Samples per step, over all data-parallel ranks and micro-batches.
  Index global_batch = 0;
  /// Each epoch is shuffled anew, in an order that depends on nothing else.
  std::optional<std::uint64_t> shuffle_seed{};
  LastBatch last_batch = LastBatch::keep;
  /// The next batch is read on another thread, during the step.
  bool prefetch = true;
  /// Every rank collates the global batch and keeps its rows, rather than read only those. Then
  /// what `collate` derives from a batch, such as its padded length, is the same in every layout.
  /// That is the default with a collate function of your own.
  std::optional<bool> collates_all{};
};

/// This rank's share of each step's samples, epoch after epoch. `collate(std::span<const Sample>)`
/// makes a batch with one row per sample; it always gets at least one. No call is collective.
template <Dataset Data, class Collate = Stack>
class DataLoader {
 public:
  using Sample = std::decay_t<decltype(std::declval<const Data&>()[0])>;
  using BatchType = std::invoke_result_t<const Collate&, std::span<const Sample>>;

  /// `data` must outlive this.
  template <Backend B>
  DataLoader(const Rank<B>& rank, const Data& data, const LoaderOptions& options,
             Collate collate = {})
      : data_(data),
        collate_(std::move(collate)),
        options_(options),
        order_(static_cast<Index>(data.size()), options.global_batch, options.last_batch,
               options.shuffle_seed),
        ranks_(rank.size(Axis::dp)),
        index_(rank.index(Axis::dp)) {
    detail::check_batch<BatchType>();
  }
  template <Backend B>
  DataLoader(const Rank<B>&, const Data&&, const LoaderOptions&, Collate = {}) = delete;
  DataLoader(const DataLoader&) = delete;
  DataLoader& operator=(const DataLoader&) = delete;
  ~DataLoader() = default;

  const SampleOrder& order() const { return order_; }

  /// Where the next batch starts, for `RunPosition::samples`.
  Index position() const { return position_; }

  void seek(Index position) {
    detail::require(position >= 0 && position <= SampleOrder::endless, "a loader has no position ",
                    position);
    if (order_.resumed_at(position) != position_) ahead_ = {};
    position_ = order_.resumed_at(position);
  }

  /// What reading a batch throws is thrown by the call that takes it, and the position stays.
  BatchType next() {
    BatchType batch = ahead_.valid() ? ahead_.get() : read(position_);
    position_ = order_.resumed_at(order_.step_from(position_).end);
    if (options_.prefetch)
      ahead_ = std::async(std::launch::async, &DataLoader::read, this, position_);
    return batch;
  }

  /// Of the samples and their order, for `RunPosition::data`.
  std::string identity() const {
    std::string text = detail::concat(order_.samples(), " samples");
    if constexpr (requires { data_.identity(); })
      text += detail::concat(" (", data_.identity(), ")");
    const std::optional<std::uint64_t> seed = order_.shuffle_seed();
    return text + (seed ? detail::concat(" shuffled by seed ", *seed) : " in order");
  }

 private:
  BatchType read(Index position) const {
    const Range step = order_.step_from(position);
    const Range mine = share_of(step.size(), ranks_, index_);
    // A rank with no rows still needs their shapes.
    const bool all = options_.collates_all.value_or(!std::is_same_v<Collate, Stack>);
    const Range taken = all ? Range{0, step.size()} : mine.empty() ? Range{0, 1} : mine;
    std::vector<Sample> samples;
    samples.reserve(detail::to_size(taken.size()));
    for (Index row = taken.begin; row < taken.end; ++row) {
      using Subscript = decltype(data_.size());
      samples.push_back(data_[static_cast<Subscript>(order_.sample_at(step.begin + row))]);
    }
    BatchType batch = collate_(std::span<const Sample>(samples));
    const Index rows = detail::count_rows(detail::BatchTraits<BatchType>::erase(batch));
    detail::require(rows == taken.size(), "the collate function made ", rows, " rows of ",
                    taken.size(), " samples");
    if (taken == mine) return batch;
    return detail::rows_of(batch, mine.empty() ? Range{} : mine);
  }

  const Data& data_;
  Collate collate_;
  LoaderOptions options_;
  SampleOrder order_;
  Index ranks_, index_;
  Index position_ = 0;
  std::future<BatchType> ahead_;  // last, so that its thread ends first
};

}  // namespace zeropar
