// One warp's share of a forward tile, from its first key block to its output. Both families run this between their
// two products, so they differ only in how tiles are loaded and multiplied.
#pragma once

#include "kernels/attention/dropout.cuh"
#include "kernels/attention/forward.hpp"
#include "kernels/attention/key_blocks.cuh"
#include "kernels/attention/quantized/coded_softmax.cuh"
#include "kernels/attention/scores.cuh"
#include "kernels/attention/sequence_tile.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/tile/global_tile.cuh"
#include "kernels/tile/partial_product.cuh"
#include "kernels/tile/store.cuh"

namespace warpfit::attn {

WARPFIT_DEVICE tile::GlobalTile matrix_of(const Matrices& tensor, int batch, int head, int rows, int columns,
                                          int first_row = 0) {
  return {static_cast<uint8_t*>(tensor.data) + 2 * tensor.offset(batch, head, first_row), tensor.row_stride,
          tensor.column_stride, rows, columns};
}

template <ForwardConfig Config>
WARPFIT_DEVICE SequenceTile forward_tile(const ForwardArguments& arguments, int index) {
  const Pieces& pieces = arguments.pieces;
  const int piece = Config.takes_pieces() ? max(index - pieces.first_tile, no_piece) : no_piece;
  if (piece != no_piece) index = pieces.first_tile + pieces.parts.quotient(piece);
  SequenceTile work = tile_at<Config.packed != 0>(arguments.schedule, arguments.shape, arguments.query_blocks, index);
  work.piece = piece;
  return work;
}

template <ForwardConfig Config>
WARPFIT_DEVICE int first_query_of(const ForwardArguments& arguments, const SequenceTile& work) {
  return work.block * Config.block_queries() - (Config.has_lead() ? arguments.lead : 0);
}

template <ForwardConfig Config>
using VisibleBlocks = KeyBlocks<Config.block_keys, Config.scores.mask>;

template <ForwardConfig Config>
WARPFIT_DEVICE VisibleBlocks<Config> visible_blocks(const ForwardArguments& arguments, const SequenceTile& work) {
  const int first = first_query_of<Config>(arguments, work);
  const Matrices& summary = arguments.mask_summary;
  const Band band = work.band(arguments.scoring.reach);
  Range keys = band.keys_of_any({first, min(first + Config.block_queries(), band.queries)});
  if (Config.takes_pieces() && work.piece != no_piece)
    keys = arguments.pieces.share(work.piece, keys, Config.block_keys);
  return {keys, band.keys,
          static_cast<const uint8_t*>(summary.data) + summary.offset(work.batch, work.head, work.block), 1, true};
}

template <ForwardConfig Config>
WARPFIT_DEVICE int slot_of(const SequenceTile& work, int first_key) {
  return first_slot(Config.packed, work.sequence, work.batch, Config.block_keys) + first_key / Config.block_keys;
}

/// This lane's scales for a block of quantized keys.
template <ForwardConfig Config>
WARPFIT_DEVICE BlockScales load_scales(const ForwardArguments& arguments, const SequenceTile& work, int first_key) {
  if (!Config.int8_scores || first_key >= work.sequence.keys) return {};
  const Matrices& scales = arguments.terms.blocks;
  const int64_t index = scales.offset(work.batch, work.key_head, slot_of<Config>(work, first_key));
  return ptx::load_global<BlockScales>(static_cast<const BlockScales*>(scales.data) + index + (tile::lane_index() & 3));
}

/// Rows whose softmax has ended, and which wait for their last product.
template <ForwardConfig Config>
struct FinishedRows {
  bool of_piece;           // They go to the pieces' output, and not to the caller's.
  tile::BoxOrigin origin;  // Of the first.
  int count;
  float factors[2 * Config.row_tiles];
  // With staged values:
  const float* centre;
  float totals[2 * Config.row_tiles];  // Of the weights, which is how often the sums lack the centre.

  WARPFIT_DEVICE void store(const ForwardArguments& arguments,
                            tile::Accumulator<Config.row_tiles, Config.value_size>& output, int first_column) const {
    if constexpr (Config.staged()) {
      // Staging has so ordered the columns that the lane has eight adjacent ones of every 32.
      const float* own = centre + first_column + 4 * tile::lane_column();
      Words<4> fours[Config.value_size / 16];
#pragma unroll
      for (int i = 0; i < Config.value_size / 16; ++i)
        fours[i] = ptx::load_global<Words<4>>(own + i / 2 * 32 + i % 2 * 4);
      output.for_each([&](float& sum, int row, int column) {
        sum = ptx::fma(ptx::from_bits(fours[column / 4].word[column % 4]), totals[row], sum);
      });
    }
    const auto rows = matrix_of(of_piece ? arguments.pieces.out : arguments.out, origin.batch, origin.head, count,
                                arguments.shape.value_size, origin.row);
    tile::store_scaled<Config.element, Config.copy != tile::Copy::elements, Config.staged()>(
        rows.from_column(first_column), output, factors);
  }
};

template <ForwardConfig Config>
class QueryRows {
 public:
  static constexpr int warp_rows = 16 * Config.row_tiles;
  using Scores = tile::Accumulator<Config.row_tiles, Config.block_keys>;
  using Weights = tile::Operand<Config.row_tiles, Config.block_keys * bytes_of(Config.value_type()) / 2>;
  using Output = tile::Accumulator<Config.row_tiles, Config.value_size>;
  using OwnSoftmax =
      Either<Config.coded != 0, Either<Config.staged(), BlockwiseSoftmax<Config>, RunningSoftmax<Config>>,
             Either<Config.int8_scores != 0, QuantizedSoftmax<Config>, Softmax<Config.row_tiles>>>;

  WARPFIT_DEVICE QueryRows(const ForwardArguments& arguments, const SequenceTile& work, int warp)
      : batch_(work.batch),
        head_(work.head),
        sequence_(work.sequence),
        owner_(work.owner),
        piece_(Config.takes_pieces() ? work.piece : no_piece),
        first_query_(first_query_of<Config>(arguments, work) + warp * warp_rows),
        blocks_(visible_blocks<Config>(arguments, work)),
        scorer_(arguments.scoring, work.band(arguments.scoring.reach), work, first_query_),
        softmax_(start_softmax(arguments)) {
    const int group = first_query_ - warp % 4 * 16;
    const Band band = work.band(arguments.scoring.reach);
    seen_ = group < 0 || group >= sequence_.queries ? Range{} : band.keys_of_any({group, group + 64});
    inner_ = band.keys_of_all({group, group + 64});
    if constexpr (Config.scores.dropout) pattern_ = pattern_of(arguments.scoring.dropout, batch_, head_);
  }

  WARPFIT_DEVICE VisibleBlocks<Config>& blocks() { return blocks_; }
  WARPFIT_DEVICE const auto& scorer() const { return scorer_; }
  WARPFIT_DEVICE OwnSoftmax& softmax() { return softmax_; }

  /// Whether the band shows any key of the current block to any of the 64 rows that this warp's are among.
  [[nodiscard]] WARPFIT_DEVICE bool warpgroup_sees_block() const {
    return blocks_.first_key() < seen_.end && blocks_.first_key() + Config.block_keys > seen_.begin;
  }

  /// Turns the products with one key block into weights. `block` is a position of `blocks()`. Returns a Rescale.
  WARPFIT_DEVICE auto weigh(const ForwardArguments& arguments, Scores& scores, const VisibleBlocks<Config>& block,
                            const BlockScales& scales = {}) {
    if constexpr (Config.int8_scores) softmax_.receive(scores, scales);
    scorer_.apply(scores, arguments.scoring, block.first_key(), block.masked());
    return absorb(scores, block);
  }

  /// The part of that which starts from scores.
  WARPFIT_DEVICE auto absorb(Scores& scores, const VisibleBlocks<Config>& block) {
    const auto rescale = softmax_.absorb(scores);
    if constexpr (Config.scores.dropout) drop(scores, pattern_, first_query_, block.first_key());
    return rescale;
  }

  /// The blocks that follow the current one are inner ones down to this key: the band hides none of their keys from any
  /// row of the warpgroup.
  [[nodiscard]] WARPFIT_DEVICE int inner_floor() const {
    return blocks_.first_key() <= inner_.end ? inner_.begin : max_length;
  }

  /// Weighs the products with an inner block, into registers that are apart from theirs, unless a reference has to
  /// move. Then it leaves scores to `absorb`. It calls `await_weights` once, before it writes to `weights`.
  template <typename Await>
  WARPFIT_DEVICE bool try_to_weigh(const ForwardArguments& arguments, Scores& scores,
                                   const Offsets<Config.row_tiles>& offsets, Weights& weights, Await await_weights) {
    scorer_.apply_inside_band(scores, arguments.scoring, blocks_.first_key(), blocks_.masked());
    if constexpr (Config.scores.alibi) {
      await_weights();  // The scores climb all the way to the diagonal, and most tries would fail.
      return false;
    } else {
      return softmax_.template try_absorb<Config.early_keys>(scores, offsets, await_weights, [&](Scores& weighed) {
        if constexpr (Config.scores.dropout) drop(weighed, pattern_, first_query_, blocks_.first_key());
        tile::narrow<Config.element>(weights, weighed);
      });
    }
  }

  /// Ends the softmax, and writes its lse if `with_lse` and there is a tensor for it.
  WARPFIT_DEVICE FinishedRows<Config> finish(const ForwardArguments& arguments, bool with_lse) const {
    FinishedRows<Config> finished;
    finished.of_piece = piece_ != no_piece;
    finished.origin = {sequence_.first_query + first_query_, head_, batch_};
    finished.count = Config.has_lead() && first_query_ < 0 ? 0 : sequence_.queries - first_query_;
    if constexpr (Config.staged()) {
      const Matrices& centres = arguments.terms.centres;
      const int64_t index = centres.offset(batch_, arguments.schedule.group.quotient(head_));
      finished.centre = static_cast<const float*>(centres.data) + index + Config.head_size;
    }
    if constexpr (Config.takes_pieces()) {
      if (finished.of_piece) return finish_piece(arguments, finished, with_lse);
    }
    const float sink = load_sink<Config.element>(arguments.scoring, head_);
    const Matrices& lse = arguments.lse;
    float lses[2 * Config.row_tiles];
#pragma unroll
    for (int row = 0; row < 2 * Config.row_tiles; ++row) {
      const auto [reference, sum] = row_weights(arguments, row);
      const RowResult result = as_owned(finish_row<DeviceMath>(reference, sum, sink), owner_);
      if constexpr (Config.staged()) finished.totals[row] = sum;
      finished.factors[row] = Config.scores.dropout ? result.factor * arguments.scoring.dropout.scale : result.factor;
      lses[row] = result.lse;
    }
    if (with_lse && lse.data != nullptr) {
      const int64_t first = lse.offset(batch_, head_, finished.origin.row + tile::lane_row());
#pragma unroll
      for (int row = 0; row < 2 * Config.row_tiles; ++row) {
        if (tile::lane_column() != 0 || tile::lane_row() + tile::row_offset(row) >= finished.count) continue;
        ptx::store_global(tile::element_at<Element::float32>(lse.data, first + tile::row_offset(row) * lse.row_stride),
                          lses[row]);
      }
      ptx::sync_warp();
    }
    return finished;
  }

 private:
  /// A sink waits for the join. So does dropout's scale, which could make a piece overflow that has little weight.
  WARPFIT_DEVICE FinishedRows<Config> finish_piece(const ForwardArguments& arguments, FinishedRows<Config> finished,
                                                   bool with_weights) const {
    const uint32_t in_blocks = first_query_ + (Config.has_lead() ? arguments.lead : 0);
    finished.origin = {static_cast<int>(in_blocks % Config.block_queries()), 0, piece_};
    RowWeights* own =
        arguments.pieces.weights + piece_ * Config.block_queries() + finished.origin.row + tile::lane_row();
#pragma unroll
    for (int row = 0; row < 2 * Config.row_tiles; ++row) {
      const RowWeights weights = row_weights(arguments, row);
      if constexpr (Config.staged()) finished.totals[row] = weights.sum;
      finished.factors[row] = weights.sum == 0.0F ? 0.0F : ptx::reciprocal(weights.sum);
      if (with_weights && tile::lane_column() == 0) ptx::store_global(own + tile::row_offset(row), weights);
    }
    ptx::sync_warp();
    return finished;
  }

  [[nodiscard]] WARPFIT_DEVICE QueryTerms load_terms(const ForwardArguments& arguments, int row) const {
    if constexpr (Config.coded) return SharedQueries<Config>::terms(row);
    const Matrices& terms = arguments.terms.queries;
    const int query = clamp(first_query_ + tile::lane_row() + tile::row_offset(row), 0, sequence_.queries - 1);
    const int64_t index = terms.offset(batch_, head_, sequence_.first_query + query);
    return ptx::load_global<QueryTerms>(static_cast<const QueryTerms*>(terms.data) + index);
  }

  [[nodiscard]] WARPFIT_DEVICE OwnSoftmax start_softmax(const ForwardArguments& arguments) const {
    const float unit = score_unit<Config.scores>(arguments.scoring);
    if constexpr (Config.int8_scores) {
      return {unit, [&](int row) { return load_terms(arguments, row); }};
    } else {
      return OwnSoftmax(unit);
    }
  }

  [[nodiscard]] WARPFIT_DEVICE RowWeights row_weights(const ForwardArguments& arguments, int row) const {
    if constexpr (Config.int8_scores) {
      // Only an lse or a sink can tell that all scores are shifted, so the shift takes no register until now.
      const bool shows = arguments.lse.data != nullptr || arguments.scoring.sinks.data != nullptr;
      return softmax_.weights(row, shows ? load_terms(arguments, row).shift * arguments.scoring.scale : 0.0F);
    } else {
      return softmax_.weights(row);
    }
  }

  int batch_;
  int head_;
  Sequence sequence_;
  Owner owner_;
  int piece_;
  int first_query_;  // Within the sequence.
  // The keys that the band shows to any, and to all, of the 64 rows that this warp's are among.
  Range seen_;
  Range inner_;
  VisibleBlocks<Config> blocks_;
  Scorer<Config.scores, Config.row_tiles, Config.block_keys> scorer_;
  OwnSoftmax softmax_;
  DropoutPattern pattern_{};
};

}  // namespace warpfit::attn
