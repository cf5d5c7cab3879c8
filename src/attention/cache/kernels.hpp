// The kernels on a KV cache as the runtime knows them, and what their planner and launcher must agree on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "attention/cache/problem.hpp"
#include "kernels/attention/cache/arguments.hpp"
#include "runtime/kernel.hpp"

namespace warpfit::attn::cache {

extern const runtime::KernelSource append_kernel;
extern const runtime::KernelSource attend_kernel;
extern const runtime::KernelSource merge_kernel;
extern const runtime::KernelSource prefill_kernel;

inline constexpr int fewest_block_rows = 16;
inline constexpr int blocks_per_sm = 2;  // Of the attending kernel, so that one streams while the other starts or ends.

/// For each sequence and key head; see kernels/attention/cache/packed_rows.cuh.
inline int packed_rows(const Shape& shape) { return shape.queries * (shape.heads / shape.key_heads); }

/// How the attending kernel's blocks are laid out.
struct Grid {
  int row_blocks;             // For each sequence and key head.
  std::int64_t share_blocks;  // For each share.
  int record_columns;

  Grid(const Shape& shape, const AttendConfig& config)
      : row_blocks(ceil_div(packed_rows(shape), config.block_rows())),
        share_blocks(std::int64_t{row_blocks} * shape.key_heads * config.value_chunks),
        record_columns(config.value_chunks * config.value_size) {}
};

/// How many lanes share the parts of a row, so that each has about two.
int merging_lanes(const Shape& shape, int shares);

/// The rows of q that are rotated into the workspace, for each sequence.
inline int rotated_queries(const Problem& problem) { return problem.rotary.pairs > 0 ? problem.shape.queries : 0; }

/// The heads of tokens that are rotated or appended for each sequence, and how threads share one.
struct Lines {
  std::int64_t of_queries;
  std::int64_t all;
  int lane_bits;

  Lines(const Problem& problem, const AppendConfig& config);
};

/// Offsets in the workspace, where the rotated queries come first. Then, if keys are split, the parts and the records.
/// The Hopper kernel has its counter of tiles in place of the parts.
struct Workspace {
  std::size_t parts;
  std::size_t records;

  explicit Workspace(const Problem& problem)
      : parts(round_up<std::size_t>(std::size_t{2} * problem.shape.batch * rotated_queries(problem) *
                                        problem.shape.heads * problem.shape.head_size,
                                    tile::chunk_bytes)),
        records(parts + round_up<std::size_t>(problem.shape.batch * sizeof(Parts), tile::chunk_bytes)) {}
};

/// Where the attending kernel finds its queries.
Matrices queries_to_attend(const Problem& problem, void* workspace);

/// Whether those queries and both caches can be read in chunks.
bool reads_in_chunks(const Problem& problem);

/// Adds the Hopper kernel to the plan, or says why not. `rival_time` is the attending kernel's; see timing.hpp.
std::optional<runtime::Refusal> plan_prefill(const Problem& problem, const runtime::DeviceInfo& device,
                                             const runtime::Pin& pin, double rival_time, runtime::Plan& plan);

/// Where that kernel counts the tiles taken, or null if each block has only one. It must be zero at the launch.
int* tile_counter(const Problem& problem, const runtime::Launch& launch, void* workspace);
void launch_prefill(const Problem& problem, const runtime::Launch& launch, runtime::Stream& stream, void* workspace);

}  // namespace warpfit::attn::cache
