// Reads the cache's directory on the GPU.
#pragma once

#include "kernels/attention/cache/sequences.hpp"
#include "kernels/features.hpp"
#include "kernels/ptx/launch_order.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/tile/elements.cuh"

namespace warpfit::attn::cache {

struct LoadIndex {
  WARPFIT_DEVICE int operator()(const int* address) const { return ptx::load_global<int>(address); }
};

/// Reads ahead of the kernel's turn in its stream, so the value may be out of date.
struct PeekIndex {
  WARPFIT_DEVICE int operator()(const int* address) const { return ptx::peek(address); }
};

WARPFIT_DEVICE float load_descale(const Store& store, int batch, int key_head) {
  const Matrices& descale = store.descale;
  if (descale.data == nullptr) return 1.0F;
  return tile::load_number<Element::float32>(descale.data, descale.offset(batch, key_head));
}

}  // namespace warpfit::attn::cache
