// What the planner and the AQLM kernels agree on. One configuration and one argument struct serve them all.
#pragma once

#include "kernels/aqlm/layer.hpp"
#include "kernels/base.hpp"
#include "kernels/tile/layout.hpp"

namespace warpfit::aqlm {

inline constexpr int block_warps = 16;

inline constexpr int chunk_elements = tile::chunk_bytes / 2;
/// Shared memory serves one chunk from each eighth of its banks at a time.
inline constexpr int line_chunks = 8;

/// Where a block finds the entries of the codebooks.
enum class Placement : int {
  global,      // Where they are, through the caches.
  shared,      // In shared memory. If they are too many, each block holds one of `parts`, and takes the rest as zeros.
  replicated,  // In shared memory, in as many copies as keep every read free of bank conflicts.
};

struct Config {
  Element element;
  Scheme scheme;
  int width;  // The weights that a thread decodes at once: a chunk, or for any strides and group, one.
  Placement placement;
  int parts;
  int warps;
  int batch_rows;
  int barrier_bytes;  // A line of them follows the entries, where the GPU has barriers in shared memory.

  int spans;   // Of linear_mma and linear_wgmma.
  int stages;  // Of linear_wgmma and linear_gather.
  int tables;  // Of linear_table.
  int joins;   // Of linear_wgmma and linear_table: whether blocks that share a sum add it up themselves.

  // Of linear_mma.
  int team_warps;
  int ring_lines;
  int round_tiles;    // The tiles whose codes a warp loads at once.
  int lookups_ahead;  // Of the products that use them.

  int row_tiles;  // Of linear_gather, where each warp has 16 features for each.

  // Of linear_sorted.
  int steps;    // The codes that a lane takes from each list.
  int overlap;  // The entries of the next part that a block holds too. The first part follows the last.

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int entry_chunks() const {
    return scheme.out_group * scheme.in_group / chunk_elements;
  }

  /// Counting through all the codebooks. A part is whole lines, so that what follows it is aligned.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int part_entries() const {
    return round_up(ceil_div(scheme.codebooks * scheme.entries(), parts), parts > 1 ? line_chunks : 1);
  }

  /// What the entries take of shared memory.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int entry_bytes() const {
    if (placement == Placement::global) return 0;
    const int copies = placement == Placement::shared ? part_entries() + overlap : line_chunks * scheme.entries();
    return copies * entry_chunks() * tile::chunk_bytes;
  }

  /// Where what is the kernel's own starts.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int common_bytes() const { return entry_bytes() + barrier_bytes; }
};

/// The kernel for a few rows, on tensor cores.
namespace mma {

inline constexpr int span_columns = 64;  // Of the weight matrix.
inline constexpr int tile_features = 8;
inline constexpr int line_rows = 4;
inline constexpr int line_bytes = 4 * line_rows * tile_features;  // Of one warp's sums.

WARPFIT_HOST_DEVICE constexpr int slice_columns(const Config& config) { return 4 * config.spans * span_columns; }
WARPFIT_HOST_DEVICE constexpr int teams(const Config& config) { return config.warps / config.team_warps; }
WARPFIT_HOST_DEVICE constexpr int tile_lines(const Config& config) { return ceil_div(config.batch_rows, line_rows); }
WARPFIT_HOST_DEVICE constexpr int ring_pitch(const Config& config) { return config.warps * line_bytes; }

WARPFIT_HOST_DEVICE constexpr int span_bytes(const Scheme& scheme) {
  return span_columns / scheme.in_group * scheme.codebooks * scheme.code_bytes();
}

/// The widest load that divides a span's codes.
WARPFIT_HOST_DEVICE constexpr int load_bytes(const Scheme& scheme) {
  return min(span_bytes(scheme) & -span_bytes(scheme), tile::chunk_bytes);
}

}  // namespace mma

/// The kernel that gathers tiles of the weight matrix.
namespace gather {

inline constexpr int step_columns = 64;
inline constexpr int step_bytes = 2 * step_columns;

WARPFIT_HOST_DEVICE constexpr int tile_features(const Config& config) { return 16 * config.row_tiles * config.warps; }
WARPFIT_HOST_DEVICE constexpr int stage_bytes(const Config& config) {
  return (tile_features(config) + config.batch_rows) * step_bytes;
}

}  // namespace gather

/// The kernel for one or two rows, by table.
namespace table {

inline constexpr int table_codes = warp_size;  // Of each row of codes.
inline constexpr int line_bytes = 4 * table_codes;
inline constexpr int lines = 256;
inline constexpr int table_bytes = lines * line_bytes;
inline constexpr int batch_features = 16;  // What a warp finishes at once.

/// Whether the blocks of a range can add its strips up. A lane stands for each strip, and a warp for each batch.
WARPFIT_HOST_DEVICE constexpr bool can_join(int strips, int range_features) {
  return strips <= warp_size && range_features <= strips * block_warps * batch_features;
}

/// The words of the workspace that a block takes for that: a flag for each warp, and its sums.
WARPFIT_HOST_DEVICE constexpr int join_words(const Config& config, int range_features) {
  return block_warps + config.batch_rows * range_features;
}

}  // namespace table

/// The kernel for one row, from sorted codes.
namespace sorted {

inline constexpr int lane_items = 8;  // Of a record, which is what a warp loads at once.
inline constexpr int record_bytes = 25 * warp_size;
inline constexpr int most_strip_groups = 512;

WARPFIT_HOST_DEVICE constexpr int record_features(int steps) { return warp_size / line_chunks * lane_items / steps; }
WARPFIT_HOST_DEVICE constexpr int strip_groups(const Config& config) {
  return config.parts * config.steps * line_chunks;
}
WARPFIT_HOST_DEVICE constexpr int input_bytes(const Config& config) {
  return strip_groups(config) * line_chunks * tile::chunk_bytes;
}

}  // namespace sorted

/// How the grid shares the work. A block's index counts through the parts, then the batches, then the ranges.
struct Division {
  int parts;           // Of each sum: the parts of the codebooks, for each strip of the columns.
  int batches;         // Of the input's rows.
  int range_features;  // The output features of a block.
};

struct Arguments {
  Layer layer;
  Division division;
  int rows;
  Matrix input;
  Matrix out;
  Vector bias;
  const uint8_t* sorted_codes;
  float* partial;  // partials x rows x out features: the sums of a kernel that computes them in parts.
  int partials;
  int* counters;  // Which `dequantize` clears for the kernel behind it.
  int counter_count;
};

}  // namespace warpfit::aqlm
