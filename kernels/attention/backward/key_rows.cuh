// The arithmetic between the products of the backward pass, on one warp's scores: rows are keys, and columns queries.
// Both families run this, so they differ only in how tiles are loaded and multiplied.
#pragma once

#include "kernels/attention/backward/key_tile.cuh"
#include "kernels/attention/backward/mask_bits.cuh"
#include "kernels/attention/backward/mask_gradient.cuh"
#include "kernels/attention/scores.cuh"

namespace warpfit::attn {

/// `MaySeed` lets the product v dO^T start from minus delta, which shortens the scalar work between two products.
template <BackwardConfig Config, bool MaySeed = false>
class KeyRows {
 public:
  static constexpr int warp_keys = 16 * Config.row_tiles;
  static constexpr int warp_queries = Config.block_queries / Config.query_splits();
  static constexpr bool needs_head = Config.scores.mask || Config.scores.alibi || Config.scores.dropout != 0;
  static constexpr bool seeds = MaySeed && Config.scores.dropout == 0;
  static constexpr bool weighs_finally =
      !Config.scores.softcap && Config.scores.dropout == 0;  // Or `differentiate` does.
  using Scores = tile::Accumulator<Config.row_tiles, warp_queries>;

  /// The warp's keys start `key` keys into the tile, and its queries are share `split` of each block.
  WARPFIT_DEVICE KeyRows(const BackwardArguments& arguments, const KeyTile<Config>& keys, int key, int split)
      : first_key_(keys.first_key() + key),
        query_(split * warp_queries),
        mask_gradient_(arguments, keys, first_key_, split) {}

  /// Comes before the block's products.
  WARPFIT_DEVICE void read_mask(const BackwardArguments& arguments, const KeyTile<Config>& keys,
                                const QueryBlock& block) {
    if constexpr (has_mask_bits) {
      if (!block.masked) return;
      const Matrices& mask = arguments.scoring.mask;
      const int query = block.first + query_;
      const int64_t corner = mask.offset(keys.batch, block.head, first_key_) + query * mask.column_stride;
      mask_bits_.read({static_cast<const uint8_t*>(mask.data) + corner, mask.row_stride, mask.column_stride,
                       keys.sequence.keys - first_key_, keys.sequence.queries - query},
                      arguments.mask_in_words);
    }
  }

  /// Where `seeds`, sets the sums that v dO^T must be added to.
  WARPFIT_DEVICE void seed(Scores& gradients, SharedAddress statistics) const {
    if constexpr (seeds) {
      for_each<false, true>(gradients, statistics,
                            [](float& sum, int, int, const Query& query) { sum = query.minus_delta; });
    }
  }

  /// Turns the products k q^T into weights. `statistics` are the block's.
  WARPFIT_DEVICE void weigh(const BackwardArguments& arguments, const KeyTile<Config>& keys, const QueryBlock& block,
                            Scores& scores, SharedAddress statistics) {
    const Scoring& scoring = arguments.scoring;
    const Band band = keys.transposed_band(scoring.reach);
    if constexpr (keeps_capped) {
      scores.for_each([&](float score, int row, int column) { capped_.at(row, column) = capped(scoring, score); });
    }
    const WorkTile work{keys.batch, block.head};
    Scorer<Config.scores, Config.row_tiles, warp_queries>(scoring, band, work, first_key_)
        .apply(scores, scoring, block.first + query_, block.masked && !has_mask_bits);
    if (has_mask_bits && block.masked) mask_bits_.hide(scores);

    // Keys past the end are zeros, but their weights could still overflow.
    const int present = band.queries - first_key_;
    if (present < warp_keys) {
      scores.for_each([&](float& score, int row, int) {
        if (tile::lane_row() + tile::row_offset(row) >= present) score = -infinity;
      });
    }
    if constexpr (!Config.scores.softcap) {
      for_each<true, false>(scores, statistics,
                            [&](float& score, int, int, const Query& query) { score = weight(scoring, score, query); });
    }
  }

  /// Turns the products v dO^T into dS, the gradient of k q^T but for the scale. Leaves in `scores` the weights that
  /// dropout keeps.
  WARPFIT_DEVICE void differentiate(const BackwardArguments& arguments, const KeyTile<Config>& keys,
                                    const QueryBlock& block, Scores& scores, Scores& gradients,
                                    SharedAddress statistics) {
    [[maybe_unused]] const auto pattern = dropout_pattern(arguments, keys, block);
    for_each<Config.scores.softcap, !seeds>(
        scores, statistics, [&](float& score, int row, int column, const Query& query) {
          // The cap's derivative needs the score, so under a cap the weight is found only now, to save registers.
          const float capped = keeps_capped ? capped_.at(row, column) : score;
          if constexpr (Config.scores.softcap) score = weight(arguments.scoring, score, query);
          float& gradient = gradients.at(row, column);
          if constexpr (Config.scores.dropout) {
            const bool kept = pattern.keeps(row, column);
            gradient = score * ptx::fma(kept ? gradient : 0.0F, arguments.scoring.dropout.scale, query.minus_delta);
            score = kept ? score : 0.0F;
          } else {
            gradient = score * (seeds ? gradient : gradient + query.minus_delta);
          }
          mask_gradient_.add(arguments, row, block.first + query_ + tile::lane_column() + tile::column_offset(column),
                             gradient);
          if constexpr (Config.scores.softcap) gradient *= ptx::max(ptx::fma(-capped, capped, 1.0F), 0.0F);
        });
  }

  /// What the sums of dV must still be multiplied by.
  static WARPFIT_DEVICE float value_factor(const Scoring& scoring) {
    return Config.scores.dropout ? scoring.dropout.scale : 1.0F;
  }

  WARPFIT_DEVICE void finish(const BackwardArguments& arguments) { mask_gradient_.finish(arguments); }

 private:
  static constexpr int statistics_each = statistic_count(Config.scores.mask_type);
  static constexpr bool has_excess = statistics_each > static_cast<int>(Statistic::excess);
  static constexpr bool has_mask_bits = Config.scores.mask && Config.scores.mask_type == Element::boolean;
  /// Otherwise a visible score is itself the value of tanh.
  static constexpr bool keeps_capped = Config.scores.softcap && Config.scores.prescale;

  struct Query {
    float offset;
    float minus_delta;
    float excess;
  };

  [[nodiscard]] WARPFIT_DEVICE auto dropout_pattern(const BackwardArguments& arguments, const KeyTile<Config>& keys,
                                                    const QueryBlock& block) const {
    if constexpr (Config.scores.dropout) {
      const DropoutPattern pattern = pattern_of(arguments.scoring.dropout, keys.batch, block.head);
      return TransposedPattern<Config.row_tiles, warp_queries>(pattern, block.first + query_, first_key_);
    } else {
      return nullptr;
    }
  }

  static WARPFIT_DEVICE float weight(const Scoring& scoring, float score, const Query& query) {
    // A mask may hold the lowest float, so lse must cancel it before anything is multiplied.
    if constexpr (has_excess) return ptx::exp2(ptx::fma(score + query.offset, log2_e, query.excess));
    return ptx::exp2(ptx::fma(score, score_unit<Config.scores>(scoring) * log2_e, query.offset));
  }

  /// Calls visit(score, row, column, query), with the statistics for the weight, or delta, or both.
  template <bool ForWeight, bool ForGradient, typename Visit>
  WARPFIT_DEVICE void for_each(Scores& scores, SharedAddress statistics, Visit visit) const {
    const SharedAddress own = statistics + 4 * statistics_each * query_ + 8 * tile::lane_column();
#pragma unroll
    for (int first = 0; first < warp_queries; first += 16) {
      const auto load = [&](bool needed, Statistic which) {
        return needed ? ptx::load_shared<4>(own + 4 * statistic_index(first, which, statistics_each)) : Words<4>{};
      };
      const Words<4> offsets = load(ForWeight, Statistic::offset);
      const Words<4> deltas = load(ForGradient, Statistic::minus_delta);
      const Words<4> excesses = load(ForWeight && has_excess, Statistic::excess);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Query query{ptx::from_bits(offsets.word[i]), ptx::from_bits(deltas.word[i]),
                          ptx::from_bits(excesses.word[i])};
#pragma unroll
        for (int row = 0; row < Scores::lane_rows; ++row)
          visit(scores.at(row, first / 4 + i), row, first / 4 + i, query);
      }
    }
  }

  int first_key_;
  int query_;
  MaskBits<Config.row_tiles, warp_queries> mask_bits_;
  MaskGradient<Config> mask_gradient_;
  Scores capped_;
};

}  // namespace warpfit::attn
