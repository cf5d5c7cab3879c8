// The GPU kernels, and how each divides a problem. Planner and launcher both ask here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "aqlm/problem.hpp"
#include "gemm/problem.hpp"
#include "kernels/aqlm/linear.hpp"

namespace warpfit::aqlm {

extern const runtime::KernelSource table_kernel;
extern const runtime::KernelSource sorted_kernel;
extern const runtime::KernelSource mma_kernel;
extern const runtime::KernelSource wgmma_kernel;
extern const runtime::KernelSource general_kernel;
extern const runtime::KernelSource finish_kernel;
extern const runtime::KernelSource dequantize_kernel;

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

/// Of any kernel but `wgmma_kernel`, which has a schedule of its own.
Work work_of(const runtime::Kernel& kernel, const Layer& layer, int rows);

struct WgmmaTiles {
  runtime::Launch launch;
  bool beats_dense;  // The DenseSteps below.
};

/// The tiles that should end soonest. Empty if none fit.
std::optional<WgmmaTiles> tile_wgmma(const Config& base, const LinearProblem& problem,
                                     const runtime::DeviceInfo& device, const runtime::Pin& pin);
/// The workspace of a launch whose blocks join their sums.
std::size_t handover_bytes(const runtime::Launch& launch);
void launch_wgmma(const Arguments& arguments, const runtime::Launch& launch, runtime::Stream& stream);

/// Many rows repay writing the dense matrix, which goes to the start of the workspace, ahead of the GEMM's own.
struct DenseSteps {
  DenseSteps(const LinearProblem& problem, void* workspace);

  DequantizeProblem dequantize;
  mm::Problem product;
  std::size_t matrix_bytes;
};

}  // namespace warpfit::aqlm
