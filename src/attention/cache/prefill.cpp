// Plans and launches the Hopper kernel for many queries on a KV cache.
#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>

#include "attention/cache/kernels.hpp"
#include "attention/cache/slot_line.hpp"
#include "attention/cache/timing.hpp"
#include "attention/forward_kernels.hpp"
#include "attention/tiling.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::attn::cache {
namespace {

using runtime::Refusal;

constexpr int fewest_box_rows = 8;  // One period of the swizzle.
constexpr int most_box_rows = 32;   // More would gain little, and need further binaries.

int box_rows(const Problem& problem, const ForwardConfig& config) {
  return problem.paged ? std::gcd(problem.directory.page_size.value, most_box_rows) : config.block_keys;
}

std::string print_prefill(const runtime::Kernel& kernel) {
  const auto config = kernel.config<PrefillConfig>();
  return runtime::Initializer("PrefillConfig")
      .field("forward", print_forward(runtime::Kernel::of(*kernel.source, config.forward, 0, 0)))
      .field("box_rows", config.box_rows)
      .field("paged", config.paged)
      .text();
}

std::int64_t tile_count(const Shape& shape, const ForwardConfig& config) {
  return std::int64_t{shape.batch} * shape.heads * ceil_div(shape.queries, config.block_queries());
}

std::optional<Refusal> operand_refusal(const Problem& problem, const runtime::DeviceInfo& device) {
  const bool in_chunks = reads_in_chunks(problem) &&
                         reads_in_units(problem.out, problem.shape.value_size, problem.element, tile::chunk_bytes);
  if (auto refusal =
          hopper_refusal(prefill_kernel.name, problem, device, in_chunks,
                         {queries_to_attend(problem, nullptr), problem.keys.tokens, problem.values.tokens})) {
    return refusal;
  }
  if (problem.cache_element != problem.element) return Refusal{prefill_kernel.name, "needs a cache of {} bits", 16};
  return SlotLine::refusal(prefill_kernel.name, problem, fewest_box_rows);
}

}  // namespace

const runtime::KernelSource prefill_kernel{
    .name = "attention_cache_hopper",
    .header = "kernels/attention/cache/prefill.cuh",
    .scope = "warpfit::attn::cache",
    .function = "prefill",
    .arguments_type = "PrefillArguments",
    .print_config = print_prefill,
    .starts_early = true,
};

std::optional<Refusal> plan_prefill(const Problem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin,
                                    double rival_time, runtime::Plan& plan) {
  if (!pin.allows(prefill_kernel.name)) return Refusal{prefill_kernel.name, "WARPFIT_KERNEL names another"};
  if (auto refusal = operand_refusal(problem, device)) return refusal;

  const Shape& shape = problem.shape;
  const ForwardConfig config = packed_hopper_config(static_cast<const attn::Problem&>(problem), device, pin);
  const std::int64_t tiles = tile_count(shape, config);
  if (tiles > max_tiles) return Refusal{prefill_kernel.name, "takes at most {} blocks of queries", max_tiles};
  if (pin.allows(attend_kernel.name) &&
      (packed_rows(shape) <= fewest_block_rows ||
       Timing(problem, device.sm_count).of_prefill(tiles, config.block_queries()) > rival_time)) {
    return Refusal{prefill_kernel.name, "needs enough blocks of {} queries to fill the GPU", config.block_queries()};
  }
  const runtime::Launch launch{
      runtime::Kernel::of(prefill_kernel,
                          PrefillConfig{config, box_rows(problem, config), static_cast<int>(problem.paged)},
                          warpgroup_size + config.warps * warp_size, 1),
      std::min<std::int64_t>(tiles, device.sm_count), ForwardStorage(config).end};
  if (auto refusal = launch_refusal(launch, device)) return refusal;
  plan.launches.push_back(launch);
  if (tiles > launch.blocks) plan.workspace_bytes = Workspace(problem).parts + sizeof(int);
  return std::nullopt;
}

int* tile_counter(const Problem& problem, const runtime::Launch& launch, void* workspace) {
  if (tile_count(problem.shape, launch.kernel.config<PrefillConfig>().forward) == launch.blocks) return nullptr;
  return reinterpret_cast<int*>(static_cast<std::uint8_t*>(workspace) + Workspace(problem).parts);
}

void launch_prefill(const Problem& problem, const runtime::Launch& launch, runtime::Stream& stream, void* workspace) {
  const ForwardConfig config = launch.kernel.config<PrefillConfig>().forward;
  const Shape& shape = problem.shape;
  const SlotLine line(problem);
  const int group = shape.heads / shape.key_heads;
  const TileGrid grid{shape.batch, shape.heads, group, ceil_div(shape.queries, config.block_queries()),
                      static_cast<int>(tile_count(shape, config))};
  const std::int64_t head_bytes = std::int64_t{2} * shape.keys * (shape.head_size + shape.value_size);
  const int section = section_size(std::int64_t{shape.batch} * shape.key_heads, head_bytes, stream.device().l2_bytes);

  PrefillArguments arguments{};
  arguments.directory = problem.directory;
  arguments.page_step = line.page_step();
  arguments.fault = stream.fault_word();
  arguments.q = map_tiles(problem, stream, queries_to_attend(problem, workspace),
                          {shape.heads, shape.queries, shape.head_size}, config.block_queries(), config.head_size);
  arguments.k = line.map_keys(stream, box_rows(problem, config), config.head_size);
  arguments.v = line.map_values(stream, box_rows(problem, config), config.value_size);
  arguments.common = {.shape = shape,
                      .scoring = problem.scoring,
                      .schedule = make_schedule(grid, group * section),
                      .out = problem.out,
                      .lse = problem.lse};
  arguments.tiles_taken = tile_counter(problem, launch, workspace);
  stream.launch(launch, &arguments);
}

}  // namespace warpfit::attn::cache
