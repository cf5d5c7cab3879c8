// The emulator's version of kernels/ptx/launch_order.cuh. Its launches never overlap.
#pragma once

#include "emulator/target.hpp"
#include "kernels/base.hpp"

namespace warpfit::ptx {

WARPFIT_NEEDS_SM_90 void await_kernel_ahead();
WARPFIT_NEEDS_SM_90 void admit_kernel_behind();
WARPFIT_NEEDS_SM_90 int peek(const int* address);
WARPFIT_NEEDS_SM_90 void prefetch_global(const void* address, int bytes);

}  // namespace warpfit::ptx
