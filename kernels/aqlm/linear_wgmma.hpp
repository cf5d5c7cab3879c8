// The shared memory, schedule and arguments of the kernel in linear_wgmma.cuh.
#pragma once

#include "kernels/aqlm/linear.hpp"
#include "kernels/gemm/gemm.hpp"
#include "kernels/tile/divisor.hpp"

namespace warpfit::aqlm {
namespace wgmma {

using mma::span_bytes;
using mma::span_columns;

inline constexpr int warp_features = 16;
inline constexpr int group_features = 4 * warp_features;  // Of a warpgroup.

WARPFIT_HOST_DEVICE constexpr int most_tile_features(const Config& config) { return warp_features * config.warps; }

/// What a stage holds of each feature's codes.
WARPFIT_HOST_DEVICE constexpr int code_row_bytes(const Config& config) {
  return config.spans * span_bytes(config.scheme);
}
WARPFIT_HOST_DEVICE constexpr int stage_bytes(const Config& config, int features) {
  return config.spans * config.batch_rows * 2 * span_columns + features * code_row_bytes(config);
}
WARPFIT_HOST_DEVICE constexpr int stage_pitch(const Config& config) {
  return round_up(stage_bytes(config, most_tile_features(config)), 1024);  // As the input's swizzle needs.
}
WARPFIT_HOST_DEVICE constexpr int shared_bytes(const Config& config) {
  return config.entry_bytes() + config.stages * stage_pitch(config) + tile::pipeline_barrier_bytes(config.stages);
}

/// Some steps of the sum for a tile of the output. A step is what a stage holds.
struct Piece {
  int first_row;
  int first_feature;
  int first_step;
  int end_step;
  int part;
  int meeting;  // Where it is joined with the rest of its tile, or negative.
};

/// Tiles count through the features and then the rows, so that the blocks read the same input from L2.
///
/// The blocks take turns with the first pieces, which are tiles or equal parts of them. The steps of the remaining
/// tiles lie end to end, and are cut into equal shares. No share is shorter than a tile, so at most two blocks meet.
struct Schedule {
  int tile_rows;
  int tile_features;  // Of whole warps, but not always of whole warpgroups.
  int pieces;
  int part_steps;
  int share_steps;
  int shared_steps;
  tile::Divisor steps;
  tile::Divisor parts;
  tile::Divisor feature_tiles;

  [[nodiscard]] WARPFIT_HOST_DEVICE Piece piece(int index) const {
    const int tile = parts.quotient(index);
    const int part = index - tile * parts.value;
    return of_tile(tile, part * part_steps, min((part + 1) * part_steps, steps.value), part, -1);
  }

  /// The piece of a block's share that starts at `position`.
  [[nodiscard]] WARPFIT_HOST_DEVICE Piece shared_piece(int block, int position) const {
    const int tile = steps.quotient(position);
    const int first = position - tile * steps.value;
    const int end = min(first + share_end(block) - position, steps.value);
    const int next_meeting = end < steps.value ? block : -1;
    return of_tile(pieces + tile, first, end, 0, first > 0 ? block - 1 : next_meeting);
  }

  [[nodiscard]] WARPFIT_HOST_DEVICE int share_end(int block) const {
    return min((block + 1) * share_steps, shared_steps);
  }

  [[nodiscard]] WARPFIT_HOST_DEVICE Piece of_tile(int tile, int first_step, int end_step, int part, int meeting) const {
    const int batch = feature_tiles.quotient(tile);
    const int first_feature = (tile - batch * feature_tiles.value) * tile_features;
    return {batch * tile_rows, first_feature, first_step, end_step, part, meeting};
  }
};

}  // namespace wgmma

struct WgmmaArguments {
  TensorMap input, codes;
  Arguments common;
  wgmma::Schedule schedule;
  mm::Handover handover;
};

}  // namespace warpfit::aqlm
