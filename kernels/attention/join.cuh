// Joins the pieces of the tiles that were cut. Each thread takes a few columns of one row through all the pieces.
#pragma once

#include "kernels/attention/merge.cuh"
#include "kernels/attention/pieces.hpp"
#include "kernels/attention/scores.cuh"
#include "kernels/tile/launch_order.cuh"

namespace warpfit::attn {

template <JoinConfig Config>
WARPFIT_DEVICE void join_pieces(const JoinArguments& arguments) {
  constexpr int row_threads = Config.value_size / join_columns;
  constexpr int loads_in_flight = 4;
  const Pieces& pieces = arguments.pieces;
  const int cut_tile = ptx::block_index() / Config.tile_blocks();
  const int thread = ptx::block_index() % Config.tile_blocks() * join_threads + ptx::thread_index();
  const int row = thread / row_threads;
  const int column = thread % row_threads * join_columns;
  const WorkTile work = arguments.schedule.at(pieces.first_tile + cut_tile);
  const int query = work.block * Config.block_queries - arguments.lead + row;
  tile::take_turn_in_stream();
  if (row >= Config.block_queries || query < 0 || query >= arguments.shape.queries ||
      column >= arguments.shape.value_size) {
    return;
  }

  const int parts = pieces.parts.value;
  RunningMerge<DeviceMath, join_columns> joined;
  for (int first = 0; first < parts; first += loads_in_flight) {
    RowWeights weights[loads_in_flight];
    float values[loads_in_flight][join_columns];
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      const int piece = cut_tile * parts + min(first + i, parts - 1);
      weights[i] = ptx::load_global<RowWeights>(pieces.weights + piece * Config.block_queries + row);
      load_unit<Config.element>(pieces.out.data, pieces.out.offset(piece, 0, row) + column, values[i]);
    }
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      if (first + i < parts) joined.add_mean(weights[i].reference, weights[i].sum, values[i]);
    }
  }

  const RowResult result = joined.finish(load_sink<Config.element>(arguments.scoring, work.head));
  const float factor = result.factor * arguments.scoring.dropout.scale;
  const Matrices& out = arguments.out;
  const int64_t place = out.offset(work.batch, work.head, query) + column * out.column_stride;
  if constexpr (Config.in_chunks) {
    store_unit<Config.element>(out.data, place, joined.values, factor);
  } else {
#pragma unroll
    for (int i = 0; i < join_columns; ++i) {
      const float value[1] = {joined.values[i]};
      if (column + i < arguments.shape.value_size) {
        store_unit<Config.element>(out.data, place + i * out.column_stride, value, factor);
      }
    }
  }
  if (const Matrices& lse = arguments.lse; column == 0 && lse.data != nullptr) {
    ptx::store_global(tile::element_at<Element::float32>(lse.data, lse.offset(work.batch, work.head, query)),
                      result.lse);
  }
}

}  // namespace warpfit::attn
