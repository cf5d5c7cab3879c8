#include "aqlm/kernels.hpp"

#include <string>

#include "runtime/execute.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::aqlm {
namespace {

using runtime::Initializer;

std::string print(Placement placement) {
  if (placement == Placement::global) return "Placement::global";
  return placement == Placement::shared ? "Placement::shared" : "Placement::replicated";
}

std::string print_config(const runtime::Kernel& kernel) {
  const auto config = kernel.config<Config>();
  return Initializer("Config")
      .field("element", config.element)
      .field("scheme", print_scheme(config.scheme))
      .field("width", config.width)
      .field("placement", print(config.placement))
      .field("parts", config.parts)
      .field("warps", config.warps)
      .field("batch_rows", config.batch_rows)
      .field("barrier_bytes", config.barrier_bytes)
      .field("spans", config.spans)
      .field("stages", config.stages)
      .field("tables", config.tables)
      .field("joins", config.joins)
      .field("team_warps", config.team_warps)
      .field("ring_lines", config.ring_lines)
      .field("round_tiles", config.round_tiles)
      .field("lookups_ahead", config.lookups_ahead)
      .field("row_tiles", config.row_tiles)
      .field("steps", config.steps)
      .field("overlap", config.overlap)
      .text();
}

constexpr runtime::KernelSource source(std::string_view name, std::string_view header, std::string_view function,
                                       bool starts_early = false, std::string_view arguments = "Arguments") noexcept {
  return {name, header, "warpfit::aqlm", function, arguments, print_config, starts_early};
}

}  // namespace

std::string print_scheme(const Scheme& scheme) {
  return Initializer("Scheme")
      .field("codebooks", scheme.codebooks)
      .field("code_bits", scheme.code_bits)
      .field("in_group", scheme.in_group)
      .field("out_group", scheme.out_group)
      .text();
}

const runtime::KernelSource table_kernel = source("aqlm_table", "kernels/aqlm/linear_table.cuh", "linear_table", true);
const runtime::KernelSource sorted_kernel =
    source("aqlm_sorted", "kernels/aqlm/linear_sorted.cuh", "linear_sorted", true);
const runtime::KernelSource mma_kernel = source("aqlm_mma", "kernels/aqlm/linear_mma.cuh", "linear_mma", true);
const runtime::KernelSource wgmma_kernel =
    source("aqlm_wgmma", "kernels/aqlm/linear_wgmma.cuh", "linear_wgmma", true, "WgmmaArguments");
const runtime::KernelSource gather_kernel =
    source("aqlm_gather", "kernels/aqlm/linear_gather.cuh", "linear_gather", true);
const runtime::KernelSource general_kernel = source("aqlm_general", "kernels/aqlm/general.cuh", "linear_general");
const runtime::KernelSource finish_kernel = source("aqlm_finish", "kernels/aqlm/finish.cuh", "finish", true);
const runtime::KernelSource dequantize_kernel =
    source("aqlm_dequantize", "kernels/aqlm/general.cuh", "dequantize", true);

Work work_of(const runtime::Kernel& kernel, const Layer& layer, int rows, int splits) {
  const auto config = kernel.config<Config>();
  const int batches = ceil_div(rows, config.batch_rows);
  if (kernel.source == &table_kernel) {
    const int strips = ceil_div(layer.groups() * layer.scheme.codebooks, config.tables * table::table_codes);
    return {strips, batches, table::batch_features, 48 * table::batch_features, config.tables * table::table_bytes};
  }
  if (kernel.source == &sorted_kernel) {
    const int strips = ceil_div(layer.groups(), sorted::strip_groups(config));
    const int features = sorted::record_features(config.steps);
    return {strips * config.parts, batches, features, 64 * features,
            config.common_bytes() + sorted::input_bytes(config)};
  }
  if (kernel.source == &mma_kernel) {
    const int strips = ceil_div(layer.in_features, config.team_warps * mma::slice_columns(config));
    return {strips * config.parts, batches, mma::tile_features, 8 * mma::teams(config) * mma::tile_features,
            config.common_bytes() + config.ring_lines * mma::ring_pitch(config)};
  }
  if (kernel.source == &gather_kernel) return {splits, batches, 8, 0, config.stages * gather::stage_bytes(config)};
  if (kernel.source == &finish_kernel) return {1, batches, kernel.threads * config.width, 0, 0};
  return {1, batches, 1, config.warps, config.entry_bytes()};
}

}  // namespace warpfit::aqlm
