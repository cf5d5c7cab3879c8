// The Hopper GEMM, with a weight that its idle warps decode while it runs. It is for one codebook that shared memory
// cannot hold, whose lookups wait for L2 and leave the tensor cores free.
//
// `dequantize` has written the features that the first tiles need. The warps take the others one at a time, in the
// order of their use, and count each towards its column of tiles. Since any warp takes any feature, the blocks need
// not all be resident.
#pragma once

#include "kernels/aqlm/entries.cuh"
#include "kernels/aqlm/output.cuh"
#include "kernels/aqlm/supplier.hpp"
#include "kernels/gemm/hopper.cuh"
#include "kernels/ptx/reduce.cuh"

namespace warpfit::aqlm {

template <Config C, int TileFeatures>
class Supplier {
 public:
  WARPFIT_DEVICE explicit Supplier(const Supply& supply) : supply_(supply) {}

  WARPFIT_DEVICE void work() const {
    const bool leads = tile::lane_index() == 0;
    while (true) {
      const int feature = supply_.first_feature + ptx::shuffle(leads ? ptx::atomic_add(supply_.counters, 1) : 0, 0);
      if (feature >= supply_.layer.out_features) return;
      write(feature);
      ptx::sync_warp();
      if (leads) ptx::raise_counter(counter(feature));
    }
  }

  WARPFIT_DEVICE void await(int first) const {
    const int late = min(first + TileFeatures, supply_.layer.out_features) - max(first, supply_.first_feature);
    if (late <= 0) return;
    while (ptx::any_lane(ptx::acquire_counter(counter(first)) < late)) ptx::pause();
    ptx::fence_async_global();
  }

 private:
  static constexpr int in_flight = 4;                   // As many chunks as the registers hold.
  static constexpr uint32_t minus_zeros = 0x80008000U;  // Adding them changes no product.
  static constexpr int code_bytes = C.scheme.code_bytes();
  static constexpr int pass_code_bytes = warp_size / C.entry_chunks() * code_bytes;
  static_assert(warp_size % C.entry_chunks() == 0);

  [[nodiscard]] WARPFIT_DEVICE int* counter(int feature) const {
    return supply_.counters + Supply::first_tile_counter + feature / TileFeatures;
  }

  /// The lanes take neighbouring chunks, and load their next codes along with the entries.
  WARPFIT_DEVICE void write(int feature) const {
    const Layer& layer = supply_.layer;
    const int lane = tile::lane_index();
    const auto* book = static_cast<const Words<4>*>(layer.codebooks.data) + lane % C.entry_chunks();
    const uint32_t scale = load_or<C.element>(1.0F, layer.scales, feature);
    const uint8_t* from = row_of_codes<C>(layer, feature) + lane / C.entry_chunks() * code_bytes;
    uint8_t* to = address_of<C.element>(supply_.out, feature, lane * chunk_elements);
    uint32_t codes[in_flight] = {};
    const auto load_codes = [&](int left) {
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        if (i * warp_size < left) codes[i] = tile::load_bits<code_bytes>(from + i * pass_code_bytes);
      }
      from += in_flight * pass_code_bytes;
    };
    int left = layer.in_features / chunk_elements - lane;  // The chunks from this lane's next to the row's end.
    load_codes(left);
#pragma unroll 1
    for (; left > 0; left -= in_flight * warp_size, to += in_flight * warp_size * tile::chunk_bytes) {
      Words<4> chunks[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        chunks[i] = ptx::load_global<Words<4>>(book + (codes[i] & C.scheme.code_mask()) * C.entry_chunks());
      }
      load_codes(left - in_flight * warp_size);
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
#pragma unroll
        for (uint32_t& pair : chunks[i].word) pair = ptx::fma_pairs<C.element>(pair, scale * 0x10001U, minus_zeros);
        if (i * warp_size < left) ptx::store_global(to + i * warp_size * tile::chunk_bytes, chunks[i]);
      }
    }
  }

  const Supply& supply_;
};

template <SuppliedConfig C>
WARPFIT_DEVICE void linear_supplied(const SuppliedArguments& arguments) {
  constexpr Config decoding{.element = C.product.element, .scheme = C.scheme};
  mm::multiply_hopper<C.product>(arguments.product, Supplier<decoding, C.product.block_columns>(arguments.supply));
}

}  // namespace warpfit::aqlm
