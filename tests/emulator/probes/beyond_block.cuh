// Probes of clusters, of the order of launches, and of flags between GPUs.
#pragma once

#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/launch_order.cuh"
#include "kernels/ptx/signal.cuh"
#include "probes/probe.cuh"

namespace warpfit::probes {

/// Each block of a cluster of two sends its box of 1 KiB to both, once the other has said that it may.
WARPFIT_DEVICE void cluster_exchange(const Arguments& arguments) {
  const int thread = ptx::thread_index();
  const int member = ptx::block_index() % 2;
  const SharedAddress full = ptx::shared_base() + 2048;
  const SharedAddress empty = full + 8;
  if (thread == 0) {
    ptx::barrier_init(full, 1);
    ptx::barrier_init(empty, 1);
    ptx::fence_async_proxy();
  }
  ptx::sync_cluster();
  if (thread == 0) {
    ptx::barrier_arrive_in(1 - member, empty);
    ptx::barrier_wait(empty, 0);
    ptx::barrier_arrive_expecting(full, 2048);
    ptx::fence_async_global();
    ptx::multicast_box(ptx::shared_base() + 1024 * member, arguments.map, {0, 8 * ptx::block_index(), 0, 0, 0}, full,
                       2);
  }
  ptx::barrier_wait(full, 0);
  ptx::store_streaming(reinterpret_cast<Words<4>*>(arguments.output) + 128 * ptx::block_index() + thread,
                       ptx::load_shared<4>(ptx::shared_base() + 16 * thread));
  ptx::sync_cluster();
}

WARPFIT_DEVICE void copy_in_turn(const Arguments& arguments) {
  ptx::prefetch_global(arguments.input, 4 * warp_size);
  ptx::await_kernel_ahead();
  ptx::admit_kernel_behind();
  arguments.write(ptx::thread_index(), ptx::peek(reinterpret_cast<const int*>(arguments.input) + ptx::thread_index()));
}

/// The second warp writes a number after some microseconds, and the first waits for it. Gives the flag, the number,
/// its copy, and what the flag was before the first warp changed it.
WARPFIT_DEVICE void flag_hand_over(const Arguments& arguments) {
  auto* words = reinterpret_cast<uint64_t*>(arguments.output);
  if (ptx::thread_index() == warp_size) {
    for (const uint64_t start = ptx::nanoseconds(); ptx::nanoseconds() - start < 5000;) ptx::pause();
    arguments.write(1, arguments.read<uint64_t>(0));
    ptx::fence_system();
    ptx::store_release(words, 1);
  } else if (ptx::thread_index() == 0) {
    while (ptx::load_acquire(words) == 0) ptx::pause();
    arguments.write(2, ptx::load_global<uint64_t>(words + 1));
    arguments.write(3, ptx::exchange(words, 2));
  }
}

/// The same with a word that is its own flag.
WARPFIT_DEVICE void word_hand_over(const Arguments& arguments) {
  auto* word = reinterpret_cast<uint64_t*>(arguments.output);
  if (ptx::thread_index() == warp_size) {
    ptx::store_relaxed(word, arguments.read<uint64_t>(0));
  } else if (ptx::thread_index() == 0) {
    while (ptx::load_relaxed(word) == 0) ptx::pause();
    arguments.write(1, ptx::exchange_relaxed(word, 2));
  }
}

}  // namespace warpfit::probes
