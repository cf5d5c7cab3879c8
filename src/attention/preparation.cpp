#include "attention/preparation.hpp"

#include <algorithm>
#include <array>

#include "attention/forward_kernels.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::attn {
namespace {

using runtime::Initializer;
using tile::Divisor;

std::string print_preparation(const runtime::Kernel& kernel) {
  const auto config = kernel.config<PrepareConfig>();
  return Initializer("PrepareConfig")
      .field("input", config.input)
      .field("widened", config.widened)
      .field("in_chunks", config.in_chunks)
      .field("head_size", config.head_size)
      .field("value_size", config.value_size)
      .field("block_queries", config.block_queries)
      .field("block_keys", config.block_keys)
      .field("int8_queries", config.int8_queries)
      .field("int8_scores", config.int8_scores)
      .field("staging", print(config.staging))
      .field("packed", config.packed)
      .field("ranked", config.ranked)
      .text();
}

std::string print_ranks(const runtime::Kernel& kernel) {
  return Initializer("KeyRankConfig").field("mask_type", kernel.config<KeyRankConfig>().mask_type).text();
}

const runtime::KernelSource rank_keys{
    .name = "attention_rank_keys",
    .header = "kernels/attention/quantized/key_ranks.cuh",
    .scope = "warpfit::attn",
    .function = "rank_keys",
    .arguments_type = "KeyRankArguments",
    .print_config = print_ranks,
};

constexpr runtime::KernelSource step(std::string_view name, std::string_view header, bool starts_early) {
  return {.name = name,
          .header = header,
          .scope = "warpfit::attn",
          .function = name.substr(name.find('_') + 1),
          .arguments_type = "PrepareArguments",
          .print_config = print_preparation,
          .starts_early = starts_early};
}

// The first waits for an idle GPU. Behind a kernel that takes all the shared memory, SMs would otherwise keep their
// small L1 for the whole chain, and operands would take a third longer to prepare.
constexpr auto find_centres = step("attention_find_centres", "kernels/attention/quantized/centres.cuh", false);
constexpr auto prepare_operands = step("attention_prepare_operands", "kernels/attention/quantized/prepare.cuh", true);
constexpr auto recentre_values = step("attention_recentre_values", "kernels/attention/quantized/centres.cuh", true);

PrepareConfig configure(const Problem& problem, const ForwardConfig& forward) {
  PrepareConfig config{.input = problem.input_element(),
                       .widened = problem.element,
                       .head_size = forward.head_size,
                       .value_size = forward.value_size * forward.value_chunks,
                       .block_queries = Preparation::rewrites_queries(problem, forward) ? forward.block_queries() : 0,
                       .block_keys = forward.block_keys,
                       .int8_queries = static_cast<int>(forward.int8_scores != 0 && forward.coded == 0),
                       .int8_scores = forward.int8_scores,
                       .staging = forward.staging,
                       .packed = forward.packed,
                       .ranked = static_cast<int>(problem.has_mask && forward.int8_scores != 0)};
  const auto in_chunks = [&](const Matrices& tensor, int columns) {
    return reads_in_units(tensor, columns, config.input, 8 * bytes_of(config.input));
  };
  const Shape& shape = problem.shape;
  config.in_chunks = static_cast<int>(in_chunks(problem.q, shape.head_size) && in_chunks(problem.k, shape.head_size) &&
                                      (!config.rewrites_values() || in_chunks(problem.v, shape.value_size)));
  return config;
}

}  // namespace

std::string print(Staging staging) {
  constexpr std::array names{"none", "float8", "float8_half_sums", "float16_half_sums", "float8_with_footer"};
  return core::concat("Staging::", names.at(static_cast<std::size_t>(staging)));
}

bool Preparation::rewrites_queries(const Problem& problem, const ForwardConfig& forward) {
  if (problem.has_float8_inputs) return true;
  if (forward.coded == 0) return forward.int8_scores != 0;
  return !reads_in_units(problem.q, problem.shape.head_size, problem.element, tile::chunk_bytes);
}

Preparation::Preparation(const Problem& problem, const ForwardConfig& forward, std::size_t offset)
    : problem_(problem), config_(configure(problem, forward)), end_(offset) {
  const Shape& shape = problem.shape;
  const int batch = problem.stored_batch();
  const int slots = slot_count(forward.packed != 0, shape, config_.block_keys);

  if (config_.block_queries != 0) q_ = reserve(batch, shape.heads, shape.queries, forward.query_bytes() / 2, 2);
  k_ = reserve(batch, shape.key_heads, shape.keys, forward.head_bytes() / 2, 2);
  if (forward.staged()) {
    const int rows = config_.value_size + footer_rows(config_.staging);
    v_ = reserve(batch, shape.key_heads, slots, rows * forward.value_row_bytes() / 2, 2);
  } else if (config_.rewrites_values()) {
    v_ = reserve(batch, shape.key_heads, shape.keys, config_.value_size, 2);
  }
  if (config_.int8_queries != 0) query_terms_ = reserve(batch, shape.heads, shape.queries, 1, sizeof(QueryTerms));
  if (config_.int8_scores != 0) {
    block_scales_ = forward.has_footer() ? scales_in_footers(forward.value_row_bytes())
                                         : reserve(batch, shape.key_heads, slots, 4, sizeof(BlockScales));
    centres_ = reserve(std::max(shape.batch, 1), shape.key_heads, 1, config_.centre_size(), sizeof(float));
  }
  if (config_.recentres()) errors_ = reserve(batch, shape.key_heads, slots, config_.value_size, sizeof(float));
  if (config_.ranked != 0) {
    rank_batch_ = problem.scoring.mask.batch_stride == 0 ? 1 : batch;
    rank_heads_ = problem.scoring.mask.head_stride == 0 ? 1 : shape.key_heads;
    ranks_ = reserve(rank_batch_, rank_heads_, 1, shape.keys, sizeof(Rank));
  }
  if (problem.packed) key_list_ = reserve(1, 1, 1, blocks_of(Side::keys, config_.block_keys), sizeof(ListedBlock));
}

Preparation::Region Preparation::reserve(int batch, int heads, std::int64_t rows, std::int64_t columns,
                                         int element_bytes) {
  const std::size_t offset = round_up<std::size_t>(end_, 128);
  const std::int64_t matrix = rows * columns;
  end_ = offset + static_cast<std::size_t>(matrix * heads * batch * element_bytes);
  return {offset, {nullptr, batch == 1 ? 0 : heads * matrix, heads == 1 ? 0 : matrix, columns, 1}};
}

Preparation::Region Preparation::scales_in_footers(int row_bytes) const {
  constexpr auto units = static_cast<std::int64_t>(sizeof(BlockScales) / 2);
  const Matrices& slots = v_.strides;
  return {v_.offset + static_cast<std::size_t>((config_.value_size + scales_row) * row_bytes),
          {nullptr, slots.batch_stride / units, slots.head_stride / units, slots.row_stride / units, 1}};
}

Matrices Preparation::Region::in(void* workspace) const {
  Matrices placed = strides;
  placed.data = static_cast<std::byte*>(workspace) + offset;
  return placed;
}

/// Of one head, over all sequences.
std::int64_t Preparation::blocks_of(Side side, int rows) const {
  const Shape& shape = problem_.shape;
  if (rows == 0) return 0;
  if (problem_.packed) return BlockList(*problem_.packed, side, rows).capacity();
  return std::int64_t{shape.batch} * ceil_div(side == Side::queries ? shape.queries : shape.keys, rows);
}

runtime::Launch Preparation::rank_launch() const {
  return {runtime::Kernel::of(rank_keys, KeyRankConfig{problem_.scoring.mask_type}, prepare_threads, 1),
          std::int64_t{rank_batch_} * rank_heads_ * ceil_div(problem_.shape.keys, warp_size), exchange_bytes};
}

runtime::Launch Preparation::centre_launch(const runtime::KernelSource& source, int columns) const {
  PrepareConfig config = config_;
  config.block_queries = 0;  // So that fewer kernels are compiled.
  if (&source == &find_centres) config.block_keys = 0;
  const std::int64_t entries = problem_.packed ? blocks_of(Side::keys, config_.block_keys) : problem_.shape.batch;
  return {runtime::Kernel::of(source, config, config.centre_warps() * warp_size, 1),
          entries * problem_.shape.key_heads * (columns / centre_columns), exchange_bytes};
}

runtime::Launch Preparation::prepare_launch() const {
  const Shape& shape = problem_.shape;
  // A block waits for all its loads and then computes, so memory stays busy only if an SM holds several.
  const int held = config_.block_keys * std::max(config_.head_size, config_.value_size) / prepare_threads;
  const int resident = held <= 64 && config_.in_chunks != 0 ? 3 : 2;
  const std::int64_t key_blocks = shape.key_heads * blocks_of(Side::keys, config_.block_keys);
  return {runtime::Kernel::of(prepare_operands, config_, prepare_threads, resident),
          shape.heads * blocks_of(Side::queries, config_.block_queries) + key_blocks, config_.shared_bytes()};
}

void Preparation::plan(runtime::Plan& plan) const {
  if (problem_.packed) plan.launches.push_back(BlockList(*problem_.packed, Side::keys, config_.block_keys).plan());
  if (config_.ranked != 0) plan.launches.push_back(rank_launch());
  if (config_.int8_scores != 0) plan.launches.push_back(centre_launch(find_centres, config_.centre_size()));
  plan.launches.push_back(prepare_launch());
  if (config_.recentres()) plan.launches.push_back(centre_launch(recentre_values, config_.value_size));
  plan.workspace_bytes = end_;
}

void Preparation::launch(runtime::Stream& stream, void* workspace, int* tiles_taken, ForwardArguments& forward) const {
  const Shape& shape = problem_.shape;
  const Scoring& scoring = problem_.scoring;
  const auto token_blocks = [&](const ListedBlock* list, Side side, int tokens, int rows, int heads) {
    return TokenBlocks{list, Divisor::of(std::max(ceil_div(tokens, std::max(rows, 1)), 1)), Divisor::of(heads),
                       static_cast<int>(heads * blocks_of(side, rows))};
  };
  const ListedBlock* key_list = nullptr;
  if (problem_.packed) {
    key_list = BlockList(*problem_.packed, Side::keys, config_.block_keys)
                   .launch(stream, key_list_.in(workspace).data, nullptr);
  }
  const PrepareArguments arguments{
      .shape = shape,
      .reach = scoring.reach,
      .group = forward.schedule.group,
      .query_blocks =
          token_blocks(forward.query_blocks, Side::queries, shape.queries, config_.block_queries, shape.heads),
      .key_blocks = token_blocks(key_list, Side::keys, shape.keys, config_.block_keys, shape.key_heads),
      .q = {problem_.q, problem_.q_descale, q_.in(workspace)},
      .k = {problem_.k, problem_.k_descale, k_.in(workspace)},
      .v = {problem_.v, problem_.v_descale, v_.in(workspace)},
      .ranks = ranks_.in(workspace),
      .errors = errors_.in(workspace),
      .terms = {query_terms_.in(workspace), block_scales_.in(workspace), centres_.in(workspace)},
      .tiles_taken = tiles_taken};

  if (config_.ranked != 0) {
    const int group = scoring.mask.head_stride == 0 ? 1 : shape.heads / shape.key_heads;
    const KeyRankArguments ranking{scoring.mask, arguments.ranks, scoring.reach, shape.queries,
                                   shape.keys,   rank_heads_,     group};
    stream.launch(rank_launch(), &ranking);
  }
  PrepareArguments whole_sequences = arguments;
  whole_sequences.key_blocks.blocks = Divisor::of(1);
  if (config_.int8_scores != 0) stream.launch(centre_launch(find_centres, config_.centre_size()), &whole_sequences);
  stream.launch(prepare_launch(), &arguments);
  if (config_.recentres()) stream.launch(centre_launch(recentre_values, config_.value_size), &whole_sequences);

  if (config_.block_queries != 0) forward.q = arguments.q.to;
  forward.k = arguments.k.to;
  if (config_.rewrites_values()) forward.v = arguments.v.to;
  forward.terms = arguments.terms;
}

}  // namespace warpfit::attn
