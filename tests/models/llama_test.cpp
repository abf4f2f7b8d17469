#include "support/cpu.hpp"

namespace test::llama_test {

using Kind = zp::Collective::Kind;
using Serial = zp::Llama<>;
using Split = zp::Llama<zp::LlamaTensorParallel>;

TEST_SUITE_BEGIN("models");

namespace {

constexpr zp::LlamaConfig small{.vocabulary = 37,
                                .hidden = 24,
                                .intermediate = 35,
                                .layers = 2,
                                .heads = 8,
                                .kv_heads = 4,
                                .head_size = 4,
                                .attention_bias = true,
                                .mlp_bias = true,
                                .init_deviation = 0.2F};

template <class Model, class Precision = zp::Fp32>
Run run_llama(Layout layout, const zp::LlamaConfig& config = small,
              const zp::Shape& shape = {7, 9}) {
  layout.options.clip = 1.0F;
  const auto batches = text_batches(shape, config.vocabulary);
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, batches, text_loss);
  };
  // One element's gradient here is 3e-9, whose rounding the usual epsilon would turn into a step.
  return run_on<Model, Precision>(layout, {.epsilon = 1e-5F, .weight_decay = 0.1F}, body, config);
}

template <class Model>
std::vector<Launch> step_launches(Index layers) {
  zp::LlamaConfig config = small;
  config.layers = layers;
  std::vector<Launch> seen;
  const auto body = [&](auto& rank, auto& engine) {
    auto mine = launches_of(rank, [&] { engine.step(text_batches({2, 9}, 37)[0], text_loss); });
    if (rank.index() == 0) seen = mine;
  };
  with_engine<Model>({{.tp = 2}}, {}, body, config);
  return seen;
}

}  // namespace

// Seven samples on four ranks in two micro-batches: shares are uneven, and one is empty.
TEST_CASE("every ZeRO stage on dp 1 to 4 and tp 1, 2 and 4 agrees with one rank") {
  for (const bool tied : {false, true}) {
    zp::LlamaConfig config = small;
    config.tied_head = tied;
    const Run reference = run_llama<Serial>({}, config);
    for (int stage = 0; stage <= 3; ++stage) {
      for (int dp = 1; dp <= 4; ++dp) {
        for (const int tp : {1, 2, 4}) {
          const Layout layout{{dp, tp}, stage, tied ? 1 : 2};
          INFO(layout.name(), ", tied ", tied);
          const Run run = run_llama<Split>(layout, config);
          CHECK(same_bits(run.initial, reference.initial));
          check_agrees(run, reference);
          check_updates(run, reference);
        }
      }
    }
  }
}

TEST_CASE("bf16 stays within 5% of fp32, and a repeated run has the same bits") {
  const Run reference = run_llama<Serial>({});
  for (int stage = 0; stage <= 3; ++stage) {
    const Layout layout{{.dp = 3, .tp = 2}, stage, 2};
    const Run run = run_llama<Split, zp::Bf16>(layout);
    check_curves(run, reference, 0.05);
    check_gradients(run.gradients, reference.gradients, 0.05, 0.001);
    CHECK(run_llama<Split, zp::Bf16>(layout).same_bits_as(run));
    CHECK(run_llama<Split>(layout).same_bits_as(run_llama<Split>(layout)));
  }
}

TEST_CASE("several threads per rank agree with one, and repeat their bits") {
  const zp::LlamaConfig wide{
      .vocabulary = 300, .hidden = 64, .intermediate = 280, .layers = 1, .heads = 4};
  Layout layout{{.dp = 2}, 3};
  layout.launch.threads = zp::detail::cpu::has_openmp ? 3 : 1;
  const Run run = run_llama<Split>(layout, wide, {4, 70});
  check_agrees(run, run_llama<Serial>({}, wide, {4, 70}));
  CHECK(run_llama<Split>(layout, wide, {4, 70}).same_bits_as(run));
}

TEST_CASE("tensor parallelism costs two all-reduces per block and direction") {
  for (const Index layers : {1, 3}) {
    const auto seen = step_launches<Split>(layers);
    const Traffic both = traffic(seen, zp::Axis::tp, Kind::all_reduce, "an activation");
    const Traffic backward =
        traffic(seen, zp::Axis::tp, Kind::all_reduce, "an activation's gradient");
    CHECK(both.calls - backward.calls == (2 * layers) + 1);  // and the embedding's
    CHECK(backward.calls == (2 * layers) + 1);               // and the head's
    CHECK(both.elements == both.calls * 2 * 9 * small.hidden);
    CHECK(traffic(seen, zp::Axis::tp, Kind::all_gather).elements == 3 * 2 * 9);  // never the logits
    CHECK(static_cast<Index>(seen.size()) == both.calls + 2);  // with that, and the gradient norm
  }
}

TEST_CASE("the empty plan communicates nothing on the tensor axis") {
  CHECK(step_launches<Serial>(2).empty());
  check_agrees(run_llama<Serial>({{.dp = 2, .tp = 2}, 3}), run_llama<Serial>({}));
}

TEST_CASE(
    "the same Llama runs under a plan that gathers everything, with heads that tp does not "
    "divide") {
  using Gathered = zp::Plan<zp::Rule<"*.o_proj", zp::RowWise, zp::SplitInput>,
                            zp::Rule<"*", zp::ColWise, zp::GatherOutput>>;
  check_agrees(run_llama<zp::Llama<Gathered>>({{.dp = 2, .tp = 3}, 3}), run_llama<Serial>({}));
}

TEST_CASE("sizes that do not fit are refused at construction with both numbers") {
  check_mentions(error_of([] { run_llama<Split>({{.tp = 3}}); }), {"8 heads", "tp=3"});
  check_mentions(error_of([] { run_llama<Split>({{.tp = 16}}); }), {"8 heads", "tp=16"});
  zp::LlamaConfig config = small;
  config.kv_heads = 3;
  check_mentions(error_of([&] { run_llama<Serial>({}, config); }), {"8 heads", "3 key/value"});
}

}  // namespace test::llama_test
