// Estimates, in nanoseconds, that choose between the kernels on a KV cache and among their tilings.
//
// They were fitted on an H200 with heads of 128. The host does not know the lengths, so they take every sequence to be
// as long as it can be. Shorter ones would only add to the lead of whichever choice is cheaper to start and end.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/cache/kernels.hpp"
#include "attention/tiling.hpp"

namespace warpfit::attn::cache {

/// The most keys that the queries of one sequence can see.
inline std::int64_t most_keys_seen(const Problem& problem) {
  return attn::most_keys_seen(problem.shape, problem.scoring.reach, problem.shape.queries);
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

/// The steps of the attending kernel in one tiling. These figures were fitted with heads of 64 to 256, to batches of
/// equal and of very unequal lengths.
class StepTiming {
 public:
  StepTiming(const Problem& problem, const AttendConfig& config, int sm_count)
      : steps_(static_cast<double>(ceil_div<std::int64_t>(most_keys_seen(problem), config.block_keys()))),
        sm_blocks_(1.0 * problem.shape.batch * static_cast<double>(Grid(problem.shape, config).share_blocks) /
                   sm_count),
        lone_step_(400.0 + 0.094 * config.warp_keys * config.row_tiles * (config.head_size + config.value_size)),
        step_(std::max(0.03 * config.step_bytes(config.head_size + config.value_size), lone_step_ / 2)) {}

  [[nodiscard]] double steps() const { return steps_; }

  /// The blocks that undivided sequences would give each SM.
  [[nodiscard]] double sm_blocks() const { return sm_blocks_; }

  /// An SM that has more blocks than the others gets a little more than its share of the memory's speed. Where half of
  /// the SMs are idle, it also gets its neighbour's.
  [[nodiscard]] double of_whole(int resident_blocks) const {
    const double busiest = sm_blocks_ <= 0.5 ? 0.0 : 0.75 * std::ceil(sm_blocks_);
    return steps_ *
           std::max(std::ceil(sm_blocks_ / resident_blocks) * lone_step_, std::max(sm_blocks_, busiest) * step_);
  }

  /// Shares end together, but start more parts, and another kernel merges those.
  [[nodiscard]] double of_shares() const { return sm_blocks_ * (steps_ * step_ + 130.0) + 2250.0 + 2 * lone_step_; }

 private:
  double steps_;  // Of a sequence.
  double sm_blocks_;
  double lone_step_;  // Of a block that need not wait for memory.
  double step_;       // Of an SM while all are busy.
};

}  // namespace warpfit::attn::cache
