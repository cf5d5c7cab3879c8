// Chooses the backward kernels, and fits the main one's tiles to the device's registers and shared memory.
#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "attention/backward_kernels.hpp"
#include "attention/backward_parts.hpp"
#include "attention/forward_kernels.hpp"
#include "core/errors.hpp"

namespace warpfit::attn {
namespace {

using runtime::DeviceInfo;
using runtime::Kernel;
using runtime::Launch;
using runtime::Pin;

constexpr int thread_registers = 240;

bool touches_in_chunks(const BackwardProblem& problem) {
  const auto all = [&](std::initializer_list<Matrices> tensors, int columns) {
    return std::ranges::all_of(tensors, [&](const Matrices& tensor) {
      return reads_in_units(tensor, columns, problem.element, tile::chunk_bytes);
    });
  };
  return all({problem.q, problem.k, problem.grad_q, problem.grad_k}, problem.shape.head_size) &&
         all({problem.v, problem.out, problem.grad_out, problem.grad_v}, problem.shape.value_size);
}

/// What both families start from.
BackwardConfig base_config(const BackwardProblem& problem) {
  BackwardConfig config{.element = problem.element,
                        .head_size = bucket_of(problem.shape.head_size),
                        .value_size = bucket_of(problem.shape.value_size),
                        .mask_gradient = static_cast<int>(problem.has_grad_mask),
                        .packed = static_cast<int>(problem.packed.has_value()),
                        .scores = score_config(problem)};
  config.scores.mask_in_pairs = false;  // A lane's adjacent scores belong to different queries.
  return config;
}

/// For the scores and their gradients, addresses and options. Lower values make tuned kernels spill.
int registers_beside_sums(const BackwardConfig& config) {
  const ScoreConfig& scores = config.scores;
  const int fragment = config.row_tiles * config.block_queries / config.query_splits() / 2;
  const int options = (scores.mask_type != Element::boolean ? 12 : 0) + (scores.dropout != 0 ? 12 : 0) +
                      (config.mask_gradient != 0 ? 12 : 0);
  return (scores.softcap && scores.prescale != 0 ? 3 : 2) * fragment + 32 + options;
}

/// Takes the longest query block that fits. A longer one reads k and v from shared memory less often.
BackwardConfig fit_hopper(const BackwardProblem& problem, const DeviceInfo& device, int most_queries) {
  BackwardConfig config = base_config(problem);
  const auto widened = [](int bucket) { return bucket == 96 ? bucket : round_up(bucket, 64); };
  config.head_size = widened(config.head_size);
  config.value_size = widened(config.value_size);
  config.warps = 8;
  config.chunks = ceil_div(std::max(config.head_size, config.value_size), chunk_columns);
  config.stages = 2;
  const int sums = (std::min(config.head_size, chunk_columns) + std::min(config.value_size, chunk_columns)) / 2;
  const auto fits = [&] { return HopperBackwardStorage(config).end <= device.shared_bytes_per_block; };
  for (const int block_queries : {128, 96, 80, 64, 48, 32}) {
    config.block_queries = block_queries;
    const bool halves = config.head_size > 64 || block_queries % 32 == 0;
    if (block_queries <= most_queries && halves && sums + registers_beside_sums(config) <= thread_registers && fits())
      break;
  }
  const int spare = thread_registers - sums - registers_beside_sums(config);
  const bool plain = !config.scores.softcap && !config.scores.mask && config.scores.prescale == 0;
  config.holds_keys = static_cast<int>(plain && spare >= config.head_size / 4);
  // A second stage lets the next tile start before this one has ended.
  config.key_stages = 2;
  if (!fits()) config.key_stages = 1;
  return config;
}

/// The time of some tiles from the middle of a head, in units of one query's.
std::int64_t time_of_walks(const BackwardProblem& problem, const BackwardConfig& config) {
  constexpr int samples = 5;  // After so many tiles, blocks of 80 queries start at the same place again.
  constexpr int block_cost = 24;
  const int tile_cost = config.key_stages == 2 ? 0 : 20;
  const Shape& shape = problem.shape;
  const Band band(shape.queries, shape.keys, problem.scoring.reach);
  const int tiles = ceil_div(shape.keys, config.block_keys());
  const int first = std::max((tiles - samples + 1) / 2, 0);
  std::int64_t time = 0;
  for (int tile = first; tile < std::min(first + samples, tiles); ++tile) {
    const int begin = band.queries_of(tile * config.block_keys()).begin;
    const int end = band.queries_of(std::min((tile + 1) * config.block_keys(), shape.keys) - 1).end;
    const int blocks = end > begin ? ceil_div(end, config.block_queries) - begin / config.block_queries : 0;
    time += std::int64_t{blocks} * (config.block_queries + block_cost) + tile_cost;
  }
  return time;
}

/// Short walks are better off with blocks of 64 queries, which waste less at their ends.
BackwardConfig choose_hopper(const BackwardProblem& problem, const DeviceInfo& device, const Pin& pin) {
  if (const auto most = pin.setting("block_queries", {64, 96, 128})) return fit_hopper(problem, device, *most);
  const BackwardConfig longest = fit_hopper(problem, device, 128);
  if (problem.packed || longest.block_queries <= 64) return longest;
  const BackwardConfig shorter = fit_hopper(problem, device, 64);
  return time_of_walks(problem, shorter) < time_of_walks(problem, longest) ? shorter : longest;
}

/// Takes the first tiling that fits. Settings are upper limits, so any of them gives one if the device has room at all.
std::optional<BackwardConfig> fit_portable(const BackwardProblem& problem, const DeviceInfo& device, const Pin& pin) {
  struct Tiling {
    int warps, row_tiles, splits, block_queries, reloads_values = 0;
  };
  // More keys mean fewer additions to dQ, and two row tiles halve the shared-memory reads for each product.
  constexpr std::array<Tiling, 14> tilings{{{8, 2, 2, 128},
                                            {8, 2, 2, 64},
                                            {8, 2, 2, 32},
                                            {8, 1, 1, 64},
                                            {8, 1, 2, 64},
                                            {8, 1, 2, 32},
                                            {8, 1, 4, 64},
                                            {8, 1, 4, 32},
                                            {8, 1, 4, 16},
                                            {4, 1, 4, 16},
                                            {4, 1, 4, 16, 1},
                                            {2, 1, 1, 16},
                                            {2, 1, 2, 16},
                                            {2, 1, 2, 16, 1}}};
  const BackwardConfig base = base_config(problem);
  const bool narrows = problem.element == Element::bfloat16 && !device.features.has(Feature::bfloat16);
  const tile::Copy copy = !touches_in_chunks(problem)                            ? tile::Copy::elements
                          : device.features.has(Feature::async_copy) && !narrows ? tile::Copy::async
                                                                                 : tile::Copy::chunks;
  const int most_row_tiles = pin.setting("row_tiles", {1}).value_or(2);
  const int most_keys = pin.setting("block_keys", {64}).value_or(128);
  const int most_queries = pin.setting("block_queries", {32, 64}).value_or(128);
  for (const Tiling& tiling : tilings) {
    if (32 * tiling.splits > std::max(base.head_size, base.value_size)) continue;
    BackwardConfig config = base;
    config.head_size = round_up(base.head_size, 16 * tiling.splits);  // The splits take stripes of 16 columns in turn.
    config.value_size = round_up(base.value_size, 16 * tiling.splits);
    config.warps = tiling.warps;
    config.row_tiles = tiling.row_tiles;
    config.splits = tiling.splits;
    config.block_queries = tiling.block_queries;
    config.reloads_values = tiling.reloads_values;
    config.copy = copy;
    if (config.row_tiles > most_row_tiles || config.block_keys() > most_keys || config.block_queries > most_queries)
      continue;
    const int threads = config.warps * warp_size;
    const int sums = config.row_tiles * (config.head_size + config.value_size) / config.splits / 2;
    if (sums + registers_beside_sums(config) <= std::min(thread_registers, device.registers_per_sm / threads) &&
        threads <= device.threads_per_block && PortableBackwardStorage(config).end <= device.shared_bytes_per_block) {
      // A second stage saves a barrier. Loads through registers have none to spare for it.
      BackwardConfig staged = config;
      staged.stages = 2;
      const bool fits = copy == tile::Copy::async && config.reloads_values == 0 &&
                        PortableBackwardStorage(staged).end <= device.shared_bytes_per_block;
      return fits ? staged : config;
    }
  }
  return std::nullopt;
}

/// The main kernel, without its number of blocks.
Launch choose_main(const BackwardProblem& problem, const DeviceInfo& device, const Pin& pin, runtime::Plan& plan) {
  auto refusal = hopper_refusal(hopper_backward.name, problem, device, touches_in_chunks(problem),
                                {problem.q, problem.k, problem.v, problem.grad_out});
  // Where wgmma serves, mma.sync is slower.
  pin.offer(refusal ? portable_backward.name : hopper_backward.name);
  if (!pin.allows(hopper_backward.name)) refusal = {hopper_backward.name, "WARPFIT_KERNEL names another"};
  if (!refusal) {
    const BackwardConfig config = choose_hopper(problem, device, pin);
    const Launch launch{Kernel::of(hopper_backward, config, warpgroup_size + config.warps * warp_size, 1), 0,
                        HopperBackwardStorage(config).end};
    refusal = launch_refusal(launch, device);
    if (!refusal) return launch;
  }
  plan.passed_over.push_back(*refusal);
  require_portable(BackwardProblem::operation, pin, plan, portable_backward.name);

  const std::optional<BackwardConfig> config = fit_portable(problem, device, pin);
  if (!config) {
    core::reject(BackwardProblem::operation, "head size ", problem.shape.head_size, " does not fit the ",
                 device.shared_bytes_per_block, " bytes of shared memory of ", device.name, "; use a smaller head");
  }
  return {Kernel::of(portable_backward, *config, config->warps * warp_size, 1), 0,
          PortableBackwardStorage(*config).end};
}

}  // namespace

runtime::Plan plan(const BackwardProblem& problem, const DeviceInfo& device, const Pin& pin) {
  const Shape& shape = problem.shape;
  runtime::Plan plan;
  const bool has_keys = problem.stored_batch() > 0 && shape.heads > 0 && shape.keys > 0;
  Launch main = has_keys ? choose_main(problem, device, pin, plan) : Launch{};
  const auto config = has_keys ? main.kernel.config<BackwardConfig>() : config_without_keys(problem);
  main.splits = has_keys ? choose_parts(problem, main.kernel, device, pin) : parts_without_keys(problem);
  const BackwardLayout layout(problem, config, main.splits, device);
  const std::int64_t tiles = (layout.whole_tiles + (layout.tiles - layout.whole_tiles) * layout.slices) * config.chunks;
  const std::int64_t query_cells = layout.query_blocks * shape.heads * (config.block_queries / cell_queries);
  const std::int64_t key_blocks = layout.whole_blocks + layout.summed_blocks;
  if (const std::int64_t most = std::max({tiles, query_cells, key_blocks}); most > max_tiles) {
    core::reject(BackwardProblem::operation, "q and k have ", most, " blocks of tokens, and one call takes ", max_tiles,
                 "; split the batch");
  }

  const auto add_rows = [&](const runtime::KernelSource& source, std::int64_t warps,
                            Element mask_type = Element::boolean) {
    const RowsConfig rows{problem.element, mask_type, static_cast<int>(touches_in_chunks(problem))};
    if (warps == 0) return;
    plan.launches.push_back({Kernel::of(source, rows, rows_warps * warp_size, 1),
                             ceil_div<std::int64_t>(warps, rows_warps),
                             &source == &sink_gradient ? rows_warps * tile::chunk_bytes : 0});
  };
  if (problem.packed && query_cells > 0) {
    plan.launches.push_back(BlockList(*problem.packed, Side::queries, config.block_queries).plan());
  }
  // It also clears the counter of tiles, and a plan with no launch would leave the mask's gradient unwritten.
  const std::int64_t least = has_keys || problem.has_grad_mask ? 1 : 0;
  add_rows(backward_preparation, std::max(query_cells, least), config.scores.mask_type);
  if (has_keys) {
    if (problem.packed) plan.launches.push_back(BlockList(*problem.packed, Side::keys, config.block_keys()).plan());
    if (problem.has_mask && shape.queries > 0) {
      plan.launches.push_back(MaskSummary(problem, config.block_queries, config.block_keys()).plan());
    }
    main.blocks = main.kernel.source == &hopper_backward ? std::min<std::int64_t>(tiles, device.sm_count) : tiles;
    plan.launches.push_back(main);
  }
  add_rows(backward_finish, layout.summed_blocks * rows_warps + query_cells);
  if (problem.has_grad_sinks) add_rows(sink_gradient, std::int64_t{shape.heads} * rows_warps, config.scores.mask_type);
  plan.workspace_bytes = layout.end;
  require_grids_fit(BackwardProblem::operation, plan, device);
  return plan;
}

}  // namespace warpfit::attn
