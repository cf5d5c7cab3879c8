// The forward kernels as the runtime knows them, and the workspace that they share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "attention/packed.hpp"
#include "attention/problem.hpp"
#include "kernels/attention/forward.hpp"
#include "kernels/attention/mask_summary.hpp"
#include "runtime/kernel.hpp"

namespace warpfit::attn {

enum class Family : std::uint8_t { hopper, portable };

/// A family has a kernel for each precision.
[[nodiscard]] const runtime::KernelSource& forward_kernel(Family family, Precision precision);
[[nodiscard]] Precision precision_of(const ForwardConfig& config);

extern const runtime::KernelSource mask_summary;

/// The head size that a kernel is compiled for.
[[nodiscard]] int bucket_of(int head_size);

/// Whether every row can be read in aligned pieces of `unit` bytes.
[[nodiscard]] bool reads_in_units(const Matrices& tensor, int columns, Element element, int unit);

[[nodiscard]] ScoreConfig score_config(const Problem& problem);
[[nodiscard]] std::string print(const ScoreConfig& config);
[[nodiscard]] std::string print_forward(const runtime::Kernel& kernel);

/// What the exact Hopper kernel would be compiled with, if the problem's sequences were packed.
[[nodiscard]] ForwardConfig packed_hopper_config(Problem problem, const runtime::DeviceInfo& device,
                                                 const runtime::Pin& pin);

[[nodiscard]] inline BlockList query_blocks(const Packed& packed, const ForwardConfig& config) {
  return {packed, Side::queries, config.block_queries()};
}

/// `ForwardArguments::lead`.
[[nodiscard]] int lead_rows(const ForwardConfig& config, int queries);

/// The tiles that an untuned kernel takes, and how long they keep the busiest SM, as `Workload::time` counts.
struct ForwardEstimate {
  ForwardConfig config;
  double time;
};

[[nodiscard]] ForwardEstimate estimate_forward(const Problem& problem, const runtime::DeviceInfo& device, Family family,
                                               Precision precision);

/// For packed sequences, an upper bound.
[[nodiscard]] std::int64_t tile_count(const Problem& problem, const ForwardConfig& config);

/// Whether some tiles of queries see fewer keys than others.
[[nodiscard]] bool has_uneven_tiles(const Problem& problem);

/// The workspace holds the tile counter, if there is one, and from this offset the mask's summary or the
/// list of blocks.
inline constexpr std::size_t summary_offset = 16;

/// Where those end, and a Preparation's part starts.
[[nodiscard]] std::size_t preparation_offset(const Problem& problem, const ForwardConfig& config);

}  // namespace warpfit::attn
