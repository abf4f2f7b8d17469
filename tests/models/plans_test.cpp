// The plans of Paddle's test of `parallelize`, on a Llama with its options.

#include "support/llamas.hpp"

namespace test::plans_test {

using zp::ColWise;
using zp::Plan;
using zp::RowWise;
using zp::Rule;
using Kind = zp::Collective::Kind;

TEST_SUITE_BEGIN("models");

namespace {

/// Globs over names, and the placement on tp of each parameter that they are the first to match.
using Placements = std::vector<std::pair<std::string, std::string>>;

LlamaJob untied() {
  LlamaJob job;
  job.config.tied_head = false;
  job.config.mlp_bias = true;
  return job;
}

/// On Paddle's mesh, whose last axis is cp.
template <class ThePlan>
void check_plan(const LlamaJob& job, const Placements& expected, int cp = 1,
                zp::ContextMode mode = zp::ContextMode::ring) {
  const auto body = [&](auto& rank, auto& engine) {
    Run run = train(rank, engine, job.batches, text_loss);
    for (const zp::ParameterRecord& record : engine.parameters()) {
      const auto match = std::find_if(expected.begin(), expected.end(), [&](const auto& entry) {
        return zp::detail::glob_matches(entry.first, record.name);
      });
      CAPTURE(record.name);
      REQUIRE(match != expected.end());
      CHECK(to_string(record.placement(zp::Axis::tp)) == match->second);
      CHECK(record.placement(zp::Axis::dp) == zp::Replicate::placement);
      CHECK(record.placement(zp::Axis::cp) == zp::Replicate::placement);
    }
    const auto stage_of = [&](const char* name) {
      return to_string(engine.parameter(name).placement(zp::Axis::pp));
    };
    CHECK(stage_of("model.layers.1.mlp.up_proj.weight") == "Stage<0>");
    CHECK(stage_of("model.layers.2.mlp.up_proj.weight") == "Stage<1>");
    CHECK(stage_of("model.embed_tokens.weight") ==
          (job.config.tied_head ? "Replicate" : "Stage<0>"));
    return run;
  };
  const zp::Mesh mesh{2, 2, 2, cp, 1, {zp::Axis::dp, zp::Axis::pp, zp::Axis::tp, zp::Axis::cp}};
  const zp::EngineOptions options{.pipeline = {zp::ScheduleKind::zero_bubble}, .context = mode};
  check_agrees(run_on<zp::Llama<ThePlan>>({mesh, 2, 2, options}, steady_adamw, body, job.config),
               run_llama({}, job));
}

Placements megatron(Placements changes = {}) {
  changes.insert(changes.end(), {{"*o_proj.bias", "Replicate"},
                                 {"*down_proj.bias", "Replicate"},
                                 {"*o_proj.weight", "Shard<1>"},
                                 {"*down_proj.weight", "Shard<1>"},
                                 {"*_proj.*", "Shard<0>"},
                                 {"lm_head.weight", "Shard<0>"},
                                 {"*embed_tokens*", "Shard<0>"},
                                 {"*", "Replicate"}});
  return changes;
}

}  // namespace

TEST_CASE("gathered ColWise outputs into a RowWise layer that splits its input") {
  using Gathered =
      Plan<Rule<"*embed*", ColWise, zp::GatherOutput>, Rule<"*.o_proj", RowWise, zp::SplitInput>,
           Rule<"self_attn.*", ColWise, zp::GatherOutput>, Rule<"*.down_proj", RowWise>,
           Rule<"mlp.*", ColWise>, Rule<"lm_head.weight", ColWise>>;
  check_plan<Gathered>(untied(), megatron({{"*embed*", "Shard<1>"}}));
}

TEST_CASE("Megatron's plan, alone and with each context back end, untied and tied") {
  check_plan<zp::LlamaTensorParallel>(untied(), megatron());
  check_plan<zp::LlamaTensorParallel>({}, megatron(), 2, zp::ContextMode::ring);
  check_plan<zp::LlamaTensorParallel>({}, megatron(), 2, zp::ContextMode::all_to_all);
}

TEST_CASE(
    "sequence parallel by enable, with a tied head on an embedding split on the hidden size") {
  using Enabled = Plan<Rule<"embed_tokens", ColWise, zp::GatherOutput>,
                       Rule<"position_embedding", ColWise>, Rule<"*norm", zp::SequenceEnable>,
                       Rule<"*.o_proj", RowWise>, Rule<"*.down_proj", RowWise>,
                       Rule<"*_proj", ColWise>, Rule<"lm_head", RowWise, zp::SplitInput>>;
  check_plan<Enabled>({}, megatron({{"*embed*", "Shard<1>"}, {"*norm.weight", "Fanout"}}));
}

TEST_CASE("sequence parallel by begin, disable and end") {
  using Bracketed =
      Plan<Rule<"*embed*", ColWise, zp::ScatterSequence>, Rule<"self_attn", zp::SequenceDisable>,
           Rule<"mlp", zp::SequenceDisable>, Rule<"*.o_proj", RowWise>,
           Rule<"*.down_proj", RowWise>, Rule<"*_proj", ColWise>,
           Rule<"lm_head.weight", ColWise, zp::GatherSequence>>;
  check_plan<Bracketed>(
      untied(),
      megatron({{"*embed*", "Shard<1>"}, {"*norm.weight", "Fanout"}, {"*global*", "Fanout"}}), 2);
}

TEST_CASE("a rule for one tensor splits that tensor alone") {
  using Single = Plan<Rule<"*.up_proj.weight", ColWise>, Rule<"*.gate_proj.bias", ColWise>,
                      Rule<"*.down_proj.weight", RowWise>, Rule<"*_layernorm.weight", ColWise>,
                      Rule<"norm", zp::SequenceWise, zp::GatherOutput>>;
  check_plan<Single>(untied(), {{"*up_proj.weight", "Shard<0>"},
                                {"*up_proj.bias", "Fanout"},
                                {"*gate_proj.bias", "Shard<0>"},
                                {"*down_proj.weight", "Shard<1>"},
                                {"*_layernorm.weight", "Shard<0>"},
                                {"model.norm.weight", "Fanout"},
                                {"*", "Replicate"}});
}

TEST_CASE(
    "under sequence parallelism every norm's gradient covers all tokens, with no all-reduce") {
  Text batch = text_batches({1, 8}, 23)[0];
  for (Index i = 0; i < 8; ++i) batch.x[i] = static_cast<zp::Token>(i);
  const LlamaJob job{.batches = {batch, batch, batch}};
  // `run_on` compares the bits of each tp rank's own copy of a replicated weight.
  const auto body = [&](auto& rank, auto& engine) {
    Run run;
    const auto seen = launches_of(rank, [&] { run = train(rank, engine, job.batches, text_loss); });
    CHECK(traffic(seen, zp::Axis::tp, Kind::all_reduce, "an activation").calls == 0);
    // In each step and direction: two per layer, and the embedding's or the head's.
    CHECK(traffic(seen, zp::Axis::tp, Kind::reduce_scatter, "an activation").calls ==
          3 * 2 * (1 + 8));
    CHECK(engine.parameter("model.norm.weight").placement(zp::Axis::tp) == zp::Fanout::placement);
    return run;
  };
  const Run run =
      run_on<zp::Llama<zp::LlamaSequenceParallel>>({{.tp = 2}}, steady_adamw, body, job.config);
  const Run reference = run_llama({}, job);
  check_agrees(run, reference);
  check_updates(run, reference);
}

}  // namespace test::plans_test
