// The public functions, the way from their tensors to a Problem, and from a Problem to words.
#include <algorithm>

#include "core/checker.hpp"
#include "gemm/problem.hpp"
#include "runtime/execute.hpp"

namespace warpfit {
namespace mm {
namespace {

using core::Argument;
using core::Checker;
using core::shape_of;
using core::stride_of;

Matrix matrix_of(const Checker& checker, const Argument& argument, std::string_view meaning) {
  const Tensor& tensor = argument.tensor;
  if (tensor.rank != 2) {
    checker.reject(argument.name, " has shape ", shape_of(tensor), "; it must have 2 dimensions ", meaning);
  }
  return {tensor.data, stride_of(tensor, 0), stride_of(tensor, 1)};
}

/// One number, or `length` of them along one of at most two dimensions.
Vector scales_of(Checker& checker, const Argument& argument, int length, std::string_view whose) {
  checker.require_view(argument, {DataType::float32});
  const Tensor& tensor = argument.tensor;
  const auto ones = std::ranges::count(shape_of(tensor), 1);
  const bool has_length = ones == tensor.rank - 1 && std::ranges::count(shape_of(tensor), length) == 1 && length != 1;
  if (tensor.rank > 2 || !(ones == tensor.rank || has_length)) {
    checker.reject(argument.name, " has shape ", shape_of(tensor), "; it must hold one number, or one for each of the ",
                   length, " rows of ", whose);
  }
  return {tensor.data, stride_of(tensor, tensor.rank - 1) + stride_of(tensor, tensor.rank - 2)};
}

}  // namespace

Problem check(const GemmTensors& tensors, std::string_view operation, int64_t out_rows) {
  using enum DataType;
  const Argument a{"a", tensors.a};
  const Argument weight{"weight", tensors.weight};
  const Argument out{"out", tensors.out};
  Checker checker(operation, a);
  checker.require_view(a, {float16, bfloat16, int8, float8_e4m3, float32});
  if (checker.type() == float32 && tensors.a.device.kind != Device::Kind::cpu) {
    checker.reject("a is float32, which runs only on the CPU; on a GPU, convert a and weight to float16 or bfloat16");
  }
  checker.require_view(weight, {checker.type()});

  Problem problem{.device = tensors.a.device, .element = checker.element()};
  problem.a = matrix_of(checker, a, "(M, K)");
  problem.weight = matrix_of(checker, weight, "(N, K)");
  problem.rows = checker.in_range(a, "row count", tensors.a.shape[0], 0, max_extent);
  problem.depth = checker.in_range(a, "row length", tensors.a.shape[1], 0, max_extent);
  problem.columns = checker.in_range(weight, "row count", tensors.weight.shape[0], 0, max_extent);
  if (tensors.weight.shape[1] != problem.depth) {
    checker.reject("a has shape ", shape_of(tensors.a), " and weight has shape ", shape_of(tensors.weight),
                   "; they must be (M, K) and (N, K), so pass a weight that is (K, N) transposed");
  }

  if (tensors.a_scale) problem.a_scale = scales_of(checker, {"a_scale", *tensors.a_scale}, problem.rows, "a");
  if (tensors.weight_scale) {
    problem.weight_scale = scales_of(checker, {"weight_scale", *tensors.weight_scale}, problem.columns, "weight");
  }
  if (tensors.bias) {
    const Argument bias{"bias", *tensors.bias};
    checker.require_view(bias, {float16, bfloat16, float32});
    checker.require_shape(bias, {problem.columns}, "(N)");
    problem.bias = {bias.tensor.data, stride_of(bias.tensor, 0)};
    problem.bias_type = core::element_of(bias.tensor.type);
  }
  problem.has_a_scale = tensors.a_scale.has_value();
  problem.has_weight_scale = tensors.weight_scale.has_value();
  problem.has_bias = tensors.bias.has_value();

  checker.require_view(out, {float16, bfloat16, float32, int32});
  checker.require_shape(out, {out_rows < 0 ? problem.rows : out_rows, problem.columns}, "(rows, N)");
  checker.require_no_overlap(out);
  problem.out = matrix_of(checker, out, "(rows, N)");
  problem.out_type = core::element_of(tensors.out.type);
  problem.integer_out = tensors.out.type == int32;
  if (problem.integer_out && (checker.type() != int8 || problem.has_a_scale || problem.has_weight_scale ||
                              problem.has_bias || problem.depth > max_int8_depth || out_rows >= 0)) {
    checker.reject("the output is int32, which takes a plain product of int8 with no scales, no bias and K up to ",
                   max_int8_depth, "; ask for float16, bfloat16 or float32");
  }
  problem.without_data = checker.without_data();
  return problem;
}

core::Line describe(const Problem& problem, std::string_view operation) {
  core::Line text(operation, ", ", problem.rows, " x ", problem.columns, " x ", problem.depth, ", ",
                  core::short_name(problem.element));
  if (problem.out_type != problem.element) {
    text.add(" to ", problem.integer_out ? "int32" : core::short_name(problem.out_type));
  }
  const auto is_transposed = [](const Matrix& matrix) { return matrix.row_stride == 1 && matrix.column_stride > 1; };
  if (is_transposed(problem.a)) text.add(", a transposed");
  if (is_transposed(problem.weight)) text.add(", weight transposed");
  if (problem.has_a_scale || problem.has_weight_scale) text.add(", scales");
  if (problem.has_bias) text.add(", bias");
  return text;
}

std::string_view cpu_kernel_name(const Problem& /*problem*/, const runtime::Pin& /*pin*/) { return "gemm_cpu_blas"; }

void run_on_cpu(const Problem& /*problem*/, const runtime::Pin& /*pin*/, int /*threads*/) {
  core::fail(Error::Kind::invalid_argument, "a is on the CPU; pass tensors on a GPU, or use a BLAS library");
}

}  // namespace mm

void gemm(const GemmTensors& tensors, const Execution& execution) { runtime::run(mm::check(tensors), execution); }

std::size_t workspace_bytes(const GemmTensors& tensors) { return runtime::workspace_bytes(mm::check(tensors)); }

void prepare(const GemmTensors& tensors, const Execution& execution) {
  runtime::prepare(mm::check(tensors), execution.stream);
}

}  // namespace warpfit
