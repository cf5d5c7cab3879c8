#include "attention/coded_tiling.hpp"

#include <array>
#include <utility>

namespace warpfit::attn {
namespace {

/// What a consumer has beside its output, its addresses and its softmax. A mask may then spill a few scalars, which
/// costs less than a smaller tiling would.
int free_registers(const ForwardConfig& config) { return (config.warps == 8 ? 240 : 160) - config.value_size / 2 - 8; }

}  // namespace

ForwardConfig coded_tiling(ForwardConfig config, const runtime::DeviceInfo& device, const runtime::Pin& pin) {
  // Three consumers beat two with longer blocks, and after that the longest block wins. Those over 192 keys gain
  // nothing, and make the scales coarser.
  constexpr std::array<std::pair<int, int>, 6> tilings{{{12, 192}, {12, 128}, {8, 192}, {8, 128}, {8, 96}, {8, 64}}};
  const int most_warps = pin.setting("warps", {8, 12}).value_or(12);
  const int most_keys = pin.setting("block_keys", {128, 192}).value_or(192);
  const auto fits = [&] { return ForwardStorage(config).end <= device.shared_bytes_per_block; };
  config.stages = 2;
  for (const auto& [warps, block_keys] : tilings) {
    config.warps = warps;
    config.block_keys = block_keys;
    // A consumer holds its weights, and either their scores or their product. Weights in 16 bits take the place of
    // their scores as they are made.
    const int weights = block_keys * bytes_of(config.value_type()) / 8;
    const int part = config.part_columns() / 2;
    const int room = free_registers(config);
    config.overlaps_weights = static_cast<int>(config.staged() && part + block_keys / 4 + weights + 12 <= room);
    const int needed = config.staged() ? weights + max(block_keys / 2, part) : block_keys / 2 + 16;
    if (warps <= most_warps && block_keys <= most_keys && needed <= room && fits()) break;
  }
  config.query_stages = 2;
  if (!fits()) config.query_stages = 1;
  for (config.stages = 4; config.stages > 2 && !fits();) --config.stages;
  return config;
}

}  // namespace warpfit::attn
