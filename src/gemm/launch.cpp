// Fills in the arguments of a plan's kernels and launches them.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "gemm/kernels.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::mm {
namespace {

using runtime::Initializer;
using tile::chunk_bytes;
using tile::Divisor;

std::string print_product(const runtime::Kernel& kernel) {
  const auto config = kernel.config<Config>();
  const std::string collective = config.collective == Collective::none         ? "none"
                                 : config.collective == Collective::all_gather ? "all_gather"
                                                                               : "reduce_scatter";
  return Initializer("Config")
      .field("element", config.element)
      .field("out", config.out)
      .field("bias", config.bias)
      .field("collective", "Collective::" + collective)
      .field("block_rows", config.block_rows)
      .field("block_columns", config.block_columns)
      .field("row_tiles", config.row_tiles)
      .field("warp_columns", config.warp_columns)
      .field("step_bytes", config.step_bytes)
      .field("stages", config.stages)
      .field("cluster_blocks", config.cluster_blocks)
      .field("copy", config.copy)
      .field("a_transposed", config.a_transposed)
      .field("weight_transposed", config.weight_transposed)
      .field("scaled", config.scaled)
      .field("biased", config.biased)
      .field("promoted", config.promoted)
      .field("integer_out", config.integer_out)
      .field("shares_a", config.shares_a)
      .text();
}

std::string print_sum(const runtime::Kernel& kernel) {
  const auto config = kernel.config<SumConfig>();
  return Initializer("SumConfig")
      .field("part", config.part)
      .field("out", config.out)
      .field("bias", config.bias)
      .field("biased", config.biased)
      .text();
}

const runtime::KernelSource sum_kernel{
    .name = "gemm_sum",
    .header = "kernels/gemm/sum.cuh",
    .scope = "warpfit::mm",
    .function = "sum_parts",
    .arguments_type = "SumArguments",
    .print_config = print_sum,
    .starts_early = true,
};

const runtime::KernelSource pack_kernel{
    .name = "gemm_pack",
    .header = "kernels/gemm/pack.cuh",
    .scope = "warpfit::mm",
    .function = "pack",
    .arguments_type = "PackArguments",
    .print_config = [](const runtime::Kernel&) { return std::string(); },
};

/// Planning has no memory, and counts from a null pointer.
void* offset_by(void* data, std::size_t bytes) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(data) + bytes);  // NOLINT(*-no-int-to-ptr)
}

bool starts_on_chunks(const void* data, int64_t row_bytes) {
  return reinterpret_cast<std::uintptr_t>(data) % chunk_bytes == 0 && row_bytes % chunk_bytes == 0;
}

/// Whether the rows have no gaps, and start and end on chunks.
bool lies_in_chunks(const Matrix& matrix, int columns, Element element) {
  const int bytes = bytes_of(element);
  return matrix.column_stride == 1 && columns % (chunk_bytes / bytes) == 0 &&
         starts_on_chunks(matrix.data, matrix.row_stride * bytes);
}

/// How a schedule walks the rows, in blocks as high as a cluster's tiles.
struct Bands {
  int first_row = 0;
  int first_height = 0;
  int height = 0;
};

/// Bands of `square` rows would make the tiles in progress a square.
Bands choose_bands(const Fusion& fusion, int row_blocks, int tile_rows, double square) {
  const int near_square = clamp(static_cast<int>(std::lround(square / tile_rows)), 1, row_blocks);
  if (fusion.collective == Collective::none) {
    const int height = ceil_div(row_blocks, (row_blocks + near_square / 2) / near_square);
    return {0, height, height};
  }

  // An all-gather starts on its own rows, which are there. A reduce-scatter ends on them, since they need not travel.
  const bool gathers = fusion.collective == Collective::all_gather;
  const int shard_rows = fusion.exchange.shard_rows.value;
  const int shard = std::max(shard_rows / tile_rows, 1);
  const int first = ceil_div((fusion.exchange.group.rank + (gathers ? 0 : 1)) * shard_rows, tile_rows) % row_blocks;
  if (near_square < shard) {
    const int height = ceil_div(row_blocks, ceil_div(row_blocks, near_square));
    return {first, height, height};
  }
  // They have a band to themselves. The next band of an all-gather must have landed by its end, so none is higher
  // than what a link that takes half the product's time brings meanwhile.
  const int ranks = fusion.exchange.group.size;
  const int highest = gathers ? std::max(2 * shard * (ranks - 1) / ranks, shard) : row_blocks;
  const auto shards = static_cast<int>(std::lround(square / (1.0 * shard * tile_rows)));
  const int height = clamp(shards * shard, shard, highest);
  return {first, gathers ? shard : (row_blocks - shard + height - 1) % height + 1, height};
}

Schedule make_schedule(const Problem& problem, const runtime::Launch& launch, int sms) {
  const auto config = launch.kernel.config<Config>();
  const int tile_rows = config.block_rows * config.blocks_down();
  const int row_blocks = ceil_div(problem.rows, tile_rows);
  const int column_blocks = ceil_div(problem.columns, config.block_columns * config.blocks_across());
  const double area = static_cast<double>(sms) * launch.kernel.blocks_per_sm * config.block_rows * config.block_columns;
  const Bands bands = choose_bands(problem.fusion, row_blocks, tile_rows, std::sqrt(area));
  const int missing_rows = bands.height - bands.first_height;
  const int last_band = (row_blocks + missing_rows - 1) / bands.height;
  const int steps = step_count(problem, config);
  const Sharing sharing = teamwork_of(problem, launch).sharing;
  return {.tiles = row_blocks * column_blocks * launch.splits,
          .shared_tiles = sharing.tiles,
          .tail_steps = sharing.tail_steps,
          .row_blocks = row_blocks,
          .column_blocks = column_blocks,
          .first_row_block = bands.first_row,
          .missing_rows = missing_rows,
          .last_band = last_band,
          .steps = steps,
          .split_steps = ceil_div(steps, launch.splits),
          .split_tiles = Divisor::of(row_blocks * column_blocks),
          .band_tiles = Divisor::of(bands.height * column_blocks),
          .band_rows = Divisor::of(bands.height),
          .first_band_rows = Divisor::of(bands.first_height),
          .last_band_rows = Divisor::of(row_blocks - std::max(last_band * bands.height - missing_rows, 0))};
}

/// Shares the sending out among the kernel's warps.
parallel::Exchange make_exchange(const Problem& problem, const runtime::Launch& launch, int sms) {
  const Fusion& fusion = problem.fusion;
  parallel::Exchange exchange = fusion.exchange;
  const auto blocks = static_cast<int>(std::min<int64_t>(launch.blocks, int64_t{sms} * launch.kernel.blocks_per_sm));
  const int block_warps = launch.kernel.config<Config>().warps();
  const bool relays = launch.kernel.source == &hopper_kernel && launch.kernel.config<Config>().relays();
  int warps = blocks * (relays ? courier_warps : block_warps);
  if (fusion.collective == Collective::all_gather) {
    // More couriers than this would hold more SMs for no more bandwidth than a link has.
    exchange.courier_blocks = ceil_div(blocks, 8);
    warps = launch.kernel.source == &hopper_kernel ? courier_warps * blocks : exchange.courier_blocks * block_warps;
    // Each piece ends in a fence of some microseconds, so they are as long as leaves every warp one.
    const int64_t piece = clamp<int64_t>(round_up<int64_t>(exchange.shard_bytes / warps, 2048), 2048, 32768);
    exchange.piece_bytes = static_cast<int>(piece);
    exchange.part_rows = ceil_div(exchange.shard_rows.value, parallel::shard_parts);
    exchange.part_bytes = exchange.shard_bytes / exchange.shard_rows.value * exchange.part_rows;
    exchange.part_pieces = Divisor::of(static_cast<int>(ceil_div(exchange.part_bytes, piece)));
  }
  if (fusion.link_rate > 0.0) {
    exchange.chunk_nanoseconds = static_cast<float>(1e9 * chunk_bytes * warp_size * warps / fusion.link_rate);
  }
  return exchange;
}

/// For tiles of `extent` rows, of which each of `sharers` blocks loads a slice.
OperandMaps map_tiles(const runtime::Stream& stream, const Operands::Operand& operand, int extent, int step_bytes,
                      int sharers) {
  const auto size = [](int64_t count) { return static_cast<uint64_t>(count); };
  const int swizzle = tile::swizzle_bytes(operand.transposed ? 2 * extent : step_bytes);
  const auto map = [&](int box_rows) {
    return stream.encode({.data = operand.tile.data,
                          .sizes = {size(operand.tile.columns), size(operand.tile.rows), 1, 1, 1},
                          .stride_bytes = {size(2 * operand.tile.row_stride)},
                          .box = {static_cast<uint32_t>(swizzle / 2), static_cast<uint32_t>(box_rows), 1, 1, 1},
                          .swizzle_bytes = swizzle});
  };
  if (operand.transposed) return {.whole = map(step_bytes / 2 / sharers)};
  const int slice = extent / sharers;
  return {.whole = operand.tile.rows >= slice ? map(slice) : TensorMap{},
          .last = operand.tile.rows % slice != 0 ? map(operand.tile.rows % slice) : TensorMap{}};
}

Arguments common_arguments(const Problem& problem, const runtime::Launch& product, const Operands& operands,
                           const runtime::Stream& stream, void* parts) {
  const int sms = sm_share(problem, stream.device());
  Arguments arguments{.a = operands.a.tile,
                      .weight = operands.weight.tile,
                      .a_scale = problem.a_scale,
                      .weight_scale = problem.weight_scale,
                      .out = output_of(problem, problem.rows),
                      .split_stride = problem.rows * part_row_stride(problem),
                      .schedule = make_schedule(problem, product, sms),
                      .exchange = make_exchange(problem, product, sms)};
  if (product.splits > 1 || problem.fusion.collective == Collective::reduce_scatter) {
    arguments.out.matrix = {parts, part_row_stride(problem), 1};
    arguments.out.in_chunks = true;
  }
  return arguments;
}

}  // namespace

const runtime::KernelSource hopper_kernel{
    .name = "gemm_hopper",
    .header = "kernels/gemm/hopper.cuh",
    .scope = "warpfit::mm",
    .function = "multiply_hopper",
    .arguments_type = "HopperArguments",
    .print_config = print_product,
    .starts_early = true,
};

const runtime::KernelSource portable_kernel{
    .name = "gemm_portable",
    .header = "kernels/gemm/portable.cuh",
    .scope = "warpfit::mm",
    .function = "multiply_portable",
    .arguments_type = "Arguments",
    .print_config = print_product,
    .starts_early = true,
};

PackJob pack_job(const Matrix& from, int rows, int columns, Element element, void* to, int64_t to_row_bytes) {
  const int bytes = bytes_of(element);
  return {.from = static_cast<const uint8_t*>(from.data),
          .row_stride = from.row_stride * bytes,
          .column_stride = from.column_stride * bytes,
          .to = static_cast<uint8_t*>(to),
          .to_row_stride = to_row_bytes,
          .rows = rows,
          .columns = columns,
          .element_bytes = bytes,
          .from_chunks = lies_in_chunks(from, columns, element),
          .to_chunks = starts_on_chunks(to, to_row_bytes)};
}

runtime::Launch pack_launch(const PackArguments& arguments) {
  return {runtime::Kernel::of(pack_kernel, 0, pack_threads, 1),
          arguments.jobs[0].patches() + arguments.jobs[1].patches()};
}

Output output_of(const Problem& problem, int rows) {
  return {problem.out, rows, problem.columns, lies_in_chunks(problem.out, problem.columns, problem.out_type),
          problem.bias};
}

runtime::Launch sum_launch(const Problem& problem, int rows, Element part) {
  const SumConfig config{part, problem.out_type, problem.bias_type, static_cast<int>(problem.has_bias)};
  return {runtime::Kernel::of(sum_kernel, config, sum_threads, 1),
          ceil_div<int64_t>(rows * part_row_stride(problem), int64_t{sum_threads} * sum_thread_columns)};
}

Operands::Operands(const Problem& problem, void* workspace)
    : a(place(problem, problem.a, problem.rows, problem.fusion.collective == Collective::all_gather, packing.jobs[0],
              workspace)),
      weight(place(problem, problem.weight, problem.columns, false, packing.jobs[1], workspace)) {}

/// `padded` promises that the rows start on chunks, and that zeros fill their last.
Operands::Operand Operands::place(const Problem& problem, const Matrix& matrix, int rows, bool padded, PackJob& job,
                                  void* workspace) {
  const int bytes = bytes_of(problem.element);
  const auto readable = [&](const Matrix& stored, int columns) {
    constexpr int64_t tma_stride_limit = int64_t{1} << 39;
    return stored.row_stride >= 0 && stored.row_stride < tma_stride_limit &&
           lies_in_chunks(stored, columns, problem.element);
  };
  auto* data = static_cast<uint8_t*>(matrix.data);
  const int row_bytes = round_up(problem.depth * bytes, chunk_bytes);
  if (padded || row_bytes == 0 || readable(matrix, problem.depth)) {
    return {{data, matrix.row_stride * bytes / 2, 1, rows, row_bytes / 2}, false};
  }
  if (bytes == 2 && readable({data, matrix.column_stride, matrix.row_stride}, rows)) {
    return {{data, matrix.column_stride, 1, problem.depth, rows}, true};
  }
  const int64_t pitch = round_up(row_bytes, 128);  // Whole cache lines.
  job = pack_job(matrix, rows, problem.depth, problem.element, offset_by(workspace, workspace_bytes), pitch);
  workspace_bytes += static_cast<std::size_t>(rows * pitch);
  return {{job.to, pitch / 2, 1, rows, row_bytes / 2}, false};
}

HopperArguments hopper_arguments(const Problem& problem, const runtime::Launch& product, const Operands& operands,
                                 const runtime::Stream& stream, void* parts) {
  const auto config = product.kernel.config<Config>();
  const Teamwork teamwork = teamwork_of(problem, product);
  const auto map_a = [&](const Operands::Operand& a) {
    return map_tiles(stream, a, config.block_rows, config.step_bytes, config.blocks_across());
  };
  HopperArguments arguments{
      .a = map_a(operands.a),
      .weight = map_tiles(stream, operands.weight, config.block_columns, config.step_bytes, config.blocks_down()),
      .common = common_arguments(problem, product, operands, stream, parts),
      .handover = {static_cast<uint64_t*>(offset_by(parts, Teamwork::flags_offset)),
                   static_cast<Words<4>*>(offset_by(parts, teamwork.sums_offset))},
      .pacing = {static_cast<int*>(parts), teamwork.paced_periods},
      .relayed = static_cast<uint8_t*>(offset_by(parts, teamwork.relayed_offset))};
  if (const parallel::Exchange& exchange = problem.fusion.exchange;
      config.collective == Collective::all_gather && exchange.shard_rows.value >= config.block_rows) {
    Operands::Operand own = operands.a;
    own.tile.data = exchange.own_shard;
    own.tile.rows = exchange.shard_rows.value;
    arguments.own_a = map_a(own);
  }
  return arguments;
}

const runtime::Launch* product_launch(const runtime::Plan& plan) {
  const runtime::Launch* product = std::ranges::find_if(plan.launches, [](const runtime::Launch& launch) {
    return launch.kernel.source == &hopper_kernel || launch.kernel.source == &portable_kernel;
  });
  return product == plan.launches.end() ? nullptr : product;
}

void launch(const Problem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace) {
  const runtime::Launch* product = product_launch(plan);
  if (product == nullptr) return;

  const Operands operands(problem, workspace);
  if (const runtime::Launch pack = pack_launch(operands.packing); pack.blocks > 0) {
    stream.launch(pack, &operands.packing);
  }

  void* parts = offset_by(workspace, operands.workspace_bytes);
  if (product->kernel.source == &hopper_kernel) {
    const HopperArguments arguments = hopper_arguments(problem, *product, operands, stream, parts);
    stream.launch(*product, &arguments);
  } else {
    const Arguments arguments = common_arguments(problem, *product, operands, stream, parts);
    stream.launch(*product, &arguments);
  }

  if (product->splits > 1) {
    const SumArguments sum{parts, problem.rows * part_row_stride(problem), product->splits,
                           output_of(problem, problem.rows), nullptr};
    stream.launch(sum_launch(problem, problem.rows, Element::float32), &sum);
  }
}

}  // namespace warpfit::mm
