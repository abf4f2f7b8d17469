#pragma once

#include <utility>

#include "zeropar/backend/portable/portable.hpp"
#include "zeropar/ops/documents.hpp"

namespace zeropar {
namespace detail::kernels {

/// Every query of a sample sees its keys that are no padding. A key of padding gets an empty span
/// at its own end of the queries, since attention's kernels need spans that never move backwards.
struct PairWithKeys : PerItem {
  Span* keys_of_queries;  // [samples, queries]
  Span* queries_of_keys;  // [samples, keys]
  const Token* mask;      // [samples, keys]
  DocumentTable runs;     // of equal entries in the mask
  Index samples, queries;

  Index items() const { return samples * (queries + runs.length); }
  KernelCost cost() const { return passes<Span>(items(), 2); }

  ZEROPAR_HOST_DEVICE void operator()(Index i) const {
    const Index sample = i / (queries + runs.length), at = i % (queries + runs.length);
    const Index first = mask[sample * runs.length] != 0 ? 0 : runs.at(sample, 0).end;
    const Span real = first < runs.length ? runs.at(sample, first) : Span{};
    if (at < queries) {
      keys_of_queries[(sample * queries) + at] = real;
      return;
    }
    const Index key = at - queries;
    const auto all = static_cast<std::int32_t>(queries);
    queries_of_keys[(sample * runs.length) + key] = {key < real.end ? 0 : all,
                                                     key < real.begin ? 0 : all};
  }
};

}  // namespace detail::kernels

/// Marks which keys are padding in cross-attention. It is a cheap handle that is valid during one
/// call of the loss function.
class KeyPadding {
 public:
  /// mask[batch, keys] is an integer field of the batch in which 0 marks padding. Padding may lie
  /// at either end of a row; a 0 between real keys throws.
  template <Backend B, Real T>
  explicit KeyPadding(const Ids<B, T>& mask) : runs_(padding(mask)), mask_(mask.whole()) {}

  /// Returns the keys that each query sees and the queries that see each key, as two tables of
  /// spans. They cover the samples of k that this rank holds.
  template <Backend B, Real T, class P>
  std::pair<Documents, Documents> tables(const Tensor<B, T, P>& k, Index queries) const {
    using detail::kernels::Span;
    Context<B>& context = k.context();
    const Documents runs = runs_.held_of(k, "attention");
    const Index samples = k.local_shape()[0], keys = k.shape()[seq];
    const Index first =
        std::is_same_v<P, Shard<0>> ? context.rank().share(Axis::tp, k.shape()[0]).begin : 0;
    const Buffer of_queries = context.template allocate<Span>(samples * queries);
    const Buffer of_keys = context.template allocate<Span>(samples * keys);
    if (context.computes()) {
      context.run(detail::kernels::PairWithKeys{{},
                                                of_queries.data<Span>(),
                                                of_keys.data<Span>(),
                                                mask_.data<Token>() + (first * keys),
                                                runs.table(),
                                                samples,
                                                queries});
    }
    return {{{samples, queries}, of_queries}, {{samples, keys}, of_keys}};
  }

 private:
  Documents runs_;
  Buffer mask_;
};

}  // namespace zeropar
