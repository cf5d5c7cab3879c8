// mma.sync: one warp adds a 16 x k by k x 8 product to a 16 x 8 accumulator.
//
// With g = lane / 4 and t = lane % 4, a lane's four sums are (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
// Word i of `a` holds columns 2t and 2t + 1 of the 8 x 8 block at row 8(i % 2), column 8(i / 2), in row g.
// Word i of `b` holds rows 8i + 2t and 8i + 2t + 1 of column g.
#pragma once

#include "kernels/base.hpp"

namespace warpfit::ptx {

/// Needs Feature::wide_mma, and for bf16 Feature::bfloat16. `sums` points to four registers.
template <Element Type>
WARPFIT_DEVICE void mma_16x8x16(float* sums, const Words<4>& a, uint32_t b0, uint32_t b1) {
#define WARPFIT_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
  if constexpr (Type == Element::float16) {
    WARPFIT_MMA("f16");
  } else {
    static_assert(Type == Element::bfloat16);
    WARPFIT_MMA("bf16");
  }
#undef WARPFIT_MMA
}

/// Turing's shape. For bf16 it needs Feature::bfloat16.
template <Element Type = Element::float16>
WARPFIT_DEVICE void mma_16x8x8(float* sums, uint32_t a0, uint32_t a1, uint32_t b) {
#define WARPFIT_MMA(type)                                                                                              \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                     \
      : "r"(a0), "r"(a1), "r"(b))
  if constexpr (Type == Element::float16) {
    WARPFIT_MMA("f16");
  } else {
    static_assert(Type == Element::bfloat16);
    WARPFIT_MMA("bf16");
  }
#undef WARPFIT_MMA
}

}  // namespace warpfit::ptx
