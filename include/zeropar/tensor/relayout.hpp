#pragma once

#include <cstddef>

#include "zeropar/tensor/context.hpp"

namespace zeropar::detail {

/// Moves one tensor's data between placements on one axis. It knows nothing of gradients:
/// backward is just another move, between the gradients' placements.
template <Backend B>
class Relayout {
 public:
  Relayout(Context<B>& context, const Shape& shape, DType dtype, const char* subject,
           Axis axis = Axis::tp)
      : context_(context),
        shape_(shape),
        dtype_(dtype),
        subject_(subject),
        axis_(axis),
        ranks_(context.rank().size(axis)),
        me_(context.rank().index(axis)) {}

  Buffer move(const Buffer& x, Placement from, Placement to) const {
    if (ranks_ == 1 || !context_.computes() || from == to || (from.whole() && to.whole())) return x;
    if (from.whole()) return to.sharded() ? slice(x, to.dim) : me_ == 0 ? x : zeros();
    if (from.summed()) return to.sharded() ? reduce_scatter(x, to.dim) : all_reduce(x);
    if (to.sharded()) return all_to_all(x, from.dim, to.dim);
    return to.summed() ? surround_with_zeros(x, from.dim) : all_gather(x, from.dim);
  }

 private:
  using Kind = Collective::Kind;
  enum class Direction : std::uint8_t { extract, insert };

  Index bytes(Index elements) const { return elements * size_of(dtype_); }
  Buffer allocate(Index elements) const {
    return context_.template allocate<std::byte>(bytes(elements));
  }

  /// What `rank` holds of `shape` when it is split on `dim`. Rank 0's part is the largest.
  Shape part(const Shape& shape, int dim, int rank) const {
    return shape.with(dim, share_of(shape[dim], ranks_, rank).size());
  }

  /// Whether the parts, laid end to end, are the whole tensor as it is stored.
  bool parts_are_contiguous(int dim) const {
    return shape_.before(dim) == 1 && shape_[dim] % ranks_ == 0;
  }

  /// Copies between a tensor of `shape` and the dense part of it that `rank` owns.
  void copy(Direction direction, const Buffer& whole, const Shape& shape, int dim, int rank,
            const Buffer& dense) const {
    const Range range = share_of(shape[dim], ranks_, rank);
    const Index run = bytes(range.size() * shape.after(dim));
    const Index pitch = bytes(shape[dim] * shape.after(dim));
    std::byte* inside = whole.data() + bytes(range.begin * shape.after(dim));
    context_.run(direction == Direction::extract
                     ? kernels::Copy{dense.data(), inside, run, shape.before(dim), run, pitch}
                     : kernels::Copy{inside, dense.data(), run, shape.before(dim), pitch, run});
  }

  /// Runs `copy` for every rank. Each rank gets a slot of equal size, as collectives require.
  void copy_slots(Direction direction, const Buffer& whole, const Shape& shape, int dim,
                  const Buffer& slots, Index slot) const {
    for (int r = 0; r < ranks_; ++r)
      copy(direction, whole, shape, dim, r, slots.at(bytes(r * slot)));
  }

  /// Cleared if uneven parts leave gaps, so that nothing uninitialised is ever sent.
  Buffer make_slots(Index slot, bool uneven) const {
    Buffer slots = allocate(ranks_ * slot);
    if (uneven) context_.run(kernels::Clear{slots.data(), bytes(ranks_ * slot)});
    return slots;
  }
  bool uneven(int dim) const { return shape_[dim] % ranks_ != 0; }

  Buffer communicate(Kind kind, Buffer to, const Buffer& from, Index count) const {
    context_.communicate(axis_, {kind, to.data(), from.data(), count, dtype_, subject_});
    return to;
  }

  Buffer zeros() const {
    Buffer y = allocate(shape_.elements());
    context_.run(kernels::Clear{y.data(), bytes(shape_.elements())});
    return y;
  }

  Buffer slice(const Buffer& x, int dim) const {
    Buffer y = allocate(part(shape_, dim, me_).elements());
    copy(Direction::extract, x, shape_, dim, me_, y);
    return y;
  }

  Buffer surround_with_zeros(const Buffer& x, int dim) const {
    Buffer y = zeros();
    copy(Direction::insert, y, shape_, dim, me_, x);
    return y;
  }

  Buffer all_reduce(const Buffer& x) const {
    return communicate(Kind::all_reduce, allocate(shape_.elements()), x, shape_.elements());
  }

  Buffer all_gather(const Buffer& x, int dim) const {
    const Index slot = part(shape_, dim, 0).elements();
    Buffer slots = make_slots(slot, uneven(dim));
    const Buffer mine = uneven(dim) ? slots.at(bytes(me_ * slot)) : x;
    if (uneven(dim)) {
      context_.run(kernels::Copy{mine.data(), x.data(), bytes(part(shape_, dim, me_).elements())});
    }
    communicate(Kind::all_gather, slots, mine, slot);
    if (parts_are_contiguous(dim)) return slots;
    Buffer y = allocate(shape_.elements());
    copy_slots(Direction::insert, y, shape_, dim, slots, slot);
    return y;
  }

  Buffer reduce_scatter(const Buffer& x, int dim) const {
    const Index slot = part(shape_, dim, 0).elements();
    Buffer slots = x;
    if (!parts_are_contiguous(dim)) {
      slots = make_slots(slot, uneven(dim));
      copy_slots(Direction::extract, x, shape_, dim, slots, slot);
    }
    return communicate(Kind::reduce_scatter, allocate(slot), slots, slot);
  }

  Buffer all_to_all(const Buffer& x, int from, int to) const {
    if (shape_.resolve(from) == shape_.resolve(to)) return x;
    const Index slot = part(part(shape_, from, 0), to, 0).elements();
    const Buffer sent = make_slots(slot, uneven(from) || uneven(to));
    copy_slots(Direction::extract, x, part(shape_, from, me_), to, sent, slot);
    const Buffer received = communicate(Kind::all_to_all, allocate(ranks_ * slot), sent, slot);
    Buffer y = allocate(part(shape_, to, me_).elements());
    copy_slots(Direction::insert, y, part(shape_, to, me_), from, received, slot);
    return y;
  }

  Context<B>& context_;
  Shape shape_;
  DType dtype_;
  const char* subject_;
  Axis axis_;
  int ranks_, me_;
};

}  // namespace zeropar::detail
