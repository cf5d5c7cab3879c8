// merge_attention, from its check to its launch, and on the CPU.
#include "attention/merge.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>

#include "attention/cpu/panels.hpp"
#include "core/checker.hpp"
#include "core/cpu/conversions.hpp"
#include "core/cpu/instruction_set.hpp"
#include "core/thread_pool.hpp"
#include "kernels/attention/running_merge.hpp"
#include "runtime/execute.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::attn {
namespace {

using core::Argument;

static_assert(merge_parts == max_merge_parts);
constexpr std::array<std::string_view, merge_parts> out_names{"outputs[0]", "outputs[1]", "outputs[2]", "outputs[3]",
                                                              "outputs[4]", "outputs[5]", "outputs[6]", "outputs[7]"};
constexpr std::array<std::string_view, merge_parts> lse_names{"lses[0]", "lses[1]", "lses[2]", "lses[3]",
                                                              "lses[4]", "lses[5]", "lses[6]", "lses[7]"};

/// The first part sets the device and the shape.
class MergeChecker : public core::Checker {
 public:
  MergeChecker(const Tensor& first, Layout layout)
      : Checker(MergeProblem::operation, {out_names[0], first}), first_(&first), heads_first_(layout == Layout::bhsd) {
    if (layout != Layout::bshd && layout != Layout::bhsd) reject("layout must be bshd or bhsd");
    require_numbers({out_names[0], first});
    if (first.rank != 3 && first.rank != 4) {
      reject(out_names[0], " has shape ", core::shape_of(first), "; it needs 4 dimensions, or 3 for packed sequences");
    }
  }

  /// Counts from the last dimension, which is 1. A batch dimension that is missing has one entry.
  [[nodiscard]] int extent(int from_last, int lowest, int highest) const {
    const int dimension = first_->rank - from_last;
    return dimension < 0 ? 1 : in_range({out_names[0], *first_}, "size", first_->shape.at(dimension), lowest, highest);
  }

  MergeOperand operand(const Argument& out) {
    require_numbers(out);
    require_shape(out, core::shape_of(*first_), "the shape of outputs[0]");
    const auto stride = [&](int from_last) { return core::stride_of(out.tensor, out.tensor.rank - from_last); };
    return {.out = {out.tensor.data, stride(4), stride(3), stride(2), stride(1)},
            .type = core::element_of(out.tensor.type)};
  }

  Matrices lse(const Argument& lse) {
    require_view(lse, {DataType::float32});
    const int rank = first_->rank - 1;
    auto shape = first_->shape;
    if (!heads_first_) std::swap(shape.at(rank - 2), shape.at(rank - 1));
    require_shape(lse, std::span<const int64_t>(shape).first(rank),
                  rank == 3 ? "(batch, heads, queries)" : "(heads, tokens)");
    const auto stride = [&](int from_last) { return core::stride_of(lse.tensor, rank - from_last); };
    return {lse.tensor.data, stride(3), stride(heads_first_ ? 2 : 1), stride(heads_first_ ? 1 : 2), 0};
  }

 private:
  void require_numbers(const Argument& out) {
    require_view(out, {DataType::float16, DataType::bfloat16, DataType::float32});
  }

  const Tensor* first_;
  bool heads_first_;
};

constexpr int vector_unit = 8;

bool moves_in_vectors(const MergeOperand& operand) {
  const Matrices& out = operand.out;
  const int64_t strides = out.batch_stride | out.head_stride | out.row_stride;
  return out.column_stride == 1 && strides * bytes_of(operand.type) % 16 == 0 &&
         reinterpret_cast<std::uintptr_t>(out.data) % 16 == 0;
}

int row_threads(const MergeProblem& problem, const MergeConfig& config) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(min(problem.columns / config.unit, warp_size))));
}

std::string print_merge(const runtime::Kernel& kernel) {
  return runtime::Initializer("MergeConfig").field("unit", kernel.config<MergeConfig>().unit).text();
}

const runtime::KernelSource merge_kernel{
    .name = "attention_merge",
    .header = "kernels/attention/merge.cuh",
    .scope = "warpfit::attn",
    .function = "merge",
    .arguments_type = "MergeArguments",
    .print_config = print_merge,
};

void merge_row(const MergeProblem& problem, int batch, int head, int row) {
  using Conversions = core::Conversions<core::Portable>;
  constexpr int unit = 64;
  using Running = RunningMerge<cpu::ScalarMath, unit>;
  const auto lse_of = [&](const MergeOperand& operand) {
    return static_cast<float*>(operand.lse.data) + operand.lse.offset(batch, head, row);
  };

  for (int column = 0; column < problem.columns; column += unit) {
    const int count = min(unit, problem.columns - column);
    const auto out_of = [&](const MergeOperand& operand) {
      const int64_t offset = operand.out.offset(batch, head, row) + column * operand.out.column_stride;
      return static_cast<std::byte*>(operand.out.data) + offset * bytes_of(operand.type);
    };

    Running running;
    for (const MergeOperand& part : problem.parts) {
      Running::Values values{};
      Conversions::widen(out_of(part), part.type, part.out.column_stride, count, std::data(values));
      running.add(*lse_of(part), values);
    }

    const MergeOperand& merged = problem.merged;
    const RowResult result = running.finish();
    for (float& value : running.values) value *= result.factor;
    Conversions::narrow(std::data(running.values), count, out_of(merged), merged.type, merged.out.column_stride);
    if (merged.lse.data != nullptr) *lse_of(merged) = result.lse;
  }
}

}  // namespace

MergeProblem check(const MergeTensors& tensors, const MergeOptions& options) {
  if (tensors.parts.empty() || tensors.parts.size() > merge_parts) {
    core::reject(MergeProblem::operation, "there are ", tensors.parts.size(), " parts; one call takes from 1 to ",
                 merge_parts);
  }
  constexpr int max_int = std::numeric_limits<int>::max();
  const Tensor& first = tensors.parts.front().out;
  MergeChecker checker(first, options.layout);
  MergeProblem problem{.device = first.device,
                       .batch = checker.extent(4, 0, max_int),
                       .heads = checker.extent(3, 0, max_int),
                       .rows = checker.extent(2, 0, max_int),
                       .columns = checker.extent(1, 1, max_length)};
  if (1.0 * problem.batch * problem.heads * problem.rows > max_int) {
    checker.reject(out_names[0], " has shape ", core::shape_of(first), "; one call takes ", max_int,
                   " rows, so split the batch");
  }

  for (std::size_t i = 0; i < tensors.parts.size(); ++i) {
    MergeOperand part = checker.operand({out_names.at(i), tensors.parts[i].out});
    part.lse = checker.lse({lse_names.at(i), tensors.parts[i].lse});
    problem.parts.push_back(part);
  }
  problem.merged = checker.operand({"out", tensors.out});
  checker.require_no_overlap({"out", tensors.out});
  if (tensors.lse) {
    problem.merged.lse = checker.lse({"lse", *tensors.lse});
    checker.require_no_overlap({"lse", *tensors.lse});
  }
  problem.without_data = checker.without_data();
  return problem;
}

core::Line describe(const MergeProblem& problem) {
  return core::Line(MergeProblem::operation, ", ", problem.parts.size(), " parts of ", problem.total_rows(),
                    " rows, head size ", problem.columns, ", ", core::short_name(problem.merged.type));
}

runtime::Plan plan(const MergeProblem& problem, const runtime::DeviceInfo& device, const runtime::Pin& /*pin*/) {
  runtime::Plan plan;
  if (problem.total_rows() == 0) return plan;
  const bool in_vectors = problem.columns % vector_unit == 0 && moves_in_vectors(problem.merged) &&
                          std::ranges::all_of(problem.parts, moves_in_vectors);
  const MergeConfig config{.unit = in_vectors ? vector_unit : 1};
  const int64_t blocks = ceil_div<int64_t>(problem.total_rows(), merge_threads / row_threads(problem, config));
  if (blocks > device.max_blocks) {
    core::reject(MergeProblem::operation, "the call needs ", blocks, " blocks, and ", device.name, " launches ",
                 device.max_blocks, "; split the batch");
  }
  plan.launches.push_back({runtime::Kernel::of(merge_kernel, config, merge_threads, 1), blocks, 0});
  return plan;
}

void launch(const MergeProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* /*workspace*/) {
  const runtime::Launch& launch = plan.launches.front();
  const auto threads = static_cast<unsigned>(row_threads(problem, launch.kernel.config<MergeConfig>()));
  MergeArguments arguments{.merged = problem.merged,
                           .part_count = static_cast<int>(problem.parts.size()),
                           .total_rows = problem.total_rows(),
                           .columns = problem.columns,
                           .rows = tile::Divisor::of(problem.rows),
                           .heads = tile::Divisor::of(problem.heads),
                           .row_threads_log2 = std::countr_zero(threads)};
  std::ranges::copy(problem.parts, std::begin(arguments.parts));
  stream.launch(launch, &arguments);
}

std::string_view cpu_kernel_name(const MergeProblem& /*problem*/, const runtime::Pin& /*pin*/) {
  return "attention_merge_cpu";
}

void run_on_cpu(const MergeProblem& problem, const runtime::Pin& /*pin*/, int threads) {
  constexpr int64_t task_rows = 512;
  const int64_t rows = problem.total_rows();
  core::parallel_for(ceil_div(rows, task_rows), core::thread_count(threads), [&](int64_t task) {
    for (auto index = static_cast<int>(task * task_rows); index < min((task + 1) * task_rows, rows); ++index) {
      const int matrix = index / problem.rows;
      merge_row(problem, matrix / problem.heads, matrix % problem.heads, index % problem.rows);
    }
  });
}

}  // namespace warpfit::attn

namespace warpfit {

void merge_attention(const MergeTensors& tensors, const MergeOptions& options, const Execution& execution) {
  runtime::run(attn::check(tensors, options), execution);
}

std::size_t workspace_bytes(const MergeTensors& tensors, const MergeOptions& options) {
  return runtime::workspace_bytes(attn::check(tensors, options));
}

void prepare(const MergeTensors& tensors, const MergeOptions& options, const Execution& execution) {
  runtime::prepare(attn::check(tensors, options), execution.stream);
}

}  // namespace warpfit
