#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "zeropar/nn/adapter_slot.hpp"
#include "zeropar/ops/arithmetic.hpp"
#include "zeropar/ops/embedding.hpp"

namespace zeropar {

/// For an `Embedding` of any style.
struct EmbeddingOptions {
  Init init = Init::normal(1.0F);
  /// Lookups give this row no gradient.
  std::optional<Token> padding_id{};
  /// Multiplies what is looked up. It is first rounded to the compute dtype, as in transformers.
  float scale = 1.0F;
};

namespace detail {

class EmbeddingParameters {
 public:
  using Settings = EmbeddingOptions;

  Parameter weight() const { return weight_; }  // [vocabulary, hidden]
  std::optional<Token> padding_id() const { return padding_id_; }
  const Adapter& adapter() const { return adapter_; }  // empty without LoRA

 protected:
  template <class P>
  EmbeddingParameters(const Scope& scope, Index vocabulary, Index hidden,
                      const EmbeddingOptions& options, P placement)
      : padding_id_(options.padding_id), scale_(options.scale) {
    require(vocabulary > 0 && hidden > 0, scope.path(),
            ": an Embedding needs positive sizes, but got a vocabulary of ", vocabulary, " and ",
            hidden, " features");
    require(padding_id_.value_or(0) >= 0 && padding_id_.value_or(0) < vocabulary, scope.path(),
            ": the padding id ", padding_id_.value_or(0), " is outside the vocabulary of ",
            vocabulary);
    scope.compare_across_ranks("padding_id", padding_id_.value_or(-1), Setting::training);
    weight_ = scope.parameter("weight", {vocabulary, hidden}, options.init, placement);
    adapter_ = fill_embedding_slot(scope, weight_);
  }

  /// `look_up()` in the table's first pipeline chunk. Ids exist on every stage, so a model that is
  /// called again can go back there. A chunk that holds a tied copy then goes on, as it may be the
  /// one that wants the rows. A table that all stages share is looked up wherever the pass stands.
  template <Backend B, class LookUp>
  auto at_table(Context<B>& context, const LookUp& look_up) const {
    const std::vector<int>& chunks = weight_->chunks;
    const int here = context.chunk();
    const bool stays = chunks.size() > 1 && !weight_->tied;
    if (chunks.front() < here && !stays && !context.discarding() && !context.state().repeats)
      context.enter_chunk(chunks.front(), weight_->name);
    auto rows = look_up();
    if (scale_ != 1.0F)
      rows = rows * to_float(from_float<typename decltype(rows)::Element>(scale_));
    if (std::ranges::count(chunks, here) > 0) context.enter_chunk(here, weight_->name);
    return rows;
  }

 private:
  Parameter weight_;
  Adapter adapter_;
  std::optional<Token> padding_id_;
  float scale_;
};

}  // namespace detail

/// ids[...] to vectors [..., hidden], with the whole table on every tp rank. Throws on an id
/// outside the vocabulary.
class Embedding : public detail::EmbeddingParameters {
 public:
  static constexpr bool splits_output = false;

  Embedding(const Scope& scope, Index vocabulary, Index hidden,
            const EmbeddingOptions& options = {})
      : EmbeddingParameters(scope, vocabulary, hidden, options, Replicate{}) {}

  template <Backend B, Real T>
  Tensor<B, T, Replicate> operator()(const Ids<B, T>& ids) const {
    return at_table(ids.context(), [&] {
      return detail::look_up<Replicate>(ids, weight(), padding_id(), adapter());
    });
  }
};

}  // namespace zeropar
