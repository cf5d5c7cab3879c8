// Probes of the 8-bit products and fp16 sums. tests/test_instructions_narrow.py says what each must give.
#pragma once

#include "kernels/ptx/mma_narrow.cuh"
#include "kernels/ptx/packed.cuh"
#include "probes/probe.cuh"

namespace warpfit::probes {

WARPFIT_DEVICE void float8_packing(const Arguments& arguments) {
  const int word = ptx::block_index() * 32 + ptx::thread_index();
  const auto at = [&](int i) { return arguments.read<float>(4 * word + i); };
  arguments.write(word, ptx::pack_float8(at(0), at(1), at(2), at(3)));
}

WARPFIT_DEVICE void float8_widening(const Arguments& arguments) {
  arguments.write(ptx::thread_index(), ptx::widen_float8(arguments.read<uint16_t>(ptx::thread_index())));
}

WARPFIT_DEVICE void clamped_fma(const Arguments& arguments) {
  const auto at = [&](int i) { return arguments.read<float>(3 * ptx::thread_index() + i); };
  arguments.write(ptx::thread_index(), ptx::to_bits(ptx::fma_clamped(at(0), at(1), at(2))));
}

WARPFIT_DEVICE void pair_arithmetic(const Arguments& arguments) {
  const auto at = [&](int i) { return arguments.read<uint32_t>(32 * i + ptx::thread_index()); };
  arguments.write(ptx::thread_index(), ptx::fma_pairs<Element::float16>(at(0), at(1), at(2)));
  arguments.write(32 + ptx::thread_index(), ptx::add_int16_pairs_from_zero(at(0), at(1)));
  arguments.write(64 + ptx::thread_index(), ptx::fma_pairs<Element::bfloat16>(at(3), at(4), at(5)));
}

/// A lane's input is a chunk each of a, b and the sums.
template <Element Type, bool Wide, bool HalfSums>
WARPFIT_DEVICE void narrow_product(const Arguments& arguments) {
  const int lane = ptx::thread_index();
  const auto a = arguments.read<Words<4>>(3 * lane);
  const auto b = arguments.read<Words<4>>(3 * lane + 1);
  if constexpr (HalfSums) {
    auto sums = arguments.read<Words<2>>(6 * lane + 4);
    if constexpr (Wide) {
      ptx::mma_half_sums<Type>(sums.word, a, b.word[0], b.word[1]);
    } else {
      ptx::mma_half_sums_16x8x8(sums.word, a.word[0], a.word[1], b.word[0]);
    }
    arguments.write(lane, sums);
  } else {
    float sums[4];
    for (int i = 0; i < 4; ++i) sums[i] = arguments.read<float>(12 * lane + 8 + i);
    if constexpr (Wide) {
      ptx::mma_16x8x32<Type>(sums, a, b.word[0], b.word[1]);
    } else {
      for (int half = 0; half < 2; ++half) ptx::mma_8x8x16(sums + 2 * half, a.word[half], b.word[0]);
    }
    arguments.write_row(lane, sums[0], sums[1], sums[2], sums[3]);
  }
}

}  // namespace warpfit::probes
