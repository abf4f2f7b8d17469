#include "kernel.cuh"

void add_configured_amount(int* value) { add<<<1, 1>>>(value, CONFIGURED_AMOUNT); }
