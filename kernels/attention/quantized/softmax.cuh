// Softmax over products of int8 from mma.sync, which arrive as floats: each is its integer plus `integer_zero`.
//
// Unless something is added to the scores or caps them, they are never converted. A lane finds its largest product on
// the bits, and one FMA takes a product to its exponent.
//
// With staged values, a block's weights are relative to the row's largest score in that block. The largest weight is
// then exact, and FP8's short range is never spent on the distance to another block. A gain makes up the difference.
#pragma once

#include "kernels/attention/forward.hpp"
#include "kernels/attention/scores.cuh"
#include "kernels/attention/softmax.cuh"

namespace warpfit::attn {

template <int RowTiles>
struct StagedRescale : Rescale<RowTiles> {
  float gains[2 * RowTiles];  // What the block's product with its staged values must be multiplied by.
};

template <ForwardConfig Config>
class QuantizedSoftmax : protected Softmax<Config.row_tiles> {
  using Base = Softmax<Config.row_tiles>;
  using Scores = tile::Accumulator<Config.row_tiles, Config.block_keys>;
  using Base::rows;
  static constexpr bool staged = Config.staging != Staging::none;

 public:
  /// `terms_of(row)` loads the QueryTerms of one of the lane's rows.
  template <typename Terms>
  WARPFIT_DEVICE QuantizedSoftmax(float unit, Terms terms_of) : Base(converts ? unit : 1.0F / log2_e) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      terms_[row] = terms_of(row);
      if constexpr (!converts) terms_[row].scale *= unit * log2_e;
    }
  }

  /// Starts on a block, and makes its products into what a Scorer takes.
  WARPFIT_DEVICE void receive(Scores& scores, const BlockScales& scales) {
    this->scales_ = scales;
    if constexpr (converts) {
      scores.for_each([&](float& score, int row, int) {
        score = ptx::fma(score - integer_zero, terms_[row].scale * scales.keys, terms_[row].shift);
      });
    }
  }

  /// Replaces scores by their weights.
  WARPFIT_DEVICE StagedRescale<Config.row_tiles> absorb(Scores& scores) {
    const float to_log2 = converts ? this->unit_ * log2_e : 1.0F;
    float best[rows];     // Of the lane's own scores, as they came.
    float step[rows];     // From one integer to the next.
    float largest[rows];  // `best`, in the units of the reference.
    float level[rows];    // The score whose weight is 2^top.
    bool unsettled = false;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      if constexpr (converts) {
        largest[row] = Base::reduce(scores, row, [](float a, float b) { return ptx::max(a, b); });
      } else {
        best[row] = Base::reduce(scores, row, larger_bits);
        step[row] = ptx::fma(terms_[row].scale, scales_.keys, 0x1p-100F);  // Never zero, to keep minus infinity.
        largest[row] = (best[row] - integer_zero) * step[row];
      }
      level[row] = ptx::max(staged ? tile::row_max(largest[row]) : largest[row], lowest);
      unsettled |= (level[row] - this->reference_[row]) * to_log2 > Base::headroom;
    }

    StagedRescale<Config.row_tiles> rescale;
    rescale.needed = ptx::any_lane(unsettled);
    if (rescale.needed) this->raise_references(level, rescale.factors);

#pragma unroll
    for (int row = 0; row < rows; ++row) {
      if constexpr (!staged) level[row] = this->reference_[row];
      if constexpr (converts) {
        scores.for_each_in(row,
                           [&](float& score, int) { score = ptx::exp2(ptx::fma(score - level[row], to_log2, top)); });
      } else {
        const float slope = min(step[row], steepest);
        const float offset = ptx::fma(ptx::max(best[row], 0.0F), -slope, largest[row] - level[row] + top);
        scores.for_each_in(row, [&](float& score, int) { score = ptx::exp2(ptx::fma(score, slope, offset)); });
      }
      const float gain = staged ? ptx::exp2(ptx::fma(level[row] - this->reference_[row], to_log2, -top)) : 1.0F;
      this->sum_[row] += gain * Base::reduce(scores, row, [](float a, float b) { return a + b; });
      rescale.gains[row] = gain * scales_.values;
    }
    return rescale;
  }

  /// One of the lane's rows as it stands. `shift` is that of its terms, in natural units. All lanes must call.
  [[nodiscard]] WARPFIT_DEVICE RowWeights weights(int row, float shift) const {
    return {this->reference_[row] * this->unit_ + (converts ? 0.0F : shift), tile::row_sum(this->sum_[row])};
  }

 protected:
  static constexpr bool converts = Config.scores.prescale || Config.scores.softcap;
  static constexpr float top = staged ? top_weight_exponent(Config.staging) : 0;
  /// The level of a row that sees nothing. Being finite, it gives weights of zero and no NaN.
  static constexpr float lowest = -0x1.fffffep127F;
  /// An offset holds `integer_zero` slopes, so its rounding is worth most of one. This bound keeps that from showing.
  /// It affects only products so close to the largest that quantization has left their order to chance.
  static constexpr float steepest = 0.125F;

  /// Products are positive floats or minus infinity, whose bits are in the same order as signed integers.
  static WARPFIT_DEVICE float larger_bits(float a, float b) {
    return ptx::from_bits(max(static_cast<int>(ptx::to_bits(a)), static_cast<int>(ptx::to_bits(b))));
  }

  QueryTerms terms_[rows];
  BlockScales scales_{};
};

}  // namespace warpfit::attn
