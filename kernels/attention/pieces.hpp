// Tiles that would leave SMs idle at the end of a call are cut along their keys, so that several SMs share each.
//
// A piece takes a part of its tile's key blocks, and leaves its result in the workspace as if those were all. A second
// kernel joins each tile's pieces.
#pragma once

#include "kernels/attention/operands.hpp"
#include "kernels/attention/schedule.hpp"
#include "kernels/base.hpp"
#include "kernels/tile/divisor.hpp"

namespace warpfit::attn {

inline constexpr int no_piece = -1;

/// A row's softmax before it ends: its weights are exp(score - reference), and add up to `sum`. An lse would lose the
/// sum beside a huge reference.
struct alignas(8) RowWeights {
  float reference;
  float sum;
};

/// The tiles from `first_tile` on are cut into `parts` pieces each, which take their place in the order of work.
struct Pieces {
  int first_tile = 0;
  tile::Divisor parts;
  Matrices out;                   // A batch entry for each piece, and in it a row for each query of the block.
  RowWeights* weights = nullptr;  // In the same order, without gaps.

  /// A piece's share of the keys that its tile sees. Shares meet at multiples of `block_keys`, and may be empty.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr Range share(int piece, Range keys, int block_keys) const {
    if (keys.empty()) return keys;
    const int part = piece - parts.quotient(piece) * parts.value;
    const int first = keys.begin / block_keys;
    const int count = ceil_div(keys.end, block_keys) - first;
    return {(first + parts.quotient(count * part)) * block_keys,
            (first + parts.quotient(count * (part + 1))) * block_keys};
  }
};

inline constexpr int join_threads = 256;
inline constexpr int join_columns = 8;  // Of one thread.

struct JoinConfig {
  Element element;
  int block_queries;
  int value_size;  // The bucket, which the pieces' rows fill.
  int in_chunks;   // Whether the output can be written so.

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int tile_blocks() const {
    return ceil_div(block_queries * value_size / join_columns, join_threads);
  }
};

struct JoinArguments {
  Shape shape;
  Scoring scoring;
  Schedule schedule;
  int lead;
  Pieces pieces;
  Matrices out, lse;
};

}  // namespace warpfit::attn
