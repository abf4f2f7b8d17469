#pragma once

// This header includes the training library without the parts that read JSON. A translation unit
// that includes only this header neither compiles nor links Boost.JSON.

#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/comm/launch.hpp"
#include "zeropar/core/version.hpp"
#include "zeropar/data/loader.hpp"
#include "zeropar/engine/engine.hpp"
#include "zeropar/engine/model_check.hpp"
#include "zeropar/finetuning/adapters.hpp"
#include "zeropar/finetuning/distillation.hpp"
#include "zeropar/finetuning/dpo.hpp"
#include "zeropar/hosted/prebuilt.hpp"
#include "zeropar/hosted/sharded_optimizer.hpp"
#include "zeropar/hosted/standalone_layer.hpp"
#include "zeropar/io/npy.hpp"
#include "zeropar/models/generation.hpp"
#include "zeropar/models/gpt.hpp"
#include "zeropar/models/llama.hpp"
#include "zeropar/nn/blocks.hpp"
#include "zeropar/nn/convolution.hpp"
#include "zeropar/nn/plan.hpp"
#include "zeropar/nn/recomputed.hpp"
#include "zeropar/nn/rms_norm.hpp"
#include "zeropar/ops/activations.hpp"
#include "zeropar/ops/arithmetic.hpp"
#include "zeropar/ops/binary_cross_entropy.hpp"
#include "zeropar/ops/cross_entropy.hpp"
#include "zeropar/ops/functions.hpp"
#include "zeropar/ops/gather.hpp"
#include "zeropar/ops/inspect.hpp"
#include "zeropar/ops/map_rows.hpp"
#include "zeropar/ops/matmul.hpp"
#include "zeropar/ops/reductions.hpp"
#include "zeropar/ops/rotary.hpp"
#include "zeropar/ops/slices.hpp"
#include "zeropar/ops/splice.hpp"

// The target zeropar::files provides this dependency.
#if __has_include(<boost/crc.hpp>)
#include "zeropar/data/packed_samples.hpp"
#include "zeropar/data/token_samples.hpp"
#endif

#ifdef ZEROPAR_WITH_MPI
#include "zeropar/comm/mpi/attach.hpp"
#endif

#ifdef ZEROPAR_PRECOMPILED
#include "zeropar/engine/precompiled.hpp"
#endif

#ifdef __CUDACC__
#include "zeropar/comm/cuda_attach.hpp"
#include "zeropar/comm/cuda_launch.hpp"
#endif
