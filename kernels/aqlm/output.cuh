// A block's share of the output, and the way there from a sum: times the scale, plus the bias, rounded once.
#pragma once

#include "kernels/aqlm/linear.hpp"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/thread.cuh"
#include "kernels/tile/elements.cuh"

namespace warpfit::aqlm {

/// This block's place in the Division.
struct Share {
  int part;
  int first_row;
  int rows;
  int first_feature;
  int end_feature;

  WARPFIT_DEVICE Share(const Arguments& arguments, int batch_rows) {
    const Division& division = arguments.division;
    const uint32_t block = ptx::block_index();
    const uint32_t whole = block / division.parts;
    const uint32_t range = whole / division.batches;
    part = static_cast<int>(block - whole * division.parts);
    first_row = static_cast<int>(whole - range * division.batches) * batch_rows;
    rows = min(batch_rows, arguments.rows - first_row);
    first_feature = static_cast<int>(range) * division.range_features;
    end_feature = min(first_feature + division.range_features, arguments.layer.out_features);
  }
};

/// As bits, so that nothing waits for the load until they are unpacked.
template <Element Type>
WARPFIT_DEVICE uint32_t load_or(float otherwise, const Vector& vector, int index) {
  if (vector.data == nullptr) return tile::pack<Type>(otherwise, 0.0F);
  return tile::load_bits<2>(tile::element_at<Type>(vector.data, index * vector.stride));
}

template <Element Type>
WARPFIT_DEVICE uint8_t* address_of(const Matrix& matrix, int row, int column) {
  return tile::element_at<Type>(matrix.data, row * matrix.row_stride + column * matrix.column_stride);
}

WARPFIT_DEVICE float* partial_sum(const Arguments& arguments, int part, int row, int feature) {
  return arguments.partial + ((int64_t{part} * arguments.rows + row) * arguments.layer.out_features + feature);
}

/// One column of the output. Made early, it hides the time of its two loads.
template <Config C>
class OutputFeature {
 public:
  OutputFeature() = default;
  WARPFIT_DEVICE OutputFeature(const Arguments& arguments, int feature)
      : scale_(load_or<C.element>(1.0F, arguments.layer.scales, feature / C.scheme.out_group)),
        bias_(load_or<C.element>(0.0F, arguments.bias, feature)) {}

  [[nodiscard]] WARPFIT_DEVICE float value(float sum) const {
    return ptx::fma(sum, tile::unpack<C.element>(scale_, 0), tile::unpack<C.element>(bias_, 0));
  }

  WARPFIT_DEVICE void store(const Matrix& out, int row, int feature, float sum) const {
    ptx::store_global(address_of<C.element>(out, row, feature),
                      static_cast<uint16_t>(tile::pack<C.element>(value(sum), 0.0F)));
  }

 private:
  uint32_t scale_ = 0;
  uint32_t bias_ = 0;
};

}  // namespace warpfit::aqlm
