// The tensor memory accelerator, and the barriers in shared memory (mbarrier) that its copies report to.
// All of it needs Feature::tensor_copy.
#pragma once

#include "kernels/base.hpp"

namespace warpfit::ptx {

/// A barrier takes 8 bytes. A phase ends when `arrivals` threads have arrived and all expected bytes have landed.
WARPFIT_DEVICE void barrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

WARPFIT_DEVICE void barrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Arrives, and makes the phase also wait for copies of `bytes` bytes.
WARPFIT_DEVICE void barrier_arrive_expecting(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// Waits until the phase with this parity has ended. On a new barrier, parity 1 counts as ended.
WARPFIT_DEVICE void barrier_wait(SharedAddress barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// Makes this thread's writes to shared memory, new barriers included, visible to TMA and wgmma.
WARPFIT_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// `map` must be a kernel argument.
WARPFIT_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Starts to bring a box into L2. It reads no value, so it need not wait for the kernel ahead.
WARPFIT_DEVICE void prefetch_box(const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}

/// Starts copying the map's box at these coordinates, innermost first. What lies outside the tensor arrives as zeros.
WARPFIT_DEVICE void copy_box(SharedAddress to, const TensorMap& map, const int (&at)[5], SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

/// The same for a box that nobody will read again, which L2 should be the first to evict.
WARPFIT_DEVICE void stream_box(SharedAddress to, const TensorMap& map, const int (&at)[5], SharedAddress barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], policy; }" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

/// Starts copying a box the other way, to end like `store_bulk`. No coordinate is negative, and what lies outside the
/// tensor is dropped.
WARPFIT_DEVICE void store_box(const TensorMap& map, const int (&at)[5], SharedAddress from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
               "r"(from), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

}  // namespace warpfit::ptx
