#pragma once

#include <utility>

#include "zeropar/tensor/dimensions.hpp"

namespace zeropar {

// This separate namespace keeps argument-dependent lookup on a `Tensor` from finding the library's
// internal functions.
namespace detail::erased {

/// A tensor whose placement is a run-time value, so that an operation on it is compiled once for
/// all placements.
template <Backend B, Real T>
class AnyTensor {
 public:
  using Element = T;

  /// Constructs another handle to an existing tensor.
  AnyTensor(Context<B>& context, const Shape& shape, Placement placed, Buffer buffer, NodeRef node)
      : context_(&context),
        shape_(shape),
        placed_(placed),
        buffer_(std::move(buffer)),
        node_(std::move(node)) {}

  /// Constructs a new tensor with this value. Throws if the shape lacks the dimension to shard.
  AnyTensor(Context<B>& context, const Shape& shape, Placement placed, Buffer buffer,
            bool needs_gradient)
      : AnyTensor(context, shape, placed, std::move(buffer), context.make_node(needs_gradient)) {
    context.note_made(node_, buffer_, size(), dtype_of<T>);
  }

  /// Allocates an uninitialised tensor, for an operation to fill.
  AnyTensor(Context<B>& context, const Shape& shape, Placement placed, bool needs_gradient)
      : AnyTensor(context, shape, placed, Buffer(), context.make_node(needs_gradient)) {
    buffer_ = context.template allocate<T>(size());
    context.note_made(node_, buffer_, size(), dtype_of<T>);
  }

  Placement placed() const { return placed_; }
  /// Returns a handle to the same tensor with its placement spelled differently. No data moves.
  AnyTensor relabelled(Placement placed) const {
    return {*context_, shape_, placed, buffer_, node_};
  }
  /// Returns the dimension that tp splits, counted from 0, or `Roles::none`.
  int split_dim() const { return placed_.sharded() ? shape_.resolve(placed_.dim) : Roles::none; }

  /// Returns the shape of the full tensor, before tp and cp split it.
  const Shape& shape() const { return shape_; }

  /// Returns the shape of the part that this rank holds.
  Shape local_shape() const {
    const Shape shape = context_->sequence().local(shape_);
    if (!placed_.sharded()) return shape;
    return shape.with(placed_.dim, context_->rank().share(Axis::tp, shape[placed_.dim]).size());
  }

  /// `size` counts this rank's elements. `rows` and `columns` view them as a matrix whose columns
  /// are the last dimension.
  Index size() const { return local_shape().elements(); }
  Index rows() const { return local_shape().before(feature); }
  Index columns() const { return local_shape()[feature]; }

  /// `data` and `buffer` return this rank's values, which are null in a shape-only pass. Calling
  /// them counts as a read, which is how a pipeline learns what it must send between stages.
  T* data() const { return buffer().template data<T>(); }
  const Buffer& buffer() const {
    context_->note_read(*node_, buffer_);
    if (node_->addends[0]) add_up();
    return buffer_;
  }

  const NodeRef& node() const { return node_; }
  bool needs_gradient() const { return node_->needs_gradient; }
  Context<B>& context() const { return *context_; }

 private:
  /// This also runs if the reader belongs to a later pipeline chunk, which needs the sum sent.
  void add_up() const {
    const auto [a, b] = std::exchange(node_->addends, {});
    context_->rank().stream().run(detail::kernels::Add<T>{buffer_.data<T>(), a.template data<T>(),
                                                          b.template data<T>(), size()});
  }

  Context<B>* context_;
  Shape shape_;
  Placement placed_;
  Buffer buffer_;
  NodeRef node_;
};

}  // namespace detail::erased

namespace detail {

using erased::AnyTensor;

}  // namespace detail

/// An activation on the back end `B`, with the element type `T` and the placement `P` over the tp
/// ranks. It is a cheap, immutable handle that is valid during one call of the loss function.
template <Backend B, Real T, PlacementTag P>
class Tensor : public detail::AnyTensor<B, T> {
  using Any = detail::AnyTensor<B, T>;

 public:
  using PlacedAs = P;
  static constexpr Placement placement = P::placement;

  /// Constructs another handle to an existing tensor.
  Tensor(Context<B>& context, const Shape& shape, Buffer buffer, NodeRef node)
      : Any(context, shape, placement, std::move(buffer), std::move(node)) {}

  /// Constructs a new tensor with this value. Throws if the shape lacks the dimension to shard.
  Tensor(Context<B>& context, const Shape& shape, Buffer buffer, bool needs_gradient)
      : Any(context, shape, placement, std::move(buffer), needs_gradient) {}

  /// Allocates an uninitialised tensor, for an operation to fill.
  Tensor(Context<B>& context, const Shape& shape, bool needs_gradient)
      : Any(context, shape, placement, needs_gradient) {}

  /// Gives the result of `operation` its static placement, and throws if the actual one differs.
  /// The compiler cannot check that if one dimension is counted from the start and another from the
  /// end.
  Tensor(const Any& result, const char* operation) : Any(result.relabelled(placement)) {
    const Placement found = result.placed();
    detail::require(found.kind == placement.kind && result.split_dim() == this->split_dim(),
                    operation, ": its result of ", result.shape(), " is ", found,
                    ", but the types give ", placement,
                    "; count the split and the operation's dimensions from the same end");
  }
};

/// An fp32 tensor with no dimensions. A sum over samples or positions holds only this rank's share
/// of the total, so only linear operations on it give the same result in every layout.
template <Backend B, PlacementTag P = Replicate>
using Scalar = Tensor<B, float, P>;

/// A floating-point field of a micro-batch: a tensor in the compute dtype that also keeps its
/// fp32 values, which losses use for targets and masks.
template <Backend B, Real T>
class Input : public Tensor<B, T, Replicate> {
 public:
  Input(Context<B>& context, const Shape& shape, Buffer rounded, Buffer exact)
      : Tensor<B, T, Replicate>(context, shape, std::move(rounded), context.make_node(false)),
        exact_(std::move(exact)) {}

  const Buffer& exact() const { return exact_; }
  Input<B, float> in_fp32() const { return {this->context(), this->shape(), exact_, exact_}; }

 private:
  Buffer exact_;
};

/// An integer field of a micro-batch: token ids or labels. `T` is the model's compute dtype.
template <Backend B, Real T>
class Ids {
 public:
  using Element = T;

  /// `host` points to these ids in the caller's batch, where they start at row `first_row`. `host`
  /// and `whole` are null for the result of `positions`.
  Ids(Context<B>& context, const Shape& shape, Buffer buffer, const Token* host, Index first_row,
      Buffer whole = {})
      : context_(&context),
        shape_(shape),
        buffer_(std::move(buffer)),
        whole_(std::move(whole)),
        host_(host),
        host_shape_(shape),
        first_row_(first_row) {}

  const Shape& shape() const { return shape_; }
  Index size() const { return context_->sequence().local(shape_).elements(); }
  const Token* data() const { return buffer_.data<Token>(); }
  const Buffer& buffer() const { return buffer_; }
  /// Returns the ids at all positions. `buffer` holds only those of this cp rank.
  const Buffer& whole() const { return whole_; }
  Context<B>& context() const { return *context_; }

  /// Returns the field of the caller's batch that these ids come from.
  const Token* host() const { return host_; }

  Ids<B, float> in_fp32() const {
    return Ids<B, float>(*context_, host_shape_, {}, host_, first_row_)
        .derived(shape_, buffer_, whole_, for_negatives_);
  }

  /// Returns new ids whose range is checked through the host copy of these. So each new id must be
  /// one of these ids, or `ignored_label`, or `for_negatives` in place of a negative id.
  Ids derived(const Shape& shape, Buffer buffer, Buffer whole,
              std::optional<Token> for_negatives = {}) const {
    Ids ids = *this;
    ids.shape_ = shape;
    ids.buffer_ = std::move(buffer);
    ids.whole_ = std::move(whole);
    if (!for_negatives_) ids.for_negatives_ = for_negatives;
    return ids;
  }

  /// Throws unless every id is below `vocabulary`. It reads the host's copy, so it never waits.
  template <class Name>
  void require_within(Index vocabulary, bool as_labels, const Name& consumer) const {
    if (host_ == nullptr) {
      const Index length = context_->full_length(shape_[seq]);
      return detail::require(length <= vocabulary, consumer, " has ", vocabulary,
                             " positions, but the sequence has ", length);
    }
    for (Index i = 0, n = host_shape_.elements(); i < n; ++i) {
      const Token id = host_[i] < 0 ? for_negatives_.value_or(host_[i]) : host_[i];
      if ((id >= 0 && id < vocabulary) || (as_labels && id == ignored_label)) continue;
      detail::fail(consumer, ": ", as_labels ? "label " : "token id ", id,
                   " is outside the vocabulary of ", vocabulary, " (row ",
                   first_row_ + (i / host_shape_.after(0)), ", position ", i % host_shape_.after(0),
                   " of the batch of rank ", context_->rank().index(), ")");
    }
  }

 private:
  Context<B>* context_;
  Shape shape_;
  Buffer buffer_, whole_;
  const Token* host_;
  Shape host_shape_;
  Index first_row_;
  std::optional<Token> for_negatives_;
};

namespace detail {

/// Makes `x` a side output of the model.
template <Backend B, Real T>
Tap& tap(const AnyTensor<B, T>& x, Tap::Kind kind, Index ordinal) {
  return x.context().taps().emplace_back(
      Tap{kind, ordinal, x.shape(), x.placed(), dtype_of<T>, x.size(), x.buffer(), x.node()});
}

/// Catches a `Shard<n>` that names the last dimension by number, which its type cannot show.
template <Backend B, Real T, class P, class Name>
void require_whole_features(const Tensor<B, T, P>& x, const Name& consumer) {
  if constexpr (P::placement.sharded()) {
    require(x.shape().resolve(P::placement.dim) != x.shape().dims() - 1, consumer, ": ",
            P::placement, " splits the features of ", x.shape(),
            "; spell that placement Shard<feature>");
  }
}

}  // namespace detail
}  // namespace zeropar
