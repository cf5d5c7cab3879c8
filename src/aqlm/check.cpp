// From a caller's tensors to a problem, and from a problem to words.
#include <bit>
#include <string>

#include "aqlm/problem.hpp"
#include "core/checker.hpp"
#include "kernels/aqlm/linear.hpp"

namespace warpfit::aqlm {
namespace {

using core::Argument;
using core::shape_of;
using core::stride_of;

class Checker : public core::Checker {
 public:
  Checker(std::string_view operation, const Argument& first) : core::Checker(operation, first) {
    require_view(first, {DataType::float16, DataType::bfloat16, DataType::float32});
    if (type() == DataType::float32 && first.tensor.device.kind != Device::Kind::cpu) {
      reject(first.name, " is float32, which runs only on the CPU; on a GPU, convert it to float16 or bfloat16");
    }
  }

  Layer layer(const Weights& weights) {
    const Argument codes{"codes", weights.codes};
    const Scheme scheme = this->scheme({"codebooks", weights.codebooks});
    require_view(codes, {DataType::int8, DataType::int16});
    const DataType code_type = scheme.code_bytes() == 1 ? DataType::int8 : DataType::int16;
    if (codes.tensor.type != code_type) {
      reject("codes is ", codes.tensor.type, "; for codebooks of ", scheme.entries(), " entries it must be ",
             code_type);
    }
    require_rank(codes, 3, "(out features / out group, in features / in group, codebooks)");
    const auto& shape = codes.tensor.shape;
    if (shape[2] != scheme.codebooks) {
      reject("codes has shape ", shape_of(codes.tensor), "; its last extent must be the number of codebooks, ",
             scheme.codebooks);
    }
    return {.scheme = scheme,
            .in_features = scheme.in_group * in_range(codes, "group count", shape[1], 0, max_extent / scheme.in_group),
            .out_features = scheme.out_group * in_range(codes, "row count", shape[0], 0, max_extent / scheme.out_group),
            .codes = {codes.tensor.data, stride_of(codes.tensor, 0), stride_of(codes.tensor, 1),
                      stride_of(codes.tensor, 2)},
            .codebooks = {weights.codebooks.data, stride_of(weights.codebooks, 0), stride_of(weights.codebooks, 1),
                          stride_of(weights.codebooks, 2), stride_of(weights.codebooks, 3)},
            .scales = vector("scales", weights.scales, {shape[0], 1, 1, 1}, "(rows of codes, 1, 1, 1)")};
  }

  Vector vector(std::string_view name, const std::optional<Tensor>& tensor, std::initializer_list<int64_t> shape,
                std::string_view meaning) {
    if (!tensor) return {};
    require_view({name, *tensor}, {type()});
    require_shape({name, *tensor}, shape, meaning);
    return {tensor->data, stride_of(*tensor, 0)};
  }

  Matrix output(const Tensor& out, std::initializer_list<int64_t> shape, std::string_view meaning) {
    require_view({"out", out}, {type()});
    require_shape({"out", out}, shape, meaning);
    require_no_overlap({"out", out});
    return {out.data, stride_of(out, 0), stride_of(out, 1)};
  }

  /// The shape gives the layout: the lists are the shortest with which the strips cover the columns.
  SortedCodes sorted_codes(const Argument& argument, const Layer& layer) {
    constexpr std::string_view meaning = "(strips, parts, records, bytes)";
    const Tensor& tensor = argument.tensor;
    require_view(argument, {DataType::int8});
    require_rank(argument, 4, meaning);
    const int strips = in_range(argument, "strip count", tensor.shape[0], 1, max_extent);
    Config config{.parts = in_range(argument, "part count", tensor.shape[1], 2, layer.scheme.entries()), .steps = 1};
    while (config.steps < sorted::lane_items && sorted::strip_groups(config) < ceil_div(layer.groups(), strips)) {
      config.steps *= 2;
    }
    const int records = ceil_div(layer.out_features, sorted::record_features(config.steps));
    require_shape(argument,
                  {ceil_div(layer.groups(), sorted::strip_groups(config)), config.parts, records, sorted::record_bytes},
                  meaning);
    const Tensor whole =
        Tensor::contiguous(nullptr, tensor.type, tensor.device, {strips, config.parts, records, sorted::record_bytes});
    if (sorted::strip_groups(config) > sorted::most_strip_groups || tensor.strides != whole.strides ||
        reinterpret_cast<std::uintptr_t>(tensor.data) % tile::chunk_bytes != 0) {
      reject(argument.name, " is not what Linear.prepare() makes");
    }
    return {tensor.data, config.parts, config.steps};
  }

  void require_rank(const Argument& argument, int rank, std::string_view meaning) const {
    if (argument.tensor.rank != rank) {
      reject(argument.name, " has shape ", shape_of(argument.tensor), "; it needs ", rank, " dimensions, ", meaning);
    }
  }

 private:
  Scheme scheme(const Argument& codebooks) {
    require_view(codebooks, {type()});
    require_rank(codebooks, 4, "(codebooks, entries, out group, in group)");
    const auto& shape = codebooks.tensor.shape;
    const auto entries = static_cast<uint64_t>(shape[1]);
    if (!std::has_single_bit(entries) || entries > 1U << max_code_bits) {
      reject("codebooks has ", entries, " entries each; they must be a power of two, up to ", 1U << max_code_bits);
    }
    return {.codebooks = in_range(codebooks, "count", shape[0], 1, max_extent),
            .code_bits = std::countr_zero(entries),
            .in_group = in_range(codebooks, "group width", shape[3], 1, max_extent),
            .out_group = in_range(codebooks, "group height", shape[2], 1, max_extent)};
  }
};

/// "2x8", with the group unless it is the usual one.
core::Line describe(const Scheme& scheme) {
  const core::Line name(scheme.codebooks, "x", scheme.code_bits);
  if (scheme.out_group != 1) return core::Line(name, " in groups of ", scheme.out_group, " x ", scheme.in_group);
  return scheme.in_group == 8 ? name : core::Line(name, " in groups of ", scheme.in_group);
}

}  // namespace

LinearProblem check(const LinearTensors& tensors, const std::optional<Tensor>& sorted_codes) {
  const Argument input{"input", tensors.input};
  Checker checker(LinearProblem::operation, input);
  const Layer layer = checker.layer(tensors.weights);
  checker.require_rank(input, 2, "(rows, in features)");
  if (input.tensor.shape[1] != layer.in_features) {
    checker.reject("input has ", input.tensor.shape[1], " features; it must have the layer's ", layer.in_features, " (",
                   layer.groups(), " groups of ", layer.scheme.in_group, ")");
  }
  const int rows = checker.in_range(input, "row count", input.tensor.shape[0], 0, max_extent);
  return {.device = input.tensor.device,
          .element = checker.element(),
          .layer = layer,
          .rows = rows,
          .input = {input.tensor.data, stride_of(input.tensor, 0), stride_of(input.tensor, 1)},
          .out = checker.output(tensors.out, {rows, layer.out_features}, "(rows, out features)"),
          .bias = checker.vector("bias", tensors.bias, {layer.out_features}, "(out features)"),
          .sorted_codes = sorted_codes ? checker.sorted_codes({"sorted_codes", *sorted_codes}, layer) : SortedCodes(),
          .has_bias = tensors.bias.has_value(),
          .without_data = checker.without_data()};
}

DequantizeProblem check(const DequantizeTensors& tensors) {
  Checker checker(DequantizeProblem::operation, {"codebooks", tensors.weights.codebooks});
  const Layer layer = checker.layer(tensors.weights);
  return {.device = tensors.weights.codebooks.device,
          .element = checker.element(),
          .layer = layer,
          .out = checker.output(tensors.out, {layer.out_features, layer.in_features}, "(out features, in features)"),
          .without_data = checker.without_data()};
}

core::Line describe(const LinearProblem& problem) {
  const Layer& layer = problem.layer;
  return core::Line("aqlm ", describe(layer.scheme), ", ", problem.rows, " x ", layer.in_features, " -> ",
                    layer.out_features, ", ", core::short_name(problem.element), problem.has_bias ? ", bias" : "",
                    problem.sorted_codes.parts != 0 ? ", prepared" : "");
}

core::Line describe(const DequantizeProblem& problem) {
  const Layer& layer = problem.layer;
  return core::Line("aqlm ", describe(layer.scheme), ", dequantize ", layer.in_features, " -> ", layer.out_features,
                    ", ", core::short_name(problem.element));
}

}  // namespace warpfit::aqlm
