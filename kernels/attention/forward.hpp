// The configuration, shared memory and arguments of the forward kernels.
#pragma once

#include "kernels/attention/block_list.hpp"
#include "kernels/attention/operands.hpp"
#include "kernels/attention/pieces.hpp"
#include "kernels/attention/quantized/format.hpp"
#include "kernels/attention/schedule.hpp"
#include "kernels/base.hpp"
#include "kernels/tile/layout.hpp"

namespace warpfit::attn {

/// What happens to a product of q and k on its way to being a weight. Whatever is off costs nothing.
struct ScoreConfig {
  Element mask_type = Element::boolean;
  bool mask = false;
  bool mask_in_pairs = false;  // Two adjacent mask elements can be loaded as one.
  bool alibi = false;
  bool softcap = false;
  // Scores are multiplied by their scale one by one. Otherwise softmax folds the scale into its exponent, which
  // needs a positive scale and nothing added to the scores.
  int prescale = 0;
  int dropout = 0;
};

struct ForwardConfig {
  Element element = Element::float16;
  int head_size = 0;     // The bucket; narrower heads are padded with zeros.
  int value_size = 0;    // The output columns of one block.
  int value_chunks = 1;  // Blocks that share a query block, each with its own output columns.
  int warps = 0;         // That compute.
  int row_tiles = 1;     // Each warp has 16 queries for each.
  int block_keys = 0;
  int stages = 1;  // Tiles of k, and of v, in shared memory.
  int query_stages = 1;
  tile::Copy copy = tile::Copy::async;  // Where TMA does not load.
  int stored_columns = 0;  // Of the output, that a warp hands to TMA at once. With 0 it stores from registers.
  int early_keys = 0;      // Of a block, that a consumer weighs while its last p v still runs.
  ScoreConfig scores;
  int packed = 0;
  int int8_scores = 0;  // q and k have the form of quantized/format.hpp.
  Staging staging = Staging::none;
  int coded = 0;             // The 8-bit kernel on wgmma, which takes q in 16 bits and quantizes it itself.
  int overlaps_weights = 0;  // Its p v starts while half of the weights are still being formed.

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int block_queries() const { return warps * row_tiles * 16; }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool staged() const { return staging != Staging::none; }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool has_footer() const { return footer_rows(staging) != 0; }

  /// Whether the block of queries that is not full may be the first. Under a causal mask that one sees the fewest keys,
  /// and blocks of 192 rows seldom divide a length.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool has_lead() const {
    return warps == 12 && packed == 0 && !scores.mask;
  }

  /// Whether tiles may be cut into pieces. The portable 8-bit kernels have no registers for it.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool takes_pieces() const {
    return packed == 0 && (int8_scores == 0 || coded != 0);
  }

  /// The types of the two products.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr Element key_type() const {
    return int8_scores != 0 ? Element::int8 : element;
  }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr Element value_type() const {
    return staged() ? staged_element(staging) : element;
  }

  /// The tiles of q and k have a row for each token. So has that of v, unless it is staged.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int head_bytes() const { return head_size * bytes_of(key_type()); }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int query_bytes() const {
    return coded != 0 ? 2 * head_size : head_bytes();
  }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int value_rows() const {
    return staged() ? value_size + footer_rows(staging) : block_keys;
  }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int value_row_bytes() const {
    return (staged() ? block_keys : value_size) * bytes_of(value_type());
  }

  /// If `coded`: the rows of the tile whose product with itself is the scores' bias, if the tensor cores write that;
  /// and the columns of a staged p v that are formed at once.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int bias_rows() const {
    return coded != 0 && head_size <= 128 ? max(block_keys, 64) : 0;
  }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int part_columns() const { return value_size > 128 ? 128 : value_rows(); }
};

/// Offsets in shared memory, where q comes first.
struct ForwardStorage {
  int keys;
  int values;
  int tiles_end;
  // The Hopper family adds these.
  int outputs;  // A tile of 16 rows for each warp.
  int bias;
  int query_terms;
  int query_barriers;
  int key_barriers;
  int value_barriers;
  int tile_messages;  // One for each stage of q.
  int end;

  WARPFIT_HOST_DEVICE constexpr explicit ForwardStorage(const ForwardConfig& config)
      : keys(config.query_stages * config.block_queries() * config.query_bytes()),
        values(keys + config.stages * config.block_keys * config.head_bytes()),
        tiles_end(values + config.stages * config.value_rows() * config.value_row_bytes()),
        outputs(round_up(tiles_end, config.stored_columns == 0 ? 512 : 1024)),
        bias(outputs + config.block_queries() * config.stored_columns * 2),
        query_terms(bias + config.bias_rows() * 32),
        query_barriers(query_terms + config.coded * config.block_queries() * static_cast<int>(sizeof(QueryTerms))),
        key_barriers(query_barriers + tile::pipeline_barrier_bytes(config.query_stages)),
        value_barriers(key_barriers + tile::pipeline_barrier_bytes(config.stages)),
        tile_messages(value_barriers + tile::pipeline_barrier_bytes(config.stages)),
        end(tile_messages + config.query_stages * tile_message_bytes) {}
};

struct ForwardArguments {
  Shape shape;
  Scoring scoring;
  Schedule schedule;
  int lead;  // Rows that the first block of queries has ahead of query 0. A multiple of 64.
  Pieces pieces;
  Matrices mask_summary;  // Rows are query blocks, and columns key blocks.
  Matrices q, k, v, out;
  Matrices lse;                     // Without data unless it is wanted.
  const ListedBlock* query_blocks;  // Of packed sequences.
  QuantizedTerms terms;
};

struct HopperForwardArguments {
  TensorMap q, k, v;
  TensorMap out, pieces;  // With `stored_columns`. A box has 16 rows.
  ForwardArguments common;
  int* tiles_taken;  // Zero at the start; or null, and the tiles are dealt out in a fixed order.
};

}  // namespace warpfit::attn
