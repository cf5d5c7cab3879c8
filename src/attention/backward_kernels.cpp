#include "attention/backward_kernels.hpp"

#include <algorithm>
#include <string>

#include "attention/forward_kernels.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::attn {
namespace {

using runtime::Initializer;

std::string print_backward(const runtime::Kernel& kernel) {
  const auto config = kernel.config<BackwardConfig>();
  return Initializer("BackwardConfig")
      .field("element", config.element)
      .field("head_size", config.head_size)
      .field("value_size", config.value_size)
      .field("warps", config.warps)
      .field("row_tiles", config.row_tiles)
      .field("splits", config.splits)
      .field("chunks", config.chunks)
      .field("block_queries", config.block_queries)
      .field("stages", config.stages)
      .field("key_stages", config.key_stages)
      .field("reloads_values", config.reloads_values)
      .field("mask_gradient", config.mask_gradient)
      .field("packed", config.packed)
      .field("holds_keys", config.holds_keys)
      .field("copy", config.copy)
      .field("scores", print(config.scores))
      .text();
}

std::string print_rows(const runtime::Kernel& kernel) {
  const auto config = kernel.config<RowsConfig>();
  return Initializer("RowsConfig")
      .field("element", config.element)
      .field("mask_type", config.mask_type)
      .field("in_chunks", config.in_chunks)
      .text();
}

constexpr runtime::KernelSource rows_kernel(std::string_view name, std::string_view function) noexcept {
  return {.name = name,
          .header = "kernels/attention/backward/rows.cuh",
          .scope = "warpfit::attn",
          .function = function,
          .arguments_type = "RowsArguments",
          .print_config = print_rows,
          .starts_early = true};
}

}  // namespace

const runtime::KernelSource hopper_backward{
    .name = "attention_backward_hopper",
    .header = "kernels/attention/backward/hopper.cuh",
    .scope = "warpfit::attn",
    .function = "backward_hopper",
    .arguments_type = "HopperBackwardArguments",
    .print_config = print_backward,
    .starts_early = true,
};

const runtime::KernelSource portable_backward{
    .name = "attention_backward_portable",
    .header = "kernels/attention/backward/portable.cuh",
    .scope = "warpfit::attn",
    .function = "backward_portable",
    .arguments_type = "BackwardArguments",
    .print_config = print_backward,
    .starts_early = true,
};

const runtime::KernelSource backward_preparation = rows_kernel("attention_backward_prepare", "prepare_backward");
const runtime::KernelSource backward_finish = rows_kernel("attention_backward_finish", "finish_backward");
const runtime::KernelSource sink_gradient = rows_kernel("attention_backward_sum_sinks", "sum_sink_gradient");

BackwardConfig config_without_keys(const BackwardProblem& problem) {
  return {.warps = 1, .block_queries = rows_per_block, .scores = score_config(problem)};
}

// Without query heads, dK and dV are sums of no parts.
int parts_without_keys(const BackwardProblem& problem) { return std::min(problem.shape.heads, 1); }

std::int64_t blocks_of(const BackwardProblem& problem, Side side, int rows) {
  if (problem.packed) return BlockList(*problem.packed, side, rows).capacity();
  const Shape& shape = problem.shape;
  return std::int64_t{shape.batch} * ceil_div(side == Side::queries ? shape.queries : shape.keys, rows);
}

// Only the last keys of the last heads can have parts, so the tiles must be fit to run in that order: not sorted by
// length.
std::int64_t whole_tiles_of(const BackwardProblem& problem, const BackwardConfig& config, std::int64_t tiles,
                            const runtime::DeviceInfo& device) {
  const Reach& reach = problem.scoring.reach;
  const bool banded = reach.left < max_length || reach.right < max_length;
  if (banded || problem.packed || problem.shape.heads != problem.shape.key_heads) return 0;
  const std::int64_t blocks = tiles * config.chunks;
  if (!problem.has_mask) return blocks / device.sm_count * device.sm_count / config.chunks;
  // A mask may hide any tiles, so nobody knows where the last wave starts.
  return blocks > std::int64_t{most_sliced_waves} * device.sm_count ? (blocks - device.sm_count) / config.chunks : 0;
}

int column_shares(const Shape& shape) {
  return ceil_div(shape.head_size, part_columns) + ceil_div(shape.value_size, part_columns);
}

std::int64_t walked_bytes(const BackwardProblem& problem) {
  const Shape& shape = problem.shape;
  const std::int64_t queries = problem.packed ? problem.packed->max_queries : shape.queries;
  return queries * (6 * shape.head_size + 2 * shape.value_size);
}

std::int64_t mask_gradient_matrices(const BackwardProblem& problem) {
  const Matrices& gradient = problem.grad_mask;
  return std::int64_t{gradient.batch_stride == 0 ? 1 : problem.shape.batch} *
         (gradient.head_stride == 0 ? 1 : problem.shape.heads);
}

BackwardLayout::BackwardLayout(const BackwardProblem& problem, const BackwardConfig& config, int parts_of_key,
                               const runtime::DeviceInfo& device)
    : parts(parts_of_key),
      query_blocks(blocks_of(problem, Side::queries, config.block_queries)),
      key_tiles(blocks_of(problem, Side::keys, config.block_keys())) {
  const Shape& shape = problem.shape;
  const auto& packed = problem.packed;
  const int group = shape.heads / std::max(shape.key_heads, 1);
  tile_heads = std::max(group / std::max(parts, 1), 1);
  slices = std::max(parts / std::max(group, 1), 1);
  tiles = key_tiles * shape.heads / tile_heads;
  whole_tiles = slices == 1 ? tiles : whole_tiles_of(problem, config, tiles, device);
  if (slices > 1) {
    const int blocks = ceil_div(shape.keys, config.block_keys());
    whole_heads = whole_tiles / blocks;
    whole_keys = static_cast<int>(whole_tiles % blocks) * config.block_keys();
  }
  if (parts != 1) {
    const std::int64_t head_blocks = std::int64_t{ceil_div(shape.keys, rows_per_block)} * column_shares(shape);
    whole_blocks = whole_heads * head_blocks;
    summed_blocks = head_blocks * problem.stored_batch() * shape.key_heads - whole_blocks;
  }

  const auto padded = [&](int unit) {
    const std::int64_t step = packed ? unit - 1 : round_up(shape.queries, unit);
    return PaddedTokens{step, ((packed ? shape.queries : 0) + shape.batch * step) / unit};
  };
  queries = {.blocks = padded(config.block_queries),
             .cells = padded(cell_queries),
             .column_cells = ceil_div(shape.head_size, cell_columns)};

  end = 0;
  const auto take = [&](bool needed, std::int64_t bytes) {
    const std::size_t start = round_up<std::size_t>(end, 256);
    if (needed) end = start + static_cast<std::size_t>(bytes);
    return start;
  };
  const auto list_bytes = [](std::int64_t entries) { return entries * std::int64_t{sizeof(ListedBlock)}; };
  const std::int64_t all_blocks = shape.heads * queries.blocks.units;
  const std::int64_t part_rows =
      ((std::int64_t{problem.stored_batch()} * shape.key_heads - whole_heads) * shape.keys - whole_keys) * parts;
  take(true, sizeof(int));
  // TMA reads each block's statistics up to a multiple of 1024 bytes.
  statistics = take(true, all_blocks * config.statistics_bytes() + 1024);
  // The portable kernel adds zeros up to the end of a block.
  const std::int64_t cells = queries.cells.units * shape.heads * queries.column_cells;
  sums = take(true, 4 * (cells + config.block_queries / cell_queries) * cell_floats);
  turns = take(true, 4 * all_blocks * max_pieces);
  mask_turns = take(problem.deterministic && problem.has_grad_mask,
                    4 * mask_gradient_matrices(problem) * ceil_div(shape.keys, 16));
  key_parts = take(parts > 1, 2 * part_rows * shape.head_size);
  value_parts = take(parts > 1, 2 * part_rows * shape.value_size);
  summary = take(problem.has_mask,
                 static_cast<std::int64_t>(MaskSummary(problem, config.block_queries, config.block_keys()).bytes()));
  query_list = take(packed.has_value(), list_bytes(query_blocks));
  key_list = take(packed.has_value(), list_bytes(key_tiles));
}

}  // namespace warpfit::attn
