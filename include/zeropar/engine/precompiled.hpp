#pragma once

// The target zeropar::precompiled compiles these parts of the engine once for the CPU, since they
// do not depend on the model. Each is defined outside its class, because a compiler instantiates
// inline functions despite `extern template`.

#include "zeropar/backend/cpu/precompiled.hpp"
#include "zeropar/comm/launch.hpp"
#include "zeropar/engine/runner.hpp"
#include "zeropar/ops/adapter.hpp"

#ifndef ZEROPAR_CORE_INSTANCE
#define ZEROPAR_CORE_INSTANCE extern template
#endif

namespace zeropar::detail {

ZEROPAR_CORE_INSTANCE void run_ranks(const Mesh&, const LaunchOptions&,
                                     const std::function<void(Rank<Cpu>&)>&);
ZEROPAR_CORE_INSTANCE std::shared_ptr<Runner<Cpu>> make_runner(Rank<Cpu>&, ModelDescription&,
                                                               const EngineOptions&,
                                                               const Autocaster<Cpu>*,
                                                               StageChoice<Cpu>, int);
ZEROPAR_CORE_INSTANCE void TrainingState<Cpu>::attach(const UpdateRule<Cpu>&);
ZEROPAR_CORE_INSTANCE StepReport Runner<Cpu>::step(std::span<const HostField>, const LossFunction&);
ZEROPAR_CORE_INSTANCE StageChoice<Cpu> choose_stage<Cpu, 0>();
ZEROPAR_CORE_INSTANCE StageChoice<Cpu> choose_stage<Cpu, 1>();
ZEROPAR_CORE_INSTANCE StageChoice<Cpu> choose_stage<Cpu, 2>();
ZEROPAR_CORE_INSTANCE StageChoice<Cpu> choose_stage<Cpu, 3>();
ZEROPAR_CORE_INSTANCE UpdateRule<Cpu> update_rule<Cpu>(const AdamW&);

#define ZEROPAR_ADAPTED(T)                                                                    \
  ZEROPAR_CORE_INSTANCE void AdaptedProduct<Cpu, T>::record(const LocalMatrix&, const Shape&, \
                                                            Placement, const LocalMatrix&) const;
ZEROPAR_ADAPTED(float)
ZEROPAR_ADAPTED(BFloat16)
#undef ZEROPAR_ADAPTED

}  // namespace zeropar::detail
