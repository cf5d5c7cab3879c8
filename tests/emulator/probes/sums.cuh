// Probes of bulk copies, and of sums in global memory.
#pragma once

#include "kernels/ptx/bulk.cuh"
#include "kernels/ptx/reduce.cuh"
#include "kernels/ptx/signal.cuh"
#include "probes/probe.cuh"

namespace warpfit::probes {

/// Gives the 512 bytes of shared memory in which a warp has stored its words, with lane l naming chunk 31 - l.
WARPFIT_DEVICE void matrix_store(const Arguments& arguments) {
  const int lane = ptx::thread_index();
  ptx::store_matrices(ptx::shared_base() + 16 * (31 - lane), arguments.read<Words<4>>(lane));
  ptx::sync_warp();
  arguments.write(lane, ptx::load_shared<4>(ptx::shared_base() + 16 * lane));
}

/// Each block adds its own 256 floats to the output's first row twice, and stores them in a row of its own.
WARPFIT_DEVICE void bulk_sum(const Arguments& arguments) {
  const SharedAddress barrier = ptx::shared_base() + 1024;
  make_barrier(barrier, 1);
  if (ptx::thread_index() != 0) return;
  ptx::barrier_arrive_expecting(barrier, 1024);
  ptx::copy_bulk(ptx::shared_base(), arguments.input + 256 * ptx::block_index(), 1024, barrier);
  ptx::barrier_wait(barrier, 0);
  ptx::add_bulk(reinterpret_cast<float*>(arguments.output), ptx::shared_base(), 1024);
  ptx::wait_bulk_reads();
  ptx::add_bulk(reinterpret_cast<float*>(arguments.output), ptx::shared_base(), 1024);
  ptx::store_bulk(arguments.output + 256 * (1 + ptx::block_index()), ptx::shared_base(), 1024);
  ptx::wait_bulk_writes();
}

/// The warps add their floats to output 1, from the last warp to the first. Output 0 counts them.
WARPFIT_DEVICE void ordered_sum(const Arguments& arguments) {
  if (ptx::thread_index() % warp_size != 0) return;
  const int turn = 3 - ptx::thread_index() / warp_size;
  auto* counter = reinterpret_cast<int*>(arguments.output);
  while (ptx::acquire_counter(counter) < turn) ptx::pause();
  ptx::add_global(reinterpret_cast<float*>(arguments.output) + 1, arguments.read<float>(turn));
  if (turn % 2 == 0) {
    ptx::release_counter(counter, turn + 1);
  } else {
    ptx::raise_counter(counter);
  }
}

}  // namespace warpfit::probes
