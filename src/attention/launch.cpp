// Fills in the arguments of a plan's kernels and launches them.
#include <cstdint>

#include "attention/forward_kernels.hpp"
#include "attention/join.hpp"
#include "attention/preparation.hpp"
#include "attention/problem.hpp"
#include "attention/tile_order.hpp"
#include "attention/tiling.hpp"

namespace warpfit::attn {
namespace {

/// A box is one panel of a slot. Its rows are in groups of eight, since a box has at most 256 along a dimension.
TensorMap map_staged_values(const Problem& problem, const runtime::Stream& stream, const Matrices& values,
                            const ForwardConfig& config) {
  const auto size = [](std::int64_t count) { return static_cast<std::uint64_t>(count); };
  const std::uint64_t row_bytes = size(config.value_row_bytes());
  const int swizzle = tile::swizzle_bytes(config.value_row_bytes());
  const auto groups = static_cast<std::uint32_t>(config.value_rows() / 8);
  const std::uint64_t slots = size(problem.stored_batch()) * problem.shape.key_heads *
                              slot_count(config.packed != 0, problem.shape, config.block_keys);
  return stream.encode({.data = values.data,
                        .sizes = {row_bytes / 2, 8, groups, slots, 1},
                        .stride_bytes = {row_bytes, 8 * row_bytes, size(2 * values.row_stride), 0},
                        .box = {static_cast<std::uint32_t>(swizzle / 2), 8, groups, 1, 1},
                        .swizzle_bytes = swizzle});
}

void launch_hopper(const Problem& problem, const ForwardArguments& common, const runtime::Launch& launch,
                   const Cut& cut, runtime::Stream& stream, int* tiles_taken) {
  const auto config = launch.kernel.config<ForwardConfig>();
  const Shape& shape = problem.shape;
  const int tile_units = config.head_bytes() / 2;  // Two int8 count as one element.
  const int head_units = config.int8_scores != 0 ? tile_units : shape.head_size;
  HopperForwardArguments arguments{
      .q = map_tiles(problem, stream, common.q, {shape.heads, shape.queries, shape.head_size}, config.block_queries(),
                     config.head_size),
      .k = map_tiles(problem, stream, common.k, {shape.key_heads, shape.keys, head_units}, config.block_keys,
                     tile_units),
      .v = config.staged() ? map_staged_values(problem, stream, common.v, config)
                           : map_tiles(problem, stream, common.v, {shape.key_heads, shape.keys, shape.value_size},
                                       config.block_keys, config.value_size),
      .common = common,
      .tiles_taken = tiles_taken};
  if (config.stored_columns != 0) {
    arguments.out =
        map_tiles(problem, stream, common.out, {shape.heads, shape.queries, shape.value_size}, 16, config.value_size);
    if (cut.tiles != 0) {
      arguments.pieces = stream.encode(map_shape(
          common.pieces.out, cut.pieces(), {1, config.block_queries(), config.value_size}, 16, config.value_size));
    }
  }
  if (tiles_taken != nullptr && !problem.packed && config.coded == 0) stream.clear(tiles_taken, sizeof(int));
  stream.launch(launch, &arguments);
}

}  // namespace

void launch(const Problem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace) {
  if (plan.launches.empty()) return;
  const Cut cut = Join::cut_of(plan);
  const runtime::Launch& forward = *(plan.launches.end() - (cut.tiles == 0 ? 1 : 2));
  const auto config = forward.kernel.config<ForwardConfig>();
  ForwardArguments arguments{.shape = problem.shape,
                             .scoring = problem.scoring,
                             .schedule = query_schedule(problem, config, stream.device().l2_bytes),
                             .lead = lead_rows(config, problem.shape.queries),
                             .pieces = {},
                             .mask_summary = {},
                             .q = problem.q,
                             .k = problem.k,
                             .v = problem.v,
                             .out = problem.out,
                             .lse = problem.lse,
                             .query_blocks = nullptr,
                             .terms = {}};
  const Join join(config, cut);
  arguments.pieces = join.pieces(arguments.schedule.tiles, static_cast<std::byte*>(workspace) + plan.workspace_bytes);
  if (problem.packed) {
    arguments.query_blocks =
        query_blocks(*problem.packed, config)
            .launch(stream, static_cast<std::byte*>(workspace) + summary_offset, static_cast<int*>(workspace));
  }
  if (plan.launches.front().kernel.source == &mask_summary) {
    arguments.mask_summary = MaskSummary(problem, config.block_queries(), config.block_keys)
                                 .launch(stream, static_cast<std::byte*>(workspace) + summary_offset);
  }
  const bool on_hopper = forward.kernel.source == &forward_kernel(Family::hopper, precision_of(config));
  const bool counts =
      on_hopper && counts_tiles(problem, config, arguments.pieces.first_tile + cut.pieces(), stream.device());
  int* const tiles_taken = counts ? static_cast<int*>(workspace) : nullptr;
  if (Preparation::is_needed(problem, config)) {
    Preparation(problem, config, preparation_offset(problem, config)).launch(stream, workspace, tiles_taken, arguments);
  }
  if (on_hopper) {
    launch_hopper(problem, arguments, forward, cut, stream, tiles_taken);
  } else {
    stream.launch(forward, &arguments);
  }
  join.launch(plan, stream, arguments);
}

}  // namespace warpfit::attn
