// Each fixtures/checkpoint_format_N must open in every release, so neither they nor these values
// may change. For a new format, ZEROPAR_NEW_FIXTURE names a folder that gets today's files.

#include <cstdlib>

#include "support/checkpoints.hpp"

namespace test::checkpoint_format_test {

TEST_SUITE_BEGIN("format");

namespace {

const std::string fixture = ZEROPAR_FIXTURES "/checkpoint_format_";
const zp::RunPosition position{7, 84, "tokens 1234", {{"epoch", "2"}}};
constexpr std::uint64_t seed = 0xFEDC'BA98'7654'3211;

struct Model {
  explicit Model(const zp::Scope& s) {
    s.parameter("rows", {5, 4}, {}, zp::Shard<0>{});
    s.parameter("columns", {4, 5}, {}, zp::Shard<1>{});
    s.parameter("scalar", {}, {});
    s.parameter("frozen", {3}, {});
    s.compare_across_ranks("heads", 2);
  }
};

/// Array 0 is the weights, and 1 and 2 are Adam's moments.
float value_of(const zp::ParameterRecord& record, int array, Index element) {
  const auto value = static_cast<float>((100 * record.index) + (1000 * array) + element);
  return value + (record.trainable ? 0x1p-10F : 0.5F);  // master weights need more than 16 bits
}

Layout layout_of(const zp::Mesh& mesh, int stage) {
  return {mesh, stage, 1, {.frozen = {"frozen"}}};
}

}  // namespace

TEST_CASE("a checkpoint of each format loads to its known values") {
  std::string path;
  SUBCASE("format 1") { path = fixture + "1"; }
  SUBCASE("format 2") { path = fixture + "2"; }
  for (const Layout& layout : {layout_of({}, 0), layout_of({.dp = 2, .tp = 3}, 3)}) {
    State loaded;
    State expected{.applied_updates = 5, .attempted_steps = 7};
    with_engine<Model, zp::Fp16>(layout, {}, [&](Rank& rank, auto& engine) {
      CHECK(zp::load_checkpoint(engine, path) == position);
      loaded.add(training_of(engine));
      const zp::detail::kernels::StepState step = training_of(engine).read_step_state();
      CHECK(step.next_loss_scale == 1024.0F);
      CHECK(step.clean_steps == 3);
      CHECK(step.overflows_tolerated == 1);
      CHECK(training_of(engine).noise_seed() == seed);
      if (rank.index() != 0) return;
      for (const zp::ParameterRecord& record : engine.parameters()) {
        for (int array = 0; array < (record.trainable ? 3 : 1); ++array) {
          Floats values(record.shape);
          for (Index i = 0; i < values.size(); ++i) values[i] = value_of(record, array, i);
          (array == 0 ? expected.weights[record.name]
                      : expected.moments[concat(record.name, " ", array - 1)]) = values;
        }
      }
    });
    CHECK(loaded == expected);
  }
}

TEST_CASE("those values are still saved as the same bytes") {
  const TempFolder folder;
  with_engine<Model, zp::Fp16>(layout_of({.dp = 2, .tp = 2}, 1), {}, [&](Rank& rank, auto& engine) {
    TrainingState& training = training_of(engine);
    for (const zp::ParameterRecord& record : engine.parameters()) {
      const zp::detail::Flat& flat = training.state().partition().flat_of(record);
      for (int array = 0; array < (record.trainable ? 3 : 1); ++array) {
        const auto values = [&](Index first, Index count, float* to) {
          for (Index i = 0; i < count; ++i) to[i] = value_of(record, array, first + i);
        };
        training.state().load(
            record, values,
            array == 0
                ? zp::detail::Held{}
                : training.update_plan()->shard_of(flat).states[zp::detail::to_size(array - 1)]);
      }
    }
    zp::detail::kernels::StepState step{};
    step.applied_updates = 5;
    step.attempted_steps = 7;
    step.next_loss_scale = 1024.0F;
    step.clean_steps = 3;
    step.overflows_tolerated = 1;
    training.resume(step, seed);
    // The ids of a real run are random.
    training.lineage() = {{{{"0123456789abcdef", 2}, {"fedcba9876543210", 4}},
                           {{"", "the weights 00000000000000ff"}},
                           "00000000000000aa" + zp::detail::frozen_signature(training.model())},
                          "an engine",
                          true};
    Saver(rank, folder.path(), {.description = {{"seq", "128"}}}).save(engine, position);
  });
  const std::string saved = *zp::find_checkpoint(folder.path());
  if (const char* to = std::getenv("ZEROPAR_NEW_FIXTURE")) std::filesystem::copy(saved, to);
  CHECK(files_in(saved) == files_in(fixture + "2"));
}

}  // namespace test::checkpoint_format_test
