// The fused operations, from their public functions to their launches. kernels/parallel/exchange.hpp has the protocol.
//
//     all-gather:      meet, pack a into the own buffer if need be, multiply while sending it, copy `gathered` out
//     reduce-scatter:  meet, multiply into the owners' buffers, meet, sum
#include <algorithm>
#include <cstdint>

#include "core/checker.hpp"
#include "gemm/kernels.hpp"
#include "parallel/problem.hpp"
#include "runtime/execute.hpp"

namespace warpfit::parallel {
namespace {

using mm::Collective;
using tile::chunk_bytes;

static_assert(max_world_size == max_ranks);
constexpr int64_t line_bytes = 128;  // Rows that start on cache lines share none with another rank's.

const runtime::KernelSource meet_kernel{
    .name = "parallel_meet",
    .header = "kernels/parallel/meet.cuh",
    .scope = "warpfit::parallel",
    .function = "meet",
    .arguments_type = "MeetArguments",
    .print_config = [](const runtime::Kernel&) { return std::string(); },
};

runtime::Launch meet_launch() { return {runtime::Kernel::of(meet_kernel, 0, warp_size, 1), 1}; }

// Checks.

void check_peers(std::string_view operation, const Peers& peers) {
  const auto require = [&](std::string_view name, auto value, auto least, auto most) {
    if (value >= least && value <= most) return;
    core::reject(operation, name, " is ", value, "; it must be from ", least, " to ", most);
  };
  require("world_size", peers.world_size, 1, max_world_size);
  require("rank", peers.rank, 0, peers.world_size - 1);
  require("ranks_on_device", peers.ranks_on_device, 1, peers.world_size);
  require("timeout_seconds", peers.timeout_seconds, 1e-6, 1e9);
  if (peers.simulated_link_rate != 0.0) require("simulated_link_rate", peers.simulated_link_rate, 1e3, 1e15);
  for (int rank = 0; rank < peers.world_size; ++rank) {
    if (reinterpret_cast<std::uintptr_t>(peers.buffers.at(rank)) % 256 != 0) {
      core::reject(operation, "the address of rank ", rank, "'s buffer must be a multiple of 256");
    }
  }
}

/// FNV-1a over whole numbers, so that any two calls which differ in one of them differ here.
uint32_t signature_of(std::initializer_list<int> numbers) {
  uint32_t hash = 2166136261U;
  for (const int number : numbers) hash = (hash ^ static_cast<uint32_t>(number)) * 16777619U;
  return hash;
}

/// The rest of a problem whose `given`, `shard_rows` and `row_bytes` are known.
void complete(Fused& problem, std::string_view operation, Collective collective, const Peers& peers) {
  const int64_t rows = int64_t{problem.shard_rows} * peers.world_size;
  if (rows > mm::max_extent)
    core::reject(operation, "the ranks have ", rows, " rows, and one call takes ", mm::max_extent);
  const int64_t shard_bytes = problem.shard_rows * problem.row_bytes;
  const auto needed = static_cast<std::size_t>(header_bytes + shard_bytes * peers.world_size);
  if (peers.buffer_bytes < needed) {
    core::reject(operation, "the buffers have ", peers.buffer_bytes, " bytes, and ", rows, " rows of this width need ",
                 needed, "; make them for more or wider rows");
  }

  Group group{.rank = peers.rank,
              .size = peers.world_size,
              .timeout_nanoseconds = static_cast<uint64_t>(peers.timeout_seconds * 1e9)};
  problem.device = problem.given.device;
  if (problem.without_data.empty()) problem.without_data = problem.given.without_data;
  for (int rank = 0; rank < peers.world_size; ++rank) {
    group.buffers[rank] = static_cast<uint8_t*>(peers.buffers.at(rank));
    if (group.buffers[rank] == nullptr) problem.without_data = "a rank's buffer";
  }
  problem.fusion = {.collective = collective,
                    .exchange = {group, tile::Divisor::of(std::max(problem.shard_rows, 1)), shard_bytes},
                    .ranks_on_device = peers.ranks_on_device,
                    .link_rate = peers.simulated_link_rate};
}

// What plans and launches have in common.

bool gathers(const Fused& problem) { return problem.fusion.collective == Collective::all_gather; }

int all_rows(const Fused& problem) { return problem.shard_rows * problem.fusion.exchange.group.size; }

/// `bytes` into the shards of the rank's own buffer, which planning may lack.
uint8_t* in_buffer(const Fused& problem, int64_t bytes) {
  const Group& group = problem.fusion.exchange.group;
  return group.own() == nullptr ? nullptr : problem.fusion.exchange.shard(group.rank, 0) + bytes;
}

/// A row's scale travels in the chunk after the row.
int64_t scale_offset(const mm::Problem& given) { return round_up(given.depth * bytes_of(given.element), chunk_bytes); }

mm::Matrix gathered_rows(const Fused& problem) {
  return {in_buffer(problem, 0), problem.row_bytes / bytes_of(problem.given.element), 1};
}

mm::Problem product_of(const Fused& problem) {
  mm::Problem product = problem.given;
  product.fusion = problem.fusion;
  product.rows = all_rows(problem);
  if (gathers(problem)) {
    product.a = gathered_rows(problem);
    if (product.has_a_scale) product.a_scale = {in_buffer(problem, scale_offset(product)), problem.row_bytes / 4};
  } else {
    product.has_bias = false;  // The sum adds it.
    product.bias_type = Element::float32;
  }
  return product;
}

/// Whether an all-gather's own rows can stay where they are. The Hopper family has a second way to the tiles that hold
/// no others, and nothing else may look for them in the buffer.
bool stay_in_place(const Fused& problem, const runtime::Plan& plan) {
  const mm::Problem& given = problem.given;
  const runtime::Launch* product = mm::product_launch(plan);
  const int bytes = bytes_of(given.element);
  return product != nullptr && product->kernel.source == &mm::hopper_kernel && !problem.gathered &&
         problem.shard_rows % product->kernel.config<mm::Config>().block_rows == 0 &&
         int64_t{given.depth} * bytes == problem.row_bytes && given.a.row_stride == given.depth &&
         given.a.column_stride == 1 && reinterpret_cast<std::uintptr_t>(given.a.data) % chunk_bytes == 0;
}

mm::PackArguments own_rows_in(const Fused& problem) {
  const mm::Problem& given = problem.given;
  const int64_t shard = problem.fusion.exchange.group.rank * problem.fusion.exchange.shard_bytes;
  mm::PackArguments packing{};
  packing.jobs[0] =
      mm::pack_job(given.a, given.rows, given.depth, given.element, in_buffer(problem, shard), problem.row_bytes);
  if (given.has_a_scale) {
    void* scales = const_cast<void*>(given.a_scale.data);  // NOLINT(cppcoreguidelines-pro-type-const-cast): only read.
    packing.jobs[1] = mm::pack_job({scales, given.a_scale.stride, 1}, given.rows, 1, Element::float32,
                                   in_buffer(problem, shard + scale_offset(given)), problem.row_bytes);
  }
  return packing;
}

mm::PackArguments all_rows_out(const Fused& problem) {
  mm::PackArguments packing{};
  if (!problem.gathered) return packing;
  const Element element = problem.given.element;
  mm::PackJob& job = packing.jobs[0];
  job = mm::pack_job(gathered_rows(problem), all_rows(problem), problem.given.depth, element, problem.gathered->data,
                     problem.gathered->row_stride * bytes_of(element));
  job.to_chunks = job.to_chunks && job.from_chunks;  // The caller's rows have no room for padding.
  return packing;
}

}  // namespace

GatherProblem check(const AllGatherGemm& tensors, const Peers& peers) {
  constexpr std::string_view operation = GatherProblem::operation;
  check_peers(operation, peers);
  const Tensor& a = tensors.product.a;
  GatherProblem problem;
  const int64_t rows = clamp<int64_t>(a.shape[0], 0, mm::max_extent) * peers.world_size;
  const mm::Problem& given = problem.given = mm::check(tensors.product, operation, rows);
  if (given.columns == 0) core::reject(operation, "weight has no rows; every rank must have at least one");
  if (tensors.gathered) {
    const core::Argument gathered{"gathered", *tensors.gathered};
    core::Checker checker(operation, {"a", a});
    checker.require_view(gathered, {a.type});
    checker.require_shape(gathered, {rows, given.depth}, "(M, K)");
    checker.require_no_overlap(gathered);
    if (core::stride_of(gathered.tensor, 1) > 1)
      checker.reject("gathered has gaps in its rows; they must be contiguous");
    problem.gathered = {gathered.tensor.data, core::stride_of(gathered.tensor, 0), 1};
    problem.without_data = checker.without_data();
  }
  problem.shard_rows = given.rows;
  problem.row_bytes =
      round_up(std::max<int64_t>(scale_offset(given) + (given.has_a_scale ? chunk_bytes : 0), 1), line_bytes);
  problem.signature = signature_of(
      {0, peers.world_size, given.rows, given.depth, static_cast<int>(given.element), given.has_a_scale ? 1 : 0});
  complete(problem, operation, Collective::all_gather, peers);
  return problem;
}

ScatterProblem check(const GemmReduceScatter& tensors, const Peers& peers) {
  constexpr std::string_view operation = ScatterProblem::operation;
  check_peers(operation, peers);
  const int64_t rows = std::max<int64_t>(tensors.product.a.shape[0], 0);
  if (rows % peers.world_size != 0) {
    core::reject(operation, "a has ", rows, " rows, which ", peers.world_size, " ranks cannot share; pad them to ",
                 round_up<int64_t>(rows, peers.world_size));
  }
  ScatterProblem problem;
  const mm::Problem& given = problem.given = mm::check(tensors.product, operation, rows / peers.world_size);
  if (given.element == Element::int8 && given.depth > mm::max_int8_depth) {
    core::reject(operation, "a has rows of ", given.depth, " int8, whose sums may overflow; a rank takes up to ",
                 mm::max_int8_depth);
  }
  problem.shard_rows = given.rows / peers.world_size;
  problem.row_bytes = mm::part_row_stride(given) * bytes_of(given.out_type);
  problem.signature = signature_of({1, peers.world_size, given.rows, given.columns, static_cast<int>(given.element),
                                    static_cast<int>(given.out_type)});
  complete(problem, operation, Collective::reduce_scatter, peers);
  return problem;
}

core::Line describe(const Fused& problem) {
  mm::Problem whole = problem.given;
  whole.rows = all_rows(problem);
  const Group& group = problem.fusion.exchange.group;
  return core::Line(mm::describe(whole, gathers(problem) ? "all-gather and gemm" : "gemm and reduce-scatter"),
                    ", rank ", group.rank, " of ", group.size);
}

runtime::Plan plan(const Fused& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin) {
  const runtime::Plan product = mm::plan(product_of(problem), device, pin);
  runtime::Plan plan{.passed_over = product.passed_over, .workspace_bytes = product.workspace_bytes};
  const auto add = [&](const runtime::Launch& launch) {
    if (launch.blocks > 0) plan.launches.push_back(launch);
  };
  add(meet_launch());
  if (gathers(problem) && !stay_in_place(problem, product)) add(mm::pack_launch(own_rows_in(problem)));
  for (const runtime::Launch& launch : product.launches) add(launch);
  if (gathers(problem)) {
    add(mm::pack_launch(all_rows_out(problem)));
  } else {
    add(meet_launch());
    add(mm::sum_launch(problem.given, problem.shard_rows, problem.given.out_type));
  }
  return plan;
}

void launch(const Fused& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace) {
  // Compiling takes seconds, which must not pass while the other ranks wait.
  for (const runtime::Launch& launch : plan.launches) stream.prepare(launch);
  const auto run = [&](const runtime::Launch& launch, const auto& arguments) {
    if (launch.blocks > 0) stream.launch(launch, &arguments);
  };

  mm::Problem product = product_of(problem);
  Group& group = product.fusion.exchange.group;
  group.fault = stream.fault_word();
  const MeetArguments meeting{group, problem.signature};
  run(meet_launch(), meeting);
  if (gathers(problem)) {
    uint8_t*& own_shard = product.fusion.exchange.own_shard;
    if (stay_in_place(problem, plan)) {
      own_shard = static_cast<uint8_t*>(problem.given.a.data);
    } else {
      const mm::PackArguments in = own_rows_in(problem);
      run(mm::pack_launch(in), in);
      own_shard = in.jobs[0].to;
    }
    mm::launch(product, plan, stream, workspace);
    mm::PackArguments out = all_rows_out(problem);
    out.failed = &group.own()->failed;
    run(mm::pack_launch(out), out);
  } else {
    mm::launch(product, plan, stream, workspace);
    run(meet_launch(), meeting);
    const mm::Problem& given = problem.given;
    const mm::SumArguments sum{.parts = in_buffer(problem, 0),
                               .part_stride = problem.shard_rows * mm::part_row_stride(given),
                               .count = group.size,
                               .out = mm::output_of(given, problem.shard_rows),
                               .failed = &group.own()->failed};
    run(mm::sum_launch(given, problem.shard_rows, given.out_type), sum);
  }
}

std::string_view cpu_kernel_name(const Fused& /*problem*/, const runtime::Pin& /*pin*/) {
  core::fail(Error::Kind::invalid_argument, "a is on the CPU; the fused kernels need tensors on a GPU");
}

void run_on_cpu(const Fused& problem, const runtime::Pin& pin, int /*threads*/) { cpu_kernel_name(problem, pin); }

std::size_t buffer_bytes(std::int64_t rows, std::int64_t row_bytes) {
  if (rows < 0 || rows > mm::max_extent || row_bytes < 0 || row_bytes > int64_t{4} * mm::max_extent) {
    core::reject("parallel.buffer_bytes", "there are ", rows, " rows of ", row_bytes,
                 " bytes; neither may be negative, or more than one call takes");
  }
  return static_cast<std::size_t>(header_bytes + rows * round_up(row_bytes + chunk_bytes, line_bytes));
}

void all_gather_gemm(const AllGatherGemm& tensors, const Peers& peers, const Execution& execution) {
  runtime::run(check(tensors, peers), execution);
}

void gemm_reduce_scatter(const GemmReduceScatter& tensors, const Peers& peers, const Execution& execution) {
  runtime::run(check(tensors, peers), execution);
}

std::size_t workspace_bytes(const AllGatherGemm& tensors, const Peers& peers) {
  return runtime::workspace_bytes(check(tensors, peers));
}

std::size_t workspace_bytes(const GemmReduceScatter& tensors, const Peers& peers) {
  return runtime::workspace_bytes(check(tensors, peers));
}

void prepare(const AllGatherGemm& tensors, const Peers& peers, const Execution& execution) {
  runtime::prepare(check(tensors, peers), execution.stream);
}

void prepare(const GemmReduceScatter& tensors, const Peers& peers, const Execution& execution) {
  runtime::prepare(check(tensors, peers), execution.stream);
}

}  // namespace warpfit::parallel
