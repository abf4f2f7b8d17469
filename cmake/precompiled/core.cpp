#define ZEROPAR_CORE_INSTANCE template
#include "zeropar/engine/precompiled.hpp"
