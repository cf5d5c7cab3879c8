// Chooses the kernels, and where their codebooks live, from the layout of the tensors and the device's shared memory.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <utility>

#include "aqlm/kernels.hpp"
#include "aqlm/problem.hpp"
#include "core/errors.hpp"

namespace warpfit::aqlm {
namespace {

using runtime::DeviceInfo;
using runtime::Kernel;
using runtime::Launch;
using runtime::Pin;
using runtime::Plan;

/// Every part scans all the codes, at about a tenth of what a lookup in L2 costs.
constexpr int most_parts = 8;
constexpr int finish_threads = 128;
/// With fewer lookups for each SM, how soon a kernel starts matters more than how fast it runs.
constexpr double small_layer_chunks = 38000;

bool is_aligned(const void* data, int bytes) { return reinterpret_cast<std::uintptr_t>(data) % bytes == 0; }

bool has_stride(std::int64_t stride, std::int64_t wanted, int extent) { return extent == 1 || stride == wanted; }

std::int64_t codebook_bytes(const Scheme& scheme) {
  // No real codebook comes near the cap, which keeps the product from overflowing.
  const std::int64_t entry = std::min<std::int64_t>(std::int64_t{scheme.in_group} * scheme.out_group, max_extent);
  return 2 * entry * std::min<std::int64_t>(std::int64_t{scheme.codebooks} * scheme.entries(), max_extent);
}

/// Whether the entries can be read, and the rows of `matrix` read or written, in chunks.
bool in_chunks(const Layer& layer, const Matrix& matrix) {
  const Scheme& scheme = layer.scheme;
  const Codebooks& books = layer.codebooks;
  const std::int64_t entry = std::int64_t{scheme.in_group} * scheme.out_group;
  return scheme.in_group % chunk_elements == 0 && codebook_bytes(scheme) < max_extent &&
         is_aligned(books.data, tile::chunk_bytes) && books.column_stride == 1 &&
         has_stride(books.row_stride, scheme.in_group, scheme.out_group) && books.entry_stride == entry &&
         has_stride(books.codebook_stride, entry * scheme.entries(), scheme.codebooks) &&
         is_aligned(matrix.data, tile::chunk_bytes) && matrix.column_stride == 1 &&
         matrix.row_stride % chunk_elements == 0;
}

/// Whether a row of codes can be read in units of this many bytes.
bool codes_in_units(const Layer& layer, int unit) {
  const Scheme& scheme = layer.scheme;
  const Codes& codes = layer.codes;
  const int unit_codes = unit / scheme.code_bytes();
  const std::int64_t row_codes = std::int64_t{layer.groups()} * scheme.codebooks;
  return row_codes > 0 && row_codes <= max_extent && row_codes % unit_codes == 0 && is_aligned(codes.data, unit) &&
         codes.row_stride % unit_codes == 0 && has_stride(codes.group_stride, scheme.codebooks, layer.groups()) &&
         has_stride(codes.codebook_stride, 1, scheme.codebooks);
}

/// Whether a thread can store this many neighbouring features at once.
bool stores_in_runs(const LinearProblem& problem, int features) {
  const Matrix& out = problem.out;
  return problem.layer.out_features % features == 0 && out.column_stride == 1 && out.row_stride % features == 0 &&
         is_aligned(out.data, 2 * features);
}

/// Whether TMA can step from one row to the next.
bool rows_ascend(std::int64_t stride, int length, int rows) {
  return rows == 1 || (stride >= length && stride < std::int64_t{1} << 38);
}

/// Whether the codebooks divide a line of shared memory evenly, and their codes are bytes.
bool has_small_codebooks(const Scheme& scheme) {
  return scheme.code_bytes() == 1 && line_chunks % scheme.codebooks == 0;
}

int barrier_bytes(const DeviceInfo& device) {
  return device.features.has(Feature::tensor_copy) ? line_chunks * tile::chunk_bytes : 0;
}

Config config_of(Element element, const Scheme& scheme, int width, int batch_rows) {
  return {.element = element,
          .scheme = scheme,
          .width = width,
          .placement = Placement::global,
          .parts = 1,
          .warps = block_warps,
          .batch_rows = batch_rows};
}

class Planner {
 public:
  Planner(const Layer& layer, int rows, const DeviceInfo& device, const Pin& pin)
      : layer_(layer), rows_(rows), device_(device), pin_(pin) {}

  /// Cuts the features into the ranges that end soonest. Empty if the kernel does not fit.
  [[nodiscard]] std::optional<Launch> fit(const runtime::KernelSource& source, const Config& config,
                                          int blocks_per_sm = 1) const {
    constexpr int most_waves = 4;
    const Kernel kernel = Kernel::of(source, config, config.warps * warp_size, blocks_per_sm);
    const Work work = work_of(kernel, layer_, rows_);
    if (work.shared_bytes > device_.shared_bytes_per_block) return std::nullopt;
    const int fitting = device_.shared_bytes_per_sm / max(work.shared_bytes + device_.reserved_shared_bytes, 1);
    const std::int64_t resident =
        std::int64_t{max(pin_.setting("sms").value_or(device_.sm_count), 1)} * clamp(fitting, 1, blocks_per_sm);
    const std::int64_t range_blocks = std::int64_t{work.parts} * work.batches;
    Launch best{kernel, 0, work.shared_bytes};
    std::int64_t least = 0;
    for (int waves = 1; waves <= most_waves; ++waves) {
      const int features =
          work.range_features(layer_.out_features, max<std::int64_t>(waves * resident / range_blocks, 1));
      const std::int64_t blocks = range_blocks * ceil_div(layer_.out_features, features);
      const std::int64_t cost = ceil_div(blocks, resident) * (work.start_cost + features);
      if (waves > 1 && cost >= least) continue;
      best.blocks = blocks;
      least = cost;
    }
    return best;
  }

  /// The kernel with its codebooks in the best place that has room, in up to `max_parts` parts.
  [[nodiscard]] Launch place(const runtime::KernelSource& source, Config config, int max_parts,
                             int blocks_per_sm) const {
    const auto with = [&](Placement placement, int parts) {
      config.placement = placement;
      config.parts = parts;
      if (&source == &mma_kernel) config.ring_lines = ring_lines(config);
      return fit(source, config, blocks_per_sm);
    };
    const std::optional<int> pinned_parts = max_parts > 1 ? pin_.setting("parts", {0}) : pin_.setting("parts");
    const std::int64_t fewest = ceil_div<std::int64_t>(codebook_bytes(config.scheme), device_.shared_bytes_per_block);
    if (config.width > 1 && fewest <= max_parts && pinned_parts != 0) {
      if (has_small_codebooks(config.scheme) && !pinned_parts) {
        if (const auto launch = with(Placement::replicated, 1)) return *launch;
      }
      for (int parts = std::max(static_cast<int>(fewest), pinned_parts.value_or(1)); parts <= max_parts; ++parts) {
        if (!pinned_parts && !repays_filling(parts)) break;
        if (const auto launch = with(Placement::shared, parts)) return *launch;
      }
    }
    if (const auto launch = with(Placement::global, 1)) return *launch;
    core::fail(Error::Kind::unavailable, device_.name, " has too little shared memory for ", source.name);
  }

 private:
  /// As many as there is room for, from two tiles up to what makes barriers rare. More would take L1's room.
  [[nodiscard]] int ring_lines(const Config& config) const {
    const int room = std::max(device_.shared_bytes_per_block - config.common_bytes(), 0) / mma::ring_pitch(config);
    return std::clamp(static_cast<int>(std::bit_floor(static_cast<unsigned>(room))), 2 * mma::tile_lines(config),
                      (config.batch_rows == 16 ? 4 : 2) * config.warps);
  }

  /// Whether an SM looks up enough entries to make up for loading its part, and for adding up the parts' sums.
  [[nodiscard]] bool repays_filling(int parts) const {
    const std::int64_t groups = std::int64_t{layer_.code_rows()} * layer_.groups();
    const int sixteenths = parts == 1 ? 8 : 10 + std::min(rows_, 16);
    return groups / device_.sm_count >= layer_.scheme.entries() / parts * sixteenths / 16;
  }

  const Layer& layer_;
  int rows_;
  const DeviceInfo& device_;
  const Pin& pin_;
};

/// A kernel's launch, or why it does not serve.
struct Choice {
  std::optional<Launch> launch;
  std::string_view reason;
  std::int64_t number = 0;
  bool loses_to_dense = false;
};

Choice refuse(std::string_view reason, std::int64_t number = 0) { return {std::nullopt, reason, number}; }

/// How many codes each SM looks up for one batch of rows.
double sm_codes(const Layer& layer, int sms) {
  return static_cast<double>(layer.code_rows()) * layer.groups() * layer.scheme.codebooks / sms;
}

bool has_room_for_four_tables(const DeviceInfo& device) {
  return 4 * table::table_bytes <= device.shared_bytes_per_block;
}

bool has_tensor_cores(const LinearProblem& problem, const DeviceInfo& device) {
  return problem.element == Element::float16 || device.features.has(Feature::bfloat16);
}

constexpr std::string_view needs_tensor_cores = "needs fp16, or tensor cores that take bf16";
constexpr std::string_view needs_chunks =
    "needs groups of 8, 16, ... columns and contiguous, 16-byte aligned codebooks and input rows";
constexpr std::string_view needs_units = "needs contiguous rows of codes that start and end on {}-byte boundaries";

Choice choose_table(const LinearProblem& problem, const DeviceInfo& device, const Pin& pin) {
  const Layer& layer = problem.layer;
  if (!has_tensor_cores(problem, device)) return refuse(needs_tensor_cores);
  if (!has_small_codebooks(layer.scheme) || layer.scheme.out_group != 1 || layer.scheme.in_group > 32) {
    return refuse("needs 1, 2, 4 or 8 codebooks of up to 8 bits, and groups of one row and up to 32 columns");
  }
  if (!in_chunks(layer, problem.input)) return refuse(needs_chunks);
  if (!codes_in_units(layer, tile::chunk_bytes)) return refuse(needs_units, tile::chunk_bytes);
  if (!std::in_range<std::uint32_t>(layer.codes.row_stride))
    return refuse("needs rows of codes within 4 GiB of the next");
  // Two rows share a word. Their input must stay in registers beside the entries while the tables are made.
  const int word_chunks = ceil_div(layer.scheme.in_group / 2, layer.scheme.codebooks);
  const int sms = max(pin.setting("sms").value_or(device.sm_count), 1);
  const bool wastes_a_pair = problem.rows == 3 && sm_codes(layer, sms) < small_layer_chunks;
  const bool pairs = problem.rows > 1 && pin.setting("rows", {1, 2}).value_or(wastes_a_pair ? 1 : 2) == 2;
  Config config = config_of(problem.element, layer.scheme, chunk_elements, pairs ? 2 : 1);
  // With four tables a load takes whole cache lines. An SM must look up enough codes to repay making them.
  const double codes = sm_codes(layer, sms) * ceil_div(problem.rows, config.batch_rows);
  const bool has_room = has_room_for_four_tables(device) && word_chunks * config.batch_rows <= 16;
  const bool repays = codes >= 40000.0 * config.entry_chunks();
  config.tables = has_room && pin.setting("tables", {2, 4}).value_or(repays ? 4 : 2) == 4 ? 4 : 2;
  std::optional<Launch> launch = Planner(layer, problem.rows, device, pin).fit(table_kernel, config);
  if (!launch) return refuse("needs {} bytes of shared memory", std::int64_t{config.tables} * table::table_bytes);

  // Blocks that do not run together would leave all the adding to the last of them.
  const Work work = work_of(launch->kernel, layer, problem.rows);
  if (launch->blocks <= sms &&
      table::can_join(work.parts, work.division(layer.out_features, launch->blocks).range_features) &&
      pin.setting("joins", {0, 1}).value_or(1) != 0) {
    config.joins = 1;
    launch->kernel = Kernel::of(table_kernel, config, launch->kernel.threads, 1);
  }
  return {launch, {}};
}

Choice choose_sorted(const LinearProblem& problem, const DeviceInfo& device, const Pin& pin) {
  const Layer& layer = problem.layer;
  const Scheme& scheme = layer.scheme;
  if (problem.sorted_codes.parts == 0) return refuse("needs Linear.prepare()");
  if (!has_tensor_cores(problem, device)) return refuse(needs_tensor_cores);
  if (scheme.codebooks != 1 || scheme.code_bytes() != 2 || scheme.in_group != chunk_elements || scheme.out_group != 1) {
    return refuse("needs one codebook of 9 to 16 bits, and groups of one row and {} columns", chunk_elements);
  }
  if (!in_chunks(layer, problem.input)) return refuse(needs_chunks);
  Config config = config_of(problem.element, scheme, chunk_elements, 1);
  config.placement = Placement::shared;
  config.parts = problem.sorted_codes.parts;
  config.steps = problem.sorted_codes.steps;
  config.warps = clamp(pin.setting("warps", {12, 16, 24}).value_or(block_warps), 1, 32);
  config.barrier_bytes = barrier_bytes(device);
  const int room = device.shared_bytes_per_block - config.common_bytes() - sorted::input_bytes(config);
  config.overlap = clamp(room / tile::chunk_bytes, 0, config.part_entries() / 4);  // More would remove few strays.
  return {Planner(layer, problem.rows, device, pin).fit(sorted_kernel, config),
          "has its codes in {} parts, which are too large for this GPU's shared memory", config.parts};
}

/// Gives a team of warps to each of this many strips of the columns.
void cut_strips(Config& config, const Layer& layer, int strips) {
  const int slices = ceil_div(layer.in_features, mma::slice_columns(config));
  config.team_warps = clamp(ceil_div(slices, strips), 2, config.warps);  // There are too few barriers for teams of one.
}

/// The fewest strips leave warps idle where a team does not divide the block, and each one more costs partial sums.
int best_strips(Config config, const LinearProblem& problem, int sms) {
  constexpr double sums_cost = 1e-4;  // Of a partial sum, in the time that a whole block takes for a feature.
  const int slices = ceil_div(problem.layer.in_features, mma::slice_columns(config));
  const int fewest = ceil_div(slices, config.warps);
  int best = fewest;
  double least = 0;
  for (int strips = fewest; strips <= std::min(2 * fewest, slices); ++strips) {
    cut_strips(config, problem.layer, strips);
    const int parts = config.parts * ceil_div(slices, config.team_warps);
    const int teams = mma::teams(config);
    // Many warps wait for shared memory, so each is faster for those that are idle. Few wait only for themselves.
    const double load =
        config.warps < block_warps ? 1.0 : std::max(1.0 * teams * config.team_warps / config.warps, 0.75);
    const double ranges = parts <= sms ? sms / parts : 1.0 * sms / parts;  // NOLINT(*-integer-division)
    const double cost = load / (teams * ranges) + sums_cost * parts * std::min(problem.rows, config.batch_rows);
    if (strips > fewest && cost >= least) continue;
    best = strips;
    least = cost;
  }
  return best;
}

Choice choose_mma(const LinearProblem& problem, const DeviceInfo& device, const Pin& pin) {
  constexpr int most_span_bytes = 32;  // More would spill.
  const Layer& layer = problem.layer;
  const Scheme& scheme = layer.scheme;
  if (!has_tensor_cores(problem, device)) return refuse(needs_tensor_cores);
  if (!in_chunks(layer, problem.input)) return refuse(needs_chunks);
  if (layer.in_features % mma::span_columns != 0 || mma::span_columns % scheme.in_group != 0 || scheme.out_group != 1) {
    return refuse("needs in features in runs of {}, a group that divides a run, and an out group of 1",
                  mma::span_columns);
  }
  if (scheme.codebooks > most_span_bytes || mma::span_bytes(scheme) > most_span_bytes ||
      mma::span_bytes(scheme) % 4 != 0) {
    return refuse("needs 0.5, 1, ... or {} bits of code for each weight", most_span_bytes / 8);
  }
  if (!codes_in_units(layer, mma::load_bytes(scheme))) return refuse(needs_units, mma::load_bytes(scheme));

  // L2 delivers two chunks for the price of one.
  const int max_parts = most_parts / std::min(scheme.in_group / chunk_elements, 2);
  const bool short_codes = mma::span_bytes(scheme) <= tile::chunk_bytes;
  const auto rows = static_cast<unsigned>(clamp(problem.rows, short_codes ? 2 : 4, 16));
  Config config = config_of(problem.element, scheme, chunk_elements, static_cast<int>(std::bit_ceil(rows)));
  config.barrier_bytes = barrier_bytes(device);
  const Planner planner(layer, problem.rows, device, pin);
  config.spans = 1;
  config.team_warps = config.warps;
  const auto placed = planner.place(mma_kernel, config, max_parts, 1).kernel.config<Config>();
  config.parts = placed.parts;
  const bool is_split = config.parts > 1;

  // A lane takes two spans where its registers hold their input and their codes. The fewest rows need both. For 16
  // rows that takes half the warps, which leaves fewer sums to add up in what room a part of a codebook leaves.
  // With such parts, that kernel is also the faster for 8 rows.
  if (is_split && short_codes && config.batch_rows == 8) config.batch_rows = 16;
  if (short_codes && config.batch_rows == 16 && pin.setting("warps", {8, 16}).value_or(is_split ? 8 : 16) == 8) {
    config.warps = 8;
  }
  config.spans = short_codes && (config.batch_rows < 16 || config.warps == 8) ? 2 : 1;
  const bool has_registers =
      config.warps == 8 || (short_codes && config.batch_rows <= 4 && placed.placement != Placement::global);
  config.round_tiles = is_split && has_registers ? 2 : 1;
  config.lookups_ahead = has_registers ? 4 : 0;
  const int fewest = ceil_div(layer.in_features, config.warps * mma::slice_columns(config));
  const int sms = max(pin.setting("sms").value_or(device.sm_count), 1);
  const std::optional<int> strips = pin.setting("strips", {fewest, fewest + 1, 2 * fewest});
  cut_strips(config, layer, strips ? max(*strips, 1) : is_split ? best_strips(config, problem, sms) : fewest);
  return {planner.place(mma_kernel, config, max_parts, 1), {}};
}

Choice choose_gather(const LinearProblem& problem, const DeviceInfo& device, const Pin& pin) {
  const Layer& layer = problem.layer;
  if (!device.features.has(Feature::async_copy)) return refuse("needs cp.async");
  if (!has_tensor_cores(problem, device)) return refuse(needs_tensor_cores);
  if (!has_plain_codes(layer)) return refuse("needs one codebook, an out group of 1 and contiguous rows of codes");
  if (!in_chunks(layer, problem.input)) return refuse(needs_chunks);
  const auto tiles = tile_gather(config_of(problem.element, layer.scheme, chunk_elements, 0), problem, device, pin);
  if (!tiles) return refuse("has no tile that fits this GPU and the settings");
  return {.launch = tiles->launch, .loses_to_dense = !tiles->beats_dense};
}

Choice choose_wgmma(const LinearProblem& problem, const DeviceInfo& device, const Pin& pin) {
  const Layer& layer = problem.layer;
  const Scheme& scheme = layer.scheme;
  if (!device.features.has(Feature::warpgroup_mma)) return refuse("needs Hopper's wgmma");
  if (!in_chunks(layer, problem.input)) return refuse(needs_chunks);
  if (!has_small_codebooks(scheme) || scheme.out_group != 1 || 32 % scheme.in_group != 0 ||
      mma::span_bytes(scheme) < 8 || mma::span_bytes(scheme) > 32) {
    return refuse(
        "needs 1, 2, 4 or 8 codebooks of up to 8 bits, groups of 8, 16 or 32, and 1 to 4 bits for each weight");
  }
  if (layer.in_features % mma::span_columns != 0) return refuse("needs in features in runs of {}", mma::span_columns);
  if (!codes_in_units(layer, tile::chunk_bytes)) return refuse(needs_units, tile::chunk_bytes);
  if (!rows_ascend(problem.input.row_stride, layer.in_features, problem.rows) ||
      !rows_ascend(layer.codes.row_stride, layer.groups() * scheme.codebooks, layer.out_features)) {
    return refuse("needs the rows of the input and of the codes to follow one another");
  }
  if (!stores_in_runs(problem, 2))
    return refuse("needs an even number of out features, in aligned and contiguous rows");
  Config config = config_of(problem.element, scheme, chunk_elements, 1);
  config.placement = Placement::replicated;
  const std::optional<Tiles> tiles = tile_wgmma(config, problem, device, pin);
  if (!tiles) return refuse("has no tile that fits this GPU's shared memory and the settings");
  return {.launch = tiles->launch, .loses_to_dense = !tiles->beats_dense};
}

Choice choose_general(const LinearProblem& problem, const DeviceInfo& device, const Pin& pin) {
  const Layer& layer = problem.layer;
  const Config config =
      config_of(problem.element, layer.scheme, in_chunks(layer, problem.input) ? chunk_elements : 1, 4);
  return {Planner(layer, problem.rows, device, pin).place(general_kernel, config, 1, 1), {}};
}

struct Candidate {
  const runtime::KernelSource* source;
  Choice (*choose)(const LinearProblem&, const DeviceInfo&, const Pin&);
  int most_offered_rows;  // Beyond these it wins on no GPU.
};

constexpr std::array<Candidate, 6> candidates{{{&sorted_kernel, choose_sorted, 4},
                                               {&table_kernel, choose_table, 16},
                                               {&wgmma_kernel, choose_wgmma, max_extent},
                                               {&gather_kernel, choose_gather, 1024},
                                               {&mma_kernel, choose_mma, 256},
                                               {&general_kernel, choose_general, 32}}};

void add(Plan& plan, const Launch& launch, const DeviceInfo& device) {
  if (launch.blocks > device.max_blocks) {
    core::fail(Error::Kind::invalid_argument, launch.kernel.source->name, " needs ", launch.blocks, " blocks, and ",
               device.name, " launches ", device.max_blocks, "; split the rows");
  }
  plan.launches.push_back(launch);
}

std::size_t join_bytes(const Launch& launch, const LinearProblem& problem) {
  const Work work = work_of(launch.kernel, problem.layer, problem.rows);
  const int features = work.division(problem.layer.out_features, launch.blocks).range_features;
  return sizeof(std::uint64_t) * launch.blocks * table::join_words(launch.kernel.config<Config>(), features);
}

/// Adds the kernel, and after it `finish` if it leaves its sums in parts.
void add_direct(Plan& plan, const Launch& launch, const LinearProblem& problem, const DeviceInfo& device) {
  add(plan, launch, device);
  const Layer& layer = problem.layer;
  const runtime::KernelSource* source = launch.kernel.source;
  if (launch.kernel.config<Config>().joins != 0) {
    plan.workspace_bytes = source == &wgmma_kernel ? handover_bytes(launch) : join_bytes(launch, problem);
    return;
  }
  const int parts =
      source == &wgmma_kernel ? launch.splits : work_of(launch.kernel, layer, problem.rows, launch.splits).parts;
  if (parts == 1 && source != &table_kernel) return;
  const bool is_wide = problem.rows > 4 && stores_in_runs(problem, 4);
  // One kernel serves every scheme.
  const Config config = config_of(problem.element, {1, 0, 1, 1}, is_wide ? 4 : 1, problem.rows > 16 ? 2 : 1);
  const std::int64_t batches = ceil_div(problem.rows, config.batch_rows);
  add(plan,
      {Kernel::of(finish_kernel, config, finish_threads, 1),
       batches * ceil_div(layer.out_features, finish_threads * config.width)},
      device);
  plan.workspace_bytes = sizeof(float) * parts * problem.rows * layer.out_features;
}

bool is_meant_for(const runtime::KernelSource& source, const LinearProblem& problem, const DeviceInfo& device) {
  const Scheme& scheme = problem.layer.scheme;
  if (&source == &sorted_kernel) return problem.sorted_codes.parts != 0 && problem.rows == 1;
  if (&source == &gather_kernel) {
    // Where a block cannot hold the codebook, a second pass of aqlm_mma costs more than reading each entry from L2.
    return problem.rows > 16 && scheme.code_bytes() == 2 && codebook_bytes(scheme) > device.shared_bytes_per_block;
  }
  const double chunks = sm_codes(problem.layer, device.sm_count) * scheme.in_group / chunk_elements;
  if (&source == &table_kernel) {
    // A word serves two rows, and costs a quarter of a chunk. Pairs start slowly, and two tables leave many strips.
    const int most_rows = scheme.in_group / (has_room_for_four_tables(device) ? 2 : 4);
    if (problem.rows == 1 || scheme.code_bytes() != 1) return problem.rows == 1;
    if (problem.rows <= most_rows) return chunks >= 16000;
    // One pair more still ends before the tensor cores' kernels have finished a small layer.
    return has_room_for_four_tables(device) && problem.rows <= most_rows + 2 && chunks < small_layer_chunks;
  }
  if (&source != &wgmma_kernel) return true;
  // With one batch of rows, `mma` starts sooner and `wgmma` runs faster.
  return scheme.code_bytes() == 1 && (problem.rows > 16 || (problem.rows > 4 && chunks >= small_layer_chunks));
}

/// A kernel that never writes the weights looks them up anew for each batch of rows.
int most_direct_rows(const Kernel& kernel, const Layer& layer) {
  if (layer.in_features == 0 || kernel.source == &wgmma_kernel || kernel.source == &gather_kernel) return max_extent;
  if (kernel.source != &mma_kernel) return 16;
  const auto config = kernel.config<Config>();
  return config.placement == Placement::global ? 16 : config.scheme.codebooks * config.parts > 2 ? 32 : 80;
}

}  // namespace

Plan plan(const DequantizeProblem& problem, const DeviceInfo& device, const Pin& pin) {
  const Layer& layer = problem.layer;
  Plan plan;
  if (layer.in_features == 0 || layer.out_features == 0) return plan;
  const Config config = config_of(problem.element, layer.scheme, in_chunks(layer, problem.out) ? chunk_elements : 1, 1);
  add(plan, Planner(layer, 1, device, pin).place(dequantize_kernel, config, 1, 2), device);
  return plan;
}

Plan plan(const LinearProblem& problem, const DeviceInfo& device, const Pin& pin) {
  Plan plan;
  if (problem.rows == 0 || problem.layer.out_features == 0) return plan;
  for (const Candidate& candidate : candidates) {
    if (problem.rows <= candidate.most_offered_rows) pin.offer(candidate.source->name);
  }
  if (problem.rows > 4 && problem.layer.in_features > 0) pin.offer(dequantize_kernel.name);
  if (!pin.name().empty() && pin.allows(dequantize_kernel.name) && problem.layer.in_features > 0) {
    return plan_dense(problem, device, pin);
  }
  // A pin that names none of these kernels is meant for another operation.
  const bool pinned = !pin.name().empty() && std::ranges::any_of(candidates, [&](const Candidate& candidate) {
    return pin.allows(candidate.source->name);
  });
  for (const Candidate& candidate : candidates) {
    const runtime::KernelSource* source = candidate.source;
    if (pinned ? !pin.allows(source->name) : !is_meant_for(*source, problem, device)) continue;
    const Choice choice = candidate.choose(problem, device, pin);
    if (choice.launch) {
      const int most_rows = choice.loses_to_dense ? 16 : most_direct_rows(choice.launch->kernel, problem.layer);
      if (!pinned && problem.rows > most_rows) {
        return plan_dense(problem, device, pin);
      }
      add_direct(plan, *choice.launch, problem, device);
      return plan;
    }
    plan.passed_over.push_back({source->name, choice.reason, choice.number});
  }
  core::reject(LinearProblem::operation, "WARPFIT_KERNEL names ", plan.passed_over.back().kernel, ", which ",
               plan.passed_over.back().text(), "; unset it to run this call");
}

}  // namespace warpfit::aqlm
