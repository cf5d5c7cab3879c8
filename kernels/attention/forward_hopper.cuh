// Attention's forward pass on wgmma and TMA.
//
// One block stays on each SM and works through tiles of queries. Its first warp is the producer: it picks the tiles
// and streams q, k and v through three pipelines. Each of the other warpgroups is a consumer of 64 queries.
//
// The consumers take turns at the tensor cores, so that one's softmax runs during the others' products. In its turn a
// consumer starts q k^T for one key block together with p v for the block before. The stream of blocks does not pause
// between tiles: the first q k^T of a tile goes out with the last p v of the tile before.
//
// Every consumer takes one turn for each block, even if the band hides the block from its rows and it multiplies
// nothing. Most blocks are inner ones, which the band does not touch. They have a loop of their own, because beside a
// running wgmma every instruction counts.
//
// Word of a tile travels with its queries, in a slot guarded by the same barriers. A tile past the last ends the work.
#pragma once

#include "kernels/attention/forward.hpp"
#include "kernels/attention/query_rows.cuh"
#include "kernels/tile/box_store.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/pipeline.cuh"
#include "kernels/tile/warpgroup_mma.cuh"

namespace warpfit::attn {

/// Tells the producer what the tiles are, and where their operands lie: here, in the caller's tensors.
template <ForwardConfig Config>
struct TensorFeed {
  using Origin = tile::BoxOrigin;
  static constexpr bool packed = Config.packed != 0;

  const ForwardArguments& arguments;

  [[nodiscard]] WARPFIT_DEVICE SequenceTile tile(int index) const { return forward_tile<Config>(arguments, index); }

  [[nodiscard]] WARPFIT_DEVICE Origin queries(const SequenceTile& work) const {
    return query_box<packed, Config.block_queries()>(work, work.head, first_query_of<Config>(arguments, work));
  }

  [[nodiscard]] WARPFIT_DEVICE Origin keys(const SequenceTile& work, int first_key) const {
    return key_box<packed, Config.block_keys>(work, first_key);
  }

  template <typename Pipeline>
  WARPFIT_DEVICE void fill(Pipeline& pipeline, const TensorMap& map, const Origin& origin) const {
    pipeline.fill(map, origin);
  }
};

template <ForwardConfig Config>
class HopperForward {
 public:
  static constexpr int consumers = Config.warps / 4;

  WARPFIT_DEVICE explicit HopperForward(SharedAddress shared)
      : queries_(shared, shared + storage().query_barriers),
        keys_(shared + storage().keys, shared + storage().key_barriers),
        values_(shared + storage().values, shared + storage().value_barriers),
        tile_messages_(shared + storage().tile_messages),
        outputs_(shared + storage().outputs) {}

  WARPFIT_DEVICE void initialise() const {
    queries_.initialise(Config.warps);
    keys_.initialise(Config.warps);
    values_.initialise(Config.warps);
    ptx::fence_async_proxy();
  }

  /// Loads tiles in the order in which consumers need them: a tile of v follows the next tile of k, unless `coded`.
  template <typename Feed>
  WARPFIT_DEVICE void produce(const HopperForwardArguments& arguments, Feed feed) {
    const ForwardArguments& common = arguments.common;
    typename Feed::Origin owed_values{.row = -1};
    const auto load_owed_values = [&] {
      if (owed_values.row < 0) return;
      values_.acquire();
      feed.fill(values_, arguments.v, owed_values);
    };

    for (int index = ptx::block_index();;) {
      const SequenceTile work = feed.tile(index);
      if (!work.exists) break;
      announce(work);
      queries_.fill(arguments.q, feed.queries(work));

      auto blocks = visible_blocks<Config>(common, work);
      int ticket = 0;
      for (bool more = true; more;) {
        const int first_key = blocks.first_key();
        const auto origin = feed.keys(work, first_key);
        more = blocks.advance();
        if (!more) ticket = draw_ticket(arguments);  // The waits for the last stages cover the time that this takes.
        keys_.acquire();
        feed.fill(keys_, arguments.k, origin);
        if constexpr (Config.staged()) {
          values_.acquire();
          values_.fill(arguments.v, staged_box(common.shape, work, first_key));
        } else if constexpr (Config.coded) {
          values_.acquire();
          feed.fill(values_, arguments.v, origin);
        } else {
          load_owed_values();
          owed_values = origin;
        }
      }
      index = arguments.tiles_taken == nullptr ? dealt_after(index) : ptx::block_count() + ptx::shuffle(ticket, 0);
    }
    load_owed_values();
    announce({});
    queries_.skip();
  }

  WARPFIT_DEVICE void consume(const HopperForwardArguments& all, int warp) {
    const ForwardArguments& arguments = all.common;
    const SequenceTile first = receive_tile(arguments);
    if (packed && !first.exists) return;
    const Turns turns(warp / 4);
    typename Rows::Scores scores;
    typename Rows::Weights weights;
    if constexpr (compiler_precedes<13, 0>) weights = {};  // Left undefined, it makes ptxas serialise every wgmma.
    typename Rows::Output output;
    output.clear();
    Rows rows(arguments, first, warp);

    FinishedRows<Config> finished;
    bool new_tile = false;
    bool has_keys = true;      // Not in the last turn, which only ends the last tile.
    bool has_values = false;   // Whether there was a block before,
    bool has_weights = false;  // and whether the warpgroup saw it.
    while (true) {
      const bool sees_block = tile::uniform(has_keys && rows.warpgroup_sees_block());
      if (has_keys) keys_.wait();
      turns.take();
      if (sees_block && has_weights) {
        start_scores(scores, warp);
        start_output(output, weights);
        turns.pass();
        finish_scores<1>(scores);
        finish_output(output);
      } else if (sees_block) {
        start_scores(scores, warp);
        turns.pass();
        finish_scores<0>(scores);
        if (has_values) skip_values();
      } else if (has_weights) {
        start_output(output, weights);
        turns.pass();
        if (has_keys) keys_.release();
        finish_output(output);
      } else {
        turns.pass();
        if (has_keys) keys_.release();
        if (has_values) skip_values();
      }
      if (new_tile) {
        store(all, finished, output, warp);
        if (!has_keys) break;
        output.clear();
      }
      has_values = true;
      has_weights = sees_block;

      if (sees_block) {
        rows.scorer().apply(scores, arguments.scoring, rows.blocks().first_key(), rows.blocks().masked());
        // The kernel's only copy of the full softmax: each one takes long to compile.
        do {
          const auto rescale = rows.absorb(scores, rows.blocks());
          tile::narrow<Config.element>(weights, scores);
          if (!new_tile) rescale.apply(output);
          new_tile = false;
        } while (!take_inner_blocks(arguments, rows, scores, weights, output, turns, warp));
      }

      new_tile = tile::uniform(!rows.blocks().advance());
      if (new_tile) {
        queries_.release();
        finished = rows.finish(arguments, true);
        const SequenceTile work = receive_tile(arguments);
        has_keys = work.exists;
        if (has_keys) rows = Rows(arguments, work, warp);
      }
    }
    if constexpr (Config.stored_columns != 0) ptx::wait_bulk_reads();
  }

 protected:
  using Rows = QueryRows<Config>;
  using Turns = tile::Turns<consumers>;
  static constexpr int block_queries = Config.block_queries();
  static constexpr bool packed = Config.packed != 0;

  static WARPFIT_DEVICE constexpr ForwardStorage storage() {
    constexpr ForwardStorage offsets(Config);
    return offsets;
  }

  /// Without a counter, tiles are dealt to the blocks forwards and backwards by turns. They come longest first, so a
  /// block that had the longest of one round gets the shortest of the next.
  static WARPFIT_DEVICE int dealt_after(int index) {
    const int block = ptx::block_index();
    const bool went_forwards = ((index - block) & 1) == 0;
    return index + 1 + 2 * (went_forwards ? ptx::block_count() - 1 - block : block);
  }

  /// Lane 0 gets the number of tiles that were taken before, beyond each block's first.
  static WARPFIT_DEVICE int draw_ticket(const HopperForwardArguments& arguments) {
    return arguments.tiles_taken != nullptr && tile::lane_index() == 0 ? ptx::atomic_add(arguments.tiles_taken, 1) : 0;
  }

  [[nodiscard]] WARPFIT_DEVICE TileMessage<packed> message() const {
    return {tile_messages_ + queries_.stage() * tile_message_bytes};
  }

  WARPFIT_DEVICE void announce(const SequenceTile& work) const {
    queries_.acquire();
    if (ptx::elect_one()) message().write(work);
  }

  [[nodiscard]] WARPFIT_DEVICE SequenceTile receive_tile(const ForwardArguments& arguments) const {
    queries_.wait();
    return message().read(arguments.schedule, arguments.shape);
  }

  /// The map of staged values has a batch entry for each slot of each key head. Past the last key, a box is off the
  /// map.
  static WARPFIT_DEVICE tile::BoxOrigin staged_box(const Shape& shape, const SequenceTile& work, int key) {
    const int matrix = (packed ? 0 : work.batch * shape.key_heads) + work.key_head;
    const int slot = matrix * slot_count(packed, shape, Config.block_keys) + slot_of<Config>(work, key);
    return {0, 0, key < work.sequence.keys ? slot : -1};
  }

  WARPFIT_DEVICE void start_scores(typename Rows::Scores& scores, int warp) {
    const auto own = queries_.tile().from_row(warp / 4 * 64);
    tile::start_product<Config.element, tile::Sum::along_rows>(tile::Sums::replace, scores, own, keys_.tile());
  }

  /// `Later` products were started after it.
  template <int Later>
  WARPFIT_DEVICE void finish_scores(typename Rows::Scores& scores) {
    tile::finish_product<Later>(scores);
    keys_.release();
  }

  WARPFIT_DEVICE void start_output(typename Rows::Output& output, typename Rows::Weights& weights) {
    values_.wait();
    tile::start_product<Config.element, tile::Sum::down_columns>(tile::Sums::add, output, weights, values_.tile());
  }

  WARPFIT_DEVICE void finish_output(typename Rows::Output& output) {
    tile::finish_product<0>(output);
    values_.release();
  }

  WARPFIT_DEVICE void skip_values() {
    values_.wait();
    values_.release();
  }

  /// Goes on for as long as the blocks are inner ones. Returns false early, with scores to absorb, if a reference has
  /// to move. The warp must then come back, since the others of its warpgroup may be waiting here.
  WARPFIT_DEVICE bool take_inner_blocks(const ForwardArguments& arguments, Rows& rows, typename Rows::Scores& scores,
                                        typename Rows::Weights& weights, typename Rows::Output& output,
                                        const Turns& turns, int warp) {
    const auto offsets = rows.softmax().offsets();
    for (const int floor = rows.inner_floor(); rows.blocks().advance_down_to(floor);) {
      keys_.wait();
      turns.take();
      start_scores(scores, warp);
      start_output(output, weights);
      turns.pass();

      finish_scores<1>(scores);
      auto values = values_;  // Warps may release it in different branches, and the ring's position must stay uniform.
      values_.advance();
      const bool weighed = rows.try_to_weigh(arguments, scores, offsets, weights, [&] {
        tile::finish_product<0>(output);
        values.release();
      });
      if (!weighed) return false;
    }
    return true;
  }

  WARPFIT_DEVICE void store(const HopperForwardArguments& arguments, const FinishedRows<Config>& rows,
                            typename Rows::Output& output, int warp) const {
    if constexpr (Config.stored_columns == 0) {
      rows.store(arguments.common, output, 0);
    } else {
      const int existing = clamp(rows.count, 0, 16);
      tile::BoxOrigin origin = rows.origin;
      if (packed) origin = ragged_box(origin.head, origin.row + existing, existing);
      if (Config.has_lead() && origin.row < 0) origin.row = max_length;  // A store takes no negative coordinate.
      tile::store_boxes<Config.element, Config.stored_columns>(rows.of_piece ? arguments.pieces : arguments.out, origin,
                                                               output, rows.factors,
                                                               outputs_ + warp * 16 * Config.stored_columns * 2);
    }
  }

  tile::Pipeline<tile::SharedTile<block_queries, Config.query_bytes()>, Config.query_stages> queries_;
  tile::Pipeline<tile::SharedTile<Config.block_keys, Config.head_bytes()>, Config.stages> keys_;
  tile::Pipeline<tile::SharedTile<Config.value_rows(), Config.value_row_bytes()>, Config.stages> values_;
  SharedAddress tile_messages_;
  SharedAddress outputs_;
};

template <ForwardConfig Config, typename Block = HopperForward<Config>, typename Feed>
WARPFIT_DEVICE void run_hopper_forward(const HopperForwardArguments& arguments, const Feed& feed) {
  // Together they take all of an SM's 65,536 registers that the launch has reserved.
  constexpr int producer_registers = Block::consumers == 2 ? 24 : 32;
  constexpr int consumer_registers = Block::consumers == 2 ? 240 : 160;
  static_assert(Block::consumers == 2 || Block::consumers == 3);

  Block block(ptx::shared_base());
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(arguments.q);
    ptx::prefetch_tensor_map(arguments.k);
    ptx::prefetch_tensor_map(arguments.v);
    block.initialise();
  }
  ptx::sync_block();
  tile::take_turn_in_stream();

  if (warp < 4) {
    ptx::shrink_registers<producer_registers>();
    if (warp == 0) block.produce(arguments, feed);
  } else {
    ptx::grow_registers<consumer_registers>();
    block.consume(arguments, warp - 4);
  }
}

template <ForwardConfig Config>
WARPFIT_DEVICE void forward_hopper(const HopperForwardArguments& arguments) {
  run_hopper_forward<Config>(arguments, TensorFeed<Config>{arguments.common});
}

}  // namespace warpfit::attn
