#include "gpu/scenario.hpp"

test::Run test::llama_on_gpu(const Scenario& scenario) { return llama_on<zp::Cuda>(scenario); }
test::Run test::detours_on_gpu(const Layout& layout) { return detours_on<zp::Cuda>(layout); }
