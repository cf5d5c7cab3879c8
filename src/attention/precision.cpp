#include "attention/precision.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/errors.hpp"

namespace warpfit::attn {
namespace {

using runtime::DeviceInfo;
using runtime::Refusal;

constexpr int widest_quantized_head = 256;

Staging staging_for(const Features& features, Family family, Precision precision) {
  if (precision == Precision::exact) return Staging::none;
  const bool float8 = precision == Precision::int8_fp8;
  if (family == Family::hopper) return float8 ? Staging::float8_with_footer : Staging::float16_with_footer;
  if (float8 && features.has(Feature::fp8_mma)) {
    return features.has(Feature::fp8_half_sums) ? Staging::float8_half_sums : Staging::float8;
  }
  return features.has(Feature::half_sums) ? Staging::float16_half_sums : Staging::none;
}

/// The mean number of keys that a query sees, as far as the host can know.
double visible_keys(const Problem& problem) {
  const Shape& shape = problem.shape;
  const int sequences = problem.packed ? std::max(shape.batch, 1) : 1;
  const Band band(ceil_div(shape.queries, sequences), shape.keys / sequences, problem.scoring.reach);
  constexpr int samples = 8;
  double sum = 0.0;
  for (std::int64_t sample = 0; sample < samples; ++sample) {
    const Range keys = band.keys_of(static_cast<int>((2 * sample + 1) * band.queries / (2 * samples)));
    sum += std::max(keys.end - keys.begin, 0);
  }
  // A mask that differs from row to row may hide most blocks.
  return sum / samples * (problem.has_mask && problem.scoring.mask.row_stride != 0 ? 0.5 : 1.0);
}

/// The share of the exact kernel's time for a score that an 8-bit kernel saves. Hopper's shares are measured, and the
/// others follow from the rates of the instructions.
double saved_share(const ForwardConfig& config) {
  const int widths = config.head_size + config.value_size;
  if (!config.has_footer()) return config.staged() ? 0.45 : 0.2;
  const double of_float16 = widths <= 192 ? 0.05 : widths <= 256 ? 0.07 : 0.0;
  const double plain = config.value_type() == Element::float8_e4m3 ? 0.33 : of_float16;
  // Scores that are capped or added to must be converted one by one.
  return config.scores.softcap || config.scores.prescale != 0 ? 0.45 * plain : plain;
}

/// The queries that the busiest SM takes. On Hopper the two kernels may differ in their tiles, and so in what the last
/// wave wastes.
double queries_per_sm(const Problem& problem, const DeviceInfo& device, Family family, Precision precision) {
  const Shape& shape = problem.shape;
  if (family == Family::portable || problem.packed) {
    return 1.0 * problem.stored_batch() * shape.heads * shape.queries / device.sm_count;
  }
  const ForwardConfig config = hopper_tiling(problem, base_config(problem, device, family, precision), device);
  const double waves = static_cast<double>(tile_count(problem, config)) / device.sm_count;
  return config.block_queries() * (has_uneven_tiles(problem) ? std::max(waves, 1.0) : std::ceil(waves));
}

/// The time that an 8-bit kernel saves, less that of preparing its operands. The unit is the time that the exact kernel
/// takes for one multiplication on one SM.
double time_saved(const Problem& problem, const DeviceInfo& device, Family family, const ForwardConfig& config) {
  constexpr double per_prepared_element = 320.0;
  constexpr double launches = 4e7;
  constexpr double keys_to_start_a_tile = 150.0;  // On Hopper, only the exact kernel overlaps one tile with the next.
  const Shape& shape = problem.shape;
  const double widths = shape.head_size + shape.value_size;
  const double seen = visible_keys(problem);
  const double exact = queries_per_sm(problem, device, family, Precision::exact) * seen;
  const double quantized = queries_per_sm(problem, device, family, precision_of(config)) *
                           (seen * (1.0 - saved_share(config)) + (config.has_footer() ? keys_to_start_a_tile : 0.0));

  const double queries = 1.0 * problem.stored_batch() * shape.heads * shape.queries;
  const double keys = 1.0 * problem.stored_batch() * shape.key_heads * shape.keys;
  // Values in fp16 cost twice as much. FP8 inputs must be prepared for the exact kernel too.
  const double of_values = config.staged() ? shape.value_size * bytes_of(config.value_type()) : 0;
  const double prepared = problem.has_float8_inputs ? 0.0 : (queries + keys) * shape.head_size + keys * of_values;
  return (exact - quantized) * widths - prepared * per_prepared_element / device.sm_count - launches;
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
          .staging = staging_for(device.features, family, precision)};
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
    const double saved = time_saved(problem, device, family, config);
    if (saved > most_saved) {
      if (best != Precision::exact) plan.passed_over.push_back({forward_kernel(family, best).name, "is slower here"});
      best = precision;
      most_saved = saved;
    } else if (best == Precision::exact) {
      plan.passed_over.push_back(
          {forward_kernel(family, precision).name, "would save less time than quantizing takes"});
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
