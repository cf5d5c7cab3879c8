// A checked call of the backward pass, and the steps that the runtime takes it through.
#pragma once

#include <string_view>

#include "attention/problem.hpp"
#include "core/line.hpp"

namespace warpfit::attn {

/// The forward problem, whose `out` and `lse` are now inputs, and the gradients.
///
/// Every element of every output must be written, also where there are no queries or no keys.
struct BackwardProblem : Problem {
  static constexpr std::string_view operation = "attention_backward";

  Matrices grad_out;
  Matrices grad_lse;  // float32, queries x 1.
  Matrices grad_q, grad_k, grad_v;
  Matrices grad_sinks;  // float32, 1 x 1, summed over the batch.
  Matrices grad_mask;   // float32, queries x keys, summed over each dimension whose stride is 0 here.

  bool has_grad_lse = false;
  bool has_grad_sinks = false;
  bool has_grad_mask = false;
  bool deterministic = false;
};

BackwardProblem check(const AttentionBackwardTensors& tensors, const AttentionOptions& options);

core::Line describe(const BackwardProblem& problem);

runtime::Plan plan(const BackwardProblem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);

void launch(const BackwardProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);

std::string_view cpu_kernel_name(const BackwardProblem& problem, const runtime::Pin& pin);

void run_on_cpu(const BackwardProblem& problem, const runtime::Pin& pin, int threads);

}  // namespace warpfit::attn
