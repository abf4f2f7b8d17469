#pragma once

// What does not depend on the model is compiled once, in instances.cpp.

#include "zeropar/backend/cpu/precompiled.hpp"
#include "zeropar/training.hpp"

#ifndef ZEROPAR_INSTANCE
#define ZEROPAR_INSTANCE extern template
#endif

#ifndef ZEROPAR_NO_INSTANCES
namespace zeropar {

ZEROPAR_INSTANCE class Rank<Cpu>;
ZEROPAR_INSTANCE class Context<Cpu>;

namespace detail {

ZEROPAR_INSTANCE class Groups<Cpu>;
ZEROPAR_INSTANCE class NoiseSource<Cpu>;
ZEROPAR_INSTANCE class Relayout<Cpu>;
ZEROPAR_INSTANCE class VectorParameter<Cpu, float>;
ZEROPAR_INSTANCE class AdaptedProduct<Cpu, float>;
ZEROPAR_INSTANCE class Router<Cpu>;
ZEROPAR_INSTANCE class Dispatch<Cpu, float>;
ZEROPAR_INSTANCE class TrainingState<Cpu>;
ZEROPAR_INSTANCE class Runner<Cpu>;
ZEROPAR_INSTANCE class Executor<Cpu>;
ZEROPAR_INSTANCE class ShardedState<Cpu>;
ZEROPAR_INSTANCE struct Launcher<Cpu>;
ZEROPAR_INSTANCE UpdateRule<Cpu> update_rule<Cpu>(const AdamW&);
ZEROPAR_INSTANCE StageChoice<Cpu> choose_stage<Cpu>(int);
ZEROPAR_INSTANCE Attended attend<Cpu, float>(Context<Cpu>&, const AttentionTask&, const Qkv&,
                                             Buffer&);
ZEROPAR_INSTANCE Qkv attend_backward<Cpu, float>(Context<Cpu>&, const AttentionTask&,
                                                 const Attended&, const Buffer&);

}  // namespace detail
}  // namespace zeropar
#endif
