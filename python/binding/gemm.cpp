#include <algorithm>
#include <limits>

#include "operations.hpp"

namespace warpfit::python {
namespace {

GemmTensors read_tensors(Arguments& arguments) {
  const Tensor a = arguments.tensor("a");
  const Tensor weight = arguments.tensor("weight");
  return {.a = a,
          .weight = weight,
          .out = arguments.output("out", [&] { return widened(with_last_size(a, weight.shape[0])); }),
          .bias = arguments.optional_tensor("bias"),
          .a_scale = arguments.optional_tensor("a_scale"),
          .weight_scale = arguments.optional_tensor("weight_scale")};
}

/// The last arguments: one address follows for each rank.
parallel::Peers read_peers(Arguments& arguments) {
  const auto integer = [&] { return arguments.optional_integer().value_or(-1); };
  const auto small = [&] {
    return static_cast<int>(std::clamp<int64_t>(integer(), -1, std::numeric_limits<int>::max()));
  };
  parallel::Peers peers{.rank = small(),
                        .world_size = small(),
                        .buffer_bytes = static_cast<std::size_t>(std::max<int64_t>(integer(), 0)),
                        .timeout_seconds = arguments.optional_real().value_or(0.0),
                        .ranks_on_device = small(),
                        .simulated_link_rate = arguments.optional_real().value_or(0.0)};
  if (peers.world_size > parallel::max_world_size) return peers;  // The check words the refusal.
  for (int rank = 0; rank < peers.world_size; ++rank) {
    peers.buffers.at(rank) = reinterpret_cast<void*>(integer());  // NOLINT(performance-no-int-to-ptr)
  }
  arguments.finish();
  return peers;
}

}  // namespace

AnyProblem read_gemm(Arguments& arguments) {
  const GemmTensors tensors = read_tensors(arguments);
  arguments.finish();
  return mm::check(tensors);
}

AnyProblem read_all_gather_gemm(Arguments& arguments) {
  const parallel::AllGatherGemm tensors{read_tensors(arguments), arguments.optional_tensor("gathered")};
  return parallel::check(tensors, read_peers(arguments));
}

AnyProblem read_gemm_reduce_scatter(Arguments& arguments) {
  const parallel::GemmReduceScatter tensors{read_tensors(arguments)};
  return parallel::check(tensors, read_peers(arguments));
}

}  // namespace warpfit::python
