#pragma once

#include <bit>
#include <cstdint>
#include <optional>

#include "zeropar/core/philox.hpp"
#include "zeropar/io/token_files.hpp"
#include "zeropar/train/batch.hpp"

namespace zeropar {
namespace detail {

/// Where a seeded shuffle of `count` items sends `item`, with no table: a Feistel network over the
/// next power of four, applied again until it lands inside.
inline Index shuffled(Index item, Index count, std::uint64_t seed, Index epoch) {
  const auto half = static_cast<unsigned>(std::bit_width(to_size(count - 1)) + 1) / 2;
  const std::uint64_t low_bits = (std::uint64_t{1} << half) - 1;
  auto value = static_cast<std::uint64_t>(item);
  do {
    for (std::uint64_t round = 0; round < 6; ++round) {
      const std::uint64_t low = value & low_bits;
      const std::uint64_t noise =
          philox(seed, (static_cast<std::uint64_t>(epoch) * 8) + round, low).x;
      value = (low << half) | (((value >> half) ^ noise) & low_bits);
    }
  } while (value >= static_cast<std::uint64_t>(count));
  return static_cast<Index>(value);
}

}  // namespace detail

/// An endless sequence of next-token samples, epoch after epoch. Sample i of the files is tokens
/// i * length to (i + 1) * length inclusive. The order depends on the seed alone, never the layout.
class TokenSamples {
 public:
  /// With no seed, samples come in the files' order. `files` must outlive this.
  TokenSamples(const TokenFiles& files, Index length, std::optional<std::uint64_t> shuffle_seed)
      : files_(files), length_(length), seed_(shuffle_seed) {
    detail::require(length > 0, "a sample needs a positive length, not ", length);
    detail::require(files.size() > length, "the data has ", files.size(),
                    " tokens, but one sample of length ", length, " needs ", length + 1);
  }

  Index per_epoch() const { return (files_.size() - 1) / length_; }

  /// Fills `batch` with these positions of the sequence, reusing its memory.
  void fill(TokenBatch& batch, Range positions) const {
    const Shape shape{positions.size(), length_};
    if (batch.x.shape() != shape || batch.y.shape() != shape) {
      batch = {HostTensor<Token>(shape), HostTensor<Token>(shape)};
    }
    for (Index row = 0; row < positions.size(); ++row) {
      const Index epoch = (positions.begin + row) / per_epoch();
      const Index item = (positions.begin + row) % per_epoch();
      const Index first =
          length_ * (seed_ ? detail::shuffled(item, per_epoch(), *seed_, epoch) : item);
      files_.read(first, length_, &batch.x[row * length_]);
      files_.read(first + 1, length_, &batch.y[row * length_]);
    }
  }

 private:
  const TokenFiles& files_;
  Index length_;
  std::optional<std::uint64_t> seed_;
};

}  // namespace zeropar
