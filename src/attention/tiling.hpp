// What the planners and launchers of both passes share, whichever way their tiles run.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "attention/problem.hpp"
#include "kernels/attention/schedule.hpp"

namespace warpfit::attn {

inline constexpr std::int64_t max_tiles = 1 << 30;  // Leaves a persistent block room to count past the last.

/// The most keys that this many neighbouring queries can see.
[[nodiscard]] inline std::int64_t most_keys_seen(const Shape& shape, const Reach& reach, int queries) {
  return std::min<std::int64_t>(shape.keys, std::int64_t{reach.left} + reach.right + queries);
}

/// The tiles of `batch` x `heads` matrices, of which each `group` share a key head.
struct TileGrid {
  int batch;
  int heads;
  int group;
  int blocks;  // For each head.
  int tiles;   // For packed sequences, an upper bound.
};

/// `section_heads` take their tiles together, and at the end at least `last_heads` do.
[[nodiscard]] Schedule make_schedule(const TileGrid& grid, int section_heads, int last_heads = 1);

/// The size of the fewest equal sections into which `count` things divide, if only `bytes_each` of each must stay in
/// L2.
[[nodiscard]] int section_size(std::int64_t count, std::int64_t bytes_each, std::int64_t l2_bytes);

/// One byte for each block of a problem's mask. A broadcast dimension counts once.
class MaskSummary {
 public:
  MaskSummary(const Problem& problem, int block_queries, int block_keys);

  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(entries()); }
  [[nodiscard]] runtime::Launch plan() const;

  /// Makes the summary in `memory`, and returns a view of it whose rows are query blocks.
  Matrices launch(runtime::Stream& stream, void* memory) const;

 private:
  [[nodiscard]] std::int64_t entries() const { return std::int64_t{batch_} * heads_ * row_blocks_ * column_blocks_; }

  Matrices mask_;
  Element type_;
  int block_queries_;
  int block_keys_;
  int batch_;
  int heads_;
  int rows_;
  int columns_;
  int row_blocks_;
  int column_blocks_;
};

struct MapExtents {
  int heads, rows, columns;
};

/// The shape of a map whose box is one panel of a tile.
[[nodiscard]] runtime::TensorMapShape map_shape(const Matrices& tensor, int batch, const MapExtents& extents,
                                                int tile_rows, int tile_columns);

/// Such a map of one of the problem's tensors.
[[nodiscard]] TensorMap map_tiles(const Problem& problem, const runtime::Stream& stream, const Matrices& tensor,
                                  const MapExtents& extents, int tile_rows, int tile_columns);

/// Why `kernel`, of the Hopper family, cannot serve a problem of whose tensors it loads `mapped` by TMA. `in_chunks`
/// says whether all that it touches can be read in chunks.
[[nodiscard]] std::optional<runtime::Refusal> hopper_refusal(std::string_view kernel, const Problem& problem,
                                                             const runtime::DeviceInfo& device, bool in_chunks,
                                                             std::initializer_list<Matrices> mapped);

/// Why the device cannot launch this.
[[nodiscard]] std::optional<runtime::Refusal> launch_refusal(const runtime::Launch& launch,
                                                             const runtime::DeviceInfo& device);

/// For a plan that has passed over the Hopper kernel. Throws an Error unless the pin allows the portable one.
void require_portable(std::string_view operation, const runtime::Pin& pin, const runtime::Plan& plan,
                      std::string_view portable);

/// Throws an Error if a kernel of the plan has more blocks than the device launches.
void require_grids_fit(std::string_view operation, const runtime::Plan& plan, const runtime::DeviceInfo& device);

}  // namespace warpfit::attn
