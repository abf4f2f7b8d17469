#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "zeropar/core/philox.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar {

/// Chooses what happens to an epoch's last samples if they do not fill a batch.
enum class LastBatch : std::uint8_t {
  keep,  // They form a smaller batch.
  drop,
  fill,  // The next epoch's first samples complete the batch.
};

/// Decides which samples each step takes. A position counts samples from the start of the run,
/// across epochs, so it has the same meaning for any layout and batch size.
class SampleOrder {
 public:
  /// Positions stay below this, so that no sum of them overflows.
  static constexpr Index endless = Index{1} << 61;

  /// With no seed, samples come in the dataset's order.
  SampleOrder(Index samples, Index batch, LastBatch last, std::optional<std::uint64_t> shuffle_seed)
      : samples_(samples), batch_(batch), last_(last), seed_(shuffle_seed) {
    detail::require(samples > 0 && samples < endless, "a dataset needs samples, but has ", samples);
    detail::require(batch > 0 && batch < endless, "a global batch needs samples, but has ", batch);
    detail::require(last != LastBatch::drop || samples >= batch, "the data has ", samples,
                    " samples, so dropping what is less than a batch of ", batch, " leaves none");
  }

  Index samples() const { return samples_; }
  Index global_batch() const { return batch_; }
  std::optional<std::uint64_t> shuffle_seed() const { return seed_; }

  /// Returns the epoch of a position, counted from 0. That is also the number of finished epochs.
  Index epoch_of(Index position) const { return position / samples_; }
  Index start_of(Index epoch) const {
    return epoch > endless / samples_ ? endless : epoch * samples_;
  }

  /// Returns the first position at or after this one whose sample is not dropped.
  Index resumed_at(Index position) const {
    const Index left = left_in_epoch(position);
    return last_ == LastBatch::drop && left < batch_ ? position + left : position;
  }

  /// Returns the range of positions of the next step. The step after it starts at
  /// `resumed_at(end)`.
  Range step_from(Index position) const {
    const Index first = resumed_at(position);
    return {first,
            first + (last_ == LastBatch::keep ? std::min(batch_, left_in_epoch(first)) : batch_)};
  }

  /// Returns the number of steps from `position` until the run has finished `epochs` epochs.
  Index steps_until(Index epochs, Index position = 0) const {
    const Index first = resumed_at(position);
    const Index end = start_of(epochs);
    if (first >= end) return 0;
    if (last_ == LastBatch::fill) return detail::ceil_div(end - first, batch_);
    const auto steps_in = [&](Index count) {
      return last_ == LastBatch::drop ? count / batch_ : detail::ceil_div(count, batch_);
    };
    return steps_in(left_in_epoch(first)) +
           (std::max<Index>(0, epoch_of(end) - epoch_of(first) - 1) * steps_in(samples_));
  }

  /// Returns the dataset index of the sample at a position. Shuffling needs no table: it applies a
  /// Feistel network over the next power of four, repeatedly, until the index is in range. Resumed
  /// runs rely on this mapping, so it must never change.
  Index sample_at(Index position) const {
    if (!seed_) return position % samples_;
    const auto half = static_cast<unsigned>(std::bit_width(detail::to_size(samples_ - 1)) + 1) / 2;
    const std::uint64_t low_bits = (std::uint64_t{1} << half) - 1;
    const auto epoch = static_cast<std::uint64_t>(epoch_of(position));
    auto value = static_cast<std::uint64_t>(position % samples_);
    do {
      for (std::uint64_t round = 0; round < 6; ++round) {
        const std::uint64_t low = value & low_bits;
        const std::uint64_t noise = detail::philox(*seed_, (epoch * 8) + round, low).x;
        value = (low << half) | (((value >> half) ^ noise) & low_bits);
      }
    } while (value >= static_cast<std::uint64_t>(samples_));
    return static_cast<Index>(value);
  }

 private:
  Index left_in_epoch(Index position) const { return samples_ - (position % samples_); }

  Index samples_, batch_;
  LastBatch last_;
  std::optional<std::uint64_t> seed_;
};

}  // namespace zeropar
