// The emulator's version of kernels/ptx/signal.cuh. Other GPUs are other host threads.
#pragma once

#include "emulator/target.hpp"
#include "kernels/ptx/memory.cuh"

namespace warpfit::ptx {

inline uint64_t load_acquire(const uint64_t* flag) {
  emulator::check_global("load_acquire", flag, 8, 8);
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

inline void store_release(uint64_t* flag, uint64_t value) {
  emulator::check_global("store_release", flag, 8, 8);
  __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

inline uint64_t exchange(uint64_t* flag, uint64_t value) {
  emulator::check_global("exchange", flag, 8, 8);
  return __atomic_exchange_n(flag, value, __ATOMIC_ACQ_REL);
}

inline uint64_t load_relaxed(const uint64_t* word) { return load_acquire(word); }
inline void store_relaxed(uint64_t* word, uint64_t value) { store_release(word, value); }
inline uint64_t exchange_relaxed(uint64_t* word, uint64_t value) { return exchange(word, value); }

inline void fence_system() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
WARPFIT_NEEDS_SM_90 void fence_async_global();
uint64_t nanoseconds();
void pause();

}  // namespace warpfit::ptx
