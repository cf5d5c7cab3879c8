// The path for many rows: the dense matrix goes to the workspace, and a GEMM multiplies by it.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string>

#include "aqlm/kernels.hpp"
#include "gemm/kernels.hpp"
#include "kernels/aqlm/supplier.hpp"
#include "runtime/execute.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::aqlm {
namespace {

using runtime::Kernel;
using runtime::Launch;
using runtime::Plan;

/// With this many rows, the idle warps decode as fast as the product goes on.
constexpr int balanced_rows = 1500;

/// The GEMM's own kernel, of the same configuration.
Kernel product_of(Kernel supplied) {
  Kernel product = Kernel::of(mm::hopper_kernel, supplied.config<SuppliedConfig>().product, 0, 0);
  supplied.source = product.source;
  supplied.config_bytes = product.config_bytes;
  return supplied;
}

std::string print_supplied(const Kernel& kernel) {
  return runtime::Initializer("SuppliedConfig")
      .field("product", "mm::" + mm::hopper_kernel.print_config(product_of(kernel)))
      .field("scheme", print_scheme(kernel.config<SuppliedConfig>().scheme))
      .text();
}

const runtime::KernelSource supplied_kernel{
    .name = "aqlm_gemm",
    .header = "kernels/aqlm/supplier.cuh",
    .scope = "warpfit::aqlm",
    .function = "linear_supplied",
    .arguments_type = "SuppliedArguments",
    .print_config = print_supplied,
    .starts_early = true,
};

/// The workspace holds the matrix, the counters of a Supply, and then what the GEMM needs.
struct Steps {
  Steps(const LinearProblem& problem, void* workspace);

  DequantizeProblem dequantize;
  mm::Problem product;
  int counter_count;
  std::size_t counters_offset;
  std::size_t product_offset;
};

Steps::Steps(const LinearProblem& problem, void* workspace) {
  constexpr int cache_line_elements = 64;
  const Layer& layer = problem.layer;
  const std::int64_t pitch = round_up(layer.in_features, cache_line_elements);
  const auto view = [](const Matrix& matrix) {
    return mm::Matrix{matrix.data, matrix.row_stride, matrix.column_stride};
  };
  dequantize = {.device = problem.device, .element = problem.element, .layer = layer, .out = {workspace, pitch, 1}};
  product = {.device = problem.device,
             .element = problem.element,
             .out_type = problem.element,
             .bias_type = problem.element,
             .rows = problem.rows,
             .columns = layer.out_features,
             .depth = layer.in_features,
             .a = view(problem.input),
             .weight = view(dequantize.out),
             .out = view(problem.out),
             .bias = {problem.bias.data, problem.bias.stride},
             .has_bias = problem.has_bias};
  counter_count = Supply::first_tile_counter + ceil_div(layer.out_features, 8);  // No tile is narrower.
  counters_offset = round_up(static_cast<std::size_t>(2 * pitch * layer.out_features), runtime::workspace_alignment);
  product_offset = counters_offset + round_up(sizeof(int) * counter_count, runtime::workspace_alignment);
}

/// The features that are written before the product starts: those of its first wave of tiles, which is about square,
/// or as many as its idle warps could not write in time.
int early_features(const mm::Problem& problem, const Launch& product) {
  const auto config = product.kernel.config<mm::Config>();
  const double area = static_cast<double>(product.blocks) * config.block_rows * config.block_columns;
  const double first_wave = area / std::min<double>(problem.rows, std::sqrt(area));
  const double too_late = problem.columns * (1.0 - static_cast<double>(problem.rows) / balanced_rows);
  const auto features = static_cast<int>(std::min<double>(std::max(first_wave, too_late), problem.columns));
  return std::min(round_up(features, config.block_columns), problem.columns);
}

/// Whether aqlm_gemm could stand in for the product. Codebooks that shared memory holds are written faster without it.
bool can_supply(const Steps& steps, const Plan& dequantizing, const Plan& product) {
  const auto config = dequantizing.launches.begin()->kernel.config<Config>();
  return config.width == chunk_elements && has_plain_codes(steps.dequantize.layer) &&
         config.placement == Placement::global && warp_size % config.entry_chunks() == 0 &&
         product.launches.size() == 1 && product.launches.begin()->kernel.source == &mm::hopper_kernel &&
         early_features(steps.product, *product.launches.begin()) < steps.product.columns;
}

}  // namespace

Plan plan_dense(const LinearProblem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin) {
  Steps steps(problem, nullptr);
  Plan both = plan(steps.dequantize, device, pin);
  const Plan product = mm::plan(steps.product, device, pin.allows(dequantize_kernel.name) ? runtime::Pin() : pin);
  const int repays = problem.rows >= balanced_rows / 3 ? 1 : 0;
  if (can_supply(steps, both, product) && pin.setting("overlap", {0, 1}).value_or(repays) != 0) {
    Launch launch = *product.launches.begin();
    steps.dequantize.layer.out_features = early_features(steps.product, launch);
    both = plan(steps.dequantize, device, pin);
    const SuppliedConfig config{launch.kernel.config<mm::Config>(), problem.layer.scheme};
    launch.kernel = Kernel::of(supplied_kernel, config, launch.kernel.threads, launch.kernel.blocks_per_sm);
    launch.kernel.cluster_blocks = config.product.cluster_blocks;
    both.launches.push_back(launch);
  } else {
    for (const Launch& launch : product.launches) both.launches.push_back(launch);
  }
  both.passed_over = product.passed_over;
  both.workspace_bytes = steps.product_offset + product.workspace_bytes;
  return both;
}

void launch_dense(const LinearProblem& problem, const Plan& plan, runtime::Stream& stream, void* workspace) {
  const Steps steps(problem, workspace);
  auto* bytes = static_cast<std::byte*>(workspace);
  const Launch& last = *(plan.launches.end() - 1);
  if (last.kernel.source != &supplied_kernel) {
    launch(steps.dequantize, plan, stream, nullptr);
    mm::launch(steps.product, plan, stream, bytes + steps.product_offset);
    return;
  }
  Launch product = last;
  product.kernel = product_of(last.kernel);
  const Supply supply{problem.layer, steps.dequantize.out, early_features(steps.product, product),
                      reinterpret_cast<int*>(bytes + steps.counters_offset)};
  Arguments early{.layer = supply.layer,
                  .rows = 1,
                  .out = supply.out,
                  .counters = supply.counters,
                  .counter_count = steps.counter_count};
  early.layer.out_features = supply.first_feature;
  launch_one(early, *plan.launches.begin(), stream);

  const mm::Operands operands(steps.product, nullptr);  // Both are read in place.
  const SuppliedArguments arguments{
      mm::hopper_arguments(steps.product, product, operands, stream, bytes + steps.product_offset), supply};
  stream.launch(last, &arguments);
}

}  // namespace warpfit::aqlm
