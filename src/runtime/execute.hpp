// The one way from a checked problem to its result, for every operation.
//
// An operation supplies a type that satisfies `Problem`; see attention/problem.hpp. Once a problem's kernels are
// loaded, `try_run` takes no lock and allocates nothing.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/errors.hpp"
#include "core/line.hpp"
#include "runtime/candidates.hpp"
#include "runtime/explanation.hpp"
#include "runtime/log.hpp"
#include "runtime/platform.hpp"
#include "runtime/stream.hpp"
#include "runtime/tuning.hpp"
#include "warpfit/execution.hpp"

namespace warpfit::runtime {

// clang-format off
template <typename P>
concept Problem = requires(const P& problem, const DeviceInfo& device, const Plan& planned, Stream& stream, void* workspace) {
  { P::operation } -> std::convertible_to<std::string_view>;
  { problem.device } -> std::convertible_to<Device>;
  { problem.without_data } -> std::convertible_to<std::string_view>;
  { describe(problem) } -> std::same_as<core::Line>;
  { plan(problem, device, Pin()) } -> std::same_as<Plan>;
  launch(problem, planned, stream, workspace);
  { cpu_kernel_name(problem, Pin()) } -> std::same_as<std::string_view>;
  run_on_cpu(problem, Pin(), 1);
};
// clang-format on

inline constexpr std::size_t workspace_alignment = 256;

inline std::size_t given_bytes(const Execution& execution) {
  return execution.workspace == nullptr ? 0 : execution.workspace_bytes;
}

inline Pin current_pin() { return Pin(environment("WARPFIT_KERNEL")); }

template <Problem P>
Planner planner_of(const P& problem, const DeviceInfo& device) {
  return [&](const Pin& pin) { return plan(problem, device, pin); };  // Two references need no allocation.
}

/// The plan that a call takes: the pinned one, or else that of its tuning record, or else the planner's own.
template <Problem P>
Plan choose_plan(const P& problem, const DeviceInfo& device, Verdict* verdict = nullptr) {
  const std::optional<std::string>& trial = choice_on_trial();
  const Pin pin = trial ? Pin(*trial) : current_pin();
  Plan planned = plan(problem, device, pin);
  if (!trial && pin.name().empty() && !tuning_file().records.empty()) {
    const Verdict found = apply_record(describe(problem).text(), device, planner_of(problem, device), planned);
    if (verdict != nullptr) *verdict = found;
  }
  return planned;
}

/// The plan for any GPU, real or not. Needs neither a driver nor NVRTC.
template <Problem P>
Explanation explain(const P& problem, const DeviceInfo& device) {
  return core::naming_errors(P::operation, [&] {
    Verdict verdict;
    const Plan planned = choose_plan(problem, device, &verdict);
    return Explanation{std::string(describe(problem).text()), device, planned, verdict.text()};
  });
}

/// What `run` would do.
template <Problem P>
Explanation explain(const P& problem) {
  return core::naming_errors(P::operation, [&] {
    if (problem.device.kind == Device::Kind::cuda)
      return explain(problem, gpu(problem.device.index).current_fit().device);
    return Explanation{.problem = std::string(describe(problem).text()),
                       .cpu_kernel = cpu_kernel_name(problem, current_pin())};
  });
}

template <Problem P>
std::size_t workspace_bytes(const P& problem) {
  if (problem.device.kind == Device::Kind::cpu) return 0;
  return core::naming_errors(P::operation, [&] {
    return choose_plan(problem, gpu(problem.device.index).current_fit().device).workspace_bytes;
  });
}

/// What a call does whose plan needs more workspace than it was given.
enum class Shortage : std::uint8_t { report, make_do };

/// Runs the problem and returns 0, or does nothing and returns the workspace that it needs, if it has too little.
template <Problem P>
[[nodiscard]] std::size_t try_run(const P& problem, const Execution& execution, Shortage shortage = Shortage::report) {
  return core::naming_errors(P::operation, [&]() -> std::size_t {
    if (!problem.without_data.empty()) {
      core::reject(P::operation, problem.without_data, " has elements but no data; only planning takes a null pointer");
    }
    if (logging()) log_once(explain(problem).text());
    if (problem.device.kind == Device::Kind::cpu) {
      if (execution.cpu_threads < 0) {
        core::reject(P::operation, "cpu_threads is ", execution.cpu_threads,
                     "; it must be positive, or 0 for all cores");
      }
      run_on_cpu(problem, current_pin(), execution.cpu_threads);
      return 0;
    }

    Gpu& device = gpu(problem.device.index);
    const Fit& fit = device.current_fit();
    Plan planned = choose_plan(problem, fit.device);
    if (planned.launches.empty()) return 0;
    if (planned.workspace_bytes > given_bytes(execution)) {
      if (shortage == Shortage::report || !current_pin().name().empty()) return planned.workspace_bytes;
      const auto leaner = find_plan_within(given_bytes(execution), planner_of(problem, fit.device), fit.device);
      if (!leaner) return planned.workspace_bytes;
      warn_once(
          core::concat(P::operation, " runs a slower plan for lack of workspace; workspace_bytes() gives the size"));
      planned = *leaner;
    }
    if (planned.workspace_bytes != 0 &&
        reinterpret_cast<std::uintptr_t>(execution.workspace) % workspace_alignment != 0) {
      core::reject(P::operation, "the workspace's address must be a multiple of ", workspace_alignment);
    }
    Stream stream(device, fit, execution.stream, planned.launches);
    stream.raise_fault();
    launch(problem, planned, stream, execution.workspace);
    stream.close();
    return 0;
  });
}

/// A program may have sized its workspace for the plans of an earlier release, so this makes do where it can.
template <Problem P>
void run(const P& problem, const Execution& execution) {
  if (const std::size_t needed = try_run(problem, execution, Shortage::make_do)) {
    core::reject(P::operation, "the workspace has ", given_bytes(execution), " bytes and this call needs ", needed,
                 "; workspace_bytes() gives the size");
  }
}

/// Loads the kernels that `run` would launch into the stream's context.
template <Problem P>
void prepare(const P& problem, void* stream_handle) {
  if (problem.device.kind == Device::Kind::cpu) return;
  core::naming_errors(P::operation, [&] {
    Gpu& device = gpu(problem.device.index);
    const Fit& fit = device.current_fit();
    const Plan planned = choose_plan(problem, fit.device);
    Stream stream(device, fit, stream_handle, planned.launches);
    for (const Launch& launch : planned.launches) stream.prepare(launch);
    stream.close();
  });
}

/// Applies `Compiler::compile` or `Compiler::precompile` to each kernel that the problem would run on such a GPU.
template <Problem P, typename Result>
std::vector<Result> build_for(const P& problem, const DeviceInfo& device,
                              Result (Compiler::*build)(const Kernel&, const Target&) const) {
  return core::naming_errors(P::operation, [&] {
    const Compiler& compiler = system_compiler();
    const Fit fitted = fit(device, device, compiler.nvrtc().info());
    const Plan planned = choose_plan(problem, fitted.device);
    std::vector<Result> results;
    for (const Launch& launch : planned.launches) results.push_back((compiler.*build)(launch.kernel, fitted.target));
    return results;
  });
}

}  // namespace warpfit::runtime
