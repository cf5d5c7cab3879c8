// The optional instructions of a GPU. Planners and kernels ask for these, never for an architecture's number.
#pragma once

#include "kernels/base.hpp"

namespace warpfit {

enum class Feature : uint32_t {
  async_copy = 1U << 0U,      // cp.async
  wide_mma = 1U << 1U,        // mma.sync m16n8k16; without it, m16n8k8
  bfloat16 = 1U << 2U,        // bf16 in mma.sync and in conversions
  fp8_mma = 1U << 3U,         // FP8 in mma.sync, at full rate
  tensor_copy = 1U << 4U,     // TMA and its barriers
  warpgroup_mma = 1U << 5U,   // wgmma and setmaxnreg
  fp8_conversion = 1U << 6U,  // Between e4m3 and wider types
  half_sums = 1U << 7U,       // mma.sync into fp16 sums, at twice the rate of fp32 ones on GeForce cards
  fp8_half_sums = 1U << 8U,   // The same with FP8 operands
};

struct Features {
  uint32_t bits = 0;

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool has(Feature feature) const {
    return (bits & static_cast<uint32_t>(feature)) != 0;
  }
};

#ifdef __CUDACC_VER_MAJOR__
/// Whether an older release of CUDA compiles this kernel. It is only for working around faults of its compiler.
template <int Major, int Minor>
inline constexpr bool compiler_precedes = 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ < 100 * Major + Minor;
#else
template <int Major, int Minor>
inline constexpr bool compiler_precedes = false;
#endif

#ifdef WARPFIT_FEATURES
/// Whether the GPU being compiled for has a feature. The runtime defines WARPFIT_FEATURES ahead of each kernel.
template <Feature Wanted>
inline constexpr bool target_has = (WARPFIT_FEATURES & static_cast<uint32_t>(Wanted)) != 0;
#endif

}  // namespace warpfit
