// A checked attention call, and the steps that the runtime takes it through.
#pragma once

#include <optional>
#include <string_view>

#include "core/line.hpp"
#include "kernels/attention/operands.hpp"
#include "kernels/attention/sequences.hpp"
#include "runtime/device_info.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"
#include "warpfit/attention.hpp"

namespace warpfit::attn {

inline constexpr int max_head_size = 512;

/// With packed sequences, `Shape::batch` counts them and its lengths count all tokens. Only ALiBi's slopes can have a
/// batch stride, and there is no mask.
struct Packed {
  Packing packing;
  // What the caller says of the longest sequence. Speed may depend on these, but no result.
  int max_queries = 0;
  int max_keys = 0;
  bool has_used_queries = false;
  bool has_used_keys = false;
};

struct Problem {
  static constexpr std::string_view operation = "attention";

  Device device;
  Element element = Element::float16;
  Shape shape;
  Scoring scoring;
  Matrices q, k, v, out;
  Matrices lse;  // float32, queries x 1.
  std::optional<Packed> packed;
  Precision precision = Precision::exact;
  bool has_float8_inputs = false;            // q, k and v are e4m3, and not of type `element`.
  Matrices q_descale, k_descale, v_descale;  // float32, 1 x 1 for each key head. Without data, 1.
  int first_batch = 0;  // Where the CPU path runs part of a problem: what dropout calls its first batch entry.

  // A problem that is only planned may have no data at all, so these say what was given.
  bool has_slopes = false;
  bool has_sinks = false;
  bool has_mask = false;
  bool has_dropout = false;
  std::string_view without_data;  // The name of a tensor that has elements but a null pointer, which bars a run.

  /// The batch size of q, k and v as they lie in memory.
  [[nodiscard]] int stored_batch() const { return packed ? 1 : shape.batch; }
  [[nodiscard]] Element input_element() const { return has_float8_inputs ? Element::float8_e4m3 : element; }
};

/// Throws an Error that says what is wrong, or returns the problem. Dimensions of size 1 get a stride of 0.
Problem check(const AttentionTensors& tensors, const AttentionOptions& options);

/// One line, such as "attention, 2 x 30 heads x 17776 x 17776, head size 64, bf16, causal".
core::Line describe(const Problem& problem);

/// A pure function. A problem with no output rows gets a plan with no launch.
runtime::Plan plan(const Problem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);

void launch(const Problem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);

/// The name of the code that `run_on_cpu` picks on this processor, such as "attention_forward_cpu_avx2".
std::string_view cpu_kernel_name(const Problem& problem, const runtime::Pin& pin);

void run_on_cpu(const Problem& problem, const runtime::Pin& pin, int threads);

}  // namespace warpfit::attn
