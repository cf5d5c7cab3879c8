// The emulator's version of kernels/ptx/thread.cuh.
#pragma once

#include "emulator/target.hpp"
#include "kernels/base.hpp"

namespace warpfit::emulator {

/// Replaces the `bytes` bytes (8 at most) at `value` with those of another lane.
void shuffle(void* value, int bytes, int source_lane);
WARPFIT_NEEDS_SM_90A void shrink_registers(int count);
WARPFIT_NEEDS_SM_90A void grow_registers(int count);

}  // namespace warpfit::emulator

namespace warpfit::ptx {

inline constexpr uint32_t all_lanes = 0xffffffffU;

// A thread's place never changes, which lets the host compiler ask once.
[[gnu::const]] int thread_index();
[[gnu::const]] int block_index();
[[gnu::const]] int block_count();

void sync_warp();
void sync_block();
void sync_named(int name, int threads);
void arrive_named(int name, int threads);

template <typename T>
T shuffle(T value, int source_lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  emulator::shuffle(&value, sizeof(T), source_lane);
  return value;
}

template <typename T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, thread_index() ^ lane_mask);
}

uint32_t ballot(bool vote);
inline bool any_lane(bool vote) { return ballot(vote) != 0; }
WARPFIT_NEEDS_SM_90 bool elect_one();

template <int Count>
void shrink_registers() {
  static_assert(Count >= 24 && Count <= 256 && Count % 8 == 0);
  emulator::shrink_registers(Count);
}

template <int Count>
void grow_registers() {
  static_assert(Count >= 24 && Count <= 256 && Count % 8 == 0);
  emulator::grow_registers(Count);
}

// The host compiler already keeps a register in memory once a product has its address.
inline void pin_register(float& /*value*/) {}
inline void pin_register(uint32_t& /*value*/) {}
inline void pin_register(const uint8_t*& /*value*/) {}

}  // namespace warpfit::ptx
