#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "zeropar/comm/rank.hpp"

namespace zeropar::detail {

template <class Name>
void require_dropout_rate(float rate, const Name& consumer) {
  require(rate >= 0.0F && rate < 1.0F, consumer, ": a dropout rate must be in [0, 1), not ", rate);
}

/// A forward pass's position in the random stream. Restoring an earlier cursor repeats the draws
/// from there.
struct NoiseCursor {
  bool training = false;
  Index first_row = 0;  // of the micro-batch, within the rank's batch
  std::uint32_t calls = 0;
  bool in_expert = false;
};

/// Gives each call of dropout in a step its own randomness.
template <Backend B>
class NoiseSource {
 public:
  /// `seed` may change later, and must outlive this.
  NoiseSource(Rank<B>& rank, kernels::StepState* state, const std::uint64_t& seed)
      : rank_(rank), state_(state), seed_(seed) {}

  void begin_step(Index rows) {
    rows_ = rows;
    located_ = rank_.size(Axis::dp) == 1;
  }

  /// Skips the exchange of row counts, for a caller whose cursor already holds global row numbers.
  void skip_locating() { located_ = true; }

  /// Returns the noise for one call of dropout, which is off outside training. A call is counted
  /// even if it `computes` nothing, so that every pipeline stage numbers the calls alike.
  kernels::Noise draw(NoiseCursor& cursor, float rate, bool computes) {
    constexpr float draws = 65536.0F;
    const float dropped = std::min(std::round(rate * draws), draws - 1.0F);
    if (!cursor.training || dropped == 0.0F) return {};
    require(!cursor.in_expert,
            "dropout cannot run inside an expert, whose rows depend on the layout; apply it to the "
            "experts' input or output, and give their adapters none");
    if (computes && !located_) locate_samples();
    return {state_,
            seed_,
            cursor.calls++,
            static_cast<std::uint32_t>(dropped),
            draws / (draws - dropped),
            cursor.first_row};
  }

 private:
  /// Ranks may have different numbers of rows, so they exchange the counts to find their offsets.
  void locate_samples() {
    require(rows_ <= Index{1} << 24, "dropout allows 2^24 samples per rank and step, not ", rows_);
    const Buffer counts = rank_.memory().template allocate<float>(rank_.size(Axis::dp));
    float* mine = counts.data<float>() + rank_.index(Axis::dp);
    rank_.stream().run(kernels::Fill{mine, 1, static_cast<float>(rows_)});
    rank_.communicate(Axis::dp, {Collective::Kind::all_gather, counts.data(), mine, 1, DType::fp32,
                                 "the numbers of samples"});
    rank_.stream().run(
        kernels::LocateSamples{{}, state_, counts.data<float>(), rank_.index(Axis::dp)});
    located_ = true;
  }

  Rank<B>& rank_;
  kernels::StepState* state_;
  const std::uint64_t& seed_;
  Index rows_ = 0;
  bool located_ = false;
};

}  // namespace zeropar::detail
