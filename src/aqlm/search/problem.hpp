// A checked call of the quantizer's search, which kernels/aqlm/search.hpp defines. It has no public interface.
#pragma once

#include <string_view>

#include "core/line.hpp"
#include "kernels/aqlm/search.hpp"
#include "runtime/device_info.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"
#include "warpfit/tensor.hpp"

namespace warpfit::aqlm {

struct SearchTensors {
  Tensor points;
  Tensor codebooks;
  Tensor norms;
  Tensor codes;
};

struct SearchProblem {
  static constexpr std::string_view operation = "aqlm.search";

  Device device;
  int group = 0;
  int books = 0;
  int beam = 0;  // No wider than a codebook, and 1 if there is only one.
  SearchArguments arguments{};
  std::string_view without_data;
};

SearchProblem check(const SearchTensors& tensors, int64_t beam);
core::Line describe(const SearchProblem& problem);
runtime::Plan plan(const SearchProblem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);
void launch(const SearchProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);
std::string_view cpu_kernel_name(const SearchProblem& problem, const runtime::Pin& pin);
void run_on_cpu(const SearchProblem& problem, const runtime::Pin& pin, int threads);

}  // namespace warpfit::aqlm
