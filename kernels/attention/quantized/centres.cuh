// Finds the centres of each sequence's keys and values.
//
// Whatever is subtracted is restored exactly, so a centre only has to be near the mean, and comes from a sample of the
// shown keys. A block averages 32 columns: each quad takes its share of the rows, and each of its lanes 8 columns.
#pragma once

#include "kernels/attention/quantized/source.cuh"
#include "kernels/tile/fragment.cuh"

namespace warpfit::attn {

/// The sum over the threads that have the same place in their quads. All threads call, and the first quad gets it.
/// `scratch` serves once.
template <int Warps, int Count>
WARPFIT_DEVICE void sum_over_quads(float (&values)[Count], SharedAddress scratch) {
  const auto slot = [&](int warp, int i) { return scratch + 4 * ((warp * Count + i) * 4 + (tile::lane_index() & 3)); };
#pragma unroll
  for (int i = 0; i < Count; ++i) {
#pragma unroll
    for (int lanes = 4; lanes < warp_size; lanes *= 2) values[i] += ptx::shuffle_xor(values[i], lanes);
    if (tile::lane_index() < 4)
      ptx::store_shared(slot(ptx::thread_index() / warp_size, i), Words<1>{{ptx::to_bits(values[i])}});
  }
  ptx::sync_block();
  if (ptx::thread_index() >= 4) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    values[i] = 0.0F;
#pragma unroll
    for (int warp = 0; warp < Warps; ++warp) values[i] += ptx::from_bits(ptx::load_shared<1>(slot(warp, i)).word[0]);
  }
}

/// `key_blocks` has one block for each entry of an ordinary batch.
template <PrepareConfig Config>
WARPFIT_DEVICE void find_centres(const PrepareArguments& arguments) {
  constexpr int slices = Config.centre_size() / centre_columns;
  constexpr int quads = 8 * Config.centre_warps();
  constexpr int loads_in_flight = Config.ranked ? 4 : 8;
  constexpr float share = 0x1p-16F;  // Keeps the sum of huge numbers finite.

  tile::take_turn_in_stream();  // Only to admit the kernel behind.
  if (arguments.tiles_taken != nullptr && ptx::block_index() == 0 && ptx::thread_index() == 0)
    ptx::store_global(arguments.tiles_taken, 0);
  const TokenBlock block = token_block<Config>(arguments.key_blocks, arguments.shape, ptx::block_index() / slices);
  if (!block.owned || block.block != 0) return;
  const int place = ptx::block_index() % slices * centre_columns + (tile::lane_index() & 3) * 8;
  const bool of_keys = place < Config.head_size;
  const int column = of_keys ? place : place - Config.head_size;
  const Tokens<Config> tokens(of_keys ? arguments.k.from : arguments.v.from, block, block.sequence.first_key,
                              of_keys ? arguments.shape.head_size : arguments.shape.value_size);
  const KeyRanks<Config> ranks(arguments, block);

  // The sample has the first shown key of each run. FP8 values get no centre, because they are then staged exactly.
  const Range keys = of_keys || Config.input != Element::float8_e4m3 ? ranks.seen() : Range{0, 0};
  // With nothing hidden it has the middle one, since a sequence's first key is often unlike the rest.
  const int count = keys.end - keys.begin;
  const int run = max(clamp(count / 64, 1, 16), Config.ranked ? 1 : ceil_div(count, 128));
  float sums[9] = {};  // The last counts the keys.
  for (int first = keys.begin + ptx::thread_index() / 4 * run + (Config.ranked ? 0 : run / 2); first < keys.end;
       first += loads_in_flight * quads * run) {
    Chunk<Config.input> chunks[loads_in_flight];
#pragma unroll
    for (int load = 0; load < loads_in_flight; ++load) {
      int key = first + load * quads * run;
      for (const int last = key + run - 1; Config.ranked && key < last && ranks.of(key) != Rank::shown;) ++key;
      const bool shown = ranks.of(key) == Rank::shown;
      chunks[load] = tokens.load(key, column, shown);
      sums[8] += shown ? share : 0.0F;
    }
#pragma unroll
    for (int i = 0; i < 8 * loads_in_flight; ++i) sums[i % 8] = ptx::fma(chunks[i / 8].at(i % 8), share, sums[i % 8]);
  }

  sum_over_quads<Config.centre_warps()>(sums, ptx::shared_base());
  if (ptx::thread_index() >= 4) return;
  float* centre = centres_of(arguments.terms, block.batch, block.head) + place;
#pragma unroll
  for (int i = 0; i < 8; ++i) ptx::store_global(centre + i, sums[8] == 0.0F ? 0.0F : sums[i] / sums[8]);
}

/// Adds the mean error of the staged values to their centre. That error is common to all rows and does not shrink as
/// keys are added, whereas a broad row's output does. Values that repeat would make it large.
template <PrepareConfig Config>
WARPFIT_DEVICE void recentre_values(const PrepareArguments& arguments) {
  constexpr int slices = Config.value_size / centre_columns;
  constexpr int quads = 8 * Config.centre_warps();
  tile::take_turn_in_stream();
  const TokenBlock block = token_block<Config>(arguments.key_blocks, arguments.shape, ptx::block_index() / slices);
  if (!block.owned || block.block != 0) return;
  const int column = ptx::block_index() % slices * centre_columns + (tile::lane_index() & 3) * 8;
  const int quad = ptx::thread_index() / 4;

  float sums[9] = {};  // The last counts the keys.
  const float* errors = errors_of<Config>(arguments, block) + column;
#pragma unroll 4
  for (int slot = quad; slot < ceil_div(block.sequence.keys, Config.block_keys); slot += quads) {
    float own[8];
    load_floats(own, errors + slot * arguments.errors.row_stride);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += own[i];
  }
  const KeyRanks<Config> ranks(arguments, block);
  const Range keys = ranks.seen();
  if constexpr (Config.ranked) {
#pragma unroll 8
    for (int key = keys.begin + ptx::thread_index(); key < keys.end; key += 4 * quads)
      sums[8] += ranks.of(key) == Rank::shown;
    sums[8] = tile::row_sum(sums[8]);
  } else if (quad == 0) {
    sums[8] = static_cast<float>(keys.end - keys.begin);
  }

  sum_over_quads<Config.centre_warps()>(sums, ptx::shared_base());
  if (quad != 0 || sums[8] <= 0.0F) return;
  float* centre = centres_of(arguments.terms, block.batch, block.head) + Config.head_size + column;
  float middle[8];
  load_floats(middle, centre);
#pragma unroll
  for (int i = 0; i < 8; ++i) ptx::store_global(centre + i, middle[i] + sums[i] / sums[8]);
}

}  // namespace warpfit::attn
