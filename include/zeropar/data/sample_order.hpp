#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "zeropar/core/philox.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar {

/// What becomes of an epoch's last samples, when they are fewer than a batch.
enum class LastBatch : std::uint8_t {
  keep,  // as a short step
  drop,
  fill,  // with the next epoch's first samples
};

/// Which samples each step takes. A position counts samples through epoch after epoch, so it means
/// the same under any layout and batch size.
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

  /// From 0. It is also the number of epochs that have ended.
  Index epoch_of(Index position) const { return position / samples_; }
  Index start_of(Index epoch) const {
    return epoch > endless / samples_ ? endless : epoch * samples_;
  }

  /// The first position from here on that is not dropped.
  Index resumed_at(Index position) const {
    const Index left = left_in_epoch(position);
    return last_ == LastBatch::drop && left < batch_ ? position + left : position;
  }

  /// The positions of the next step. The one after it starts at `resumed_at(end)`.
  Range step_from(Index position) const {
    const Index first = resumed_at(position);
    return {first,
            first + (last_ == LastBatch::keep ? std::min(batch_, left_in_epoch(first)) : batch_)};
  }

  /// How many steps from `position` on it takes until so many epochs have ended.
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

  /// The dataset's index. A shuffle needs no table: it is a Feistel network over the next power of
  /// four, applied again until it lands inside. Resumed runs rely on it, so it must never change.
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
