// Cuts a problem up for aqlm_gather. Time is counted in entries that one SM takes from L2 while all the others do.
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
  constexpr double start_steps = 2;
  const double loads = features * (config.entry_chunks() == 1 ? 8.0 : 4.0) + 2.5 * rows;  // L2 sends two chunks as one.
  const double latency = 600 + 2.5 * gather::tile_features(config);      // Each step waits for its codes.
  const double parts = leaves_parts ? 0.5 * features * rows + 2000 : 0;  // Written, and read by another kernel.
  return (steps + start_steps) * std::max(loads, latency) + parts;
}

/// Two thirds of the SMs are enough to keep L2 busy.
double waves_of(std::int64_t blocks, int sms) {
  const std::int64_t whole = blocks / sms;
  const double rest = static_cast<double>(blocks % sms) / sms;
  return static_cast<double>(whole) + (rest == 0 ? 0.0 : std::max(rest, 0.7));
}

}  // namespace

std::optional<Launch> tile_gather(Config config, const LinearProblem& problem, const runtime::DeviceInfo& device,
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
      const double time = waves_of(blocks, sms) * block_time(config, features, rows, strip_steps, strips > 1);
      if (best && time >= least) continue;
      best = Launch{kernel, blocks, work.shared_bytes, strips};
      least = time;
    }
  }
  return best;
}

}  // namespace warpfit::aqlm
