#include "attention/join.hpp"

#include <cstdint>
#include <string>

#include "attention/forward_kernels.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::attn {
namespace {

std::string print_join(const runtime::Kernel& kernel) {
  const auto config = kernel.config<JoinConfig>();
  return runtime::Initializer("JoinConfig")
      .field("element", config.element)
      .field("block_queries", config.block_queries)
      .field("value_size", config.value_size)
      .field("in_chunks", config.in_chunks)
      .text();
}

const runtime::KernelSource join_kernel{
    .name = "attention_join",
    .header = "kernels/attention/join.cuh",
    .scope = "warpfit::attn",
    .function = "join_pieces",
    .arguments_type = "JoinArguments",
    .print_config = print_join,
    .starts_early = true,
};

}  // namespace

Cut Join::cut_of(const runtime::Plan& plan) {
  const runtime::Launch& last = plan.launches.back();
  if (last.kernel.source != &join_kernel) return {};
  return {static_cast<int>(last.blocks / last.kernel.config<JoinConfig>().tile_blocks()), last.splits};
}

void Join::plan(const Problem& problem, runtime::Plan& plan) const {
  if (cut_.tiles == 0) return;
  const bool in_chunks = reads_in_units(problem.out, problem.shape.value_size, problem.element, tile::chunk_bytes);
  const JoinConfig config{problem.element, config_.block_queries(), columns(), static_cast<int>(in_chunks)};
  plan.launches.push_back({runtime::Kernel::of(join_kernel, config, join_threads, 1),
                           std::int64_t{cut_.tiles} * config.tile_blocks(), 0, cut_.parts});
  plan.workspace_bytes = round_up<std::size_t>(plan.workspace_bytes, 256) + bytes();
}

Pieces Join::pieces(int all_tiles, std::byte* workspace_end) const {
  if (cut_.tiles == 0) return {.first_tile = all_tiles};
  return {.first_tile = all_tiles - cut_.tiles,
          .parts = tile::Divisor::of(cut_.parts),
          .out = {.data = workspace_end - bytes(),
                  .batch_stride = std::int64_t{config_.block_queries()} * columns(),
                  .row_stride = columns(),
                  .column_stride = 1},
          .weights = reinterpret_cast<RowWeights*>(workspace_end) - rows()};
}

void Join::launch(const runtime::Plan& plan, runtime::Stream& stream, const ForwardArguments& forward) const {
  if (cut_.tiles == 0) return;
  const JoinArguments arguments{.shape = forward.shape,
                                .scoring = forward.scoring,
                                .schedule = forward.schedule,
                                .lead = forward.lead,
                                .pieces = forward.pieces,
                                .out = forward.out,
                                .lse = forward.lse};
  stream.launch(plan.launches.back(), &arguments);
}

}  // namespace warpfit::attn
