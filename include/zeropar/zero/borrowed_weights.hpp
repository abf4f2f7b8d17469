#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "zeropar/zero/stages.hpp"

namespace zeropar::detail {

/// Weights that stay in the caller's memory, at stages 0 to 2. A flat buffer exists only during its
/// update: the owned range is packed from that memory, and the gathered result is unpacked into it.
template <Backend B>
class BorrowedWeights {
 public:
  explicit BorrowedWeights(const ZeroSetup<B>& zero)
      : rank_(zero.rank),
        partition_(zero.partition),
        lane_(zero.rank, *zero.options.overlap && zero.sharding.shards.size() > 1),
        packed_(partition_.flats().size()) {}

  static Buffer value(const ParameterRecord& record) { return Buffer::borrow(record.borrowed); }

  /// Returns a packed copy of the owned range, which is cached until `publish` or `forget_copies`.
  Held owned(const Flat& flat) const {
    Held& packed = packed_[flat.index];
    if (packed) return packed;
    const Index width = size_of(flat.dtype);
    packed = {rank_.memory().allocate(flat.owned.size() * width, Use::buffers), flat.dtype};
    Index filled = 0;
    const auto pad_to = [&](Index end) {
      if (end > filled)
        rank_.stream().run(kernels::Clear{packed.at(filled), (end - filled) * width});
    };
    for (const Flat::Slot& slot : flat.slots) {
      const OwnedPiece piece = partition_.owned_piece(*slot.record);
      if (piece.local.empty()) continue;
      pad_to(piece.offset);
      rank_.stream().run(kernels::Copy{packed.at(piece.offset),
                                       value(*slot.record).data() + (piece.local.begin * width),
                                       piece.local.size() * width});
      filled = piece.offset + piece.local.size();
    }
    pad_to(flat.owned.size());
    return packed;
  }

  /// Gathers the updated weights. The gather of one flat buffer overlaps the update of the next.
  void publish(const Flat& flat) {
    const Held mine = owned(flat);
    packed_[flat.index] = {};
    await_published();
    const Group& shards = flat.sharding->shards;
    const Index width = size_of(flat.dtype);
    sent_ = received_ = mine.buffer;
    if (shards.size() > 1) {
      received_ = rank_.memory().allocate(flat.size * width, Use::buffers);
      lane_.add({Collective::Kind::all_gather, received_.data(), sent_.data(), flat.owned.size(),
                 flat.dtype, flat.name.c_str()});
      lane_.launch(shards);
    }
    for (const Flat::Slot& slot : flat.slots) {
      if (slot.range.empty()) continue;
      lane_.stream().run(kernels::Copy{slot.record->borrowed,
                                       received_.data() + (slot.range.begin * width),
                                       slot.range.size() * width});
    }
  }

  void await_published() {
    lane_.join();
    sent_ = received_ = {};
  }

  void forget_copies() { std::fill(packed_.begin(), packed_.end(), Held{}); }

 private:
  Rank<B>& rank_;
  const Partition& partition_;
  Lane<B> lane_;
  mutable std::vector<Held> packed_;  // by flat
  Buffer sent_, received_;
};

/// The caller has whole gradients of its own, so with `ShardsGradients` no second set is kept.
template <Backend B, bool ShardsGradients>
StageChoice<B> choose_borrowing_stage(int stage) {
  return {stage,
          [](const ZeroSetup<B>& zero) -> std::unique_ptr<Storage> {
            return std::make_unique<ResidentStorage<B, ShardsGradients, BorrowedWeights<B>>>(zero);
          },
          /*borrows=*/true};
}

}  // namespace zeropar::detail
