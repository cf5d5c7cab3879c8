// Weights that come straight from their scores, with no exponential and no conversion.
//
// The bits of a positive float, read as an integer, are close to a multiple of its logarithm. So a weight's bits, its
// code, can be a linear function of its score. Rows are normalised by the sums of the very weights that were used.
//
// One FMA makes a code, in float32's subnormal range, where a number's bits are its value as an integer. Products of
// int8 arrive there too, lifted by a bias. Saturation takes whatever is too small, hidden or NaN to a code of zero.
#pragma once

#include "kernels/ptx/mma_narrow.cuh"
#include "kernels/ptx/packed.cuh"
#include "kernels/ptx/thread.cuh"
#include "kernels/tile/fragment.cuh"

namespace warpfit::attn {

/// `octave` is what doubling a weight adds to the FMA's result, and `top` is that result for a score at its row's
/// level. There the straight line errs as much as it does on average, so that weight is right in proportion to the
/// rest. `headroom` is how many octaves a score may lie above its row's reference.
///
/// In 16 bits, the code is the second and third byte of the result. A weight is the sum of two codes that are half an
/// octave apart, so that their errors have opposite phases. It errs by 0.45% rms in fp16, and by 0.5% in bf16.
template <Element Type>
struct Code {
  static constexpr bool is_float16 = Type == Element::float16;
  static constexpr float octave = is_float16 ? 0x40000p-149F : 0x8000p-149F;
  static constexpr float top = is_float16 ? 0x546080p-149F : 0x428c80p-149F;  // 70, and a half for rounding.
  static constexpr float log2_top_weight = 7.151017F;
  static constexpr float headroom = is_float16 ? 4.0F : 8.0F;  // A sum of 24 weights must fit the type.

  template <typename Codes>
  static WARPFIT_DEVICE uint32_t word(int index, Codes code) {
    constexpr uint32_t half_an_octave_down = is_float16 ? 0xfe00fe00 : 0xffc0ffc0;
    constexpr uint32_t root_of_two = is_float16 ? 0x3da83da8 : 0x3fb53fb5;
    const uint32_t pair = ptx::permute_bytes(code(2 * index), code(2 * index + 1), 0x6521);
    return ptx::fma_pairs<Type>(ptx::add_int16_pairs_from_zero(pair, half_an_octave_down), root_of_two, pair);
  }
};

/// The code is the second byte of the result. It errs by 3.1% rms, where true rounding to e4m3 errs by 2.7%.
template <>
struct Code<Element::float8_e4m3> {
  static constexpr float octave = 0x800p-149F;
  static constexpr float top = 0x7680p-149F;  // 224, and a half for rounding.
  static constexpr float log2_top_weight = 7.8073549F;
  static constexpr float headroom = 8.0F;

  /// In the order of `tile::narrow`. A multiplication joins the pairs, since maxima and permutations share a pipe and
  /// keep it busy. ptxas would make a shift of a factor that it knew.
  template <typename Codes>
  static WARPFIT_DEVICE uint32_t word(int index, Codes code) {
    const uint32_t two_bytes_up = 0x10000 + (static_cast<uint32_t>(ptx::block_count()) >> 30U);
    const int first = index / 2 * 8 + index % 2 * 2;
    const auto pair = [&](int i) { return ptx::permute_bytes(code(i), code(i + 1), 0x3351); };
    return pair(first + 4) * two_bytes_up + pair(first);
  }
};

/// How the scores of one block become weights.
template <Element Type>
struct Coding {
  float slopes[2];
  float offsets[2];
  float levels[2];  // The scores that get the top weight.

  /// The weights for the steps of the product from `first_step` on.
  template <int Depth, int Keys>
  WARPFIT_DEVICE void encode(tile::Operand<1, Depth>& weights, const tile::Accumulator<1, Keys>& scores,
                             int first_step) const {
    const auto code = [&](int i) {
      return ptx::to_bits(ptx::fma_clamped(scores.sums[0][i], slopes[i / 2 % 2], offsets[i / 2 % 2]));
    };
#pragma unroll
    for (int word = 0; word < Depth / 4; ++word) {
      weights.blocks[0][word / 4].word[word % 4] = Code<Type>::word(4 * first_step + word, code);
    }
  }
};

}  // namespace warpfit::attn
