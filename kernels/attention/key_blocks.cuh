// Walks the key blocks that a block of queries can see, from the last to the first. A warp calls with all its lanes.
// With a transposed band and summary, it walks the query blocks that see a block of keys.
#pragma once

#include "kernels/attention/mask_summary.hpp"
#include "kernels/attention/rules.hpp"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/thread.cuh"
#include "kernels/tile/fragment.cuh"

namespace warpfit::attn {

/// There is always a current block. Where nothing is visible it is the one past the last key: loaders fill it with
/// zeros and the band hides it, so no kernel needs a path for an empty walk.
template <int BlockKeys, bool HasMask>
class KeyBlocks {
 public:
  /// `summary` is these queries' line of the mask's summary. Blocks that it calls hidden are visited unless `skips`.
  WARPFIT_DEVICE KeyBlocks(const Band& band, Range queries, const uint8_t* summary, int64_t stride = 1,
                           bool skips = true)
      : KeyBlocks(band.keys_of_any(queries), band.keys, summary, stride, skips) {}

  /// Walks `keys`, out of `all_keys`.
  WARPFIT_DEVICE KeyBlocks(Range keys, int all_keys, const uint8_t* summary, int64_t stride, bool skips)
      : summary_(summary), stride_(stride), assumed_(skips ? 0 : shows_some) {
    lowest_ = keys.begin / BlockKeys;
    current_ = keys.empty() ? lowest_ : ceil_div(keys.end, BlockKeys);
    window_ = current_;
    if (!advance()) lowest_ = current_ = ceil_div(all_keys, BlockKeys);
  }

  [[nodiscard]] WARPFIT_DEVICE int first_key() const { return current_ * BlockKeys; }

  /// Whether the mask hides or changes a score of this block.
  [[nodiscard]] WARPFIT_DEVICE bool masked() const { return masked_; }

  /// Moves to the next block, if there is one.
  WARPFIT_DEVICE bool advance() {
    if constexpr (HasMask) {
      while (shown_ == 0) {
        if (window_ <= lowest_) return false;
        read_window();
      }
      const int lane = warp_size - 1 - ptx::leading_zeros(shown_);
      shown_ ^= 1U << lane;
      masked_ = (changed_ >> lane & 1U) != 0;
      current_ = window_ + lane;
      return true;
    } else {
      if (current_ == lowest_) return false;
      --current_;
      return true;
    }
  }

  /// The same, but only if the block starts at `key` or above. It may also stop short of such a block.
  WARPFIT_DEVICE bool advance_down_to(int key) {
    if constexpr (HasMask) {
      const int next = window_ + warp_size - 1 - ptx::leading_zeros(shown_);
      return shown_ != 0 && next * BlockKeys >= key && advance();
    } else {
      return first_key() >= max(key, lowest_ * BlockKeys) + BlockKeys && advance();
    }
  }

 private:
  /// Reads the summaries of the next 32 blocks, one in each lane.
  WARPFIT_DEVICE void read_window() {
    window_ -= warp_size;
    const int block = window_ + tile::lane_index();
    const uint8_t state = block >= lowest_ ? ptx::load_global<uint8_t>(summary_ + block * stride_) | assumed_ : 0;
    shown_ = ptx::ballot((state & shows_some) != 0);
    changed_ = ptx::ballot((state & changes_some) != 0);
  }

  const uint8_t* summary_;
  int64_t stride_;
  uint8_t assumed_;
  int lowest_;
  int current_;
  int window_;          // The block of bit 0 in the next two.
  uint32_t shown_ = 0;  // The blocks still to visit.
  uint32_t changed_ = 0;
  bool masked_ = false;
};

}  // namespace warpfit::attn
