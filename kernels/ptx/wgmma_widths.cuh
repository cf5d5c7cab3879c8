// The assembly text of wgmma for each width. An instruction lists every accumulator register by operand number, and
// only the preprocessor can build such a list in all supported versions of NVRTC. Use wgmma.cuh, not this.
#pragma once

#include "kernels/base.hpp"

namespace warpfit::ptx {

template <int Columns>
struct WgmmaWidth;

// clang-format off
#define WARPFIT_EIGHT_NAMES(a, b, c, d, e, f, g, h) \
  ", %" #a ", %" #b ", %" #c ", %" #d ", %" #e ", %" #f ", %" #g ", %" #h
#define WARPFIT_NAMES_8 "%0, %1, %2, %3"
#define WARPFIT_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WARPFIT_NAMES_32 WARPFIT_NAMES_16 WARPFIT_EIGHT_NAMES(8, 9, 10, 11, 12, 13, 14, 15)
#define WARPFIT_NAMES_48 WARPFIT_NAMES_32 WARPFIT_EIGHT_NAMES(16, 17, 18, 19, 20, 21, 22, 23)
#define WARPFIT_NAMES_64 WARPFIT_NAMES_48 WARPFIT_EIGHT_NAMES(24, 25, 26, 27, 28, 29, 30, 31)
#define WARPFIT_NAMES_80 WARPFIT_NAMES_64 WARPFIT_EIGHT_NAMES(32, 33, 34, 35, 36, 37, 38, 39)
#define WARPFIT_NAMES_96 WARPFIT_NAMES_80 WARPFIT_EIGHT_NAMES(40, 41, 42, 43, 44, 45, 46, 47)
#define WARPFIT_NAMES_112 WARPFIT_NAMES_96 WARPFIT_EIGHT_NAMES(48, 49, 50, 51, 52, 53, 54, 55)
#define WARPFIT_NAMES_128 WARPFIT_NAMES_112 WARPFIT_EIGHT_NAMES(56, 57, 58, 59, 60, 61, 62, 63)
#define WARPFIT_NAMES_144 WARPFIT_NAMES_128 WARPFIT_EIGHT_NAMES(64, 65, 66, 67, 68, 69, 70, 71)
#define WARPFIT_NAMES_160 WARPFIT_NAMES_144 WARPFIT_EIGHT_NAMES(72, 73, 74, 75, 76, 77, 78, 79)
#define WARPFIT_NAMES_176 WARPFIT_NAMES_160 WARPFIT_EIGHT_NAMES(80, 81, 82, 83, 84, 85, 86, 87)
#define WARPFIT_NAMES_192 WARPFIT_NAMES_176 WARPFIT_EIGHT_NAMES(88, 89, 90, 91, 92, 93, 94, 95)
#define WARPFIT_NAMES_208 WARPFIT_NAMES_192 WARPFIT_EIGHT_NAMES(96, 97, 98, 99, 100, 101, 102, 103)
#define WARPFIT_NAMES_224 WARPFIT_NAMES_208 WARPFIT_EIGHT_NAMES(104, 105, 106, 107, 108, 109, 110, 111)
#define WARPFIT_NAMES_240 WARPFIT_NAMES_224 WARPFIT_EIGHT_NAMES(112, 113, 114, 115, 116, 117, 118, 119)
#define WARPFIT_NAMES_256 WARPFIT_NAMES_240 WARPFIT_EIGHT_NAMES(120, 121, 122, 123, 124, 125, 126, 127)
#define WARPFIT_NAMES_40 WARPFIT_NAMES_32 ", %16, %17, %18, %19"
#define WARPFIT_NAMES_72 WARPFIT_NAMES_64 ", %32, %33, %34, %35"
#define WARPFIT_NAMES_104 WARPFIT_NAMES_96 ", %48, %49, %50, %51"
#define WARPFIT_NAMES_136 WARPFIT_NAMES_128 ", %64, %65, %66, %67"

#define WARPFIT_FLOAT(sum) "+f"(sum)
#define WARPFIT_INTEGER(sum) "+r"(reinterpret_cast<int&>(sum))
#define WARPFIT_FOUR_SUMS(as, i) as(sums[i]), as(sums[i + 1]), as(sums[i + 2]), as(sums[i + 3])
#define WARPFIT_EIGHT_SUMS(as, i) WARPFIT_FOUR_SUMS(as, i), WARPFIT_FOUR_SUMS(as, i + 4)
#define WARPFIT_SUMS_8(as) WARPFIT_FOUR_SUMS(as, 0)
#define WARPFIT_SUMS_16(as) WARPFIT_EIGHT_SUMS(as, 0)
#define WARPFIT_SUMS_32(as) WARPFIT_SUMS_16(as), WARPFIT_EIGHT_SUMS(as, 8)
#define WARPFIT_SUMS_48(as) WARPFIT_SUMS_32(as), WARPFIT_EIGHT_SUMS(as, 16)
#define WARPFIT_SUMS_64(as) WARPFIT_SUMS_48(as), WARPFIT_EIGHT_SUMS(as, 24)
#define WARPFIT_SUMS_80(as) WARPFIT_SUMS_64(as), WARPFIT_EIGHT_SUMS(as, 32)
#define WARPFIT_SUMS_96(as) WARPFIT_SUMS_80(as), WARPFIT_EIGHT_SUMS(as, 40)
#define WARPFIT_SUMS_112(as) WARPFIT_SUMS_96(as), WARPFIT_EIGHT_SUMS(as, 48)
#define WARPFIT_SUMS_128(as) WARPFIT_SUMS_112(as), WARPFIT_EIGHT_SUMS(as, 56)
#define WARPFIT_SUMS_144(as) WARPFIT_SUMS_128(as), WARPFIT_EIGHT_SUMS(as, 64)
#define WARPFIT_SUMS_160(as) WARPFIT_SUMS_144(as), WARPFIT_EIGHT_SUMS(as, 72)
#define WARPFIT_SUMS_176(as) WARPFIT_SUMS_160(as), WARPFIT_EIGHT_SUMS(as, 80)
#define WARPFIT_SUMS_192(as) WARPFIT_SUMS_176(as), WARPFIT_EIGHT_SUMS(as, 88)
#define WARPFIT_SUMS_208(as) WARPFIT_SUMS_192(as), WARPFIT_EIGHT_SUMS(as, 96)
#define WARPFIT_SUMS_224(as) WARPFIT_SUMS_208(as), WARPFIT_EIGHT_SUMS(as, 104)
#define WARPFIT_SUMS_240(as) WARPFIT_SUMS_224(as), WARPFIT_EIGHT_SUMS(as, 112)
#define WARPFIT_SUMS_256(as) WARPFIT_SUMS_240(as), WARPFIT_EIGHT_SUMS(as, 120)
#define WARPFIT_SUMS_40(as) WARPFIT_SUMS_32(as), WARPFIT_FOUR_SUMS(as, 16)
#define WARPFIT_SUMS_72(as) WARPFIT_SUMS_64(as), WARPFIT_FOUR_SUMS(as, 32)
#define WARPFIT_SUMS_104(as) WARPFIT_SUMS_96(as), WARPFIT_FOUR_SUMS(as, 48)
#define WARPFIT_SUMS_136(as) WARPFIT_SUMS_128(as), WARPFIT_FOUR_SUMS(as, 64)

// `keep` is the operand that says whether to add to the sums; `operands` is the text that follows them.
#define WARPFIT_WGMMA(n, types, as, keep, operands, ...) \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #keep ", 0;\n" \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" WARPFIT_NAMES_##n "}, " operands "; }" \
               : WARPFIT_SUMS_##n(as) : __VA_ARGS__)

// Only floating types take signs for their operands, and only 16-bit ones take transposes.
#define WARPFIT_WGMMA_TYPES(n, keep, operands, transposes, ...) \
  if constexpr (Type == Element::float16) \
    WARPFIT_WGMMA(n, "k16.f32.f16.f16", WARPFIT_FLOAT, keep, operands ", 1, 1, " transposes, __VA_ARGS__); \
  else if constexpr (Type == Element::bfloat16) \
    WARPFIT_WGMMA(n, "k16.f32.bf16.bf16", WARPFIT_FLOAT, keep, operands ", 1, 1, " transposes, __VA_ARGS__); \
  else if constexpr (Type == Element::float8_e4m3) \
    WARPFIT_WGMMA(n, "k32.f32.e4m3.e4m3", WARPFIT_FLOAT, keep, operands ", 1, 1", __VA_ARGS__); \
  else if constexpr (Type == Element::uint8) \
    WARPFIT_WGMMA(n, "k32.s32.u8.u8", WARPFIT_INTEGER, keep, operands, __VA_ARGS__); \
  else \
    WARPFIT_WGMMA(n, "k32.s32.s8.s8", WARPFIT_INTEGER, keep, operands, __VA_ARGS__)

// i0 to i6 are the operand numbers that follow the sums.
#define WARPFIT_WGMMA_WIDTH(n, i0, i1, i2, i3, i4, i5, i6) \
  template <> \
  struct WgmmaWidth<n> { \
    template <Element Type, int TransposeA, int TransposeB> \
    static WARPFIT_DEVICE void start(float (&sums)[n / 2], uint64_t a, uint64_t b, int accumulate) { \
      WARPFIT_WGMMA_TYPES(n, i0, "%" #i1 ", %" #i2 ", keep", "%" #i3 ", %" #i4, \
                          "r"(accumulate), "l"(a), "l"(b), "n"(TransposeA), "n"(TransposeB)); \
    } \
    template <Element Type, int TransposeB> \
    static WARPFIT_DEVICE void start(float (&sums)[n / 2], const Words<4>& a, uint64_t b, int accumulate) { \
      WARPFIT_WGMMA_TYPES(n, i0, "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", keep", "%" #i6, \
                          "r"(accumulate), "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b), \
                          "n"(TransposeB)); \
    } \
  };

WARPFIT_WGMMA_WIDTH(16, 8, 9, 10, 11, 12, 13, 14)
WARPFIT_WGMMA_WIDTH(32, 16, 17, 18, 19, 20, 21, 22)
WARPFIT_WGMMA_WIDTH(48, 24, 25, 26, 27, 28, 29, 30)
WARPFIT_WGMMA_WIDTH(64, 32, 33, 34, 35, 36, 37, 38)
WARPFIT_WGMMA_WIDTH(80, 40, 41, 42, 43, 44, 45, 46)
WARPFIT_WGMMA_WIDTH(96, 48, 49, 50, 51, 52, 53, 54)
WARPFIT_WGMMA_WIDTH(112, 56, 57, 58, 59, 60, 61, 62)
WARPFIT_WGMMA_WIDTH(128, 64, 65, 66, 67, 68, 69, 70)
WARPFIT_WGMMA_WIDTH(144, 72, 73, 74, 75, 76, 77, 78)
WARPFIT_WGMMA_WIDTH(160, 80, 81, 82, 83, 84, 85, 86)
WARPFIT_WGMMA_WIDTH(176, 88, 89, 90, 91, 92, 93, 94)
WARPFIT_WGMMA_WIDTH(192, 96, 97, 98, 99, 100, 101, 102)
WARPFIT_WGMMA_WIDTH(208, 104, 105, 106, 107, 108, 109, 110)
WARPFIT_WGMMA_WIDTH(224, 112, 113, 114, 115, 116, 117, 118)
WARPFIT_WGMMA_WIDTH(240, 120, 121, 122, 123, 124, 125, 126)
WARPFIT_WGMMA_WIDTH(256, 128, 129, 130, 131, 132, 133, 134)
WARPFIT_WGMMA_WIDTH(8, 4, 5, 6, 7, 8, 9, 10)
WARPFIT_WGMMA_WIDTH(40, 20, 21, 22, 23, 24, 25, 26)
WARPFIT_WGMMA_WIDTH(72, 36, 37, 38, 39, 40, 41, 42)
WARPFIT_WGMMA_WIDTH(104, 52, 53, 54, 55, 56, 57, 58)
WARPFIT_WGMMA_WIDTH(136, 68, 69, 70, 71, 72, 73, 74)
// clang-format on

}  // namespace warpfit::ptx
