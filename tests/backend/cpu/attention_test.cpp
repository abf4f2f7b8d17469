#include <optional>

#include "backend/cpu/arrays.hpp"
#include "support/packed.hpp"

namespace test::cpu_attention_test {

TEST_SUITE_BEGIN("backend");

namespace {

/// The weight of a key for a query, and how far from it the kernel's may rightly lie.
struct Weight {
  double value = 0.0, doubt = 0.0;

  /// In bf16. Where an fp32 `error` could tip the rounding, both results are right.
  static Weight rounded(double exact, double error) {
    const auto round = [](double x) {
      return double{zp::to_float(zp::from_float<zp::BFloat16>(static_cast<float>(x)))};
    };
    const double low = round(exact - error), high = round(exact + error);
    return {(low + high) / 2, (high - low) / 2};
  }

  Weight operator*(double factor) const { return {value * factor, doubt * std::abs(factor)}; }
};

/// A sum for each element of an array.
struct Sums {
  std::vector<Weight> sums;

  explicit Sums(Index size) : sums(zp::detail::to_size(size)) {}

  void add(Index i, Weight term) {
    sums[zp::detail::to_size(i)].value += term.value;
    sums[zp::detail::to_size(i)].doubt += term.doubt;
  }

  template <class T>
  void check(const Array<T>& array, double slack) const {
    array.check_each([&](Index i) { return sums[zp::detail::to_size(i)].value; },
                     [&](Index i) { return slack + sums[zp::detail::to_size(i)].doubt; });
  }
};

/// Products in bf16 take their weights in bf16. Forward rounds a weight relative to the largest of
/// the blocks so far, so its reference must know the blocks.
struct WeightRounding {
  cpu::AttentionBlocks blocks;
  kernels::AttentionDocuments documents;
  double fp32_error;

  Index end_of_block(const kernels::AttentionShape& s, Index batch, Index query, Index key) const {
    const Index first = query / blocks.query_block() * blocks.query_block();
    const zp::Range queries{first, std::min(s.sequence, first + blocks.query_block())};
    const Index start = cpu::keys_seen_by(queries, s, documents, batch).begin;
    return start + zp::detail::round_up(key + 1 - start, blocks.key_block());
  }
};

struct AttentionResults {
  Sums out, dq, dk, dv;
  std::vector<double> log_sum_exp{};
};

/// The textbook formulas in fp64. Backward starts from `stored_out`, as the kernel must.
template <class T>
AttentionResults textbook_attention(const kernels::AttentionShape& s, const Array<T>& q,
                                    const Array<T>& k, const Array<T>& v, const Array<T>& dout,
                                    const Array<T>& stored_out,
                                    const kernels::AttentionDropout& dropout,
                                    const Packed& packed = {}, int window = 0,
                                    const std::optional<WeightRounding>& rounding = {}) {
  const Sums like_q(s.batch * s.sequence * s.heads * s.head_size);
  const Sums like_k(s.batch * s.keys() * s.kv_heads * s.head_size);
  AttentionResults r{like_q, like_q, like_k, like_k};
  for (Index task = 0; task < s.batch * s.heads * s.sequence; ++task) {
    const Index query = task % s.sequence;
    const Index head = task / s.sequence % s.heads;
    const Index sample = task / s.sequence / s.heads;
    const Index qi = ((((sample * s.sequence) + query) * s.heads) + head) * s.head_size;
    const auto ki = [&](Index key) {
      return ((((sample * s.keys()) + key) * s.kv_heads) + (head / (s.heads / s.kv_heads))) *
             s.head_size;
    };
    const auto dot = [&](const Array<T>& x, Index i, const Array<T>& y, Index j) {
      return sum_over(s.head_size, [&](Index d) { return x[i + d] * y[j + d]; });
    };
    const auto sees = [&](Index key) {
      if (window > 0 && key <= query - window) return false;
      return packed.rows() == 0 ||
             packed.together(sample, dropout.first_query + query, dropout.first_key + key);
    };
    const auto score = [&](Index key) {
      const double plain = dot(q, qi, k, ki(key)) * s.scale;
      return s.cap > 0.0F ? s.cap * std::tanh(plain / s.cap) : plain;
    };
    const auto weight = [&](Index key) { return sees(key) ? std::exp(score(key)) : 0.0; };
    const Index keys = s.causal ? query + 1 : s.keys();
    const double total = sum_over(keys, weight);
    const double overlap = dot(dout, qi, stored_out, qi);
    r.log_sum_exp.push_back(std::log(total));
    double largest = 0.0;  // of the weights before `folded`
    for (Index key = 0, folded = 0; key < keys; ++key) {
      if (!sees(key)) continue;
      const double p = weight(key) / total;
      const bool kept =
          zp::detail::keeps_weight(dropout.noise, sample, dropout.first_head + head,
                                   dropout.first_query + query, dropout.first_key + key);
      const double factor = kept ? dropout.noise.scale : 0.0;
      const double through_cap = s.cap > 0.0F ? 1.0 - std::pow(score(key) / s.cap, 2) : 1.0;
      const double dscore =
          p * ((factor * dot(dout, qi, v, ki(key))) - overlap) * s.scale * through_cap;
      Weight forward{factor * p}, backward{factor * p}, slope{dscore};
      if (rounding) {
        const Index end = rounding->end_of_block(s, sample, query, key);
        for (; folded < std::min(end, keys); ++folded) largest = std::max(largest, weight(folded));
        const double relative = factor * weight(key) / largest, error = rounding->fp32_error;
        forward = Weight::rounded(relative, error * relative) * (largest / total);
        backward = Weight::rounded(factor * p, error * factor * p);
        slope = Weight::rounded(dscore, error * (std::abs(dscore) + (p * s.scale)));
      }
      for (Index d = 0; d < s.head_size; ++d) {
        r.out.add(qi + d, forward * v[ki(key) + d]);
        r.dq.add(qi + d, slope * k[ki(key) + d]);
        r.dk.add(ki(key) + d, slope * q[qi + d]);
        r.dv.add(ki(key) + d, backward * dout[qi + d]);
      }
    }
  }
  return r;
}

/// The offsets of `dropout` also say where the arrays lie in `packed`.
template <class T>
void check_attention(const kernels::AttentionShape& s, double slack,
                     const kernels::AttentionDropout& dropout = {}, const Packed& packed = {},
                     int window = 0) {
  INFO("sequence ", s.sequence, ", head size ", s.head_size, ", causal ", s.causal);
  const Index q_size = s.batch * s.sequence * s.heads * s.head_size;
  const Index k_size = s.batch * s.keys() * s.kv_heads * s.head_size;
  Array<T> q(q_size, 1), k(k_size, 2), v(k_size, 3), dout(q_size, 4);
  const std::vector<kernels::Span> spans = packed.spans();
  const kernels::AttentionDocuments documents{
      {spans.empty() ? nullptr : spans.data(), packed.length()},
      dropout.first_query,
      dropout.first_key,
      {},
      window};
  for_each_path([&](cpu::Workers& workers) {
    Array<T> out(q_size, 5), dq(q_size, 6), dk(k_size, 7), dv(k_size, 8);
    Array<float> log_sum_exp(q_size / s.head_size, 9);
    cpu::compute(workers, kernels::AttentionForward<T>{out.data(), log_sum_exp.data(), q.data(),
                                                       k.data(), v.data(), s, dropout, documents});
    Array<float> finite = log_sum_exp;  // as if a query that saw no key here saw some elsewhere
    std::replace(finite.data(), finite.data() + (q_size / s.head_size), -INFINITY, 0.0F);
    cpu::compute(workers, kernels::AttentionBackward<T>{
                              dq.data(), dk.data(), dv.data(), dout.data(), q.data(), k.data(),
                              v.data(), out.data(), finite.data(), s, dropout, documents});
    std::optional<WeightRounding> rounding;
    if (cpu::TileOperands(workers.isa(), zp::dtype_of<T>).paired())
      rounding = {{s, workers.isa(), zp::dtype_of<T>, false, nullptr}, documents, slack / 4};
    const AttentionResults wanted =
        textbook_attention(s, q, k, v, dout, out, dropout, packed, window, rounding);
    log_sum_exp.check([&](Index i) { return wanted.log_sum_exp[zp::detail::to_size(i)]; }, slack);
    wanted.out.check(out, slack);
    wanted.dq.check(dq, slack);
    wanted.dk.check(dk, slack);
    wanted.dv.check(dv, slack);
    // A query that sees one key has no gradient. In 16 bits its output is that key's value exactly.
    if (window == 1 && sizeof(T) == 2)
      CHECK(sum_over(q_size, [&](Index i) { return std::abs(dq[i]); }) == 0.0);
  });
}

/// Cuts a sequence into three blocks, as ring attention does, and compares with the whole.
void check_attention_by_blocks(Index length, bool causal) {
  INFO("blocks of ", length, ", causal ", causal);
  constexpr Index blocks = 3, heads = 4, kv_heads = 2, head_size = 6;
  const kernels::AttentionShape whole{1, blocks * length, heads, kv_heads, head_size, 0.4F, causal};
  const kernels::Noise noise = quarter_noise(some_step);
  const Index q_size = length * heads * head_size;
  const Index k_size = length * kv_heads * head_size;
  Array<float> q(blocks * q_size, 1), k(blocks * k_size, 2), v(blocks * k_size, 3),
      dout(blocks * q_size, 4);
  for_each_path([&](cpu::Workers& workers) {
    const auto zeros = [](Index size) {
      Array<float> array(size, 0);
      std::fill_n(array.data(), size, 0.0F);
      return array;
    };
    Array<float> out = zeros(blocks * q_size), dq = out, dk = zeros(blocks * k_size), dv = dk;
    Array<float> part = zeros(q_size), dk_part = zeros(k_size), dv_part = dk_part;
    for (Index i = 0; i < blocks; ++i) {
      const auto for_key_blocks = [&](const auto& body) {
        for (Index j = 0; j < (causal ? i + 1 : blocks); ++j) {
          body(j * k_size,
               kernels::AttentionShape{1, length, heads, kv_heads, head_size, 0.4F,
                                       causal && i == j},
               kernels::AttentionDropout{noise, 0, i * length, j * length});
        }
      };
      const Index at = i * q_size;
      std::vector<float> total(zp::detail::to_size(heads * length), -INFINITY);
      std::vector<float> of_part = total, merged = total;
      for_key_blocks([&](Index kv, const auto& shape, const auto& dropout) {
        cpu::compute(workers, kernels::AttentionForward<float>{part.data(), of_part.data(),
                                                               q.data() + at, k.data() + kv,
                                                               v.data() + kv, shape, dropout});
        cpu::compute(workers, kernels::MergeAttention<float>{
                                  out.data() + at, merged.data(), total.data(), part.data(),
                                  of_part.data(), 1, length, heads, head_size});
        total.swap(merged);
      });
      for_key_blocks([&](Index kv, const auto& shape, const auto& dropout) {
        cpu::compute(workers, kernels::AttentionBackward<float>{
                                  part.data(), dk_part.data(), dv_part.data(), dout.data() + at,
                                  q.data() + at, k.data() + kv, v.data() + kv, out.data() + at,
                                  total.data(), shape, dropout});
        cpu::compute(workers, kernels::Accumulate<float>{dq.data() + at, part.data(), q_size});
        cpu::compute(workers, kernels::Accumulate<float>{dk.data() + kv, dk_part.data(), k_size});
        cpu::compute(workers, kernels::Accumulate<float>{dv.data() + kv, dv_part.data(), k_size});
      });
    }
    const AttentionResults wanted = textbook_attention(whole, q, k, v, dout, out, {noise});
    wanted.out.check(out, 2e-5);
    wanted.dq.check(dq, 2e-5);
    wanted.dk.check(dk, 2e-5);
    wanted.dv.check(dv, 2e-5);
  });
}

}  // namespace

TEST_CASE_TEMPLATE("blocked attention matches the textbook formulas", T, float, zp::BFloat16,
                   zp::Float16) {
  for (const bool causal : {true, false}) {
    check_attention<T>({1, 1, 1, 1, 1, 1.0F, causal}, 2e-5);
    check_attention<T>({0, 5, 2, 1, 4, 0.5F, causal}, 2e-5);
    check_attention<T>({2, 33, 4, 2, 10, 0.3F, causal}, 2e-5);
    check_attention<T>({1, 101, 2, 1, 70, 0.12F, causal}, 2e-5);
    check_attention<T>({1, 291, 1, 1, 33, 0.2F, causal}, 2e-5);
    // Scores of several hundred overflow a plain softmax, and carry 1e-5 of rounding themselves.
    check_attention<T>({1, 70, 1, 1, 8, 10.0F, causal}, 2e-3);
  }
}

TEST_CASE_TEMPLATE("a long sequence of few heads, which several tasks share, does too", T, float,
                   zp::BFloat16) {
  REQUIRE(cpu::QueryShare::count_for(4, 530) == 2);
  check_attention<T>({2, 530, 4, 2, 3, 0.3F, true}, 2e-5);
}

TEST_CASE_TEMPLATE("attention with dropout matches the textbook formulas", T, float, zp::BFloat16,
                   zp::Float16) {
  const kernels::Noise noise = quarter_noise(some_step);
  for (const bool causal : {true, false}) {
    check_attention<T>({0, 5, 2, 1, 4, 0.5F, causal}, 2e-5, {noise});
    check_attention<T>({2, 33, 4, 2, 10, 0.3F, causal}, 2e-5, {noise});
    check_attention<T>({1, 101, 2, 1, 6, 0.4F, causal}, 2e-5, {noise, 3, 31, 1039});
    check_attention<T>({1, 163, 1, 1, 3, 0.4F, causal}, 2e-5, {noise});
  }
}

TEST_CASE_TEMPLATE("a cap, a window and another number of keys match them too", T, float,
                   zp::BFloat16) {
  check_attention<T>({1, 163, 2, 1, 5, 0.9F, true, 0, 0.7F}, 2e-5);
  for (const int window : {1, 151})
    check_attention<T>({1, 235, 1, 1, 35, 0.2F, true}, 2e-5, {}, {}, window);
  for (const Index keys : {1, 149}) check_attention<T>({2, 67, 2, 1, 5, 0.4F, false, keys}, 2e-5);
}

TEST_CASE("FindDocuments ends a document with each end token and each row") {
  cpu::Workers workers(1, cpu::widest_isa());
  for (const Index length : {0, 1, 2, 300}) {
    const Packed packed = Packed::edge_cases(length);
    std::vector<kernels::Span> spans(zp::detail::to_size(packed.tokens.size()));
    cpu::compute(workers, kernels::FindDocuments{spans.data(), packed.tokens.data(), packed.rows(),
                                                 length, Packed::end});
    CHECK(std::ranges::equal(spans, packed.spans(), [](kernels::Span a, kernels::Span b) {
      return a.begin == b.begin && a.end == b.end;
    }));
  }
}

TEST_CASE_TEMPLATE("attention within documents matches the textbook formulas", T, float,
                   zp::BFloat16) {
  const kernels::Noise noise = quarter_noise(some_step);
  const Packed packed = Packed::edge_cases(140);
  const Index rows = packed.rows();
  for (const bool causal : {true, false}) {
    check_attention<T>({rows, 140, 2, 1, 3, 0.5F, causal}, 2e-5, {}, packed);
    check_attention<T>({rows, 70, 1, 1, 5, 0.5F, causal}, 2e-5, {noise, 1, 70, 70}, packed);
  }
  check_attention<T>({1, 331, 1, 1, 3, 0.5F, true}, 2e-5, {}, Packed(331, {{76, 300}}));
  // Blocks of a ring, in which some queries see no key and some keys no query.
  check_attention<T>({rows, 70, 2, 1, 3, 0.5F, false}, 2e-5, {noise, 0, 70, 0}, packed);
  check_attention<T>({rows, 70, 2, 1, 3, 0.5F, false}, 2e-5, {{}, 0, 0, 70}, packed);
}

TEST_CASE_TEMPLATE("attention skips the blocks of other documents", T, float, zp::BFloat16) {
  // Masking alone would let the NaNs of the outer two through, as 0 times NaN.
  constexpr Index length = 3 * Index{192}, size = 4, count = length * size;
  const std::vector<kernels::Span> spans = Packed(length, {{191, 383}}).spans();
  const kernels::AttentionDocuments documents{{spans.data(), length}};
  const kernels::AttentionShape shape{1, length, 1, 1, size, 0.5F, false};
  Array<T> x(count, 1), out(count, 2), dq(count, 3), dk(count, 4), dv(count, 5);
  Array<float> total(length, 6);
  x.data()[0] = x.data()[count - 1] = zp::from_float<T>(NAN);
  for_each_path([&](cpu::Workers& workers) {
    cpu::compute(workers,
                 kernels::AttentionForward<T>{
                     out.data(), total.data(), x.data(), x.data(), x.data(), shape, {}, documents});
    cpu::compute(workers, kernels::AttentionBackward<T>{dq.data(),
                                                        dk.data(),
                                                        dv.data(),
                                                        x.data(),
                                                        x.data(),
                                                        x.data(),
                                                        x.data(),
                                                        out.data(),
                                                        total.data(),
                                                        shape,
                                                        {},
                                                        documents});
    for (Array<T>* result : {&out, &dq, &dk, &dv}) {
      CHECK(std::isnan((*result)[0]));
      CHECK(
          std::isfinite(sum_over(count / 3, [&](Index i) { return (*result)[(count / 3) + i]; })));
    }
  });
}

TEST_CASE("attention by blocks, merged, is the whole attention, dropout and gradients included") {
  for (const bool causal : {true, false}) {
    check_attention_by_blocks(1, causal);
    check_attention_by_blocks(21, causal);
  }
}

TEST_CASE_TEMPLATE("MergeAttention matches fp64", T, float, zp::BFloat16, zp::Float16) {
  const Index sizes[][4] = {{0, 3, 2, 4}, {2, 0, 2, 4}, {2, 3, 0, 4}, {2, 3, 2, 0}, {2, 90, 3, 37}};
  for_each_path([&](cpu::Workers& workers) {
    for (const auto& size : sizes) {
      const Index sequence = size[1], heads = size[2], head_size = size[3];
      const Index rows = size[0] * sequence * heads;
      Array<float> out(rows * head_size, 1), first(rows, 2, 60.0F), second(rows, 3, 60.0F),
          merged(rows, 4);
      Array<T> part(rows * head_size, 5);
      if (rows > 0) first.data()[0] = second.data()[1] = -INFINITY;
      const Array<float> before = out;
      cpu::compute(workers,
                   kernels::MergeAttention<T>{out.data(), merged.data(), first.data(), part.data(),
                                              second.data(), size[0], sequence, heads, head_size});
      const auto total = [&](Index r) { return std::exp(first[r]) + std::exp(second[r]); };
      merged.check([&](Index r) { return std::log(total(r)); });
      out.check([&](Index i) {
        const Index token = i / head_size / heads;
        const Index r = (((token / sequence * heads) + (i / head_size % heads)) * sequence) +
                        (token % sequence);
        return ((std::exp(first[r]) * before[i]) + (std::exp(second[r]) * part[i])) / total(r);
      });
    }
  });
}

TEST_CASE("attention's working memory is linear in the sequence") {
  const auto floats = [](Index sequence) {
    return cpu::AttentionBlocks({1, sequence, 1, 1, 64, 1.0F, true}, cpu::widest_isa(),
                                zp::DType::bf16, true, nullptr)
        .floats();
  };
  CHECK(floats(16384) < 16 * floats(1024));
}

}  // namespace test::cpu_attention_test
