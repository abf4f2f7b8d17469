#pragma once

// Attention in blocks, with the softmax carried along (Dao et al., 2022): only one block of scores
// exists at a time. Scores are held as [keys, queries], so that vectors run along the queries and
// the softmax needs no reduction across lanes.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "zeropar/backend/cpu/dropout.hpp"
#include "zeropar/backend/cpu/tile_operands.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cpu {

/// The blocks of a head's queries that one task takes: every `count`-th, from `index` on. Later
/// blocks see more keys, so this gives the tasks equal work.
struct QueryShare {
  Index index = 0, count = 1;

  /// So many that `heads` have enough tasks to keep a few threads evenly busy. It must not depend
  /// on the threads, since it decides the order of backward's sums.
  static Index count_for(Index heads, Index sequence) {
    constexpr Index enough_tasks = 16, least_queries = 256;
    return std::max<Index>(
        1, std::min(ceil_div(enough_tasks, std::max<Index>(heads, 1)), sequence / least_queries));
  }
};

/// The keys that any of the queries sees, from the start of a tile.
inline Range keys_seen_by(Range queries, const kernels::AttentionShape& shape,
                          const kernels::AttentionDocuments& documents, Index batch) {
  const Index end = shape.causal ? queries.end : shape.keys();
  if (!documents.restricts()) return {0, end};
  const Range keys{std::max<Index>(0, documents.keys_of(batch, queries.begin).begin),
                   std::min<Index>(end, documents.keys_of(batch, queries.end - 1).end)};
  return keys.begin < keys.end ? Range{keys.begin / tile_rows * tile_rows, keys.end} : Range{};
}

/// What differs between the softmax around products in fp32 and that around products of pairs.
/// Powers of 2 are quicker than those of e, but the change of base costs a little precision, so
/// they serve only where the weights are then rounded to bf16.
template <bool Paired>
struct SoftmaxArithmetic {
  static constexpr float log_of_e = Paired ? std::numbers::log2e_v<float> : 1.0F;

  template <class Set>
  ZEROPAR_INLINE static Vec<Set> power(const Vec<Set>& x) {
    if constexpr (Paired) return power_of_two(x);
    return exponential(x);
  }

  template <class Set>
  ZEROPAR_INLINE static void add_product(Vec<Set>& sum, const Vec<Set>& a, const Vec<Set>& b) {
    if constexpr (Paired) {
      Set::add_pair_products(sum.v, a.v, b.v);
    } else {
      sum = multiply_add(a, b, sum);
    }
  }
};

/// One task's copy of a key/value head, and its work on one block of queries at a time.
class AttentionBlocks {
 public:
  /// With null `scratch` it only counts the floats it needs.
  AttentionBlocks(const kernels::AttentionShape& shape, Isa isa, DType dtype, bool backward,
                  float* scratch)
      : shape_(shape),
        isa_(isa),
        operands_(isa, dtype),
        backward_(backward),
        key_block_((operands_.paired() ? 24 : 8) * tile_rows),
        query_block_(std::max<Index>(32, tile_columns(isa))) {
    const auto carve = [&](Index rows, Index columns) {
      const Rows<float> block{scratch != nullptr ? scratch + floats_ : nullptr, columns};
      floats_ += round_up(rows * columns, 16);
      return block;
    };
    const Index keys = round_up(shape.keys(), tile_rows);
    const Index tall = round_up(shape.head_size, tile_rows);
    const Index wide = round_up(shape.head_size, tile_columns(isa));
    const bool paired = operands_.paired();
    const Index row = paired ? round_up(operands_.floats(shape.head_size), 16) : tall;
    k_ = carve(keys, row);
    if (backward) v_ = carve(keys, row);
    // In fp32 one copy of the keys serves both kinds of product.
    summed_ =
        backward && !paired ? k_ : carve(operands_.floats(keys), round_up(tall, paired ? 16 : 1));
    if (paired) {
      spare_rows_ = carve(query_block_, row);
      spare_scores_ = carve(key_block_, query_block_ / 2).data;
    }
    q_transposed_ = carve(tall, query_block_);
    result_transposed_ = carve(tall, query_block_);
    scores_ = carve(key_block_, query_block_);
    max_ = carve(1, query_block_).data;
    sum_ = carve(1, query_block_).data;
    draws_ = carve(1, WeightDraws::floats(key_block_, query_block_)).data;
    if (!backward) return;
    dk_ = carve(keys, wide);
    dv_ = carve(keys, wide);
    q_ = carve(operands_.floats(query_block_), wide);
    dout_ = carve(operands_.floats(query_block_), wide);
    dout_transposed_ = carve(tall, query_block_);
    dscores_ = carve(key_block_, query_block_);
  }

  Index floats() const { return floats_; }
  Index key_block() const { return key_block_; }
  Index query_block() const { return query_block_; }

  template <class T>
  void load_head(const T* k, const T* v, Index batch, Index kv_head) const {
    std::fill_n(k_.data, floats_, 0.0F);
    const Rows<const T> keys = kv_rows(k, batch, kv_head), values = kv_rows(v, batch, kv_head);
    operands_.copy_rows(k_, keys, shape_.keys(), shape_.head_size);
    if (backward_) operands_.copy_rows(v_, values, shape_.keys(), shape_.head_size);
    if (summed_.data == k_.data) return;
    operands_.copy_columns(summed_, backward_ ? keys : values, shape_.keys(), shape_.head_size);
  }

  template <class T>
  void forward(const kernels::AttentionForward<T>& k, Index batch, Index head,
               QueryShare share) const {
    float* log_sum_exp = k.log_sum_exp + (((batch * shape_.heads) + head) * shape_.sequence);
    for (Index first = share.index * query_block_; first < shape_.sequence;
         first += share.count * query_block_) {
      const Range queries = begin_block(k.q, batch, head, first);
      // Finite, so that a block in which a query sees no key gives it weights of 0 and no NaN.
      std::fill_n(max_, query_block_, std::numeric_limits<float>::lowest());
      std::fill_n(sum_, query_block_, 0.0F);
      for_key_blocks(k.documents, batch, queries, [&](Range keys, bool later) {
        fold_into_softmax(keys.size());
        if (k.dropout.noise.threshold != 0) {
          drop_block(scores_, keys.size(), draw(k.dropout, batch, head, keys, queries),
                     k.dropout.noise);
        }
        add_to_result(scores_, keys, later);
      });
      const float log_of_base = operands_.paired() ? std::numbers::ln2_v<float> : 1.0F;
      for (Index q = 0; q < queries.size(); ++q) {
        log_sum_exp[first + q] = (max_[q] * log_of_base) + std::log(sum_[q]);
        if (sum_[q] == 0.0F) sum_[q] = 1.0F;  // it saw no key, and keeps its zeros
      }
      divide_result_by_sum();
      store_result(k.out, batch, head, queries);
    }
  }

  /// Writes this head's dq and adds its share to dk and dv.
  template <class T>
  void backward(const kernels::AttentionBackward<T>& k, Index batch, Index head,
                QueryShare share) const {
    const float* log_sum_exp = k.log_sum_exp + (((batch * shape_.heads) + head) * shape_.sequence);
    for (Index first = share.index * query_block_; first < shape_.sequence;
         first += share.count * query_block_) {
      const Range queries = begin_block(k.q, batch, head, first);
      const auto block_of = [&](const T* x) { return q_rows(x, batch, head).from(first); };
      operands_.copy_columns(q_, block_of(k.q), queries.size(), shape_.head_size);
      operands_.copy_columns(dout_, block_of(k.dout), queries.size(), shape_.head_size);
      operands_.transpose_rows(dout_transposed_, block_of(k.dout), queries.size(), shape_.head_size,
                               spare_rows_);
      std::copy_n(log_sum_exp + first, queries.size(), max_);
      take_output_overlap(block_of(k.out), queries.size());
      for_key_blocks(k.documents, batch, queries, [&](Range keys, bool later) {
        times_queries(dscores_, v_, dout_transposed_, keys);
        if (k.dropout.noise.threshold != 0) {
          const WeightDraws draws = draw(k.dropout, batch, head, keys, queries);
          drop_block(dscores_, keys.size(), draws, k.dropout.noise);
          differentiate_softmax(keys.size());
          drop_block(scores_, keys.size(), draws, k.dropout.noise);
        } else {
          differentiate_softmax(keys.size());
        }
        add_to_result(dscores_, keys, later);
        add_to_keys(dv_, scores_, dout_, keys, queries.size());
        add_to_keys(dk_, dscores_, q_, keys, queries.size());
      });
      store_result(k.dq, batch, head, queries);
    }
  }

  template <class T>
  void store_key_gradients(T* dk, T* dv, Index batch, Index kv_head) const {
    copy_block(isa_, kv_rows(dk, batch, kv_head), dk_, shape_.keys(), shape_.head_size);
    copy_block(isa_, kv_rows(dv, batch, kv_head), dv_, shape_.keys(), shape_.head_size);
  }

  /// `to` is [2, keys, d].
  void store_key_gradients(float* to) const {
    const Rows<float> rows{to, shape_.head_size};
    copy_block(isa_, rows, dk_, shape_.keys(), shape_.head_size);
    copy_block(isa_, rows.from(shape_.keys()), dv_, shape_.keys(), shape_.head_size);
  }

 private:
  template <class T>
  Rows<T> head_rows(T* x, Index batch, Index head, Index heads, Index length) const {
    return Rows<T>{x, heads * shape_.head_size}.from(batch * length, head * shape_.head_size);
  }
  template <class T>
  Rows<T> q_rows(T* x, Index batch, Index head) const {
    return head_rows(x, batch, head, shape_.heads, shape_.sequence);
  }
  template <class T>
  Rows<T> kv_rows(T* x, Index batch, Index head) const {
    return head_rows(x, batch, head, shape_.kv_heads, shape_.keys());
  }

  /// In a short last block the spare lanes compute on stale values and are never read.
  template <class T>
  Range begin_block(const T* q, Index batch, Index head, Index first) const {
    const Range queries{first, std::min(shape_.sequence, first + query_block_)};
    operands_.transpose_rows(q_transposed_, q_rows(q, batch, head).from(first), queries.size(),
                             shape_.head_size, spare_rows_);
    return queries;
  }

  template <class T>
  void store_result(T* x, Index batch, Index head, Range queries) const {
    transpose_block(isa_, q_rows(x, batch, head).from(queries.begin), result_transposed_,
                    shape_.head_size, queries.size());
  }

  /// Calls `body(keys, later)` for each block that the queries see, with its masked scores
  /// computed; `later` is false for the first. If they see none, the result is zero.
  template <class Body>
  void for_key_blocks(const kernels::AttentionDocuments& documents, Index batch, Range queries,
                      const Body& body) const {
    const Range seen = keys_seen_by(queries, shape_, documents, batch);
    if (seen.empty()) clear_block(result_transposed_, shape_.head_size, query_block_);
    for (Index first = seen.begin; first < seen.end; first += key_block_) {
      const Range keys{first, std::min(seen.end, first + key_block_)};
      times_queries(scores_, k_, q_transposed_, keys);
      if (shape_.cap > 0.0F) cap_scores(keys.size());
      for (Index key = std::max(first, queries.begin); shape_.causal && key < keys.end; ++key) {
        std::fill_n(scores_[key - first], key - queries.begin, minus_infinity);
      }
      if (documents.restricts()) mask_other_documents(documents, batch, keys, queries);
      body(keys, first > seen.begin);
    }
  }

  void mask_other_documents(const kernels::AttentionDocuments& documents, Index batch, Range keys,
                            Range queries) const {
    for (Index key = keys.begin; key < keys.end; ++key) {
      const kernels::Span own = documents.queries_of(batch, key).from(queries.begin);
      float* row = scores_[key - keys.begin];
      const auto lane = [&](Index query) {
        return row + std::clamp<Index>(query, 0, query_block_);
      };
      std::fill(row, lane(own.begin), minus_infinity);
      std::fill(lane(own.end), row + query_block_, minus_infinity);
    }
  }

  /// out[keys, queries] = per_key[keys, d] per_query[d, queries]
  void times_queries(Rows<float> out, Rows<float> per_key, Rows<float> per_query,
                     Range keys) const {
    operands_.multiply({out, per_key[keys.begin], per_key.stride, 1, per_query.data,
                        per_query.stride, tile_columns(isa_), keys.size(), query_block_,
                        shape_.head_size, false});
  }

  /// result[d, queries] += summed[keys, d]^T weights[keys, queries], or = unless `later`.
  void add_to_result(Rows<float> weights, Range keys, bool later) const {
    const Rows<float> b = operands_.columns_of(weights, keys.size(), query_block_, spare_scores_);
    operands_.multiply({result_transposed_, summed_[operands_.floats(keys.begin)], 1,
                        summed_.stride, b.data, b.stride, tile_columns(isa_), shape_.head_size,
                        query_block_, keys.size(), later});
  }

  /// per_key[keys, d] += weights[keys, queries] per_query[queries, d]
  void add_to_keys(Rows<float> per_key, Rows<float> weights, Rows<float> per_query, Range keys,
                   Index queries) const {
    // The product runs in whole tiles, and the keys beyond this block must get nothing.
    const Index rows = round_up(keys.size(), tile_rows);
    clear_block(weights.from(keys.size()), rows - keys.size(), queries);
    const Rows<float> a = operands_.rows_of(weights, rows, queries, spare_scores_);
    operands_.multiply({per_key.from(keys.begin), a.data, a.stride, 1, per_query.data,
                        per_query.stride, tile_columns(isa_), keys.size(), shape_.head_size,
                        queries, true});
  }

  /// Calls `body(blocks, lanes)` for each register of queries, on a copy that stores cannot alias.
  template <class Body>
  void for_query_lanes(const Body& body) const {
    vectorized(isa_, [&]<class Set>(Set) ZEROPAR_INLINE {
      const AttentionBlocks b = *this;
      for (Index at = 0; at < b.query_block_; at += Set::lanes) body(b, AllLanes<Set>{at});
    });
  }

  /// The same with `body(blocks, lanes, math)`, for a `SoftmaxArithmetic`.
  template <class Body>
  void for_softmax_lanes(const Body& body) const {
    if (!operands_.paired()) {
      return for_query_lanes([&](const AttentionBlocks& b, auto lanes)
                                 ZEROPAR_INLINE { body(b, lanes, SoftmaxArithmetic<false>{}); });
    }
    with_bf16_instructions([&]<class Set>(Set) ZEROPAR_INLINE {
      const AttentionBlocks b = *this;
      for (Index at = 0; at < b.query_block_; at += Set::lanes)
        body(b, AllLanes<Set>{at}, SoftmaxArithmetic<true>{});
    });
  }

  WeightDraws draw(const kernels::AttentionDropout& d, Index batch, Index head, Range keys,
                   Range queries) const {
    return {isa_,
            WeightMask(WeightMask::source(d.noise), batch, d.first_head + head),
            {d.first_key + keys.begin, d.first_key + keys.end},
            {d.first_query + queries.begin, d.first_query + queries.begin + query_block_},
            draws_};
  }

  void drop_block(Rows<float> block, Index keys, const WeightDraws& draws,
                  const kernels::Noise& noise) const {
    vectorized(isa_, [&]<class Set>(Set) ZEROPAR_INLINE {
      for (Index key = 0; key < keys; ++key) {
        draws.drop_row(Set{}, block[key], key, query_block_, noise);
      }
    });
  }

  /// They are not scaled yet, so their cap is that much larger.
  void cap_scores(Index keys) const {
    for_query_lanes([keys](const AttentionBlocks& b, auto lanes) ZEROPAR_INLINE {
      const functions::SoftCap capped{b.shape_.cap / b.shape_.scale};
      for (Index key = 0; key < keys; ++key)
        lanes.store(b.scores_[key], capped.value(lanes.load(b.scores_[key])));
    });
  }

  /// Turns scores into unnormalised probabilities and rescales what earlier blocks left.
  void fold_into_softmax(Index keys) const {
    for_softmax_lanes(
        [keys]<class Math>(const AttentionBlocks& b, auto lanes, Math) ZEROPAR_INLINE {
          // Two chains, since each maximum waits for the one before it.
          auto top = lanes.load(b.scores_[0]), other = lanes.load(b.scores_[keys - 1]);
          for (Index key = 1; key + 1 < keys; key += 2) {
            top = maximum(lanes.load(b.scores_[key]), top);
            other = maximum(lanes.load(b.scores_[key + 1]), other);
          }
          const float scale = b.shape_.scale * Math::log_of_e;
          const auto previous = lanes.load(b.max_);
          const auto max = maximum(maximum(top, other) * scale, previous);
          const auto fade = Math::power(previous - max);
          auto sum = lanes.load(b.sum_) * fade;
          for (Index key = 0; key < keys; ++key) {
            const auto p = Math::power(multiply_add(lanes.load(b.scores_[key]), scale, -max));
            lanes.store(b.scores_[key], p);
            sum = sum + p;
          }
          lanes.store(b.max_, max);
          lanes.store(b.sum_, sum);
          b.scale_result(lanes, fade);
        });
  }

  template <class Set>
  ZEROPAR_INLINE void scale_result(AllLanes<Set> lanes, const Vec<Set>& factor) const {
    for (Index d = 0; d < shape_.head_size; ++d) {
      lanes.store(result_transposed_[d], lanes.load(result_transposed_[d]) * factor);
    }
  }

  void divide_result_by_sum() const {
    for_query_lanes([](const AttentionBlocks& b, auto lanes)
                        ZEROPAR_INLINE { b.scale_result(lanes, 1.0F / lanes.load(b.sum_)); });
  }

  /// sum = dout . out for each query. It adds up as the product that gives dscores does, so that
  /// the two cancel exactly for a query whose output is one key's value.
  template <class T>
  void take_output_overlap(Rows<const T> out, Index queries) const {
    operands_.transpose_rows(result_transposed_, out, queries, shape_.head_size, spare_rows_);
    for_softmax_lanes([]<class Math>(const AttentionBlocks& b, auto lanes, Math) ZEROPAR_INLINE {
      decltype(lanes.load(b.sum_)) sum;
      for (Index d = 0; d < b.operands_.floats(b.shape_.head_size); ++d) {
        Math::add_product(sum, lanes.load(b.dout_transposed_[d]),
                          lanes.load(b.result_transposed_[d]));
      }
      lanes.store(b.sum_, sum);
    });
  }

  /// scores become probabilities p, and dscores become p * (dp - overlap) * scale.
  void differentiate_softmax(Index keys) const {
    for_softmax_lanes(
        [keys]<class Math>(const AttentionBlocks& b, auto lanes, Math) ZEROPAR_INLINE {
          const float scale = b.shape_.scale * Math::log_of_e;
          const auto shift = lanes.load(b.max_) * -Math::log_of_e;
          const auto overlap = lanes.load(b.sum_);
          for (Index key = 0; key < keys; ++key) {
            const auto score = lanes.load(b.scores_[key]);
            const auto p = Math::power(multiply_add(score, scale, shift));
            auto slope = p * (lanes.load(b.dscores_[key]) - overlap) * b.shape_.scale;
            if (b.shape_.cap > 0.0F) {  // The maximum keeps a masked score from giving a NaN.
              const auto share = score * (b.shape_.scale / b.shape_.cap);
              slope = slope * maximum(1.0F - (share * share), 0.0F);
            }
            lanes.store(b.scores_[key], p);
            lanes.store(b.dscores_[key], slope);
          }
        });
  }

  kernels::AttentionShape shape_;
  Isa isa_;
  TileOperands operands_;
  bool backward_;
  Index key_block_;  // Pairs halve the depth of a sum over keys, so they take more at a time.
  Index query_block_;
  Index floats_ = 0;
  Rows<float> k_{}, v_{}, dk_{}, dv_{};  // [keys, d]
  Rows<float> summed_{};      // [keys, d], for sums over keys: the values, or the keys in backward
  Rows<float> q_{}, dout_{};  // [queries, d]
  Rows<float> q_transposed_{}, dout_transposed_{};
  Rows<float> result_transposed_{};   // [d, queries]: the output, or dq in backward
  Rows<float> scores_{}, dscores_{};  // [keys, queries]
  float* max_ = nullptr;              // per query: running maximum, or log-sum-exp in backward
  float* sum_ = nullptr;              // per query: running sum, or dout . out in backward
  float* draws_ = nullptr;            // for `WeightDraws`
  Rows<float> spare_rows_{};          // [queries, d], for pairs on their way to being transposed
  float* spare_scores_ = nullptr;     // for the pairs of a block of scores
};

}  // namespace zeropar::detail::cpu
