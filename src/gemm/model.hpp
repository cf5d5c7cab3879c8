// A model of how long a product takes. It counts an SM's clocks, and only ranks tilings, so rough figures serve.
#pragma once

#include <cstdint>

#include "gemm/kernels.hpp"

namespace warpfit::mm {

/// One way to run the product.
struct Candidate {
  Config config;
  bool is_hopper = false;
  int threads = 0;
  int shared_bytes = 0;
  int resident = 1;             // Blocks on an SM.
  bool splits_sectors = false;  // Rows of an operand start in the middle of the 32 bytes that L2 hands out.
  int splits = 1;
  double clocks = 0.0;
};

/// `clusters` run at once. Only the Hopper family shares, and only tiles that are not split.
Sharing share_last_wave(const Problem& problem, const Config& config, std::int64_t clusters);

/// The same for any candidate, on `sms` SMs.
Sharing sharing_of(const Problem& problem, const Candidate& candidate, int sms);

double estimate_clocks(const Problem& problem, const Candidate& candidate, int sms);

}  // namespace warpfit::mm
