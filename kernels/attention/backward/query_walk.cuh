// A tile of keys on its walk through the queries that see it, and where it adds to their dQ.
#pragma once

#include "kernels/attention/backward/key_tile.cuh"
#include "kernels/attention/key_blocks.cuh"
#include "kernels/ptx/reduce.cuh"
#include "kernels/ptx/signal.cuh"

namespace warpfit::attn {

/// Warps of different blocks add to the same sums in a fixed order by taking turns. A turn always follows those of
/// tiles with lower numbers, and blocks take those numbers from a counter as they run, so the wait ends.
struct Turn {
  int* counter = nullptr;  // Null if the order does not matter.
  int number = 0;
  bool awaited = true;  // Whether another turn waits for this one.

  WARPFIT_DEVICE void await() const {
    if (counter == nullptr || number == 0) return;
    while (tile::uniform(ptx::acquire_counter(counter) < number)) ptx::pause();
  }

  [[nodiscard]] WARPFIT_DEVICE bool must_end() const { return counter != nullptr && awaited; }

  WARPFIT_DEVICE void end() const {
    if (!must_end()) return;
    ptx::sync_warp();
    if (tile::lane_index() == 0) ptx::release_counter(counter, number + 1);
  }
};

/// Where a piece of a query block's dQ is added.
struct Piece {
  float* cells;
  int count;  // Of cells along the queries that exist; may be more than the piece has, or none.
};

/// A warp calls with all its lanes.
template <BackwardConfig Config>
class QueryWalk {
 public:
  WARPFIT_DEVICE QueryWalk(const BackwardArguments& arguments, const KeyTile<Config>& keys)
      : keys_(keys),
        head_(keys.head * arguments.tile_heads),
        blocks_(visible_blocks(arguments)),
        done_(blocks_.first_key() >= keys.sequence.queries) {}

  [[nodiscard]] WARPFIT_DEVICE bool done() const { return done_; }
  [[nodiscard]] WARPFIT_DEVICE QueryBlock block() const { return {head_, blocks_.first_key(), blocks_.masked()}; }

  /// All tiles walk from the last queries to the first, and take their heads in turn, so that those which run together
  /// stay together and meet in L2.
  WARPFIT_DEVICE void advance(const BackwardArguments& arguments) {
    if (++head_ < (keys_.head + 1) * arguments.tile_heads) return;
    head_ -= arguments.tile_heads;
    done_ = !blocks_.advance();
  }

  [[nodiscard]] WARPFIT_DEVICE const float* statistics(const BackwardArguments& arguments,
                                                       const QueryBlock& block) const {
    return arguments.workspace.statistics + number_of(arguments, block) * (Config.statistics_bytes() / 4);
  }

  /// The piece of a block's dQ that starts `query` queries into the block, at `column`.
  [[nodiscard]] WARPFIT_DEVICE Piece piece(const BackwardArguments& arguments, const QueryBlock& block, int query,
                                           int column) const {
    return {arguments.workspace.cell(keys_.batch, keys_.sequence, block.head, block.first + query, column),
            (keys_.sequence.queries - block.first - query + cell_queries - 1) >> 3};
  }

  /// The tile's turn at piece `number` of a block's dQ.
  [[nodiscard]] WARPFIT_DEVICE Turn turn(const BackwardArguments& arguments, const QueryBlock& block,
                                         int number) const {
    const QueryWorkspace& workspace = arguments.workspace;
    if (workspace.order == Order::any) return {};
    const int rank = keys_.block - keys_.band(arguments.scoring.reach).keys_of(block.first).begin / keys_.keys;
    int* counter = workspace.turns + number_of(arguments, block) * max_pieces + number;
    return workspace.order == Order::fixed ? Turn{counter, rank} : Turn{counter, min(rank, 1), rank == 0};
  }

 private:
  using Blocks = KeyBlocks<Config.block_queries, Config.scores.mask>;

  [[nodiscard]] WARPFIT_DEVICE int64_t number_of(const BackwardArguments& arguments, const QueryBlock& block) const {
    return arguments.workspace.first_block(keys_.batch, keys_.sequence, block.head, Config.block_queries) +
           static_cast<uint32_t>(block.first) / Config.block_queries;
  }

  [[nodiscard]] WARPFIT_DEVICE Blocks visible_blocks(const BackwardArguments& arguments) const {
    const Matrices& summary = arguments.mask_summary;
    Range seeing = keys_.transposed_band(arguments.scoring.reach)
                       .keys_of_any({keys_.first_key(), min(keys_.first_key() + keys_.keys, keys_.sequence.keys)});
    if (keys_.slice >= 0) {
      const int begin = keys_.slice * arguments.slicing.queries;
      seeing = {max(seeing.begin, begin), min(seeing.end, begin + arguments.slicing.queries)};
    }
    // Turns are counted by the band alone, so whoever takes them visits the blocks that the mask hides too.
    return {seeing, keys_.sequence.queries,
            static_cast<const uint8_t*>(summary.data) + summary.offset(keys_.batch, head_) + keys_.block,
            summary.row_stride, arguments.workspace.order == Order::any};
  }

  KeyTile<Config> keys_;
  int head_;
  Blocks blocks_;
  bool done_;
};

}  // namespace warpfit::attn
