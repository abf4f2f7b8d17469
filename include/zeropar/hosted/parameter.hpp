#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar {

/// Describes one of your own parameters to `shard_optimizer`. All arrays must be contiguous and on
/// the rank's device, and need only the alignment of one element. Entries with the same `weights`
/// pointer are tied.
struct BorrowedParameter {
  std::string name;
  /// Stages 0 to 2 update these weights in place. Stage 3 only reads them once, and treats null as
  /// zeros.
  void* weights = nullptr;
  DType dtype = DType::fp32;
  Shape shape{};
  /// The fixed address of the gradient. If it is null, pass the address to each call of `ready`.
  const void* gradient = nullptr;
  /// The default is `dtype`.
  std::optional<DType> gradient_dtype{};
  /// Parameters with the same block name are gathered and reduced together. By default a parameter
  /// is its own block, under its own name.
  std::string block{};
  bool trainable = true;
  /// The dimension that tp splits, if any. The arrays then hold only the range
  /// `rank.share(Axis::tp, shape[split_dim])` of it.
  std::optional<int> split_dim{};

  // To continue an existing run, pass its master weights and moments. They are read only once.
  const float* master = nullptr;
  /// Either empty, or one array for each state of the optimizer: for Adam, the first and second
  /// moments.
  std::vector<const float*> moments{};

  /// If true, a checkpoint that lacks this parameter, or has it in another shape, still loads and
  /// leaves the parameter unchanged.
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
