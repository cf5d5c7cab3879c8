// The emulator's version of kernels/ptx/tma.cuh.
#pragma once

#include "emulator/target.hpp"
#include "kernels/base.hpp"

namespace warpfit::ptx {

WARPFIT_NEEDS_SM_80 void barrier_init(SharedAddress barrier, int arrivals);
WARPFIT_NEEDS_SM_80 void barrier_arrive(SharedAddress barrier);
WARPFIT_NEEDS_SM_90 void barrier_arrive_expecting(SharedAddress barrier, int bytes);
WARPFIT_NEEDS_SM_90 void barrier_wait(SharedAddress barrier, uint32_t parity);
WARPFIT_NEEDS_SM_90 void fence_async_proxy();
WARPFIT_NEEDS_SM_90 void prefetch_tensor_map(const TensorMap& map);
WARPFIT_NEEDS_SM_90 void prefetch_box(const TensorMap& map, const int (&at)[5]);
WARPFIT_NEEDS_SM_90 void copy_box(SharedAddress to, const TensorMap& map, const int (&at)[5], SharedAddress barrier);
WARPFIT_NEEDS_SM_90 void stream_box(SharedAddress to, const TensorMap& map, const int (&at)[5], SharedAddress barrier);
WARPFIT_NEEDS_SM_90 void store_box(const TensorMap& map, const int (&at)[5], SharedAddress from);

}  // namespace warpfit::ptx
