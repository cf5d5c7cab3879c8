// The kernel that follows one which leaves its sums in parts. It adds them in a fixed order, a thread for
// `Config::width` neighbouring features of a batch of rows.
#pragma once

#include "kernels/aqlm/output.cuh"
#include "kernels/tile/launch_order.cuh"

namespace warpfit::aqlm {

template <Config C>
WARPFIT_DEVICE void finish(const Arguments& arguments) {
  constexpr int parts_in_flight = C.width == 1 ? 16 : 5;
  const Share share(arguments, C.batch_rows);
  const int own_feature = share.first_feature + ptx::thread_index() * C.width;
  const int feature = min(own_feature, share.end_feature - C.width);
  const float* address = partial_sum(arguments, 0, share.first_row, feature);
  const int64_t row_stride = arguments.layer.out_features;
  // The kernel ahead admitted this one when it had its own turn, so all but its sums may be read already.
  OutputFeature<C> outputs[C.width];
#pragma unroll
  for (int i = 0; i < C.width; ++i) outputs[i] = OutputFeature<C>(arguments, feature + i);
  tile::take_turn_in_stream();

  float sums[C.batch_rows][C.width] = {};
#pragma unroll 1
  for (int left = arguments.partials; left > 0; left -= parts_in_flight) {
    Words<C.width> parts[parts_in_flight][C.batch_rows] = {};
#pragma unroll
    for (int i = 0; i < parts_in_flight; ++i, address += arguments.rows * row_stride) {
#pragma unroll
      for (int row = 0; row < C.batch_rows; ++row) {
        if (i < left && row < share.rows) parts[i][row] = ptx::load_global<Words<C.width>>(address + row * row_stride);
      }
    }
#pragma unroll
    for (const auto& part : parts) {
#pragma unroll
      for (int i = 0; i < C.batch_rows * C.width; ++i) {
        sums[i / C.width][i % C.width] += ptx::from_bits(part[i / C.width].word[i % C.width]);
      }
    }
  }

#pragma unroll
  for (int row = 0; row < C.batch_rows; ++row) {
    if (feature != own_feature || row >= share.rows) return;
    if constexpr (C.width == 1) {
      outputs[0].store(arguments.out, share.first_row + row, feature, sums[row][0]);
    } else {
      Words<C.width / 2> pairs;
#pragma unroll
      for (int i = 0; i < C.width; i += 2) {
        pairs.word[i / 2] =
            tile::pack<C.element>(outputs[i].value(sums[row][i]), outputs[i + 1].value(sums[row][i + 1]));
      }
      ptx::store_global(address_of<C.element>(arguments.out, share.first_row + row, feature), pairs);
    }
  }
}

}  // namespace warpfit::aqlm
