#include "zeropar/backend/cuda/attention.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdint>
#include <functional>
#include <set>
#include <vector>

#include "attention_bounds.hpp"
#include "harness.hpp"
#include "support/packed.hpp"
#include "zeropar/backend/cpu/attention.hpp"
#include "zeropar/backend/cpu/merge_attention.hpp"
#include "zeropar/backend/cuda/elementwise.hpp"
#include "zeropar/backend/cuda/merge_attention.hpp"

namespace zeropar::kernel_test::attention_test {
namespace {

using test::Packed;

struct Case {
  Index batch = 1;
  Index sequence = 1;
  Index heads = 1;
  Index kv_heads = 1;
  Index head_size = 64;
  Alignment alignment = Alignment::aligned;
  Values q = uniform(1);
  Values k = uniform(2);
  std::uint32_t threshold = 0;
  Index first_head = 0, first_query = 0, first_key = 0;
  Packed packed{};
  Index keys = sequence;
  std::int32_t window = 0;
  float cap = 0.0F;

  Index queries() const { return batch * sequence * heads; }
  Index q_elements() const { return queries() * head_size; }
  Index kv_elements() const { return batch * keys * kv_heads * head_size; }
};

/// In the order of `place_arrays`.
enum Result : std::uint8_t { out, log_sum_exp, dq, dk, dv };

template <class S>
struct Passes {
  kernels::AttentionForward<S> forward;
  kernels::AttentionBackward<S> backward;
};

template <class S, class T>
Passes<S> place_arrays(Arrays<S, T>& arrays, const Case& c, bool causal) {
  const float scale = 1.0F / std::sqrt(static_cast<float>(std::max<Index>(c.head_size, 1)));
  kernels::AttentionForward<S> f{};
  kernels::AttentionBackward<S> b{};
  b.shape = f.shape = {c.batch, c.sequence, c.heads, c.kv_heads, c.head_size,
                       scale,   causal,     c.keys,  c.cap};
  f.out = arrays.output(c.q_elements());
  f.log_sum_exp = arrays.floats(c.queries());
  b.dq = arrays.output(c.q_elements());
  b.dk = arrays.output(c.kv_elements());
  b.dv = arrays.output(c.kv_elements());
  b.q = f.q = arrays.input(c.q_elements(), c.q);
  b.k = f.k = arrays.input(c.kv_elements(), c.k);
  b.v = f.v = arrays.input(c.kv_elements(), uniform(3));
  b.dout = arrays.input(c.q_elements(), uniform(4));
  b.dropout = f.dropout = {noise_in(arrays, c.threshold), c.first_head, c.first_query, c.first_key};
  if (c.packed.rows() > 0) {
    f.documents.table = {arrays.copy_of(c.packed.spans()), c.packed.length()};
  }
  f.documents.first_query = c.first_query;
  f.documents.first_key = c.first_key;
  f.documents.window = c.window;
  b.documents = f.documents;
  return {f, b};
}

/// Backward starts from the CPU's forward results on both sides, so each pass is judged alone.
/// A query that saw no key is taken to have seen some elsewhere.
template <class S, class T>
void give_forward_results(Arrays<S, T>& arrays, const Case& c, kernels::AttentionBackward<S>& to,
                          const kernels::AttentionForward<float>& from) {
  to.out = arrays.input(c.q_elements(), [&](Index i) { return from.out[i]; });
  to.log_sum_exp = arrays.floats(c.queries(), [&](Index i) {
    return from.log_sum_exp[i] == -infinity ? 0.0F : from.log_sum_exp[i];
  });
}

void check_within(const char* name, const Block& actual, const Block& expected,
                  const std::vector<float>& bounds) {
  CHECK(actual.margins_are_untouched());
  REQUIRE(to_size(actual.count()) == bounds.size());
  for (Index i = 0; i < actual.count(); ++i) {
    // Both sides may flush a probability that is no normal fp32 number.
    constexpr float flushed = 0x1p-110F;
    const float allowed =
        bounds[to_size(i)] + (one_rounding(actual.dtype, actual[i]) / 2) + flushed;
    if (actual[i] == -infinity && expected[i] == -infinity) continue;  // a query with no key
    if (std::isfinite(actual[i]) && std::fabs(actual[i] - expected[i]) <= allowed) continue;
    FAIL_CHECK(detail::concat(name, "[", i, "] is ", actual[i], ", but the CPU has ", expected[i],
                              " and rounding explains only ", allowed));
    return;
  }
}

/// Compares both passes with the CPU's fp32 kernels on the same rounded inputs, and then with
/// themselves, replayed from a graph.
template <class T>
void compare(Queue& queue, const Case& c, bool causal) {
  INFO("batch ", c.batch, ", sequence ", c.sequence, ", heads ", c.heads, " over ", c.kv_heads,
       " of size ", c.head_size, ", causal ", causal, ", from query ", c.first_query, " and key ",
       c.first_key);
  detail::cpu::Workers workers(1, detail::cpu::chosen_isa());
  Arrays<float, T> host(nullptr, Alignment::aligned);
  Passes<float> reference = place_arrays(host, c, causal);
  compute(workers, reference.forward);
  give_forward_results(host, c, reference.backward, reference.forward);
  compute(workers, reference.backward);

  const auto on_gpu = [&](bool captured) {
    Arrays<T, T> device(&queue, c.alignment);
    Passes<T> passes = place_arrays(device, c, causal);
    give_forward_results(device, c, passes.backward, reference.forward);
    const auto issue = [&] {
      compute(queue, passes.forward);
      compute(queue, passes.backward);
    };
    run_on(queue, issue, captured);
    return std::move(device).finish();
  };
  const std::vector<Block> actual = on_gpu(false);
  const std::vector<Block> replayed = on_gpu(true);
  for (std::size_t i = 0; i < actual.size(); ++i) CHECK((actual[i].bytes == replayed[i].bytes));

  const std::set<Index> fast = c.cap == 0.0F      ? std::set<Index>{32, 40, 64, 80, 96, 128, 256}
                               : c.threshold == 0 ? std::set<Index>{128, 256}
                                                  : std::set<Index>{};
  const bool tensor_cores = c.alignment == Alignment::aligned && fast.contains(c.head_size);
  const AttentionBounds bounds(reference.backward, tensor_cores ? dtype_of<T> : DType::fp32);
  const std::vector<Block> expected = std::move(host).finish();
  check_within("out", actual[out], expected[out], bounds.out);
  check_within("log_sum_exp", actual[log_sum_exp], expected[log_sum_exp], bounds.log_sum_exp);
  check_within("dq", actual[dq], expected[dq], bounds.dq);
  check_within("dk", actual[dk], expected[dk], bounds.dk);
  check_within("dv", actual[dv], expected[dv], bounds.dv);
}

template <class T>
void compare(Queue& queue, const Case& c) {
  compare<T>(queue, c, true);
  compare<T>(queue, c, false);
}

/// Cuts one sequence into two blocks, as ring attention does, and compares with the CPU's whole.
template <class T>
void compare_by_blocks(Queue& queue, const Case& c, bool causal) {
  INFO("head size ", c.head_size, ", causal ", causal);
  detail::cpu::Workers workers(1, detail::cpu::chosen_isa());
  Arrays<float, T> host(nullptr, Alignment::aligned);
  Passes<float> reference = place_arrays(host, c, causal);
  compute(workers, reference.forward);
  give_forward_results(host, c, reference.backward, reference.forward);
  compute(workers, reference.backward);

  Arrays<T, T> device(&queue, Alignment::aligned);
  Passes<T> whole = place_arrays(device, c, causal);
  give_forward_results(device, c, whole.backward, reference.forward);
  const Index length = c.sequence / 2;
  const Index rows = c.heads * length;
  const Index q_size = c.q_elements() / 2;
  const Index kv_size = c.kv_elements() / 2;
  Memory sums(&queue, Alignment::aligned);
  float* out_sum = sums.floats(2 * q_size, constant(0));
  float* dq_sum = sums.floats(2 * q_size, constant(0));
  float* dk_sum = sums.floats(2 * kv_size, constant(0));
  float* dv_sum = sums.floats(2 * kv_size, constant(0));
  for (const Index i : {0, 1}) {
    const float* so_far = device.floats(rows, constant(-infinity));
    const float* total = device.floats(rows, [&](Index r) {
      return reference.forward.log_sum_exp[(r / length * c.sequence) + (i * length) + (r % length)];
    });
    for (Index j = 0; j < (causal ? i + 1 : 2); ++j) {
      kernels::AttentionBackward<T> b = whole.backward;
      b.shape.sequence = b.shape.other_sequence = length;
      b.shape.causal = causal && i == j;
      b.dropout.first_query = i * length;
      b.dropout.first_key = j * length;
      b.log_sum_exp = total;
      for (const T** x : {&b.dout, &b.q, &b.out}) *x += i * q_size;
      for (const T** x : {&b.k, &b.v}) *x += j * kv_size;
      const kernels::AttentionForward<T> f{
          whole.forward.out, whole.forward.log_sum_exp, b.q, b.k, b.v, b.shape, b.dropout};
      float* merged = device.floats(rows);
      compute(queue, f);
      compute(queue, kernels::MergeAttention<T>{out_sum + (i * q_size), merged, so_far, f.out,
                                                f.log_sum_exp, 1, length, c.heads, c.head_size});
      so_far = merged;
      compute(queue, b);
      compute(queue, kernels::Accumulate<T>{dq_sum + (i * q_size), b.dq, q_size});
      compute(queue, kernels::Accumulate<T>{dk_sum + (j * kv_size), b.dk, kv_size});
      compute(queue, kernels::Accumulate<T>{dv_sum + (j * kv_size), b.dv, kv_size});
    }
  }

  // Rounding each block's results to `T` costs at most what rounding its weights does.
  AttentionBounds bounds(reference.backward, dtype_of<T>);
  for (auto* bound : {&bounds.out, &bounds.dq, &bounds.dk, &bounds.dv}) {
    for (float& x : *bound) x *= 2;
  }
  const std::vector<Block> actual = std::move(sums).finish();
  const std::vector<Block> expected = std::move(host).finish();
  check_within("out", actual[0], expected[out], bounds.out);
  check_within("dq", actual[1], expected[dq], bounds.dq);
  check_within("dk", actual[2], expected[dk], bounds.dk);
  check_within("dv", actual[3], expected[dv], bounds.dv);
}

TEST_CASE_TEMPLATE("CUDA flash attention agrees with the CPU around every tile size", T, BFloat16,
                   Float16) {
  Queue queue;
  for (const Index head_size : {64, 128}) {
    for (const Index sequence : {1, 17, 31, 33, 63, 64, 65, 127, 128, 129, 290}) {
      compare<T>(queue, {.sequence = sequence, .head_size = head_size});
    }
  }
}

TEST_CASE_TEMPLATE("CUDA flash attention takes its other head sizes, with all its options", T,
                   BFloat16, Float16) {
  Queue queue;
  for (const Index head_size : {32, 40, 80, 96, 256}) {
    compare<T>(queue, {.sequence = 131, .heads = 2, .head_size = head_size});
    compare<T>(queue, {.batch = 2,
                       .sequence = 33,
                       .heads = 2,
                       .kv_heads = 2,
                       .head_size = head_size,
                       .threshold = 20000});
    compare<T>(queue, {.sequence = 70, .head_size = head_size, .packed = {70, {{20, 41}}}});
  }
}

TEST_CASE_TEMPLATE("CUDA attention takes a window, with documents and across a ring's pieces", T,
                   float, BFloat16) {
  Queue queue;
  for (const std::int32_t window : {1, 33, 140})
    compare<T>(queue, {.sequence = 290, .window = window}, true);
  compare<T>(queue, {.sequence = 150, .head_size = 256, .window = 20}, true);
  compare<T>(queue,
             {.sequence = 150, .threshold = 20000, .packed = {150, {{20, 91}}}, .window = 40},
             true);
  compare<T>(queue, {.sequence = 140, .first_query = 140, .window = 10}, false);
}

TEST_CASE_TEMPLATE("CUDA attention caps its scores", T, float, BFloat16, Float16) {
  Queue queue;
  for (const Index head_size : {24, 128, 256})
    compare<T>(queue,
               {.sequence = 70, .heads = 2, .head_size = head_size, .window = 50, .cap = 0.7F},
               true);
  compare<T>(queue, {.sequence = 33, .head_size = 128, .threshold = 20000, .cap = 0.7F});
}

TEST_CASE("CUDA flash attention with heads of 256 agrees with the CPU around its smaller tiles") {
  Queue queue;
  for (const Index sequence : {1, 15, 16, 17, 32, 33, 64, 65})
    compare<BFloat16>(queue, {.sequence = sequence, .head_size = 256});
  // A warp's 16 queries lie within one span of dropout's mask, or across two.
  for (const Index first_query : {7, 16, 17, 29}) {
    compare<BFloat16>(queue,
                      {.sequence = 35,
                       .head_size = 256,
                       .threshold = 20000,
                       .first_query = first_query,
                       .first_key = 9},
                      false);
  }
  // A ring's block, in which whole tiles see no key.
  compare<BFloat16>(
      queue, {.sequence = 80, .head_size = 256, .first_query = 80, .packed = {160, {{90}}}}, false);
}

TEST_CASE_TEMPLATE("CUDA flash attention adds up grouped heads", T, BFloat16, Float16) {
  Queue queue;
  const Index blocks = detail::cuda::attention::balanced_blocks(queue.multiprocessors());
  for (const Index head_size : {64, 128}) {
    // A part for each query head, then parts of 2 heads and 1, then whole groups in one block.
    compare<T>(queue, {.sequence = 131, .heads = 4, .kv_heads = 2, .head_size = head_size});
    compare<T>(queue, {.batch = blocks / 2, .sequence = 9, .heads = 3, .head_size = head_size});
    compare<T>(queue, {.batch = (blocks / 4) + 1,
                       .sequence = 70,
                       .heads = 4,
                       .kv_heads = 2,
                       .head_size = head_size});
  }
}

TEST_CASE_TEMPLATE("CUDA attention agrees with the CPU at any head size", T, float, BFloat16,
                   Float16) {
  Queue queue;
  compare<T>(queue, {.batch = 2, .sequence = 1, .heads = 2, .head_size = 1});
  compare<T>(queue, {.batch = 2, .sequence = 63, .heads = 4, .kv_heads = 2, .head_size = 7});
  compare<T>(queue, {.sequence = 65, .heads = 2, .kv_heads = 2, .head_size = 88});
  compare<T>(queue, {.sequence = 20, .heads = 2, .head_size = 261});
}

TEST_CASE("CUDA attention in fp32 agrees with the CPU over several tiles") {
  Queue queue;
  compare<float>(queue, {.sequence = 64, .head_size = 64});
  compare<float>(queue, {.sequence = 128, .head_size = 128});
  compare<float>(queue, {.sequence = 70, .head_size = 256});
  compare<float>(queue, {.sequence = 150, .heads = 7, .head_size = 12});
}

TEST_CASE_TEMPLATE("CUDA attention takes arrays at any alignment", T, float, BFloat16, Float16) {
  Queue queue;
  compare<T>(queue, {.sequence = 37, .heads = 2, .alignment = Alignment::shifted});
  compare<T>(queue, {.sequence = 37, .head_size = 128, .alignment = Alignment::staggered});
}

TEST_CASE_TEMPLATE("CUDA attention survives scores whose exponential is out of range", T, float,
                   BFloat16, Float16) {
  Queue queue;
  for (const Index head_size : {24, 64, 128}) {
    compare<T>(queue, {.sequence = 140, .head_size = head_size, .q = uniform(1, -100, 100)});
    // Every real score is far below zero, which is the score of a padding key.
    compare<T>(
        queue,
        {.sequence = 37, .head_size = head_size, .q = uniform(1, 4, 6), .k = uniform(2, -6, -4)});
  }
}

TEST_CASE_TEMPLATE("CUDA attention drops the CPU's weights at any offset", T, float, BFloat16,
                   Float16) {
  Queue queue;
  for (const Index head_size : {12, 64, 128}) {
    if (std::is_same_v<T, float> && head_size > 12) continue;  // all would take the same kernels
    Case c{.sequence = 131, .head_size = head_size, .threshold = 20000};
    compare<T>(queue, c, true);
    c.first_query = 31;
    c.first_key = 1039;
    compare<T>(queue, c, false);
    c = {.batch = 2,
         .sequence = 35,
         .heads = 4,
         .kv_heads = 2,
         .head_size = head_size,
         .threshold = 40000,
         .first_head = 3,
         .first_query = 77,
         .first_key = 8};
    compare<T>(queue, c, true);
  }
}

TEST_CASE("CUDA flash attention gives each head of a group its own mask") {
  Queue queue;
  const Index blocks = detail::cuda::attention::balanced_blocks(queue.multiprocessors());
  compare<BFloat16>(queue, {.batch = blocks / 2, .sequence = 9, .heads = 3, .threshold = 20000},
                    true);
}

TEST_CASE_TEMPLATE("CUDA attention takes keys of another length", T, float, BFloat16) {
  Queue queue;
  for (const auto& [queries, keys] : {std::pair{5, 150}, {131, 33}}) {
    compare<T>(queue, {.batch = 2, .sequence = queries, .heads = 2, .head_size = 32, .keys = keys},
               false);
    compare<T>(queue, {.sequence = queries, .threshold = 9000, .keys = keys}, false);
  }
}

TEST_CASE_TEMPLATE("CUDA attention keeps to documents", T, float, BFloat16, Float16) {
  Queue queue;
  const Packed packed = Packed::edge_cases(290);
  const Packed two(290, {{100, 140, 199}, {3, 280}});
  for (const Index head_size : {12, 64, 128}) {
    if (std::is_same_v<T, float> != (head_size == 12)) continue;  // all share the general code
    if (!std::is_same_v<T, Float16>) {
      compare<T>(
          queue,
          {.batch = packed.rows(), .sequence = 290, .head_size = head_size, .packed = packed});
    }
    compare<T>(queue,
               {.batch = 2,
                .sequence = 290,
                .heads = 2,
                .head_size = head_size,
                .threshold = 20000,
                .packed = two},
               true);
  }
}

TEST_CASE_TEMPLATE("CUDA attention takes a ring's blocks, in which a query may see no key", T,
                   float, BFloat16) {
  Queue queue;
  const Packed packed(290, {{}, {144}, {10, 150}, {135, 280}});
  for (const Index head_size : {12, 64, 128}) {
    if (std::is_same_v<T, float> != (head_size == 12)) continue;
    Case c{
        .batch = 4, .sequence = 145, .head_size = head_size, .first_query = 145, .packed = packed};
    compare<T>(queue, c, false);
    c.first_key = 145;
    compare<T>(queue, c, true);
    c.first_query = 0;
    c.heads = 2;
    c.threshold = 20000;
    compare<T>(queue, c, false);
  }
}

TEST_CASE("CUDA attention skips the tiles of other documents") {
  Queue queue;
  for (const Index head_size : {12, 64, 128}) {
    CAPTURE(head_size);
    // Masking alone would let the NaNs of the outer two through, as 0 times NaN.
    const Case c{.sequence = 384, .head_size = head_size, .packed = {384, {{127, 255}}}};
    const Index count = c.q_elements();
    Arrays<BFloat16, BFloat16> device(&queue, Alignment::aligned);
    auto [forward, backward] = place_arrays(device, c, false);
    backward.dout = backward.q = backward.k = backward.v = forward.q = forward.k = forward.v =
        device.input(count, planted(planted(uniform(1), 0, not_a_number), count - 1, not_a_number));
    backward.out = forward.out;
    backward.log_sum_exp = forward.log_sum_exp;
    compute(queue, forward);
    compute(queue, backward);
    const std::vector<Block> results = std::move(device).finish();
    for (const Result result : {out, dq, dk, dv}) {
      float middle = 0.0F;
      for (Index i = count / 3; i < 2 * count / 3; ++i) middle += results[result][i];
      CHECK(std::isfinite(middle));
      CHECK(std::isnan(results[result][0]));
    }
  }
}

TEST_CASE_TEMPLATE("CUDA attention by blocks, merged, is the whole attention", T, float, BFloat16) {
  Queue queue;
  const Index head_size = std::is_same_v<T, float> ? 10 : 64;
  for (const bool causal : {true, false}) {
    compare_by_blocks<T>(
        queue, {.sequence = 74, .heads = 2, .head_size = head_size, .threshold = 20000}, causal);
  }
}

TEST_CASE_TEMPLATE("CUDA MergeAttention", T, float, BFloat16, Float16) {
  Harness harness;
  const Index sizes[][4] = {{0, 3, 2, 4}, {2, 0, 2, 4},   {2, 3, 0, 4},   {2, 3, 2, 0},
                            {2, 5, 3, 7}, {2, 19, 3, 24}, {1, 2, 1, 1028}};
  for (const auto& size : sizes) {
    CAPTURE(size[3]);
    const Index rows = size[0] * size[1] * size[2];
    // The first row has no keys so far, the second none at all, and the third no new ones.
    const auto totals = [](std::uint64_t stream, Index empty) {
      return planted(planted(uniform(stream, 95, 100), 1, -infinity), empty, -infinity);
    };
    harness.compare<T>(Match::close, [&]<class S>(Arrays<S, T>& a) {
      return kernels::MergeAttention<S>{a.floats(rows * size[3], uniform(1)),
                                        a.floats(rows),
                                        a.floats(rows, totals(2, 0)),
                                        a.input(rows * size[3], uniform(3)),
                                        a.floats(rows, totals(4, 2)),
                                        size[0],
                                        size[1],
                                        size[2],
                                        size[3]};
    });
  }
}

TEST_CASE_TEMPLATE("CUDA attention takes counts of zero", T, float, BFloat16) {
  Queue queue;
  compare<T>(queue, {.batch = 0, .sequence = 5});
  compare<T>(queue, {.sequence = 0});
  compare<T>(queue, {.sequence = 5, .heads = 0, .kv_heads = 0});
  compare<T>(queue, {.sequence = 5, .heads = 0});
  compare<T>(queue, {.sequence = 5, .head_size = 0});
  compare<T>(queue, {.sequence = 5, .heads = 0, .threshold = 20000});
  compare<T>(queue, {.sequence = 70, .head_size = 0, .threshold = 20000});
}

TEST_CASE("CUDA attention's backward pass carries an fp16 overflow into all three gradients") {
  Queue queue;
  for (const Index head_size : {24, 64}) {  // the general kernels, and flash
    for (const bool causal : {false, true}) {
      INFO("head size ", head_size, ", causal ", causal);
      const Case c{.sequence = 70, .head_size = head_size};
      const auto gradients = [&](float first_dout) {
        Arrays<Float16, Float16> device(&queue, Alignment::aligned);
        auto [forward, backward] = place_arrays(device, c, causal);
        backward.dout = device.input(c.q_elements(), planted(uniform(4), 0, first_dout));
        backward.out = forward.out;
        backward.log_sum_exp = forward.log_sum_exp;
        compute(queue, forward);
        compute(queue, backward);
        return std::move(device).finish();
      };
      const std::vector<Block> finite = gradients(1.0F), overflowed = gradients(infinity);
      for (const Result result : {dq, dk, dv}) {
        CHECK(std::isfinite(finite[result][0]));
        CHECK(!std::isfinite(overflowed[result][0]));
      }
    }
  }
}

TEST_CASE("CUDA attention says which limit a shape exceeds") {
  Queue queue;
  const auto refuses = [&](const kernels::AttentionShape& shape, const char* reason,
                           const kernels::AttentionDropout& dropout = {}) {
    kernels::AttentionForward<float> forward{};
    forward.shape = shape;
    forward.dropout = dropout;
    CHECK_THROWS_WITH_AS(compute(queue, forward), doctest::Contains(reason), Error);
  };
  refuses({1, Index{1} << 31, 1, 1, 64, 1.0F, true}, "a sequence of 2147483648 positions");
  refuses({1, 1, 1 << 25, 1, 64, 1.0F, true}, "33554432 heads of size 64 exceed");
  refuses({1, 1, 1, 1, 1 << 23, 1.0F, true}, "the head size 8388608 exceeds");
  refuses({1 << 20, 1 << 20, 4, 4, 8, 1.0F, true}, "use a smaller micro-batch");
  refuses({1, 1, 6, 4, 8, 1.0F, true}, "6 query heads are no multiple of 4");
  refuses({1, 1, 1, 1, 8, -1.0F, true}, "the scale must be positive");
  refuses({1, 1, 1, 1, 8, 1.0F, true}, "dropout over 2147483648 positions",
          {.noise = {.threshold = 1}, .first_key = INT_MAX});
}

TEST_CASE("a Divisor divides exactly up to the largest int") {
  for (const int value : {1, 2, 3, 7, 12, 528, 65535, 65537, 1 << 30, (1 << 30) + 1, INT_MAX}) {
    const detail::cuda::attention::Divisor divisor(value);
    const int last_multiple = INT_MAX / value * value;
    for (const int n : {0, 1, value - 1, value, last_multiple - 1, last_multiple, INT_MAX}) {
      CHECK(divisor.quotient(n) == n / value);
      CHECK(divisor.remainder(n) == n % value);
    }
  }
}

}  // namespace
}  // namespace zeropar::kernel_test::attention_test
