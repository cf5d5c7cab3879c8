// The order in which the forward kernels take their tiles, and how Hopper's persistent blocks share them out.
#pragma once

#include <cstdint>

#include "attention/problem.hpp"
#include "kernels/attention/forward.hpp"
#include "kernels/attention/schedule.hpp"

namespace warpfit::attn {

/// Whether later queries see more keys than earlier ones.
[[nodiscard]] bool tiles_grow(const Problem& problem);

[[nodiscard]] Schedule query_schedule(const Problem& problem, const ForwardConfig& config, std::int64_t l2_bytes);

/// Whether the Hopper kernel draws its `tiles` from a counter in the workspace. Otherwise they are dealt out.
[[nodiscard]] bool counts_tiles(const Problem& problem, const ForwardConfig& config, std::int64_t tiles,
                                const runtime::DeviceInfo& device);

}  // namespace warpfit::attn
