#pragma once

// What a test of the CPU back end includes.

#include "support/instances.hpp"
#include "support/runs.hpp"
