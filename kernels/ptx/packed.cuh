// Arithmetic on the narrow numbers that a word holds.
#pragma once

#include "kernels/base.hpp"

namespace warpfit::ptx {

/// dp4a: `sum` plus the products of the four unsigned bytes of `a` with those of `b`.
WARPFIT_DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

/// dp2a: `sum` plus the products of the two unsigned halves of `a` with the two low bytes of `b`.
WARPFIT_DEVICE uint32_t dot_halves(uint32_t a, uint32_t b, uint32_t sum) {
  asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

/// The larger of each two unsigned halves.
WARPFIT_DEVICE uint32_t max_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

/// Adds two pairs of 16-bit numbers, rounding to nearest even. For bf16 it needs Feature::bfloat16.
template <Element Type>
WARPFIT_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  if constexpr (Type == Element::float16) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    static_assert(Type == Element::bfloat16);
    asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(0x3f803f80U));  // Only Hopper has a plain addition.
  }
  return a;
}

/// a b + c on pairs of 16-bit numbers, rounded to nearest even. For bf16 it needs Feature::bfloat16.
template <Element Type>
WARPFIT_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (Type == Element::float16) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  } else {
    static_assert(Type == Element::bfloat16);
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  }
  return c;
}

/// max(a + b, 0) on pairs of int16, in one instruction. Needs sm_90.
WARPFIT_DEVICE uint32_t add_int16_pairs_from_zero(uint32_t a, uint32_t b) {
  asm("add.s16x2 %0, %0, %1; max.s16x2 %0, %0, %2;" : "+r"(a) : "r"(b), "r"(0));
  return a;
}

}  // namespace warpfit::ptx
