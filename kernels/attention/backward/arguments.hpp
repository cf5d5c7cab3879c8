// The configuration, shared memory and arguments of the backward kernels.
//
// With scores S, weights P = exp(S - lse) and delta = rowsum(dO * O) - d lse, the gradients are
//
//     dV = P^T dO        dS = P * (dO V^T - delta)        dK = scale dS^T Q        dQ = scale dS K
//
// A first kernel finds each query's delta. In the main kernel a block keeps some keys, with their dK and dV in
// registers, and walks through the queries. Every block has a share of each query's dQ, so dQ is summed in float32 in
// the workspace, from where the last kernel rounds it. Where several tiles share a block of keys, that kernel also adds
// up their parts of dK and dV.
#pragma once

#include "kernels/attention/forward.hpp"
#include "kernels/attention/operands.hpp"
#include "kernels/attention/schedule.hpp"
#include "kernels/base.hpp"
#include "kernels/tile/layout.hpp"

namespace warpfit::attn {

/// What the main kernel needs to know of each query.
enum class Statistic : int {
  offset,  // -lse, in base 2 unless there is an `excess`. Minus infinity for a query that sees nothing.
  minus_delta,
  excess,  // Only under an additive mask: -log2 of what the weights would add up to, where lse has lost that.
};

WARPFIT_HOST_DEVICE constexpr int statistic_count(Element mask_type) { return mask_type == Element::boolean ? 2 : 3; }

/// Each 16 queries keep their statistics together, ordered so that the four of one lane of a fragment fill a chunk.
WARPFIT_HOST_DEVICE constexpr int statistic_index(int query, Statistic which, int count) {
  return (query / 16 * count + static_cast<int>(which)) * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
}

/// dQ's sums are kept in cells, each one accumulator of a product that gives dQ transposed.
inline constexpr int cell_queries = 8;
inline constexpr int cell_columns = 16;
inline constexpr int cell_floats = cell_queries * cell_columns;

/// Each of a warp's four registers fills 32 consecutive floats, and each 8 columns of a query lie side by side.
WARPFIT_HOST_DEVICE constexpr int index_in_cell(int query, int column) {
  return (column / 8 * 2 + query % 2) * warp_size + query / 2 * 8 + column % 8;
}

/// The parts of a query block's dQ that different warps add, at most.
inline constexpr int max_pieces = 8;

struct BackwardConfig {
  Element element = Element::float16;
  int head_size = 0;  // The bucket; narrower heads are padded with zeros.
  int value_size = 0;
  int warps = 0;      // That compute.
  int row_tiles = 1;  // Each warp has 16 keys for each.
  int splits = 1;     // Warps that share keys, each with its own columns of dK and dV.
  int chunks = 1;     // Blocks that share keys, each with its own columns of all gradients.
  int block_queries = 0;
  int stages = 1;  // Tiles of q, and of dO, in shared memory.
  int key_stages = 1;
  int reloads_values = 0;  // v has no tile of its own, and takes turns with q.
  int mask_gradient = 0;
  int packed = 0;
  int holds_keys = 0;                   // In registers as well.
  tile::Copy copy = tile::Copy::async;  // Where TMA does not load.
  ScoreConfig scores;

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int block_keys() const { return warps / splits * row_tiles * 16; }

  /// The warps that share keys also share out the queries of their scores, as far as there are enough.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int query_splits() const { return min(splits, block_queries / 16); }

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int statistics_bytes() const {
    return 4 * statistic_count(scores.mask_type) * block_queries;
  }
};

/// The columns of each gradient that one block of the Hopper family computes, at most.
inline constexpr int chunk_columns = 128;

/// Offsets in the Hopper family's shared memory, where k comes first.
struct HopperBackwardStorage {
  int stage_bytes;  // Of q, dO and their statistics.
  int values;
  int queries;
  int score_gradients;  // Two tiles.
  int outboxes;         // Of dQ, one for each consumer.
  int key_barriers;
  int value_barriers;
  int query_barriers;
  int outbox_barriers;
  int gradient_barrier;
  int tile_message;
  int tile_details;    // Two more words.
  int block_messages;  // Two words for each stage.
  int end;

  WARPFIT_HOST_DEVICE constexpr explicit HopperBackwardStorage(const BackwardConfig& config)
      : stage_bytes(config.block_queries * (config.head_size + config.value_size) * 2 +
                    round_up(config.statistics_bytes(), 1024)),
        values(config.key_stages * config.block_keys() * config.head_size * 2),
        queries(values + config.block_keys() * config.value_size * 2),
        score_gradients(queries + config.stages * stage_bytes),
        outboxes(score_gradients + 2 * config.block_keys() * config.block_queries * 2),
        key_barriers(outboxes + config.block_queries * (config.head_size > 64 ? 128 : 64) * 4),
        value_barriers(key_barriers + tile::pipeline_barrier_bytes(config.key_stages)),
        query_barriers(value_barriers + tile::pipeline_barrier_bytes(1)),
        outbox_barriers(query_barriers + tile::pipeline_barrier_bytes(config.stages)),
        gradient_barrier(outbox_barriers + 2 * tile::pipeline_barrier_bytes(1)),
        tile_message(gradient_barrier + tile::chunk_bytes),
        tile_details(tile_message + tile_message_bytes),
        block_messages(tile_details + 8),
        end(block_messages + 8 * config.stages) {}
};

/// Offsets in the portable family's shared memory, where k comes first.
struct PortableBackwardStorage {
  int values;
  int queries;
  int grad_out;
  int weights;
  int score_gradients;
  int statistics;
  int scratch;  // A chunk for each warp.
  int end;

  WARPFIT_HOST_DEVICE constexpr explicit PortableBackwardStorage(const BackwardConfig& config)
      : values(config.block_keys() * config.head_size * 2),
        queries(values + (config.reloads_values ? 0 : config.block_keys() * config.value_size * 2)),
        grad_out(max(queries + config.stages * config.block_queries * config.head_size * 2,
                     values + config.block_keys() * config.value_size * 2)),
        weights(grad_out + config.stages * config.block_queries * config.value_size * 2),
        score_gradients(weights + (config.splits == 1 ? 0 : config.block_keys() * config.block_queries * 2)),
        statistics(score_gradients + config.block_keys() * config.block_queries * 2),
        scratch(statistics + config.stages * config.statistics_bytes()),
        end(scratch + config.warps * tile::chunk_bytes) {}
};

/// Sequences one after another, each starting on a new unit of some tokens.
struct PaddedTokens {
  int64_t step;   // What each sequence adds to the first token of those after it.
  int64_t units;  // Of all sequences.

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int64_t first_unit(int batch, const Sequence& sequence, int unit) const {
    return static_cast<int64_t>(static_cast<uint64_t>(sequence.first_query + batch * step) / unit);
  }
};

/// How the tiles that share a query block get their parts of dQ into its sums.
enum class Order : int {
  any,           // All add, to sums that start as zeros.
  first_stores,  // The first tile stores, which saves clearing and reading them. The others wait for it, and add.
  fixed,         // Each waits for the one before it.
};

/// What the workspace holds for the queries.
struct QueryWorkspace {
  float* statistics;  // heads x blocks x (a block's statistics).
  float* sums;        // heads x column cells x cells x (a cell).
  int* turns;         // heads x blocks x `max_pieces`. Not used in any order.
  PaddedTokens blocks;
  PaddedTokens cells;
  int column_cells;
  Order order;
  bool cleared;  // Otherwise only the sums that no tile visits are.

  /// The number, among all heads, of a sequence's first block.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int64_t first_block(int batch, const Sequence& sequence, int head,
                                                                  int block_queries) const {
    return head * blocks.units + blocks.first_unit(batch, sequence, block_queries);
  }

  /// The cell with this query and column. The cells of the next queries follow it.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr float* cell(int batch, const Sequence& sequence, int head, int query,
                                                          int column) const {
    const int64_t line = int64_t{head} * column_cells + static_cast<uint32_t>(column) / cell_columns;
    const int64_t along = cells.first_unit(batch, sequence, cell_queries) + static_cast<uint32_t>(query) / cell_queries;
    return sums + (line * cells.units + along) * cell_floats;
  }
};

/// Tiles that would leave most of the GPU idle are cut into slices along their queries. They are the schedule's last.
struct Slicing {
  int whole_tiles;
  tile::Divisor slices;  // Of each tile after those.
  int queries;           // Of a slice, in whole blocks.

  // `number` counts the whole tiles, and then the slices.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int tile_of(int number) const {
    return number < whole_tiles ? number : whole_tiles + slices.quotient(number - whole_tiles);
  }

  /// Negative for a whole tile.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int slice_of(int number) const {
    return number - whole_tiles - max(tile_of(number) - whole_tiles, 0) * slices.value;
  }
};

/// dK or dV. Where several tiles or slices share a key, each leaves a part for a later kernel to add up.
struct KeyGradient {
  Matrices total;
  Matrices parts;  // A key's lie side by side in its row. The rows of keys that have none do not exist.
};

struct BackwardArguments {
  Shape shape;
  Scoring scoring;        // With the mask transposed, as the scores are.
  Schedule schedule;      // Of key blocks. Each of its heads stands for `tile_heads` query heads.
  Matrices mask_summary;  // Rows are query blocks, and columns key blocks.
  Matrices q, k, v, grad_out;
  KeyGradient grad_k, grad_v;
  Matrices grad_mask;
  QueryWorkspace workspace;
  const ListedBlock* key_blocks;  // Of packed sequences.
  int* tiles_taken;               // Zero at the start.
  int* mask_turns;  // Zero at the start, one for each 16 keys of each matrix of `grad_mask`. Null unless the order is
                    // fixed.
  int tile_heads;
  Slicing slicing;
  bool mask_in_words;  // A boolean mask can be read four keys at a time.
};

struct HopperBackwardArguments {
  TensorMap q, k, v, grad_out;
  BackwardArguments common;
};

/// Of the small kernels around the main one. Each of their warps takes the 8 rows of a cell.
struct RowsConfig {
  Element element;
  Element mask_type;  // Boolean unless the mask is additive.
  int in_chunks;
};

inline constexpr int rows_warps = 8;
inline constexpr int rows_per_block = rows_warps * cell_queries;
inline constexpr int part_columns = 32;  // That a warp adds up from the parts of dK and dV.

/// Blocks of the rows of queries, or of keys.
struct RowBlocks {
  Schedule schedule;
  const ListedBlock* list;  // Of packed sequences.
  int rows;                 // In each.
};

struct RowsArguments {
  Shape shape;
  Scoring scoring;
  Matrices out, grad_out, lse, grad_lse;
  Matrices grad_q, grad_sinks;
  KeyGradient grad_k, grad_v;
  QueryWorkspace workspace;
  int* tiles_taken;
  RowBlocks queries;
  RowBlocks keys;     // Of `rows_per_block`. Each head of the schedule stands for `part_columns` of dK or dV.
  int parts;          // Of each key's gradients.
  int whole_blocks;   // Of keys: those at the schedule's start, whose heads have no parts.
  int summed_blocks;  // The others.
  int whole_keys;     // Those without parts in the first head that has any.
};

}  // namespace warpfit::attn
