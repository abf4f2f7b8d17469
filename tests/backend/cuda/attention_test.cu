#include "zeropar/backend/cuda/attention.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#include "attention_bounds.hpp"
#include "harness.hpp"
#include "zeropar/backend/cpu/attention.hpp"

namespace zeropar::kernel_test {
namespace {

using detail::cuda::Queue;

struct Case {
  Index batch = 1;
  Index sequence = 1;
  Index heads = 1;
  Index kv_heads = 1;
  Index head_size = 64;
  Alignment alignment = Alignment::aligned;
  Values q = uniform(1);
  Values k = uniform(2);

  Index queries() const { return batch * sequence * heads; }
  Index q_elements() const { return queries() * head_size; }
  Index kv_elements() const { return batch * sequence * kv_heads * head_size; }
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
  b.shape = f.shape = {c.batch, c.sequence, c.heads, c.kv_heads, c.head_size, scale, causal};
  f.out = arrays.output(c.q_elements());
  f.log_sum_exp = arrays.floats(c.queries());
  b.dq = arrays.output(c.q_elements());
  b.dk = arrays.output(c.kv_elements());
  b.dv = arrays.output(c.kv_elements());
  b.q = f.q = arrays.input(c.q_elements(), c.q);
  b.k = f.k = arrays.input(c.kv_elements(), c.k);
  b.v = f.v = arrays.input(c.kv_elements(), uniform(3));
  b.dout = arrays.input(c.q_elements(), uniform(4));
  return {f, b};
}

/// Backward starts from the CPU's forward results on both sides, so each pass is judged alone.
template <class S, class T>
void give_forward_results(Arrays<S, T>& arrays, const Case& c, kernels::AttentionBackward<S>& to,
                          const kernels::AttentionForward<float>& from) {
  to.out = arrays.input(c.q_elements(), [&](Index i) { return from.out[i]; });
  to.log_sum_exp = arrays.floats(c.queries(), [&](Index i) { return from.log_sum_exp[i]; });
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
       " of size ", c.head_size, ", causal ", causal);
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

  const bool tensor_cores =
      c.alignment == Alignment::aligned && (c.head_size == 64 || c.head_size == 128);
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

TEST_CASE_TEMPLATE("CUDA flash attention agrees with the CPU around every tile size", T, BFloat16,
                   Float16) {
  Queue queue;
  for (const Index head_size : {64, 128}) {
    for (const Index sequence : {1, 17, 31, 33, 63, 64, 65, 127, 128, 129, 290}) {
      compare<T>(queue, {.sequence = sequence, .head_size = head_size});
    }
  }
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
  compare<T>(queue, {.sequence = 65, .heads = 2, .kv_heads = 2, .head_size = 80});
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

TEST_CASE_TEMPLATE("CUDA attention takes counts of zero", T, float, BFloat16) {
  Queue queue;
  compare<T>(queue, {.batch = 0, .sequence = 5});
  compare<T>(queue, {.sequence = 0});
  compare<T>(queue, {.sequence = 5, .heads = 0, .kv_heads = 0});
  compare<T>(queue, {.sequence = 5, .heads = 0});
  compare<T>(queue, {.sequence = 5, .head_size = 0});
}

TEST_CASE("CUDA attention says which limit a shape exceeds") {
  Queue queue;
  const auto refuses = [&](const kernels::AttentionShape& shape, const char* reason) {
    kernels::AttentionForward<float> forward{};
    forward.shape = shape;
    CHECK_THROWS_WITH_AS(compute(queue, forward), doctest::Contains(reason), Error);
  };
  refuses({1, Index{1} << 31, 1, 1, 64, 1.0F, true}, "a sequence of 2147483648 positions");
  refuses({1, 1, 1 << 25, 1, 64, 1.0F, true}, "33554432 heads of size 64 exceed");
  refuses({1, 1, 1, 1, 1 << 23, 1.0F, true}, "the head size 8388608 exceeds");
  refuses({1 << 20, 1 << 20, 4, 4, 8, 1.0F, true}, "use a smaller micro-batch");
  refuses({1, 1, 6, 4, 8, 1.0F, true}, "6 query heads are no multiple of 4");
  refuses({1, 1, 1, 1, 8, -1.0F, true}, "the scale must be positive");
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
}  // namespace zeropar::kernel_test
