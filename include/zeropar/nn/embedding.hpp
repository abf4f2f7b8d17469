#pragma once

#include <optional>
#include <vector>

#include "zeropar/nn/scope.hpp"
#include "zeropar/ops/embedding.hpp"

namespace zeropar {

/// For an `Embedding` of any style.
struct EmbeddingOptions {
  Init init = Init::normal(1.0F);
  /// Lookups give this row no gradient.
  std::optional<Token> padding_id{};
};

namespace detail {

class EmbeddingParameters {
 public:
  using Settings = EmbeddingOptions;

  Parameter weight() const { return weight_; }  // [vocabulary, hidden]
  std::optional<Token> padding_id() const { return padding_id_; }

 protected:
  template <class P>
  EmbeddingParameters(const Scope& scope, Index vocabulary, Index hidden,
                      const EmbeddingOptions& options, P placement)
      : padding_id_(options.padding_id) {
    require(vocabulary > 0 && hidden > 0, scope.path(),
            ": an Embedding needs positive sizes, but got a vocabulary of ", vocabulary, " and ",
            hidden, " features");
    require(padding_id_.value_or(0) >= 0 && padding_id_.value_or(0) < vocabulary, scope.path(),
            ": the padding id ", padding_id_.value_or(0), " is outside the vocabulary of ",
            vocabulary);
    scope.compare_across_ranks("padding_id", padding_id_.value_or(-1), Setting::training);
    weight_ = scope.parameter("weight", {vocabulary, hidden}, options.init, placement);
  }

  /// Ids exist on every pipeline stage, so a model that is called again can go back to its table.
  /// Only a table that all stages share, with no tie, is looked up wherever the pass stands.
  template <Backend B>
  void return_to_table(Context<B>& context) const {
    const std::vector<int>& chunks = weight_->chunks;
    const bool stays = chunks.size() > 1 && !weight_->tied;
    if (chunks.front() < context.chunk() && !stays && !context.discarding() &&
        !context.state().repeats)
      context.enter_chunk(chunks.front(), weight_->name);
  }

 private:
  Parameter weight_;
  std::optional<Token> padding_id_;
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
    return_to_table(ids.context());
    return embedding(ids, weight(), padding_id());
  }
};

}  // namespace zeropar
