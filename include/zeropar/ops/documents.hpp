#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <type_traits>
#include <utility>

#include "zeropar/tensor/tensor.hpp"

namespace zeropar {

/// The document boundaries within a micro-batch's packed sequences, for `positions`, `rotary` and
/// `attention`. If it is empty, each sequence is one document. It is a cheap, immutable handle that
/// is valid during one call of the loss function.
class Documents {
 public:
  Documents() = default;
  /// `spans` holds a `kernels::Span` for each token of `shape`. It is not split over tp or cp.
  Documents(const Shape& shape, Buffer spans) : shape_(shape), spans_(std::move(spans)) {}

  explicit operator bool() const { return shape_.dims() > 0; }

  /// Returns these documents, or `documents(tokens, end_of_document)` if they are empty.
  template <Backend B, Real T>
  Documents or_cut_at(const Ids<B, T>& tokens, std::optional<Token> end_of_document) const {
    return *this ? *this : documents(tokens, end_of_document);
  }

  /// Returns the documents for an operation on [batch, seq, ...]. During generation, the result
  /// also locates each row's newest token. Throws if the documents came from tokens of another
  /// shape.
  template <Backend B>
  Documents for_shape(Context<B>& context, const Shape& shape, const char* operation) const {
    if (!*this) return of_newest_tokens(context, shape, std::nullopt);
    detail::require(shape[0] == shape_[0] && shape[seq] == shape_[seq], operation,
                    ": the documents are those of tokens ", shape_, ", but the input is ", shape);
    return *this;
  }

  /// Like `for_shape`, but only for the sequences of x[batch, seq, ...] that this rank holds.
  template <Backend B, Real T, class P>
  Documents held_of(const Tensor<B, T, P>& x, const char* operation) const {
    Documents all = for_shape(x.context(), x.shape(), operation);
    if (!std::is_same_v<P, Shard<0>> || !all.spans_) return all;
    const Range rows = x.context().rank().share(Axis::tp, x.shape()[0]);
    return {all.shape_.with(0, rows.size()),
            all.spans_.at(rows.begin * x.shape()[seq] * bytes_of<detail::kernels::Span>)};
  }

  /// Locates the newest token of each cached sequence during generation. The result is empty in any
  /// other pass.
  template <Backend B>
  static Documents of_newest_tokens(Context<B>& context, const Shape& shape,
                                    std::optional<Token> end_of_document) {
    detail::SequenceHook<B>* hook = context.sequence_hook();
    const auto spans =
        hook != nullptr ? hook->newest_spans(context.rank(), end_of_document) : std::nullopt;
    if (!spans) return {};
    detail::require(shape[seq] == 1, "generation runs one token of each row, but a tensor is ",
                    shape);
    return {{shape[0], 1}, *spans};
  }

  const Buffer& spans() const { return spans_; }

  /// Returns the table that kernels read. It is valid only while a copy of this handle exists.
  detail::kernels::DocumentTable table() const {
    return {spans_.data<detail::kernels::Span>(), *this ? shape_[seq] : 0};
  }

 private:
  Shape shape_;  // of the tokens; of rank 0 if empty
  Buffer spans_;
};

namespace detail {

/// Either pointer may be null.
template <Backend B, Real T>
Documents find_documents(const Ids<B, T>* tokens, Token end_of_document, const Ids<B, T>* mask) {
  const Ids<B, T>& any = tokens != nullptr ? *tokens : *mask;
  const Shape& shape = any.shape();
  constexpr Index longest = std::numeric_limits<std::int32_t>::max();
  require(shape.dims() == 2 && shape[seq] <= longest,
          "documents: expected tokens [batch, seq], with seq at most ", longest, ", but got ",
          shape);
  require(end_of_document >= 0, "documents: the end-of-document id ", end_of_document,
          " is no token id");
  require(any.host() != nullptr || shape.elements() == 0,
          "documents: the tokens must be a field of the batch, not computed positions");
  Context<B>& context = any.context();
  if (Documents newest = Documents::of_newest_tokens(context, shape, end_of_document))
    return newest;
  Buffer spans;
  if (context.pass() >= Pass::weigh) {  // on every pipeline stage, like a field of the batch
    const auto whole = [](const Ids<B, T>* ids) -> const Token* {
      return ids != nullptr ? ids->whole().template data<Token>() : nullptr;
    };
    spans = context.rank().memory().template allocate<kernels::Span>(shape.elements());
    context.rank().stream().run(kernels::FindDocuments{spans.data<kernels::Span>(), whole(tokens),
                                                       shape[0], shape[seq], end_of_document,
                                                       whole(mask)});
  }
  return {shape, spans};
}

/// Padding becomes a document of its own, which would part the tokens around it.
template <Backend B, Real T>
void require_padding_at_ends(const Ids<B, T>& mask) {
  const Shape& shape = mask.shape();
  require(shape.dims() == 2 && (mask.host() != nullptr || shape.elements() == 0),
          "padding: the mask must be a field [batch, seq] of the batch, but is ", shape);
  for (Index row = 0; row < shape[0]; ++row) {
    const Token* own = mask.host() + (row * shape[seq]);
    int runs = 0;
    for (Index at = 0; at < shape[seq]; ++at) runs += own[at] != 0 && (at == 0 || own[at - 1] == 0);
    require(runs <= 1, "padding: row ", row,
            " of a micro-batch's mask has padding between its tokens; pad only at the ends");
  }
}

}  // namespace detail

/// Splits each sequence of tokens[batch, seq] into documents after every `end_of_document`.
/// `tokens` must be a field of the batch. If `end_of_document` is unset, the result is empty. It
/// runs one kernel, and neither blocks nor communicates.
template <Backend B, Real T>
Documents documents(const Ids<B, T>& tokens, std::optional<Token> end_of_document) {
  if (!end_of_document) return {};
  return detail::find_documents<B, T>(&tokens, *end_of_document, nullptr);
}

/// Turns a padding mask into `Documents`. mask[batch, seq] is an integer field of the batch in
/// which 0 marks padding. Real tokens do not attend to the padding, and their positions start at
/// the first real token. Padding may lie at either end of a row; a 0 between tokens throws.
template <Backend B, Real T>
Documents padding(const Ids<B, T>& mask) {
  detail::require_padding_at_ends(mask);
  return detail::find_documents<B, T>(nullptr, 0, &mask);
}

/// Combines document boundaries with a padding mask. Throws as `padding` does, or if the shapes
/// differ.
template <Backend B, Real T>
Documents documents(const Ids<B, T>& tokens, std::optional<Token> end_of_document,
                    const Ids<B, T>& mask) {
  detail::require(mask.shape() == tokens.shape(), "documents: the mask is ", mask.shape(),
                  ", but the tokens are ", tokens.shape());
  detail::require_padding_at_ends(mask);
  return detail::find_documents<B, T>(end_of_document ? &tokens : nullptr,
                                      end_of_document.value_or(0), &mask);
}

}  // namespace zeropar
