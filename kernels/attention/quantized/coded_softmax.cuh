// Softmax over products of int8 from wgmma. It finds how a block's scores become codes, and what those count for.
#pragma once

#include "kernels/attention/quantized/codes.cuh"
#include "kernels/attention/quantized/shared_queries.cuh"
#include "kernels/attention/quantized/softmax.cuh"

namespace warpfit::attn {

/// What the two kinds of softmax below have in common.
///
/// They take a block either `Raw`, as products, or as scores that `receive` has converted and a Scorer has changed.
/// Where the configuration `converts`, a block may still go raw if nothing is added to it and the scale is positive.
template <ForwardConfig Config>
class CodedSoftmax : public QuantizedSoftmax<Config> {
 protected:
  using Base = QuantizedSoftmax<Config>;
  using Base::converts;
  using Scores = tile::Accumulator<1, Config.block_keys>;
  using Output = tile::Accumulator<1, Config.value_size>;
  using Form = Code<Config.value_type()>;
  using Codes = Coding<Config.value_type()>;

 public:
  template <typename Terms>
  WARPFIT_DEVICE CodedSoftmax(float unit, Terms terms_of)
      : Base(unit, terms_of), to_step_((converts ? 1.0F : unit * log2_e) * 0x1p22F) {}

  /// Ahead of a block's scores.
  WARPFIT_DEVICE void expect(float key_scale) {
    const Words<2> scales = SharedQueries<Config>::scales();
#pragma unroll
    for (int row = 0; row < 2; ++row) steps_[row] = ptx::from_bits(scales.word[row]) * to_step_ * key_scale;
  }

  WARPFIT_DEVICE void receive(Scores& scores) const {
    if constexpr (converts) {
      scores.for_each(
          [&](float& score, int row, int) { score = ptx::fma(unbiased(score), steps_[row], this->terms_[row].shift); });
    }
  }

 protected:
  /// The lane's largest score in a row: as it came, and in the units of the reference.
  struct Largest {
    float raw;
    float value;
  };

  /// `scale` is the call's, if `unit` lacks it.
  template <bool Raw>
  WARPFIT_DEVICE Largest largest_of(Scores& scores, int row, float scale) const {
    if constexpr (Raw) {
      const float raw = Base::reduce(scores, row, Base::larger_bits);
      const float value = unbiased(raw) * steps_[row];
      return {raw, converts ? (value + this->terms_[row].shift) * scale : value};
    } else {
      return {0.0F, Base::reduce(scores, row, [](float a, float b) { return ptx::max(a, b); })};
    }
  }

  /// Gives the top weight to a score of `level`.
  template <bool Raw>
  WARPFIT_DEVICE void aim(Codes& coding, Scores& scores, int row, float scale, const Largest& largest,
                          float level) const {
    coding.levels[row] = level;
    if constexpr (Raw) {
      constexpr float to_slope = Form::octave * 0x1p127F;
      const float octaves = (largest.value - level) * to_log2();
      coding.slopes[row] = min(steps_[row] * (scale * to_log2() * to_slope), Base::steepest * 0x1p22F * to_slope);
      coding.offsets[row] = ptx::fma(largest.raw, -coding.slopes[row], ptx::fma(octaves, Form::octave, Form::top));
    } else {
      // The factor 2^-20 keeps the slope out of the subnormal range.
      scores.for_each_in(row, [&](float& score, int) { score = ptx::fma(score, 0x1p-20F, level * -0x1p-20F); });
      coding.slopes[row] = to_log2() * (Form::octave * 0x1p20F);
      coding.offsets[row] = Form::top;
    }
  }

  /// In octaves.
  [[nodiscard]] WARPFIT_DEVICE float rise(int row, float level) const {
    return (level - this->reference_[row]) * to_log2();
  }

  /// Moves the references if these scores are too far above them, and `output` with them.
  /// `OfRows` says that the lanes of a quad agree on them.
  template <bool OfRows>
  WARPFIT_DEVICE void follow(const float (&levels)[2], Output& output) {
    if (!ptx::any_lane(ptx::max(rise(0, levels[0]), rise(1, levels[1])) > Form::headroom)) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float level = ptx::max(this->reference_[row], OfRows ? levels[row] : level_of(levels[row]));
      const float factor = ptx::exp2(-rise(row, level));
      this->reference_[row] = level;
      this->sum_[row] *= factor;
      output.for_each_in(row, [&](float& sum, int) { sum *= factor; });
    }
  }

  static WARPFIT_DEVICE float level_of(float largest) { return ptx::max(tile::row_max(largest), Base::lowest); }

  /// `value`, unless a scale is not finite.
  [[nodiscard]] WARPFIT_DEVICE float unless_spoilt(int row, float value) const {
    return ptx::fma(steps_[row], 0.0F, value);
  }

 private:
  [[nodiscard]] WARPFIT_DEVICE float to_log2() const { return converts ? this->unit_ * log2_e : 1.0F; }

  /// The integer of a product, times 2^-22.
  static WARPFIT_DEVICE float unbiased(float product) {
    return ptx::fma(product, 0x1p127F, product_bias(Config.head_size) * -0x1p-22F);
  }

  float to_step_;
  float steps_[2];  // What `unbiased` products must be multiplied by.
};

/// For FP8, whose short range is spent on one block: a weight is relative to the row's largest score in that block.
/// For each block: `expect`, `receive`, `absorb`, `settle`, and `add` for each part of its product.
template <ForwardConfig Config>
class BlockwiseSoftmax : public CodedSoftmax<Config> {
  using Base = CodedSoftmax<Config>;
  using typename Base::Codes, typename Base::Form, typename Base::Output, typename Base::Scores;

 public:
  template <typename Terms>
  WARPFIT_DEVICE BlockwiseSoftmax(float unit, Terms terms_of) : Base(unit, terms_of) {}

  /// Leaves the scores for the result to encode.
  template <bool Raw>
  WARPFIT_DEVICE Codes absorb(Scores& scores, float scale, Output&) const {
    Codes coding;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto largest = this->template largest_of<Raw>(scores, row, scale);
      this->template aim<Raw>(coding, scores, row, scale, largest, Base::level_of(largest.value));
      coding.levels[row] = this->unless_spoilt(row, coding.levels[row]);
    }
    return coding;
  }

  /// Finds what the block's product counts for.
  WARPFIT_DEVICE void settle(const Codes& coding, Output& output) {
    this->template follow<true>(coding.levels, output);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float level = coding.levels[row];
      ptx::pin_register(level);  // Or the rises that `follow` found would be kept beside the levels.
      gains_[row] = ptx::exp2(this->rise(row, level) - Form::log2_top_weight);
    }
  }

  /// Adds the columns from `FirstColumn` on of the block's product. The footer's follow those of the output.
  template <int FirstColumn, int Columns>
  WARPFIT_DEVICE void add(tile::Accumulator<1, Columns>& part, float value_scale, Output& output) {
    if constexpr (FirstColumn + Columns > Config.value_size) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        this->sum_[row] = ptx::fma(part.at(row, Columns / 4 - 2), gains_[row], this->sum_[row]);
    }
    part.for_each([&](float sum, int row, int own) {
      const int column = FirstColumn / 4 + own;
      if (column < Output::lane_columns)
        output.at(row, column) = ptx::fma(sum, gains_[row] * value_scale, output.at(row, column));
    });
  }

 private:
  float gains_[2];
};

/// For 16 bits: a weight is relative to the row's reference, so products add up in the tensor cores.
/// For each block: `expect`, `receive`, `absorb`, and `count` for its weights.
template <ForwardConfig Config>
class RunningSoftmax : public CodedSoftmax<Config> {
  using Base = CodedSoftmax<Config>;
  using typename Base::Codes, typename Base::Form, typename Base::Output, typename Base::Scores;

 public:
  template <typename Terms>
  WARPFIT_DEVICE RunningSoftmax(float unit, Terms terms_of) : Base(unit, terms_of) {}

  /// Leaves the scores for the result to encode.
  template <bool Raw>
  WARPFIT_DEVICE Codes absorb(Scores& scores, float scale, Output& output) {
    const typename Base::Largest largest[2] = {this->template largest_of<Raw>(scores, 0, scale),
                                               this->template largest_of<Raw>(scores, 1, scale)};
    this->template follow<false>({largest[0].value, largest[1].value}, output);
    Codes coding;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      this->template aim<Raw>(coding, scores, row, scale, largest[row], this->reference_[row]);
      this->sum_[row] = this->unless_spoilt(row, this->sum_[row]);
    }
    return coding;
  }

  /// Adds the weights to their rows' sums: in pairs, and as a tree, whose few roundings average out over the blocks.
  template <int Depth>
  WARPFIT_DEVICE void count(const tile::Operand<1, Depth>& weights) {
    constexpr Element type = Config.element;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      uint32_t pairs[Depth / 8];
#pragma unroll
      for (int i = 0; i < Depth / 8; ++i) pairs[i] = weights.block(0, i / 2).word[i % 2 * 2 + row];
#pragma unroll
      for (int gap = 1; gap < Depth / 8; gap *= 2) {
#pragma unroll
        for (int i = 0; i + gap < Depth / 8; i += 2 * gap) pairs[i] = ptx::add_pairs<type>(pairs[i], pairs[i + gap]);
      }
      this->sum_[row] += tile::unpack<type>(pairs[0], 0) + tile::unpack<type>(pairs[0], 1);
    }
  }

  [[nodiscard]] WARPFIT_DEVICE RowWeights weights(int row, float shift) const {
    const auto [level, sum] = Base::weights(row, shift);
    return {level - Form::log2_top_weight / log2_e, sum};
  }
};

}  // namespace warpfit::attn
