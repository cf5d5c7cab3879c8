// The configuration and arguments of the kernel in supplier.cuh.
#pragma once

#include "kernels/aqlm/layer.hpp"
#include "kernels/gemm/gemm.hpp"

namespace warpfit::aqlm {

using mm::Collective;  // The text of the product's configuration names it.

struct SuppliedConfig {
  mm::Config product;
  Scheme scheme;
};

/// The rows of the dense matrix that are still to be written when the product starts.
struct Supply {
  /// The counters of tiles do not share a cache line with that of the features taken.
  static constexpr int first_tile_counter = 32;

  Layer layer;
  Matrix out;
  int first_feature;
  /// Zeros at the start. The first counts the features taken, and those of the tiles the features written.
  int* counters;
};

struct SuppliedArguments {
  mm::HopperArguments product;
  Supply supply;
};

}  // namespace warpfit::aqlm
