// What it takes to multiply by a result the other way round: storing a fragment as a tile, reading a tile's columns as
// the rows of a left operand, and views of some of a tile's columns.
#pragma once

#include "kernels/ptx/bulk.cuh"
#include "kernels/tile/warp_mma.cuh"
#include "kernels/tile/warpgroup_mma.cuh"

namespace warpfit::tile {

/// The same tile from `column` on, which starts a panel.
template <typename Tile>
WARPFIT_DEVICE Tile from_panel(Tile tile, int column) {
  return {tile.base + static_cast<uint32_t>(column) * 2 * Tile::rows};
}

/// A tile from `column` on, for a warp's loads and stores. `column` is a multiple of 32, or of 16 if only 16 are used.
template <typename Tile, int Columns = Tile::row_bytes / 2>
struct FromColumn {
  static constexpr int row_bytes = 2 * Columns;

  struct Cursor {
    typename Tile::Cursor inner;
    uint32_t carry;  // For the chunks that lie a panel further on than they would from the start of one.

    [[nodiscard]] WARPFIT_DEVICE SharedAddress step(int rows_down, int chunks_right) const {
      return inner.step(rows_down, chunks_right) + (chunks_right % Tile::panel_chunks >= 4 ? carry : 0);
    }
  };

  Tile tile;
  int column;

  [[nodiscard]] WARPFIT_DEVICE Cursor cursor(int row, int chunk) const {
    const uint32_t first = static_cast<uint32_t>(column) / 8;
    const uint32_t within = first % Tile::panel_chunks;
    const Tile panel{tile.base + first / Tile::panel_chunks * Tile::panel_bytes};
    return {panel.cursor(row, within + chunk), within >= 4 ? Tile::panel_bytes : 0U};
  }
};

/// Every `Period`th stripe of 16 of a tile's columns, from stripe `first` on, for a warp's loads.
template <typename Tile, int Period>
struct Stripes {
  static_assert(Tile::panel_chunks % (2 * Period) == 0);

  struct Cursor {
    typename Tile::Cursor inner;

    [[nodiscard]] WARPFIT_DEVICE SharedAddress step(int rows_down, int chunks_right) const {
      return inner.step(rows_down, Period * chunks_right);
    }
  };

  Tile tile;
  int first;

  [[nodiscard]] WARPFIT_DEVICE Cursor cursor(int row, int chunk) const { return {tile.cursor(row, 2 * first + chunk)}; }
};

/// A left operand whose rows are the first columns of a tile, and whose sum runs down `Rows` rows.
template <typename Tile, int Rows>
struct TransposedOperand {
  static constexpr int steps = Rows / 16;

  typename Tile::Cursor cursor;

  WARPFIT_DEVICE explicit TransposedOperand(Tile tile)
      : cursor(tile.cursor((lane_index() >> 4) * 8 + (lane_index() & 7), (lane_index() >> 3) & 1)) {}

  [[nodiscard]] WARPFIT_DEVICE Words<4> block(int row_tile, int step) const {
    return ptx::load_matrices<true>(cursor.step(16 * step, 2 * row_tile));
  }
};

/// Stores a warp's operand in the first rows and columns of a tile.
template <typename Tile, int RowTiles, int Depth>
WARPFIT_DEVICE void store_operand(Tile to, const Operand<RowTiles, Depth>& from) {
  constexpr bool whole_matrices = target_has<Feature::tensor_copy>;
  const auto cursor = whole_matrices ? to.cursor(lane_index() & 15, lane_index() >> 4) : to.cursor(lane_row(), 0);
#pragma unroll
  for (int tile = 0; tile < RowTiles; ++tile) {
#pragma unroll
    for (int step = 0; step < Depth / 16; ++step) {
      if constexpr (whole_matrices) {
        ptx::store_matrices(cursor.step(16 * tile, 2 * step), from.block(tile, step));
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::store_shared(cursor.step(16 * tile + i % 2 * 8, 2 * step + i / 2) + 2 * lane_column(),
                            Words<1>{{from.block(tile, step).word[i]}});
        }
      }
    }
  }
}

/// Starts sums = a^T b on wgmma, for the first 64 columns of `a`.
template <Element Type, int Columns, typename Left, typename Right>
WARPFIT_DEVICE void start_transposed_product(Accumulator<1, Columns>& sums, Left a, Right b) {
  pin(sums);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < Left::rows / 16; ++step) {
    ptx::wgmma<Type, Columns, true, true>(sums.sums[0], descriptor<Sum::down_columns>(a, step),
                                          descriptor<Sum::down_columns>(b, step), step > 0);
  }
  ptx::wgmma_commit();
}

}  // namespace warpfit::tile
