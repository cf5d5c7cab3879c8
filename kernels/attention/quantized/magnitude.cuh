// Finds the magnitude from which a scale is taken.
#pragma once

#include "kernels/attention/quantized/prepare.hpp"
#include "kernels/tile/fragment.cuh"

namespace warpfit::attn {

struct WarpWords {
  uint32_t word[prepare_warps];
};

/// What the same lane of each warp has. All threads call.
WARPFIT_DEVICE WarpWords exchange_among_warps(uint32_t own, int exchange) {
  const SharedAddress first = ptx::shared_base() + exchange * 4 * prepare_threads;
  ptx::store_shared(first + 4 * ptx::thread_index(), Words<1>{{own}});
  ptx::sync_block();
  WarpWords all;
#pragma unroll
  for (int warp = 0; warp < prepare_warps; ++warp)
    all.word[warp] = ptx::load_shared<1>(first + 4 * (warp * warp_size + tile::lane_index())).word[0];
  return all;
}

/// The largest of some magnitudes, among those of the highest rank. NaN is the largest, and so reaches the scale.
/// It keeps 14 bits of mantissa, which leaves room for a tag that says where it was found.
class Magnitude {
 public:
  template <int Count>
  WARPFIT_DEVICE void include(const float (&values)[Count], Rank rank, int tag = 0) {
    // Read as signed, the largest bits are those of the largest number, and read as unsigned of the most negative.
    int positive = 0;
    uint32_t negative = 0;
#pragma unroll
    for (const float value : values) {
      positive = max(positive, static_cast<int>(ptx::to_bits(value)));
      negative = max(negative, ptx::to_bits(value));
    }
    const uint32_t bits = max(static_cast<uint32_t>(positive), negative & 0x7fffffffU);
    order_ = max(order_, static_cast<uint32_t>(rank) << 30U | (bits >> 1U & ~tag_bits) | static_cast<uint32_t>(tag));
  }

  /// Joins aligned groups of `Lanes` lanes, in which those of `Joined` agree already.
  template <int Lanes, int Joined = 1>
  WARPFIT_DEVICE void share() {
#pragma unroll
    for (int lanes = Joined; lanes < Lanes; lanes *= 2) order_ = max(order_, ptx::shuffle_xor(order_, lanes));
  }

  /// Joins the same lane of all warps. Each exchange serves a block once.
  WARPFIT_DEVICE void share_among_warps(int exchange) {
    const auto orders = exchange_among_warps(order_, exchange);
#pragma unroll
    for (const uint32_t order : orders.word) order_ = max(order_, order);
  }

  [[nodiscard]] WARPFIT_DEVICE int tag() const { return static_cast<int>(order_ & tag_bits); }

  /// Never so small that its reciprocal overflows.
  [[nodiscard]] WARPFIT_DEVICE float value() const {
    return ptx::from_bits(max((order_ & ~tag_bits) << 2U >> 1U, ptx::to_bits(0x1p-116F)));
  }

 private:
  static constexpr uint32_t tag_bits = 0xff;

  uint32_t order_ = 0;
};

}  // namespace warpfit::attn
