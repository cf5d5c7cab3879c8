// A block's share in loading one operand of a tile by TMA: one of `Sharers` slices, for all blocks of its cluster.
#pragma once

#include "kernels/gemm/gemm.hpp"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/tma.cuh"

namespace warpfit::mm {

template <typename Tile, bool Transposed, int Sharers>
class Feed {
 public:
  /// The tile begins at row `first` of an operand that has `rows`.
  WARPFIT_DEVICE Feed(const OperandMaps& maps, int rows, int first, int member)
      : map_(&maps.whole), first_(first), slice_(Sharers == 1 ? 0 : member * (Tile::rows / Sharers)) {
    if constexpr (!Transposed) {
      const int left = rows - first - slice_;
      if (left < Tile::rows / Sharers) map_ = left > 0 ? &maps.last : nullptr;
      bytes_ = clamp(rows - first, 0, Tile::rows) * Tile::row_bytes;
    }
  }

  /// What arrives of each step, from all sharers.
  [[nodiscard]] WARPFIT_DEVICE int bytes() const { return bytes_; }

  WARPFIT_DEVICE void prefetch_map() const {
    if (map_ != nullptr) ptx::prefetch_tensor_map(*map_);
  }

  WARPFIT_DEVICE void load(Tile to, int step, SharedAddress barrier) const {
    if (map_ == nullptr) return;
    const int depth = step * (Transposed ? Tile::rows : Tile::row_bytes / 2);
#pragma unroll
    for (int panel = 0; panel < Tile::panels; ++panel) {
      const SharedAddress place = to.from_row(slice_).base + panel * Tile::panel_bytes;
      const int at[5] = {(Transposed ? first_ : depth) + panel * Tile::swizzle / 2,
                         (Transposed ? depth : first_) + slice_};
      if constexpr (Sharers == 1) {
        ptx::copy_box(place, *map_, at, barrier);
      } else {
        ptx::multicast_box(place, *map_, at, barrier, Sharers);
      }
    }
  }

 private:
  const TensorMap* map_;  // Null if the slice lies beyond the operand.
  int first_;
  int slice_;
  int bytes_ = Tile::bytes;
};

}  // namespace warpfit::mm
