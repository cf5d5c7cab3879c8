// Chooses the family, then the tile and the number of splits that a model of the device says end soonest.
#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>

#include "core/errors.hpp"
#include "gemm/kernels.hpp"
#include "gemm/model.hpp"

namespace warpfit::mm {
namespace {

using runtime::DeviceInfo;
using runtime::Launch;
using runtime::Pin;

constexpr int64_t max_tiles = 1 << 30;  // Leaves a persistent block room to count past the last.

constexpr std::size_t most_tiles = 16;
using Candidates = core::BoundedList<Candidate, most_tiles>;

/// The fastest candidate that the pin allows, or null. Offers the tiles of the fastest few: each setting has only the
/// values that lead to one of them, given the settings before it.
const Candidate* choose_tile(const Candidates& candidates, const Pin& pin, std::size_t offered) {
  struct Setting {
    std::string_view key;
    int (*value)(const Config&);
    std::optional<int> pinned;
  };
  std::array<Setting, 5> settings{{{"block_rows", [](const Config& config) { return config.block_rows; }, {}},
                                   {"block_columns", [](const Config& config) { return config.block_columns; }, {}},
                                   {"row_tiles", [](const Config& config) { return config.row_tiles; }, {}},
                                   {"cluster_blocks", [](const Config& config) { return config.cluster_blocks; }, {}},
                                   {"blocks_across", [](const Config& config) { return config.blocks_across(); }, {}}}};
  const auto allowed = [&](const Candidate* candidate) {
    return std::ranges::all_of(settings, [&](const Setting& setting) {
      return !setting.pinned || *setting.pinned == setting.value(candidate->config);
    });
  };
  if (candidates.empty()) return nullptr;
  if (pin.name().empty()) return std::ranges::min_element(candidates, {}, &Candidate::clocks);

  std::array<const Candidate*, most_tiles> places{};
  const std::span ranked(places.data(), candidates.size());
  std::ranges::transform(candidates, ranked.begin(), [](const Candidate& candidate) { return &candidate; });
  std::ranges::sort(ranked, {}, [](const Candidate* candidate) { return std::pair(candidate->clocks, candidate); });
  for (Setting& setting : settings) {
    core::BoundedList<int, most_tiles> values;
    for (const Candidate* candidate : ranked.first(std::min(offered, ranked.size()))) {
      if (allowed(candidate)) values.push_back(setting.value(candidate->config));
    }
    setting.pinned = pin.setting(setting.key, std::span(values.begin(), values.size()));
  }
  const auto found = std::ranges::find_if(ranked, allowed);
  return found == ranked.end() ? nullptr : *found;
}

class Chooser {
 public:
  Chooser(const Problem& problem, const DeviceInfo& device, const Pin& pin, const Operands& operands)
      : problem_(problem),
        device_(device),
        pin_(pin),
        sms_(std::max(pin.setting("sms").value_or(sm_share(problem, device)), 1)),
        base_{.element = problem.element,
              .out = problem.out_type,
              .bias = problem.bias_type,
              .collective = problem.fusion.collective,
              .a_transposed = operands.a.transposed,
              .weight_transposed = operands.weight.transposed,
              .scaled = problem.has_a_scale || problem.has_weight_scale,
              .biased = problem.has_bias,
              .integer_out = problem.integer_out},
        splits_sectors_((operands.a.tile.row_stride | operands.weight.tile.row_stride) % 16 != 0) {}

  std::optional<Launch> hopper() {
    Config config = base_;
    config.promoted = problem_.element == Element::float8_e4m3;
    const auto add = [&](int rows, int columns, int cluster_blocks) {
      if (config.weight_transposed && columns % 64 != 0) return;  // Its tile is made of whole panels.
      config.block_rows = rows;
      config.block_columns = config.warp_columns = columns;
      config.cluster_blocks = cluster_blocks;
      const int stage_bytes = config.stage_bytes() + tile::pipeline_barrier_bytes(1);
      config.stages = pin_.setting("stages").value_or(std::min(device_.shared_bytes_per_block / stage_bytes, 16));
      if (config.stages < 3 || cluster_blocks > sms_) return;
      consider({config, true, warpgroup_size + config.warps() * warp_size, config.stages * stage_bytes});
    };
    for (const int columns : {128, 96, 64}) add(64, columns, 1);
    for (const int columns : {256, 192, 160, 128}) add(128, columns, 2);
    for (const int columns : {256, 192, 128, 96, 64}) add(128, columns, 1);
    if (!config.promoted) add(192, 128, 1);  // For numbers of rows that 128 would pad by much.
    // The largest tile whose sums the registers hold. 192 x 256 would read less shared memory, but ptxas refuses a
    // product of 256 columns in a block of 512 threads.
    config.row_tiles = 2;
    for (const bool shares_a : {true, false}) {
      config.shares_a = shares_a;
      if (!config.promoted) add(256, 192, 2);
    }
    return launch_of(hopper_kernel, choose_tile(candidates_, pin_, 9), true);
  }

  std::optional<Launch> portable() {
    struct Tiling {
      int rows, columns, row_tiles;
    };
    constexpr std::array<Tiling, 6> tilings{
        {{128, 256, 4}, {128, 128, 4}, {128, 128, 2}, {64, 128, 2}, {32, 128, 1}, {16, 128, 1}}};
    // The loaders take eight rows of 128 bytes in a pass, and a warp has 64 columns.
    static_assert(std::ranges::all_of(tilings, [](const Tiling& tiling) { return tiling.columns >= 128; }));
    const Features features = device_.features;
    const bool narrows = problem_.element == Element::bfloat16 && !features.has(Feature::bfloat16);
    candidates_ = {};
    Config config = base_;
    config.warp_columns = 64;
    config.copy = features.has(Feature::async_copy) && !narrows ? tile::Copy::async : tile::Copy::chunks;
    config.promoted = problem_.element == Element::float8_e4m3 && features.has(Feature::fp8_mma);
    for (const Tiling& tiling : tilings) {
      if (config.promoted && tiling.row_tiles > 2) continue;
      config.block_rows = tiling.rows;
      config.block_columns = tiling.columns;
      config.row_tiles = tiling.row_tiles;
      if (const auto candidate = with_stages(config)) consider(*candidate);
    }
    const bool persistent = sms_ < device_.sm_count || problem_.fusion.ranks_on_device > 1;
    return launch_of(portable_kernel, choose_tile(candidates_, pin_, 4), persistent);
  }

 private:
  /// Takes the longest step whose ring leaves room for two warps on each of an SM's schedulers.
  [[nodiscard]] std::optional<Candidate> with_stages(Config config) const {
    const int threads = config.warps() * warp_size;
    const bool async = config.copy == tile::Copy::async;
    const int most = std::min(
        {ceil_div(8, config.warps()), device_.registers_per_sm / (256 * threads), device_.threads_per_sm / threads});
    // Through registers, a longer step would take too many of them.
    const std::optional<int> pinned_step = async ? pin_.setting("step_bytes", {64, 128}) : 64;
    for (int resident = most; resident > 0; --resident) {
      const int budget = std::min(device_.shared_bytes_per_sm / resident - device_.reserved_shared_bytes,
                                  device_.shared_bytes_per_block);
      for (const int step_bytes : {128, 64}) {
        config.step_bytes = pinned_step.value_or(step_bytes);
        config.stages = std::min(budget / config.stage_bytes(), async ? 4 : 2);
        if (config.stages >= (async ? 3 : 2)) return Candidate{config, false, threads, config.tiles_end(), resident};
      }
    }
    return std::nullopt;
  }

  /// As many splits as fill the idle SMs, as long as each stays worth its partial output.
  [[nodiscard]] int filling_splits(const Candidate& candidate) const {
    const int64_t slots = sms_ * candidate.resident / candidate.config.cluster_blocks;
    const int steps = step_count(problem_, candidate.config);
    return static_cast<int>(std::min<int64_t>(slots / tile_count(problem_, candidate.config), steps / 4));
  }

  /// The nearest to `splits` that gives the right result. It leaves no split empty.
  [[nodiscard]] int possible_splits(const Config& config, int splits) const {
    if (config.integer_out || config.collective == Collective::reduce_scatter) return 1;
    const int steps = step_count(problem_, config);
    if (config.element == Element::int8) splits = std::max(splits, ceil_div(problem_.depth, max_int8_depth));
    return splits <= 1 || steps == 0 ? 1 : ceil_div(steps, ceil_div(steps, splits));
  }

  void consider(Candidate candidate) {
    if (candidate.threads > device_.threads_per_block || candidate.shared_bytes > device_.shared_bytes_per_block)
      return;
    candidate.splits_sectors = splits_sectors_;
    Candidate split = candidate;
    candidate.splits = possible_splits(candidate.config, 1);
    candidate.clocks = estimate_clocks(problem_, candidate, sms_);
    // Each tile that splits is one more binary. Among the low ones, the narrowest fills the GPU with the fewest parts.
    const bool may_split = !split.is_hopper || split.config.block_rows > 64 || split.config.block_columns == 64;
    split.splits = possible_splits(split.config, may_split ? filling_splits(split) : 1);
    split.clocks = split.splits == candidate.splits ? candidate.clocks : estimate_clocks(problem_, split, sms_);
    candidates_.push_back(split.clocks < candidate.clocks ? split : candidate);
  }

  /// A persistent grid has no more blocks than SMs.
  [[nodiscard]] std::optional<Launch> launch_of(const runtime::KernelSource& source, const Candidate* chosen,
                                                bool persistent) const {
    if (chosen == nullptr) return std::nullopt;
    Candidate candidate = *chosen;
    Config& config = candidate.config;
    const int filling = std::max(filling_splits(candidate), 1);
    const std::optional<int> pinned = pin_.setting("splits", {1, ceil_div(filling, 2), filling});
    const int splits = candidate.splits = possible_splits(config, pinned.value_or(candidate.splits));
    if (splits > 1) {  // The sum rounds, and adds the bias.
      config.out = config.bias = Element::float32;
      config.biased = false;
    }
    int64_t clusters = tile_count(problem_, config) * splits;
    if (clusters > max_tiles) {
      core::fail(Error::Kind::invalid_argument, "the output has ", clusters, " tiles, and one call takes ", max_tiles,
                 "; split a or weight by rows");
    }
    if (persistent) {
      clusters =
          std::min<int64_t>(clusters + sharing_of(problem_, candidate, sms_).helpers, sms_ / config.cluster_blocks);
    }
    Launch launch{.kernel = runtime::Kernel::of(source, config, chosen->threads, chosen->resident),
                  .blocks = std::min(clusters, device_.max_blocks / config.cluster_blocks) * config.cluster_blocks,
                  .shared_bytes = chosen->shared_bytes,
                  .splits = splits};
    launch.kernel.cluster_blocks = config.cluster_blocks;
    return launch;
  }

  // NOLINTBEGIN(*-avoid-const-or-ref-data-members): a chooser lives only as long as one call.
  const Problem& problem_;
  const DeviceInfo& device_;
  const Pin& pin_;
  // NOLINTEND(*-avoid-const-or-ref-data-members)
  int sms_;
  Config base_;
  bool splits_sectors_;
  Candidates candidates_;
};

Launch plan_product(const Problem& problem, const DeviceInfo& device, const Pin& pin, const Operands& operands,
                    runtime::Plan& plan) {
  Chooser chooser(problem, device, pin, operands);
  const auto pass_over = [&](std::string_view reason, int64_t number = 0) {
    plan.passed_over.push_back({hopper_kernel.name, reason, number});
  };
  // Where the Hopper family runs, the other reaches two thirds of its speed and is not worth a compilation.
  const bool is_hopper = device.features.has(Feature::warpgroup_mma) && device.features.has(Feature::tensor_copy);
  pin.offer(is_hopper ? hopper_kernel.name : portable_kernel.name);
  if (!pin.allows(hopper_kernel.name)) {
    pass_over("WARPFIT_KERNEL names another");
  } else if (!is_hopper) {
    pass_over("needs wgmma and TMA");
  } else if (problem.depth == 0) {
    pass_over("needs a K of at least 1");
  } else if (device.registers_per_sm < 65536) {
    pass_over("needs {} registers on an SM", 65536);
  } else if (const auto launch = chooser.hopper()) {
    return *launch;
  } else {
    pass_over("has no tile that fits");
  }

  const auto refuse = [](const auto&... pieces) { core::fail(Error::Kind::invalid_argument, pieces...); };
  if (pin.allows(portable_kernel.name)) {
    if (const auto launch = chooser.portable()) return *launch;
    refuse("no tile fits the limits of ", device.name, pin.name().empty() ? "" : " and the settings of WARPFIT_KERNEL");
  }
  if (pin.allows(hopper_kernel.name)) {
    refuse("WARPFIT_KERNEL names ", hopper_kernel.name, ", which ", plan.passed_over.back().text(),
           "; unset it to run this call");
  }
  core::fail(Error::Kind::invalid_argument, "WARPFIT_KERNEL names '", pin.name(), "'; on a GPU the kernels are ",
             hopper_kernel.name, " and ", portable_kernel.name);
}

}  // namespace

Teamwork teamwork_of(const Problem& problem, const Launch& product) {
  if (product.kernel.source != &hopper_kernel || product.splits > 1) return {};
  const auto config = product.kernel.config<Config>();
  const int64_t clusters = product.blocks / config.cluster_blocks;
  Teamwork teamwork{.sharing = share_last_wave(problem, config, clusters)};
  const int64_t periods = tile_count(problem, config) / clusters * step_count(problem, config) / Pacing::period;
  if (periods >= 4) teamwork.paced_periods = static_cast<int>(std::min(periods, max_tiles / product.blocks));
  if (teamwork.sharing.tiles == 0 && teamwork.paced_periods == 0 && !config.relays()) return {};

  const auto blocks = static_cast<std::size_t>(teamwork.sharing.tiles) * config.cluster_blocks;
  teamwork.sums_offset =
      Teamwork::flags_offset + round_up<std::size_t>(sizeof(uint64_t) * blocks * config.warps(), 256);
  const auto tile_elements = static_cast<std::size_t>(config.block_rows) * config.block_columns;
  teamwork.relayed_offset = teamwork.sums_offset + sizeof(float) * blocks * tile_elements;
  teamwork.bytes = teamwork.relayed_offset + (config.relays() ? 2 * product.blocks * tile_elements : 0);
  return teamwork;
}

runtime::Plan plan(const Problem& problem, const DeviceInfo& device, const Pin& pin) {
  runtime::Plan plan;
  if (problem.rows == 0 || problem.columns == 0) return plan;

  const Operands operands(problem, nullptr);
  // With nothing to multiply, a pin has nothing to choose.
  const Launch product = plan_product(problem, device, problem.depth == 0 ? Pin() : pin, operands, plan);
  if (const Launch pack = pack_launch(operands.packing); pack.blocks > 0) plan.launches.push_back(pack);
  plan.launches.push_back(product);
  plan.workspace_bytes = operands.workspace_bytes + teamwork_of(problem, product).bytes;
  if (product.splits > 1) {
    plan.launches.push_back(sum_launch(problem, problem.rows, Element::float32));
    plan.workspace_bytes +=
        sizeof(float) * static_cast<std::size_t>(part_row_stride(problem) * problem.rows * product.splits);
  }
  return plan;
}

}  // namespace warpfit::mm
