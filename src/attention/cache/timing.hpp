// Estimates, in nanoseconds, that choose between the kernels on a KV cache and among their tilings.
//
// They were fitted on an H200 with heads of 128. The host does not know the lengths, so they take every sequence to be
// as long as it can be. Shorter ones would only add to the lead of whichever choice is cheaper to start and end.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/cache/kernels.hpp"

namespace warpfit::attn::cache {

/// The most keys that the queries of one sequence can see.
inline std::int64_t most_keys_seen(const Problem& problem) {
  const Reach& reach = problem.scoring.reach;
  return std::min<std::int64_t>(problem.shape.keys, std::int64_t{reach.left} + reach.right + problem.shape.queries);
}

class Timing {
 public:
  Timing(const Problem& problem, int sm_count)
      : shape_(problem.shape),
        sm_count_(sm_count),
        width_((shape_.head_size + shape_.value_size) / 256.0),
        keys_(static_cast<double>(most_keys_seen(problem))),
        sm_keys_(keys_ * shape_.batch * shape_.key_heads / sm_count),
        memory_(7.7 * bytes_of(problem.cache_element) * sm_keys_) {}

  /// Taller blocks read a key for more rows, but leave more records to write and to merge.
  [[nodiscard]] double of_attending(int block_rows) const {
    const double steps = ceil_div(packed_rows(shape_), block_rows) * sm_keys_ * (8.0 + block_rows / 8.0);
    return 5500.0 + width_ * (230.0 * block_rows + std::max(steps, memory_));
  }

  /// Twice as fast for each score, but it neither packs the heads of a group nor splits keys.
  [[nodiscard]] double of_prefill(std::int64_t tiles, int block_queries) const {
    const auto rounds = static_cast<double>(ceil_div<std::int64_t>(tiles, sm_count_));
    const int busy_rows = std::min(round_up(shape_.queries, 64), block_queries);
    return 5000.0 + width_ * std::max(rounds * keys_ * (block_queries / 20.0 + busy_rows / 32.0), memory_);
  }

 private:
  Shape shape_;
  int sm_count_;
  double width_;
  double keys_;     // Of a sequence.
  double sm_keys_;  // Of all sequences and key heads, for each SM.
  double memory_;   // What reading them takes.
};

}  // namespace warpfit::attn::cache
