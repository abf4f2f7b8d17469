#include "backend/cpu/arrays.hpp"
#include "support/packed.hpp"

namespace test::matrix_test {

TEST_SUITE_BEGIN("backend");

namespace {

template <class T, class Out>
void check_gemm(Index m, Index n, Index k) {
  Array<T> a(m * k, 1), b(k * n, 2);
  const Array<Out> before(m * n, 3);
  for (int variant = 0; variant < 4; ++variant) {
    const bool transpose_a = (variant & 1) != 0;
    const bool transpose_b = (variant & 2) != 0;
    std::vector<double> product;
    product.reserve(zp::detail::to_size(m * n));
    for (Index i = 0; i < m * n; ++i) {
      product.push_back(sum_over(k, [&](Index p) {
        return a[transpose_a ? (p * m) + (i / n) : (i / n * k) + p] *
               b[transpose_b ? (i % n * k) + p : (p * n) + (i % n)];
      }));
    }
    for_each_path([&](cpu::Workers& workers) {
      for (int way = 0; way < 4; ++way) {
        INFO(m, " x ", n, " x ", k, ", variant ", variant, ", way ", way);
        const bool accumulate = (way & 1) != 0;
        Array<Out> c = before;
        if (!accumulate) std::fill_n(c.data(), m * n, zp::from_float<Out>(NAN));
        const kernels::Gemm<T, Out> gemm{c.data(), a.data(),    b.data(),    m,         n,
                                         k,        transpose_a, transpose_b, accumulate};
        if (way >= 2 && m * n * k > 0) {
          cpu::builtin_gemm(workers, gemm);
        } else {
          cpu::compute(workers, gemm);
        }
        c.check(
            [&](Index i) {
              return product[zp::detail::to_size(i)] + (accumulate ? before[i] : 0.0);
            },
            2e-7 * static_cast<double>(k + 2));
      }
    });
  }
}

struct AttentionResults {
  std::vector<double> out, log_sum_exp, dq, dk, dv;
};

/// The textbook formulas in fp64. Backward starts from `stored_out`, as the kernel must.
template <class T>
AttentionResults textbook_attention(const kernels::AttentionShape& s, const Array<T>& q,
                                    const Array<T>& k, const Array<T>& v, const Array<T>& dout,
                                    const Array<T>& stored_out,
                                    const kernels::AttentionDropout& dropout,
                                    const Packed& packed = {}) {
  using zp::detail::to_size;
  const std::vector<double> like_q(to_size(s.batch * s.sequence * s.heads * s.head_size));
  const std::vector<double> like_k(to_size(s.batch * s.sequence * s.kv_heads * s.head_size));
  AttentionResults r{like_q, {}, like_q, like_k, like_k};
  for (Index task = 0; task < s.batch * s.heads * s.sequence; ++task) {
    const Index query = task % s.sequence;
    const Index head = task / s.sequence % s.heads;
    const Index first_row = task / s.sequence / s.heads * s.sequence;
    const Index qi = (((first_row + query) * s.heads) + head) * s.head_size;
    const auto ki = [&](Index key) {
      return (((first_row + key) * s.kv_heads) + (head / (s.heads / s.kv_heads))) * s.head_size;
    };
    const auto dot = [&](const Array<T>& x, Index i, const Array<T>& y, Index j) {
      return sum_over(s.head_size, [&](Index d) { return x[i + d] * y[j + d]; });
    };
    const auto sees = [&](Index key) {
      return packed.rows() == 0 ||
             packed.together(first_row / s.sequence, dropout.first_query + query,
                             dropout.first_key + key);
    };
    const auto weight = [&](Index key) {
      return sees(key) ? std::exp(dot(q, qi, k, ki(key)) * s.scale) : 0.0;
    };
    const Index keys = s.causal ? query + 1 : s.sequence;
    const double total = sum_over(keys, weight);
    const double overlap = dot(dout, qi, stored_out, qi);
    r.log_sum_exp.push_back(std::log(total));
    for (Index key = 0; key < keys; ++key) {
      if (!sees(key)) continue;
      const double p = weight(key) / total;
      const bool kept =
          zp::detail::keeps_weight(dropout.noise, first_row / s.sequence, dropout.first_head + head,
                                   dropout.first_query + query, dropout.first_key + key);
      const double factor = kept ? dropout.noise.scale : 0.0;
      const double dscore = p * ((factor * dot(dout, qi, v, ki(key))) - overlap) * s.scale;
      for (Index d = 0; d < s.head_size; ++d) {
        r.out[to_size(qi + d)] += factor * p * v[ki(key) + d];
        r.dq[to_size(qi + d)] += dscore * k[ki(key) + d];
        r.dk[to_size(ki(key) + d)] += dscore * q[qi + d];
        r.dv[to_size(ki(key) + d)] += factor * p * dout[qi + d];
      }
    }
  }
  return r;
}

/// The offsets of `dropout` also say where the arrays lie in `packed`.
template <class T>
void check_attention(const kernels::AttentionShape& s, double slack,
                     const kernels::AttentionDropout& dropout = {}, const Packed& packed = {}) {
  INFO("sequence ", s.sequence, ", head size ", s.head_size, ", causal ", s.causal);
  const Index q_size = s.batch * s.sequence * s.heads * s.head_size;
  const Index k_size = q_size / s.heads * s.kv_heads;
  Array<T> q(q_size, 1), k(k_size, 2), v(k_size, 3), dout(q_size, 4);
  const std::vector<kernels::Span> spans = packed.spans();
  const kernels::AttentionDocuments documents{
      {spans.empty() ? nullptr : spans.data(), packed.length()},
      dropout.first_query,
      dropout.first_key};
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
    const AttentionResults wanted = textbook_attention(s, q, k, v, dout, out, dropout, packed);
    const auto check = [&](const auto& array, const std::vector<double>& values) {
      array.check([&](Index i) { return values[zp::detail::to_size(i)]; }, slack);
    };
    check(out, wanted.out);
    check(log_sum_exp, wanted.log_sum_exp);
    check(dq, wanted.dq);
    check(dk, wanted.dk);
    check(dv, wanted.dv);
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
    const auto check = [&](const auto& array, const std::vector<double>& values) {
      array.check([&](Index i) { return values[zp::detail::to_size(i)]; }, 2e-5);
    };
    check(out, wanted.out);
    check(dq, wanted.dq);
    check(dk, wanted.dk);
    check(dv, wanted.dv);
  });
}

}  // namespace

TEST_CASE("matrix products match fp64, through oneDNN and the built-in code") {
  const Index sizes[][3] = {{1, 1, 1},     {0, 3, 2},     {3, 2, 0},      {7, 19, 5},
                            {50, 259, 9},  {13, 17, 530}, {1100, 3, 260}, {12, 64, 1030},
                            {7, 520, 513}, {8, 203, 67},  {100, 5, 71},   {67, 8, 64}};
  for (const auto& [m, n, k] : sizes) {
    check_gemm<float, float>(m, n, k);
    check_gemm<zp::BFloat16, float>(m, n, k);
    check_gemm<zp::BFloat16, zp::BFloat16>(m, n, k);
    check_gemm<zp::Float16, float>(m, n, k);
    check_gemm<zp::Float16, zp::Float16>(m, n, k);
  }
}

#ifdef ZEROPAR_WITH_ONEDNN
TEST_CASE("oneDNN takes the products that it has instructions for") {
  cpu::OneDnn onednn(1);
  Array<float> a(4096, 1), c(4096, 2);
  const auto takes = [&](zp::DType in) {
    return onednn.multiply({in, zp::DType::fp32, 64, 64, 64, false, true, false}, a.data(),
                           a.data(), c.data());
  };
  CHECK(takes(zp::DType::fp32));
  if (zp::Cpu::prefers_bf16()) CHECK(takes(zp::DType::bf16));
}
#endif

TEST_CASE_TEMPLATE("blocked attention matches the textbook formulas", T, float, zp::BFloat16,
                   zp::Float16) {
  for (const bool causal : {true, false}) {
    check_attention<T>({1, 1, 1, 1, 1, 1.0F, causal}, 2e-5);
    check_attention<T>({0, 5, 2, 1, 4, 0.5F, causal}, 2e-5);
    check_attention<T>({2, 33, 4, 2, 10, 0.3F, causal}, 2e-5);
    check_attention<T>({1, 101, 2, 1, 70, 0.12F, causal}, 2e-5);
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
  }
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
  // Blocks of a ring, in which some queries see no key and some keys no query.
  check_attention<T>({rows, 70, 2, 1, 3, 0.5F, false}, 2e-5, {noise, 0, 70, 0}, packed);
  check_attention<T>({rows, 70, 2, 1, 3, 0.5F, false}, 2e-5, {{}, 0, 0, 70}, packed);
}

TEST_CASE("attention skips the blocks of other documents") {
  // Masking alone would let the NaNs of the outer two through, as 0 times NaN.
  constexpr Index length = 3 * Index{192}, size = 4, count = length * size;
  const std::vector<kernels::Span> spans = Packed(length, {{191, 383}}).spans();
  const kernels::AttentionDocuments documents{{spans.data(), length}};
  const kernels::AttentionShape shape{1, length, 1, 1, size, 0.5F, false};
  Array<float> x(count, 1), out(count, 2), dq(count, 3), dk(count, 4), dv(count, 5),
      total(length, 6);
  x.data()[0] = x.data()[count - 1] = NAN;
  for_each_path([&](cpu::Workers& workers) {
    cpu::compute(workers,
                 kernels::AttentionForward<float>{
                     out.data(), total.data(), x.data(), x.data(), x.data(), shape, {}, documents});
    cpu::compute(workers, kernels::AttentionBackward<float>{dq.data(),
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
    for (Array<float>* result : {&out, &dq, &dk, &dv}) {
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
    return cpu::AttentionBlocks({1, sequence, 1, 1, 64, 1.0F, true}, cpu::widest_isa(), true,
                                nullptr)
        .floats();
  };
  CHECK(floats(16384) < 16 * floats(1024));
}

}  // namespace test::matrix_test
