// What becomes of a warp's finished sums, in both families: scales, bias, rounding, and the way to their owner.
//
// `take` frees the accumulator at once, and keeps a 16-bit result in half as many registers. It leaves in pieces of 32
// columns, which a persistent kernel spreads over the next tile's steps. The tensor cores then never wait for a store,
// no shared memory goes to staging, and a link to another GPU sees an even load. Where the next tile's sums leave no
// registers for that, all pieces leave at once.
#pragma once

#include "kernels/gemm/output.cuh"
#include "kernels/gemm/stage.cuh"
#include "kernels/parallel/signals.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/store.cuh"

namespace warpfit::mm {

/// `InWarpgroups` says that the warp's tiles of 16 rows alternate with those of three other warps.
template <Config C, bool InWarpgroups>
class Epilogue {
 public:
  static constexpr bool holds = bytes_of(C.out) == 2;  // Wider results are stored by `take`.
  static constexpr int pieces = holds ? C.warp_columns / 32 : 0;

  /// `row` and `column` are the warp's first. All pieces of the sums before must have been stored.
  WARPFIT_DEVICE void take(const Arguments& arguments, Sums<C>& sums, int row, int column, int split) {
    row += tile::lane_row();
    column_ = column;
    if constexpr (C.collective == Collective::all_gather) poison_ = has_failed(arguments.exchange.group) ? ~0U : 0U;
    row_ = row;
    if constexpr (!relays) find_lines(arguments, row, split);
    if constexpr (!C.integer_out) finish(arguments, sums, row, column);

    if constexpr (!holds) admit(arguments, C.warp_columns / 16);
#pragma unroll
    for (int line = 0; line < lines; ++line) {
#pragma unroll
      for (int pair = 0; pair < C.warp_columns / 8; ++pair) {
        const float low = sums.at(line, 2 * pair);
        const float high = sums.at(line, 2 * pair + 1);
        if constexpr (holds) {
          held_[pair / 4][line].word[pair % 4] = tile::pack<C.out>(low, high);
        } else if (lines_[line] != nullptr) {
          const Words<2> words{{ptx::to_bits(low) | poison_, ptx::to_bits(high) | poison_}};
          store_words<C.out>(arguments.out, lines_[line], column + 8 * pair + tile::lane_column(), words);
        }
      }
    }
  }

  /// Makes the pieces that follow empty.
  WARPFIT_DEVICE void take_nothing() {
#pragma unroll
    for (uint8_t*& line : lines_) line = nullptr;
    remote_lines_ = 0;
  }

  /// Stores the next piece, if sums were ever taken. The others move up, so that a loop needs no index into registers.
  WARPFIT_DEVICE void store_piece(const Arguments& arguments) {
    admit(arguments, 1);
#pragma unroll
    for (int line = 0; line < lines; ++line) {
      const Words<4> chunk = chunk_of(line, 0);
      if (lines_[line] != nullptr) {
        store_words<C.out>(arguments.out, lines_[line], column_ + 4 * tile::lane_column(), chunk);
      }
#pragma unroll
      for (int piece = 1; piece < pieces; ++piece) held_[piece - 1][line] = held_[piece][line];
    }
    column_ += 32;
  }

  /// Stores a whole result, of which no piece has left yet.
  WARPFIT_DEVICE void store_all(const Arguments& arguments) {
    if constexpr (relays) find_lines(arguments, row_, 0);  // Most tiles need none, and registers are short.
    if (C.collective == Collective::reduce_scatter || arguments.out.in_chunks) {
      admit(arguments, pieces);
      const int column = column_ + 4 * tile::lane_column();
#pragma unroll
      for (int line = 0; line < lines; ++line) {
#pragma unroll
        for (int piece = 0; piece < pieces; ++piece) {
          const Words<4> chunk = chunk_of(line, piece);
          if (lines_[line] != nullptr && 32 * piece < arguments.out.columns - column) {
            ptx::store_streaming(tile::element_at<C.out>(lines_[line], column) + 64 * piece, chunk);
          }
        }
      }
    } else {
#pragma unroll 1
      for (int piece = 0; piece < pieces; ++piece) store_piece(arguments);
    }
    if constexpr (C.collective == Collective::reduce_scatter) throttle_.drain();
  }

  /// For a caller that takes the pieces over: visit(rows below the lane's first, piece, the lane's four pairs).
  template <typename Visit>
  WARPFIT_DEVICE void for_each_held(Visit visit) const {
#pragma unroll
    for (int line = 0; line < lines; ++line) {
#pragma unroll
      for (int piece = 0; piece < pieces; ++piece) visit(row_of(line), piece, held_[piece][line]);
    }
  }

 private:
  static constexpr bool relays = InWarpgroups && C.relays();
  static constexpr int lines = Sums<C>::lane_rows;

  static WARPFIT_DEVICE constexpr int row_of(int line) {
    return line / 2 * (InWarpgroups ? 64 : 16) + tile::row_offset(line % 2);
  }

  /// The lane's eight consecutive columns of a piece.
  [[nodiscard]] WARPFIT_DEVICE Words<4> chunk_of(int line, int piece) const {
    Words<4> chunk = held_[piece][line];
    tile::transpose_in_quad(chunk);
#pragma unroll
    for (uint32_t& word : chunk.word) word |= poison_;
    return chunk;
  }

  WARPFIT_DEVICE void find_lines(const Arguments& arguments, int first_row, int split) {
    const Output& out = arguments.out;
    const parallel::Exchange& exchange = arguments.exchange;
    remote_lines_ = 0;
#pragma unroll
    for (int line = 0; line < lines; ++line) {
      const int row = first_row + row_of(line);
      if (row >= out.rows) {
        lines_[line] = nullptr;
      } else if constexpr (C.collective == Collective::reduce_scatter) {
        lines_[line] = exchange.row_at_owner(row, out.matrix.row_stride * bytes_of(C.out));
        remote_lines_ += exchange.shard_rows.quotient(row) == exchange.group.rank ? 0 : 1;
      } else {
        lines_[line] =
            tile::element_at<C.out>(out.matrix.data, split * arguments.split_stride + row * out.matrix.row_stride);
      }
    }
  }

  static WARPFIT_DEVICE void finish(const Arguments& arguments, Sums<C>& sums, int first_row, int first_column) {
    const Output& out = arguments.out;
    const auto scale_at = [](const Vector& scales, int index, int length) {
      return C.scaled && scales.data != nullptr ? number_at<Element::float32>(scales, index, length) : 1.0F;
    };
    float row_scales[lines];
#pragma unroll
    for (int line = 0; line < lines; ++line) {
      row_scales[line] = scale_at(arguments.a_scale, first_row + row_of(line), out.rows);
    }
    // Each lane fetches one column of every 32, and shuffles hand them round.
    float scales[C.warp_columns / warp_size];
    float biases[C.warp_columns / warp_size];
#pragma unroll
    for (int group = 0; group < C.warp_columns / warp_size; ++group) {
      const int column = first_column + group * warp_size + tile::lane_index();
      scales[group] = scale_at(arguments.weight_scale, column, out.columns);
      biases[group] = C.biased ? number_at<C.bias>(out.bias, column, out.columns) : 0.0F;
    }
#pragma unroll
    for (int i = 0; i < Sums<C>::lane_columns; ++i) {
      const int group = tile::column_offset(i) / warp_size;
      const int holder = tile::column_offset(i) % warp_size + tile::lane_column();
      const float column_scale = C.scaled ? ptx::shuffle(scales[group], holder) : 1.0F;
      const float bias = C.biased ? ptx::shuffle(biases[group], holder) : -0.0F;
#pragma unroll
      for (int line = 0; line < lines; ++line) {
        float& sum = sums.at(line, i);
        if constexpr (C.element == Element::int8) sum = static_cast<float>(static_cast<int>(ptx::to_bits(sum)));
        if constexpr (C.scaled) {
          sum = ptx::fma(sum * row_scales[line], column_scale, bias);
        } else if constexpr (C.biased) {
          sum += bias;
        }
      }
    }
  }

  WARPFIT_DEVICE void admit(const Arguments& arguments, int chunks_per_line) {
    if constexpr (C.collective == Collective::reduce_scatter) {
      // Where couriers send most tiles, the link is shared out among their number.
      constexpr float share = relays ? 1.0F * C.warps() / courier_warps : 1.0F;
      if (ptx::any_lane(remote_lines_ != 0))
        throttle_.admit(arguments.exchange, share * (remote_lines_ * chunks_per_line));
    }
  }

  Words<4> held_[holds ? pieces : 1][lines] = {};
  uint8_t* lines_[lines] = {};  // The start of each of the lane's rows; null beyond the last.
  int row_ = 0;                 // The lane's first.
  int column_ = 0;              // Of the next piece.
  uint32_t poison_ = 0;         // All ones, which is NaN in every type, once the rank has failed.
  int remote_lines_ = 0;
  parallel::Throttle throttle_;
};

/// Waits for the kernel ahead. False if this one must end at once: a peer that missed the meeting may still be reading
/// its buffer.
template <Config C>
WARPFIT_DEVICE bool may_start(const Arguments& arguments) {
  // Blocks admitted behind a fused kernel could take the SMs of a rank that shares the GPU.
  tile::take_turn_in_stream<C.collective == Collective::none>();
  return C.collective != Collective::reduce_scatter || !tile::uniform(has_failed(arguments.exchange.group));
}

}  // namespace warpfit::mm
