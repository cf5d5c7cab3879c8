// The two kernels for any scheme and any strides: one writes the dense matrix, the other multiplies by it in passing.
//
// A warp takes one row of the weight matrix at a time and walks along it. Its lanes decode neighbouring pieces, of
// `Config::width` weights each, into float32.
#pragma once

#include "kernels/aqlm/entries.cuh"
#include "kernels/aqlm/output.cuh"
#include "kernels/tile/launch_order.cuh"

namespace warpfit::aqlm {

template <Config C>
struct Piece {
  float values[C.width];

  WARPFIT_DEVICE void add(const Words<4>& chunk) {
#pragma unroll
    for (int i = 0; i < C.width; ++i) values[i] += tile::unpack<C.element>(chunk.word[i / 2], i % 2);
  }

  static WARPFIT_DEVICE Words<4> load(const void* address) {
    if constexpr (C.width == 1) {
      return {{tile::load_bits<2>(address)}};
    } else {
      return ptx::load_global<Words<4>>(address);
    }
  }

  WARPFIT_DEVICE void store_scaled(void* address, float scale) const {
    if constexpr (C.width == 1) {
      ptx::store_global(address, static_cast<uint16_t>(tile::pack<C.element>(values[0] * scale, 0.0F)));
    } else {
      Words<4> chunk;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        chunk.word[i] = tile::pack<C.element>(values[2 * i] * scale, values[2 * i + 1] * scale);
      ptx::store_global(address, chunk);
    }
  }
};

/// Calls visit(piece, column) on this lane's pieces of a row of the weight matrix, which lack their scale.
template <Config C, typename Visit>
WARPFIT_DEVICE void decode_row(const Layer& layer, const Entries<C>& entries, int feature, Visit visit) {
  constexpr Scheme scheme = C.scheme;
  constexpr int in_flight = 4;
  constexpr int step = warp_size * C.width;
  const uint8_t* row = row_of_codes<C>(layer, feature);
  const int entry_row = feature % scheme.out_group;

  for (int first = tile::lane_index() * C.width; first < layer.in_features; first += in_flight * step) {
    // Past the row's end a lane decodes the last piece again, so that no branch stands between the loads.
    const auto column = [&](int i) {
      return static_cast<uint32_t>(min(first + i * step, layer.in_features - C.width));
    };
    Piece<C> pieces[in_flight] = {};
#pragma unroll 2
    for (int turn = 0; turn < scheme.codebooks; ++turn) {
      uint32_t codes[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const int64_t at =
            column(i) / scheme.in_group * layer.codes.group_stride + entries.book(turn) * layer.codes.codebook_stride;
        codes[i] = tile::load_bits<scheme.code_bytes()>(row + at * scheme.code_bytes());
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const auto entry_column = static_cast<int>(column(i) % scheme.in_group);
        if constexpr (C.width == 1) {
          const Codebooks& books = layer.codebooks;
          const int64_t at = turn * books.codebook_stride + code_in<C>(codes + i, 0).value() * books.entry_stride +
                             entry_row * books.row_stride + entry_column * books.column_stride;
          pieces[i].add(Piece<C>::load(tile::element_at<C.element>(books.data, at)));
        } else {
          pieces[i].add(entries.chunk(turn, code_in<C>(codes + i, 0),
                                      (entry_row * scheme.in_group + entry_column) / chunk_elements));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (first + i * step < layer.in_features) visit(pieces[i], first + i * step);
    }
  }
}

template <Config C>
WARPFIT_DEVICE void dequantize(const Arguments& arguments) {
  const Layer& layer = arguments.layer;
  const Share share(arguments, 1);
  tile::take_turn_in_stream();
  for (int i = ptx::thread_index(); ptx::block_index() == 0 && i < arguments.counter_count; i += C.warps * warp_size) {
    ptx::store_global(arguments.counters + i, 0);
  }
  const Entries<C> entries(layer.codebooks, 0);
  entries.wait();
  for (int feature = share.first_feature + tile::warp_index(); feature < share.end_feature; feature += C.warps) {
    const uint32_t scale = load_or<C.element>(1.0F, layer.scales, feature / C.scheme.out_group);
    decode_row(layer, entries, feature, [&](const Piece<C>& weights, int column) {
      weights.store_scaled(address_of<C.element>(arguments.out, feature, column), tile::unpack<C.element>(scale, 0));
    });
  }
}

template <Config C>
WARPFIT_DEVICE void linear_general(const Arguments& arguments) {
  const Share share(arguments, C.batch_rows);
  const Entries<C> entries(arguments.layer.codebooks, 0);
  entries.wait();
  for (int feature = share.first_feature + tile::warp_index(); feature < share.end_feature; feature += C.warps) {
    const OutputFeature<C> output(arguments, feature);
    float sums[C.batch_rows] = {};
    decode_row(arguments.layer, entries, feature, [&](const Piece<C>& weights, int column) {
#pragma unroll
      for (int row = 0; row < C.batch_rows; ++row) {
        if (row >= share.rows) continue;
        const Words<4> input = Piece<C>::load(address_of<C.element>(arguments.input, share.first_row + row, column));
#pragma unroll
        for (int i = 0; i < C.width; ++i) {
          sums[row] = ptx::fma(weights.values[i], tile::unpack<C.element>(input.word[i / 2], i % 2), sums[row]);
        }
      }
    });
#pragma unroll
    for (int row = 0; row < C.batch_rows; ++row) {
#pragma unroll
      for (int lanes = 1; lanes < warp_size; lanes *= 2) sums[row] += ptx::shuffle_xor(sums[row], lanes);
      if (tile::lane_index() == 0 && row < share.rows)
        output.store(arguments.out, share.first_row + row, feature, sums[row]);
    }
  }
}

}  // namespace warpfit::aqlm
