#include "support/cpu.hpp"
#include "support/pretrained_runs.hpp"
#include "support/temp_folder.hpp"

namespace test::pretrained_test {

TEST_SUITE_BEGIN("algebra");

template <class Case>
void check_fixture(const std::string& fixture) {
  const Run reference = pretrained_on<Case, zp::Cpu>(fixture, {});
  check_like_transformers(reference, fixture);
  for (const Layout& layout : {Layout{{.dp = 2, .tp = 2, .pp = 2}, 3, 2},
                               Layout{{.dp = 3, .pp = 2},
                                      2,
                                      2,
                                      {.pipeline = {.schedule = zp::ScheduleKind::zero_bubble},
                                       .recompute = {.region = zp::Region::full}}}}) {
    INFO(layout.name());
    check_agrees(pretrained_on<Case, zp::Cpu>(fixture, layout), reference);
  }
}

TEST_CASE("a vision transformer has transformers' gradients, in every layout") {
  check_fixture<VitCase>("vit");
}

TEST_CASE("Whisper has transformers' gradients, in every layout") {
  check_fixture<WhisperCase>("whisper");
  check_agrees(pretrained_on<WhisperCase, zp::Cpu>("whisper", {{.pp = 4}, 3, 4}),
               pretrained_on<WhisperCase, zp::Cpu>("whisper", {}));
}

TEST_CASE("a model of one's own is exported, and loads under another layout") {
  const TempFolder folder;
  const pretrained::Config config(ZEROPAR_FIXTURES "/vit");
  Named written;
  const auto write = [&](auto& rank, auto& engine) {
    zp::export_model(engine, folder.path());
    const Named all = all_weights(engine);
    if (rank.index() == 0) written = all;
  };
  with_engine<pretrained::Vit>({{.dp = 2, .tp = 2}, 3, 1, {.seed = 5}}, {}, write, config);
  const auto read = [&](auto&, auto& engine) {
    CHECK_FALSE(same_bits(all_weights(engine), written));
    zp::load_model(engine, folder.path());
    CHECK(same_bits(all_weights(engine), written));
  };
  with_engine<pretrained::Vit>({{.pp = 2}}, {}, read, config);
}

}  // namespace test::pretrained_test
