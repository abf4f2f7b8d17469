#pragma once

#include <array>
#include <optional>
#include <span>

#include "zeropar/tensor/noise_source.hpp"
#include "zeropar/tensor/region.hpp"
#include "zeropar/tensor/taps.hpp"

namespace zeropar {

/// One rank's state during a forward or backward pass. It is defined in context.hpp.
template <Backend B>
class Context;

namespace detail {

template <Backend B>
struct Autocaster;
struct AttentionTask;

/// One rank's q, k and v, or their gradients.
using Qkv = std::array<Buffer, 3>;

/// Everything besides tensors and parameters that determines what a forward pass computes next.
/// Recomputation copies the whole struct, so any field added here is restored too.
template <Backend B>
struct ForwardState {
  NoiseCursor noise{};
  /// Null unless fp32 operations are to take their products in 16 bits.
  const Autocaster<B>* autocaster = nullptr;
  Recomputation recomputation{};
  Watch watch{};
  /// The rows of this micro-batch on each of the ep ranks, unless ep is 1.
  std::span<const Index> peer_rows{};
  bool repeats = false;  // This is the second run of a recomputed region.
  /// Parameters stand for their frozen copies, and nothing gets a gradient.
  bool as_reference = false;
};

/// Lets a pass continue sequences that earlier passes began, as a key/value cache does.
template <Backend B>
class SequenceHook {
 public:
  SequenceHook() = default;
  SequenceHook(const SequenceHook&) = delete;
  SequenceHook& operator=(const SequenceHook&) = delete;
  virtual ~SequenceHook() = default;

  virtual void begin_forward() = 0;
  /// The most positions that a sequence may come to have.
  virtual Index capacity() const = 0;
  /// Returns nothing if the pass starts its sequences. Otherwise the pass runs one more token of
  /// each, and this returns a `kernels::Span` that locates each such token.
  virtual std::optional<Buffer> newest_spans(Rank<B>& rank,
                                             std::optional<Token> end_of_document) = 0;
  /// Sees each call of attention, and may give its result.
  virtual std::optional<Buffer> attend(Context<B>& context, const AttentionTask& task,
                                       const Qkv& inputs, DType dtype) = 0;
};

}  // namespace detail
}  // namespace zeropar
