#define ZEROPAR_INSTANCE template
#include "support/instances.hpp"
