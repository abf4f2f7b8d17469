#pragma once

// This header provides dry runs, time and memory estimates, and the search for a layout. It is not
// part of zeropar.hpp, so that programs which do not plan need not compile it.

#include "zeropar/train/planner/calibrate.hpp"
#include "zeropar/train/planner/search.hpp"
#include "zeropar/training.hpp"

#if __has_include(<boost/json/parser.hpp>)
#include "zeropar/train/planner/hardware_file.hpp"
#endif
