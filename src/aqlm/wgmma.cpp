// Chooses the tiles of the kernel that decodes inside the product, and launches it.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "aqlm/kernels.hpp"
#include "core/bounded_list.hpp"
#include "kernels/aqlm/linear_wgmma.hpp"
#include "runtime/execute.hpp"

namespace warpfit::aqlm {
namespace {

using runtime::DeviceInfo;
using runtime::Launch;
using runtime::Pin;

/// The most features of a tile follow from the registers that its rows leave, and its spans from shared memory.
struct Tiling {
  int rows;
  int warps;
  int spans;
};

constexpr std::array<Tiling, 9> tilings{{{8, 16, 4},
                                         {16, 16, 4},
                                         {32, 16, 4},
                                         {64, 16, 4},
                                         {96, 12, 2},
                                         {128, 12, 2},
                                         {160, 8, 1},
                                         {192, 8, 1},
                                         {256, 8, 1}}};
constexpr std::array<int, 8> part_counts{1, 2, 3, 4, 6, 8, 12, 16};
constexpr int fewest_stages = 3;
constexpr int most_stages = 8;
constexpr std::int64_t most_tiles = 1 << 26;  // So that all their parts can be counted in an int.

int steps_of(const Config& config, const Layer& layer) {
  return ceil_div(layer.in_features, config.spans * wgmma::span_columns);
}

/// Tiles are as narrow as leaves a block for each, and as wide as can be where blocks take several.
wgmma::Schedule schedule_of(const Config& config, const Layer& layer, int rows, int parts, int blocks) {
  const int steps = steps_of(config, layer);
  const int batches = ceil_div(rows, config.batch_rows);
  const int wanted = max(blocks / batches / parts, ceil_div(layer.out_features, wgmma::most_tile_features(config)));
  const int features = round_up(ceil_div(layer.out_features, wanted), wgmma::warp_features);
  const int feature_tiles = ceil_div(layer.out_features, features);
  const int pieces = parts * feature_tiles * batches;
  const int shared = config.joins != 0 ? blocks + pieces % blocks : 0;
  return {.tile_rows = config.batch_rows,
          .tile_features = features,
          .pieces = pieces - shared,
          .part_steps = ceil_div(steps, parts),
          .share_steps = ceil_div(shared * steps, blocks),
          .shared_steps = shared * steps,
          .steps = {steps},
          .parts = {parts},
          .feature_tiles = {feature_tiles}};
}

std::size_t flag_bytes(const Config& config, std::int64_t blocks) {
  return round_up<std::size_t>(sizeof(std::uint64_t) * blocks * config.warps, runtime::workspace_alignment);
}

// Costs are clocks of an SM, fitted on an H200.

/// For 16 columns of a tile. Shared memory serves 128 bytes a clock to the lookups, the products and TMA alike.
double column_cost(const Config& config, int features) {
  const int groups = ceil_div(features, wgmma::group_features);
  const double charged = features + (groups * wgmma::group_features - features) / 3.0;  // Idle warps are not free.
  const double code_bytes = charged * wgmma::span_bytes(config.scheme) / 4;
  const double entry_bytes = charged * config.scheme.codebooks * 2.0 * tile::chunk_bytes;
  const double shared = (entry_bytes + 2 * code_bytes + (groups + 1) * config.batch_rows * 32.0) / 128;
  const double tensor = groups * config.batch_rows / 2.0;
  const double latency = 42 + config.batch_rows / 2.0;  // Of a warpgroup that has the SM to itself.
  return std::max(std::max(shared, tensor) + std::min(shared, tensor) / 5 + 8.0 / groups, latency);
}

double cost_of(const Config& config, const wgmma::Schedule& schedule, const LinearProblem& problem, int blocks,
               const DeviceInfo& device) {
  constexpr double finish_cost = 1000;
  constexpr double finish_round_cost = 800;  // It loads five parts at a time.
  constexpr double partial_sums_a_clock = 450;
  constexpr double meeting_cost = 7000;
  const double step = column_cost(config, schedule.tile_features) * config.spans * wgmma::span_columns / 16;
  const double store = schedule.tile_features * std::min(config.batch_rows, problem.rows) / 6.0;
  double cost = ceil_div(schedule.pieces, blocks) * (schedule.part_steps * step + store);
  if (config.joins != 0) {
    // Blocks with shares no longer read the same input at the same time, so L2 must keep all that their tiles cover.
    const int batches = ceil_div(schedule.shared_steps / schedule.steps.value, schedule.feature_tiles.value);
    const double input_bytes = 2.0 * batches * config.batch_rows * problem.layer.in_features;
    const double out_of_step = 2 * input_bytes > static_cast<double>(device.l2_bytes) ? 1.2 : 1.05;
    cost += schedule.share_steps * step * out_of_step + meeting_cost + 3 * store;
  }
  if (schedule.parts.value > 1) {
    cost += finish_cost + finish_round_cost * ceil_div(schedule.parts.value, 5);
    cost += schedule.parts.value / partial_sums_a_clock * problem.rows * problem.layer.out_features;
  }
  return cost;
}

/// Of `dequantize` and then the GEMM, which is no faster for fewer rows than 160.
double dense_cost(const LinearProblem& problem, const DeviceInfo& device) {
  const Layer& layer = problem.layer;
  const double tile_steps = layer.in_features / 16.0 * layer.out_features / 128 / device.sm_count;
  return 10000 + tile_steps * (1.31 * std::max(problem.rows, 160) + 340 + 100 * layer.scheme.codebooks);
}

std::optional<Config> configure(Config config, const Tiling& tiling, const DeviceInfo& device) {
  const int span_bytes = wgmma::span_bytes(config.scheme);
  config.batch_rows = tiling.rows;
  config.warps = tiling.warps;
  // TMA moves at least a chunk of each row.
  for (config.spans = max(tiling.spans, tile::chunk_bytes / span_bytes);
       wgmma::code_row_bytes(config) >= tile::chunk_bytes; config.spans /= 2) {
    const int stage = wgmma::stage_pitch(config) + tile::pipeline_barrier_bytes(1);
    config.stages = min((device.shared_bytes_per_block - config.entry_bytes()) / stage, most_stages);
    if (config.stages >= fewest_stages) return config;
  }
  return std::nullopt;
}

/// Taller tiles than the first that holds all rows only add zeros. Much lower ones repeat too many lookups.
core::BoundedList<int, tilings.size()> likely_heights(int rows) {
  core::BoundedList<int, tilings.size()> heights;
  for (const Tiling& tiling : tilings) {
    if (4 * tiling.rows >= min(rows, 256) && (tiling.rows >= rows || tiling.rows >= 32)) heights.push_back(tiling.rows);
    if (tiling.rows >= rows) break;
  }
  return heights;
}

}  // namespace

std::optional<Tiles> tile_wgmma(const Config& base, const LinearProblem& problem, const DeviceInfo& device,
                                const Pin& pin) {
  const Layer& layer = problem.layer;
  const int sms = max(pin.setting("sms").value_or(device.sm_count), 1);
  const auto heights = likely_heights(problem.rows);
  const std::optional<int> pinned_rows = pin.setting("rows", {heights.begin(), heights.end()});
  const std::optional<int> pinned_parts = pin.setting("parts", part_counts);
  const std::optional<int> pinned_joins = pin.setting("joins", {0, 1});

  std::optional<Launch> best;
  double least = 0;
  const auto consider = [&](Config config, int parts, int joins) {
    if (parts != pinned_parts.value_or(parts) || joins != pinned_joins.value_or(joins)) return;
    config.joins = joins;
    const wgmma::Schedule schedule = schedule_of(config, layer, problem.rows, parts, sms);
    if ((parts - 1) * schedule.part_steps >= schedule.steps.value) return;
    const double cost = cost_of(config, schedule, problem, sms, device);
    if (best && cost >= least) return;
    least = cost;
    best = {runtime::Kernel::of(wgmma_kernel, config, config.warps * warp_size + warpgroup_size, 1),
            joins != 0 ? sms : min(schedule.pieces, sms), wgmma::shared_bytes(config), parts};
  };
  for (const Tiling& tiling : tilings) {
    if (pinned_rows ? tiling.rows != *pinned_rows : std::ranges::count(heights, tiling.rows) == 0) continue;
    const std::optional<Config> config = configure(base, tiling, device);
    if (!config) continue;
    const std::int64_t tiles = std::int64_t{ceil_div(problem.rows, tiling.rows)} *
                               ceil_div(layer.out_features, wgmma::most_tile_features(*config));
    if (tiles > most_tiles) continue;
    for (const int parts : part_counts) {
      if (parts == 1 || parts * tiles <= sms) consider(*config, parts, 0);
    }
    const bool shares_fit = std::int64_t{2} * sms * steps_of(*config, layer) <= max_extent;
    if (tiles > sms && tiles % sms != 0 && shares_fit) consider(*config, 1, 1);
  }
  if (!best) return std::nullopt;
  return Tiles{*best, least < dense_cost(problem, device)};
}

std::size_t handover_bytes(const Launch& launch) {
  const auto config = launch.kernel.config<Config>();
  return flag_bytes(config, launch.blocks) +
         sizeof(float) * launch.blocks * wgmma::most_tile_features(config) * config.batch_rows;
}

void launch_wgmma(const Arguments& arguments, const Launch& launch, runtime::Stream& stream) {
  using std::uint32_t;
  using std::uint64_t;
  const auto config = launch.kernel.config<Config>();
  const Layer& layer = arguments.layer;
  auto schedule = schedule_of(config, layer, arguments.rows, launch.splits, static_cast<int>(launch.blocks));
  for (tile::Divisor* divisor : {&schedule.steps, &schedule.parts, &schedule.feature_tiles}) {
    *divisor = tile::Divisor::of(divisor->value);
  }
  constexpr uint64_t span_row_bytes = uint64_t{2} * wgmma::span_columns;
  const uint64_t spans = layer.in_features / wgmma::span_columns;
  WgmmaArguments all{
      .input = stream.encode({.data = arguments.input.data,
                              .sizes = {wgmma::span_columns, static_cast<uint64_t>(arguments.rows), spans, 1, 1},
                              .stride_bytes = {static_cast<uint64_t>(2 * arguments.input.row_stride), span_row_bytes},
                              .box = {wgmma::span_columns, static_cast<uint32_t>(config.batch_rows),
                                      static_cast<uint32_t>(config.spans), 1, 1}}),
      .codes = stream.encode(
          {.data = layer.codes.data,
           .element_bytes = 1,
           .sizes = {spans * wgmma::span_bytes(layer.scheme), static_cast<uint64_t>(layer.out_features), 1, 1, 1},
           .stride_bytes = {static_cast<uint64_t>(layer.codes.row_stride)},
           .box = {static_cast<uint32_t>(wgmma::code_row_bytes(config)), static_cast<uint32_t>(schedule.tile_features),
                   1, 1, 1},
           .swizzle_bytes = wgmma::code_row_bytes(config)}),
      .common = arguments,
      .schedule = schedule};
  if (config.joins != 0) {
    void* workspace = arguments.partial;
    void* sums = static_cast<std::byte*>(workspace) + flag_bytes(config, launch.blocks);
    all.handover = {static_cast<uint64_t*>(workspace), static_cast<Words<4>*>(sums)};
  }
  stream.launch(launch, &all);
}

}  // namespace warpfit::aqlm
