#pragma once

#include <optional>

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
    return embedding(ids, weight(), padding_id());
  }
};

}  // namespace zeropar
