#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar {

/// One of the caller's parameters, for `shard_optimizer`. All arrays are dense, on the rank's
/// device, and may start at any element. Names with the same `weights` are tied.
struct BorrowedParameter {
  std::string name;
  /// Updated in place at stages 0 to 2. Stage 3 reads them once, and takes null for zeros.
  void* weights = nullptr;
  DType dtype = DType::fp32;
  Shape shape{};
  /// Where its gradient always is. If null, each call of `ready` says where.
  const void* gradient = nullptr;
  /// The default is `dtype`.
  std::optional<DType> gradient_dtype{};
  /// The parameters of one block travel together. The default is a block of its own, with its name.
  std::string block{};
  bool trainable = true;
  /// Under tp, the arrays hold only `rank.share(Axis::tp, shape[split_dim])` of this dimension.
  std::optional<int> split_dim{};

  // What a run has so far, each read once.
  const float* master = nullptr;
  /// None, or all of the optimizer's: for Adam the first moment and the second.
  std::vector<const float*> moments{};

  /// A checkpoint that lacks it, or has it in another shape, still loads, and leaves it as it is.
  bool may_be_unsaved = false;
};

namespace detail {

/// For an adapter whose host keeps copies of some of an optimizer's state.
class StateObserver {
 public:
  enum class Change : std::uint8_t { step, weights, checkpoint };

  StateObserver() = default;
  StateObserver(const StateObserver&) = delete;
  StateObserver& operator=(const StateObserver&) = delete;
  virtual ~StateObserver() = default;

  /// `before` a checkpoint is also before a save.
  virtual void before(Change change) = 0;
  virtual void after(Change change) = 0;
};

}  // namespace detail
}  // namespace zeropar
