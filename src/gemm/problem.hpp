// A checked GEMM, and the steps that the runtime takes it through.
#pragma once

#include <string_view>

#include "core/line.hpp"
#include "kernels/gemm/gemm.hpp"
#include "runtime/device_info.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"
#include "warpfit/gemm.hpp"

namespace warpfit::mm {

inline constexpr int max_extent = 1 << 29;              // Rounding one up, or counting its bytes, cannot overflow.
inline constexpr int max_int8_depth = (1 << 17) - 128;  // No sum of so many products overflows 32 bits.

/// What a collective adds to the product that it is fused with.
struct Fusion {
  Collective collective = Collective::none;
  parallel::Exchange exchange{};  // With the group and its shards; the launch fills in the rest.
  int ranks_on_device = 1;
  double link_rate = 0.0;  // In bytes a second, of a link that is slowed on purpose.
};

struct Problem {
  static constexpr std::string_view operation = "gemm";

  Device device;
  Element element = Element::float16;
  Element out_type = Element::float16;
  Element bias_type = Element::float32;
  bool integer_out = false;  // Then `out_type` gives only the size.
  int rows = 0;
  int columns = 0;
  int depth = 0;
  Matrix a, weight, out;  // rows x depth, columns x depth and rows x columns.
  Vector a_scale, weight_scale, bias;
  Fusion fusion;

  // A problem that is only planned may have no data at all, so these say what was given.
  bool has_a_scale = false;
  bool has_weight_scale = false;
  bool has_bias = false;
  std::string_view without_data;  // The name of a tensor that has elements but a null pointer, which bars a run.
};

/// Throws an Error that says what is wrong, or returns the problem. Dimensions of size 1 get a stride of 0.
/// A collective gives `out` other rows than `a` has.
Problem check(const GemmTensors& tensors, std::string_view operation = Problem::operation, int64_t out_rows = -1);

/// One line, such as "gemm, 4096 x 12288 x 6144, fp16".
core::Line describe(const Problem& problem, std::string_view operation = Problem::operation);

/// A pure function. A problem with an empty output gets a plan with no launch.
runtime::Plan plan(const Problem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);

/// The plan may hold other operations' launches too.
void launch(const Problem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);

/// On the CPU the framework's BLAS multiplies, so the second refuses.
std::string_view cpu_kernel_name(const Problem& problem, const runtime::Pin& pin);
[[noreturn]] void run_on_cpu(const Problem& problem, const runtime::Pin& pin, int threads);

}  // namespace warpfit::mm
