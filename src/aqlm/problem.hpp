// Checked AQLM calls, and the steps that the runtime takes them through.
#pragma once

#include <optional>
#include <string_view>

#include "core/line.hpp"
#include "kernels/aqlm/layer.hpp"
#include "runtime/device_info.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"
#include "warpfit/aqlm.hpp"

namespace warpfit::aqlm {

inline constexpr int max_code_bits = 16;
inline constexpr int max_extent = 1 << 30;  // Of rows and features, so that rounding one up cannot overflow.

/// A second copy of the codes, in the order of kernels/aqlm/linear_sorted.cuh. Only Python's layer makes one.
struct SortedCodes {
  const void* data = nullptr;
  int parts = 0;  // None if there is no such copy.
  int steps = 0;
};

struct LinearProblem {
  static constexpr std::string_view operation = "aqlm.linear";

  Device device;
  Element element = Element::float16;  // Of everything but the codes.
  Layer layer{};
  int rows = 0;
  Matrix input{}, out{};
  Vector bias{};
  SortedCodes sorted_codes;
  bool has_bias = false;          // A problem that is only planned may have no data at all.
  std::string_view without_data;  // The name of a tensor that has elements but a null pointer, which bars a run.
};

struct DequantizeProblem {
  static constexpr std::string_view operation = "aqlm.dequantize";

  Device device;
  Element element = Element::float16;
  Layer layer{};
  Matrix out{};
  std::string_view without_data;
};

/// Throws an Error that says what is wrong, or returns the problem. Dimensions of size 1 get a stride of 0.
LinearProblem check(const LinearTensors& tensors, const std::optional<Tensor>& sorted_codes = {});
DequantizeProblem check(const DequantizeTensors& tensors);

/// One line, such as "aqlm 2x8, 1 x 4096 -> 11008, fp16".
core::Line describe(const LinearProblem& problem);
core::Line describe(const DequantizeProblem& problem);

/// Pure functions. A problem with an empty output gets a plan with no launch.
runtime::Plan plan(const LinearProblem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);
runtime::Plan plan(const DequantizeProblem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);

void launch(const LinearProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);
void launch(const DequantizeProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);

/// The name of the code that `run_on_cpu` picks on this processor.
std::string_view cpu_kernel_name(const LinearProblem& problem, const runtime::Pin& pin);
std::string_view cpu_kernel_name(const DequantizeProblem& problem, const runtime::Pin& pin);

void run_on_cpu(const LinearProblem& problem, const runtime::Pin& pin, int threads);
void run_on_cpu(const DequantizeProblem& problem, const runtime::Pin& pin, int threads);

}  // namespace warpfit::aqlm
