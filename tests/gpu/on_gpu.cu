#include "gpu/scenario.hpp"
#include "gpu/variants.hpp"
#include "support/families.hpp"

test::Run test::llama_on_gpu(const Scenario& scenario) { return llama_on<zp::Cuda>(scenario); }
void test::check_family_on_gpu(const std::string& name, const Layout& layout) {
  FamilyCase(name).check<zp::LlamaTensorParallel, zp::Cuda>(layout);
}
test::Run test::detours_on_gpu(const Layout& layout) { return detours_on<zp::Cuda>(layout); }
test::Run test::projections_on_gpu(const Layout& layout) {
  return projections_on<zp::Cuda>(layout);
}
test::Run test::own_rule_on_gpu(const Layout& layout, bool fp16) {
  return fp16 ? own_rule_on<zp::Cuda, zp::Fp16>(layout) : own_rule_on<zp::Cuda, zp::Fp32>(layout);
}
test::Run test::lesson_on_gpu(const Lesson& lesson) { return lesson_on<zp::Cuda>(lesson); }
test::Run test::scorer_on_gpu(const Layout& layout) { return scorer_on<zp::Cuda>(layout); }
test::Run test::other_inputs_on_gpu(const Layout& layout) {
  return other_inputs_on<zp::Cuda>(layout);
}
std::vector<test::Observed> test::observe_on_gpu(const Layout& layout,
                                                 const zp::LlamaConfig& config) {
  return observe<zp::Llama<zp::LlamaTensorParallel>, zp::Bf16, zp::Cuda>(layout, config);
}
zp::Hardware test::calibrate_on_gpu() {
  zp::Hardware measured;
  zp::launch<zp::Cuda>({}, [&](auto& rank) { measured = zp::calibrate(rank, 0.01); });
  return measured;
}
