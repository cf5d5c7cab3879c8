// Moving whole runs of bytes between shared and global memory, with no tensor map. Addresses and sizes are multiples
// of 16. All of it needs Feature::tensor_copy.
#pragma once

#include "kernels/base.hpp"

namespace warpfit::ptx {

/// stmatrix: the reverse of `load_matrices<false>`.
WARPFIT_DEVICE void store_matrices(SharedAddress row, const Words<4>& from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from.word[0]),
               "r"(from.word[1]), "r"(from.word[2]), "r"(from.word[3])
               : "memory");
}

/// Starts a copy that reports to a barrier, as `copy_box` does.
WARPFIT_DEVICE void copy_bulk(SharedAddress to, const void* from, int bytes, SharedAddress barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

/// Starts adding floats to global memory, each atomically.
WARPFIT_DEVICE void add_bulk(float* to, SharedAddress from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// The same, but replacing what was there.
WARPFIT_DEVICE void store_bulk(void* to, SharedAddress from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Waits until this thread's `add_bulk`, `store_bulk` and `store_box` calls have read shared memory.
WARPFIT_DEVICE void wait_bulk_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/// Waits until they have also changed global memory.
WARPFIT_DEVICE void wait_bulk_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace warpfit::ptx
