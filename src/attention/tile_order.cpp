#include "attention/tile_order.hpp"

#include <algorithm>

#include "attention/forward_kernels.hpp"
#include "attention/tiling.hpp"

namespace warpfit::attn {
namespace {

/// As many heads as have room for their keys and values in L2.
int heads_in_cache(const Problem& problem, std::int64_t l2_bytes) {
  const Shape& shape = problem.shape;
  const std::int64_t key_heads = std::int64_t{problem.stored_batch()} * shape.key_heads;
  const int keys = problem.packed ? problem.packed->max_keys : shape.keys;
  const std::int64_t head_bytes = std::int64_t{2} * std::max(keys, 1) * (shape.head_size + shape.value_size);
  return shape.heads / shape.key_heads * section_size(key_heads, head_bytes, l2_bytes);
}

}  // namespace

bool tiles_grow(const Problem& problem) {
  const Reach& reach = problem.scoring.reach;
  return reach.right < problem.shape.keys && reach.left >= problem.shape.keys / 2;
}

// Where tiles grow, as many heads as can go together, so that the longest tiles come first. Others go one key head at
// a time, which is kinder to L2, and only the end is sorted if they may differ at all.
Schedule query_schedule(const Problem& problem, const ForwardConfig& config, std::int64_t l2_bytes) {
  const Shape& shape = problem.shape;
  const TileGrid grid{problem.stored_batch(), shape.heads, shape.heads / shape.key_heads,
                      ceil_div(shape.queries, config.block_queries()), static_cast<int>(tile_count(problem, config))};
  if (!has_uneven_tiles(problem)) return make_schedule(grid, grid.group);
  const int heads = heads_in_cache(problem, l2_bytes);
  return problem.packed || tiles_grow(problem) ? make_schedule(grid, heads) : make_schedule(grid, grid.group, heads);
}

// Clearing the counter keeps the kernel from starting early, which costs 2.5 microseconds, unless another kernel does
// it along the way. Dealing is as even if all tiles are sorted by length, but it cannot make up for a late block.
bool counts_tiles(const Problem& problem, const ForwardConfig& config, std::int64_t tiles,
                  const runtime::DeviceInfo& device) {
  constexpr double brief_products = 5e8;  // For each SM, about 100 microseconds under a diagonal.
  if (tiles <= device.sm_count || !has_uneven_tiles(problem)) return false;
  if (problem.packed || problem.has_mask || config.coded != 0 || !tiles_grow(problem)) return true;
  const Shape& shape = problem.shape;
  const double heads = 1.0 * shape.batch * shape.heads;
  const double products = heads * shape.queries * shape.keys * (shape.head_size + shape.value_size);
  return products > brief_products * device.sm_count || heads_in_cache(problem, device.l2_bytes) < heads;
}

}  // namespace warpfit::attn
