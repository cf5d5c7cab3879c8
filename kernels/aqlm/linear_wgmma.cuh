// Any number of rows on wgmma, for codes of up to 8 bits. The weights exist only in operand registers.
//
// A block computes tiles of the transposed output: the weights are the left operand, and rows of the input the right
// one. A producer warp streams the input and the codes through one pipeline. Each consumer warp has 16 features.
// An entry's chunk is exactly a row of ldmatrix, so a lane turns a code into an address, and the instruction deals the
// entries out as an operand. The codebooks are added up in the input's type, and the scales are applied to the sums.
//
// The next span is looked up while a product runs.
//
// Shared memory is the limit up to about 200 rows, so a tile may end inside a warpgroup, whose other warps look nothing
// up. Where tiles are too few for the SMs, their columns are split into parts, which `finish` adds up. Where they make
// an uneven last wave, the blocks share it, as those of the GEMM do.
#pragma once

#include "kernels/aqlm/entries.cuh"
#include "kernels/aqlm/linear_wgmma.hpp"
#include "kernels/aqlm/output.cuh"
#include "kernels/gemm/handover.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/pipeline.cuh"
#include "kernels/tile/warpgroup_mma.cuh"

namespace warpfit::aqlm {
namespace wgmma {

template <Config C>
struct Stage {
  using Input = tile::SharedTile<C.batch_rows, 2 * span_columns>;
  static constexpr int bytes = stage_pitch(C);

  SharedAddress base;

  [[nodiscard]] WARPFIT_DEVICE Input input(int span) const { return {base + span * Input::bytes}; }
  [[nodiscard]] WARPFIT_DEVICE SharedAddress codes() const { return input(C.spans).base; }
};

template <Config C>
using Pipeline = tile::Pipeline<Stage<C>, C.stages>;

/// Which of a warp's 16 features is row `row + 8 * upper` of its operand. A lane's two rows are neighbours, so that it
/// stores pairs. Half of the pairs are reversed, so that eight rows have their codes in different banks.
WARPFIT_DEVICE int feature_of(int row, int upper) { return 2 * row + (upper ^ row / 4); }

/// Decodes one span of a warp's features after another. A lane looks up half of the span for one feature.
template <Config C>
class Decoder {
 public:
  using Codes = Words<span_bytes(C.scheme) / 8>;

  /// The values go through shuffles, or the compiler would derive them anew for each span.
  WARPFIT_DEVICE Decoder(const Entries<C>& entries, int warp) : entries_(entries) {
    const int lane = tile::lane_index();
    const int feature = warp_features * warp + feature_of(lane % 8, lane / 16);
    const uint32_t plain = feature * code_row_bytes(C) + lane / 8 % 2 * sizeof(Codes);
    offset_ = ptx::shuffle(plain ^ (plain >> 3U & (code_row_bytes(C) - tile::chunk_bytes)), lane);
    first_book_ = ptx::shuffle(Entries<C>::book(0), lane);
  }

  [[nodiscard]] WARPFIT_DEVICE Codes load_codes(Stage<C> stage, int span) const {
    return ptx::load_shared<sizeof(Codes) / 4>(stage.codes() + (offset_ ^ span * span_bytes(C.scheme)));
  }

  WARPFIT_DEVICE void look_up(Codes codes) {
    if constexpr (books > 1) exchange_bytes(codes.word, first_book_);
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
#pragma unroll
      for (int half = 0; half < min(books, 2); ++half) {
        halves_[chunk][half] = sum_of<ceil_div(books, 2)>(codes, chunk, half * books / 2);
      }
    }
  }

  /// Even one codebook takes this addition. Of a mere copy, the assembler might have `look_up` write to the operand of
  /// a product that still runs.
  WARPFIT_DEVICE void add_up(tile::Operand<1, span_columns>& weights) const {
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const Words<4> matrices = add(halves_[chunk][0], halves_[chunk][1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights.blocks[0][i % 2 * 2 + chunk / 2].word[chunk % 2 * 2 + i / 2] = matrices.word[i];
      }
    }
  }

 private:
  static constexpr int books = C.scheme.codebooks;

  static WARPFIT_DEVICE Words<4> add(Words<4> left, const Words<4>& right) {
#pragma unroll
    for (int i = 0; i < 4; ++i) left.word[i] = ptx::add_pairs<C.element>(left.word[i], right.word[i]);
    return left;
  }

  /// Of `Count` codebooks' shares in a chunk of each lane, from `turn` on.
  template <int Count>
  [[nodiscard]] WARPFIT_DEVICE Words<4> sum_of(const Codes& codes, int chunk, int turn) const {
    if constexpr (Count == 1) {
      const auto code = code_in<C>(codes.word, chunk / C.entry_chunks() * books + turn);
      return ptx::load_matrices<false>(entries_.own_copy(turn, code, chunk % C.entry_chunks()));
    } else {
      const Words<4> first = sum_of<Count / 2>(codes, chunk, turn);
      return add(first, sum_of<Count / 2>(codes, chunk, turn + Count / 2));
    }
  }

  const Entries<C>& entries_;
  uint32_t offset_;  // From the start of a stage's codes to this lane's in the first span.
  uint32_t first_book_;
  Words<4> halves_[4][2] = {};
};

/// A lane's two neighbouring columns of the output.
template <Config C>
class OutputPair {
 public:
  WARPFIT_DEVICE OutputPair(const Arguments& arguments, int warp_feature)
      : feature_(warp_feature + 2 * tile::lane_row()) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = warp_feature + feature_of(tile::lane_row(), i);
      outputs_[i] = OutputFeature<C>(arguments, min(own, arguments.layer.out_features - 1));
    }
  }

  WARPFIT_DEVICE void store(const Arguments& arguments, const Piece& piece,
                            tile::Accumulator<1, C.batch_rows>& sums) const {
    const int first_row = piece.first_row + tile::lane_column();
    const int features = arguments.layer.out_features - feature_;
    const int rows = features > 0 ? arguments.rows - first_row : 0;
    const bool reversed = tile::lane_row() >= 4;
    if (arguments.division.parts > 1) {
      float* first = partial_sum(arguments, piece.part, first_row, feature_);
#pragma unroll
      for (int i = 0; i < sums.lane_columns; ++i) {
        if (tile::column_offset(i) >= rows) continue;
        const Words<2> pair{{ptx::to_bits(reversed ? sums.at(1, i) : sums.at(0, i)),
                             ptx::to_bits(reversed ? sums.at(0, i) : sums.at(1, i))}};
        ptx::store_global(first + tile::column_offset(i) * int64_t{arguments.layer.out_features}, pair);
      }
    } else {
      uint8_t* first = address_of<C.element>(arguments.out, first_row, feature_);
#pragma unroll
      for (int i = 0; i < sums.lane_columns; ++i) {
        const uint32_t pair = tile::pack<C.element>(outputs_[0].value(sums.at(0, i)), outputs_[1].value(sums.at(1, i)));
        if (tile::column_offset(i) >= rows) continue;
        ptx::store_global(tile::element_at<C.element>(first, tile::column_offset(i) * arguments.out.row_stride),
                          ptx::permute_bytes(pair, pair, reversed ? 0x1032 : 0x3210));
      }
    }
    ptx::sync_warp();
  }

 private:
  int feature_;
  OutputFeature<C> outputs_[2];
};

template <Config C, typename Visit>
WARPFIT_DEVICE void for_each_piece(const Schedule& schedule, Visit visit) {
  constexpr bool shares = C.joins != 0;
  const int block = ptx::block_index();
  int position = block * schedule.share_steps;
#pragma unroll 1
  for (int index = block; index < schedule.pieces || (shares && position < schedule.share_end(block));
       index += ptx::block_count()) {
    const bool is_shared = shares && index >= schedule.pieces;
    const Piece piece = is_shared ? schedule.shared_piece(block, position) : schedule.piece(index);
    if (is_shared) position += piece.end_step - piece.first_step;
    visit(piece);
  }
}

template <Config C>
WARPFIT_DEVICE void produce(const WgmmaArguments& arguments, Pipeline<C> stages) {
  for_each_piece<C>(arguments.schedule, [&](const Piece& piece) {
#pragma unroll 1
    for (int step = piece.first_step; step < piece.end_step; ++step) {
      const auto copy = [&](Stage<C> stage, SharedAddress barrier) {
        ptx::copy_box(stage.codes(), arguments.codes, {step * code_row_bytes(C), piece.first_feature}, barrier);
        ptx::copy_box(stage.base, arguments.input, {0, piece.first_row, step * C.spans}, barrier);
      };
      stages.acquire();
      stages.fill(copy, stage_bytes(C, arguments.schedule.tile_features));
    }
  });
}

/// Not a local constant: NVRTC 12.4 and older crash if a lambda takes one as a template argument.
template <Config C>
inline constexpr mm::Config handover_config{.element = C.element, .warp_columns = C.batch_rows};

template <Config C>
WARPFIT_DEVICE void consume(const WgmmaArguments& arguments, Pipeline<C> stages, const Entries<C>& entries, int warp) {
  const bool has_features = warp_features * warp < arguments.schedule.tile_features;
  const int spans = has_features ? arguments.common.layer.in_features / span_columns : 0;
  Pipeline<C> unreleased = stages;
  for_each_piece<C>(arguments.schedule, [&](const Piece& piece) {
    const OutputPair<C> output(arguments.common, piece.first_feature + warp_features * warp);
    Decoder<C> decoder(entries, warp);
    tile::Accumulator<1, C.batch_rows> sums;
    sums.clear();
    tile::pin(sums);
    tile::Operand<1, span_columns> weights;
    int step = piece.first_step;
#pragma unroll 1
    do {
      stages.wait();
      const Stage<C> stage = stages.tile();
      typename Decoder<C>::Codes codes[C.spans] = {};
#pragma unroll
      for (int span = 0; span < C.spans; ++span) {
        if (has_features) codes[span] = decoder.load_codes(stage, span);
      }
#pragma unroll
      for (int span = 0; span < C.spans; ++span) {
        // Beyond the last column the weights stay, so that the input's zeros meet no entry that the feature lacks.
        if (step * C.spans + span < spans) decoder.look_up(codes[span]);
        tile::finish_product<0>(sums);
        if (span == 0 && step > piece.first_step) unreleased.release();
        decoder.add_up(weights);
        tile::start_product<C.element, tile::Sum::along_rows>(tile::Sums::add, sums, weights, stage.input(span));
      }
      stages.advance();
    } while (++step < piece.end_step);
    tile::finish_product<0>(sums);
    unreleased.release();
    // From the thread's index, since keeping the warp's through the product would spill.
    const int place = piece.meeting * C.warps + static_cast<int>(tile::fresh_thread_index() / warp_size);
    if (has_features && (piece.meeting < 0 || mm::join_sums<handover_config<C>>(arguments.handover, place, sums))) {
      output.store(arguments.common, piece, sums);
    }
    ptx::sync_warp();
  });
}

}  // namespace wgmma

template <Config C>
WARPFIT_DEVICE void linear_wgmma(const WgmmaArguments& arguments) {
  using namespace wgmma;
  constexpr int producer_registers = 24;
  constexpr int consumer_registers = C.warps == 8 ? 240 : C.warps == 12 ? 160 : 112;
  const SharedAddress first_stage = ptx::shared_base() + C.entry_bytes();
  const Pipeline<C> stages(first_stage, first_stage + C.stages * Stage<C>::bytes);
  const int warp = tile::warp_index();
  const int busy_warps = round_up(arguments.schedule.tile_features, group_features) / warp_features;
  if (warp == C.warps && ptx::elect_one()) {
    ptx::prefetch_tensor_map(arguments.codes);
    ptx::prefetch_tensor_map(arguments.input);
    stages.initialise(busy_warps);
    ptx::fence_async_proxy();
  }
  Entries<C>::prefetch(arguments.common.layer.codebooks);
  ptx::sync_block();
  tile::take_turn_in_stream();

  if (warp >= C.warps) {
    ptx::shrink_registers<producer_registers>();
    if (warp == C.warps) produce<C>(arguments, stages);
  } else {
    ptx::grow_registers<consumer_registers>();
    const Entries<C> entries(arguments.common.layer.codebooks, 0);
    entries.replicate();
    ptx::sync_named(1, C.warps * warp_size);
    if (warp < busy_warps) consume<C>(arguments, stages, entries, warp);
  }
}

}  // namespace warpfit::aqlm
