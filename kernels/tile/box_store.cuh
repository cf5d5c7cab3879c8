// Writes a warp's fragment to global memory as 16-bit elements, through shared memory and TMA. That takes a quarter of
// the instructions of store.cuh, and the warp does not wait for memory.
#pragma once

#include "kernels/ptx/bulk.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/tile/fragment.cuh"
#include "kernels/tile/pipeline.cuh"
#include "kernels/tile/store.cuh"

namespace warpfit::tile {

/// Stores the warp's 16 rows, each times its factor.
///
/// The map's box is one panel of the rows. They pass through the warp's own `buffer`, `Width` columns at a time, and
/// the warp must call `wait_bulk_reads` before it ends.
template <Element Type, int Width, int Columns>
WARPFIT_DEVICE void store_boxes(const TensorMap& map, const BoxOrigin& origin, Accumulator<1, Columns>& sums,
                                const float (&factors)[2], SharedAddress buffer) {
  using Panel = SharedTile<16, swizzle_bytes(2 * Columns)>;
  constexpr int panel_columns = Panel::row_bytes / 2;
  static_assert(Width % panel_columns == 0);

  const int lane = static_cast<int>(fresh_thread_index() % warp_size);
  const auto cursor = Panel{buffer}.cursor(lane % 16, lane / 16);
#pragma unroll
  for (int first = 0; first < Columns; first += Width) {
    const int width = min(Width, Columns - first);
    ptx::wait_bulk_reads();
    ptx::sync_warp();
#pragma unroll
    for (int column = 0; column < width; column += 16) {
      Words<4> block;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        block.word[i] = scaled_pair<Type>(sums, i % 2, (first + column) / 4 + i / 2 * 2, factors[i % 2]);
      ptx::store_matrices(cursor.step(0, column / 8), block);
    }
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (ptx::elect_one()) {
#pragma unroll
      for (int column = 0; column < width; column += panel_columns) {
        ptx::store_box(map, {first + column, origin.row, origin.head, origin.batch, origin.outermost},
                       buffer + column / panel_columns * Panel::bytes);
      }
    }
    ptx::sync_warp();
  }
}

}  // namespace warpfit::tile
