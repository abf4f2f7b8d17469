#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "zeropar/nn/adapter_slot.hpp"
#include "zeropar/ops/arithmetic.hpp"
#include "zeropar/ops/embedding.hpp"

namespace zeropar {

/// The options of an `Embedding`, replicated or parallel.
struct EmbeddingOptions {
  Init init = Init::normal(1.0F);
  /// This row of the table gets no gradient from lookups.
  std::optional<Token> padding_id{};
  /// The looked-up vectors are multiplied by this factor. As in transformers, the factor is first
  /// rounded to the compute dtype.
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

  /// Runs `look_up()` in the table's first pipeline chunk. Every stage has the ids, so a model that
  /// is called a second time can go back to that chunk. If the current chunk holds a tied copy, the
  /// pass then returns to it, as it may be the one that needs the rows. A table that all stages
  /// share is looked up in the current chunk.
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

/// Maps ids [...] to vectors [..., hidden]. The table is replicated on every tp rank. Throws on an
/// id outside the vocabulary.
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
