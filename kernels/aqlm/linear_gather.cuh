// Dozens or hundreds of rows, for one codebook that shared memory cannot hold. Each entry is read from L2 once for a
// batch of rows, and the rate at which L2 serves them is the limit.
//
// It is a product of tiles, whose left operand is gathered: cp.async copies each chunk of an entry from the codebook to
// its place in a tile of the weights. A block owns a range of features, a batch of rows and a strip of columns, and
// walks along the strip through a ring of stages, with one barrier for each. The scales are applied to the sums.
#pragma once

#include "kernels/aqlm/entries.cuh"
#include "kernels/aqlm/output.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/warp_mma.cuh"
#include "kernels/tile/warpgroup_mma.cuh"

namespace warpfit::aqlm {
namespace gather {

/// Fills the stages, with all the threads of the block. What lies beyond the range, the rows or the columns is zero.
template <Config C>
class Stages {
 public:
  using Weights = tile::SharedTile<tile_features(C), step_bytes>;
  using Input = tile::SharedTile<C.batch_rows, step_bytes>;

  static WARPFIT_DEVICE Weights weights(int stage) { return {ptx::shared_base() + stage * stage_bytes(C)}; }
  static WARPFIT_DEVICE Input input(int stage) { return {weights(stage).base + Weights::bytes}; }

  WARPFIT_DEVICE Stages(const Arguments& arguments, const Share& share, int first_column, int end_column)
      : arguments_(arguments),
        features_(share.end_feature - share.first_feature - own_row()),
        rows_(share.rows - own_row()),
        column_(first_column + own_chunk() * chunk_elements),
        end_column_(end_column),
        codes_(row_of_codes<C>(arguments.layer, share.first_feature + own_row())),
        input_(address_of<C.element>(arguments.input, share.first_row + own_row(), 0)) {
    load_codes();
  }

  /// Starts the copies of the next step, as one group.
  WARPFIT_DEVICE void fill(int stage) {
    const bool inside = column_ < end_column_;
    const auto* book = static_cast<const Words<4>*>(arguments_.layer.codebooks.data);
    const uint32_t chunk = static_cast<uint32_t>(column_) / chunk_elements % C.entry_chunks();
    const uint8_t* from = input_ + 2 * int64_t{column_};
    uint32_t sources[weight_passes];
#pragma unroll
    for (int i = 0; i < weight_passes; ++i) sources[i] = (next_[i] & C.scheme.code_mask()) * C.entry_chunks() + chunk;
    column_ += step_columns;
    load_codes();
    // Loads end in order, so codes that the assembler moved behind the copies would make the next step wait for those.
    ptx::sync_warp();

    const auto to_input = input(stage).cursor(own_row(), own_chunk());
#pragma unroll
    for (int row = 0; row < C.batch_rows; row += pass_rows) {
      if (C.batch_rows % pass_rows != 0 && row + own_row() >= C.batch_rows) continue;
      ptx::copy_async(to_input.step(row, 0), from + 2 * row * arguments_.input.row_stride, inside && row < rows_);
    }
    const auto to_weights = weights(stage).cursor(own_row(), own_chunk());
#pragma unroll
    for (int i = 0; i < weight_passes; ++i) {
      ptx::copy_async(to_weights.step(i * pass_rows, 0), book + sources[i], inside && i * pass_rows < features_);
    }
    ptx::commit_copies();
  }

 private:
  static constexpr int pass_rows = C.warps * warp_size / line_chunks;
  static constexpr int weight_passes = Weights::rows / pass_rows;

  static WARPFIT_DEVICE int own_row() { return ptx::thread_index() / uint32_t{line_chunks}; }
  static WARPFIT_DEVICE int own_chunk() { return ptx::thread_index() & (line_chunks - 1); }

  WARPFIT_DEVICE void load_codes() {
    constexpr int code_bytes = C.scheme.code_bytes();
    const uint8_t* first = codes_ + static_cast<uint32_t>(column_) / C.scheme.in_group * code_bytes;
    const int64_t stride = pass_rows * arguments_.layer.codes.row_stride * code_bytes;
#pragma unroll
    for (int i = 0; i < weight_passes; ++i) {
      if (column_ < end_column_ && i * pass_rows < features_)
        next_[i] = tile::load_bits<code_bytes>(first + i * stride);
    }
  }

  const Arguments& arguments_;
  int features_;  // From this thread's first to the end of the range.
  int rows_;      // The same of the input.
  int column_;    // Of this thread's chunks in the next step.
  int end_column_;
  const uint8_t* codes_;  // The starts of this thread's first rows.
  const uint8_t* input_;
  uint32_t next_[weight_passes] = {};
};

template <Config C>
using Sums = tile::Accumulator<C.row_tiles, C.batch_rows>;

template <Config C>
WARPFIT_DEVICE void store(const Arguments& arguments, const Share& share, int first_feature, Sums<C>& sums) {
  const bool is_whole = arguments.division.parts == 1;
#pragma unroll
  for (int i = 0; i < sums.lane_rows; ++i) {
    const int feature = first_feature + tile::lane_row() + tile::row_offset(i);
    if (feature >= share.end_feature) continue;
    const OutputFeature<C> output = is_whole ? OutputFeature<C>(arguments, feature) : OutputFeature<C>();
    sums.for_each_in(i, [&](float sum, int column) {
      const int row = tile::lane_column() + tile::column_offset(column);
      if (row >= share.rows) return;
      if (is_whole) {
        output.store(arguments.out, share.first_row + row, feature, sum);
      } else {
        ptx::store_global(partial_sum(arguments, share.part, share.first_row + row, feature), sum);
      }
    });
  }
}

}  // namespace gather

template <Config C>
WARPFIT_DEVICE void linear_gather(const Arguments& arguments) {
  using namespace gather;
  constexpr bool on_warpgroups = target_has<Feature::warpgroup_mma> && C.row_tiles == 1;
  const Share share(arguments, C.batch_rows);
  const int strip_columns = round_up(ceil_div(arguments.layer.in_features, arguments.division.parts), step_columns);
  const int first_column = share.part * strip_columns;
  const int end_column = min(first_column + strip_columns, arguments.layer.in_features);
  const int warp = tile::warp_index();

  Entries<C>::prefetch(arguments.layer.codebooks);
  tile::take_turn_in_stream();
  Stages<C> stages(arguments, share, first_column, end_column);
#pragma unroll 1
  for (int stage = 0; stage < C.stages - 1; ++stage) stages.fill(stage);

  Sums<C> sums;
  sums.clear();
  int stage = 0;
  int spent = C.stages - 1;
  int column = first_column;
#pragma unroll 1
  do {
    ptx::wait_copies<C.stages - 2>();
    if constexpr (on_warpgroups) ptx::fence_async_proxy();
    ptx::sync_block();
    if constexpr (on_warpgroups) {
      tile::start_product<C.element, tile::Sum::along_rows>(
          tile::Sums::add, sums, stages.weights(stage).from_row(warp / 4 * 64), stages.input(stage));
      stages.fill(spent);
      tile::finish_product<0>(sums);
    } else {
      stages.fill(spent);
      const tile::SharedOperand weights(stages.weights(stage).from_row(16 * C.row_tiles * warp));
      tile::multiply_add<C.element, tile::Sum::along_rows>(sums, weights, stages.input(stage));
    }
    spent = stage;
    stage = stage + 1 == C.stages ? 0 : stage + 1;
    column += step_columns;
  } while (column < end_column);
  ptx::wait_copies<0>();
  store<C>(arguments, share, share.first_feature + 16 * C.row_tiles * warp, sums);
}

}  // namespace warpfit::aqlm
