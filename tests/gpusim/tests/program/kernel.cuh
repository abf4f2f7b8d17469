// A kernel template that two units instantiate alike.
#pragma once

template <class T>
__global__ void add(T* value, T amount) {
  *value += amount;
}
