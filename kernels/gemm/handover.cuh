// Joins the two parts of a tile whose sum two blocks share, warp by warp.
//
// The warp that finishes first leaves its sums in the workspace, and the other adds them to its own. So a warp waits
// only for one that is already writing, and since addition commutes, the result does not depend on who was first.
//
// The workspace needs no clearing. A flag means something only while it holds one of two 64-bit marks, which the second
// warp erases.
#pragma once

#include "kernels/gemm/stage.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/signal.cuh"

namespace warpfit::mm {

/// True if `sums` is now the whole sum, and false if the other warp will finish it. Both give the same `place`.
template <Config C>
WARPFIT_DEVICE bool join_sums(const Handover& handover, int place, Sums<C>& sums) {
  constexpr uint64_t claimed = 0xffa5c3d17f8e2b49;
  constexpr uint64_t written = ~claimed;
  constexpr int chunks = C.row_tiles * C.warp_columns / 8;
  const auto exchange_flag = [&](uint64_t mark) {
    ptx::sync_warp();
    const uint64_t before = tile::lane_index() == 0 ? ptx::exchange(handover.flags + place, mark) : 0;
    ptx::sync_warp();
    return before;
  };
  Words<4>* own = handover.sums + int64_t{place} * chunks * warp_size + tile::lane_index();
  const auto value_at = [&](int i) -> float& { return sums.sums[i / (C.warp_columns / 2)][i % (C.warp_columns / 2)]; };

  uint64_t flag = exchange_flag(claimed);
  if (!ptx::any_lane(flag == claimed || flag == written)) {
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      Words<4> bits;
#pragma unroll
      for (int i = 0; i < 4; ++i) bits.word[i] = ptx::to_bits(value_at(4 * chunk + i));
      ptx::store_global(own + chunk * warp_size, bits);
    }
    exchange_flag(written);
    return false;
  }

  for (; !ptx::any_lane(flag == written); flag = exchange_flag(claimed)) ptx::pause();
  if (tile::lane_index() == 0) ptx::store_global(handover.flags + place, uint64_t{0});
#pragma unroll
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const auto bits = ptx::load_global<Words<4>>(own + chunk * warp_size);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& value = value_at(4 * chunk + i);
      value = C.element == Element::int8 ? ptx::from_bits(ptx::to_bits(value) + bits.word[i])
                                         : value + ptx::from_bits(bits.word[i]);
    }
  }
  return true;
}

}  // namespace warpfit::mm
