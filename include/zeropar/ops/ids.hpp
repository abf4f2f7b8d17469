#pragma once

// These functions derive new ids from a batch's ids on the device. None blocks or communicates.

#include <limits>

#include "zeropar/backend/portable/ids.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

/// Like a field of the batch, these exist on every pipeline stage. `make(ids)` returns the kernel.
template <Backend B, class Make>
Buffer computed_ids(Context<B>& context, Index count, const Make& make) {
  if (context.pass() < Pass::weigh) return {};
  Buffer ids = context.rank().memory().template allocate<Token>(count);
  context.rank().stream().run(make(ids.data<Token>()));
  return ids;
}

template <Backend B>
kernels::HeldPositions held_positions(Context<B>& context, const Shape& shape) {
  return {shape[0], shape[seq], context.sequence().local(shape)[seq],
          context.sequence().positions(shape[seq])};
}

template <Backend B, Real T>
void require_field(const Ids<B, T>& ids, const char* operation) {
  require(ids.host() != nullptr || ids.shape().elements() == 0, operation,
          ": the ids must come from a field of the batch, not be computed positions");
}

template <Backend B, Real T>
Ids<B, T> replace_ids(const Ids<B, T>& ids, const Ids<B, T>& tested, Range replaced,
                      Token replacement, const char* operation) {
  require_field(ids, operation);
  require_field(tested, operation);
  require(ids.shape() == tested.shape(), operation, ": the labels are ", ids.shape(),
          ", but the tokens are ", tested.shape());
  const auto replace = [&](const Buffer& from, const Buffer& test, Index count) {
    return computed_ids(ids.context(), count, [&](Token* to) {
      return kernels::ReplaceIds{{},    to,       from.data<Token>(), test.data<Token>(),
                                 count, replaced, replacement};
    });
  };
  const Index all = ids.shape().elements();
  const Buffer own = replace(ids.buffer(), tested.buffer(), ids.size());
  return ids.derived(ids.shape(), own,
                     ids.size() == all ? own : replace(ids.whole(), tested.whole(), all),
                     replaced.size() > 1 ? std::optional(replacement) : std::nullopt);
}

}  // namespace detail

/// Replaces every negative id with `replacement`. Use 0 for the placeholders among input tokens,
/// and `ignored_label` for labels.
template <Backend B, Real T>
Ids<B, T> replace_negative(const Ids<B, T>& ids, Token replacement) {
  return detail::replace_ids(ids, ids, {std::numeric_limits<Token>::min(), 0}, replacement,
                             "replace_negative");
}

/// Returns `labels` with `ignored_label` wherever `tokens` equals `id`. If `id` is unset, the
/// labels are unchanged. Throws if the shapes differ.
template <Backend B, Real T>
Ids<B, T> ignore_where(const Ids<B, T>& labels, const Ids<B, T>& tokens, std::optional<Token> id) {
  if (!id) return labels;
  return detail::replace_ids(labels, tokens, {*id, Index{*id} + 1}, ignored_label, "ignore_where");
}

/// Turns classes[batch] into labels[batch, seq], for sequence classification. Each row has its
/// class at its last token that is not `padding_id`, and `ignored_label` elsewhere. Throws unless
/// both inputs are fields of the batch.
template <Backend B, Real T>
Ids<B, T> label_last_tokens(const Ids<B, T>& classes, const Ids<B, T>& tokens,
                            std::optional<Token> padding_id) {
  const Shape& shape = tokens.shape();
  detail::require_field(classes, "label_last_tokens");
  detail::require_field(tokens, "label_last_tokens");
  detail::require(shape.dims() == 2 && classes.shape() == Shape{shape[0]},
                  "label_last_tokens: expected classes [batch] and tokens [batch, seq], but got ",
                  classes.shape(), " and ", shape);
  const auto label = [&](const detail::kernels::HeldPositions& at) {
    return detail::computed_ids(tokens.context(), at.samples * at.held, [&](Token* labels) {
      return detail::kernels::LabelLastTokens{
          {},
          labels,
          classes.data(),
          tokens.whole().template data<Token>(),
          at,
          padding_id.value_or(std::numeric_limits<Token>::min())};
    });
  };
  const detail::kernels::HeldPositions at = detail::held_positions(tokens.context(), shape);
  const Buffer own = label(at);
  return classes.derived(
      shape, own, at.held == at.sequence ? own : label({at.samples, at.sequence, at.sequence, {}}));
}

}  // namespace zeropar
