#include "kernels/ptx/mma.cuh"

#include <algorithm>
#include <cmath>

#include "instructions/fragments.hpp"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/mma_narrow.cuh"
#include "machine/block.hpp"

namespace warpfit::emulator {
namespace {

struct Operands {
  Words<4> a;
  Words<4> b;  // Two words at most are used.
  float* sums;
};

void mma(const char* instruction, Element type, int depth, Operands mine) {
  Block& block = Block::current();
  block.collective(block.warp().team, instruction, mine, [&](Members<Operands> lanes) {
    float a[16 * 16];
    float b[16 * 8];
    float sums[16 * 8];
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int i = 0; i < 4; ++i) sums[sum_position(lane, i, 8)] = lanes[lane].sums[i];
    }
    for (int part = 0; part < parts_of(type); ++part) {
      for (int lane = 0; lane < warp_size; ++lane) {
        spread_left_operand(type, lanes[lane].a, part, lane, a);
        const __m256 right = widen(type, &lanes[lane].b, part);
        for (int i = 0; i < 4; ++i) b[(8 * (i / 2) + 2 * (lane % 4) + i % 2) * 8 + lane / 4] = right[i];
      }
      multiply_add(type, sums, a, b, 16, 8, depth);
    }
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int i = 0; i < 4; ++i) lanes[lane].sums[i] = sums[sum_position(lane, i, 8)];
    }
  });
}

void mma_in_halves(Element type, int depth, uint32_t* pairs, const Words<4>& a, const Words<4>& b) {
  float sums[4];
  for (int i = 0; i < 4; ++i) sums[i] = ptx::widen_float16(static_cast<uint16_t>(pairs[i / 2] >> 16 * (i % 2)));
  mma("mma_half_sums", type, depth, {a, b, sums});
  pairs[0] = ptx::pack_float16(sums[0], sums[1]);
  pairs[1] = ptx::pack_float16(sums[2], sums[3]);
}

uint32_t round_to_float8(float value) {
  if (std::isnan(value)) return 0x7f;
  const float magnitude = min(std::abs(value), 448.0F);
  const int exponent = max(std::ilogb(magnitude), -6);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 3 - exponent)));
  return (std::signbit(value) ? 0x80 : 0) | (8 * (exponent + 6) + steps);
}

}  // namespace

void require_fp8() {}

void mma_half_sums(Element type, uint32_t* sums, const Words<4>& a, uint32_t b0, uint32_t b1) {
  mma_in_halves(type, 16, sums, a, {{b0, b1}});
}

void mma_16x8x16(Element type, float* sums, const Words<4>& a, uint32_t b0, uint32_t b1) {
  mma("mma_16x8x16", type, 16, {a, {{b0, b1}}, sums});
}

void mma_16x8x8(float* sums, uint32_t a0, uint32_t a1, uint32_t b) {
  mma("mma_16x8x8", Element::float16, 8, {{{a0, a1}}, {{b}}, sums});
}

}  // namespace warpfit::emulator

namespace warpfit::ptx {

void mma_8x8x16(float* sums, uint32_t a, uint32_t b) {
  float rows[4] = {sums[0], sums[1]};
  emulator::mma("mma_8x8x16", Element::int8, 8, {{{a}}, {{b}}, rows});
  std::copy_n(rows, 2, sums);
}

void mma_half_sums_16x8x8(uint32_t* sums, uint32_t a0, uint32_t a1, uint32_t b) {
  emulator::mma_in_halves(Element::float16, 8, sums, {{a0, a1}}, {{b}});
}

uint32_t pack_float8(float a, float b, float c, float d) {
  using emulator::round_to_float8;
  return round_to_float8(a) | round_to_float8(b) << 8U | round_to_float8(c) << 16U | round_to_float8(d) << 24U;
}

uint32_t widen_float8(uint16_t pair) {
  const Words<4> chunk{{pair}};
  const auto byte = [&](int part) { return emulator::widen(Element::float8_e4m3, &chunk, part)[0]; };
  return pack_float16(byte(0), byte(1));
}

}  // namespace warpfit::ptx
