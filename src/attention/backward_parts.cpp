#include "attention/backward_parts.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/backward_kernels.hpp"
#include "attention/forward_kernels.hpp"

namespace warpfit::attn {
namespace {

/// Times are in units of what a tile takes for one query.
class PartsChoice {
 public:
  PartsChoice(const BackwardProblem& problem, const runtime::Kernel& main, const runtime::DeviceInfo& device)
      : problem_(problem),
        device_(device),
        config_(main.config<BackwardConfig>()),
        group_(problem.shape.heads / problem.shape.key_heads),
        tiles_(problem.shape.heads * blocks_of(problem, Side::keys, config_.block_keys())),
        pace_(main.source == &hopper_backward ? 1.0 : 0.5) {
    const Shape& shape = problem.shape;
    const Band band(shape.queries, shape.keys, problem.scoring.reach);
    const auto seeing = [&](int key) { return std::max(band.queries_of(key).end - band.queries_of(key).begin, 0); };
    usual_walk_ = seeing(shape.keys / 2);
    longest_walk_ = std::max({seeing(0), usual_walk_, seeing(shape.keys - 1)});
  }

  [[nodiscard]] int parts(const runtime::Pin& pin) const {
    if (problem_.has_grad_mask) return group_;
    const int heads = tile_heads(pin);
    return heads > 1 ? group_ / heads : group_ * slices(pin);
  }

 private:
  [[nodiscard]] int dividing_group(std::int64_t most) const {
    auto heads = static_cast<int>(std::clamp<std::int64_t>(most, 1, group_));
    while (group_ % heads != 0) --heads;
    return heads;
  }

  /// More heads mean fewer parts, and so less workspace. But tiles that run together must find each other's queries in
  /// L2, and if they are few, their time decides.
  [[nodiscard]] int tile_heads(const runtime::Pin& pin) const {
    if (group_ == 1 || problem_.scoring.mask.head_stride != 0) return 1;
    if (const auto most = pin.setting("tile_heads", {1, 2, 4, 8})) return dividing_group(*most);
    constexpr int enough_waves = 4;
    const int most = dividing_group(device_.l2_bytes / 4 / std::max<std::int64_t>(walked_bytes(problem_), 1));
    int best = dividing_group(std::min<std::int64_t>(most, tiles_ / (std::int64_t{enough_waves} * device_.sm_count)));
    if (problem_.packed) return best;
    const double margin = has_uneven_tiles(problem_) ? 1.08 : 1.0;  // Few long tiles end more raggedly than estimated.
    double least = time(tiles_, best, best == 1 ? slices(runtime::Pin()) : 1) / margin;
    for (int heads = best + 1; heads <= most; ++heads) {
      if (group_ % heads != 0 || time(tiles_, heads, 1) >= least) continue;
      best = heads;
      least = time(tiles_, heads, 1);
    }
    return best;
  }

  [[nodiscard]] int slices(const runtime::Pin& pin) const {
    constexpr double least_gain = 1.01;
    const std::int64_t whole = whole_tiles_of(problem_, config_, tiles_, device_);
    const std::int64_t rest = tiles_ - whole;
    if (problem_.packed || rest == 0 || waves(rest) > most_sliced_waves) return 1;

    const int most = std::max(ceil_div(problem_.shape.queries, config_.block_queries), 1);
    if (const auto pinned = pin.setting("slices", {1, 2, 3, 4, 8, 16})) return std::clamp(*pinned, 1, most);
    const auto total = [&](int slices) { return waves(whole) * longest_walk_ + time(rest, 1, std::min(slices, most)); };
    const int fastest = std::ranges::min({2, 3, 4, 5, 6, 8, 12, 16, 32}, {}, total);
    return total(1) > least_gain * total(fastest) ? std::min(fastest, most) : 1;
  }

  [[nodiscard]] double waves(std::int64_t tiles) const {
    return static_cast<double>(tiles * config_.chunks) / device_.sm_count;
  }

  /// Of `tiles`, if so many of their heads are joined, or each is cut into so many slices.
  [[nodiscard]] double time(std::int64_t tiles, int heads, int slices) const {
    // Measured on an H200: starting and ending a tile, adding up a wave's parts, and each part that a lane waits for.
    const double tile_cost = 220 * pace_;
    const double wave_of_parts = 96 * pace_;
    const double each_part = 16 * pace_;
    const int walk = std::min(longest_walk_, ceil_div(problem_.shape.queries, slices));
    const double longest = 1.0 * heads * round_up(walk, config_.block_queries) + tile_cost;
    const double usual = 1.0 * heads * usual_walk_ / slices + tile_cost;
    const double count = waves(tiles) * slices / heads;
    // Uneven tiles end raggedly. They are sorted, unless they follow whole ones.
    const double ragged = longest / (tiles == tiles_ ? 4 : 2);
    const double walking =
        has_uneven_tiles(problem_) ? std::max(longest, count * usual + ragged) : std::ceil(count - 1e-9) * longest;
    const int parts = group_ / heads * slices;
    return walking + (parts > 1 ? count * wave_of_parts + parts * each_part : 0);
  }

  const BackwardProblem& problem_;
  const runtime::DeviceInfo& device_;
  BackwardConfig config_;
  int group_;
  std::int64_t tiles_;  // If each has one whole head.
  double pace_;         // Of the walk, against the Hopper family's.
  int usual_walk_;
  int longest_walk_;
};

}  // namespace

int choose_parts(const BackwardProblem& problem, const runtime::Kernel& main, const runtime::DeviceInfo& device,
                 const runtime::Pin& pin) {
  return PartsChoice(problem, main, device).parts(pin);
}

}  // namespace warpfit::attn
