// Dry runs against the CUDA back end.

#include "gpu/scenario.hpp"
#include "support/drawn_layouts.hpp"

namespace test::planner_test {

TEST_SUITE_BEGIN("training");

TEST_CASE(
    "a dry run gives each GPU rank's peak and collectives on 30 layouts, offloaded ones too") {
  for (unsigned seed = 0, done = 0; done < 30; ++seed) {
    Layout layout = draw(seed).layout;
    if (layout.mesh.size() > 4) continue;
    layout.micro_batches = std::min(layout.micro_batches, 2);
    layout.launch.share_device = true;
    layout.options.zero.offload_optimizer = layout.stage > 0 && seed % 2 == 0;
    layout.options.zero.offload_parameters = layout.stage == 3 && seed % 3 != 0;
    // The smallest model that the layout can split, since simulated attention is slow.
    const zp::LlamaConfig config{.vocabulary = 11,
                                 .hidden = 4,
                                 .intermediate = 5,
                                 .layers = layout.mesh.pp > 2 ? drawn_layers : 4,
                                 .heads = Index{layout.mesh.tp} * layout.mesh.cp,
                                 .head_size = 2};
    for (std::string& exempt : layout.options.recompute.exempt) exempt = "model.layers.1";
    INFO("seed ", seed, ": ", layout.name());
    check_predicted(predict<zp::Llama<zp::LlamaTensorParallel>, zp::Bf16>(layout, config, false),
                    observe_on_gpu(layout, config));
    ++done;
  }
}

TEST_CASE("a GPU is calibrated") {
  const zp::Hardware measured = calibrate_on_gpu();
  CHECK(!measured.is_cpu);
  for (const double rate : {measured.products16, measured.attention32, measured.copy_bandwidth,
                            measured.link_bandwidth})
    CHECK((std::isfinite(rate) && rate > 0.0));
}

}  // namespace test::planner_test
