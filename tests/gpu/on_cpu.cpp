#include "gpu/scenario.hpp"
#include "gpu/variants.hpp"
#include "support/own_operations.hpp"

test::Run test::llama_on_cpu(const Scenario& scenario) { return llama_on<zp::Cpu>(scenario); }
test::Run test::detours_on_cpu(const Layout& layout) { return detours_on<zp::Cpu>(layout); }
test::Run test::projections_on_cpu(const Layout& layout) { return projections_on<zp::Cpu>(layout); }
test::Run test::own_rule_on_cpu(const Layout& layout) {
  return own_rule_on<zp::Cpu, zp::Fp32>(layout);
}
test::Run test::lesson_on_cpu(const Lesson& lesson) { return lesson_on<zp::Cpu>(lesson); }
test::Run test::other_inputs_on_cpu(const Layout& layout) {
  return other_inputs_on<zp::Cpu>(layout);
}
test::Run test::own_operations_on_cpu() { return own_operations_on<zp::Cpu>({}); }
