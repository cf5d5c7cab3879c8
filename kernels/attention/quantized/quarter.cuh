// Turns a query or a key into int8. The four lanes of a quad share it.
#pragma once

#include "kernels/attention/quantized/magnitude.cuh"

namespace warpfit::attn {

/// Calls visit(i, column) for the chunks of a token that this lane of its quad takes.
template <int Columns, typename Visit>
WARPFIT_DEVICE void for_own_chunks(Visit visit) {
#pragma unroll
  for (int i = 0; i < Columns / 32; ++i) visit(i, 32 * i + (tile::lane_index() & 3) * 8);
}

WARPFIT_DEVICE void load_floats(float (&to)[8], const float* from) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto words = ptx::load_global<Words<4>>(from + 4 * half);
#pragma unroll
    for (int i = 0; i < 4; ++i) to[4 * half + i] = ptx::from_bits(words.word[i]);
  }
}

/// A lane's quarter of a token.
template <int HeadSize>
struct Quarter {
  static constexpr int size = HeadSize / 4;
  /// The order of `rotate`'s matrix, by which it multiplies a product of q and k.
  static constexpr int order = size & -size;

  float values[size];

  /// A Hadamard transform, which spreads a channel of outliers over many. Fixed random signs keep it from gathering
  /// up a token whose channels are all alike.
  WARPFIT_DEVICE void rotate() {
    constexpr uint64_t signs = 0x6c4b9a35d2e871b4;
#pragma unroll
    for (int i = 0; i < size; ++i) values[i] = (signs >> i & 1U) != 0 ? -values[i] : values[i];
#pragma unroll
    for (int step = 1; step < order; step *= 2) {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        if ((i & step) != 0) continue;
        const float other = values[i + step];
        values[i + step] = values[i] - other;
        values[i] += other;
      }
    }
  }

  /// Calls store(i, column, bytes) for the lane's chunks as int8, with `largest` as 127.
  template <typename Store>
  WARPFIT_DEVICE void round(float largest, bool clamps, Store store) const {
    const float factor = 127.0F * ptx::reciprocal(largest);
    const auto rounded = [&](int i) {
      const float value = clamps ? clamp(values[i], -largest, largest) : values[i];
      return ptx::to_bits(ptx::fma(value, factor, integer_zero));
    };
    const auto pair = [&](int i) { return ptx::permute_bytes(rounded(i), rounded(i + 1), 0x40); };
    const auto word = [&](int i) { return ptx::permute_bytes(pair(i), pair(i + 2), 0x5410); };
    for_own_chunks<HeadSize>([&](int i, int column) { store(i, column, Words<2>{{word(8 * i), word(8 * i + 4)}}); });
  }

  /// Rotates and rounds a query. Without the keys' `centre` its shift is zero. All lanes of the warp call.
  template <typename Store>
  WARPFIT_DEVICE QueryTerms quantize_query(const float* centre, Store store) {
    float shift = 0.0F;
    if (centre != nullptr) {
      for_own_chunks<HeadSize>([&](int i, int column) {
        float middle[8];
        load_floats(middle, centre + column);
#pragma unroll
        for (int j = 0; j < 8; ++j) shift = ptx::fma(values[8 * i + j], middle[j], shift);
      });
      shift = tile::row_sum(shift);
    }
    rotate();
    Magnitude magnitude;
    magnitude.include(values, Rank::shown);
    magnitude.share<4>();
    round(magnitude.value(), false, store);
    return {magnitude.value() * (1.0F / 127.0F / order), shift};
  }
};

}  // namespace warpfit::attn
