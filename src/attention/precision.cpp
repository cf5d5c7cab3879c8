#include "attention/precision.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "attention/preparation.hpp"
#include "core/errors.hpp"

namespace warpfit::attn {
namespace {

using runtime::DeviceInfo;
using runtime::Refusal;

constexpr int widest_quantized_head = 256;

Staging staging_for(const Features& features, Family family, Precision precision) {
  if (precision == Precision::exact) return Staging::none;
  const bool float8 = precision == Precision::int8_fp8;
  if (family == Family::hopper) return float8 ? Staging::float8_with_footer : Staging::none;
  if (float8 && features.has(Feature::fp8_mma)) {
    return features.has(Feature::fp8_half_sums) ? Staging::float8_half_sums : Staging::float8;
  }
  return features.has(Feature::half_sums) ? Staging::float16_half_sums : Staging::none;
}

/// Scores that are capped or added to must be converted one by one, which takes Hopper longer than its exact kernel. A
/// mask that is the same for all queries is taken to mark padding, and so to leave most blocks alone.
bool converts_most_scores(const Problem& problem, const ScoreConfig& scores) {
  const bool marks_padding = scores.mask && problem.scoring.mask.row_stride == 0 && problem.scoring.scale > 0.0F;
  return scores.softcap || scores.alibi || (scores.prescale != 0 && !marks_padding);
}

/// In the unit of `Workload::time`. Hopper's figures are measured, and the others keep their proportion to a product.
double time_to_prepare(const Problem& problem, const DeviceInfo& device, const ForwardConfig& config) {
  const double per_element = config.coded != 0 ? 0.123 : 0.17;  // On one SM.
  const double per_launch = config.coded != 0 ? 3100.0 : 7000.0;
  constexpr double per_ranked_key = 3.0;
  const Shape& shape = problem.shape;
  const double queries = Preparation::rewrites_queries(problem, config) ? 1.0 * shape.heads * shape.queries : 0.0;
  const double keys = 1.0 * shape.key_heads * shape.keys;
  // Values in fp16 cost twice as much. FP8 inputs must be prepared for the exact kernel too.
  const double of_values = config.staged() ? shape.value_size * bytes_of(config.value_type()) : 0;
  const double elements = problem.has_float8_inputs ? 0.0 : (queries + keys) * shape.head_size + keys * of_values;
  const int launches = 2 + (config.staged() ? 1 : 0) + (problem.has_mask || problem.packed ? 2 : 0);
  return problem.stored_batch() * elements * per_element / device.sm_count + launches * per_launch +
         (problem.has_mask ? shape.keys * per_ranked_key : 0.0);
}

/// The estimates err by about 3%, and a call that may lose accuracy must not lose time as well.
double time_saved(const Problem& problem, const DeviceInfo& device, Family family, const ForwardEstimate& quantized) {
  constexpr double trusted = 0.97;
  const double exact = estimate_forward(problem, device, family, Precision::exact).time;
  // A mask that differs from row to row may hide most blocks.
  const double shown = problem.has_mask && problem.scoring.mask.row_stride != 0 ? 0.5 : 1.0;
  return shown * (trusted * exact - quantized.time) - time_to_prepare(problem, device, quantized.config);
}

std::size_t input_bytes(const Problem& problem) {
  const Shape& shape = problem.shape;
  const std::int64_t of_q = std::int64_t{shape.heads} * shape.queries * shape.head_size;
  const std::int64_t of_k_and_v = std::int64_t{shape.key_heads} * shape.keys * (shape.head_size + shape.value_size);
  return 2 * static_cast<std::size_t>(of_q + of_k_and_v) * problem.stored_batch();
}

std::optional<Refusal> refusal_of(const Problem& problem, const ForwardConfig& config, Family family,
                                  Precision precision) {
  const auto refuse = [&](std::string_view reason, std::int64_t number = 0) {
    return Refusal{forward_kernel(family, precision).name, reason, number};
  };
  if (precision > problem.precision) return refuse("loses more than this call's precision allows");
  if (std::max(problem.shape.head_size, problem.shape.value_size) > widest_quantized_head) {
    return refuse("needs head sizes up to {}", widest_quantized_head);
  }
  if (problem.has_dropout) return refuse("has no dropout");
  if (problem.shape.keys == 0) return refuse("needs at least one key");
  if (precision_of(config) == precision) return std::nullopt;
  return refuse("needs FP8 tensor cores, and NVRTC 12.4");
}

bool suits_hopper(const Problem& problem, const DeviceInfo& device) {
  return device.features.has(Feature::warpgroup_mma) && (problem.shape.head_size | problem.shape.value_size) % 8 == 0;
}

/// Only of one family: where wgmma serves, mma.sync never comes close.
void offer_kernels(const Problem& problem, const DeviceInfo& device, const runtime::Pin& pin) {
  const Family family = suits_hopper(problem, device) ? Family::hopper : Family::portable;
  for (const Precision precision : {Precision::int8_fp8, Precision::int8_fp16}) {
    if (!refusal_of(problem, base_config(problem, device, family, precision), family, precision)) {
      pin.offer(forward_kernel(family, precision).name);
    }
  }
}

}  // namespace

std::string_view name_of(Precision precision) {
  constexpr std::array<std::string_view, 3> names{"exact", "int8_fp16", "int8_fp8"};
  return names.at(static_cast<std::size_t>(precision));
}

ForwardConfig base_config(const Problem& problem, const DeviceInfo& device, Family family, Precision precision) {
  return {.element = problem.element,
          .head_size = bucket_of(problem.shape.head_size),
          .value_size = bucket_of(problem.shape.value_size),
          .scores = score_config(problem),
          .packed = static_cast<int>(problem.packed.has_value()),
          .int8_scores = static_cast<int>(precision != Precision::exact),
          .staging = staging_for(device.features, family, precision),
          .coded = static_cast<int>(precision != Precision::exact && family == Family::hopper)};
}

bool allows(const runtime::Pin& pin, Family family, Precision precision) {
  return pin.allows(forward_kernel(family, precision).name) || (pin.name() == "int8" && precision != Precision::exact);
}

Precision choose_precision(const Problem& problem, const DeviceInfo& device, const runtime::Pin& pin,
                           runtime::Plan& plan) {
  const auto is_allowed = [&](Precision precision) {
    return allows(pin, Family::hopper, precision) || allows(pin, Family::portable, precision);
  };
  const bool is_pinned = !is_allowed(Precision::exact);
  if (problem.precision == Precision::exact && !is_pinned) return Precision::exact;
  offer_kernels(problem, device, pin);

  Precision best = Precision::exact;
  double most_saved = 0.0;
  for (const Precision precision : {Precision::int8_fp8, Precision::int8_fp16}) {
    if (!is_allowed(precision) || (precision > problem.precision && !is_pinned)) continue;
    const bool on_hopper = device.features.has(Feature::warpgroup_mma) && allows(pin, Family::hopper, precision) &&
                           (is_pinned || suits_hopper(problem, device));
    const Family family = on_hopper ? Family::hopper : Family::portable;
    const ForwardConfig config = base_config(problem, device, family, precision);
    if (const auto refusal = refusal_of(problem, config, family, precision)) {
      plan.passed_over.push_back(*refusal);
      continue;
    }
    if (is_pinned) return precision;
    const std::string_view name = forward_kernel(family, precision).name;
    if (on_hopper && converts_most_scores(problem, config.scores)) {
      plan.passed_over.push_back({name, "is slower where scores are capped or added to"});
      continue;
    }
    const ForwardEstimate own = estimate_forward(problem, device, family, precision);
    const double saved = time_saved(problem, device, family, own);
    if (saved <= most_saved) {
      if (best == Precision::exact) plan.passed_over.push_back({name, "would save less time than quantizing takes"});
    } else if (Preparation(problem, own.config, 0).end() > input_bytes(problem)) {
      plan.passed_over.push_back({name, "needs more workspace than q, k and v take"});
    } else {
      if (best != Precision::exact) plan.passed_over.push_back({forward_kernel(family, best).name, "is slower here"});
      best = precision;
      most_saved = saved;
    }
  }
  if (is_pinned && !plan.passed_over.empty()) {
    const Refusal& refusal = plan.passed_over.back();
    core::reject(Problem::operation, "WARPFIT_KERNEL names ", refusal.kernel, ", which ", refusal.text(),
                 "; unset it to run this call");
  }
  return best;
}

}  // namespace warpfit::attn
