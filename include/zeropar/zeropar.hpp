#pragma once

#include "zeropar/training.hpp"

// The target zeropar::zeropar always provides these dependencies. With a bare -I and without them,
// the headers that need them are left out.
#if __has_include(<boost/json/parser.hpp>)
#include "zeropar/huggingface/model_config.hpp"
#include "zeropar/train/deepspeed.hpp"
#include "zeropar/train/trace.hpp"
#if __has_include(<xxhash.h>)
#include "zeropar/huggingface/model_export.hpp"
#include "zeropar/huggingface/model_import.hpp"
#include "zeropar/huggingface/peft_export.hpp"
#include "zeropar/train/trainer.hpp"
#endif
#endif
