#include "attention/workload.hpp"

#include <algorithm>
#include <cmath>

#include "attention/tile_order.hpp"

namespace warpfit::attn {
namespace {

// These fit the times of 900 random problems on an H200 to about 3%.
constexpr double column_time = 2.42e-4;  // Of one score, for each column of q and of v.
constexpr double time_to_join = 4500.0;  // On the high side, since a cut that gains little often loses.
constexpr double time_per_joined_element = 2.4e-4;

/// Bounds the workspace. Finer pieces would even out little more.
constexpr int most_pieces_per_slot = 4;
constexpr int few_rounds = 4;

/// A softmax takes as long as the products of some number of columns, which falls as more consumers cover it. The
/// slower of the two sets the pace, and both where they are close.
TileCosts hopper_costs(const ForwardConfig& config) {
  constexpr double scores_to_start_a_block = 2250.0;
  const auto fourth_power = [](double x) { return x * x * x * x; };
  const double products = config.head_size + config.value_size;
  const double softmax = config.warps == 8 ? 217.0 : 185.0;
  return {.score_time = column_time * std::sqrt(std::sqrt(fourth_power(products) + fourth_power(softmax))),
          .keys_to_start_a_block = scores_to_start_a_block / config.block_queries(),
          .keys_to_start_a_tile = config.warps == 8 ? 190.0 : 140.0};
}

/// Hopper's 8-bit kernel quantizes a tile's queries, and overlaps no tile with the next. Nor does a consumer overlap
/// its softmax with its own products, so two leave the tensor cores idle for longer than three.
TileCosts coded_costs(const ForwardConfig& config) {
  const double columns = config.head_size + config.value_size;
  const double uncovered = config.warps == 8 ? 102.0 : 0.0;
  return {.score_time = column_time * (uncovered + (config.staged() ? 0.47 * columns + 87 : 0.706 * columns + 98)),
          .keys_to_start_a_tile = config.staged() ? 340.0 : 205.0};
}

/// These follow from the rates of instructions: mma.sync has under half the speed of wgmma.
TileCosts portable_costs(const ForwardConfig& config) {
  const double products = (config.head_size + config.value_size) * config.value_chunks;
  const double saving = config.int8_scores == 0 ? 1.0 : config.staged() ? 0.55 : 0.8;
  return {.score_time = 2.23 * column_time * products * saving, .keys_to_start_a_tile = 180.0};
}

/// Over a few rounds, what counts is which tiles meet on one SM. They are dealt forwards and backwards, longest first,
/// so the busiest SM is the first, the last, or the one that gets the last tile.
template <typename TileTime>
double dealt_time(int tiles, int sms, const TileTime& time_of) {
  const auto turn = [&](int round, int sm) { return round % 2 == 0 ? sm : sms - 1 - sm; };
  double most = 0.0;
  for (const int sm : {0, sms - 1, turn((tiles - 1) / sms, (tiles - 1) % sms)}) {
    double own = 0.0;
    for (int round = 0; round * sms + turn(round, sm) < tiles; ++round) own += time_of(round * sms + turn(round, sm));
    most = std::max(most, own);
  }
  return most;
}

TileCosts costs_of(Family family, const ForwardConfig& config) {
  if (family == Family::portable) return portable_costs(config);
  return config.coded != 0 ? coded_costs(config) : hopper_costs(config);
}

}  // namespace

Workload::Workload(const Problem& problem, Family family, const ForwardConfig& config, int slots)
    : config_(config), slots_(slots), costs_(costs_of(family, config)) {
  const Shape& shape = problem.shape;
  const int sequences = problem.packed ? std::max(shape.batch, 1) : 1;
  const Band band(ceil_div(shape.queries, sequences), ceil_div(shape.keys, sequences), problem.scoring.reach);
  const int rows = config.block_queries();
  const int blocks = ceil_div(band.queries, rows);
  const auto key_blocks = [&](int block) {
    const int first = block * rows - lead_rows(config, band.queries);
    const Range keys = band.keys_of_any({first, std::min(first + rows, band.queries)});
    return keys.empty() ? 1 : ceil_div(keys.end, config.block_keys) - keys.begin / config.block_keys;
  };
  const int first = key_blocks(0);
  const int middle = key_blocks(blocks / 2);
  const int last = key_blocks(blocks - 1);
  tiles_ = std::int64_t{shape.batch} * shape.heads * blocks;
  fewest_ = std::min({first, middle, last});
  most_ = std::max({first, middle, last});
  mean_ = (first + 2.0 * (key_blocks((blocks - 1) / 2) + middle) + last) / 6;
  if (family == Family::hopper && config.int8_scores == 0) {
    // At an edge the average consumer skips half of these keys, but it must still take its turns.
    const int edges = (band.left < band.keys ? 1 : 0) + (band.right < band.keys ? 1 : 0);
    skipped_ = 0.125 * edges * std::max(rows - config.block_keys, 0) / config.block_keys;
  }
  if (family == Family::hopper && !problem.packed && tiles_grow(problem) && tiles_ > slots &&
      tiles_ <= std::int64_t{few_rounds} * slots) {
    dealt_time_ = dealt_time(static_cast<int>(tiles_), slots, [&](int index) {
      return tile_time(key_blocks(blocks - 1 - index / (shape.batch * shape.heads)));
    });
  }
}

double Workload::tile_time(double blocks) const {
  const double keys =
      (blocks - skipped_) * (config_.block_keys + costs_.keys_to_start_a_block) + costs_.keys_to_start_a_tile;
  return keys * config_.block_queries() * costs_.score_time;
}

// What tiles have beyond the shortest spreads evenly, since the longest come first. The rest goes in whole rounds.
double Workload::time(const Cut& cut) const {
  const double to_fill = config_.block_keys * config_.block_queries() * costs_.score_time;  // Overlaps with nothing.
  if (cut.tiles == 0 && dealt_time_) return to_fill + *dealt_time_;
  const auto rounds = [&](std::int64_t count) { return static_cast<double>(ceil_div<std::int64_t>(count, slots_)); };
  const double spread = (tile_time(mean_) - tile_time(fewest_)) * static_cast<double>(tiles_) / slots_;
  const double all = spread + rounds(tiles_ - cut.tiles) * tile_time(fewest_) +
                     rounds(cut.pieces()) * tile_time(ceil_div(fewest_, cut.parts));
  const double longest = tile_time(cut.tiles == tiles_ ? ceil_div(most_, cut.parts) : most_);
  const double joined = 1.0 * cut.pieces() * config_.block_queries() * config_.value_size * config_.value_chunks;
  return to_fill + std::max(all, longest) + (cut.tiles == 0 ? 0.0 : time_to_join + joined * time_per_joined_element);
}

Cut Workload::cut_into(int parts) const {
  if (parts < 2 || !config_.takes_pieces()) return {};
  const std::int64_t most = std::int64_t{most_pieces_per_slot} * slots_;
  // Beyond a few, the last round's pieces and their weights take no more memory than the output.
  const std::int64_t most_of_last_round = std::clamp(tiles_ - tiles_ / 8, most / 2, most);
  const Cut last_round =
      tiles_ % slots_ * parts <= most_of_last_round ? Cut{static_cast<int>(tiles_ % slots_), parts} : Cut{};
  if (tiles_ * parts > most) return last_round;
  const Cut all{static_cast<int>(tiles_), parts};
  return tiles_ < slots_ || time(all) < time(last_round) ? all : last_round;
}

Cut Workload::best_cut() const {
  Cut best;
  if (tile_time(most_) - tile_time(1) < time_to_join) return best;
  double least = time(best);
  for (const int parts : {2, 3, 4, 5, 6, 8, 11, 16, 22, 32}) {
    if (parts > most_) break;
    const Cut cut = cut_into(parts);
    if (const double own = time(cut); own < least) {
      best = cut;
      least = own;
    }
  }
  return best;
}

}  // namespace warpfit::attn
