// Where a thread is, and how it meets other threads. Warp-wide operations need all 32 lanes.
#pragma once

#include "kernels/base.hpp"

namespace warpfit::ptx {

inline constexpr uint32_t all_lanes = 0xffffffffU;

// Blocks and grids are one-dimensional: only x reaches 2^31 - 1.
WARPFIT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
WARPFIT_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
WARPFIT_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

WARPFIT_DEVICE void sync_warp() { __syncwarp(); }
WARPFIT_DEVICE void sync_block() { __syncthreads(); }

/// Waits at barrier `name` (1 to 15) until `threads` threads have synchronised or arrived there.
WARPFIT_DEVICE void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// Counts towards barrier `name` without waiting.
WARPFIT_DEVICE void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

template <typename T>
WARPFIT_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(all_lanes, value, source_lane);
}

template <typename T>
WARPFIT_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(all_lanes, value, lane_mask);
}

WARPFIT_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(all_lanes, vote); }
WARPFIT_DEVICE bool any_lane(bool vote) { return __any_sync(all_lanes, vote) != 0; }

/// True in one lane of the warp, always the same. Unlike `lane == 0`, it tells the compiler that only one lane runs.
WARPFIT_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Returns a warpgroup's registers to the block, keeping `Count` for each thread.
template <int Count>
WARPFIT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

/// Waits until the block can spare `Count` registers for each thread of this warpgroup.
template <int Count>
WARPFIT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/// Emits nothing. Keeps the compiler from moving accesses to this register across a fence or a wait, or out of a loop.
WARPFIT_DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
WARPFIT_DEVICE void pin_register(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
WARPFIT_DEVICE void pin_register(const uint8_t*& value) { asm volatile("" : "+l"(value)::"memory"); }

}  // namespace warpfit::ptx
