// Joins what several parts of the keys gave one row. A block does so for its warps, and a second kernel for the blocks.
#pragma once

#include "kernels/attention/cache/arguments.hpp"
#include "kernels/attention/running_merge.hpp"
#include "kernels/attention/scores.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/tile/elements.cuh"
#include "kernels/tile/launch_order.cuh"

namespace warpfit::attn::cache {

/// Four adjacent columns of a row, over the parts added so far.
using Merged = RunningMerge<DeviceMath, 4>;

/// The same columns of one record. By default, that of a part without keys.
struct RecordSlice {
  Words<4> columns{};
  float lse = -infinity;

  WARPFIT_DEVICE void add_to(Merged& merged) const {
    const auto column = [&](int i) { return ptx::from_bits(columns.word[i]); };
    merged.add(lse, {column(0), column(1), column(2), column(3)});
  }
};

WARPFIT_DEVICE Merged from_lane_xor(const Merged& own, int lanes) {
  Merged other{ptx::shuffle_xor(own.reference, lanes), ptx::shuffle_xor(own.sum, lanes)};
#pragma unroll
  for (int i = 0; i < 4; ++i) other.values[i] = ptx::shuffle_xor(own.values[i], lanes);
  return other;
}

/// Four adjacent columns of one query and head.
struct Place {
  int query;
  int head;
  int column;
};

/// Ends a row that has all its parts. Only here does its sink count.
template <Element Type>
WARPFIT_DEVICE void store_result(const Results& results, const Shape& shape, const Scoring& scoring, int batch,
                                 const Place& place, const Merged& merged) {
  const RowResult result = merged.finish(load_sink<Type>(scoring, place.head));
  const auto pair = [&](int i) {
    return tile::pack<Type>(merged.values[i] * result.factor, merged.values[i + 1] * result.factor);
  };
  const Matrices& out = results.out;
  const int64_t row = out.offset(batch, place.head, place.query);
  uint8_t* first = tile::element_at<Type>(out.data, row + place.column * out.column_stride);
  const Words<2> pairs{{pair(0), pair(2)}};
  if (out.column_stride == 1 && place.column + 4 <= shape.value_size && reinterpret_cast<uint64_t>(first) % 8 == 0) {
    ptx::store_global(first, pairs);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto bits = static_cast<uint16_t>(pairs.word[i / 2] >> (i % 2 * 16));
      if (place.column + i < shape.value_size) ptx::store_global(first + 2 * i * out.column_stride, bits);
    }
  }
  if (place.column == 0 && results.lse.data != nullptr) {
    const int64_t index = results.lse.offset(batch, place.head, place.query);
    ptx::store_global(tile::element_at<Element::float32>(results.lse.data, index), result.lse);
  }
}

WARPFIT_DEVICE void store_record(const Results& results, const Shape& shape, int record_place, const Place& place,
                                 const Merged& merged) {
  const RowResult result = merged.finish();
  uint8_t* record = results.record(shape, record_place, place.query, place.head);
  Words<4> columns;
#pragma unroll
  for (int i = 0; i < 4; ++i) columns.word[i] = ptx::to_bits(merged.values[i] * result.factor);
  ptx::store_global(record + 4 * place.column, columns);
  if (place.column == 0) ptx::store_global(record + 4 * results.columns, result.lse);
}

/// The second kernel. It is all latency, so the parts of a row are spread over lanes and loaded several at a time.
template <MergeConfig Config>
WARPFIT_DEVICE void merge(const MergeArguments& arguments) {
  constexpr int batched = 4;
  const Shape& shape = arguments.shape;
  const Results& results = arguments.results;
  const int thread = ptx::block_index() * small_kernel_threads + ptx::thread_index();
  const int own_part = thread & (arguments.part_lanes - 1);
  const int quad = thread / arguments.part_lanes;
  const int row = quad / (results.columns / 4);
  const int token = row / shape.heads;
  const int batch = token / shape.queries;
  const Place place{token % shape.queries, row % shape.heads, quad % (results.columns / 4) * 4};

  const uint8_t* first_record = results.record(shape, 0, place.query, place.head);
  const int64_t place_bytes = results.record(shape, 1, 0, 0) - results.records;

  tile::take_turn_in_stream();
  const Parts parts = batch < shape.batch ? ptx::load_global<Parts>(results.parts + batch) : Parts{0, 1};
  const int count = parts.count > 1 && place.column < shape.value_size ? parts.count : 0;
  if (!ptx::any_lane(count > 0)) return;

  Merged merged;
#pragma unroll 1
  for (int first = own_part; first < count; first += batched * arguments.part_lanes) {
    RecordSlice loaded[batched];
#pragma unroll
    for (int i = 0; i < batched; ++i) {
      const int part = min(first + i * arguments.part_lanes, count - 1);
      const uint8_t* record = first_record + parts.place_of(part) * place_bytes;
      loaded[i] = {ptx::load_global<Words<4>>(record + 4 * place.column),
                   ptx::load_global<float>(record + 4 * results.columns)};
    }
#pragma unroll
    for (int i = 0; i < batched; ++i) {
      if (first + i * arguments.part_lanes < count) loaded[i].add_to(merged);
    }
  }
#pragma unroll 1
  for (int lanes = 1; lanes < arguments.part_lanes; lanes *= 2) merged.add(from_lane_xor(merged, lanes));
  if (count > 0 && own_part == 0) store_result<Config.element>(results, shape, arguments.scoring, batch, place, merged);
}

}  // namespace warpfit::attn::cache
