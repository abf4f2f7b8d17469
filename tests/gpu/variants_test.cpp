// GPT, experts, distillation, generation and other inputs on the CUDA back end, against one CPU
// rank.

#include "gpu/variants.hpp"

namespace test::variants_test {

TEST_SUITE_BEGIN("training");

TEST_CASE("a captured step routes tokens, distils and is followed by generation, as on the CPU") {
  const Run run = lesson_on_gpu({.captured = true});
  check_agrees(run, lesson_on_cpu({}));
  CHECK(run.same_bits_as(lesson_on_gpu({})));
  check_mentions(error_of([] { lesson_on_gpu({.capacity = 0.0F, .captured = true}); }),
                 {"cannot be captured", "give them a capacity"});
}

TEST_CASE("a model of gates, concatenation and a binary loss agrees with the CPU") {
  check_agrees(scorer_on_gpu({}), scorer_on<zp::Cpu>({}));
}

TEST_SUITE_BEGIN("nccl");

TEST_CASE("experts trade their tokens through NCCL, with and without a capacity") {
  check_agrees(
      lesson_on_gpu({{{.dp = 2, .cp = 2, .ep = 2}, 3, 2, {.recompute = {zp::Region::full}}}}),
      lesson_on_cpu({}));
  check_agrees(lesson_on_gpu({{{.dp = 4, .ep = 4}, 2}, 0.0F}), lesson_on_cpu({{}, 0.0F}));
  // The cut falls after the teacher, which generation does not run.
  check_agrees(lesson_on_gpu({{{.tp = 2, .pp = 2}, 0, 2}}), lesson_on_cpu({}));
}

TEST_CASE("spliced frames, padding, a class at the last token and an operation from outside") {
  check_agrees(other_inputs_on_gpu({{.tp = 2, .cp = 2}, 3}), other_inputs_on_cpu({}));
}

}  // namespace test::variants_test
