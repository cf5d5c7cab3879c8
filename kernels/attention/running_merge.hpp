// Joins results that were computed over different keys. The GPU kernels and the CPU path share this arithmetic.
#pragma once

#include "kernels/attention/rules.hpp"
#include "kernels/base.hpp"

namespace warpfit::attn {

/// Some columns of one row, as a sum of parts that are each weighted by exp(their lse - reference).
/// `Math` is that of `finish_row`. An lse of NaN makes the whole result NaN.
template <typename Math, int Columns>
struct RunningMerge {
  using Values = float[Columns];  // NOLINT(*-avoid-c-arrays): device code has no std::array.

  float reference = -infinity;
  float sum = 0.0F;
  Values values = {};

  /// A part whose lse is minus infinity saw no key, and its values may be anything.
  WARPFIT_HOST_DEVICE void add(float lse, const Values& part) {
    if (lse != -infinity) absorb(lse, 1.0F, part, 1.0F);
  }

  /// A part whose weights add up to `part_sum`, by which its values have been divided.
  WARPFIT_HOST_DEVICE void add_mean(float part_reference, float part_sum, const Values& part) {
    if (part_sum != 0.0F) absorb(part_reference, part_sum, part, part_sum);
  }

  WARPFIT_HOST_DEVICE void add(const RunningMerge& other) {
    if (other.sum != 0.0F) absorb(other.reference, other.sum, other.values, 1.0F);
  }

  /// The output is `values` times the result's factor.
  [[nodiscard]] WARPFIT_HOST_DEVICE RowResult finish(float sink = -infinity) const {
    return finish_row<Math>(reference, sum, sink);
  }

 private:
  WARPFIT_HOST_DEVICE void absorb(float part_reference, float part_sum, const Values& part, float factor) {
    const float top = max(reference, part_reference);
    const float keep = Math::exp2((reference - top) * log2_e);
    const float share = Math::exp2((part_reference - top) * log2_e);
    reference = top;
    sum = sum * keep + part_sum * share;
#pragma unroll
    for (int column = 0; column < Columns; ++column) {
      values[column] = values[column] * keep + part[column] * (share * factor);
    }
  }
};

}  // namespace warpfit::attn
