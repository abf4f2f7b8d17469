#pragma once

#include "zeropar/zero/update_plan.hpp"

namespace zeropar::detail {

/// The update where the gradients are. The host does not wait to decide: a skipped step's kernels
/// do nothing.
template <Backend B>
class DeviceUpdate {
 public:
  explicit DeviceUpdate(const UpdatePlan<B>& plan)
      : plan_(plan), state_(plan.state()), rank_(state_.setup().rank) {}

  /// A flat's new weights travel to the other ranks while the next flat is updated.
  void run(const kernels::StepState* step) const {
    const Buffer norms = plan_.rule().measure ? measure(step) : Buffer();
    for (const Shard& shard : plan_.shards()) {
      const Held weights = state_.storage().owned_weights(*shard.flat);
      for (const Piece& piece : shard.pieces) {
        const Buffer gradient = norms ? Buffer() : gradient_of(shard, piece);
        UpdateCall call =
            plan_.call(shard, piece, step, gradient.data<float>(), norms.data<float>());
        if (!weights.on_host && weights.dtype != DType::fp32) {
          call.rounded = weights.at(piece.range.begin);
          call.dtype = weights.dtype;
        }
        plan_.rule().apply.on_device(rank_.stream(), call);
        if (weights.on_host)
          state_.store(weights, piece.range.begin, call.arrays.master, call.arrays.count);
      }
      state_.storage().publish(*shard.flat);
    }
  }

 private:
  using Shard = typename UpdatePlan<B>::Shard;
  using Piece = typename UpdatePlan<B>::Piece;

  Buffer gradient_of(const Shard& shard, const Piece& piece) const {
    const Held kept = state_.storage().owned_gradients(*shard.flat);
    if (kept.dtype == DType::fp32) return kept.buffer.at(piece.range.begin * bytes_of<float>);
    Buffer wide = rank_.memory().template allocate<float>(piece.range.size(), Use::buffers);
    convert(rank_.stream(), wide.data(), DType::fp32, kept.at(piece.range.begin), kept.dtype,
            piece.range.size());
    return wide;
  }

  Buffer measure(const kernels::StepState* step) const {
    Buffer norms = allocate_cleared(rank_, plan_.norm_count() * bytes_of<float>, Use::buffers);
    const Buffer direction =
        allocate_cleared(rank_, plan_.largest_piece() * bytes_of<float>, Use::buffers);
    for (const Shard& shard : plan_.shards()) {
      for (const Piece& piece : shard.pieces) {
        const Buffer gradient = gradient_of(shard, piece);
        plan_.measure(rank_.stream(), plan_.rule().measure->on_device,
                      plan_.call(shard, piece, step, gradient.data<float>()), piece,
                      direction.data<float>(), norms.data<float>());
      }
    }
    plan_.share_norms(norms.data<float>());
    return norms;
  }

  const UpdatePlan<B>& plan_;
  ShardedState<B>& state_;
  Rank<B>& rank_;
};

}  // namespace zeropar::detail
