// The GEMM kernels as the runtime knows them, and how tensors are presented to them.
#pragma once

#include <cstddef>

#include "gemm/problem.hpp"

namespace warpfit::mm {

extern const runtime::KernelSource hopper_kernel;
extern const runtime::KernelSource portable_kernel;

/// Copies `rows` x `columns` elements to rows that are `to_row_bytes` apart.
PackJob pack_job(const Matrix& from, int rows, int columns, Element element, void* to, int64_t to_row_bytes);

/// Has no blocks if there is nothing to copy.
runtime::Launch pack_launch(const PackArguments& arguments);

/// The problem's own output and bias, of which there are `rows` rows.
Output output_of(const Problem& problem, int rows);

/// For partial outputs of type `part`.
runtime::Launch sum_launch(const Problem& problem, int rows, Element part);

/// Elements from one row of a partial output to the next.
inline int64_t part_row_stride(const Problem& problem) { return round_up(problem.columns, sum_thread_columns); }

/// Where the main loop finds its operands: in place if it can read them there, and else copied to the workspace.
class Operands {
 public:
  struct Operand {
    tile::GlobalTile tile;
    bool transposed;
  };

  /// Planning passes a null workspace.
  Operands(const Problem& problem, void* workspace);

  PackArguments packing{};
  std::size_t workspace_bytes = 0;
  Operand a;
  Operand weight;

 private:
  Operand place(const Problem& problem, const Matrix& matrix, int rows, bool padded, PackJob& job, void* workspace);
};

/// For a launch of `hopper_kernel`. `parts` is the workspace beyond the operands'.
HopperArguments hopper_arguments(const Problem& problem, const runtime::Launch& product, const Operands& operands,
                                 const runtime::Stream& stream, void* parts);

/// Null if the plan multiplies nothing.
const runtime::Launch* product_launch(const runtime::Plan& plan);

/// Tiles of the output, a cluster's counting as one.
inline int64_t tile_count(const Problem& problem, const Config& config) {
  return int64_t{ceil_div(problem.rows, config.block_rows * config.blocks_down())} *
         ceil_div(problem.columns, config.block_columns * config.blocks_across());
}

inline int step_count(const Problem& problem, const Config& config) {
  return ceil_div(problem.depth * bytes_of(problem.element), config.step_bytes);
}

/// How the clusters that the last wave leaves idle share its tiles. All zeros if that gains nothing.
struct Sharing {
  int tiles = 0;
  int tail_steps = 0;
  int helpers = 0;  // Clusters that take tails.
};

/// What the blocks of a product do together, and where in their workspace: the pace's counter, the flags, the sums,
/// and the tiles that wait for couriers.
struct Teamwork {
  static constexpr std::size_t flags_offset = 256;

  Sharing sharing;
  int paced_periods = 0;
  std::size_t sums_offset = 0;
  std::size_t relayed_offset = 0;
  std::size_t bytes = 0;
};

Teamwork teamwork_of(const Problem& problem, const runtime::Launch& product);

/// The SMs that the problem may use.
inline int sm_share(const Problem& problem, const runtime::DeviceInfo& device) {
  return max(device.sm_count / problem.fusion.ranks_on_device, 1);
}

}  // namespace warpfit::mm
