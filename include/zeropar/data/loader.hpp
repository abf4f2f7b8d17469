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

/// A dataset has `size()`, and an `operator[]` that returns a sample of any type. It must allow
/// concurrent reads, because ranks may be threads. It may also have `identity()`, which returns a
/// text that changes whenever the data does.
template <class Data>
concept Dataset = requires(const Data& data) {
  { data.size() } -> std::convertible_to<Index>;
  data[0];
};

/// The options of a `DataLoader`. `global_batch` must be set.
struct LoaderOptions {
  /// The number of samples per step, over all data-parallel ranks and micro-batches.
  Index global_batch = 0;
  /// If set, each epoch is shuffled differently. The order does not depend on the layout or the
  /// batch size.
  std::optional<std::uint64_t> shuffle_seed{};
  LastBatch last_batch = LastBatch::keep;
  /// If true, the next batch is read on another thread while the step runs.
  bool prefetch = true;
  /// If true, every rank collates the global batch and then keeps its own rows. What `collate`
  /// derives from the batch, such as its padded length, is then the same in every layout. If false,
  /// a rank reads only its own samples. The default is true with your own collate function.
  std::optional<bool> collates_all{};
};

/// Yields this rank's share of each step's samples, epoch after epoch. No call is collective.
/// `collate(std::span<const Sample>)` must return a batch with one row per sample, and always gets
/// at least one sample.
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

  /// Returns the position at which the next batch starts, to be stored in `RunPosition::samples`.
  Index position() const { return position_; }

  void seek(Index position) {
    detail::require(position >= 0 && position <= SampleOrder::endless, "a loader has no position ",
                    position);
    if (order_.resumed_at(position) != position_) ahead_ = {};
    position_ = order_.resumed_at(position);
  }

  /// Returns the next batch. If reading it threw, even on the prefetch thread, this call throws and
  /// the position does not advance.
  BatchType next() {
    BatchType batch = ahead_.valid() ? ahead_.get() : read(position_);
    position_ = order_.resumed_at(order_.step_from(position_).end);
    if (options_.prefetch)
      ahead_ = std::async(std::launch::async, &DataLoader::read, this, position_);
    return batch;
  }

  /// Returns a text that identifies the samples and their order, to be stored in
  /// `RunPosition::data`.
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
