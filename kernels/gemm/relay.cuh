// Takes a reduce-scatter's tiles to their owners, where the consumers have no registers to hold one while it leaves.
// Sent at once, the tiles of a wave would stall the tensor cores for as long as the link takes.
//
// Each consumer puts its rows into the block's own place in the workspace, just as its lanes hold them, and goes on.
// The couriers send them during the next tile. Two named barriers for each consumer pass the place back and forth.
#pragma once

#include "kernels/gemm/gemm.hpp"
#include "kernels/parallel/signals.cuh"
#include "kernels/tile/elements.cuh"
#include "kernels/tile/store.cuh"

namespace warpfit::mm {

template <Config C>
class Relay {
 public:
  /// The rank's own rows need not travel. Either of two blocks may finish a shared tile, and after their last tile
  /// the consumers are free, and faster.
  static WARPFIT_DEVICE bool carries(const Arguments& arguments, const Work& work) {
    return work.shared < 0 && !work.is_last && !arguments.exchange.owns(work.row, C.block_rows);
  }

  /// For each warp of a consumer. `row` is its first within the tile.
  template <typename Result>
  static WARPFIT_DEVICE void put(const HopperArguments& arguments, const Result& result, int consumer, int row) {
    uint8_t* to = place(arguments) + row * row_bytes + tile::fresh_thread_index() % warp_size * tile::chunk_bytes;
    ptx::sync_named(empty + consumer, threads);
    result.for_each_held([&](int row_offset, int piece, const Words<4>& words) {
      ptx::store_global(to + row_offset * row_bytes + piece * piece_bytes, words);
    });
    ptx::arrive_named(full + consumer, threads);
  }

  /// For each courier.
  WARPFIT_DEVICE void send(const HopperArguments& arguments, const Work& work, int courier) {
#pragma unroll
    for (int consumer = 0; consumer < consumers; ++consumer) ptx::arrive_named(empty + consumer, threads);
#pragma unroll 1
    for (int consumer = 0; consumer < consumers; ++consumer) {
      ptx::sync_named(full + consumer, threads);
      const int end = min(arguments.common.out.rows - work.row, (consumer + 1) * consumer_rows);
#pragma unroll 1
      for (int row = consumer * consumer_rows + courier * batch; row < end; row += courier_warps * batch) {
        send_rows(arguments, work, row, end - row);
      }
    }
  }

  WARPFIT_DEVICE void drain() const { throttle_.drain(); }

 private:
  static constexpr int consumers = C.warps() / 4;
  static constexpr int consumer_rows = C.block_rows / consumers;
  static constexpr int row_bytes = C.block_columns * bytes_of(C.out);
  static constexpr int piece_bytes = warp_size * tile::chunk_bytes;  // 32 columns of eight rows.
  static constexpr int batch = 4;                                    // Rows that a courier has in flight.
  static_assert(row_bytes <= piece_bytes);

  static constexpr int empty = 1;
  static constexpr int full = empty + consumers;
  static constexpr int threads = warpgroup_size + courier_warps * warp_size;

  static WARPFIT_DEVICE uint8_t* place(const HopperArguments& arguments) {
    return arguments.relayed + int64_t{ptx::block_index()} * C.block_rows * row_bytes;
  }

  /// Each quad takes one piece of a row, so that the link gets the whole row at once.
  WARPFIT_DEVICE void send_rows(const HopperArguments& arguments, const Work& work, int first, int rows_left) {
    const Output& out = arguments.common.out;
    const parallel::Exchange& exchange = arguments.common.exchange;
    const int lane = tile::lane_index();
    const uint8_t* from = place(arguments) + first / 8 * 8 * row_bytes + lane / 4 * piece_bytes +
                          (first % 8 * 4 + lane % 4) * tile::chunk_bytes;
    Words<4> chunks[batch] = {};
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (8 * lane < C.block_columns) chunks[i] = ptx::load_global<Words<4>>(from + 4 * i * tile::chunk_bytes);
    }
    // The link is shared out among all lanes, also those that have no chunk.
    throttle_.admit(exchange, 1.0F * batch * row_bytes / piece_bytes);
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      tile::transpose_in_quad(chunks[i]);
      if (i < rows_left && 8 * lane < min(out.columns - work.column, C.block_columns)) {
        uint8_t* line = exchange.row_at_owner(work.row + first + i, out.matrix.row_stride * bytes_of(C.out));
        ptx::store_streaming(tile::element_at<C.out>(line, work.column + 8 * lane), chunks[i]);
      }
    }
  }

  parallel::Throttle throttle_;
};

}  // namespace warpfit::mm
