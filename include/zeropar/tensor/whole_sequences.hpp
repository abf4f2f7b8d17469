#pragma once

// These helpers convert between the positions that one cp rank holds and the full sequence.

#include "zeropar/tensor/context.hpp"

namespace zeropar::detail {

enum class Towards : std::uint8_t { whole, part };

/// Copies one cp rank's positions between a whole tensor of `shape` and its dense part.
template <class Stream>
void copy_positions(Stream& stream, const SequenceSplit& split, const Shape& shape,
                    Index element_bytes, const Buffer& whole, const Buffer& part,
                    Towards direction) {
  const auto copy = [&](Index at_whole, Index at_part, Index bytes, Index rows, Index pitch) {
    std::byte* outer = whole.data() + at_whole;
    std::byte* inner = part.data() + at_part;
    stream.run(direction == Towards::part
                   ? kernels::Copy{inner, outer, bytes, rows, pitch / split.mesh.cp, pitch}
                   : kernels::Copy{outer, inner, bytes, rows, pitch, pitch / split.mesh.cp});
  };
  const int dim = split.split_dim(shape);
  if (dim == Roles::none) return copy(0, 0, shape.elements() * element_bytes, 1, 0);
  const Index width = shape.after(dim) * element_bytes;
  split.for_each_run(shape[dim], [&](Index local, Index global, Index count) {
    copy(global * width, local * width, count * width, shape.before(dim), shape[dim] * width);
  });
}

/// Gathers the full sequence for operations that need it on every cp rank. At cp=1 nothing moves.
template <Backend B>
class WholeSequences {
 public:
  WholeSequences(Context<B>& context, const Shape& shape, DType dtype, const char* subject)
      : context_(&context), shape_(shape), dtype_(dtype), subject_(subject) {}

  Buffer gathered(const Buffer& part) const {
    if (stays()) return part;
    const Buffer slots = allocate(shape_.elements());
    communicate(Collective::Kind::all_gather, slots, part);
    Buffer whole = allocate(shape_.elements());
    copy_slots(whole, slots, Towards::whole);
    return whole;
  }

  /// This rank's part of the sum of all ranks' `whole`: the gradient of `gathered`.
  Buffer summed(const Buffer& whole) const {
    if (stays()) return whole;
    const Buffer slots = allocate(shape_.elements());
    copy_slots(whole, slots, Towards::part);
    Buffer part = allocate(slot());
    communicate(Collective::Kind::reduce_scatter, part, slots);
    return part;
  }

 private:
  bool stays() const {
    return context_->sequence().split_dim(shape_) == Roles::none || !context_->computes();
  }
  Index slot() const { return context_->sequence().local(shape_).elements(); }
  Buffer allocate(Index count) const {
    return context_->template allocate<std::byte>(count * size_of(dtype_));
  }

  void communicate(Collective::Kind kind, const Buffer& to, const Buffer& from) const {
    context_->communicate(Axis::cp, {kind, to.data(), from.data(), slot(), dtype_, subject_});
  }

  void copy_slots(const Buffer& whole, const Buffer& slots, Towards direction) const {
    SequenceSplit member = context_->sequence();
    for (int r = 0; r < member.mesh.cp; ++r) {
      member.index = r;
      copy_positions(context_->rank().stream(), member, shape_, size_of(dtype_), whole,
                     slots.at(r * slot() * size_of(dtype_)), direction);
    }
  }

  Context<B>* context_;
  Shape shape_;
  DType dtype_;
  const char* subject_;
};

}  // namespace zeropar::detail
