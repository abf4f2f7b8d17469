#pragma once

#include "zeropar/training.hpp"

// The zeropar::zeropar target always provides these; a bare -I works without.
#if __has_include(<boost/json/parser.hpp>)
#include "zeropar/models/model_config.hpp"
#include "zeropar/train/deepspeed.hpp"
#include "zeropar/train/trace.hpp"
#if __has_include(<xxhash.h>)
#include "zeropar/models/model_export.hpp"
#include "zeropar/models/model_import.hpp"
#include "zeropar/models/peft_export.hpp"
#include "zeropar/train/trainer.hpp"
#endif
#endif
