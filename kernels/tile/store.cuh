// Writes a fragment to global memory as 16-bit elements, straight from registers.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/thread.cuh"
#include "kernels/tile/fragment.cuh"
#include "kernels/tile/global_tile.cuh"

namespace warpfit::tile {

/// Transposes 4 x 4 words among the lanes of a quad, which turns four scattered pairs into one whole chunk.
WARPFIT_DEVICE void transpose_in_quad(Words<4>& words) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t received = ptx::shuffle_xor(upper ? words.word[low] : words.word[low + bit], bit);
      words.word[low] = upper ? received : words.word[low];
      words.word[low + bit] = upper ? words.word[low + bit] : received;
    }
  }
}

/// Two adjacent sums times a factor. A factor of zero gives zeros even for sums that are not finite.
template <Element Type, int RowTiles, int Columns>
WARPFIT_DEVICE uint32_t scaled_pair(Accumulator<RowTiles, Columns>& sums, int row, int column, float factor) {
  const uint32_t pair = pack<Type>(sums.at(row, column) * factor, sums.at(row, column + 1) * factor);
  return factor == 0.0F ? 0 : pair;
}

/// Stores 8 elements in the first row of `line`, as far as it reaches.
/// `InChunks` promises unit column stride, and that rows start and end on chunk boundaries.
template <bool InChunks>
WARPFIT_DEVICE void store_chunk(const GlobalTile& line, int column, const Words<4>& chunk) {
  const int columns = line.rows > 0 ? line.columns : 0;
  if constexpr (InChunks) {
    if (column < columns) ptx::store_global(line.data + 2 * column, chunk);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto bits = static_cast<uint16_t>(chunk.word[i / 2] >> (i % 2 * 16));
      if (column + i < columns) ptx::store_global(line.from_column(column + i).data, bits);
    }
  }
}

/// Stores the warp's rows, each times its factor.
/// `Gathered` says that each 32 columns are so ordered that a lane's eight are adjacent ones of the result.
template <Element Type, bool InChunks, bool Gathered = false, int RowTiles, int Columns>
WARPFIT_DEVICE void store_scaled(const GlobalTile& to, Accumulator<RowTiles, Columns>& sums,
                                 const float (&factors)[2 * RowTiles]) {
  static_assert(Columns % 32 == 0);
#pragma unroll
  for (int row = 0; row < 2 * RowTiles; ++row) {
    const GlobalTile line = to.from_row(lane_row() + row_offset(row));
#pragma unroll
    for (int first = 0; first < Columns; first += 32) {
      Words<4> chunk;
#pragma unroll
      for (int i = 0; i < 4; ++i) chunk.word[i] = scaled_pair<Type>(sums, row, first / 4 + 2 * i, factors[row]);
      if constexpr (!Gathered) transpose_in_quad(chunk);
      store_chunk<InChunks>(line, first + 4 * lane_column(), chunk);
    }
  }
}

}  // namespace warpfit::tile
