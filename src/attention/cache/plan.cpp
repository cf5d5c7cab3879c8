// Fits the attending kernel's tiles to the device, and decides whether to split keys. Lengths are unknown here.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>

#include "attention/cache/kernels.hpp"
#include "attention/cache/slot_line.hpp"
#include "attention/cache/timing.hpp"
#include "attention/forward_kernels.hpp"
#include "attention/tiling.hpp"
#include "core/errors.hpp"

namespace warpfit::attn::cache {
namespace {

using runtime::DeviceInfo;
using runtime::Kernel;
using runtime::Pin;

constexpr int max_thread_registers = 255;
constexpr int most_stages = 3;
constexpr int enough_bytes_in_flight = 64 * 1024;  // On an SM, for the fastest memory.
constexpr int lone_block_sequences = 2;
constexpr int most_whole_steps = 28;
// With this many sequences for each share, even one that is far longer than the others ends in time undivided.
constexpr int most_share_sequences = 64;

tile::Copy copy_mode(const Problem& problem, const DeviceInfo& device) {
  if (!reads_in_chunks(problem)) return tile::Copy::elements;
  const bool narrows = problem.cache_element == Element::bfloat16 && !device.features.has(Feature::bfloat16);
  return device.features.has(Feature::async_copy) && !narrows ? tile::Copy::async : tile::Copy::chunks;
}

bool reads_in_boxes(const Problem& problem, const DeviceInfo& device) {
  const std::string_view name = attend_kernel.name;
  return !hopper_refusal(name, problem, device, reads_in_chunks(problem),
                         {problem.keys.tokens, problem.values.tokens}) &&
         !SlotLine::refusal(name, problem, box_keys);
}

int registers(const AttendConfig& config) {
  const int fragments = config.row_tiles * (config.value_size + config.warp_keys) / 2;
  const int step_bytes = config.step_bytes(config.head_size + config.value_size);
  const int staged = config.copy == tile::Copy::async ? 0 : step_bytes / (4 * config.warps() * warp_size);
  return fragments + staged + 40 + 10 * config.row_tiles;
}

/// How many blocks an SM holds at once, up to `blocks_per_sm`; 0 if one does not fit.
int resident_blocks(const AttendConfig& config, const DeviceInfo& device) {
  const int threads = config.warps() * warp_size;
  const int shared_bytes = AttendStorage(config).end;
  if (shared_bytes > device.shared_bytes_per_block || threads > device.threads_per_block ||
      threads * (max_thread_registers + 1) > device.registers_per_sm) {
    return 0;
  }
  return std::min(device.shared_bytes_per_sm / (shared_bytes + device.reserved_shared_bytes), blocks_per_sm);
}

/// Takes as many stages as leave room for a second block, or failing that as many as fit.
bool fit_stages(AttendConfig& config, const DeviceInfo& device) {
  const bool ring = config.copy == tile::Copy::async;
  // FP8 always has two blocks on an SM, and with boxes their two stages each are enough to keep memory busy.
  const int most = config.boxes != 0 && config.float8() ? 2 : most_stages;
  for (int blocks = blocks_per_sm; blocks > 0; --blocks) {
    for (config.stages = ring ? most : 1; config.stages >= (ring ? 2 : 1); --config.stages) {
      if (resident_blocks(config, device) >= blocks) return true;
    }
  }
  return false;
}

/// Takes the first tiling that fits and that the rows are many enough for.
std::optional<AttendConfig> fit(const Problem& problem, int rows, const DeviceInfo& device) {
  struct Tiling {
    int more_rows_than, row_warps, key_warps, row_tiles, warp_keys;
  };
  // The last four are for wide heads, which leave room for only a few keys.
  constexpr std::array<Tiling, 10> tilings{{{64, 4, 1, 2, 64},
                                            {64, 4, 1, 2, 32},
                                            {32, 4, 1, 1, 64},
                                            {32, 4, 1, 1, 32},
                                            {16, 2, 2, 1, 32},
                                            {0, 1, 4, 1, 16},
                                            {0, 2, 2, 1, 16},
                                            {0, 4, 1, 1, 16},
                                            {0, 2, 1, 1, 16},
                                            {0, 1, 1, 1, 16}}};
  const Shape& shape = problem.shape;
  AttendConfig config{.element = problem.element,
                      .cache_element = problem.cache_element,
                      .head_size = bucket_of(shape.head_size),
                      .paged = static_cast<int>(problem.paged),
                      .copy = copy_mode(problem, device),
                      .scores = score_config(problem)};
  const bool in_boxes = reads_in_boxes(problem, device);
  std::optional<AttendConfig> spilling;
  for (const int chunks : {1, 2, 4, 8}) {
    config.value_chunks = chunks;
    config.value_size = round_up(bucket_of(shape.value_size) / chunks, 32);
    for (const Tiling& tiling : tilings) {
      config.row_warps = tiling.row_warps;
      config.key_warps = tiling.key_warps;
      config.row_tiles = tiling.row_tiles;
      config.boxes = static_cast<int>(in_boxes && tiling.row_warps == 1 && chunks == 1);
      // Where the warps share out the keys, a step of FP8 has as many bytes as another.
      config.warp_keys =
          tiling.warp_keys * (config.float8() && tiling.row_warps == 1 && config.head_size <= 128 ? 2 : 1);
      if (rows <= tiling.more_rows_than || !fit_stages(config, device)) continue;
      if (registers(config) <= max_thread_registers) return config;
      spilling = config;
    }
  }
  return spilling;
}

/// The tiling with the most rows that the call fills, or where there is little to read one with fewer.
AttendConfig choose(const Problem& problem, const DeviceInfo& device) {
  std::optional<AttendConfig> config = fit(problem, packed_rows(problem.shape), device);
  if (!config) {
    core::reject(Problem::operation, "head size ", problem.shape.head_size, " does not fit the ",
                 device.shared_bytes_per_block, " bytes of shared memory of ", device.name, "; use a smaller head");
  }
  const Timing timing(problem, device.sm_count);
  const int own_rows = config->block_rows();
  int best = own_rows;
  for (int rows = own_rows / 2; rows >= fewest_block_rows; rows /= 2) {
    if (timing.of_attending(rows) < timing.of_attending(best)) best = rows;
  }
  return best == own_rows ? *config : fit(problem, best, device).value_or(*config);
}

AttendConfig tune(const Problem& problem, AttendConfig config, const DeviceInfo& device, const Pin& pin) {
  if (packed_rows(problem.shape) > fewest_block_rows) {
    const auto rows = pin.setting("rows", {config.block_rows() / 2, 2 * config.block_rows()});
    if (rows) config = fit(problem, std::max(*rows, 1), device).value_or(config);
  }
  bool fits = true;
  if (config.row_warps == 1 && config.key_warps > 1) {
    if (const auto warps = pin.setting("warps", {2, 4, 8}); warps == 2 || warps == 4 || warps == 8) {
      config.key_warps = *warps;
      fits = fit_stages(config, device);
    }
  }
  if (config.copy == tile::Copy::async) {
    config.stages = std::clamp(pin.setting("stages", {2, 3}).value_or(config.stages), 2, most_stages);
  }
  if (!fits || resident_blocks(config, device) == 0) {
    core::reject(Problem::operation, "WARPFIT_KERNEL names tiles that do not fit ", device.name,
                 "; unset it to run this call");
  }
  return config;
}

bool keeps_memory_busy(const AttendConfig& config) {
  const int steps_in_flight = config.boxes != 0 ? config.stages : config.stages - 1;
  const int bytes_in_flight = steps_in_flight * config.step_bytes(config.head_size + config.value_size);
  // A lone block cannot keep up with converting FP8, or with many rows.
  return bytes_in_flight >= enough_bytes_in_flight && !config.float8() && config.row_warps == 1;
}

/// Whether an SM takes one share. Fewer mean less to merge, and end closer together; but a lone block leaves its SM
/// idle between sequences.
bool streams_alone(const Shape& shape, const AttendConfig& config, const DeviceInfo& device) {
  return keeps_memory_busy(config) &&
         shape.batch * Grid(shape, config).share_blocks <= std::int64_t{lone_block_sequences} * device.sm_count;
}

/// Whether sequences end sooner undivided. They must be so short that one left to run alone cannot matter much.
bool better_whole(const Problem& problem, const AttendConfig& config, const DeviceInfo& device) {
  const StepTiming timing(problem, config, device.sm_count);
  const int resident = resident_blocks(config, device);
  if (timing.steps() > most_whole_steps) return false;
  if (timing.sm_blocks() > resident && !keeps_memory_busy(config)) return false;
  return timing.of_whole(resident) < timing.of_shares();
}

/// Where short sequences leave SMs idle, twice the warps may take them whole in less time than merging would.
AttendConfig widen(const Problem& problem, const AttendConfig& config, const DeviceInfo& device) {
  if (config.boxes == 0 || config.float8() || config.key_warps != 4) return config;
  const StepTiming narrow(problem, config, device.sm_count);
  // An SM has registers for two such blocks only if heads are narrow, and the next kernel needs the other's place.
  if (narrow.sm_blocks() > (config.head_size + config.value_size <= 128 ? 1.0 : 0.5)) return config;
  AttendConfig wide = config;
  wide.key_warps = 8;
  if (narrow.steps() < 4 || narrow.steps() > most_whole_steps || !fit_stages(wide, device)) return config;
  return StepTiming(problem, wide, device.sm_count).of_whole(1) < narrow.of_shares() ? wide : config;
}

/// The shares that fill the GPU once, or 0 where dividing the keys cannot help.
int share_count(const Problem& problem, const AttendConfig& config, int resident) {
  const Shape& shape = problem.shape;
  const Grid grid(shape, config);
  const std::int64_t steps = gap_steps + ceil_div<std::int64_t>(most_keys_seen(problem), config.block_keys());
  const std::int64_t line = shape.batch * steps;
  const auto most = static_cast<int>(std::min(resident / grid.share_blocks, line / (gap_steps + 1)));
  // Blocks of different rows have different amounts of work, which only the GPU's own scheduler evens out.
  const int most_sequences = most * (grid.row_blocks == 1 ? most_share_sequences : 1);
  if (most < 2 || steps < 2 * (gap_steps + 1) || shape.batch >= most_sequences || line > max_length) return 0;

  // A few shares less still keep the memory busy, and may spare sequences of equal length some cuts.
  int best = most;
  for (int shares = most - 1; shares >= most - most / 8; --shares) {
    if (std::gcd(shares, shape.batch) > std::gcd(best, shape.batch)) best = shares;
  }
  return best;
}

/// Whether all that the appending kernel touches comes in aligned runs of eight columns.
bool appends_in_runs(const Problem& problem) {
  const auto in_runs = [](const Matrices& tensor, int columns, Element element) {
    return reads_in_units(tensor, columns, element, 8 * bytes_of(element));
  };
  const Shape& shape = problem.shape;
  const Rotary& rotary = problem.rotary;
  return in_runs(problem.k, shape.head_size, problem.element) &&
         in_runs(problem.v, shape.value_size, problem.element) &&
         in_runs(problem.keys.tokens, shape.head_size, problem.cache_element) &&
         in_runs(problem.values.tokens, shape.value_size, problem.cache_element) &&
         (rotary.pairs == 0 || (in_runs(problem.q, shape.head_size, problem.element) &&
                                in_runs(rotary.cos, rotary.pairs, problem.table_element) &&
                                in_runs(rotary.sin, rotary.pairs, problem.table_element)));
}

void plan_append(const Problem& problem, runtime::Plan& plan) {
  static_assert(max_head_size <= 2 * small_kernel_threads, "a line must fit in a block");
  const int batch = problem.shape.batch;
  const AppendConfig config{problem.element, problem.cache_element, problem.table_element,
                            static_cast<int>(problem.paged), appends_in_runs(problem) ? 8 : 1};
  const Lines lines(problem, config);
  if (lines.all == 0) return;
  if (lines.all > max_length / batch) {
    core::reject(Problem::operation, "one call appends or rotates at most ", max_length,
                 " heads of tokens; split the batch, or feed the prompt in chunks");
  }
  plan.launches.push_back({Kernel::of(append_kernel, config, small_kernel_threads, 1),
                           ceil_div<std::int64_t>(batch * lines.all, small_kernel_threads >> lines.lane_bits), 0});
  plan.workspace_bytes = Workspace(problem).parts;
}

void plan_attend(const Problem& problem, const AttendConfig& config, const DeviceInfo& device, const Pin& pin,
                 runtime::Plan& plan) {
  const Shape& shape = problem.shape;
  const Grid grid(shape, config);
  const auto filling = [&](int blocks) { return share_count(problem, config, blocks * device.sm_count); };
  const int resident = resident_blocks(config, device);
  const int untuned =
      better_whole(problem, config, device) ? 0 : filling(streams_alone(shape, config, device) ? 1 : resident);
  const int shares = pin.setting("shares", {0, filling(1), filling(resident), filling(2 * resident)}).value_or(untuned);
  plan.launches.push_back({Kernel::of(attend_kernel, config, config.warps() * warp_size, 1),
                           (shares == 0 ? shape.batch : shares) * grid.share_blocks, AttendStorage(config).end});
  if (shares == 0) return;

  const std::int64_t rows = std::int64_t{shape.queries} * shape.heads;
  const std::int64_t threads = shape.batch * rows * (grid.record_columns / 4) * merging_lanes(shape, shares);
  plan.launches.push_back({Kernel::of(merge_kernel, MergeConfig{problem.element}, small_kernel_threads, 1),
                           ceil_div<std::int64_t>(threads, small_kernel_threads), 0});
  plan.workspace_bytes =
      Workspace(problem).records + static_cast<std::size_t>(2 * rows * shares * record_bytes(grid.record_columns));
}

}  // namespace

bool reads_in_chunks(const Problem& problem) {
  const Shape& shape = problem.shape;
  return reads_in_units(queries_to_attend(problem, nullptr), shape.head_size, problem.element, tile::chunk_bytes) &&
         reads_in_units(problem.keys.tokens, shape.head_size, problem.cache_element, tile::chunk_bytes) &&
         reads_in_units(problem.values.tokens, shape.value_size, problem.cache_element, tile::chunk_bytes);
}

runtime::Plan plan(const Problem& problem, const DeviceInfo& device, const Pin& pin) {
  const Shape& shape = problem.shape;
  runtime::Plan plan;
  if (shape.batch == 0) return plan;
  plan_append(problem, plan);
  if (shape.heads > 0 && shape.queries > 0) {
    pin.offer(attend_kernel.name);
    if (packed_rows(shape) > fewest_block_rows) pin.offer(prefill_kernel.name);
    const AttendConfig config = choose(problem, device);
    const double time = Timing(problem, device.sm_count).of_attending(config.block_rows());
    if (const auto refusal = plan_prefill(problem, device, pin, time, plan)) {
      plan.passed_over.push_back(*refusal);
      require_portable(Problem::operation, pin, plan, attend_kernel.name);
      plan_attend(problem, tune(problem, widen(problem, config, device), device, pin), device, pin, plan);
    }
  }
  require_grids_fit(Problem::operation, plan, device);
  return plan;
}

}  // namespace warpfit::attn::cache
