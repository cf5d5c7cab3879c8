// The emulator's version of kernels/ptx/packed.cuh.
#pragma once

#include "kernels/ptx/math.cuh"

namespace warpfit::ptx {

inline uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
  for (uint32_t shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xffU) * (b >> shift & 0xffU);
  return sum;
}

inline uint32_t dot_halves(uint32_t a, uint32_t b, uint32_t sum) {
  return sum + (a & 0xffffU) * (b & 0xffU) + (a >> 16U) * (b >> 8U & 0xffU);
}

inline uint32_t max_halves(uint32_t a, uint32_t b) {
  return warpfit::max(a & 0xffff0000U, b & 0xffff0000U) | warpfit::max(a & 0xffffU, b & 0xffffU);
}

/// A float has more than twice their bits, so rounding twice gives the same sum.
template <Element Type>
uint32_t add_pairs(uint32_t a, uint32_t b) {
  const auto sum = [&](uint32_t shift) {
    if (Type == Element::bfloat16) return from_bits(a >> shift << 16U) + from_bits(b >> shift << 16U);
    return widen_float16(static_cast<uint16_t>(a >> shift)) + widen_float16(static_cast<uint16_t>(b >> shift));
  };
  if constexpr (Type == Element::bfloat16) {
    return pack_bfloat16(sum(0), sum(16));
  } else {
    return pack_float16(sum(0), sum(16));
  }
}

/// The sum is rounded to float32 first, which differs only next to a tie.
template <Element Type>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](uint32_t shift) {
    const auto of = [&](uint32_t pair) {
      return Type == Element::bfloat16 ? from_bits(pair >> shift << 16U) : widen_float16(pair >> shift);
    };
    return fma(of(a), of(b), of(c));
  };
  if constexpr (Type == Element::bfloat16) {
    return pack_bfloat16(half(0), half(16));
  } else {
    return pack_float16(half(0), half(16));
  }
}

WARPFIT_NEEDS_SM_90 inline uint32_t add_int16_pairs_from_zero(uint32_t a, uint32_t b) {
  const auto half = [&](uint32_t shift) {
    return static_cast<uint32_t>(warpfit::max<int>(static_cast<std::int16_t>((a >> shift) + (b >> shift)), 0));
  };
  return half(0) | half(16) << 16U;
}

}  // namespace warpfit::ptx
