// Products of tiles on wgmma. A warpgroup starts a product, works on something else, and finishes it later.
#pragma once

#include "kernels/ptx/wgmma.cuh"
#include "kernels/tile/fragment.cuh"
#include "kernels/tile/shared_tile.cuh"

namespace warpfit::tile {

/// The matrix descriptor of the slice of a tile that step `step` of a sum reads.
template <Sum Along, typename Tile>
WARPFIT_DEVICE uint64_t descriptor(Tile tile, int step) {
  constexpr uint64_t swizzle_mode = Tile::swizzle == 128 ? 1 : Tile::swizzle == 64 ? 2 : 3;
  constexpr uint64_t eight_rows = 8 * Tile::swizzle / 16;
  constexpr uint32_t next_panel = Along == Sum::down_columns ? Tile::panel_bytes / 16 : 1;
  constexpr int panel_steps = Tile::swizzle / 32;
  const int offset = Along == Sum::down_columns ? step * 16 * Tile::swizzle
                                                : step / panel_steps * Tile::panel_bytes + step % panel_steps * 32;
  const uint32_t low = (tile.base >> 4U) + (offset / 16 + (next_panel << 16U));
  return (swizzle_mode << 62U) | (eight_rows << 32U) | low;
}

template <int RowTiles, int Columns>
WARPFIT_DEVICE void pin(Accumulator<RowTiles, Columns>& sums) {
  sums.for_each([](float& value, int, int) { ptx::pin_register(value); });
}

template <int Depth>
WARPFIT_DEVICE void pin(Operand<1, Depth>& operand) {
#pragma unroll
  for (int word = 0; word < Depth / 4; ++word) ptx::pin_register(operand.blocks[0][word / 4].word[word % 4]);
}

/// Whether a product replaces its accumulator or adds to it.
enum class Sums { replace, add };

/// The steps of a b alone, for a caller that joins several products between one fence and one commit.
template <Element Type, Sum Along, int Columns, int Rows, int RowBytes, typename Tile>
WARPFIT_DEVICE void issue_steps(Sums mode, Accumulator<1, Columns>& sums, SharedTile<Rows, RowBytes> a, Tile b) {
#pragma unroll
  for (int step = 0; step < RowBytes / 32; ++step) {
    ptx::wgmma<Type, Columns, false, Along == Sum::down_columns>(
        sums.sums[0], descriptor<Sum::along_rows>(a, step), descriptor<Along>(b, step), step > 0 || mode == Sums::add);
  }
}

/// Starts a b, where `a` is the first 64 rows of a tile.
template <Element Type, Sum Along, int Columns, int Rows, int RowBytes, typename Tile>
WARPFIT_DEVICE void start_product(Sums mode, Accumulator<1, Columns>& sums, SharedTile<Rows, RowBytes> a, Tile b) {
  pin(sums);
  ptx::wgmma_fence();
  issue_steps<Type, Along>(mode, sums, a, b);
  ptx::wgmma_commit();
}

/// Starts a b. `a` must stay as it is until the product has finished. Its first step meets step `first` of `b`.
template <Element Type, Sum Along, int Columns, int Depth, typename Tile>
WARPFIT_DEVICE void start_product(Sums mode, Accumulator<1, Columns>& sums, Operand<1, Depth>& a, Tile b,
                                  int first = 0) {
  pin(sums);
  pin(a);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < Depth / 16; ++step) {
    ptx::wgmma<Type, Columns, Along == Sum::down_columns>(
        sums.sums[0], a.block(0, step), descriptor<Along>(b, first + step), step > 0 || mode == Sums::add);
  }
  ptx::wgmma_commit();
}

/// Waits for the product into `sums`. The `Later` products started after it may still run.
template <int Later, int RowTiles, int Columns>
WARPFIT_DEVICE void finish_product(Accumulator<RowTiles, Columns>& sums) {
  ptx::wgmma_wait<Later>();
  pin(sums);
}

/// Makes warpgroups use the tensor cores in rotation, so that one's products run during another's scalar work.
/// Every warpgroup must take the same number of turns. Uses the named barriers from 1 to `Warpgroups`.
template <int Warpgroups>
class Turns {
 public:
  WARPFIT_DEVICE explicit Turns(int warpgroup)
      : own_(1 + warpgroup), next_(warpgroup + 1 == Warpgroups ? 1 : 2 + warpgroup) {
    if (warpgroup + 1 == Warpgroups) pass();
  }

  WARPFIT_DEVICE void take() const {
    if constexpr (Warpgroups > 1) ptx::sync_named(own_, 2 * warpgroup_size);
  }

  WARPFIT_DEVICE void pass() const {
    if constexpr (Warpgroups > 1) ptx::arrive_named(next_, 2 * warpgroup_size);
  }

 private:
  int own_;
  int next_;
};

}  // namespace warpfit::tile
