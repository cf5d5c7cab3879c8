// The consumers of 8-bit attention on wgmma. The producer is that of exact attention.
//
// A consumer first turns its 64 queries into int8. It then takes each block of keys through q k^T, softmax and p v in
// turn, and waits for both products. Nothing of one block overlaps the next, which leaves registers for a third
// consumer or for longer blocks. The other consumers fill the tensor cores meanwhile, and bookkeeping goes where a
// consumer would only wait.
//
// In 16 bits, v is the caller's own and p v adds straight to the output. FP8 sums keep few bits, so there a block's
// product is formed apart, and added in float32 with that block's own factor. The footer of its tile brings the sums of
// the weights along, and holds the block's scales.
#pragma once

#include "kernels/attention/forward_hopper.cuh"

namespace warpfit::attn {

/// Where no footer brings them, a lane fetches the scales of its keys, one block ahead of their use.
template <ForwardConfig Config>
class KeyScales {
 public:
  WARPFIT_DEVICE KeyScales(const ForwardArguments& arguments, const SequenceTile& work) : keys_(work.sequence.keys) {
    if constexpr (!Config.staged()) {
      const Matrices& scales = arguments.terms.blocks;
      const int64_t index =
          scales.offset(work.batch, work.key_head, slot_of<Config>(work, 0)) + (tile::lane_index() & 3);
      // Through a shuffle, so that it is held and not worked out again for each block.
      const auto address = reinterpret_cast<uint64_t>(static_cast<const BlockScales*>(scales.data) + index);
      first_ = reinterpret_cast<const BlockScales*>(ptx::shuffle(address, tile::lane_index()));
    }
  }

  WARPFIT_DEVICE void fetch(int first_key) {
    if constexpr (!Config.staged()) {
      const uint32_t index = static_cast<uint32_t>(first_key) / Config.block_keys * 4;
      fetched_ = first_key < keys_ ? ptx::load_global<float>(&first_[index].keys) : 0.0F;
    }
  }

  [[nodiscard]] WARPFIT_DEVICE float fetched() const { return fetched_; }

 private:
  int keys_;
  const BlockScales* first_ = nullptr;
  float fetched_ = 0.0F;
};

template <ForwardConfig Config>
class QuantizedForward : public HopperForward<Config> {
 public:
  WARPFIT_DEVICE explicit QuantizedForward(SharedAddress shared) : Base(shared), bias_{shared + Base::storage().bias} {}

  WARPFIT_DEVICE void consume(const HopperForwardArguments& all, int warp) {
    const ForwardArguments& arguments = all.common;
    if constexpr (multiplies_bias) fill_bias_tile();
    for (SequenceTile work; (work = this->receive_tile(arguments)).exists;) {
      quantize_queries(arguments, work, warp);
      Rows rows(arguments, work, warp);
      Output output;
      output.clear();
      KeyScales<Config> key_scales(arguments, work);
      bool more = skip_unseen(rows);
      key_scales.fetch(rows.blocks().first_key());
      while (more) {
        Scores scores;
        start_scores(scores, warp);
        const auto block = rows.blocks();
        more = advance(rows);
        values_.wait();
        rows.softmax().expect(Config.staged() ? footer_scale(0) : key_scales.fetched());
        key_scales.fetch(rows.blocks().first_key());
        tile::finish_product<0>(scores);
        keys_.release();

        const Codes coding = weigh(arguments.scoring, rows, block, scores, output);
        if constexpr (Config.staged()) {
          add_apart(rows, coding, scores, output, more);
        } else {
          add_directly(rows, coding, scores, output, more);
        }
      }
      queries_.release();
      rows.finish(arguments, true).store(arguments, output, 0);
      ptx::sync_warp();  // Or ptxas would take the whole loop for divergent.
    }
  }

 private:
  using Base = HopperForward<Config>;
  using Base::keys_, Base::queries_, Base::values_;
  using Rows = QueryRows<Config>;
  using Scores = typename Rows::Scores;
  using Output = typename Rows::Output;
  using BiasTile = tile::SharedTile<Config.bias_rows(), 32>;

  using Codes = Coding<Config.value_type()>;
  static constexpr bool multiplies_bias = Config.bias_rows() != 0;

  static WARPFIT_DEVICE bool advance(Rows& rows) {
    const bool more = rows.blocks().advance();
    return Config.scores.mask || Config.packed ? tile::uniform(more) : more;
  }

  /// Passes over the blocks that lie beyond the band for all of this consumer's queries. If one is left, waits for its
  /// keys and returns true.
  WARPFIT_DEVICE bool skip_unseen(Rows& rows) {
    for (keys_.wait(); tile::uniform(!rows.warpgroup_sees_block()); keys_.wait()) {
      keys_.release();
      values_.wait();
      values_.release();
      if (!advance(rows)) return false;
    }
    return true;
  }

  WARPFIT_DEVICE void fill_bias_tile() const {
    constexpr int threads = Config.warps * warp_size;
#pragma unroll 1
    for (int offset = 4 * (ptx::thread_index() - warpgroup_size); offset < BiasTile::bytes; offset += 4 * threads) {
      ptx::store_shared(bias_.base + offset, Words<1>{{~0U}});
    }
    ptx::fence_async_proxy();
    ptx::sync_named(1, threads);
  }

  /// Centring shifts all the scores of a row alike, which most calls cannot tell.
  WARPFIT_DEVICE void quantize_queries(const ForwardArguments& arguments, const SequenceTile& work, int warp) const {
    const Matrices& centres = arguments.terms.centres;
    const float* centre = static_cast<const float*>(centres.data) + centres.offset(work.batch, work.key_head);
    const bool shifts =
        work.sequence.keys > 0 && (Config.scores.prescale || Config.scores.softcap || arguments.lse.data != nullptr ||
                                   arguments.scoring.sinks.data != nullptr);
    SharedQueries<Config>::quantize(queries_.tile().from_row(16 * warp), shifts ? centre : nullptr);
    ptx::fence_async_proxy();
    ptx::sync_named(2 + warp / 4, warpgroup_size);
  }

  /// With narrow heads the tensor cores have more time to spare for the bias than the consumers have.
  WARPFIT_DEVICE void start_scores(Scores& scores, int warp) const {
    using tile::Sum, tile::Sums;
    if constexpr (!multiplies_bias) scores.fill(ptx::from_bits(product_bias(Config.head_size)));
    tile::pin(scores);
    ptx::wgmma_fence();
    if constexpr (multiplies_bias)
      tile::issue_steps<Element::uint8, Sum::along_rows>(Sums::replace, scores, bias_, bias_);
    const auto own = queries_.tile().from_row(warp / 4 * 64);
#pragma unroll
    for (int step = 0; step < Config.head_size / 32; ++step) {
      ptx::wgmma<Element::int8, Config.block_keys, false, false>(
          scores.sums[0], tile::descriptor<Sum::along_rows>(own, step),
          tile::descriptor<Sum::along_rows>(keys_.tile(), step), true);
    }
    ptx::wgmma_commit();
  }

  /// A mask of numbers that marks padding leaves most blocks alone, and those need no conversion.
  static WARPFIT_DEVICE Codes weigh(const Scoring& scoring, Rows& rows, const VisibleBlocks<Config>& block,
                                    Scores& scores, Output& output) {
    constexpr ScoreConfig options = Config.scores;
    constexpr bool converts = options.prescale || options.softcap;
    if constexpr (converts && options.mask && !options.softcap && !options.alibi) {
      if (!block.masked() && !rows.scorer().touches_edge(block.first_key()) && scoring.scale > 0.0F) {
        return rows.softmax().template absorb<true>(scores, scoring.scale, output);
      }
    }
    rows.softmax().receive(scores);
    rows.scorer().apply(scores, scoring, block.first_key(), block.masked());
    return rows.softmax().template absorb<!converts>(scores, 1.0F, output);
  }

  /// One of this lane's BlockScales, from the footer. Its row's number flips one bit of the chunk, or none.
  [[nodiscard]] WARPFIT_DEVICE float footer_scale(int word) const {
    const auto first = values_.tile().cursor(Config.value_size + scales_row, 0);
    const uint32_t offset = first.offset ^ (tile::fresh_thread_index() * 8 & 24U);
    return ptx::from_bits(ptx::load_shared<1>(first.base + offset + 4 * word).word[0]);
  }

  WARPFIT_DEVICE void add_directly(Rows& rows, const Codes& coding, const Scores& scores, Output& output, bool more) {
    typename Rows::Weights weights;
    coding.encode(weights, scores, 0);
    tile::start_product<Config.element, tile::Sum::down_columns>(tile::Sums::add, output, weights, values_.tile());
    rows.softmax().count(weights);
    if (more) keys_.wait();
    tile::finish_product<0>(output);
    values_.release();
  }

  WARPFIT_DEVICE void add_apart(Rows& rows, const Codes& coding, const Scores& scores, Output& output, bool more) {
    constexpr int early_steps = Rows::Weights::steps / 2;
    tile::Operand<1, 16 * early_steps> early;
    tile::Operand<1, 16 * (Rows::Weights::steps - early_steps)> late;
    tile::Accumulator<1, Config.part_columns()> part;
    coding.encode(early, scores, 0);
    if constexpr (!Config.overlaps_weights) coding.encode(late, scores, early_steps);
    start_part(part, early, 0, 0);
    if constexpr (Config.overlaps_weights) coding.encode(late, scores, early_steps);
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

  template <typename Part, typename Weights>
  WARPFIT_DEVICE void start_part(Part& part, Weights& weights, int first_column, int first_step) const {
    tile::start_product<Config.value_type(), tile::Sum::along_rows>(
        first_step == 0 ? tile::Sums::replace : tile::Sums::add, part, weights, values_.tile().from_row(first_column),
        first_step);
  }

  template <int FirstColumn, int Columns>
  WARPFIT_DEVICE void finish_part(tile::Accumulator<1, Columns>& part, Rows& rows, Output& output) {
    const float scale = footer_scale(1);
    tile::finish_product<0>(part);
    if constexpr (FirstColumn + Columns == Config.value_rows()) values_.release();
    rows.softmax().template add<FirstColumn>(part, scale, output);
  }

  BiasTile bias_;
};

template <ForwardConfig Config>
WARPFIT_DEVICE void quantized_hopper(const HopperForwardArguments& arguments) {
  run_hopper_forward<Config, QuantizedForward<Config>>(arguments, TensorFeed<Config>{arguments.common});
}

}  // namespace warpfit::attn
