// Centres, scales and transposes one block of values.
#pragma once

#include "kernels/attention/quantized/magnitude.cuh"
#include "kernels/attention/quantized/source.cuh"
#include "kernels/ptx/mma_narrow.cuh"
#include "kernels/ptx/packed.cuh"

namespace warpfit::attn {

/// A thread takes squares of eight keys by eight columns, and so transposes them at no cost.
template <PrepareConfig Config>
class ValueSquare {
 public:
  static constexpr Element type = staged_element(Config.staging);
  static constexpr int across = Config.block_keys / 8;
  static constexpr int count = across * Config.value_size / 8;

  /// Four adjacent lanes read adjacent chunks, and every fourth lane writes adjacent ones.
  WARPFIT_DEVICE void load(const PrepareArguments& arguments, const TokenBlock& block, int index) {
    const Tokens<Config> tokens(arguments.v.from, block, block.sequence.first_key, arguments.shape.value_size);
    const KeyRanks<Config> ranks(arguments, block);
    place_ = index / 4 % across * 8;
    column_ = (index / (4 * across) * 4 + index % 4) * 8;
    const int first = block.block * Config.block_keys + key_at(place_);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int key = first + key_at(i);
      ranks_[i] = ranks.of(key);
      chunks_[i] = tokens.load(key, column_, ranks_[i] != Rank::hidden);
    }
  }

  WARPFIT_DEVICE void measure(const float* centre, Magnitude& magnitude) {
    load_floats(centre_, centre + column_);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = centred(i, j);
      magnitude.include(values, ranks_[i]);
      // Left as they came, they take half the registers, and an SM holds one more block.
      for (uint32_t& word : chunks_[i].bits.word) ptx::pin_register(word);
    }
  }

  WARPFIT_DEVICE void store(uint8_t* tile, float factor) const {
    constexpr float limit = largest_staged_value(Config.staging, Config.block_keys);
    uint8_t* first = tile + bytes_of(type) * (row_of(column_) * Config.block_keys + place_);
    Words<4> errors[2];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const auto at = [&](int i) {
        return Config.ranked ? clamp(centred(i, j) * factor, -limit, limit) : centred(i, j) * factor;
      };
      Words<2 * bytes_of(type)> words;
#pragma unroll
      for (int i = 0; i < 2 * bytes_of(type); ++i) {
        if constexpr (type == Element::float16) {
          words.word[i] = ptx::pack_float16(at(2 * i), at(2 * i + 1));
        } else {
          words.word[i] = ptx::pack_float8(at(4 * i), at(4 * i + 1), at(4 * i + 2), at(4 * i + 3));
        }
      }
      ptx::store_global(first + bytes_of(type) * row_of(j) * Config.block_keys, words);
      if constexpr (Config.recentres()) {
        float error = 0.0F;
        if constexpr (type == Element::float8_e4m3 && !Config.ranked) {
          // fp16 has seven bits more than these terms.
          const auto add = [](uint32_t a, uint32_t b) { return ptx::add_pairs<Element::float16>(a, b); };
          const uint32_t sums =
              add(add(pair_of(words, 0), pair_of(words, 1)), add(pair_of(words, 2), pair_of(words, 3)));
          error = -tile::unpack<Element::float16>(sums, 0) - tile::unpack<Element::float16>(sums, 1);
#pragma unroll
          for (int i = 0; i < 8; ++i) error += at(i);
        } else {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const uint32_t pair = pair_of(words, i / 2);
            if (!Config.ranked || ranks_[i] == Rank::shown)
              error += at(i) - tile::unpack<Element::float16>(pair, i % 2);
          }
        }
        errors[j / 4].word[j % 4] = ptx::to_bits(error);
      }
    }
    if constexpr (Config.recentres()) {
      ptx::store_shared(error_at(place_ / 8, column_), errors[0]);
      ptx::store_shared(error_at(place_ / 8, column_ + 4), errors[1]);
    }
  }

  /// Adds up the errors that `store` left in shared memory. All threads call.
  static WARPFIT_DEVICE void store_errors(float* to, float scale) {
    static_assert(Config.value_size <= prepare_threads);
    ptx::sync_block();
    const int column = ptx::thread_index();
    if (column >= Config.value_size) return;
    float sum = 0.0F;
#pragma unroll
    for (int row = 0; row < across; ++row) sum += ptx::from_bits(ptx::load_shared<1>(error_at(row, column)).word[0]);
    ptx::store_global(to + column, sum * scale);
  }

 private:
  /// Two stored values as fp16.
  static WARPFIT_DEVICE uint32_t pair_of(const Words<2 * bytes_of(type)>& words, int pair) {
    if constexpr (type == Element::float16) {
      return words.word[pair];
    } else {
      return tile::widen_float8(words.word[pair / 2], pair % 2);
    }
  }

  static WARPFIT_DEVICE SharedAddress error_at(int row, int column) {
    return ptx::shared_base() + exchange_bytes + row * Config.error_row_bytes() + 4 * column;
  }

  /// A lane has the sums of four pairs of rows out of every 32, and stores them as eight adjacent columns.
  static WARPFIT_DEVICE int row_of(int column) { return (column & ~30) | (column & 24) >> 2 | (column & 6) << 2; }

  /// A lane has the weights of two pairs of keys out of every 16, and an FP8 product takes them as four in a row.
  static WARPFIT_DEVICE int key_at(int place) {
    return type == Element::float16 ? place : (place & ~14) | (place & 12) >> 1 | (place & 2) << 2;
  }

  [[nodiscard]] WARPFIT_DEVICE float centred(int key, int column) const {
    return ptx::fma(centre_[column], ranks_[key] == Rank::hidden ? 0.0F : -1.0F, chunks_[key].at(column));
  }

  Chunk<Config.input> chunks_[8];
  Rank ranks_[8];
  float centre_[8];
  int place_;
  int column_;
};

/// All of it but the scales.
template <PrepareConfig Config>
WARPFIT_DEVICE void store_footer(uint8_t* tile) {
  constexpr int row_bytes = Config.block_keys;
  constexpr uint32_t quarters = 0x28282828;
  const int offset = 16 * ptx::thread_index();
  const int row = offset / row_bytes;
  if (row >= footer_rows(Config.staging) || (row == scales_row && offset % row_bytes < block_scale_bytes)) return;
  ptx::store_global(tile + Config.value_size * row_bytes + offset, Words<4>{{quarters, quarters, quarters, quarters}});
}

/// Of 32 scales over the octave from `least` up, the one that rounds the values of one key best. All threads call.
/// Each lane tries a scale, on its warp's share of the columns.
template <PrepareConfig Config>
WARPFIT_DEVICE float best_scale(const PrepareArguments& arguments, const TokenBlock& block, int place, float least) {
  const auto scale_of = [&](int lane) { return least * ptx::exp2(static_cast<float>(lane) / warp_size); };
  const float scale = scale_of(tile::lane_index());
  const float factor = ptx::reciprocal(scale);
  const Tokens<Config> tokens(arguments.v.from, block, block.sequence.first_key, arguments.shape.value_size);
  float error = 0.0F;
#pragma unroll 1
  for (int column = ptx::thread_index() / warp_size * 8; column < Config.value_size; column += prepare_warps * 8) {
    const auto chunk = tokens.load(block.block * Config.block_keys + place, column, true);
    float centre[8];
    load_floats(centre, centres_of(arguments.terms, block.batch, block.head) + Config.head_size + column);
    const auto at = [&](int i) { return (chunk.at(i) - centre[i]) * factor; };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int first = i / 4 * 4;
      const Chunk<Element::float8_e4m3> rounded{
          {{ptx::pack_float8(at(first), at(first + 1), at(first + 2), at(first + 3))}}};
      error += ptx::abs(at(i) - rounded.at(i % 4));
    }
  }
  const WarpWords parts = exchange_among_warps(ptx::to_bits(error * scale), error_exchange);
  float total = 0.0F;
#pragma unroll
  for (const uint32_t part : parts.word) total += ptx::from_bits(part);
  uint32_t best = (ptx::to_bits(total) & ~31U) | static_cast<uint32_t>(tile::lane_index());
#pragma unroll
  for (int lanes = 1; lanes < warp_size; lanes *= 2) best = min(best, ptx::shuffle_xor(best, lanes));
  return scale_of(static_cast<int>(best & 31U));
}

/// Calls visit(square, index) for those of a thread's squares that the block has.
template <typename Square, int Passes, typename Visit>
WARPFIT_DEVICE void for_each_square(Square (&squares)[Passes], Visit visit) {
#pragma unroll
  for (int pass = 0; pass < Passes; ++pass) {
    const int index = pass * prepare_threads + ptx::thread_index();
    if ((pass + 1) * prepare_threads <= Square::count || index < Square::count) visit(squares[pass], index);
  }
}

/// `large_key` is the place of one that stands out in the block, or `no_key`.
template <PrepareConfig Config>
WARPFIT_DEVICE void stage_values(const PrepareArguments& arguments, const TokenBlock& block, int large_key) {
  using Square = ValueSquare<Config>;
  Square squares[ceil_div(Square::count, prepare_threads)];
  for_each_square(squares, [&](Square& square, int index) { square.load(arguments, block, index); });
  Magnitude magnitude;
  const float* centre = centres_of(arguments.terms, block.batch, block.head) + Config.head_size;
  for_each_square(squares, [&](Square& square, int) { square.measure(centre, magnitude); });
  magnitude.share<warp_size>();
  magnitude.share_among_warps(value_exchange);

  // A power of two, which leaves FP8 inputs as they are. The term times zero passes NaN and infinity on.
  const float least = magnitude.value() * (1.0F / largest_staged_value(Config.staging, Config.block_keys));
  float scale = ptx::fma(least, 0.0F, ptx::from_bits((ptx::to_bits(least) + 0x7fffffU) & 0x7f800000U));
  if constexpr (Config.recentres() && Square::type == Element::float8_e4m3) {
    // A large key has many rows to itself, so its errors do not average out. To the others, all scales are alike.
    if (large_key != no_key) scale = best_scale<Config>(arguments, block, large_key, least);
  }
  const Matrices& to = arguments.v.to;
  uint8_t* tile =
      tile::element_at<Element::float16>(to.data, to.offset(block.batch, block.head, slot_of<Config>(block)));
  for_each_square(squares, [&](Square& square, int) { square.store(tile, ptx::reciprocal(scale)); });
  if constexpr (footer_rows(Config.staging) != 0) store_footer<Config>(tile);
  if (ptx::thread_index() < 4) {
    ptx::store_global(&scales_of<Config>(arguments, block, ptx::thread_index())->values,
                      scale * descale_of<Config>(arguments.v, block.batch, block.head));
  }
  if constexpr (Config.recentres()) Square::store_errors(errors_of<Config>(arguments, block), scale);
}

}  // namespace warpfit::attn
