// A checked call of merge_attention, and the steps that the runtime takes it through.
#pragma once

#include <string_view>

#include "core/bounded_list.hpp"
#include "core/line.hpp"
#include "kernels/attention/merge.hpp"
#include "runtime/device_info.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"
#include "warpfit/merge.hpp"

namespace warpfit::attn {

/// A merge treats heads and queries alike. So here "heads" is whichever of the two comes first in the call's layout,
/// and rows are the other, which lie closer together in memory.
struct MergeProblem {
  static constexpr std::string_view operation = "merge_attention";

  Device device;
  int batch = 0;
  int heads = 0;
  int rows = 0;
  int columns = 0;
  core::BoundedList<MergeOperand, merge_parts> parts;
  MergeOperand merged;
  std::string_view without_data;

  [[nodiscard]] int total_rows() const { return rows == 0 ? 0 : batch * heads * rows; }
};

MergeProblem check(const MergeTensors& tensors, const MergeOptions& options);

core::Line describe(const MergeProblem& problem);

runtime::Plan plan(const MergeProblem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);

void launch(const MergeProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);

std::string_view cpu_kernel_name(const MergeProblem& problem, const runtime::Pin& pin);

void run_on_cpu(const MergeProblem& problem, const runtime::Pin& pin, int threads);

}  // namespace warpfit::attn
