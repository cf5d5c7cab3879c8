// Lets a kernel start while the one ahead of it in the stream still runs. All of it needs Feature::tensor_copy.
#pragma once

#include "kernels/base.hpp"

namespace warpfit::ptx {

/// Waits until the kernel ahead has ended and its writes are visible. Returns at once unless this one started early.
WARPFIT_DEVICE void await_kernel_ahead() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// The kernel behind may start early once every block has called this or ended.
WARPFIT_DEVICE void admit_kernel_behind() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

/// Reads a number that the kernel ahead may still change, and leaves no copy of it in L1.
WARPFIT_DEVICE int peek(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

/// Starts to bring whole 16-byte chunks into L2. It reads no value, so it need not wait for the kernel ahead.
WARPFIT_DEVICE void prefetch_global(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

}  // namespace warpfit::ptx
