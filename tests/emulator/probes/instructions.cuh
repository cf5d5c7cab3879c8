// Between them, these probes use every wrapper in kernels/ptx/. tests/test_instructions.py says what each must give.
#pragma once

#include "kernels/ptx/bulk.cuh"
#include "probes/probe.cuh"

namespace warpfit::probes {

WARPFIT_DEVICE int grid_thread(int threads) { return ptx::block_index() * threads + ptx::thread_index(); }

WARPFIT_DEVICE void bit_operations(const Arguments& arguments) {
  const int row = grid_thread(32);
  const uint32_t a = arguments.read(3 * row);
  const uint32_t b = arguments.read(3 * row + 1);
  const uint32_t selector = arguments.read(3 * row + 2);
  arguments.write_row(row, ptx::leading_zeros(a), ptx::permute_bytes(a, b, selector & 0x7777U));
}

WARPFIT_DEVICE void exact_arithmetic(const Arguments& arguments) {
  const int row = grid_thread(32);
  const float a = ptx::from_bits(arguments.read(3 * row));
  const auto b = arguments.read<float>(3 * row + 1);
  const auto c = arguments.read<float>(3 * row + 2);
  arguments.write_row(row, ptx::to_bits(ptx::abs(a)), ptx::max(a, b), ptx::fma(a, b, c));
}

WARPFIT_DEVICE void approximations(const Arguments& arguments) {
  const int row = grid_thread(32);
  const auto value = arguments.read<float>(row);
  const float results[] = {ptx::exp2(value), ptx::log2(value), ptx::reciprocal(value), ptx::tanh(value)};
  arguments.write(row, results[arguments.settings[0]]);
}

WARPFIT_DEVICE void widening(const Arguments& arguments) {
  arguments.write(grid_thread(32), ptx::widen_float16(arguments.read<uint16_t>(grid_thread(32))));
}

template <Element Type>
WARPFIT_DEVICE void packing(const Arguments& arguments) {
  const int pair = grid_thread(32);
  const auto low = arguments.read<float>(2 * pair);
  const auto high = arguments.read<float>(2 * pair + 1);
  if constexpr (Type == Element::float16) {
    arguments.write(pair, ptx::pack_float16(low, high));
  } else {
    arguments.write(pair, ptx::pack_bfloat16(low, high));
  }
}

WARPFIT_DEVICE void places(const Arguments& arguments) {
  arguments.write_row(grid_thread(48), ptx::thread_index(), ptx::block_index(), ptx::block_count(),
                      ptx::shared_base() % 1024);
}

WARPFIT_DEVICE void lane_exchanges(const Arguments& arguments) {
  const int thread = ptx::thread_index();
  const auto value = arguments.read<int>(thread);
  const int chosen = ptx::shuffle(value, value);
  const int opposite = ptx::shuffle_xor(value, 21);
  const uint32_t odd = ptx::ballot(value % 2 == 1);
  const bool large = ptx::any_lane(value >= 100);
  arguments.write_row(thread, chosen, opposite, odd, large ? 1 : 0);
}

WARPFIT_DEVICE void election(const Arguments& arguments) {
  arguments.write(ptx::thread_index(), ptx::elect_one() ? 1 : 0);
}

/// Every thread draws a ticket, and marks the place that it names.
WARPFIT_DEVICE void tickets(const Arguments& arguments) {
  const int ticket = ptx::atomic_add(reinterpret_cast<int*>(arguments.output), 2);
  arguments.write(1 + ticket / 2, ticket);
}

/// Of 96 threads the last warp leaves at once. The others reverse 64 chunks, and then each warp's first words.
WARPFIT_DEVICE void shared_exchanges(const Arguments& arguments) {
  const int thread = ptx::thread_index();
  if (thread >= 64) return;
  const SharedAddress words = ptx::shared_base() + 1024;
  stage_input(arguments, 64, 64);
  ptx::sync_block();
  const SharedAddress reversed = ptx::shared_base() + 16 * (63 - thread);
  ptx::store_shared(reversed + 8, ptx::load_shared<2>(reversed + 8));
  Words<4> chunk = ptx::load_shared<4>(reversed);
  ptx::store_shared(words + 4 * thread, Words<1>{{chunk.word[0]}});
  ptx::sync_warp();
  chunk.word[0] = ptx::load_shared<1>(words + 4 * (thread ^ 31)).word[0];
  arguments.write(thread, chunk);
}

/// Warp 1 hands four rows to warp 0 through one buffer. Barrier 1 says that it is full, and 15 that it is empty.
WARPFIT_DEVICE void named_barriers(const Arguments& arguments) {
  const int lane = ptx::thread_index() % 32;
  const SharedAddress slot = ptx::shared_base() + 4 * lane;
  for (int row = 0; row < 4; ++row) {
    if (ptx::thread_index() < 32) {
      ptx::arrive_named(15, 64);
      ptx::sync_named(1, 64);
      arguments.write(32 * row + lane, ptx::load_shared<1>(slot));
    } else {
      ptx::sync_named(15, 64);
      ptx::store_shared(slot, arguments.read<Words<1>>(32 * row + lane));
      ptx::arrive_named(1, 64);
    }
  }
}

/// The same through two mbarriers, over both parities.
WARPFIT_DEVICE void phase_barriers(const Arguments& arguments) {
  const int lane = ptx::thread_index() % 32;
  const SharedAddress slot = ptx::shared_base() + 4 * lane;
  const SharedAddress full = ptx::shared_base() + 128;
  const SharedAddress empty = full + 8;
  make_barrier(full, 32);
  make_barrier(empty, 32);
  for (int row = 0; row < 4; ++row) {
    if (ptx::thread_index() < 32) {
      ptx::barrier_wait(full, row % 2);
      arguments.write(32 * row + lane, ptx::load_shared<1>(slot));
      ptx::barrier_arrive(empty);
    } else {
      ptx::barrier_wait(empty, 1 - row % 2);
      ptx::store_shared(slot, arguments.read<Words<1>>(32 * row + lane));
      ptx::barrier_arrive(full);
    }
  }
}

/// Three warpgroups start with 168 registers a thread.
template <int Kept, int Grown>
WARPFIT_DEVICE void register_handover(const Arguments& arguments) {
  const int thread = ptx::thread_index();
  if (thread < warpgroup_size) {
    ptx::shrink_registers<Kept>();
    arguments.write(thread, Kept);
  } else {
    ptx::grow_registers<Grown>();
    arguments.write(thread, Grown);
  }
}

/// Copies two groups over other data, with zeros for every third lane, and reads each once it has been waited for.
WARPFIT_DEVICE void async_copies(const Arguments& arguments) {
  const int lane = ptx::thread_index();
  const SharedAddress own = ptx::shared_base() + 16 * lane;
  stage_input(arguments, 64, 32);
  ptx::sync_warp();
  for (int group = 0; group < 2; ++group) {
    ptx::copy_async(own + 512 * group, arguments.input + 4 * (63 - 32 * group - lane), lane % 3 != 0);
    ptx::commit_copies();
  }
  ptx::wait_copies<1>();
  arguments.write(lane, ptx::load_shared<4>(own));
  ptx::wait_copies<0>();
  arguments.write(32 + lane, ptx::load_shared<4>(own + 512));
}

/// Lane l names row 5l % 32 of the input.
template <bool Transposed>
WARPFIT_DEVICE void matrix_loads(const Arguments& arguments) {
  const int lane = ptx::thread_index();
  stage_input(arguments, 32, 32);
  ptx::sync_warp();
  arguments.write(lane, ptx::load_matrices<Transposed>(ptx::shared_base() + 16 * (5 * lane % 32)));
}

/// A lane's input is a chunk each of a, b and the sums.
template <Element Type, int Depth>
WARPFIT_DEVICE void warp_product(const Arguments& arguments) {
  const int lane = ptx::thread_index();
  const auto a = arguments.read<Words<4>>(3 * lane);
  const auto b = arguments.read<Words<4>>(3 * lane + 1);
  float sums[4];
  for (int i = 0; i < 4; ++i) sums[i] = arguments.read<float>(12 * lane + 8 + i);
  if constexpr (Depth == 16) {
    ptx::mma_16x8x16<Type>(sums, a, b.word[0], b.word[1]);
  } else {
    ptx::mma_16x8x8<Type>(sums, a.word[0], a.word[1], b.word[0]);
  }
  arguments.write_row(lane, sums[0], sums[1], sums[2], sums[3]);
}

/// Settings: the box's five coordinates, its bytes, and its offset in shared memory. Gives the first 8 KiB there.
template <bool Streams = false>
WARPFIT_DEVICE void box_copy(const Arguments& arguments) {
  constexpr int chunks = 512;
  const int* settings = arguments.settings;
  const SharedAddress barrier = ptx::shared_base() + 16 * chunks;
  for (int chunk = ptx::thread_index(); chunk < chunks; chunk += 32) {
    ptx::store_shared(ptx::shared_base() + 16 * chunk, Words<4>{{~0U, ~0U, ~0U, ~0U}});
  }
  ptx::fence_async_proxy();
  make_barrier(barrier, 1);
  if (ptx::elect_one()) {
    const int at[5] = {settings[0], settings[1], settings[2], settings[3], settings[4]};
    ptx::prefetch_tensor_map(arguments.map);
    ptx::barrier_arrive_expecting(barrier, settings[5]);
    if constexpr (Streams) {
      ptx::prefetch_box(arguments.map, at);
      ptx::stream_box(ptx::shared_base() + settings[6], arguments.map, at, barrier);
    } else {
      ptx::copy_box(ptx::shared_base() + settings[6], arguments.map, at, barrier);
    }
  }
  ptx::barrier_wait(barrier, 0);
  for (int chunk = ptx::thread_index(); chunk < chunks; chunk += 32) {
    arguments.write(chunk, ptx::load_shared<4>(ptx::shared_base() + 16 * chunk));
  }
}

/// Settings: the box's five coordinates, and the input's chunks. Stores the first 8 KiB there, and gives the rest.
WARPFIT_DEVICE void box_store(const Arguments& arguments) {
  const int* settings = arguments.settings;
  stage_input(arguments, 512, 32);
  ptx::fence_async_proxy();
  ptx::sync_block();
  if (ptx::elect_one()) {
    ptx::store_box(arguments.map, {settings[0], settings[1], settings[2], settings[3], settings[4]},
                   ptx::shared_base());
    ptx::wait_bulk_writes();
  }
  ptx::sync_block();
  for (int chunk = 512 + ptx::thread_index(); chunk < settings[5]; chunk += 32) {
    arguments.write(chunk - 512, arguments.read<Words<4>>(chunk));
  }
}

enum class Left { registers, shared, shared_transposed };

/// Adds `Steps` products to sums of 1, or replaces those. The input is an image of shared memory, then for each step
/// each thread's registers of a. Settings: the image's chunks, whether to add, and for a and then b the descriptor's
/// upper word and its lower word in each of four steps, with addresses from the start of the image.
template <Element Type, int Columns, Left A, bool TransposeB, int Steps>
WARPFIT_DEVICE void warpgroup_product(const Arguments& arguments) {
  const int thread = ptx::thread_index();
  const int* settings = arguments.settings;
  const auto descriptor = [](const int* words, int step) {
    return uint64_t{static_cast<uint32_t>(words[0])} << 32U | (words[1 + step] + ptx::shared_base() / 16);
  };
  stage_input(arguments, settings[0], warpgroup_size);
  ptx::fence_async_proxy();
  ptx::sync_block();

  Words<4> held[Steps];
  float sums[Columns / 2];
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    held[step] = arguments.read<Words<4>>(settings[0] + step * warpgroup_size + thread);
#pragma unroll
    for (uint32_t& word : held[step].word) ptx::pin_register(word);
  }
#pragma unroll
  for (float& sum : sums) ptx::pin_register(sum = 1.0F);

  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    const uint64_t b = descriptor(settings + 7, step);
    const bool add = step > 0 || settings[1] != 0;
    if constexpr (A == Left::registers) {
      ptx::wgmma<Type, Columns, TransposeB>(sums, held[step], b, add);
    } else {
      ptx::wgmma<Type, Columns, A == Left::shared_transposed, TransposeB>(sums, descriptor(settings + 2, step), b, add);
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) {
    ptx::pin_register(sums[i]);
    arguments.write(thread * Columns / 2 + i, sums[i]);
  }
}

}  // namespace warpfit::probes
