// The consumers of 8-bit attention on wgmma. The producer is that of exact attention.
//
// A consumer takes each block of keys through q k^T, softmax and p v in turn, and waits for both products. Nothing of
// one block overlaps the next, which leaves registers for a third consumer or for longer blocks. The other consumers
// fill the tensor cores meanwhile, and bookkeeping goes where a consumer would only wait.
//
// A block's product with v is formed apart, because FP8 sums keep few bits, and is added to the output in float32 with
// that block's own factor. The footer of its tile brings the sums of the weights along, and holds the block's scales.
#pragma once

#include "kernels/attention/forward_hopper.cuh"

namespace warpfit::attn {

template <ForwardConfig Config>
class QuantizedForward : public HopperForward<Config> {
 public:
  WARPFIT_DEVICE explicit QuantizedForward(SharedAddress shared) : Base(shared), bias_{shared + Base::storage().bias} {}

  WARPFIT_DEVICE void consume(const HopperForwardArguments& all, int warp) {
    const ForwardArguments& arguments = all.common;
    fill_bias_tile();
    for (SequenceTile work; (work = this->receive_tile(arguments)).exists;) {
      Rows rows(arguments, work, warp);
      Output output;
      output.clear();
      keys_.wait();
      for (bool more = true; more;) {
        Scores scores;
        start_scores(scores, warp);
        const auto block = rows.blocks();
        more = advance(rows);
        const BlockScales scales = receive_values();
        tile::finish_product<0>(scores);
        keys_.release();

        const auto coding = rows.weigh(arguments, scores, block, scales);
        tile::Operand<1, 16 * early_steps> early;
        tile::Operand<1, 16 * (steps - early_steps)> late;
        tile::Accumulator<1, Config.part_columns()> part;
        coding.encode(early, scores, 0);
        if constexpr (!overlaps) coding.encode(late, scores, early_steps);
        start_part(part, early, 0, 0);
        if constexpr (overlaps) coding.encode(late, scores, early_steps);
        start_part(part, late, 0, early_steps);

        rows.softmax().settle(coding, output);
        if (more) keys_.wait();
        finish_part<0>(part, rows, output);
        if constexpr (constexpr int done = Config.part_columns(); done < Config.value_rows()) {
          tile::Accumulator<1, Config.value_rows() - done> rest;
          tile::pin(output);
          start_part(rest, early, done, 0);
          start_part(rest, late, done, early_steps);
          finish_part<done>(rest, rows, output);
        }
      }
      queries_.release();
      rows.finish(arguments, true).store(arguments, output, 0);
    }
  }

 private:
  using Base = HopperForward<Config>;
  using Base::keys_, Base::queries_, Base::values_;
  using Rows = QueryRows<Config>;
  using Scores = typename Rows::Scores;
  using Output = typename Rows::Output;
  using BiasTile = tile::SharedTile<Config.bias_rows(), 32 * bias_steps(Config.head_size)>;

  static constexpr int steps = Rows::Weights::steps;
  static constexpr int early_steps = steps / 2;
  /// Whether registers let p v start on its early weights while the late ones are still scores.
  static constexpr bool overlaps = Config.overlaps_weights != 0;

  static WARPFIT_DEVICE bool advance(Rows& rows) {
    const bool more = rows.blocks().advance();
    return Config.scores.mask || Config.packed ? tile::uniform(more) : more;
  }

  WARPFIT_DEVICE void fill_bias_tile() const {
    constexpr int threads = Config.warps * warp_size;
    for (int offset = 4 * (ptx::thread_index() - warpgroup_size); offset < BiasTile::bytes; offset += 4 * threads) {
      ptx::store_shared(bias_.base + offset, Words<1>{{~0U}});
    }
    ptx::fence_async_proxy();
    ptx::sync_named(1, threads);
  }

  /// The tensor cores write the bias sooner than an instruction for each register would.
  WARPFIT_DEVICE void start_scores(Scores& scores, int warp) const {
    using tile::Sum, tile::Sums;
    tile::pin(scores);
    ptx::wgmma_fence();
    tile::issue_steps<Element::uint8, Sum::along_rows>(Sums::replace, scores, bias_, bias_);
    tile::issue_steps<Element::int8, Sum::along_rows>(Sums::add, scores, queries_.tile().from_row(warp / 4 * 64),
                                                      keys_.tile());
    ptx::wgmma_commit();
  }

  [[nodiscard]] WARPFIT_DEVICE BlockScales receive_values() const {
    const int offset = (tile::lane_index() & 3) * static_cast<int>(sizeof(BlockScales));
    const auto cursor = values_.tile().cursor(Config.value_size + scales_row, offset / tile::chunk_bytes);
    values_.wait();
    const Words<2> bits = ptx::load_shared<2>(cursor.step(0, 0) + offset % tile::chunk_bytes);
    return {ptx::from_bits(bits.word[0]), ptx::from_bits(bits.word[1])};
  }

  template <typename Part, typename Weights>
  WARPFIT_DEVICE void start_part(Part& part, Weights& weights, int first_column, int first_step) const {
    tile::start_product<Config.value_type(), tile::Sum::along_rows>(
        first_step == 0 ? tile::Sums::replace : tile::Sums::add, part, weights, values_.tile().from_row(first_column),
        first_step);
  }

  template <int FirstColumn, int Columns>
  WARPFIT_DEVICE void finish_part(tile::Accumulator<1, Columns>& part, Rows& rows, Output& output) {
    tile::finish_product<0>(part);
    if constexpr (FirstColumn + Columns == Config.value_rows()) values_.release();
    rows.softmax().template add<FirstColumn>(part, output);
  }

  BiasTile bias_;
};

template <ForwardConfig Config>
WARPFIT_DEVICE void quantized_hopper(const HopperForwardArguments& arguments) {
  run_hopper_forward<Config, QuantizedForward<Config>>(arguments, TensorFeed<Config>{arguments.common});
}

}  // namespace warpfit::attn
