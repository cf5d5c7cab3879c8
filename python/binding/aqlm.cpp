#include <tuple>

#include "operations.hpp"

namespace warpfit::python {
namespace {

/// A model's (batch, tokens, features) as a matrix, if one stride steps through its rows.
Tensor as_rows(Tensor tensor) {
  if (tensor.rank != 3) return tensor;
  const auto [batch, tokens, features] = std::tuple(tensor.shape[0], tensor.shape[1], tensor.shape[2]);
  const auto strides = tensor.strides;
  if (batch > 1 && tokens > 1 && features > 0 && strides[0] != tokens * strides[1]) return tensor;
  tensor.rank = 2;
  tensor.shape = {batch * tokens, features};
  tensor.strides = {tokens == 1 ? strides[0] : strides[1], strides[2]};
  return tensor;
}

aqlm::Weights read_weights(Arguments& arguments) {
  return {.codes = arguments.tensor("codes"),
          .codebooks = arguments.tensor("codebooks"),
          .scales = arguments.optional_tensor("scales")};
}

}  // namespace

AnyProblem read_aqlm_linear(Arguments& arguments) {
  const Tensor input = arguments.tensor("input");
  const aqlm::Weights weights = read_weights(arguments);
  const auto out = [&] { return with_last_size(input, weights.codes.shape[0] * weights.codebooks.shape[2]); };
  const aqlm::LinearTensors tensors{.input = as_rows(input),
                                    .weights = weights,
                                    .out = as_rows(arguments.output("out", out)),
                                    .bias = arguments.optional_tensor("bias")};
  const std::optional<Tensor> sorted_codes = arguments.optional_tensor("sorted_codes");
  arguments.finish();
  return aqlm::check(tensors, sorted_codes);
}

AnyProblem read_aqlm_dequantize(Arguments& arguments) {
  const aqlm::DequantizeTensors tensors{.weights = read_weights(arguments), .out = arguments.tensor("out")};
  arguments.finish();
  return aqlm::check(tensors);
}

}  // namespace warpfit::python
