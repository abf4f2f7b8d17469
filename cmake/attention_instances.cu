#define ZEROPAR_ATTENTION_INSTANCE template
#include "attention_instances.hpp"
