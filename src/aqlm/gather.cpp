// Cuts a problem up for aqlm_gather. Times are in units of 0.6 nanoseconds, and were fitted on an H200.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "aqlm/kernels.hpp"

namespace warpfit::aqlm {
namespace {

using runtime::Launch;

constexpr int most_stages = 4;
constexpr int most_strips = 16;

/// Of a block with this many features, rows and steps.
double block_time(const Config& config, int features, int rows, int steps, bool leaves_parts) {
  constexpr double start_steps = 2.6;
  const double lookups = features * (config.entry_chunks() == 1 ? 8.0 : 4.0);  // L2 sends two chunks as one.
  // Each step waits for its codes, and multiplies the whole tile however little of it is in use.
  const double latency = 290 + 0.85 * lookups + gather::tile_features(config) * (1.4 + config.batch_rows / 47.0);
  const double parts = leaves_parts ? 0.3 * features * rows : 0;  // Written, and read by another kernel.
  return (steps + start_steps) * std::max(lookups + 3.5 * rows, latency) + parts;
}

/// Blocks that start early, beside the kernel ahead, may pair up on an SM and leave another idle. That slows full ones.
double crowding(const Launch& launch, bool are_full, const runtime::DeviceInfo& device) {
  const bool may_pair = 2 * (launch.shared_bytes + device.reserved_shared_bytes) <= device.shared_bytes_per_sm;
  return may_pair && are_full && launch.splits > 1 && launch.blocks <= device.sm_count ? 1.15 : 1.0;
}

/// Each batch of rows gathers the weights anew, while `dequantize` and the GEMM gather them once, but write them. Only
/// Hopper has batches so tall that two can win, or one lose.
bool beats_dense(const LinearProblem& problem, const runtime::DeviceInfo& device, double time) {
  const Layer& layer = problem.layer;
  if (problem.rows <= 128 || layer.in_features == 0) return true;
  if (problem.rows > 512 || !device.features.has(Feature::warpgroup_mma)) return false;
  const double entries = layer.in_features / 8.0 * layer.out_features / device.sm_count;
  const double to_write = layer.scheme.in_group == chunk_elements ? 2.8 : 2.1;
  return time < 9700 + entries * (to_write + round_up(problem.rows, 64) / 292.0);
}

}  // namespace

std::optional<Tiles> tile_gather(Config config, const LinearProblem& problem, const runtime::DeviceInfo& device,
                                 const runtime::Pin& pin) {
  const Layer& layer = problem.layer;
  const bool on_warpgroups = device.features.has(Feature::warpgroup_mma);
  const int rows = std::min(problem.rows, on_warpgroups ? 256 : 128);
  config.batch_rows = static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(rows, 32))));
  const int sms = std::max(pin.setting("sms").value_or(device.sm_count), 1);
  const int steps = std::max(ceil_div(layer.in_features, gather::step_columns), 1);
  const std::optional<int> pinned_features = pin.setting("features", {128, 256});
  const std::optional<int> pinned_strips = pin.setting("strips", {1, 2, 4, 8});

  std::optional<Launch> best;
  double least = 0;
  for (const int tile_features : {128, 256}) {
    config.row_tiles = on_warpgroups ? 1 : tile_features / 128;
    config.warps = tile_features / 16 / config.row_tiles;
    config.stages = std::min(device.shared_bytes_per_block / gather::stage_bytes(config), most_stages);
    const bool fits = tile_features == 128 ? config.stages >= 2 : config.stages >= 3 && config.batch_rows <= 128;
    if (!fits || pinned_features.value_or(tile_features) != tile_features) continue;
    const runtime::Kernel kernel = runtime::Kernel::of(gather_kernel, config, config.warps * warp_size, 1);
    const Work work = work_of(kernel, layer, problem.rows);
    for (int wanted = 1; wanted <= std::min(steps, most_strips); ++wanted) {
      const int strip_steps = ceil_div(steps, clamp(pinned_strips.value_or(wanted), 1, steps));
      const int strips = ceil_div(steps, strip_steps);
      const std::int64_t range_blocks = std::int64_t{strips} * work.batches;
      // Ranges shrink until they fill the last wave.
      const auto filled = round_up<std::int64_t>(ceil_div(layer.out_features, tile_features) * range_blocks, sms);
      const int features = work.range_features(layer.out_features, filled / range_blocks);
      const std::int64_t blocks = range_blocks * ceil_div(layer.out_features, features);
      const Launch launch{kernel, blocks, work.shared_bytes, strips};
      const double time = static_cast<double>(ceil_div<std::int64_t>(blocks, sms)) *
                          block_time(config, features, rows, strip_steps, strips > 1) *
                          crowding(launch, features == tile_features, device);
      if (best && time >= least) continue;
      best = launch;
      least = time;
    }
  }
  if (!best) return std::nullopt;
  return Tiles{*best, beats_dense(problem, device, least)};
}

}  // namespace warpfit::aqlm
