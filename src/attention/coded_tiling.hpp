// Fits the tiles of Hopper's 8-bit kernel to the device's registers and shared memory.
#pragma once

#include "kernels/attention/forward.hpp"
#include "runtime/plan.hpp"

namespace warpfit::attn {

/// Completes a `base_config`. Any setting of the pin gives a tiling that fits, so some give the same.
[[nodiscard]] ForwardConfig coded_tiling(ForwardConfig config, const runtime::DeviceInfo& device,
                                         const runtime::Pin& pin = {});

}  // namespace warpfit::attn
