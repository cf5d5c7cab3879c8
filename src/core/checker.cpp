#include "core/checker.hpp"

#include <algorithm>
#include <string>
#include <vector>

namespace warpfit::core {
namespace {

bool is_empty(const Tensor& tensor) {
  return std::ranges::any_of(shape_of(tensor), [](int64_t extent) { return extent == 0; });
}

/// "bool, float32 or float16", without repeats.
std::string list_of(std::initializer_list<DataType> types) {
  std::vector<DataType> distinct(types);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  std::string text = concat(distinct.front());
  for (std::size_t i = 1; i < distinct.size(); ++i) {
    text += concat(i + 1 < distinct.size() ? ", " : " or ", distinct[i]);
  }
  return text;
}

}  // namespace

Element element_of(DataType type) {
  switch (type) {
    case DataType::float16: return Element::float16;
    case DataType::bfloat16: return Element::bfloat16;
    case DataType::boolean: return Element::boolean;
    case DataType::float8_e4m3: return Element::float8_e4m3;
    case DataType::int8: return Element::int8;
    default: return Element::float32;
  }
}

std::string_view short_name(Element element) {
  switch (element) {
    case Element::float16: return "fp16";
    case Element::bfloat16: return "bf16";
    case Element::float32: return "fp32";
    case Element::float8_e4m3: return "fp8";
    case Element::int8: return "int8";
    case Element::uint8: return "uint8";
    default: return "boolean";
  }
}

int64_t stride_of(const Tensor& tensor, int dimension) {
  return dimension < 0 || tensor.shape.at(dimension) == 1 ? 0 : tensor.strides.at(dimension);
}

void Checker::require_view(const Argument& argument, std::initializer_list<DataType> types) {
  const auto& [name, tensor] = argument;
  if (tensor.rank < 0 || tensor.rank > Tensor::max_rank) {
    reject(name, " has a rank of ", tensor.rank, "; it must be from 0 to ", Tensor::max_rank);
  }
  if (std::ranges::any_of(shape_of(tensor), [](int64_t extent) { return extent < 0; })) {
    reject(name, " has shape ", shape_of(tensor), "; no extent may be negative");
  }
  if (std::ranges::find(types, tensor.type) == types.end()) {
    const bool as_first = types.size() == 1 && *types.begin() == type_;
    reject(name, " is ", tensor.type, "; it must be ", list_of(types), as_first ? concat(", as ", first_, " is") : "");
  }
  if (tensor.device.kind != device_.kind || (device_.kind != Device::Kind::cpu && tensor.device != device_)) {
    reject(name, " is on ", tensor.device, " and ", first_, " is on ", device_, "; all tensors must be on one device");
  }
  if (is_empty(tensor)) return;
  const int alignment = bytes_of(tensor.type);
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (alignment - 1U)) != 0) {
    reject("the address of ", name, " must be a multiple of ", alignment, " bytes, the size of a ", tensor.type);
  }
  if (tensor.data == nullptr && without_data_.empty()) without_data_ = name;
}

void Checker::require_shape(const Argument& argument, std::initializer_list<int64_t> shape,
                            std::string_view meaning) const {
  require_shape(argument, std::span<const int64_t>(shape), meaning);
}

void Checker::require_shape(const Argument& argument, std::span<const int64_t> shape, std::string_view meaning) const {
  if (!std::ranges::equal(shape_of(argument.tensor), shape)) {
    reject(argument.name, " has shape ", shape_of(argument.tensor), "; it must be ", meaning, " = ", shape);
  }
}

void Checker::require_broadcast(const Argument& argument, std::initializer_list<int64_t> shape,
                                std::string_view meaning) const {
  const std::span<const int64_t> given = shape_of(argument.tensor);
  const std::span<const int64_t> whole(shape);
  const auto broadcasts = [](int64_t extent, int64_t target) { return extent == 1 || extent == target; };
  if (given.size() > whole.size() || !std::ranges::equal(given, whole.last(given.size()), broadcasts)) {
    reject(argument.name, " has shape ", given, "; it must broadcast to ", meaning, " = ", whole);
  }
}

void Checker::require_no_overlap(const Argument& argument) const {
  const auto& [name, tensor] = argument;
  if (is_empty(tensor)) return;
  // Each dimension must step over all that those with smaller strides span. Doubles cannot overflow here.
  for (int outer = 0; outer < tensor.rank; ++outer) {
    if (tensor.shape.at(outer) == 1) continue;
    double span = 0.0;
    for (int inner = 0; inner < tensor.rank; ++inner) {
      if (inner == outer || tensor.strides.at(inner) > tensor.strides.at(outer)) continue;
      span += static_cast<double>(tensor.shape.at(inner) - 1) * static_cast<double>(tensor.strides.at(inner));
    }
    if (tensor.strides.at(outer) <= 0 || static_cast<double>(tensor.strides.at(outer)) <= span) {
      reject(name, " has shape ", shape_of(tensor), " and strides ",
             std::span<const int64_t>(tensor.strides).first(tensor.rank),
             "; an output needs positive strides under which its elements do not overlap");
    }
  }
}

int Checker::in_range(const Argument& argument, std::string_view quantity, int64_t value, int lowest,
                      int highest) const {
  if (value < lowest || value > highest) {
    reject(argument.name, " has a ", quantity, " of ", value, "; it must be from ", lowest, " to ", highest);
  }
  return static_cast<int>(value);
}

}  // namespace warpfit::core
