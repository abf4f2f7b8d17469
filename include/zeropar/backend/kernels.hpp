#pragma once

// What every back end must compute, as plain argument structs for `stream.run(kernel)`.
//
// Pointers are device pointers to dense row-major arrays, aligned to their element and perhaps no
// further. Any count may be zero. Arithmetic is fp32 whatever `T` stores, and a kernel gives the
// same bits each time. An output is overwritten unless its comment says otherwise.

#include "zeropar/backend/kernels/attention.hpp"
#include "zeropar/backend/kernels/cached_attention.hpp"
#include "zeropar/backend/kernels/elementwise.hpp"
#include "zeropar/backend/kernels/embedding.hpp"
#include "zeropar/backend/kernels/fp8.hpp"
#include "zeropar/backend/kernels/gemm.hpp"
#include "zeropar/backend/kernels/loss.hpp"
#include "zeropar/backend/kernels/map.hpp"
#include "zeropar/backend/kernels/memory.hpp"
#include "zeropar/backend/kernels/norm.hpp"
#include "zeropar/backend/kernels/optimizer.hpp"
#include "zeropar/backend/kernels/reduce.hpp"
#include "zeropar/backend/step_state.hpp"
