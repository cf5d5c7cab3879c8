// The GPU kernels, and how each divides a problem. Planner and launcher both ask here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "aqlm/problem.hpp"
#include "kernels/aqlm/linear.hpp"

namespace warpfit::aqlm {

extern const runtime::KernelSource table_kernel;
extern const runtime::KernelSource sorted_kernel;
extern const runtime::KernelSource mma_kernel;
extern const runtime::KernelSource wgmma_kernel;
extern const runtime::KernelSource gather_kernel;
extern const runtime::KernelSource general_kernel;
extern const runtime::KernelSource finish_kernel;
extern const runtime::KernelSource dequantize_kernel;

std::string print_scheme(const Scheme& scheme);

/// What a kernel asks of the grid and of each block.
struct Work {
  int parts;  // As in a Division.
  int batches;
  int range_multiple;  // Of a range's features.
  int start_cost;      // What starting a block costs, in features.
  int shared_bytes;

  /// The features of a range, for at most this many of them.
  [[nodiscard]] int range_features(int features, std::int64_t ranges) const {
    return round_up(static_cast<int>(ceil_div<std::int64_t>(features, ranges)), range_multiple);
  }

  [[nodiscard]] Division division(int features, std::int64_t blocks) const {
    return {parts, batches, range_features(features, blocks / parts / batches)};
  }
};

/// Of any kernel but `wgmma_kernel`, which has a schedule of its own. `splits` is the launch's.
Work work_of(const runtime::Kernel& kernel, const Layer& layer, int rows, int splits = 1);

struct Tiles {
  runtime::Launch launch;
  bool beats_dense;  // `plan_dense`.
};

/// The tiles that should end soonest. Empty if none fit.
std::optional<Tiles> tile_wgmma(const Config& base, const LinearProblem& problem, const runtime::DeviceInfo& device,
                                const runtime::Pin& pin);
/// The workspace of a launch whose blocks join their sums.
std::size_t handover_bytes(const runtime::Launch& launch);
void launch_wgmma(const Arguments& arguments, const runtime::Launch& launch, runtime::Stream& stream);

/// Gives aqlm_gather the tiles and the strips that end soonest. Empty if none fit.
std::optional<Tiles> tile_gather(Config config, const LinearProblem& problem, const runtime::DeviceInfo& device,
                                 const runtime::Pin& pin);

/// Many rows repay writing the dense matrix.
runtime::Plan plan_dense(const LinearProblem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);
void launch_dense(const LinearProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);

/// Sets the arguments' division, and launches.
void launch_one(Arguments& arguments, const runtime::Launch& launch, runtime::Stream& stream);

/// Whether each chunk of the weights is a chunk of one entry, whose code is found without strides within a row.
inline bool has_plain_codes(const Layer& layer) {
  return layer.scheme.codebooks == 1 && layer.scheme.out_group == 1 && layer.codes.group_stride == 1;
}

}  // namespace warpfit::aqlm
