// wgmma: four warps start a 64 x 16 by 16 x Columns product, which runs while they go on. Warp w holds rows 16w to
// 16w + 15, laid out for each 8 columns as in mma.cuh. All of it needs Feature::warpgroup_mma.
//
// 8-bit types sum 32 elements, laid out as in mma_narrow.cuh, and cannot be transposed. With e4m3, the sums keep only
// about 13 bits of mantissa.
#pragma once

#include "kernels/base.hpp"
#include "kernels/ptx/wgmma_widths.cuh"

namespace warpfit::ptx {

/// Starts sums = a b, or sums += a b. `a` and `b` are matrix descriptors. An operand that is not transposed has its
/// 16 summed elements next to each other in shared memory. `Columns` is a multiple of 16 up to 256, or 8, 40, 72, 104
/// or 136.
template <Element Type, int Columns, bool TransposeA, bool TransposeB>
WARPFIT_DEVICE void wgmma(float (&sums)[Columns / 2], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(bytes_of(Type) == 2 || !(TransposeA || TransposeB));
  WgmmaWidth<Columns>::template start<Type, TransposeA, TransposeB>(sums, a, b, accumulate);
}

/// The same with `a` in registers, which must not change until the product has finished.
template <Element Type, int Columns, bool TransposeB>
WARPFIT_DEVICE void wgmma(float (&sums)[Columns / 2], const Words<4>& a, uint64_t b, bool accumulate) {
  static_assert(bytes_of(Type) == 2 || !TransposeB);
  WgmmaWidth<Columns>::template start<Type, TransposeB>(sums, a, b, accumulate);
}

/// Must stand between other accesses to a product's registers and its start.
WARPFIT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a group of products.
WARPFIT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most the `Pending` newest groups are unfinished.
template <int Pending>
WARPFIT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

}  // namespace warpfit::ptx
