#pragma once

// Ids and row tables that follow from a batch's ids.

#include "zeropar/backend/portable/rows.hpp"
#include "zeropar/core/host_tensor.hpp"

namespace zeropar::detail::kernels {

/// to = `replacement` where `tested` lies in `replaced`, and `from` elsewhere.
struct ReplaceIds : PerItem {
  Token* to;
  const Token* from;
  const Token* tested;
  Index count;
  Range replaced;
  Token replacement;

  Index items() const { return count; }
  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    to[i] = tested[i] >= replaced.begin && tested[i] < replaced.end ? replacement : from[i];
  }

  KernelCost cost() const { return passes<Token>(count, 3); }
};

/// Whole sequences, and the positions of them that a cp rank holds.
struct HeldPositions {
  Index samples, sequence, held;
  PositionMap map;

  /// The token's place among the held ones of all samples, or -1.
  ZEROPAR_HOST_DEVICE Index token(Index sample, Index position) const {
    const Index local = map.local_of(position, held);
    return local < 0 ? -1 : (sample * held) + local;
  }
};

/// labels[samples, held] = a sample's class at its last token that is no `padding`, and
/// `ignored_label` elsewhere.
struct LabelLastTokens : PerItem {
  static constexpr Index grain = 8;
  Token* labels;
  const Token* classes;  // [samples]
  const Token* tokens;   // [samples, sequence]
  HeldPositions at;
  Token padding;

  Index items() const { return at.samples; }
  ZEROPAR_HOST_DEVICE void operator()(Index sample) const {
    Index last = at.sequence - 1;
    while (last >= 0 && tokens[(sample * at.sequence) + last] == padding) --last;
    for (Index local = 0; local < at.held; ++local) {
      labels[(sample * at.held) + local] =
          at.map.global(local) == last ? classes[sample] : ignored_label;
    }
  }

  KernelCost cost() const { return passes<Token>(at.samples * at.held, 1); }
};

/// Pairs a sample's n-th negative id with its n-th frame. The three tables must have been cleared.
struct PairPlaceholders : PerItem {
  static constexpr Index grain = 8;
  RowNumber* kept;      // [samples, held]: the token itself, unless it is a placeholder
  RowNumber* frame_of;  // [samples, held]
  RowNumber* token_of;  // [samples, frames]
  const Token* tokens;  // [samples, sequence]
  HeldPositions at;
  Index frames;

  Index items() const { return at.samples; }
  ZEROPAR_HOST_DEVICE void operator()(Index sample) const {
    Index frame = sample * frames;
    for (Index position = 0; position < at.sequence; ++position) {
      const Index token = at.token(sample, position);
      const bool placeholder = tokens[(sample * at.sequence) + position] < 0;
      if (token >= 0 && placeholder) {
        frame_of[token] = static_cast<RowNumber>(frame + 1);
        token_of[frame] = static_cast<RowNumber>(token + 1);
      } else if (token >= 0) {
        kept[token] = static_cast<RowNumber>(token + 1);
      }
      frame += placeholder ? 1 : 0;
    }
  }

  KernelCost cost() const { return passes<Token>(at.samples * at.sequence, 2); }
};

}  // namespace zeropar::detail::kernels
