// Sums in global memory that many blocks of one GPU add to, and the counters that put them in order.
#pragma once

#include "kernels/base.hpp"

namespace warpfit::ptx {

/// Atomic. Numbers below 2^-126 count as zero.
WARPFIT_DEVICE void add_global(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}

/// What the counter's writer did before `release_counter` is visible to this thread afterwards.
WARPFIT_DEVICE int acquire_counter(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

WARPFIT_DEVICE void release_counter(int* counter, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

/// Adds one, and releases as `release_counter` does.
WARPFIT_DEVICE void raise_counter(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

}  // namespace warpfit::ptx
