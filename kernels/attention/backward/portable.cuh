// Attention's backward pass on mma.sync, for every GPU from Turing on and for every tensor.
//
// A block keeps one tile of keys and walks through the blocks of queries that see it. Its warps form a grid: each row
// of it has some of the keys, and its `splits` share out first the queries, for P^T and dS^T, and then the columns, for
// dK and dV. Between the two, a warp keeps its own share of P^T and dS^T in registers, and gets the others' through
// shared memory, whose bandwidth bounds the kernel's speed. dQ^T = K^T dS^T is cut into pieces, which the warps add to
// the workspace.
//
// Two barriers in the loop publish q and dO, and then P^T and dS^T. If shared memory has room for only one tile each of
// q and dO, a third barrier frees them, and their next tiles load while dQ is computed.
//
// Where the tensor cores lack bf16, dS is narrowed to fp16 with a scale, as the loaders narrow the inputs. dK and dV
// count in units of the scales of their factors, which therefore never fall.
#pragma once

#include "kernels/attention/backward/key_rows.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/loader.cuh"
#include "kernels/tile/narrow_scale.cuh"
#include "kernels/tile/transposed.cuh"

namespace warpfit::attn {

template <BackwardConfig Config>
class PortableBackward {
 public:
  WARPFIT_DEVICE PortableBackward(const BackwardArguments& arguments, const KeyTile<Config>& keys, SharedAddress shared)
      : arguments_(arguments),
        shared_(shared),
        warp_(tile::warp_index()),
        tile_(keys),
        walk_(arguments, tile_),
        rows_(arguments, tile_, own_key(), split()),
        keys_({shared}),
        values_({shared + storage().values}),
        queries_({shared + storage().queries}),
        grad_out_({shared + storage().grad_out}),
        statistics_(shared + storage().statistics) {}

  WARPFIT_DEVICE void run() {
    grad_k_.clear();
    grad_v_.clear();
    if (!walk_.done()) {
      keys_.start(rows_of_keys(arguments_.k, arguments_.shape.head_size));
      if constexpr (Config.copy != tile::Copy::async) keys_.finish();
      if constexpr (!Config.reloads_values) {
        values_.start(rows_of_keys(arguments_.v, arguments_.shape.value_size));
        if constexpr (Config.copy != tile::Copy::async) values_.finish();
      }
      start_loads();
    }
    while (!walk_.done()) {
      const QueryBlock block = walk_.block();
      finish_loads();
      ptx::sync_block();
      const Stage stage{queries_.tile(), grad_out_.tile(), statistics_};
      if constexpr (Config.stages == 2) {
        swap_stages();
        walk_.advance(arguments_);
      }
      const Factors own = find_weights_and_score_gradients(block, stage);
      const Turn turn = walk_.turn(arguments_, block, warp_);
      turn.await();
      ptx::sync_block();
      const Piece piece = walk_.piece(arguments_, block, 0, 0);
      if constexpr (Config.stages == 2) {
        add_all_gradients(piece, stage, own);
      } else {
        add_key_gradients(stage, own, tile::Nothing{});
        ptx::sync_block();
        walk_.advance(arguments_);
        if (!walk_.done()) start_loads();
        add_query_gradient(piece, pieces);
      }
      turn.end();
    }
    if constexpr (Config.stages == 2) ptx::wait_copies<0>();
    store_key_gradients();
    rows_.finish(arguments_);
  }

 private:
  static constexpr Element type = tile::mma_element<Config.element>;
  static constexpr bool narrowed = type != Config.element;
  /// With few scores, registers are left for moving scalar work into the product v dO^T.
  static constexpr bool overlaps = Config.row_tiles * Config.block_queries / Config.query_splits() <= 64;
  using Rows = KeyRows<Config, overlaps && !narrowed>;
  using Sum = tile::Sum;
  static constexpr int threads = Config.warps * warp_size;
  static constexpr int block_keys = Config.block_keys();
  static constexpr int block_queries = Config.block_queries;
  static constexpr int key_columns = Config.head_size / Config.splits;
  static constexpr int value_columns = Config.value_size / Config.splits;
  static constexpr int statistics_chunks = Config.statistics_bytes() / tile::chunk_bytes;
  static_assert(statistics_chunks <= threads);

  /// A piece of dQ has 32 columns, and as many queries as leave one for each warp, up to 32.
  static constexpr int column_pieces = Config.head_size / 32;
  static constexpr int piece_queries = column_pieces * (block_queries / 32) >= Config.warps ? 32 : 16;
  static constexpr int piece_cells = 2 * piece_queries / cell_queries;
  static constexpr int pieces = column_pieces * (block_queries / piece_queries);

  /// The sums of dV and dK run over the queries of each split. A warp that has scores keeps its own in registers.
  static constexpr int shares = Config.query_splits();
  static constexpr bool keeps_own = shares == Config.splits;
  static constexpr int share_steps = Rows::warp_queries / 16;
  static constexpr int key_steps = 2 * shares * share_steps;
  static constexpr bool publishes_early = overlaps && Rows::weighs_finally && !Config.reloads_values;

  using Share = tile::Operand<Config.row_tiles, Rows::warp_queries>;

  struct Factors {
    Share weights;
    Share score_gradients;
  };

  struct PieceSums : tile::Accumulator<2, piece_queries> {
    float* lines[2];  // The lane's first float in each line of cells.
  };

  template <int TileRows, int Columns, tile::Scales Rule = tile::Scales::independent>
  using Loader = tile::Loader<Config.element, tile::SharedTile<TileRows, 2 * Columns>, threads, Config.copy, Rule>;
  using QueryTile = tile::SharedTile<block_queries, 2 * Config.head_size>;
  using GradOutTile = tile::SharedTile<block_queries, 2 * Config.value_size>;
  using ScoreTile = tile::SharedTile<block_keys, 2 * block_queries>;

  struct Stage {
    QueryTile queries;
    GradOutTile grad_out;
    SharedAddress statistics;
  };

  static WARPFIT_DEVICE constexpr PortableBackwardStorage storage() {
    constexpr PortableBackwardStorage offsets(Config);
    return offsets;
  }

  // Consecutive warps run on different schedulers, so the splits that may have no scores come last.
  [[nodiscard]] WARPFIT_DEVICE int own_key() const {
    return static_cast<uint32_t>(warp_) % (Config.warps / Config.splits) * Rows::warp_keys;
  }
  [[nodiscard]] WARPFIT_DEVICE int split() const {
    return static_cast<uint32_t>(warp_) / (Config.warps / Config.splits);
  }
  [[nodiscard]] WARPFIT_DEVICE bool has_scores() const {
    return Config.splits == Config.query_splits() || split() < Config.query_splits();
  }
  [[nodiscard]] WARPFIT_DEVICE ScoreTile weights() const { return {shared_ + storage().weights}; }
  [[nodiscard]] WARPFIT_DEVICE ScoreTile score_gradients() const { return {shared_ + storage().score_gradients}; }

  [[nodiscard]] WARPFIT_DEVICE tile::GlobalTile rows_of_keys(const Matrices& tensor, int columns) const {
    return matrix_of(tensor, tile_.batch, tile_.key_head, tile_.sequence.keys, columns, tile_.sequence.first_key)
        .from_row(tile_.first_key());
  }

  /// None once the walk is done, so that loading them needs no branch.
  [[nodiscard]] WARPFIT_DEVICE tile::GlobalTile rows_of_queries(const Matrices& tensor, int columns) const {
    const QueryBlock block = walk_.block();
    return matrix_of(tensor, tile_.batch, block.head, walk_.done() ? 0 : tile_.sequence.queries - block.first, columns,
                     tile_.sequence.first_query + block.first);
  }

  WARPFIT_DEVICE void start_statistics_and_grad_out() {
    const float* own = pinned(walk_.statistics(arguments_, walk_.block()) + 4 * ptx::thread_index());
    if (ptx::thread_index() < statistics_chunks) {
      if constexpr (Config.copy == tile::Copy::async) {
        ptx::copy_async(statistics_ + tile::chunk_bytes * ptx::thread_index(), own, true);
      } else {
        staged_statistics_ = ptx::load_global<Words<4>>(own);
      }
    }
    grad_out_.start(rows_of_queries(arguments_.grad_out, arguments_.shape.value_size));
  }

  WARPFIT_DEVICE void start_queries() { queries_.start(rows_of_queries(arguments_.q, arguments_.shape.head_size)); }

  WARPFIT_DEVICE void start_loads() {
    start_statistics_and_grad_out();
    if constexpr (Config.reloads_values) {
      values_.start(rows_of_keys(arguments_.v, arguments_.shape.value_size));
    } else {
      start_queries();
    }
  }

  WARPFIT_DEVICE void swap_stages() {
    const auto other = [&](SharedAddress one, int first, int bytes) { return 2 * (shared_ + first) + bytes - one; };
    queries_.aim_at({other(queries_.tile().base, storage().queries, QueryTile::bytes)});
    grad_out_.aim_at({other(grad_out_.tile().base, storage().grad_out, GradOutTile::bytes)});
    statistics_ = other(statistics_, storage().statistics, Config.statistics_bytes());
  }

  WARPFIT_DEVICE void finish_loads() {
    if (Config.copy != tile::Copy::async && ptx::thread_index() < statistics_chunks) {
      ptx::store_shared(statistics_ + tile::chunk_bytes * ptx::thread_index(), staged_statistics_);
    }
    grad_out_.finish();
    if constexpr (Config.reloads_values) {
      values_.finish();
    } else {
      queries_.finish();
    }
  }

  /// Adds the products of the warp's keys and queries, in natural units.
  template <typename Left, typename Right, typename Work = tile::Nothing>
  WARPFIT_DEVICE void multiply(typename Rows::Scores& sums, const Left& left, Right right, float right_scale,
                               Work meanwhile = {}) const {
    if (!has_scores()) return;
    tile::multiply_add<type, Sum::along_rows>(sums, tile::SharedOperand(left.tile().from_row(own_key())),
                                              right.from_row(split() * Rows::warp_queries), meanwhile);
    if constexpr (narrowed) sums.scale(left.scale() * right_scale);
  }

  template <typename Work = tile::Nothing>
  WARPFIT_DEVICE void multiply_values(typename Rows::Scores& gradients, const Stage& stage, Work meanwhile = {}) const {
    gradients.clear();
    if (has_scores()) rows_.seed(gradients, stage.statistics);
    multiply(gradients, values_, stage.grad_out, grad_out_.scale(), meanwhile);
  }

  WARPFIT_DEVICE Factors find_weights_and_score_gradients(const QueryBlock& block, const Stage& stage) {
    typename Rows::Scores scores;
    typename Rows::Scores gradients;
    if (has_scores()) rows_.read_mask(arguments_, tile_, block);
    if constexpr (Config.reloads_values) {
      multiply_values(gradients, stage);
      ptx::sync_block();
      start_queries();
      queries_.finish();
      ptx::sync_block();
    }
    if (Config.stages == 2 && !has_scores()) start_loads();
    scores.clear();
    // Right after the barrier the loads would hold up the first operands, and any later they would arrive too late.
    multiply(scores, keys_, stage.queries, queries_.scale(), [&](int step) {
      if (Config.stages == 2 && step == Config.head_size / 64) start_statistics_and_grad_out();
      if (Config.stages == 2 && step == Config.head_size * 3 / 64) start_queries();
    });
    if (has_scores()) rows_.weigh(arguments_, tile_, block, scores, stage.statistics);
    Factors own;
    if constexpr (publishes_early) {
      tile::narrow<type>(own.weights, scores);
      multiply_values(gradients, stage, [&](int step) { publish_weights(own.weights, step); });
    } else if constexpr (!Config.reloads_values) {
      multiply_values(gradients, stage);
    }
    if (has_scores()) rows_.differentiate(arguments_, tile_, block, scores, gradients, stage.statistics);

    if constexpr (narrowed) {
      float largest = 0.0F;
      gradients.for_each([&](float value, int, int) { largest = ptx::max(largest, tile::finite_magnitude(value)); });
      gradient_scale_.fit(largest, shared_ + storage().scratch);
      gradients.scale(gradient_scale_.inverse());
      follow_unit(grad_v_, grad_out_.growth());
      follow_unit(grad_k_, queries_.growth() + gradient_scale_.growth());
    }
    tile::narrow<type>(own.weights, scores);
    tile::narrow<type>(own.score_gradients, gradients);
    if (has_scores()) {
      if constexpr (Config.splits > 1 && !publishes_early)
        tile::store_operand(share_of(weights(), split()), own.weights);
      tile::store_operand(share_of(score_gradients(), split()), own.score_gradients);
    }
    return own;
  }

  /// Spreads the stores of the warp's weights over the steps of v dO^T, and with them the exponentials.
  WARPFIT_DEVICE void publish_weights(const Share& own, int step) const {
    constexpr int blocks = Config.splits > 1 ? Config.row_tiles * share_steps : 0;
    constexpr int steps = Config.value_size / 16;
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      if (((block + 1) * steps - 1) / max(blocks, 1) != step) continue;
      const int row_tile = block % Config.row_tiles;
      const int along = block / Config.row_tiles;
      const tile::FromColumn<ScoreTile> to{weights().from_row(own_key() + 16 * row_tile),
                                           split() * Rows::warp_queries + 16 * along};
      tile::store_operand(to, tile::Operand<1, 16>{{{own.block(row_tile, along)}}});
    }
  }

  /// `growth` says how often the sums' unit has just doubled.
  template <typename Sums>
  static WARPFIT_DEVICE void follow_unit(Sums& sums, int growth) {
    if (growth > 0) sums.scale(ptx::exp2(static_cast<float>(-growth)));
  }

  /// The warp's keys, and the queries of one split.
  [[nodiscard]] WARPFIT_DEVICE auto share_of(ScoreTile scores, int share) const {
    return tile::FromColumn<ScoreTile, Rows::warp_queries>{scores.from_row(own_key()), share * Rows::warp_queries};
  }

  /// sums += left right, over the queries of one split and for the warp's columns.
  template <int Columns, typename Left, typename Tile, typename Work>
  WARPFIT_DEVICE void add_share(tile::Accumulator<Config.row_tiles, Columns>& sums, const Left& left, Tile right,
                                int share, Work meanwhile) const {
    const tile::Stripes<Tile, Config.splits> own{right.from_row(share * Rows::warp_queries), split()};
    tile::multiply_add<type, Sum::down_columns>(sums, left, own, meanwhile);
  }

  /// Calls meanwhile(step) for each of `key_steps`.
  template <typename Work>
  WARPFIT_DEVICE void add_key_gradients(const Stage& stage, const Factors& own, Work meanwhile) {
    int steps = 0;
    const auto count = [&](int) { meanwhile(steps++); };
    if constexpr (keeps_own) {
      add_share(grad_v_, own.weights, stage.grad_out, split(), count);
      add_share(grad_k_, own.score_gradients, stage.queries, split(), count);
    }
#pragma unroll
    for (int distance = keeps_own ? 1 : 0; distance < shares; ++distance) {
      const int share = keeps_own ? split() ^ distance : distance;
      add_share(grad_v_, tile::SharedOperand(share_of(weights(), share)), stage.grad_out, share, count);
      add_share(grad_k_, tile::SharedOperand(share_of(score_gradients(), share)), stage.queries, share, count);
    }
  }

  /// Additions to global memory hold up the loads behind them, so the last piece's are spread over dV and dK.
  WARPFIT_DEVICE void add_all_gradients(const Piece& whole, const Stage& stage, const Factors& own) {
    constexpr int earlier = pieces >= Config.warps ? pieces - Config.warps : pieces;
    add_query_gradient(whole, earlier);
    if constexpr (earlier == pieces) {
      add_key_gradients(stage, own, tile::Nothing{});
    } else {
      const PieceSums last = multiply_piece(whole, earlier + warp_);
      add_key_gradients(stage, own, [&](int step) {
        add_cells(last, {step * piece_cells / key_steps, (step + 1) * piece_cells / key_steps});
        ptx::sync_warp();  // Or the assembler gathers them again.
      });
    }
  }

  /// The warp's share of the first `count` pieces. `whole` covers the block.
  WARPFIT_DEVICE void add_query_gradient(const Piece& whole, int count) const {
#pragma unroll 1
    for (int first = 0; first < count; first += Config.warps) {
      if (count % Config.warps == 0 || first + warp_ < count)
        add_cells(multiply_piece(whole, first + warp_), {0, piece_cells});
    }
  }

  [[nodiscard]] WARPFIT_DEVICE PieceSums multiply_piece(const Piece& whole, int number) const {
    using Keys = tile::FromColumn<decltype(keys_.tile())>;
    const int column = static_cast<uint32_t>(number) % column_pieces * 32;
    const int query = static_cast<uint32_t>(number) / column_pieces * piece_queries;
    PieceSums piece;
    piece.clear();
    tile::multiply_add<type, Sum::down_columns>(piece,
                                                tile::TransposedOperand<Keys, block_keys>({keys_.tile(), column}),
                                                tile::FromColumn<ScoreTile>{score_gradients(), query});
    if constexpr (narrowed) {
      piece.scale(gradient_scale_.value());
      piece.scale(keys_.scale());
    }
    // A guard on each addition would be a branch. So where a cell does not exist, zeros are added to another.
    const int lines = ceil_div<uint32_t>(arguments_.shape.head_size, cell_columns) - column / cell_columns;
    const int count = whole.count - query / cell_queries;
    if (lines < 2 || count < piece_cells / 2) {
      piece.for_each([&](float& sum, int row, int at) { sum = row / 2 < lines && at / 2 < count ? sum : 0.0F; });
    }
    const int64_t line_floats = arguments_.workspace.cells.units * cell_floats;
    float* own =
        whole.cells + query / cell_queries * cell_floats + index_in_cell(tile::lane_column(), tile::lane_row());
#pragma unroll
    for (int line = 0; line < 2; ++line)
      piece.lines[line] = own + (column / cell_columns + min(line, lines - 1)) * line_floats;
    return piece;
  }

  /// Otherwise the compiler works an address out anew at each use, which then takes a branch and not a predicate.
  template <typename T>
  static WARPFIT_DEVICE T* pinned(T* address) {
    const auto bits = reinterpret_cast<uint64_t>(address);
    auto low = static_cast<uint32_t>(bits);
    auto high = static_cast<uint32_t>(bits >> 32U);
    ptx::pin_register(low);
    ptx::pin_register(high);
    return reinterpret_cast<T*>(uint64_t{high} << 32U | low);
  }

  /// Adds some of a piece's cells, which count along its queries first, to the workspace.
  static WARPFIT_DEVICE void add_cells(const PieceSums& piece, Range cells) {
    constexpr int line_words = 2 * piece_cells;
#pragma unroll
    for (int word = 0; word < 2 * line_words; ++word) {
      const int line = word / line_words;
      const int i = word % line_words;
      if (word >= 4 * cells.begin && word < 4 * cells.end)
        ptx::add_global(piece.lines[line] + i * warp_size, piece.sums[line][i]);
    }
  }

  WARPFIT_DEVICE void store_key_gradients() {
    const Shape& shape = arguments_.shape;
    if constexpr (narrowed) {
      grad_v_.scale(grad_out_.scale());
      grad_k_.scale(gradient_scale_.value());
      grad_k_.scale(queries_.scale());
    }
    tile_.template store<Config.splits>(arguments_, arguments_.grad_v, shape.value_size, own_key(),
                                        {16 * split(), shape.value_size}, grad_v_,
                                        Rows::value_factor(arguments_.scoring));
    tile_.template store<Config.splits>(arguments_, arguments_.grad_k, shape.head_size, own_key(),
                                        {16 * split(), shape.head_size}, grad_k_, arguments_.scoring.scale);
  }

  const BackwardArguments& arguments_;
  SharedAddress shared_;
  int warp_;
  KeyTile<Config> tile_;
  QueryWalk<Config> walk_;
  Rows rows_;
  Loader<block_keys, Config.head_size> keys_;
  Loader<block_keys, Config.value_size> values_;
  Loader<block_queries, Config.head_size, tile::Scales::never_fall> queries_;
  Loader<block_queries, Config.value_size, tile::Scales::never_fall> grad_out_;
  SharedAddress statistics_;
  Words<4> staged_statistics_{};  // Without cp.async, on their way to shared memory.
  tile::NarrowScale<Config.warps, tile::Scales::never_fall> gradient_scale_;
  tile::Accumulator<Config.row_tiles, key_columns> grad_k_;
  tile::Accumulator<Config.row_tiles, value_columns> grad_v_;
};

template <BackwardConfig Config>
WARPFIT_DEVICE void backward_portable(const BackwardArguments& arguments) {
  const SharedAddress shared = ptx::shared_base();
  tile::take_turn_in_stream();
  int index = ptx::block_index();
  if (arguments.workspace.order == Order::fixed) {
    // Nothing promises that blocks start in the order of their indices.
    if (ptx::thread_index() == 0) {
      ptx::store_shared(shared, Words<1>{{static_cast<uint32_t>(ptx::atomic_add(arguments.tiles_taken, 1))}});
    }
    ptx::sync_block();
    index = ptx::shuffle(static_cast<int>(ptx::load_shared<1>(shared).word[0]), 0);
    ptx::sync_block();
  }
  const SequenceTile work = KeyTile<Config>::at(arguments, index);
  if (work.exists) PortableBackward<Config>(arguments, {arguments, work, index}, shared).run();
}

}  // namespace warpfit::attn
