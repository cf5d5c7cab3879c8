// Chooses the forward kernel, and fits its tiles to the device's registers and shared memory.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <optional>

#include "attention/coded_tiling.hpp"
#include "attention/forward_kernels.hpp"
#include "attention/precision.hpp"
#include "attention/preparation.hpp"
#include "attention/problem.hpp"
#include "attention/tile_order.hpp"
#include "attention/tiling.hpp"
#include "attention/workload.hpp"
#include "core/bounded_list.hpp"
#include "core/errors.hpp"

namespace warpfit::attn {
namespace {

using runtime::DeviceInfo;
using runtime::Pin;

constexpr int max_thread_registers = 255;

/// Whether the forward kernel reads the caller's own q and k, or v, and not a prepared copy.
bool reads_given_keys(const Problem& problem, const ForwardConfig& config) {
  return !Preparation::is_needed(problem, config);
}
bool reads_given_values(const Problem& problem, const ForwardConfig& config) {
  return !config.staged() && !problem.has_float8_inputs;
}

bool reads_in_chunks(const Problem& problem, const ForwardConfig& config) {
  const auto in_chunks = [&](const Matrices& tensor, int columns) {
    return reads_in_units(tensor, columns, problem.element, tile::chunk_bytes);
  };
  const Shape& shape = problem.shape;
  return (Preparation::rewrites_queries(problem, config) || in_chunks(problem.q, shape.head_size)) &&
         (!reads_given_keys(problem, config) || in_chunks(problem.k, shape.head_size)) &&
         (!reads_given_values(problem, config) || in_chunks(problem.v, shape.value_size)) &&
         in_chunks(problem.out, shape.value_size);
}

int weight_registers(const ForwardConfig& config) { return config.block_keys * bytes_of(config.value_type()) / 8; }

/// A product of FP8 sums 32 keys at a time.
bool has_whole_steps(const ForwardConfig& config) { return weight_registers(config) % 4 == 0; }

/// Registers for addresses, softmax and options, beside the fragments. Lower values make tuned kernels spill.
int spare_registers(const ForwardConfig& config) {
  return 16 + 12 * config.row_tiles + (config.scores.mask ? 12 : 0) + (config.scores.alibi ? 4 : 0) +
         (config.scores.dropout != 0 ? 12 : 0);
}

// The Hopper family.

/// Whether a consumer of the exact kernel holds its output, its scores and its weights without spilling.
bool fits_consumer_registers(const ForwardConfig& config) {
  const int fragments = config.value_size / 2 + (config.block_keys + config.early_keys) / 2 + weight_registers(config);
  return fragments + spare_registers(config) <= (config.warps == 8 ? 240 : 160);
}

/// Takes the longest key block that fits. A longer one spreads the cost of barriers and of softmax's bookkeeping.
ForwardConfig fit_hopper(ForwardConfig config, const DeviceInfo& device, int warps, int most_keys = 128) {
  config.warps = warps;
  config.early_keys = 0;
  config.stages = 2;
  const auto fits = [&] { return ForwardStorage(config).end <= device.shared_bytes_per_block; };
  for (const int block_keys : {128, 96, 64, 32}) {
    config.block_keys = block_keys;
    if (block_keys <= most_keys && fits_consumer_registers(config) && fits()) break;
  }
  // One other consumer cannot cover a softmax that starts only after p v.
  config.early_keys = warps == 8 ? config.block_keys / 2 : 0;
  if (!fits_consumer_registers(config)) config.early_keys = 0;
  // A second stage lets the next tile's queries arrive while this tile's are in use.
  config.query_stages = 2;
  if (!fits()) config.query_stages = 1;
  // The output passes through what is left, in as few steps as can be.
  const int panel = tile::swizzle_bytes(2 * config.value_size) / 2;
  for (config.stored_columns = config.value_size; config.stored_columns > 0 && !fits();) config.stored_columns -= panel;
  return config;
}

/// Three consumers keep the tensor cores busier than two, the more so the narrower the head; but blocks of 192 queries
/// waste more of short sequences, and spread over fewer SMs. Likewise blocks of 64 keys waste less than longer ones.
ForwardConfig choose_hopper(const Problem& problem, const ForwardConfig& config, const DeviceInfo& device) {
  constexpr int short_block = 64;
  constexpr int most_short_keys = 1024;  // Beyond, short blocks would gain too little to be worth another binary.
  const ForwardConfig two = fit_hopper(config, device, 8);
  ForwardConfig three = fit_hopper(config, device, 12);
  // A band cuts blocks of 96 keys out of step with the consumers' rows. That costs short sequences up to 14%, and long
  // ones gain 3%.
  if (three.block_keys == 96) three = fit_hopper(config, device, 12, short_block);
  if (three.block_keys < short_block || config.value_size > 128) return two;
  // Packed sequences may have any lengths. Once they fill the GPU, three lose little on short ones.
  if (problem.packed && Workload(problem, Family::hopper, three, device.sm_count).tiles() >= 2LL * device.sm_count) {
    return three;
  }

  const bool is_short = !problem.packed && most_keys_seen(problem.shape, problem.scoring.reach, 1) <= most_short_keys;
  core::BoundedList<ForwardConfig, 4> tilings;
  for (const ForwardConfig& tiling : {two, three}) {
    tilings.push_back(tiling);
    if (is_short && tiling.block_keys > short_block) {
      tilings.push_back(fit_hopper(config, device, tiling.warps, short_block));
    }
  }
  ForwardConfig best = two;
  double least = std::numeric_limits<double>::infinity();
  for (const ForwardConfig& tiling : tilings) {
    const Workload workload(problem, Family::hopper, tiling, device.sm_count);
    if (const double time = workload.time(workload.best_cut()); time < least) {
      best = tiling;
      least = time;
    }
  }
  return best;
}

/// Any setting gives a tiling that fits, so some give the same.
ForwardConfig tune_hopper(const ForwardConfig& chosen, const DeviceInfo& device, const Pin& pin) {
  const auto warps = pin.setting("warps", {8, 12});
  const auto most_keys = pin.setting("block_keys", {64, 96, 128});
  if (!warps && !most_keys) return chosen;
  const bool three = warps.value_or(chosen.warps) == 12 && chosen.value_size <= 128;
  return fit_hopper(chosen, device, three ? 12 : 8, most_keys.value_or(128));
}

/// The forward kernel's launch, and the tiles that it cuts.
struct Forward {
  runtime::Launch launch;
  Cut cut;
};

Cut choose_cut(const Problem& problem, Family family, const ForwardConfig& config, int slots, const Pin& pin) {
  if (!config.takes_pieces()) return {};
  const Workload workload(problem, family, config, slots);
  const auto parts = pin.setting("parts", {1, 2, 4});
  return parts ? workload.cut_into(*parts) : workload.best_cut();
}

std::optional<Forward> plan_hopper(const Problem& problem, const DeviceInfo& device, const Pin& pin,
                                   Precision precision, runtime::Plan& plan) {
  ForwardConfig config = base_config(problem, device, Family::hopper, precision);
  const runtime::KernelSource& source = forward_kernel(Family::hopper, precision_of(config));
  const auto given = [](bool is_read, const Matrices& tensor) { return is_read ? tensor : Matrices{}; };
  const bool keys = reads_given_keys(problem, config);
  if (const auto refusal =
          hopper_refusal(source.name, problem, device, reads_in_chunks(problem, config),
                         {given(!Preparation::rewrites_queries(problem, config), problem.q), given(keys, problem.k),
                          given(reads_given_values(problem, config), problem.v)})) {
    plan.passed_over.push_back(*refusal);
    return std::nullopt;
  }
  config = config.coded != 0 ? coded_tiling(config, device, pin)
                             : tune_hopper(choose_hopper(problem, config, device), device, pin);
  const Cut cut = choose_cut(problem, Family::hopper, config, device.sm_count, pin);
  const std::int64_t tiles = tile_count(problem, config) - cut.tiles + cut.pieces();
  const runtime::Launch launch{runtime::Kernel::of(source, config, warpgroup_size + config.warps * warp_size, 1),
                               std::min<std::int64_t>(tiles, device.sm_count), ForwardStorage(config).end};
  if (const auto refusal = launch_refusal(launch, device)) {
    plan.passed_over.push_back(*refusal);
    return std::nullopt;
  }
  if (counts_tiles(problem, config, tiles, device)) plan.workspace_bytes = summary_offset;
  return Forward{launch, cut};
}

// The portable family.

int portable_registers(const ForwardConfig& config) {
  const int fragments = config.row_tiles * (config.value_size + config.block_keys) / 2;
  const int staged_bytes =
      std::max(config.block_keys * config.head_bytes(), config.value_rows() * config.value_row_bytes());
  const int staged = config.copy == tile::Copy::async ? 0 : staged_bytes / (4 * config.warps * warp_size);
  const int operands = 8 + 4 * config.row_tiles;
  return fragments + staged * (config.copy == tile::Copy::elements ? 2 : 1) + operands + spare_registers(config);
}

/// How many blocks an SM holds at once; 0 if one does not fit.
int resident_blocks(const ForwardConfig& config, const DeviceInfo& device) {
  const int threads = config.warps * warp_size;
  const int shared_bytes = ForwardStorage(config).tiles_end;
  const int registers = portable_registers(config);
  if (shared_bytes > device.shared_bytes_per_block || threads > device.threads_per_block ||
      registers > max_thread_registers || !has_whole_steps(config)) {
    return 0;
  }
  return std::min({device.shared_bytes_per_sm / (shared_bytes + device.reserved_shared_bytes),
                   device.registers_per_sm / (round_up(registers, 8) * threads), device.threads_per_sm / threads});
}

/// Takes the first tiling that keeps two warps on each of an SM's schedulers, or else the one that comes closest.
ForwardConfig fit_portable(const Problem& problem, const DeviceInfo& device, Precision precision) {
  struct Tiling {
    int warps, row_tiles, block_keys;
  };
  // Two row tiles halve the shared-memory reads for each product, and more rows halve the global ones.
  constexpr std::array<Tiling, 10> tilings{{{4, 2, 128},
                                            {4, 2, 64},
                                            {4, 2, 32},
                                            {8, 1, 64},
                                            {8, 1, 32},
                                            {4, 1, 64},
                                            {4, 1, 32},
                                            {4, 1, 16},
                                            {2, 1, 16},
                                            {1, 1, 16}}};
  constexpr int enough_warps = 8;

  ForwardConfig config = base_config(problem, device, Family::portable, precision);
  config.copy = !reads_in_chunks(problem, config)          ? tile::Copy::elements
                : device.features.has(Feature::async_copy) ? tile::Copy::async
                                                           : tile::Copy::chunks;
  if (config.copy == tile::Copy::async && problem.element == Element::bfloat16 &&
      !device.features.has(Feature::bfloat16)) {
    config.copy = tile::Copy::chunks;  // Narrowing to fp16 happens in registers.
  }

  const int columns = config.value_size;
  for (const int chunks : {1, 2, 4, 8}) {
    config.value_chunks = chunks;
    config.value_size = round_up(columns / chunks, 32);
    std::optional<ForwardConfig> best;
    int best_warps = 0;
    for (const Tiling& tiling : tilings) {
      config.warps = tiling.warps;
      config.row_tiles = tiling.row_tiles;
      config.block_keys = tiling.block_keys;
      const int warps = std::min(resident_blocks(config, device) * config.warps, enough_warps);
      if (warps > best_warps) {
        best = config;
        best_warps = warps;
      }
    }
    if (best) return *best;
  }
  core::reject(Problem::operation, "head size ", problem.shape.head_size, " does not fit the ",
               device.shared_bytes_per_block, " bytes of shared memory of ", device.name, "; use a smaller head");
}

int portable_slots(const ForwardConfig& config, const DeviceInfo& device) {
  return std::max(device.sm_count * resident_blocks(config, device) / config.value_chunks, 1);
}

Forward plan_portable(const Problem& problem, const DeviceInfo& device, const Pin& pin, Precision precision) {
  ForwardConfig config = fit_portable(problem, device, precision);
  config.warps = pin.setting("warps", {4, 8}).value_or(config.warps);
  config.row_tiles = pin.setting("row_tiles", {1, 2}).value_or(config.row_tiles);
  config.block_keys = pin.setting("block_keys", {32, 64, 128}).value_or(config.block_keys);
  if (resident_blocks(config, device) == 0) {
    core::reject(Problem::operation, "WARPFIT_KERNEL names tiles that do not fit ", device.name,
                 "; unset it to run this call");
  }
  const Cut cut = choose_cut(problem, Family::portable, config, portable_slots(config, device), pin);
  return {
      {runtime::Kernel::of(forward_kernel(Family::portable, precision_of(config)), config, config.warps * warp_size, 1),
       (tile_count(problem, config) - cut.tiles + cut.pieces()) * config.value_chunks,
       ForwardStorage(config).tiles_end},
      cut};
}

Forward plan_forward(const Problem& problem, const DeviceInfo& device, const Pin& pin, Precision precision,
                     runtime::Plan& plan) {
  if (!allows(pin, Family::hopper, precision)) {
    plan.passed_over.push_back({forward_kernel(Family::hopper, precision).name, "WARPFIT_KERNEL names another"});
  } else if (const auto launch = plan_hopper(problem, device, pin, precision, plan)) {
    return *launch;
  }
  if (!allows(pin, Family::portable, precision)) {
    require_portable(Problem::operation, pin, plan, forward_kernel(Family::portable, precision).name);
  }
  return plan_portable(problem, device, pin, precision);
}

runtime::Plan plan_in(Precision precision, const Problem& problem, const DeviceInfo& device, const Pin& pin,
                      runtime::Plan plan) {
  const auto [forward, cut] = plan_forward(problem, device, pin, precision, plan);
  const auto config = forward.kernel.config<ForwardConfig>();
  if (tile_count(problem, config) > max_tiles) {
    core::reject(Problem::operation, "q has ", tile_count(problem, config), " blocks of ", config.block_queries(),
                 " queries, and one call takes ", max_tiles, "; split the batch");
  }
  if (problem.has_mask && problem.shape.keys > 0) {
    plan.launches.push_back(MaskSummary(problem, config.block_queries(), config.block_keys).plan());
  }
  if (problem.packed) plan.launches.push_back(query_blocks(*problem.packed, config).plan());
  if (!plan.launches.empty()) plan.workspace_bytes = preparation_offset(problem, config);
  if (Preparation::is_needed(problem, config))
    Preparation(problem, config, preparation_offset(problem, config)).plan(plan);
  plan.launches.push_back(forward);
  Join(config, cut).plan(problem, plan);
  return plan;
}

}  // namespace

ForwardEstimate estimate_forward(const Problem& problem, const DeviceInfo& device, Family family, Precision precision) {
  ForwardConfig config = base_config(problem, device, family, precision);
  int slots = device.sm_count;
  if (family == Family::hopper) {
    config = config.coded != 0 ? coded_tiling(config, device) : choose_hopper(problem, config, device);
  } else {
    config = fit_portable(problem, device, precision);
    slots = portable_slots(config, device);
  }
  const Workload workload(problem, family, config, slots);
  return {config, workload.time(workload.best_cut()) * slots / device.sm_count};
}

ForwardConfig packed_hopper_config(Problem problem, const DeviceInfo& device, const Pin& pin) {
  problem.packed.emplace();
  const ForwardConfig config = base_config(problem, device, Family::hopper, Precision::exact);
  ForwardConfig fitted = fit_hopper(config, device, std::max(config.head_size, config.value_size) <= 96 ? 12 : 8);
  fitted = tune_hopper(fitted, device, pin);
  fitted.stored_columns = 0;
  return fitted;
}

runtime::Plan plan(const Problem& problem, const DeviceInfo& device, const Pin& pin) {
  if (problem.stored_batch() == 0 || problem.shape.heads == 0 || problem.shape.queries == 0) return {};

  for (const Family family : {Family::hopper, Family::portable})
    pin.offer(forward_kernel(family, Precision::exact).name);
  runtime::Plan notes;
  const Precision precision = choose_precision(problem, device, pin, notes);
  runtime::Plan plan = plan_in(precision, problem, device, pin, notes);
  require_grids_fit(Problem::operation, plan, device);
  return plan;
}

}  // namespace warpfit::attn
