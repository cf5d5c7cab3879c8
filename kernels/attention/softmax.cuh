// Softmax over a row that arrives a block at a time.
//
// Each row weighs its scores by exp(score - reference). The reference need not be the row's maximum, only close enough
// to it for the weights to stay in range, so it moves only when a score exceeds it by much. After a row's first block
// that is rare, and most blocks cost no shuffle and no rescaling of the output. Where registers can hold the scores
// beside their weights, they need not even be searched for a maximum: the weights' sum shows afterwards if one was due.
#pragma once

#include "kernels/attention/pieces.hpp"
#include "kernels/attention/rules.hpp"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/thread.cuh"
#include "kernels/tile/fragment.cuh"

namespace warpfit::attn {

/// The `Math` of rules.hpp.
struct DeviceMath {
  static WARPFIT_DEVICE float exp2(float value) { return ptx::exp2(value); }
  static WARPFIT_DEVICE float log2(float value) { return ptx::log2(value); }
  static WARPFIT_DEVICE float reciprocal(float value) { return ptx::reciprocal(value); }
};

/// What earlier sums must be multiplied by after references have moved.
template <int RowTiles>
struct Rescale {
  bool needed = false;  // The same in all lanes.
  float factors[2 * RowTiles];

  template <int Columns>
  WARPFIT_DEVICE void apply(tile::Accumulator<RowTiles, Columns>& output) const {
    if (needed) output.for_each([&](float& value, int row, int) { value *= factors[row]; });
  }
};

/// What the FMA that scales a score adds, for each of a lane's rows.
template <int RowTiles>
struct Offsets {
  float of_row[2 * RowTiles];
};

template <int RowTiles>
class Softmax {
 public:
  static constexpr int rows = 2 * RowTiles;

  /// A score times `unit` is in natural units.
  WARPFIT_DEVICE explicit Softmax(float unit) : unit_(unit) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      reference_[row] = -infinity;
      sum_[row] = 0.0F;
    }
  }

  /// Replaces scores by their weights.
  template <int Columns>
  WARPFIT_DEVICE Rescale<RowTiles> absorb(tile::Accumulator<RowTiles, Columns>& scores) {
    const float to_log2 = unit_ * log2_e;
    float largest[rows];
    float offset[rows];
    bool unsettled = find_offsets(offset);
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      largest[row] = reduce(scores, row, [](float a, float b) { return ptx::max(a, b); });
      unsettled |= (largest[row] - reference_[row]) * to_log2 > headroom;
    }

    Rescale<RowTiles> rescale;
    rescale.needed = ptx::any_lane(unsettled);
    if (rescale.needed) move_references(scores, largest, offset, rescale.factors);

#pragma unroll
    for (int row = 0; row < rows; ++row) sum_[row] += exponentiate(scores, row, offset[row]);
    return rescale;
  }

  /// Valid until a reference moves. Where one FMA will not do they are infinite, so that any try fails.
  [[nodiscard]] WARPFIT_DEVICE Offsets<RowTiles> offsets() const {
    Offsets<RowTiles> offsets;
    if (find_offsets(offsets.of_row)) offsets.of_row[0] = infinity;
    return offsets;
  }

  /// Weighs a copy of the scores against the references as they stand, and hands it to `take`. Returns false if a
  /// reference has to move; then nothing has changed.
  ///
  /// It calls `await` once, after the first `Early` columns. The branch there keeps ptxas from moving that call up.
  template <int Early, int Columns, typename Await, typename Take>
  WARPFIT_DEVICE bool try_absorb(tile::Accumulator<RowTiles, Columns> scores, const Offsets<RowTiles>& offsets,
                                 Await await, Take take) {
    float sums[rows] = {};
    const auto weigh = [&](int begin, int end) {
      scores.for_each([&](float& score, int row, int column) {
        if (tile::column_offset(column) < begin || tile::column_offset(column) >= end) return;
        score = weight(score, offsets.of_row[row]);
        sums[row] = column == 0 ? score : sums[row] + score;
      });
    };
    const auto failed = [&] {
      float total = sums[0];
#pragma unroll
      for (int row = 1; row < rows; ++row) total += sums[row];
      // A NaN in one row may hide an overflow in another.
      return ptx::any_lane(!(total <= largest_sum));
    };

    weigh(0, Early);
    if (Early > 0 && failed()) {
      await();
      return false;
    }
    await();
    weigh(Early, Columns);
    take(scores);
    if (failed()) return false;
#pragma unroll
    for (int row = 0; row < rows; ++row) sum_[row] += sums[row];
    return true;
  }

  /// One of the lane's rows as it stands. All lanes must call.
  [[nodiscard]] WARPFIT_DEVICE RowWeights weights(int row) const {
    return {reference_[row] * unit_, tile::row_sum(sum_[row])};
  }

  /// Ends one of the lane's rows. All lanes must call.
  [[nodiscard]] WARPFIT_DEVICE RowResult finish(int row, float sink) const {
    return finish_row<DeviceMath>(reference_[row] * unit_, tile::row_sum(sum_[row]), sink);
  }

 protected:
  /// Weights stay below 2^headroom, far from fp16's limit.
  static constexpr float headroom = 8.0F;
  /// Weights that were not searched stay below this, and so within fp16.
  static constexpr float largest_sum = 0x1p14F;
  /// One FMA scales a score and subtracts the reference, but the reference's share is rounded first. Beyond this the
  /// rounding would show (or, under a mask of the lowest float, overflow), and the reference is subtracted exactly.
  static constexpr float largest_offset = 512.0F;

  /// Over the lane's part of a row, in two chains that hide each other's latency.
  template <int Columns, typename Combine>
  static WARPFIT_DEVICE float reduce(tile::Accumulator<RowTiles, Columns>& scores, int row, Combine combine) {
    float chains[2] = {scores.at(row, 0), scores.at(row, 1)};
    scores.for_each_in(row, [&](float score, int column) {
      if (column >= 2) chains[column % 2] = combine(chains[column % 2], score);
    });
    return combine(chains[0], chains[1]);
  }

  /// What each row's FMA adds. Returns whether one is too large for that, as it is before a row's first key.
  WARPFIT_DEVICE bool find_offsets(float (&offset)[rows]) const {
    bool far = false;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      offset[row] = -reference_[row] * (unit_ * log2_e);
      far |= ptx::abs(offset[row]) > largest_offset;
    }
    return far;
  }

  [[nodiscard]] WARPFIT_DEVICE float weight(float score, float offset) const {
    return ptx::exp2(ptx::fma(score, unit_ * log2_e, offset));
  }

  /// Replaces the lane's part of a row by its weights, and returns their sum.
  template <int Columns>
  WARPFIT_DEVICE float exponentiate(tile::Accumulator<RowTiles, Columns>& scores, int row, float offset) const {
    scores.for_each_in(row, [&](float& score, int) { score = weight(score, offset); });
    return reduce(scores, row, [](float a, float b) { return a + b; });
  }

  /// Raises each reference to the largest of the row's scores, and says what that does to earlier sums.
  WARPFIT_DEVICE void raise_references(const float (&largest)[rows], float (&factors)[rows]) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const float reference = ptx::max(reference_[row], tile::row_max(largest[row]));
      factors[row] = ptx::exp2((reference_[row] - finite(reference)) * (unit_ * log2_e));
      sum_[row] *= factors[row];
      reference_[row] = reference;
    }
  }

  /// A reference, or zero while the row has seen no key.
  static WARPFIT_DEVICE float finite(float reference) { return reference == -infinity ? 0.0F : reference; }

  template <int Columns>
  WARPFIT_DEVICE void move_references(tile::Accumulator<RowTiles, Columns>& scores, const float (&largest)[rows],
                                      float (&offset)[rows], float (&factors)[rows]) {
    raise_references(largest, factors);
    bool far = false;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      offset[row] = -finite(reference_[row]) * (unit_ * log2_e);
      far |= ptx::abs(offset[row]) > largest_offset;
    }
    if (ptx::any_lane(far)) {
      scores.for_each([&](float& score, int row, int) { score -= finite(reference_[row]); });
#pragma unroll
      for (int row = 0; row < rows; ++row) offset[row] = 0.0F;
    }
  }

  float unit_;
  float reference_[rows];
  float sum_[rows];  // Of the lane's own columns.
};

}  // namespace warpfit::attn
