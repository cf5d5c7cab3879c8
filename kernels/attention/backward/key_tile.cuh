// One block of keys, and where its gradients go.
#pragma once

#include "kernels/attention/backward/arguments.hpp"
#include "kernels/attention/query_rows.cuh"

namespace warpfit::attn {

/// A block of one head's queries.
struct QueryBlock {
  int head;
  int first;
  bool masked;
};

template <BackwardConfig Config>
struct KeyTile : SequenceTile {
  static constexpr int keys = Config.block_keys();
  static constexpr bool in_chunks = Config.copy != tile::Copy::elements;

  /// `index` counts the chunks of all tiles and slices, in the order in which they are taken.
  static WARPFIT_DEVICE SequenceTile at(const BackwardArguments& arguments, int index) {
    const int number = Config.packed ? index / Config.chunks : arguments.slicing.tile_of(index / Config.chunks);
    return tile_at<Config.packed != 0>(arguments.schedule, arguments.shape, arguments.key_blocks, number);
  }

  /// The schedule starts with the last block, but under a causal mask the first keys have the most queries.
  WARPFIT_DEVICE KeyTile(const BackwardArguments& arguments, const SequenceTile& scheduled, int index)
      : SequenceTile(scheduled),
        chunk(index % Config.chunks),
        slice(Config.packed ? -1 : arguments.slicing.slice_of(index / Config.chunks)) {
    block = ceil_div<uint32_t>(sequence.keys, keys) - 1 - block;
  }

  [[nodiscard]] WARPFIT_DEVICE int first_key() const { return block * keys; }

  /// The band with keys for rows.
  [[nodiscard]] WARPFIT_DEVICE Band transposed_band(const Reach& reach) const {
    return {sequence.keys, sequence.queries, {reach.right, reach.left, reach.from_top_left}};
  }

  /// Stores a warp's rows of dK or dV, which start `key` keys into the tile. The sums are every `Period`th stripe of 16
  /// of `columns`.
  template <int Period = 1, int Columns>
  WARPFIT_DEVICE void store(const BackwardArguments& arguments, const KeyGradient& to, int size, int key, Range columns,
                            tile::Accumulator<Config.row_tiles, Columns>& sums, float factor) const {
    factor = as_owned({factor, 0.0F}, owner).factor;
    const auto matrix =
        destination(arguments, to, size, columns.end).from_row(first_key() + key).from_column(columns.begin);
    if constexpr (Period == 1) {
      float factors[2 * Config.row_tiles];
#pragma unroll
      for (float& each : factors) each = factor;
      tile::store_scaled<Config.element, in_chunks>(matrix, sums, factors);
    } else {
      // Of the four chunks that a quad has in a stripe, each lane takes one.
      const int lane = tile::lane_index() & 3;
      const auto own = matrix.from_row(tile::lane_row() + tile::row_offset(lane >> 1)).from_column(8 * (lane & 1));
#pragma unroll
      for (int row_tile = 0; row_tile < Config.row_tiles; ++row_tile) {
        const auto line = own.from_row(16 * row_tile);
#pragma unroll
        for (int stripe = 0; stripe < Columns / 16; ++stripe) {
          Words<4> chunk;
#pragma unroll
          for (int i = 0; i < 4; ++i)
            chunk.word[i] =
                tile::scaled_pair<Config.element>(sums, 2 * row_tile + i / 2, 4 * stripe + i % 2 * 2, factor);
          tile::transpose_in_quad(chunk);
          tile::store_chunk<in_chunks>(line, 16 * Period * stripe, chunk);
        }
      }
    }
  }

  int chunk;  // Of the columns.
  int slice;  // Of the queries. Negative if the tile has them all.

 private:
  [[nodiscard]] WARPFIT_DEVICE tile::GlobalTile destination(const BackwardArguments& arguments, const KeyGradient& to,
                                                            int size, int columns) const {
    const int head_parts = arguments.schedule.group.value;
    if (head_parts == 1 && slice < 0)
      return matrix_of(to.total, batch, head, sequence.keys, columns, sequence.first_key);
    const int part = (head - key_head * head_parts) * arguments.slicing.slices.value + max(slice, 0);
    return matrix_of(to.parts, batch, key_head, sequence.keys, part * size + columns, sequence.first_key)
        .from_column(part * size);
  }
};

}  // namespace warpfit::attn
