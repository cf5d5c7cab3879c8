// The emulator's version of kernels/ptx/mma.cuh.
#pragma once

#include "emulator/target.hpp"
#include "kernels/base.hpp"

namespace warpfit::emulator {

WARPFIT_NEEDS_SM_80 void mma_16x8x16(Element type, float* sums, const Words<4>& a, uint32_t b0, uint32_t b1);
void mma_16x8x8(float* sums, uint32_t a0, uint32_t a1, uint32_t b);

}  // namespace warpfit::emulator

namespace warpfit::ptx {

template <Element Type>
void mma_16x8x16(float* sums, const Words<4>& a, uint32_t b0, uint32_t b1) {
  static_assert(Type == Element::float16 || Type == Element::bfloat16);
  emulator::mma_16x8x16(Type, sums, a, b0, b1);
}

template <Element Type = Element::float16>
void mma_16x8x8(float* sums, uint32_t a0, uint32_t a1, uint32_t b) {
  if constexpr (Type == Element::float16) {
    emulator::mma_16x8x8(sums, a0, a1, b);
  } else {
    mma_16x8x16<Type>(sums, {{a0, a1}}, b, 0);
  }
}

}  // namespace warpfit::ptx
