// Flags between blocks and GPUs, and the clock that bounds a wait for one. A PCIe link may lack atomics.
#pragma once

#include "kernels/base.hpp"

namespace warpfit::ptx {

/// What the flag's writer did before `store_release` is visible to this thread afterwards.
WARPFIT_DEVICE uint64_t load_acquire(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

WARPFIT_DEVICE void store_release(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

/// Atomic among the threads of one GPU. It both releases and acquires.
WARPFIT_DEVICE uint64_t exchange(uint64_t* flag, uint64_t value) {
  uint64_t before;
  asm volatile("atom.acq_rel.gpu.global.exch.b64 %0, [%1], %2;" : "=l"(before) : "l"(flag), "l"(value) : "memory");
  return before;
}

/// Whole words among the threads of one GPU, for a value that is its own flag. These order no other access.
WARPFIT_DEVICE uint64_t load_relaxed(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

WARPFIT_DEVICE void store_relaxed(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

WARPFIT_DEVICE uint64_t exchange_relaxed(uint64_t* word, uint64_t value) {
  uint64_t before;
  asm volatile("atom.relaxed.gpu.global.exch.b64 %0, [%1], %2;" : "=l"(before) : "l"(word), "l"(value) : "memory");
  return before;
}

/// Orders this thread's earlier accesses before its later ones, as every GPU sees them.
WARPFIT_DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

/// Makes what this thread sees of global memory visible to the TMA copies that it starts. Needs Feature::tensor_copy.
WARPFIT_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Runs at the same rate whatever the GPU's clocks do. Some GPUs advance it only once a microsecond.
WARPFIT_DEVICE uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}

/// Gives way to other warps for a moment. Every loop that polls must call it.
WARPFIT_DEVICE void pause() { asm volatile("nanosleep.u32 64;" ::: "memory"); }

}  // namespace warpfit::ptx
