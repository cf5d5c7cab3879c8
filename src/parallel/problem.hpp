// Checked calls of the fused operations, and the steps that the runtime takes them through.
#pragma once

#include <optional>

#include "core/line.hpp"
#include "gemm/problem.hpp"
#include "warpfit/parallel.hpp"

namespace warpfit::parallel {

struct Fused {
  Device device;
  mm::Problem given;  // The caller's tensors. Its `rows` are a's.
  mm::Fusion fusion;
  int shard_rows = 0;
  int64_t row_bytes = 0;  // From one row of a buffer to the next.
  uint32_t signature = 0;
  std::optional<mm::Matrix> gathered;
  std::string_view without_data;
};

struct GatherProblem : Fused {
  static constexpr std::string_view operation = "parallel.all_gather_gemm";
};

struct ScatterProblem : Fused {
  static constexpr std::string_view operation = "parallel.gemm_reduce_scatter";
};

/// Throws an Error that says what is wrong, or returns the problem.
GatherProblem check(const AllGatherGemm& tensors, const Peers& peers);
ScatterProblem check(const GemmReduceScatter& tensors, const Peers& peers);

/// One line, with this rank's own product: "all-gather and gemm, 4096 x 6144 x 12288, fp16, rank 0 of 8".
core::Line describe(const Fused& problem);

/// Even a call without rows meets the other ranks.
runtime::Plan plan(const Fused& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);

void launch(const Fused& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);

/// Both refuse: CPU tensors travel through a process group.
[[noreturn]] std::string_view cpu_kernel_name(const Fused& problem, const runtime::Pin& pin);
[[noreturn]] void run_on_cpu(const Fused& problem, const runtime::Pin& pin, int threads);

}  // namespace warpfit::parallel
