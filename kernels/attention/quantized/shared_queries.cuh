// Turns a tile of queries into int8 where it lies in shared memory, which spares q a pass through global memory.
//
// The bytes take the first half of each row. The terms stay in shared memory too, for want of registers.
#pragma once

#include "kernels/attention/forward.hpp"
#include "kernels/attention/quantized/quarter.cuh"
#include "kernels/tile/elements.cuh"
#include "kernels/tile/shared_tile.cuh"

namespace warpfit::attn {

/// For the consumers of the Hopper kernel. Each quad of lanes has two rows, as in a fragment.
template <ForwardConfig Config>
class SharedQueries {
 public:
  /// A warp calls with its own 16 rows. Without the keys' `centre`, the shifts are zero.
  template <typename Tile>
  static WARPFIT_DEVICE void quantize(Tile rows, const float* centre) {
    const int lane = static_cast<int>(tile::fresh_thread_index() % warp_size);
    const auto from = rows.cursor(lane / 4, lane % 4);
    const auto to = rows.cursor(lane / 4, lane % 4 / 2);
    ptx::sync_warp();  // The last tile's terms have been read.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Quarter<Config.head_size> own;
      for_own_chunks<Config.head_size>([&](int i, int) {
        const Words<4> chunk = ptx::load_shared<4>(from.step(8 * row, 4 * i));
#pragma unroll
        for (int j = 0; j < 8; ++j) own.values[8 * i + j] = tile::unpack<Config.element>(chunk.word[j / 2], j % 2);
      });
      const auto [scale, shift] = own.quantize_query(centre, [&](int i, int, const Words<2>& bytes) {
        ptx::store_shared(to.step(8 * row, 2 * i) + lane % 2 * 8, bytes);
      });
      if (tile::lane_column() != 0) continue;
      ptx::store_shared(own_terms() + 4 * row, Words<1>{{ptx::to_bits(scale)}});
      ptx::store_shared(own_terms() + 4 * row + 8, Words<1>{{ptx::to_bits(shift)}});
    }
  }

  /// Of both rows.
  static WARPFIT_DEVICE Words<2> scales() { return ptx::load_shared<2>(own_terms()); }

  static WARPFIT_DEVICE QueryTerms terms(int row) {
    const Words<4> bits = ptx::load_shared<4>(own_terms());
    return {ptx::from_bits(bits.word[row]), ptx::from_bits(bits.word[2 + row])};
  }

 private:
  /// A quad's two scales, and then its two shifts.
  static WARPFIT_DEVICE SharedAddress own_terms() {
    constexpr int offset = ForwardStorage(Config).query_terms;
    return ptx::shared_base() + offset + 4 * ((tile::fresh_thread_index() & ~3U) - warpgroup_size);
  }
};

}  // namespace warpfit::attn
