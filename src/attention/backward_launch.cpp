// Fills in the arguments of a backward plan's kernels and launches them.
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "attention/backward_kernels.hpp"
#include "attention/forward_kernels.hpp"

namespace warpfit::attn {
namespace {

class Launcher {
 public:
  Launcher(const BackwardProblem& problem, const runtime::Launch* main, runtime::Stream& stream, void* workspace)
      : problem_(problem),
        shape_(problem.shape),
        config_(main != nullptr ? main->kernel.config<BackwardConfig>() : config_without_keys(problem)),
        hopper_(main != nullptr && main->kernel.source == &hopper_backward),
        layout_(problem, config_, main != nullptr ? main->splits : parts_without_keys(problem), stream.device()),
        stream_(stream),
        workspace_(static_cast<std::byte*>(workspace)) {}

  void prepare(const runtime::Launch& launch) {
    if (problem_.packed && layout_.query_blocks > 0) {
      query_list_ = BlockList(*problem_.packed, Side::queries, config_.block_queries)
                        .launch(stream_, at<void>(layout_.query_list), nullptr);
    }
    launch_on_rows(launch);
  }

  void launch_on_rows(const runtime::Launch& launch) {
    const RowsArguments arguments = rows_arguments();
    stream_.launch(launch, &arguments);
  }

  void launch_main(const runtime::Launch& launch) {
    const BackwardArguments common = main_arguments();
    if (!hopper_) return stream_.launch(launch, &common);
    const auto of_queries = [&](const Matrices& tensor, int columns, int bucket) {
      return map_tiles(problem_, stream_, tensor, {shape_.heads, shape_.queries, columns}, config_.block_queries,
                       bucket);
    };
    const auto of_keys = [&](const Matrices& tensor, int columns, int bucket) {
      return map_tiles(problem_, stream_, tensor, {shape_.key_heads, shape_.keys, columns}, config_.block_keys(),
                       bucket);
    };
    const HopperBackwardArguments arguments{
        .q = of_queries(problem_.q, shape_.head_size, config_.head_size),
        .k = of_keys(problem_.k, shape_.head_size, config_.head_size),
        .v = of_keys(problem_.v, shape_.value_size, config_.value_size),
        .grad_out = of_queries(problem_.grad_out, shape_.value_size, config_.value_size),
        .common = common};
    stream_.launch(launch, &arguments);
  }

 private:
  template <typename T>
  [[nodiscard]] T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(workspace_ + offset);
  }

  /// Only the Hopper kernel has warps to spare for waiting, and under a mask the band does not say which tile is first.
  [[nodiscard]] bool first_tile_stores() const {
    if (!hopper_ || problem_.has_mask) return false;
    // Clearing costs the same for each query. But the leader's waits for its stores hold up all who follow it, unless
    // its walk is the longest anyway.
    const int most_keys = has_uneven_tiles(problem_) ? 4096 : 2048;
    const Reach& reach = problem_.scoring.reach;
    const int keys = problem_.packed ? shape_.keys / std::max(shape_.batch, 1) : shape_.keys;
    return problem_.deterministic || std::min(keys, reach.left + reach.right) <= most_keys;
  }

  [[nodiscard]] QueryWorkspace query_workspace() const {
    QueryWorkspace workspace = layout_.queries;
    workspace.statistics = at<float>(layout_.statistics);
    workspace.sums = at<float>(layout_.sums);
    workspace.turns = at<int>(layout_.turns);
    workspace.cleared = !first_tile_stores();
    workspace.order = problem_.deterministic ? Order::fixed : workspace.cleared ? Order::any : Order::first_stores;
    return workspace;
  }

  /// The workspace holds the parts from the first key that has any, so their matrices may start before it.
  [[nodiscard]] KeyGradient with_parts(const Matrices& total, std::size_t offset, int columns) const {
    const std::int64_t row = std::int64_t{layout_.parts} * columns;
    const std::int64_t head = shape_.keys * row;
    const auto absent = static_cast<std::uintptr_t>(2 * (layout_.whole_heads * head + layout_.whole_keys * row));
    void* start = std::bit_cast<void*>(std::bit_cast<std::uintptr_t>(workspace_) + offset - absent);
    return {total, {start, problem_.packed ? 0 : shape_.key_heads * head, head, row, 1}};
  }

  [[nodiscard]] Schedule query_rows() const {
    const auto tiles = static_cast<int>(layout_.query_blocks * shape_.heads);
    if (tiles == 0) return {};
    const int blocks = ceil_div(shape_.queries, config_.block_queries);
    return make_schedule({problem_.stored_batch(), shape_.heads, 1, blocks, tiles}, shape_.heads);
  }

  /// Each section is one key head.
  [[nodiscard]] Schedule key_rows() const {
    if (layout_.summed_blocks == 0) return {};
    const int shares = column_shares(shape_);
    const auto tiles = static_cast<int>(layout_.whole_blocks + layout_.summed_blocks);
    return make_schedule(
        {problem_.stored_batch(), shape_.key_heads * shares, shares, ceil_div(shape_.keys, rows_per_block), tiles},
        shares);
  }

  [[nodiscard]] RowsArguments rows_arguments() const {
    return {.shape = shape_,
            .scoring = problem_.scoring,
            .out = problem_.out,
            .grad_out = problem_.grad_out,
            .lse = problem_.lse,
            .grad_lse = problem_.grad_lse,
            .grad_q = problem_.grad_q,
            .grad_sinks = problem_.grad_sinks,
            .grad_k = with_parts(problem_.grad_k, layout_.key_parts, shape_.head_size),
            .grad_v = with_parts(problem_.grad_v, layout_.value_parts, shape_.value_size),
            .workspace = query_workspace(),
            .tiles_taken = at<int>(0),
            .queries = {query_rows(), query_list_, config_.block_queries},
            .keys = {key_rows(), nullptr, rows_per_block},
            .parts = layout_.parts,
            .whole_blocks = static_cast<int>(layout_.whole_blocks),
            .summed_blocks = static_cast<int>(layout_.summed_blocks),
            .whole_keys = layout_.whole_keys};
  }

  [[nodiscard]] Schedule key_schedule() const {
    const int heads = shape_.heads / layout_.tile_heads;
    const TileGrid grid{problem_.stored_batch(), heads, heads / shape_.key_heads,
                        ceil_div(shape_.keys, config_.block_keys()), static_cast<int>(layout_.tiles)};
    // Tiles of equal length need no sorting, and whole tiles ahead of slices allow none.
    if (!has_uneven_tiles(problem_) || (layout_.slices > 1 && layout_.whole_tiles > 0)) return make_schedule(grid, 1);
    const runtime::DeviceInfo& device = stream_.device();
    const std::int64_t head_bytes = std::max<std::int64_t>(layout_.tile_heads * walked_bytes(problem_), 1);
    // k, v and their gradients pass through L2 as well.
    const int section = section_size(std::int64_t{grid.batch} * heads, head_bytes, device.l2_bytes / 2);
    if (problem_.packed) return make_schedule(grid, section);
    // The last section's longest tiles must start early enough for its short ones to even out the end.
    constexpr int last_waves = 2;
    const std::int64_t last =
        std::clamp<std::int64_t>(device.l2_bytes / head_bytes, 1, ceil_div(last_waves * device.sm_count, grid.blocks));
    return make_schedule(grid, section, static_cast<int>(last));
  }

  /// Launches whatever must run first.
  BackwardArguments main_arguments() {
    BackwardArguments arguments{
        .shape = shape_,
        .scoring = problem_.scoring,
        .schedule = key_schedule(),
        .q = problem_.q,
        .k = problem_.k,
        .v = problem_.v,
        .grad_out = problem_.grad_out,
        .grad_k = with_parts(problem_.grad_k, layout_.key_parts, shape_.head_size),
        .grad_v = with_parts(problem_.grad_v, layout_.value_parts, shape_.value_size),
        .grad_mask = problem_.grad_mask,
        .workspace = query_workspace(),
        .tiles_taken = at<int>(0),
        .tile_heads = layout_.tile_heads,
        .slicing = {static_cast<int>(layout_.whole_tiles), tile::Divisor::of(layout_.slices),
                    round_up(ceil_div(shape_.queries, layout_.slices), config_.block_queries)},
        .mask_in_words = reads_in_units(problem_.scoring.mask, shape_.keys, Element::boolean, 4)};
    std::swap(arguments.scoring.mask.row_stride, arguments.scoring.mask.column_stride);
    if (problem_.packed) {
      arguments.key_blocks = BlockList(*problem_.packed, Side::keys, config_.block_keys())
                                 .launch(stream_, at<void>(layout_.key_list), nullptr);
    }
    if (problem_.has_mask && shape_.queries > 0) {
      arguments.mask_summary =
          MaskSummary(problem_, config_.block_queries, config_.block_keys()).launch(stream_, at<void>(layout_.summary));
    }
    if (problem_.has_grad_mask && problem_.deterministic) {
      arguments.mask_turns = at<int>(layout_.mask_turns);
      stream_.clear(arguments.mask_turns, 4 * mask_gradient_matrices(problem_) * ceil_div(shape_.keys, 16));
    }
    return arguments;
  }

  const BackwardProblem& problem_;
  const Shape& shape_;
  BackwardConfig config_;
  bool hopper_;
  BackwardLayout layout_;
  runtime::Stream& stream_;
  std::byte* workspace_;
  const ListedBlock* query_list_ = nullptr;
};

}  // namespace

void launch(const BackwardProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace) {
  const Shape& shape = problem.shape;
  if (problem.has_grad_mask) {
    const std::int64_t rows = problem.grad_mask.row_stride == 0 ? 1 : shape.queries;
    if (problem.grad_mask.data != nullptr)
      stream.clear(problem.grad_mask.data, 4 * mask_gradient_matrices(problem) * rows * shape.keys);
  }
  const auto is_main = [](const runtime::Launch& launch) {
    return launch.kernel.source == &hopper_backward || launch.kernel.source == &portable_backward;
  };
  const auto main = std::ranges::find_if(plan.launches, is_main);
  Launcher launcher(problem, main == plan.launches.end() ? nullptr : &*main, stream, workspace);
  for (const runtime::Launch& launch : plan.launches) {
    const runtime::KernelSource* source = launch.kernel.source;
    if (source == &backward_preparation) {
      launcher.prepare(launch);
    } else if (is_main(launch)) {
      launcher.launch_main(launch);
    } else if (source == &backward_finish || source == &sink_gradient) {
      launcher.launch_on_rows(launch);
    }
  }
}

}  // namespace warpfit::attn
