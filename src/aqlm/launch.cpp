// Fills in the arguments of a plan's kernels and launches them.
#include "aqlm/kernels.hpp"
#include "aqlm/problem.hpp"

namespace warpfit::aqlm {

void launch_one(Arguments& arguments, const runtime::Launch& launch, runtime::Stream& stream) {
  arguments.partials = arguments.division.parts;  // One kernel's parts are the partial sums of the next.
  if (launch.kernel.source == &wgmma_kernel) {
    arguments.division.parts = launch.splits;
    launch_wgmma(arguments, launch, stream);
    return;
  }
  const Work work = work_of(launch.kernel, arguments.layer, arguments.rows, launch.splits);
  arguments.division = work.division(arguments.layer.out_features, launch.blocks);
  stream.launch(launch, &arguments);
}

void launch(const DequantizeProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* /*workspace*/) {
  Arguments arguments{.layer = problem.layer, .rows = 1, .out = problem.out};
  launch_one(arguments, *plan.launches.begin(), stream);
}

void launch(const LinearProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace) {
  if (plan.launches.begin()->kernel.source == &dequantize_kernel) {
    launch_dense(problem, plan, stream, workspace);
    return;
  }
  Arguments arguments{.layer = problem.layer,
                      .rows = problem.rows,
                      .input = problem.input,
                      .out = problem.out,
                      .bias = problem.bias,
                      .sorted_codes = static_cast<const uint8_t*>(problem.sorted_codes.data),
                      .partial = static_cast<float*>(workspace)};
  for (const runtime::Launch& launch : plan.launches) launch_one(arguments, launch, stream);
}

}  // namespace warpfit::aqlm
