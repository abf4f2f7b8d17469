#include "support/gpts.hpp"

namespace test::distillation_test {

TEST_SUITE_BEGIN("variants");

namespace {

GptJob taught(const zp::DistillationOptions& options) {
  GptJob job = fixture_job("student");
  job.teacher = zp::read_gpt_config(gpt_fixture("gpt2"));
  job.teacher->residual_dropout = job.teacher->attention_dropout = 0.5F;  // which must stay off
  job.distill = options;
  job.before = [student = job.config, teacher = *job.teacher](Sharded& model) {
    zp::load_model(model, student, gpt_fixture("student"), "student.");
    zp::load_model(model, teacher, gpt_fixture("gpt2"), "teacher.");
  };
  return job;
}

void check_loss(const std::string& name, const zp::DistillationOptions& options) {
  const GptReference reference("distil_" + name);
  GptJob job = taught(options);
  job.before = [&, load = job.before](Sharded& model) {
    load(model);
    reference.assign_starts(model);
  };
  for (const Layout& layout : fixture_layouts()) {
    INFO(name, " on ", layout.name());
    job.plan = layout.mesh.pp > 1 ? GptPlan::sequence : GptPlan::tensor;
    reference.check(run_gpt(layout, job));
  }
}

/// The peak of activations in a step.
Index activations(GptJob job) {
  Index bytes = 0;
  job.before = [](Sharded& model) { model.rank().memory().reset_peak(); };
  job.after = [&](Sharded& model) { bytes = model.rank().memory().peak()[zp::Use::activations]; };
  run_gpt({}, job);
  return bytes;
}

}  // namespace

TEST_CASE("each distillation loss agrees with PyTorch") {
  check_loss("kl", {.labels = 0.1F, .temperature = 2.0F});
  check_loss("hidden", {.labels = 0.1F, .kl = 0.0F, .hidden = 1.0F});
  check_loss("attention", {.labels = 0.1F, .kl = 0.0F, .attention = 1.0F});
}

TEST_CASE("a teacher keeps no activations, and the attention loss no score matrix") {
  GptJob job = taught({.hidden = 1.0F, .attention = 1.0F});
  const Index shallow = activations(job);
  job.teacher->layers = 16;
  CHECK(activations(job) == shallow);

  job.teacher->layers = job.config.layers = 1;
  job.config.max_positions = job.teacher->max_positions = 4096;
  job.batches = text_batches({1, 4096}, 19, 1);
  CHECK(activations(job) < Index{4096} * 4096 * 4 / 4);
}

// Backward reads the list, so a temporary one would dangle.
template <class List>
constexpr bool observes =
    std::is_constructible_v<zp::Observer<zp::Cpu, float>, zp::Ids<zp::Cpu, float>, List>;
static_assert(observes<zp::WatchList&> && !observes<zp::WatchList>);

TEST_CASE("the tiles of a long sequence add up alike under cp, for a Llama with grouped heads") {
  using Pair = zp::Distillation<zp::Gpt<>, zp::Llama<>>;
  const zp::LlamaConfig teacher{.vocabulary = 9,
                                .hidden = 8,
                                .intermediate = 4,
                                .layers = 1,
                                .heads = 2,
                                .kv_heads = 1,
                                .init_deviation = 0.3F};
  const zp::GptConfig student{.vocabulary = 9,
                              .hidden = 6,
                              .layers = 1,
                              .heads = 2,
                              .max_positions = 1200,
                              .init_deviation = 0.3F};
  const auto body = [](auto& rank, auto& engine) {
    return train(rank, engine, text_batches({1, 1200}, 9, 1),
                 [](auto& pair, auto& micro) { return pair.loss(micro.x, micro.y); });
  };
  const zp::DistillationOptions options{.labels = 0.0F, .kl = 0.0F, .attention = 1.0F};
  check_agrees(run_on<Pair>({{.cp = 2}}, {}, body, options, student, teacher),
               run_on<Pair>({}, {}, body, options, student, teacher));
}

TEST_CASE("a teacher that does not fit is refused with the numbers") {
  const auto error_with = [](const zp::DistillationOptions& options, Index vocabulary,
                             Index heads) {
    GptJob job = taught(options);
    job.teacher->vocabulary = vocabulary;
    job.teacher->heads = heads;
    return error_of([&] { run_gpt({{.dp = 2}}, job); });
  };
  check_mentions(error_with({}, 23, 4), {"vocabulary of 23", "19"});
  check_mentions(error_with({.attention = 1.0F}, 19, 2), {"teacher has 2", "student 4"});
  check_mentions(error_with({.hidden = 1.0F, .teacher_layers = {0, 4}}, 19, 4), {"no layer 4"});
  check_mentions(error_with({.hidden = 1.0F, .teacher_layers = {0}}, 19, 4), {"2 layers, but 1"});
  check_mentions(error_with({.labels = 0.0F, .kl = 0.0F}, 19, 4), {"one must be positive"});
}

}  // namespace test::distillation_test
