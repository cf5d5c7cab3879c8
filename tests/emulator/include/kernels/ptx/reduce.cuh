// The emulator's version of kernels/ptx/reduce.cuh. Blocks run one after another, so plain accesses do.
#pragma once

#include "kernels/ptx/memory.cuh"

namespace warpfit::ptx {

inline void add_global(float* address, float value) { store_global(address, load_global<float>(address) + value); }
inline int acquire_counter(const int* counter) { return load_global<int>(counter); }
inline void release_counter(int* counter, int value) { store_global(counter, value); }
inline void raise_counter(int* counter) { atomic_add(counter, 1); }

}  // namespace warpfit::ptx
