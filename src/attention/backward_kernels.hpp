// The backward kernels as the runtime knows them, and how a call's work and workspace are divided among them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/backward.hpp"
#include "attention/packed.hpp"
#include "attention/tiling.hpp"
#include "kernels/attention/backward/arguments.hpp"

namespace warpfit::attn {

extern const runtime::KernelSource hopper_backward;
extern const runtime::KernelSource portable_backward;
extern const runtime::KernelSource backward_preparation;
extern const runtime::KernelSource backward_finish;
extern const runtime::KernelSource sink_gradient;

/// Follows from the main kernel's configuration and parts, so the planner and the launcher each work it out.
struct BackwardLayout {
  int parts;       // Of a key's gradients, unless its tile is one of `whole_tiles` and has all the heads of its group.
  int tile_heads;  // The query heads that a tile walks through.
  int slices;      // Of each tile but the first `whole_tiles`.
  // For each head, over the whole batch. For packed sequences, upper bounds.
  std::int64_t query_blocks;
  std::int64_t key_tiles;
  std::int64_t tiles;  // Of all heads, each counted once whatever its chunks and slices.
  std::int64_t whole_tiles;
  // The keys that come before the first with parts: so many key heads, counted through the batch, and so many more.
  std::int64_t whole_heads = 0;
  int whole_keys = 0;
  // The last kernel's blocks of keys: those of the whole heads, which it leaves out, and the others.
  std::int64_t whole_blocks = 0;
  std::int64_t summed_blocks = 0;
  QueryWorkspace queries;  // Without its pointers.

  // Offsets in the workspace, which starts with the counter of tiles.
  std::size_t statistics;
  std::size_t sums;
  std::size_t turns;
  std::size_t mask_turns;
  std::size_t key_parts;
  std::size_t value_parts;
  std::size_t summary;
  std::size_t query_list;
  std::size_t key_list;
  std::size_t end;

  BackwardLayout(const BackwardProblem& problem, const BackwardConfig& config, int parts_of_key,
                 const runtime::DeviceInfo& device);
};

/// Stands in where there are no tiles of keys, and so no main kernel.
[[nodiscard]] BackwardConfig config_without_keys(const BackwardProblem& problem);
[[nodiscard]] int parts_without_keys(const BackwardProblem& problem);

/// The blocks of `rows` tokens that each head has over the whole batch. For packed sequences, an upper bound.
[[nodiscard]] std::int64_t blocks_of(const BackwardProblem& problem, Side side, int rows);

/// Beyond these, slicing all tiles costs more than a last, partial wave.
inline constexpr int most_sliced_waves = 3;

/// Of `tiles`, those that stay whole when the others are sliced.
[[nodiscard]] std::int64_t whole_tiles_of(const BackwardProblem& problem, const BackwardConfig& config,
                                          std::int64_t tiles, const runtime::DeviceInfo& device);

/// The shares of a row of dK and dV that different warps add up from their parts.
[[nodiscard]] int column_shares(const Shape& shape);

/// What a tile reads and adds to for each head that it walks through.
[[nodiscard]] std::int64_t walked_bytes(const BackwardProblem& problem);

/// The matrices of the mask's gradient.
[[nodiscard]] std::int64_t mask_gradient_matrices(const BackwardProblem& problem);

}  // namespace warpfit::attn
