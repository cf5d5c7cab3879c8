// Attention's backward pass on wgmma and TMA.
//
// One block stays on each SM and works through tiles of 128 keys. Its first warp is the producer: it picks the tiles,
// loads their k and v, and streams q, dO and the statistics past them. Each of two consumer warpgroups has 64 keys,
// and a warp that sends its share of dQ to the workspace. The consumers' registers are full, so they keep no books:
// word of each block of queries travels with it.
//
// Scores are computed transposed, so that P^T and dS^T are left operands in registers for dV and dK. dQ sums over the
// keys of both consumers, so dS^T also goes to shared memory, and each consumer computes half of dQ^T = K^T dS^T.
//
// The consumers take turns at the tensor cores, so that one's scalar work runs during the other's products. Each has
// two turns for a block: one for the scores and their gradients, and one for dV, dK and the dQ of the block before.
// So dS^T has two tiles, and one barrier says both that the one has been written and that the other has been read.
// Where k has two stages, the block before may be the last of another tile. Otherwise a tile ends with that dQ alone.
//
// Heads too wide for the registers are split by columns between two tiles, and each repeats the scores.
#pragma once

#include "kernels/attention/backward/key_rows.cuh"
#include "kernels/ptx/bulk.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/pipeline.cuh"
#include "kernels/tile/transposed.cuh"

namespace warpfit::attn {

template <BackwardConfig Config>
class HopperBackward {
 public:
  static constexpr int consumers = Config.warps / 4;

  WARPFIT_DEVICE HopperBackward(SharedAddress shared, int consumer)
      : shared_(shared),
        consumer_(consumer),
        keys_(shared, shared + storage().key_barriers),
        owed_keys_(keys_),
        values_(shared + storage().values, shared + storage().value_barriers),
        queries_(shared + storage().queries, shared + storage().query_barriers),
        outbox_(shared + storage().outboxes + consumer * Outbox::bytes,
                shared + storage().outbox_barriers + consumer * tile::pipeline_barrier_bytes(1)) {}

  WARPFIT_DEVICE void initialise() const {
    keys_.initialise(Config.warps);
    values_.initialise(Config.warps + consumers);
    queries_.initialise(Config.warps);
    for (int consumer = 0; consumer < consumers; ++consumer) HopperBackward(shared_, consumer).outbox_.initialise(4);
    ptx::barrier_init(shared_ + storage().gradient_barrier, Config.warps);
    ptx::fence_async_proxy();
  }

  WARPFIT_DEVICE void produce(const HopperBackwardArguments& arguments) {
    const BackwardArguments& common = arguments.common;
    while (true) {
      const int index = ptx::shuffle(tile::lane_index() == 0 ? ptx::atomic_add(common.tiles_taken, 1) : 0, 0);
      const SequenceTile work = Tile::at(common, index);
      if (!work.exists) {
        announce(index, work, true);
        return values_.skip();
      }

      // Loads start in the order in which their memory is freed. A single stage of k is in use to a tile's very end.
      const Tile keys(common, work, index);
      const tile::BoxOrigin origin = key_box<packed, Tile::keys>(keys, keys.first_key());
      Walk walk(common, keys);
      const bool unseen = walk.done();
      if constexpr (Config.key_stages == 2) load_keys(arguments, origin);
      if (!walk.done()) load_queries(arguments, keys, walk);
      announce(index, work, unseen);
      values_.fill(arguments.v, origin);
      if (!walk.done()) load_queries(arguments, keys, walk);
      if constexpr (Config.key_stages == 1) load_keys(arguments, origin);
      while (!walk.done()) load_queries(arguments, keys, walk);
    }
  }

  /// The outbox is a pipeline that runs backwards: the sender supplies it empty, and gets it back full.
  WARPFIT_DEVICE void send(const BackwardArguments& arguments) {
    outbox_.skip();
    for (Tile keys = receive_tile(arguments); keys.exists; keys = receive_tile(arguments)) {
      values_.release();
      const Range own = columns_of<Config.head_size>(keys.chunk, arguments.shape.head_size);
      for (Walk walk(arguments, keys); !walk.done(); walk.advance(arguments)) {
        const Piece piece =
            walk.piece(arguments, walk.block(), halves_columns ? 0 : consumer_ * piece_queries, first_column(own));
        const Turn turn = walk.turn(arguments, walk.block(), keys.chunk * consumers + consumer_);
        turn.await();
        outbox_.acquire();
        if (piece.count > 0 && ptx::elect_one()) add_outbox(arguments, piece, own, turn);
        ptx::wait_bulk_reads();
        ptx::sync_warp();
        outbox_.skip();
        if (turn.must_end()) ptx::wait_bulk_writes();
        turn.end();
      }
    }
    ptx::wait_bulk_writes();
  }

  WARPFIT_DEVICE void consume(const BackwardArguments& arguments, int warp) {
    const Turns turns(consumer_);
    while (true) {
      const Tile keys = receive_tile(arguments);
      if (!keys.exists) break;
      differentiate_tile(arguments, keys, warp, turns);
      ptx::sync_warp();  // A loop that ends in a guarded store makes the assembler treat all of it as divergent.
    }
    if constexpr (carries_debt) settle(warp);
  }

 private:
  using Tile = KeyTile<Config>;
  using Walk = QueryWalk<Config>;
  using Rows = KeyRows<Config, true>;
  using Turns = tile::Turns<consumers>;
  using Sum = tile::Sum;
  using Sums = tile::Sums;
  static constexpr Element type = Config.element;
  static constexpr bool packed = Config.packed != 0;
  /// Whether a tile leaves its last dQ to the next. One that may wait for its turn at the mask's gradient must owe
  /// none.
  static constexpr bool carries_debt = Config.key_stages == 2 && !Config.mask_gradient;
  static constexpr int block_queries = Config.block_queries;
  static constexpr int key_columns = min(Config.head_size, chunk_columns);
  static constexpr int value_columns = min(Config.value_size, chunk_columns);

  /// A product has 64 rows. The warpgroups share out dQ^T by its rows, or if it has only 64, by its queries.
  static constexpr bool halves_columns = key_columns > 64;
  static constexpr int piece_queries = halves_columns ? block_queries : block_queries / 2;
  static constexpr int piece_cells = piece_queries / cell_queries;
  using QueryGradient = tile::Accumulator<1, piece_queries>;
  using ScoreGradients = tile::SharedTile<Tile::keys, 2 * piece_queries>;

  struct QueryStage {
    using Queries = tile::SharedTile<block_queries, 2 * Config.head_size>;
    using GradOut = tile::SharedTile<block_queries, 2 * Config.value_size>;
    static constexpr int bytes = HopperBackwardStorage(Config).stage_bytes;

    SharedAddress base;

    [[nodiscard]] WARPFIT_DEVICE Queries queries() const { return {base}; }
    [[nodiscard]] WARPFIT_DEVICE GradOut grad_out() const { return {base + Queries::bytes}; }
    [[nodiscard]] WARPFIT_DEVICE SharedAddress statistics() const { return grad_out().base + GradOut::bytes; }
  };

  /// A line of cells from each of a consumer's warps.
  struct Outbox {
    static constexpr int line_bytes = piece_cells * cell_floats * 4;
    static constexpr int bytes = 4 * line_bytes;

    SharedAddress base;
  };

  /// Bits below a block's first query.
  enum BlockFlag : int { is_masked = 1, is_last = 2, all_flags = 15 };

  static WARPFIT_DEVICE constexpr HopperBackwardStorage storage() {
    constexpr HopperBackwardStorage offsets(Config);
    return offsets;
  }

  // Word of a tile travels with its v, and word of a block with its q, guarded by the same barriers.
  [[nodiscard]] WARPFIT_DEVICE TileMessage<packed> tile_message() const { return {shared_ + storage().tile_message}; }
  [[nodiscard]] WARPFIT_DEVICE SharedAddress tile_details() const { return shared_ + storage().tile_details; }
  [[nodiscard]] WARPFIT_DEVICE SharedAddress block_message() const {
    return shared_ + storage().block_messages + 8 * queries_.stage();
  }

  static WARPFIT_DEVICE void write_words(SharedAddress to, int first, int second) {
    ptx::store_shared(to, Words<2>{{static_cast<uint32_t>(first), static_cast<uint32_t>(second)}});
  }

  /// The shuffle tells the compiler that all lanes agree.
  static WARPFIT_DEVICE int read_word(SharedAddress from) {
    return ptx::shuffle(static_cast<int>(ptx::load_shared<1>(from).word[0]), 0);
  }

  WARPFIT_DEVICE void announce(int index, const SequenceTile& work, bool unseen) const {
    values_.acquire();
    if (!ptx::elect_one()) return;
    tile_message().write(work);
    write_words(tile_details(), index, unseen);
  }

  WARPFIT_DEVICE Tile receive_tile(const BackwardArguments& arguments) const {
    values_.wait();
    return {arguments, tile_message().read(arguments.schedule, arguments.shape), read_word(tile_details())};
  }

  /// The columns of a gradient that are a chunk's. Products always have the same width, so those of the first chunk may
  /// reach into the second's.
  template <int Bucket>
  static WARPFIT_DEVICE Range columns_of(int chunk, int size) {
    constexpr int second = max(Bucket - chunk_columns, 0);
    return chunk == Config.chunks - 1 ? Range{second, size} : Range{0, min(second, size)};
  }

  /// The first of the 64 columns of dQ that this consumer computes. With 96 in all, the two overlap.
  [[nodiscard]] WARPFIT_DEVICE int first_column(Range own) const { return own.begin + consumer_ * (key_columns - 64); }

  WARPFIT_DEVICE void load_keys(const HopperBackwardArguments& arguments, const tile::BoxOrigin& origin) {
    keys_.acquire();
    keys_.fill(arguments.k, origin);
  }

  WARPFIT_DEVICE void load_queries(const HopperBackwardArguments& arguments, const Tile& keys, Walk& walk) {
    const QueryBlock block = walk.block();
    const tile::BoxOrigin origin = query_box<packed, block_queries>(keys, block.head, block.first);
    walk.advance(arguments.common);
    queries_.acquire();
    if (ptx::elect_one()) {
      write_words(block_message(), block.first | (block.masked ? is_masked : 0) | (walk.done() ? is_last : 0),
                  block.head);
    }
    queries_.fill([&](QueryStage stage, SharedAddress barrier) {
      tile::copy_tile(stage.queries(), arguments.q, origin, barrier);
      tile::copy_tile(stage.grad_out(), arguments.grad_out, origin, barrier);
      ptx::copy_bulk(stage.statistics(), walk.statistics(arguments.common, block),
                     round_up(Config.statistics_bytes(), 1024), barrier);
    });
  }

  WARPFIT_DEVICE void add_outbox(const BackwardArguments& arguments, const Piece& piece, Range own,
                                 const Turn& turn) const {
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      const int column = first_column(own) + line * cell_columns;
      if (column >= own.end || (halves_columns && column < own.begin + consumer_ * 64)) continue;
      float* to = piece.cells + line * arguments.workspace.cells.units * cell_floats;
      const SharedAddress from = outbox_.tile().base + line * Outbox::line_bytes;
      const int bytes = min(piece.count, piece_cells) * cell_floats * 4;
      if (arguments.workspace.cleared || turn.number > 0) {
        ptx::add_bulk(to, from, bytes);
      } else {
        ptx::store_bulk(to, from, bytes);
      }
    }
  }

  WARPFIT_DEVICE void differentiate_tile(const BackwardArguments& arguments, const Tile& keys, int warp,
                                         const Turns& turns) {
    const Range own_keys = columns_of<Config.head_size>(keys.chunk, arguments.shape.head_size);
    const Range own_values = columns_of<Config.value_size>(keys.chunk, arguments.shape.value_size);
    Rows rows(arguments, keys, 16 * warp, 0);
    tile::Accumulator<1, key_columns> grad_k;
    tile::Accumulator<1, value_columns> grad_v;
    grad_k.clear();
    grad_v.clear();
    const bool unseen = read_word(tile_details() + 4) != 0;
    keys_.wait();
    auto left_keys = keys_as_operand(warp);

    if constexpr (!carries_debt) owes_ = false;  // As it is already, which the compiler cannot tell.
    for (bool first = true, done = unseen; !done; first = false) {
      const QueryStage stage = queries_.tile();
      queries_.wait();
      const int word = read_word(block_message());
      const QueryBlock block{Rows::needs_head ? read_word(block_message() + 4) : keys.head, word & ~all_flags,
                             (word & is_masked) != 0};
      done = (word & is_last) != 0;

      typename Rows::Scores scores;
      typename Rows::Scores gradients;
      rows.read_mask(arguments, keys, block);
      rows.seed(gradients, stage.statistics());
      tile::pin(gradients);
      turns.take();
      tile::start_product<type, Sum::along_rows>(Sums::replace, scores, left_keys, stage.queries());
      tile::start_product<type, Sum::along_rows>(Rows::seeds ? Sums::add : Sums::replace, gradients,
                                                 values_.tile().from_row(64 * consumer_), stage.grad_out());
      turns.pass();

      tile::finish_product<1>(scores);
      rows.weigh(arguments, keys, block, scores, stage.statistics());
      await_score_gradients();
      tile::finish_product<0>(gradients);
      if (done) values_.release();
      rows.differentiate(arguments, keys, block, scores, gradients, stage.statistics());
      tile::Operand<1, block_queries> weights;
      tile::Operand<1, block_queries> score_gradients;
      tile::narrow<type>(weights, scores);
      tile::narrow<type>(score_gradients, gradients);
      tile::store_operand(score_gradient_tile(parity_).from_row(16 * warp), score_gradients);

      turns.take();
      tile::start_product<type, Sum::down_columns>(Sums::add, grad_v, weights,
                                                   tile::from_panel(stage.grad_out(), own_values.begin));
      tile::start_product<type, Sum::down_columns>(Sums::add, grad_k, score_gradients,
                                                   tile::from_panel(stage.queries(), own_keys.begin));
      if (owes_) {
        QueryGradient grad_q;
        start_query_gradient(grad_q);
        turns.pass();
        finish_block<1>(grad_k, grad_v);
        post(grad_q, warp);
        if (carries_debt && first) owed_keys_.release();
      } else {
        turns.pass();
        finish_block<0>(grad_k, grad_v);
        ptx::fence_async_proxy();
        ptx::sync_warp();
      }
      if (ptx::elect_one()) ptx::barrier_arrive(shared_ + storage().gradient_barrier);
      owes_ = true;
      owed_chunk_ = keys.chunk;
      parity_ ^= 1U;
    }

    if (unseen) values_.release();
    if (unseen || !carries_debt) settle(warp);
    if (unseen) owed_keys_.release();
    keys_.advance();
    keys.store(arguments, arguments.grad_v, arguments.shape.value_size, 16 * warp, own_values, grad_v,
               Rows::value_factor(arguments.scoring));
    keys.store(arguments, arguments.grad_k, arguments.shape.head_size, 16 * warp, own_keys, grad_k,
               arguments.scoring.scale);
    rows.finish(arguments);
  }

  /// Computes the dQ of a tile's last block by itself, if it is owed.
  WARPFIT_DEVICE void settle(int warp) {
    if (!owes_) return;
    QueryGradient grad_q;
    await_score_gradients();
    start_query_gradient(grad_q);
    tile::finish_product<0>(grad_q);
    owed_keys_.release();
    post(grad_q, warp);
    owes_ = false;
  }

  /// The consumer's keys as a left operand. In registers they spare shared memory, which bounds the kernel's speed.
  [[nodiscard]] WARPFIT_DEVICE auto keys_as_operand(int warp) const {
    if constexpr (Config.holds_keys) {
      const tile::SharedOperand own(keys_.tile().from_row(16 * warp));
      tile::Operand<1, Config.head_size> held;
#pragma unroll
      for (int step = 0; step < own.steps; ++step) held.blocks[0][step] = own.block(0, step);
      return held;
    } else {
      return keys_.tile().from_row(64 * consumer_);
    }
  }

  template <int Later, typename KeySums, typename ValueSums>
  WARPFIT_DEVICE void finish_block(KeySums& grad_k, ValueSums& grad_v) {
    tile::finish_product<Later>(grad_k);
    tile::pin(grad_v);
    queries_.release();
  }

  [[nodiscard]] WARPFIT_DEVICE ScoreGradients score_gradient_tile(uint32_t parity) const {
    return {shared_ + storage().score_gradients + parity * (2 * Tile::keys * block_queries)};
  }

  WARPFIT_DEVICE void await_score_gradients() const {
    ptx::barrier_wait(shared_ + storage().gradient_barrier, parity_ ^ 1U);
  }

  WARPFIT_DEVICE void start_query_gradient(QueryGradient& grad_q) const {
    ScoreGradients right = score_gradient_tile(parity_ ^ 1U);
    if constexpr (!halves_columns) right.base += consumer_ * ScoreGradients::bytes;
    const Range own = columns_of<Config.head_size>(Config.chunks == 1 ? 0 : owed_chunk_, Config.head_size);
    tile::start_transposed_product<type>(grad_q, tile::from_panel(owed_keys_.tile(), first_column(own)), right);
  }

  /// Hands the warp's piece of a block's dQ to the sender. Its fence serves the warp's dS^T too.
  WARPFIT_DEVICE void post(QueryGradient& grad_q, int warp) {
    const SharedAddress line = outbox_.tile().base + (warp & 3) * Outbox::line_bytes;
    const SharedAddress own_word = line + 4 * index_in_cell(tile::lane_column(), tile::lane_row());
    outbox_.wait();
    tile::finish_product<0>(grad_q);
#pragma unroll
    for (int i = 0; i < 4 * piece_cells; ++i) {
      ptx::store_shared(own_word + 4 * warp_size * i, Words<1>{{ptx::to_bits(grad_q.sums[0][i])}});
    }
    ptx::fence_async_proxy();
    ptx::sync_warp();
    outbox_.release();
  }

  SharedAddress shared_;
  int consumer_;
  tile::Pipeline<tile::SharedTile<Tile::keys, 2 * Config.head_size>, Config.key_stages> keys_;
  decltype(keys_) owed_keys_;  // Trails `keys_`, and releases each stage once its last dQ has been computed.
  tile::Pipeline<tile::SharedTile<Tile::keys, 2 * Config.value_size>, 1> values_;
  tile::Pipeline<QueryStage, Config.stages> queries_;
  tile::Pipeline<Outbox, 1> outbox_;
  bool owes_ = false;  // The dQ of the block before.
  int owed_chunk_ = 0;
  uint32_t parity_ = 0;  // The tile of dS^T to be written next.
};

template <BackwardConfig Config>
WARPFIT_DEVICE void backward_hopper(const HopperBackwardArguments& arguments) {
  static_assert(Config.warps == 8 && Config.row_tiles == 1 && Config.splits == 1);
  using Block = HopperBackward<Config>;
  const SharedAddress shared = ptx::shared_base();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) Block(shared, 0).initialise();
  ptx::sync_block();
  tile::take_turn_in_stream();

  if (warp < 4) {
    ptx::shrink_registers<24>();
    if (warp == 0) {
      Block(shared, 0).produce(arguments);
    } else if (warp <= Block::consumers) {
      Block(shared, warp - 1).send(arguments.common);
    }
  } else {
    ptx::grow_registers<240>();
    Block(shared, (warp >> 2) - 1).consume(arguments.common, warp - 4);
  }
}

}  // namespace warpfit::attn
