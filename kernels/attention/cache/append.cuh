// Writes new keys and values into the cache, and rotates the keys and queries on the way.
//
// A few threads take one line, which is one head of one token. Rotated queries go to the workspace, because q belongs
// to the caller. A sequence whose index data is bad is reported, and gets nothing written.
#pragma once

#include "kernels/attention/cache/arguments.hpp"
#include "kernels/attention/cache/directory.cuh"
#include "kernels/tile/fault.cuh"
#include "kernels/tile/float8.cuh"
#include "kernels/tile/fragment.cuh"
#include "kernels/tile/launch_order.cuh"

namespace warpfit::attn::cache {

/// One row of a tensor, which is read and written in runs of `Run` columns: one, or an aligned eight.
template <Element Type, int Run>
class Line {
 public:
  WARPFIT_DEVICE Line(const Matrices& tensor, int batch, int head, int row)
      : data_(tile::element_at<Type>(tensor.data, tensor.offset(batch, head, row))),
        stride_(Run == 1 ? tensor.column_stride : 1) {}

  WARPFIT_DEVICE void load(int column, float* to) const {
    if constexpr (Run == 1) {
      *to = tile::load_number<Type>(at(column), 0);
    } else {
      constexpr int chunk_columns = tile::chunk_bytes / bytes_of(Type);
#pragma unroll
      for (int first = 0; first < Run; first += chunk_columns) {
        const auto chunk = ptx::load_global<Words<4>>(at(column + first));
#pragma unroll
        for (int i = 0; i < chunk_columns; ++i) to[first + i] = number_in(chunk, i);
      }
    }
  }

  WARPFIT_DEVICE void store(int column, const float* from) const {
    if constexpr (Run == 1 && bytes_of(Type) == 1) {
      ptx::store_global(at(column), tile::round_to_float8(*from));
    } else if constexpr (Run == 1) {
      ptx::store_global(at(column), static_cast<uint16_t>(tile::pack<Type>(*from, 0.0F)));
    } else {
      constexpr int word_columns = 4 / bytes_of(Type);
      Words<Run / word_columns> run;
#pragma unroll
      for (int i = 0; i < Run; i += word_columns) run.word[i / word_columns] = word_of(from + i);
      ptx::store_global(at(column), run);
    }
  }

 private:
  [[nodiscard]] WARPFIT_DEVICE uint8_t* at(int column) const { return data_ + column * stride_ * bytes_of(Type); }

  static WARPFIT_DEVICE float number_in(const Words<4>& chunk, int i) {
    if constexpr (Type == Element::float32) {
      return ptx::from_bits(chunk.word[i]);
    } else {
      return tile::unpack<Type>(chunk.word[i / 2], i % 2);
    }
  }

  static WARPFIT_DEVICE uint32_t word_of(const float* numbers) {
    if constexpr (Type == Element::float8_e4m3) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) word |= uint32_t{tile::round_to_float8(numbers[i])} << (8 * i);
      return word;
    } else {
      return tile::pack<Type>(numbers[0], numbers[1]);
    }
  }

  uint8_t* data_;
  int64_t stride_;
};

/// The two runs of a line that one thread moves. Where they are rotated, they hold whole pairs.
template <AppendConfig Config>
class Piece {
 public:
  static constexpr int run = Config.run;

  /// The line has `columns`, and `pairs` to rotate.
  WARPFIT_DEVICE Piece(const Line<Config.element, run>& from, int number, int columns, int pairs, bool interleaved)
      : first_pair_(number * run), turns_(first_pair_ < pairs), apart_(turns_ && !interleaved), columns_(columns) {
    starts_[0] = apart_ ? first_pair_ : 2 * first_pair_;
    starts_[1] = starts_[0] + (apart_ ? pairs : run);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (starts_[i] < columns_) from.load(starts_[i], values_ + i * run);
    }
  }

  WARPFIT_DEVICE void turn(const Rotary& rotary, int position) {
    if (!turns_) return;
    float cos[run];
    float sin[run];
    Line<Config.table_element, run>(rotary.cos, 0, 0, position).load(first_pair_, cos);
    Line<Config.table_element, run>(rotary.sin, 0, 0, position).load(first_pair_, sin);
    const auto turn_pairs = [&](int step, int distance) {
#pragma unroll
      for (int i = 0; i < run; ++i) {
        const float real = values_[i * step];
        const float imaginary = values_[i * step + distance];
        values_[i * step] = real * cos[i] - imaginary * sin[i];
        values_[i * step + distance] = imaginary * cos[i] + real * sin[i];
      }
    };
    apart_ ? turn_pairs(1, run) : turn_pairs(2, 1);
  }

  /// FP8 is divided by `descale`.
  template <Element Type>
  WARPFIT_DEVICE void store(const Line<Type, run>& to, float descale = 1.0F) {
    if constexpr (Type == Element::float8_e4m3) {
#pragma unroll
      for (int i = 0; i < 2 * run; ++i) values_[i] /= divisor_for(descale);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (starts_[i] < columns_) to.store(starts_[i], values_ + i * run);
    }
  }

 private:
  int first_pair_;
  bool turns_;
  bool apart_;  // A pair has a column in each run.
  int columns_;
  int starts_[2];
  float values_[2 * run] = {};
};

template <AppendConfig Config>
WARPFIT_DEVICE void append(const AppendArguments& arguments) {
  constexpr bool paged = Config.paged != 0;
  const Shape& shape = arguments.shape;
  const Directory& directory = arguments.directory;
  const Rotary& rotary = arguments.rotary;

  // A sequence's lines are those of q, then those of k and v in turn.
  const int number = ptx::thread_index() & ((1 << arguments.lane_bits) - 1);
  const int index = (ptx::block_index() * (small_kernel_threads >> arguments.lane_bits)) +
                    (ptx::thread_index() >> arguments.lane_bits);
  const int batch = arguments.lines.quotient(index);
  const int line = index - batch * arguments.lines.value;
  const bool is_query = line < arguments.query_lines;
  const bool is_value = !is_query && (line - arguments.query_lines) % 2 == 1;
  const int own_line = is_query ? line : (line - arguments.query_lines) / 2;
  const tile::Divisor& heads = is_query ? arguments.heads : arguments.key_heads;
  const int token = heads.quotient(own_line);
  const int head = own_line - token * heads.value;
  const int columns = is_value ? shape.value_size : shape.head_size;
  const Line<Config.element, Config.run> from(is_query   ? arguments.q
                                              : is_value ? arguments.v
                                                         : arguments.k,
                                              batch, head, token);
  tile::take_turn_in_stream();
  if (index == 0 && number == 0 && arguments.tiles_taken != nullptr) ptx::store_global(arguments.tiles_taken, 0);
  if (batch >= shape.batch) return;

  // The loads that need nothing from the directory go first, so that their latency is spent together with its own.
  Piece<Config> piece(from, number, columns, is_value ? 0 : rotary.pairs, rotary.interleaved);
  const CachedSequence sequence = directory.locate(batch, LoadIndex{});
  if (sequence.fault != Fault::none) return tile::report(arguments.fault, sequence.fault, batch);
  const int slot = sequence.length + token;
  const int page = is_query ? 0 : directory.page_of<paged>(sequence.row, slot, LoadIndex{});
  piece.turn(rotary, sequence.position + token * (is_query ? rotary.query_step : 1));
  if (is_query) {
    piece.template store<Config.element>({arguments.rotated_q, batch, head, token});
  } else if (directory.has_page(page)) {
    const Store& store = is_value ? arguments.values : arguments.keys;
    piece.template store<Config.cache_element>({store.tokens, page, head, directory.place_in_page<paged>(slot)},
                                               load_descale(store, batch, head));
  } else {
    tile::report(arguments.fault, Fault::cache_page, batch);
  }
}

}  // namespace warpfit::attn::cache
