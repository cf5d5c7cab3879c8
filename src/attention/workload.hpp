// Estimates how long the forward kernel's tiles keep the busiest SM, and cuts tiles into pieces where that is shorter.
#pragma once

#include <cstdint>
#include <optional>

#include "attention/forward_kernels.hpp"
#include "attention/join.hpp"
#include "attention/problem.hpp"

namespace warpfit::attn {

/// What starting costs is counted in the keys that would take as long.
struct TileCosts {
  double score_time = 0.0;
  double keys_to_start_a_block = 0.0;
  double keys_to_start_a_tile = 0.0;
};

/// A problem's tiles on a GPU that works on `slots` at once. Packed sequences count as if all had the mean length.
class Workload {
 public:
  Workload(const Problem& problem, Family family, const ForwardConfig& config, int slots);

  [[nodiscard]] std::int64_t tiles() const { return tiles_; }

  /// In nanoseconds, if the SMs were an H200's. Slower ones gain more from a cut than this says.
  [[nodiscard]] double time(const Cut& cut) const;

  /// The cut into `parts` that takes the least time. It may be of no tile.
  [[nodiscard]] Cut cut_into(int parts) const;
  [[nodiscard]] Cut best_cut() const;

 private:
  [[nodiscard]] double tile_time(double blocks) const;

  ForwardConfig config_;
  int slots_;
  TileCosts costs_;
  std::int64_t tiles_;
  // The key blocks of a tile:
  int fewest_;
  int most_;
  double mean_;
  double skipped_ = 0.0;              // As many as take the time that the band's edges save.
  std::optional<double> dealt_time_;  // Of the busiest SM with no cut, where that is known tile by tile.
};

}  // namespace warpfit::attn
