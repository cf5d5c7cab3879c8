// Turns products of q and k into scores: the scale, the cap, ALiBi, the mask and the band, in that order.
#pragma once

#include "kernels/attention/forward.hpp"
#include "kernels/attention/rules.hpp"
#include "kernels/ptx/math.cuh"
#include "kernels/tile/elements.cuh"
#include "kernels/tile/fragment.cuh"

namespace warpfit::attn {

/// What a score that leaves a Scorer must still be multiplied by. Always positive.
template <ScoreConfig Config>
WARPFIT_DEVICE float score_unit(const Scoring& scoring) {
  return Config.prescale ? 1.0F : Config.softcap ? scoring.softcap : scoring.scale;
}

/// In units of the cap.
WARPFIT_DEVICE float capped(const Scoring& scoring, float product) { return ptx::tanh(product * scoring.cap_slope); }

/// Minus infinity without sinks. `Type` is q's.
template <Element Type>
WARPFIT_DEVICE float load_sink(const Scoring& scoring, int head) {
  if (scoring.sinks.data == nullptr) return -infinity;
  const int64_t index = scoring.sinks.offset(0, head);
  return scoring.sink_type == Element::float32 ? tile::load_number<Element::float32>(scoring.sinks.data, index)
                                               : tile::load_number<Type>(scoring.sinks.data, index);
}

/// Scores one warp's rows of one head.
template <ScoreConfig Config, int RowTiles, int BlockKeys>
class Scorer {
 public:
  using Scores = tile::Accumulator<RowTiles, BlockKeys>;

  WARPFIT_DEVICE Scorer(const Scoring& scoring, const Band& band, const WorkTile& work, int first_query)
      : band_(band), first_query_(first_query), plain_(band.keys_of_all({first_query, first_query + 16 * RowTiles})) {
    if constexpr (Config.alibi) {
      slope_ = tile::load_number<Element::float32>(scoring.slopes.data, scoring.slopes.offset(work.batch, work.head));
    }
    if constexpr (Config.mask) {
      mask_ = tile::element_at<Config.mask_type>(scoring.mask.data, scoring.mask.offset(work.batch, work.head));
    }
  }

  /// `masked` says whether the mask matters in the block that starts at `first_key`.
  WARPFIT_DEVICE void apply(Scores& scores, const Scoring& scoring, int first_key, bool masked) const {
    apply_inside_band(scores, scoring, first_key, masked);
    if (touches_edge(first_key)) hide_outside_band(scores, first_key);
  }

  /// Whether the band hides any of the warp's scores in a block.
  [[nodiscard]] WARPFIT_DEVICE bool touches_edge(int first_key) const {
    return first_key < plain_.begin || first_key + BlockKeys > plain_.end;
  }

  /// `apply` for a block of which the band hides nothing.
  WARPFIT_DEVICE void apply_inside_band(Scores& scores, const Scoring& scoring, int first_key, bool masked) const {
    if constexpr (Config.softcap) scores.for_each([&](float& score, int, int) { score = capped(scoring, score); });
    if constexpr (Config.prescale) scores.scale(Config.softcap ? scoring.softcap : scoring.scale);
    if constexpr (Config.alibi) add_alibi(scores, first_key);
    if constexpr (Config.mask) {
      if (masked) apply_mask(scores, scoring.mask, first_key);
    }
  }

 private:
  [[nodiscard]] WARPFIT_DEVICE int query_of(int row) const {
    return first_query_ + tile::lane_row() + tile::row_offset(row);
  }

  WARPFIT_DEVICE void add_alibi(Scores& scores, int first_key) const {
    const auto corner = static_cast<float>(band_.distance(query_of(0), first_key + tile::lane_column()));
    scores.for_each([&](float& score, int row, int column) {
      const float distance = corner + static_cast<float>(tile::row_offset(row) - tile::column_offset(column));
      score = ptx::fma(-slope_, ptx::abs(distance), score);
    });
  }

  WARPFIT_DEVICE void hide_outside_band(Scores& scores, int first_key) const {
    // Counted from key 0, each row's range would be the same in all blocks, and the compiler would hold it in
    // registers.
    const Band band = band_.from_key(first_key);
#pragma unroll
    for (int row = 0; row < Scores::lane_rows; ++row) {
      const Range keys = band.keys_of(query_of(row));
      const uint64_t visible = tile::columns_within<BlockKeys>(keys.begin, keys.end);
      scores.for_each_in(row, [&](float& score, int column) {
        const auto word = static_cast<uint32_t>(visible >> (column / 32 * 32));
        if ((word & (1U << column % 32)) == 0) score = -infinity;
      });
    }
  }

  static WARPFIT_DEVICE void apply_element(float& score, uint32_t bits, int half) {
    if constexpr (Config.mask_type == Element::boolean) {
      if ((bits & (0xffU << 8 * half)) == 0) score = -infinity;
    } else if constexpr (Config.mask_type == Element::float32) {
      score += ptx::from_bits(bits);
    } else {
      score += tile::unpack<Config.mask_type>(bits, half);
    }
  }

  WARPFIT_DEVICE void apply_mask(Scores& scores, const Matrices& mask, int first_key) const {
    constexpr int bytes = bytes_of(Config.mask_type);
    constexpr int width = Config.mask_in_pairs && bytes < 4 ? 2 : 1;
    const int key = first_key + tile::lane_column();
#pragma unroll
    for (int row = 0; row < Scores::lane_rows; ++row) {
      const uint8_t* line = mask_ + bytes * (min(query_of(row), band_.queries - 1) * mask.row_stride);
#pragma unroll
      for (int column = 0; column < Scores::lane_columns; column += width) {
        const int offset = tile::column_offset(column);
        uint32_t bits = 0;
        if constexpr (Config.mask_in_pairs) {
          if (offset < band_.keys - key) bits = tile::load_bits<width * bytes>(line + bytes * key + bytes * offset);
        } else {
          // A guard around the address's arithmetic would be a branch, and each load would wait for the one before.
          const auto nearest = static_cast<uint32_t>(min(key + offset, band_.keys - 1));
          bits = tile::load_bits<bytes>(line + nearest * (bytes * mask.column_stride));
        }
#pragma unroll
        for (int half = 0; half < width; ++half) apply_element(scores.at(row, column + half), bits, half);
      }
    }
  }

  Band band_;
  int first_query_;
  Range plain_;  // The keys that the band hides from none of the warp's rows.
  float slope_ = 0.0F;
  const uint8_t* mask_ = nullptr;
};

}  // namespace warpfit::attn
