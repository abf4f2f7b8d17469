#pragma once

#include "zeropar/nn/scope.hpp"
#include "zeropar/ops/embedding.hpp"

namespace zeropar {

struct EmbeddingOptions {
  Init init = Init::normal(1.0F);
};

namespace detail {

class EmbeddingParameters {
 public:
  using Settings = EmbeddingOptions;

  Parameter weight() const { return weight_; }  // [vocabulary, hidden]

 protected:
  template <class P>
  EmbeddingParameters(const Scope& scope, Index vocabulary, Index hidden,
                      const EmbeddingOptions& options, P placement) {
    require(vocabulary > 0 && hidden > 0, scope.path(),
            ": an Embedding needs positive sizes, but got a vocabulary of ", vocabulary, " and ",
            hidden, " features");
    weight_ = scope.parameter("weight", {vocabulary, hidden}, options.init, placement);
  }

 private:
  Parameter weight_;
};

}  // namespace detail

/// ids[...] to vectors [..., hidden], with the whole table on every tp rank.
class Embedding : public detail::EmbeddingParameters {
 public:
  static constexpr bool splits_output = false;

  Embedding(const Scope& scope, Index vocabulary, Index hidden,
            const EmbeddingOptions& options = {})
      : EmbeddingParameters(scope, vocabulary, hidden, options, Replicate{}) {}

  template <Backend B, Real T>
  Tensor<B, T, Replicate> operator()(const Ids<B, T>& ids) const {
    return embedding(ids, weight());
  }
};

}  // namespace zeropar
