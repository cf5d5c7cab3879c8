#include "gemm/model.hpp"

#include <algorithm>
#include <cmath>

namespace warpfit::mm {
namespace {

constexpr double memory_bytes_per_clock = 18.0;

/// Hidden traffic still draws power, and so slows the clock. Each `share` says by how much of its own time.
struct Costs {
  double l2_bytes_per_clock;
  double l2_share;
  double memory_share;
  double busy_share;  // Of the products, where memory is the limit.
  double idle_share;  // How much of the time that a partial wave leaves idle comes back as a faster clock.
  double least_step_clocks;
  double least_column_clocks;  // One SM's reads from memory add this to it, for each column of the tile.
  double tile_clocks;
  double launch_clocks;
  double part_clocks;  // The sum reads its parts one after another.
  double part_bytes;   // What a split's partial sum costs to write and to read, as memory traffic.
};

// Fitted to over a thousand timings on an H200, as are the figures in `hopper_overheads`.
constexpr Costs hopper_costs{.l2_bytes_per_clock = 77.0,
                             .l2_share = 0.05,
                             .memory_share = 0.43,
                             .busy_share = 0.05,
                             .idle_share = 0.6,
                             .least_step_clocks = 200.0,
                             .least_column_clocks = 0.76,
                             .tile_clocks = 400.0,
                             .launch_clocks = 1700.0,
                             .part_clocks = 360.0,
                             .part_bytes = 6.4};
constexpr Costs portable_costs{.l2_bytes_per_clock = 48.0,
                               .l2_share = 0.25,
                               .memory_share = 0.0,
                               .busy_share = 0.1,
                               .idle_share = 0.0,
                               .least_step_clocks = 330.0,
                               .least_column_clocks = 0.0,
                               .tile_clocks = 600.0,
                               .launch_clocks = 3000.0,
                               .part_clocks = 0.0,
                               .part_bytes = 16.0};

double tile_area(const Config& config) { return 1.0 * config.block_rows * config.block_columns; }

double math_clocks(const Candidate& candidate) {
  const Config& config = candidate.config;
  // Bytes of a that are multiplied by one column in a clock. Fewer row tiles mean more reads of shared memory.
  const double rate = candidate.is_hopper ? 4096.0 : 2048.0 * config.row_tiles / (config.row_tiles + 0.5);
  return tile_area(config) * config.step_bytes / rate;
}

double step_clocks(const Problem& problem, const Candidate& candidate, const Costs& costs, int sms) {
  const Config& config = candidate.config;
  const double math = math_clocks(candidate);
  const int loaded_rows =
      std::min(config.block_rows, problem.rows) / config.blocks_across() + config.block_columns / config.blocks_down();
  const double slowdown = candidate.is_hopper && candidate.splits_sectors ? 1.9 : 1.0;
  const double loads = slowdown * loaded_rows * config.step_bytes / costs.l2_bytes_per_clock;
  // The tiles of a wave form a square, whose two sides come from memory.
  const double misses = 2.0 * std::sqrt(tile_area(config) / sms) * config.step_bytes / memory_bytes_per_clock;
  const double least = costs.least_step_clocks + costs.least_column_clocks * config.block_columns;
  return std::max({math, loads, least}) + costs.l2_share * loads + costs.memory_share * misses;
}

double hopper_overheads(const Problem& problem, const Config& config, const Sharing& sharing, double memory_rate) {
  const bool shares = sharing.tiles > 0;
  const double handover =
      490.0 + 0.157 * tile_area(config) + 715.0 * ceil_div(sharing.tiles, std::max(sharing.helpers, 1));
  const double cluster_start = 690.0;
  // A weight that several clusters read passes through both halves of L2.
  const double second_read = 0.058 * problem.columns * problem.depth * bytes_of(config.element) / memory_rate;
  return (shares ? handover : 0.0) + (config.cluster_blocks > 1 ? cluster_start : 0.0) +
         (problem.rows > config.block_rows * config.blocks_down() ? second_read : 0.0);
}

}  // namespace

Sharing share_last_wave(const Problem& problem, const Config& config, int64_t clusters) {
  // Writing a tile's sums, or reading them, takes about four steps, and then a fence that is the same for any tile.
  constexpr int copy_steps = 4;
  constexpr double fence_clocks = 2000.0;
  constexpr double shortest_step_clocks = 245.0;
  const double step = std::max(math_clocks({.config = config, .is_hopper = true}), shortest_step_clocks);
  const int handover_steps = copy_steps + static_cast<int>(fence_clocks / step);
  const auto tiles = static_cast<int>(tile_count(problem, config) % clusters);
  if (tiles == 0) return {};
  const int helpers = static_cast<int>(std::min<int64_t>(clusters - tiles, tiles));
  const int turns = ceil_div(tiles, helpers);
  const int tail_steps = (step_count(problem, config) - turns * handover_steps) / (turns + 1);
  return tail_steps >= handover_steps + copy_steps ? Sharing{tiles, tail_steps, helpers} : Sharing{};
}

Sharing sharing_of(const Problem& problem, const Candidate& candidate, int sms) {
  if (!candidate.is_hopper || candidate.splits > 1) return {};
  return share_last_wave(problem, candidate.config, sms / candidate.config.cluster_blocks);
}

double estimate_clocks(const Problem& problem, const Candidate& candidate, int sms) {
  constexpr double store_clocks = 0.024;  // For each element of a result that leaves between two tiles.
  const Config& config = candidate.config;
  const Costs& costs = candidate.is_hopper ? hopper_costs : portable_costs;
  const double step = step_clocks(problem, candidate, costs, sms);
  double tile = ceil_div(step_count(problem, config), candidate.splits) * step + costs.tile_clocks;
  if (candidate.is_hopper && !config.defers()) tile += store_clocks * tile_area(config);

  const Sharing sharing = sharing_of(problem, candidate, sms);
  const int clusters = sms / config.cluster_blocks;
  const double waves = static_cast<double>(tile_count(problem, config) * candidate.splits) / clusters;
  // Only tensor cores that are busy reach the power limit.
  const double useful = math_clocks(candidate) * std::min(1.0, 1.0 * problem.rows / config.block_rows) / step;
  const double longest = std::ceil(waves) * tile - sharing.tail_steps * step;
  const double busy = std::lerp(longest, waves * tile, costs.idle_share * useful);

  const double memory_rate = memory_bytes_per_clock * sms;
  const double operand_bytes = 1.0 * (problem.rows + problem.columns) * problem.depth * bytes_of(config.element);
  double clocks = std::max(busy, operand_bytes / memory_rate) + costs.busy_share * busy;
  if (candidate.is_hopper) clocks += hopper_overheads(problem, config, sharing, memory_rate);
  if (candidate.splits > 1) {
    const double part = costs.part_clocks + costs.part_bytes * problem.rows * problem.columns / memory_rate;
    clocks += costs.launch_clocks + candidate.splits * part;
  }
  return clocks;
}

}  // namespace warpfit::mm
