#include "aqlm/search/problem.hpp"

#include <bit>
#include <cstdint>

#include "aqlm/cpu/routines.hpp"
#include "core/checker.hpp"
#include "core/thread_pool.hpp"
#include "runtime/initializer.hpp"

namespace warpfit::aqlm {
namespace {

constexpr int max_entries = 1 << 16;
constexpr int max_warps = 16;             // A layer has few rows for a whole GPU, so many warps share each point.
constexpr int64_t points_per_task = 128;  // Whole panels of every instruction set.

std::string print_search(const runtime::Kernel& kernel) {
  const auto config = kernel.config<SearchConfig>();
  return runtime::Initializer("SearchConfig")
      .field("group", config.group)
      .field("books", config.books)
      .field("beam", config.beam)
      .field("warps", config.warps)
      .field("tiles", config.tiles)
      .text();
}

const runtime::KernelSource search_kernel{
    .name = "aqlm_search",
    .header = "kernels/aqlm/search.cuh",
    .scope = "warpfit::aqlm",
    .function = "search",
    .arguments_type = "SearchArguments",
    .print_config = print_search,
};

/// Loading an entry takes longer than comparing it with one point, so blocks have more tiles while every SM gets one.
SearchConfig configure(const SearchProblem& problem, const runtime::DeviceInfo& device) {
  SearchConfig config{problem.group, problem.books, problem.beam, min(max_warps, problem.arguments.entries), 1};
  for (const int tiles : {2, 4}) {
    if (tiles * config.beam <= config.warps && tiles * config.group <= max_search_group &&
        problem.arguments.count >= int64_t{device.sm_count} * tiles * warp_size &&
        tiles * SearchStorage(config).end <= device.shared_bytes_per_block) {
      config.tiles = tiles;
    }
  }
  return config;
}

void require_packed(core::Checker& checker, const core::Argument& argument, DataType type, int rank) {
  checker.require_view(argument, {type});
  const Tensor& tensor = argument.tensor;
  if (tensor.rank != rank) checker.reject(argument.name, " has ", tensor.rank, " dimensions; it must have ", rank);
  int64_t stride = 1;
  for (int dimension = rank - 1; dimension >= 0 && stride != 0; stride *= tensor.shape.at(dimension--)) {
    if (tensor.shape.at(dimension) > 1 && tensor.strides.at(dimension) != stride) {
      checker.reject(argument.name, " must be contiguous");
    }
  }
}

}  // namespace

SearchProblem check(const SearchTensors& tensors, int64_t beam) {
  const core::Argument points{"points", tensors.points};
  const core::Argument codebooks{"codebooks", tensors.codebooks};
  const core::Argument norms{"norms", tensors.norms};
  const core::Argument codes{"codes", tensors.codes};
  core::Checker checker(SearchProblem::operation, points);
  require_packed(checker, points, DataType::float32, 2);
  require_packed(checker, codebooks, DataType::float32, 3);
  require_packed(checker, norms, DataType::float32, 2);
  require_packed(checker, codes, DataType::int32, 2);

  const int64_t count = tensors.points.shape[1];
  const int group = checker.in_range(points, "group size", tensors.points.shape[0], 1, max_search_group);
  const int books = checker.in_range(codebooks, "codebook count", tensors.codebooks.shape[0], 1, max_search_books);
  const int entries = checker.in_range(codebooks, "entry count", tensors.codebooks.shape[1], 1, max_entries);
  checker.require_shape(codebooks, {books, entries, group}, "(codebooks, entries, group size)");
  checker.require_shape(norms, {books, entries}, "(codebooks, entries)");
  checker.require_shape(codes, {books, count}, "(codebooks, points)");
  if (!std::has_single_bit(static_cast<unsigned>(entries))) {
    checker.reject("codebooks has ", entries, " entries; that must be a power of two");
  }
  if (reinterpret_cast<std::uintptr_t>(tensors.codebooks.data) % (group % 4 == 0 ? 16 : 4) != 0) {
    checker.reject("codebooks must be aligned to 16 bytes");
  }
  if (beam < 1 || beam > max_beam || !std::has_single_bit(static_cast<unsigned>(beam))) {
    checker.reject("beam is ", beam, "; it must be a power of two up to ", max_beam);
  }
  return {.device = tensors.points.device,
          .group = group,
          .books = books,
          .beam = books == 1 ? 1 : min(static_cast<int>(beam), entries),
          .arguments = {static_cast<float*>(tensors.points.data), static_cast<const float*>(tensors.codebooks.data),
                        static_cast<const float*>(tensors.norms.data), static_cast<int*>(tensors.codes.data), count,
                        entries},
          .without_data = checker.without_data()};
}

core::Line describe(const SearchProblem& problem) {
  return core::Line("aqlm search, ", problem.arguments.count, " points of ", problem.group, ", ", problem.books, " x ",
                    problem.arguments.entries, " entries, beam ", problem.beam);
}

runtime::Plan plan(const SearchProblem& problem, const runtime::DeviceInfo& device, const runtime::Pin& /*pin*/) {
  runtime::Plan plan;
  if (problem.arguments.count == 0) return plan;
  const SearchConfig config = configure(problem, device);
  const int threads = config.warps * warp_size;
  const int shared_bytes = config.tiles * SearchStorage(config).end;
  const int64_t blocks = ceil_div<int64_t>(problem.arguments.count, config.tiles * warp_size);
  if (shared_bytes > device.shared_bytes_per_block || threads > device.threads_per_block ||
      blocks > device.max_blocks) {
    core::reject(SearchProblem::operation, "the search needs ", blocks, " blocks of ", threads, " threads and ",
                 shared_bytes, " bytes of shared memory, which is too much for ", device.name,
                 "; narrow the beam, or quantize on the CPU");
  }
  plan.launches.push_back({runtime::Kernel::of(search_kernel, config, threads, 1), blocks, shared_bytes});
  return plan;
}

void launch(const SearchProblem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* /*workspace*/) {
  stream.launch(plan.launches.back(), &problem.arguments);
}

std::string_view cpu_kernel_name(const SearchProblem& /*problem*/, const runtime::Pin& pin) {
  return cpu::kernel_name(cpu::Method::search, cpu::choose_routines(SearchProblem::operation, pin.name()));
}

void run_on_cpu(const SearchProblem& problem, const runtime::Pin& pin, int threads) {
  const cpu::Routines& routines = cpu::choose_routines(SearchProblem::operation, pin.name());
  const SearchConfig config{problem.group, problem.books, problem.beam, 0, 0};
  const int64_t count = problem.arguments.count;
  core::parallel_for(ceil_div(count, points_per_task), core::thread_count(threads), [&](int64_t task) {
    routines.search(config, problem.arguments, task * points_per_task, min(count, (task + 1) * points_per_task));
  });
}

}  // namespace warpfit::aqlm
