// Names the kernels on a KV cache, fills in their arguments and launches them.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>

#include "attention/cache/kernels.hpp"
#include "attention/cache/slot_line.hpp"
#include "attention/forward_kernels.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::attn::cache {
namespace {

using runtime::Initializer;
using tile::Divisor;

std::string print_append(const runtime::Kernel& kernel) {
  const auto config = kernel.config<AppendConfig>();
  return Initializer("AppendConfig")
      .field("element", config.element)
      .field("cache_element", config.cache_element)
      .field("table_element", config.table_element)
      .field("paged", config.paged)
      .field("run", config.run)
      .text();
}

std::string print_attend(const runtime::Kernel& kernel) {
  const auto config = kernel.config<AttendConfig>();
  return Initializer("AttendConfig")
      .field("element", config.element)
      .field("cache_element", config.cache_element)
      .field("head_size", config.head_size)
      .field("value_size", config.value_size)
      .field("value_chunks", config.value_chunks)
      .field("row_warps", config.row_warps)
      .field("key_warps", config.key_warps)
      .field("row_tiles", config.row_tiles)
      .field("warp_keys", config.warp_keys)
      .field("stages", config.stages)
      .field("paged", config.paged)
      .field("boxes", config.boxes)
      .field("copy", config.copy)
      .field("scores", print(config.scores))
      .text();
}

std::string print_merge(const runtime::Kernel& kernel) {
  return Initializer("MergeConfig").field("element", kernel.config<MergeConfig>().element).text();
}

void launch_append(const Problem& problem, const runtime::Launch& launch, runtime::Stream& stream, void* workspace,
                   int* tiles_taken) {
  const Lines lines(problem, launch.kernel.config<AppendConfig>());
  const AppendArguments arguments{.shape = problem.shape,
                                  .directory = problem.directory,
                                  .rotary = problem.rotary,
                                  .q = problem.q,
                                  .k = problem.k,
                                  .v = problem.v,
                                  .rotated_q = queries_to_attend(problem, workspace),
                                  .keys = problem.keys,
                                  .values = problem.values,
                                  .heads = Divisor::of(std::max(problem.shape.heads, 1)),
                                  .key_heads = Divisor::of(problem.shape.key_heads),
                                  .lines = Divisor::of(static_cast<int>(lines.all)),
                                  .query_lines = static_cast<int>(lines.of_queries),
                                  .lane_bits = lines.lane_bits,
                                  .tiles_taken = tiles_taken,
                                  .fault = stream.fault_word()};
  stream.launch(launch, &arguments);
}

/// A quarter of L2 for all the blocks that run at once is what memory brings while the kernel waits for its turn.
int prefetched_steps(const runtime::Launch& attend, const runtime::DeviceInfo& device) {
  constexpr int most_steps = 8;
  const auto config = attend.kernel.config<AttendConfig>();
  const std::int64_t blocks = std::min<std::int64_t>(attend.blocks, std::int64_t{blocks_per_sm} * device.sm_count);
  const std::int64_t step_bytes = blocks * config.step_bytes(config.head_size + config.value_size);
  return static_cast<int>(std::min<std::int64_t>(ceil_div<std::int64_t>(device.l2_bytes / 4, step_bytes), most_steps));
}

/// `merge` is null unless keys are split.
void launch_attend(const Problem& problem, const runtime::Launch& attend, const runtime::Launch* merge,
                   runtime::Stream& stream, void* workspace) {
  const Shape& shape = problem.shape;
  const auto config = attend.kernel.config<AttendConfig>();
  const Grid grid(shape, config);
  const int shares = merge == nullptr ? 0 : static_cast<int>(attend.blocks / grid.share_blocks);
  Results results{.out = problem.out, .lse = problem.lse, .columns = grid.record_columns};
  if (merge != nullptr) {
    const Workspace offsets(problem);
    results.parts = reinterpret_cast<Parts*>(static_cast<std::uint8_t*>(workspace) + offsets.parts);
    results.records = static_cast<std::uint8_t*>(workspace) + offsets.records;
  }
  AttendArguments arguments{.shape = shape,
                            .scoring = problem.scoring,
                            .directory = problem.directory,
                            .q = queries_to_attend(problem, workspace),
                            .keys = problem.keys,
                            .values = problem.values,
                            .results = results,
                            .group = Divisor::of(shape.heads / shape.key_heads),
                            .key_heads = Divisor::of(shape.key_heads),
                            .row_blocks = Divisor::of(grid.row_blocks),
                            .shares = shares,
                            .fault = stream.fault_word()};
  if (config.boxes != 0) {
    const SlotLine line(problem);
    arguments.k = line.map_keys(stream, box_keys, config.head_size);
    arguments.v = line.map_values(stream, box_keys, config.value_size);
    arguments.page_step = line.page_step();
    arguments.prefetched_steps = prefetched_steps(attend, stream.device());
  }
  stream.launch(attend, &arguments);
  if (merge == nullptr) return;
  const MergeArguments merging{shape, problem.scoring, results, merging_lanes(shape, shares)};
  stream.launch(*merge, &merging);
}

}  // namespace

const runtime::KernelSource append_kernel{
    .name = "attention_cache_append",
    .header = "kernels/attention/cache/append.cuh",
    .scope = "warpfit::attn::cache",
    .function = "append",
    .arguments_type = "AppendArguments",
    .print_config = print_append,
    .starts_early = true,
};

const runtime::KernelSource attend_kernel{
    .name = "attention_cache_portable",
    .header = "kernels/attention/cache/attend.cuh",
    .scope = "warpfit::attn::cache",
    .function = "attend",
    .arguments_type = "AttendArguments",
    .print_config = print_attend,
    .starts_early = true,
};

const runtime::KernelSource merge_kernel{
    .name = "attention_cache_merge",
    .header = "kernels/attention/cache/records.cuh",
    .scope = "warpfit::attn::cache",
    .function = "merge",
    .arguments_type = "MergeArguments",
    .print_config = print_merge,
    .starts_early = true,
};

Lines::Lines(const Problem& problem, const AppendConfig& config)
    : of_queries(std::int64_t{rotated_queries(problem)} * problem.shape.heads),
      all(of_queries + std::int64_t{2} * problem.directory.appended * problem.shape.key_heads) {
  const int pieces = ceil_div(std::max({problem.shape.head_size, problem.shape.value_size, 1}), 2 * config.run);
  lane_bits = std::bit_width(static_cast<unsigned>(pieces - 1));
}

int merging_lanes(const Shape& shape, int shares) {
  return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(shares / shape.batch / 2))), warp_size);
}

Matrices queries_to_attend(const Problem& problem, void* workspace) {
  if (rotated_queries(problem) == 0) return problem.q;
  const Shape& shape = problem.shape;
  const std::int64_t token = std::int64_t{shape.heads} * shape.head_size;
  return {workspace, shape.queries * token, shape.head_size, token, 1};
}

void launch(const Problem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace) {
  if (plan.launches.empty()) return;
  const runtime::Launch& first = plan.launches.front();
  const runtime::Launch& last = plan.launches.back();
  const bool prefills = last.kernel.source == &prefill_kernel;
  int* counter = prefills ? tile_counter(problem, last, workspace) : nullptr;
  // Clearing between the two kernels would keep the second from starting early.
  if (first.kernel.source == &append_kernel) {
    launch_append(problem, first, stream, workspace, counter);
  } else if (counter != nullptr) {
    stream.clear(counter, sizeof(int));
  }
  if (prefills) launch_prefill(problem, last, stream, workspace);
  for (const runtime::Launch& step : plan.launches) {
    if (step.kernel.source != &attend_kernel) continue;
    launch_attend(problem, step, &step == &last ? nullptr : &last, stream, workspace);
  }
}

}  // namespace warpfit::attn::cache
