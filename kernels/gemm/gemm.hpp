// The configuration, shared memory and arguments of the GEMM kernels: out = a weight^T, scaled, plus a bias.
#pragma once

#include "kernels/base.hpp"
#include "kernels/parallel/exchange.hpp"
#include "kernels/tile/divisor.hpp"
#include "kernels/tile/global_tile.cuh"
#include "kernels/tile/layout.hpp"

namespace warpfit::mm {

enum class Collective : int { none, all_gather, reduce_scatter };

inline constexpr int courier_warps = 3;  // Those beside the Hopper family's producer.

struct Config {
  Element element = Element::float16;
  Element out = Element::float16;
  Element bias = Element::float32;
  Collective collective = Collective::none;
  int block_rows = 0;
  int block_columns = 0;
  int row_tiles = 1;     // Each warp has 16 rows for each.
  int warp_columns = 0;  // And this many columns.
  int step_bytes = 128;  // How much of each row's sum one stage holds.
  int stages = 2;
  int cluster_blocks = 1;               // Neighbours that share their tiles of one operand.
  tile::Copy copy = tile::Copy::async;  // Where TMA does not load.
  bool a_transposed = false;            // The sum runs from row to row of its memory.
  bool weight_transposed = false;
  bool scaled = false;
  bool biased = false;
  bool promoted = false;     // Each stage's product is added in float32, since the tensor cores' sums are narrower.
  bool integer_out = false;  // The 32 bits of `out` take int8's sums as they are.
  bool shares_a = false;     // A cluster's tiles lie side by side, and not one below the other.
  bool spare = false;

  /// How many tiles a cluster has in each direction.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int blocks_across() const { return shares_a ? cluster_blocks : 1; }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int blocks_down() const { return shares_a ? 1 : cluster_blocks; }

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int warps() const {
    return block_rows / (16 * row_tiles) * (block_columns / warp_columns);
  }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int stage_bytes() const {
    return (block_rows + block_columns) * step_bytes;
  }
  /// The Hopper family's barriers follow.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int tiles_end() const { return stages * stage_bytes(); }

  // The Hopper family's alone.

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int consumer_registers() const { return warps() > 8 ? 152 : 232; }
  /// Whether there are registers to hold a result, half as large as its sums, during the next tile.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool defers() const {
    return row_tiles * warp_columns / 4 * (promoted ? 5 : 3) + 40 <= consumer_registers();
  }
  /// Whether the couriers take over a result that must travel.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool relays() const {
    return collective == Collective::reduce_scatter && !defers() && bytes_of(out) == 2;
  }
};

/// A block's part of the output, and of the sum.
struct Work {
  int row;
  int column;
  int split;
  int first_step;
  int steps;
  int shared;            // Which of the shared tiles this is a part of, or negative.
  bool is_last = false;  // Of a Hopper block.
};

/// Numbers the tiles of clusters. A band of rows is walked column by column, so that the tiles in progress form a
/// square whose operands stay in L2; every other band runs backwards, and starts on the weights that L2 still holds.
///
/// Where the last wave of tiles leaves clusters idle, these share its tiles: they take the last steps of each, its
/// tail. Tails are numbered after the tiles. All are equally long, so that neighbours stay in step and meet in L2.
struct Schedule {
  int tiles;
  int shared_tiles;
  int tail_steps;
  int row_blocks;
  int column_blocks;
  int first_row_block;  // The rows wrap around from here.
  int missing_rows;     // By which the first band is lower than the others.
  int last_band;
  int steps;
  int split_steps;
  tile::Divisor split_tiles;
  tile::Divisor band_tiles;
  tile::Divisor band_rows;
  tile::Divisor first_band_rows;
  tile::Divisor last_band_rows;

  [[nodiscard]] WARPFIT_HOST_DEVICE int end() const { return tiles + shared_tiles; }

  /// What a cluster takes after `index`. Its first is its own number.
  [[nodiscard]] WARPFIT_HOST_DEVICE int after(int index, int clusters) const {
    if (index < tiles - shared_tiles) return index + clusters;
    return index < tiles ? end() : index + clusters - shared_tiles;
  }

  /// For block `member` of a cluster.
  template <Config C>
  [[nodiscard]] WARPFIT_HOST_DEVICE Work at(int index, int member) const {
    const bool is_tail = index >= tiles;
    if (is_tail) index -= shared_tiles;
    const int shared = index - (tiles - shared_tiles);
    const int split = split_tiles.quotient(index);
    index -= split * split_tiles.value;
    const int band = band_tiles.quotient(index + missing_rows * column_blocks);
    const int rows_above = max(band * band_rows.value - missing_rows, 0);
    index -= rows_above * column_blocks;
    const tile::Divisor& height = band == last_band ? last_band_rows : band == 0 ? first_band_rows : band_rows;
    const int column = height.quotient(index);
    const int row = first_row_block + rows_above + index - column * height.value;
    const int down = (row < row_blocks ? row : row - row_blocks) * C.blocks_down();
    const int across = (band % 2 == 0 ? column : column_blocks - 1 - column) * C.blocks_across();
    return {.row = (C.shares_a ? down : down + member) * C.block_rows,
            .column = (C.shares_a ? across + member : across) * C.block_columns,
            .split = split,
            .first_step = is_tail ? steps - tail_steps : split * split_steps,
            .steps = is_tail       ? tail_steps
                     : shared >= 0 ? steps - tail_steps
                                   : min(split_steps, steps - split * split_steps),
            .shared = shared};
  }
};

/// Strides count elements, and may be zero.
struct Vector {
  const void* data = nullptr;
  int64_t stride = 0;
};

struct Matrix {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

struct Output {
  Matrix matrix;  // In a reduce-scatter, only its strides count: each row goes to its owner's buffer.
  int rows;
  int columns;
  bool in_chunks;  // Each row starts on a chunk, and the whole of its last chunk may be written.
  Vector bias;
};

struct Arguments {
  // As they lie in memory, counted in 16-bit units. Their rows start and end on chunks.
  tile::GlobalTile a, weight;
  Vector a_scale, weight_scale;  // float32; either may be without data.
  Output out;
  int64_t split_stride;  // From one split's output to the next.
  Schedule schedule;
  parallel::Exchange exchange;
};

/// Where the parts of shared tiles meet. Each of their warps has a flag, and room for its sums.
struct Handover {
  uint64_t* flags;
  Words<4>* sums;
};

/// What keeps the blocks of a long product in step.
struct Pacing {
  static constexpr int period = 64;  // In steps.
  static constexpr int lead = 6;     // How far past a period's end a block goes before it waits for the others.

  int* arrivals;
  int periods;  // As many as every block completes.
};

/// A box is what one block loads of a panel. TMA takes longer to fill a row with zeros than to load one, so the box
/// that the operand's last row cuts short has a map of its own, and the rows beyond stay as they are.
struct OperandMaps {
  TensorMap whole, last;
};

struct HopperArguments {
  OperandMaps a, weight;
  OperandMaps own_a;  // An all-gather's own shard.
  Arguments common;
  Handover handover;
  Pacing pacing;
  uint8_t* relayed;  // Room for a tile of the result for each block.
};

// The sum of partial outputs: those of splits, or of ranks.

struct SumConfig {
  Element part = Element::float32;
  Element out = Element::float16;
  Element bias = Element::float32;
  int biased = 0;
};

inline constexpr int sum_threads = 256;
inline constexpr int sum_thread_columns = 8;

struct SumArguments {
  const void* parts;  // Their rows are padded to `sum_thread_columns`, and have no other gaps.
  int64_t part_stride;
  int count;
  Output out;
  const uint64_t* failed;  // Null, or a word that makes the output NaN unless it is zero.
};

// The copy of operands that no main loop can read where they are.

inline constexpr int pack_threads = 256;
inline constexpr int patch_rows = 32;  // What one block copies.
inline constexpr int patch_chunks = 32;
inline constexpr int max_pack_jobs = 2;

/// Strides count bytes.
struct PackJob {
  const uint8_t* from;
  int64_t row_stride;
  int64_t column_stride;
  uint8_t* to;
  int64_t to_row_stride;
  int rows;
  int columns;
  int element_bytes;
  bool from_chunks;  // The source's rows start and end on chunks, and have no gaps.
  bool to_chunks;    // The target's rows start on chunks, and their last is filled up with zeros.

  [[nodiscard]] WARPFIT_HOST_DEVICE int patches_across() const {
    return ceil_div(columns, patch_chunks * tile::chunk_bytes / element_bytes);
  }
  [[nodiscard]] WARPFIT_HOST_DEVICE int64_t patches() const {
    return rows == 0 ? 0 : int64_t{ceil_div(rows, patch_rows)} * patches_across();
  }
};

struct PackArguments {
  PackJob jobs[max_pack_jobs];
  const uint64_t* failed;  // Null, or a word that sets every bit of the copy unless it is zero.
};

}  // namespace warpfit::mm
