#include "attention/forward_kernels.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "attention/preparation.hpp"
#include "attention/tiling.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::attn {
namespace {

using runtime::Initializer;

std::string print_mask_summary(const runtime::Kernel& kernel) {
  const auto config = kernel.config<MaskSummaryConfig>();
  return Initializer("MaskSummaryConfig")
      .field("type", config.type)
      .field("block_rows", config.block_rows)
      .field("block_columns", config.block_columns)
      .field("unit_bytes", config.unit_bytes)
      .text();
}

constexpr runtime::KernelSource hopper(std::string_view name) {
  return {.name = name,
          .header = "kernels/attention/forward_hopper.cuh",
          .scope = "warpfit::attn",
          .function = "forward_hopper",
          .arguments_type = "HopperForwardArguments",
          .print_config = print_forward,
          .starts_early = true};
}

constexpr runtime::KernelSource portable(std::string_view name) {
  return {.name = name,
          .header = "kernels/attention/forward_portable.cuh",
          .scope = "warpfit::attn",
          .function = "forward_portable",
          .arguments_type = "ForwardArguments",
          .print_config = print_forward,
          .starts_early = true};
}

constexpr runtime::KernelSource quantized_hopper(std::string_view name) {
  runtime::KernelSource source = hopper(name);
  source.header = "kernels/attention/quantized/forward_hopper.cuh";
  source.function = "quantized_hopper";
  return source;
}

constexpr std::array hopper_kernels{hopper("attention_forward_hopper"),
                                    quantized_hopper("attention_forward_int8_fp16_hopper"),
                                    quantized_hopper("attention_forward_int8_fp8_hopper")};
constexpr std::array portable_kernels{portable("attention_forward_portable"),
                                      portable("attention_forward_int8_fp16_portable"),
                                      portable("attention_forward_int8_fp8_portable")};

}  // namespace

const runtime::KernelSource& forward_kernel(Family family, Precision precision) {
  return (family == Family::hopper ? hopper_kernels : portable_kernels).at(static_cast<std::size_t>(precision));
}

Precision precision_of(const ForwardConfig& config) {
  if (config.int8_scores == 0) return Precision::exact;
  return config.value_type() == Element::float8_e4m3 ? Precision::int8_fp8 : Precision::int8_fp16;
}

const runtime::KernelSource mask_summary{
    .name = "attention_mask_summary",
    .header = "kernels/attention/mask_summary.cuh",
    .scope = "warpfit::attn",
    .function = "summarise_mask",
    .arguments_type = "MaskSummaryArguments",
    .print_config = print_mask_summary,
};

int bucket_of(int head_size) {
  constexpr std::array buckets{32, 64, 96, 128, 160, 192, 256, 384, max_head_size};
  return *std::ranges::lower_bound(buckets, head_size);
}

bool reads_in_units(const Matrices& tensor, int columns, Element element, int unit) {
  const int elements = unit / bytes_of(element);
  return tensor.column_stride == 1 && reinterpret_cast<std::uintptr_t>(tensor.data) % unit == 0 &&
         (columns | tensor.row_stride | tensor.head_stride | tensor.batch_stride) % elements == 0;
}

ScoreConfig score_config(const Problem& problem) {
  const Scoring& scoring = problem.scoring;
  ScoreConfig config{.mask = problem.has_mask, .alibi = problem.has_slopes, .softcap = scoring.softcap != 0.0F};
  if (config.mask) {
    config.mask_type = scoring.mask_type;
    config.mask_in_pairs =
        reads_in_units(scoring.mask, problem.shape.keys, scoring.mask_type, 2 * bytes_of(scoring.mask_type));
  }
  const float unit = config.softcap ? scoring.softcap : scoring.scale;
  const bool foldable = unit > 0x1p-100F && unit < 0x1p100F;
  config.dropout = static_cast<int>(problem.has_dropout);
  config.prescale = static_cast<int>(!foldable || config.alibi || config.mask_type != Element::boolean);
  return config;
}

std::string print_forward(const runtime::Kernel& kernel) {
  const auto config = kernel.config<ForwardConfig>();
  return Initializer("ForwardConfig")
      .field("element", config.element)
      .field("head_size", config.head_size)
      .field("value_size", config.value_size)
      .field("value_chunks", config.value_chunks)
      .field("warps", config.warps)
      .field("row_tiles", config.row_tiles)
      .field("block_keys", config.block_keys)
      .field("stages", config.stages)
      .field("query_stages", config.query_stages)
      .field("copy", config.copy)
      .field("stored_columns", config.stored_columns)
      .field("early_keys", config.early_keys)
      .field("scores", print(config.scores))
      .field("packed", config.packed)
      .field("int8_scores", config.int8_scores)
      .field("staging", print(config.staging))
      .field("coded", config.coded)
      .field("overlaps_weights", config.overlaps_weights)
      .text();
}

std::string print(const ScoreConfig& config) {
  return Initializer("ScoreConfig")
      .field("mask_type", config.mask_type)
      .field("mask", config.mask)
      .field("mask_in_pairs", config.mask_in_pairs)
      .field("alibi", config.alibi)
      .field("softcap", config.softcap)
      .field("prescale", config.prescale)
      .field("dropout", config.dropout)
      .text();
}

std::int64_t tile_count(const Problem& problem, const ForwardConfig& config) {
  const Shape& shape = problem.shape;
  if (problem.packed) return std::int64_t{shape.heads} * query_blocks(*problem.packed, config).capacity();
  return std::int64_t{shape.batch} * shape.heads * ceil_div(shape.queries, config.block_queries());
}

int lead_rows(const ForwardConfig& config, int queries) {
  return config.has_lead() ? round_up(queries, config.block_queries()) - round_up(queries, 64) : 0;
}

std::size_t preparation_offset(const Problem& problem, const ForwardConfig& config) {
  if (problem.packed) return summary_offset + query_blocks(*problem.packed, config).bytes();
  return summary_offset +
         (problem.has_mask ? MaskSummary(problem, config.block_queries(), config.block_keys).bytes() : 0);
}

bool has_uneven_tiles(const Problem& problem) {
  const Reach& reach = problem.scoring.reach;
  return problem.packed || problem.has_mask || reach.left < max_length || reach.right < max_length;
}

}  // namespace warpfit::attn
