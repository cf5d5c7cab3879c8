// Streams one head's keys and values from the cache by TMA, for warps that each have keys of their own.
//
// A warp copies what it will multiply, and is both ends of its own pipeline, so the warps never wait for each other.
// A box lies in one page. What it holds past the range arrives as zeros, in the way that `ragged_box` describes.
//
// Memory would idle for microseconds while the kernel waits for its turn, so some steps are then prefetched into L2.
// They are spread out, so that memory has the others to work on while they are read. They last until then because L2 is
// told to evict first whatever has been read.
#pragma once

#include "kernels/attention/cache/key_stream.cuh"
#include "kernels/attention/sequence_tile.cuh"
#include "kernels/tile/pipeline.cuh"

namespace warpfit::attn::cache {

/// It has the functions of KeyStream. All the threads of the block call each.
template <AttendConfig Config>
class BoxStream {
 public:
  using KeyTile = tile::SharedTile<Config.block_keys(), Config.head_size * bytes_of(Config.cache_element)>;
  using ValueTile = tile::SharedTile<Config.block_keys(), Config.value_size * bytes_of(Config.cache_element)>;

  WARPFIT_DEVICE BoxStream(const AttendArguments& arguments, int key_head, int /*first_column*/)
      : warp_(tile::warp_index()),
        key_head_(key_head),
        filled_(
            ptx::shared_base() + storage_of<Config>().keys,
            ptx::shared_base() + storage_of<Config>().barriers + warp_ * tile::pipeline_barrier_bytes(Config.stages)),
        read_(filled_) {
    if (ptx::elect_one()) {
      ptx::prefetch_tensor_map(arguments.k);
      ptx::prefetch_tensor_map(arguments.v);
      filled_.initialise(1);
      ptx::fence_async_proxy();
    }
    ptx::sync_warp();
  }

  /// May be called ahead of the kernel's turn. On a short range it would cost the kernel ahead more than it saves.
  WARPFIT_DEVICE void prefetch(const AttendArguments& arguments, const Slots& slots) const {
    const int spans = (slots.range.end - slots.range.begin) / (prefetch_spacing * Config.block_keys());
    const int span = tile::lane_index() / step_boxes;
    const bool wanted = spans > 1 && span < min(spans, arguments.prefetched_steps);
    const Box box = wanted ? look_up(arguments, slots, span * prefetch_spacing, PeekIndex{}) : Box{};
    if (box.existing > 0) {
      const tile::BoxOrigin origin = ragged_box(key_head_, box.end, box.existing);
      for_each_panel<KeyTile>(origin, [&](int, const int (&at)[5]) { ptx::prefetch_box(arguments.k, at); });
      for_each_panel<ValueTile>(origin, [&](int, const int (&at)[5]) { ptx::prefetch_box(arguments.v, at); });
    }
    ptx::sync_warp();
  }

  WARPFIT_DEVICE void open(const AttendArguments& arguments, const Slots& slots) {
    slots_ = slots;
    next_lane_ = 0;
    holds_step_ = met_bad_page_ = false;
#pragma unroll 1
    for (int stage = 0; stage < Config.stages; ++stage) start(arguments);
  }

  WARPFIT_DEVICE void advance(const AttendArguments& arguments) {
    if (holds_step_) {
      read_.advance();
      ptx::sync_warp();
      start(arguments);
    }
    holds_step_ = true;
    read_.wait();
  }

  WARPFIT_DEVICE void close() {
    if (holds_step_) read_.advance();
    ptx::sync_block();
  }

  [[nodiscard]] WARPFIT_DEVICE bool met_bad_page() const { return met_bad_page_; }

  [[nodiscard]] WARPFIT_DEVICE KeyTile keys() const { return read_.tile(); }
  [[nodiscard]] WARPFIT_DEVICE ValueTile values() const { return values_in(read_.stage()); }

  static WARPFIT_DEVICE float key_scale() { return 1.0F; }
  static WARPFIT_DEVICE float value_scale() { return 1.0F; }
  static WARPFIT_DEVICE int value_growth() { return 0; }

 private:
  static_assert(Config.row_warps == 1 && Config.value_chunks == 1);
  static constexpr int prefetch_spacing = 7;                      // In steps.
  static constexpr int step_boxes = Config.warp_keys / box_keys;  // Of a warp.

  /// The `existing` slots ahead of `end`, on the line of all slots.
  struct Box {
    int end;
    int existing;
    bool bad;
  };

  static WARPFIT_DEVICE ValueTile values_in(int stage) {
    return {ptx::shared_base() + storage_of<Config>().values + stage * ValueTile::bytes};
  }

  /// Calls visit(offset in the tile, coordinates). The maps count in pairs of bytes.
  template <typename Tile, typename Visit>
  static WARPFIT_DEVICE void for_each_panel(const tile::BoxOrigin& origin, Visit visit) {
#pragma unroll
    for (int panel = 0; panel < Tile::panels; ++panel) {
      const int at[5] = {panel * Tile::swizzle / 2, origin.row, origin.head, origin.batch, origin.outermost};
      visit(panel * Tile::panel_bytes, at);
    }
  }

  /// Finds one of the warp's boxes in a step: each of `step_boxes` neighbouring lanes finds another.
  template <typename Load>
  WARPFIT_DEVICE Box look_up(const AttendArguments& arguments, const Slots& slots, int step, Load load) const {
    constexpr bool paged = Config.paged != 0;
    const Directory& directory = arguments.directory;
    const int slot = slots.range.begin + step * Config.block_keys() + warp_ * Config.warp_keys +
                     tile::lane_index() % step_boxes * box_keys;
    if (slot >= slots.range.end) return {};
    const int page = directory.page_of<paged>(slots.row, slot, load);
    if (!directory.has_page(page)) return {.bad = true};
    const int existing = min(slots.range.end - slot, box_keys);
    return {page * arguments.page_step + directory.place_in_page<paged>(slot) + existing, existing, false};
  }

  /// Starts the next step, if there is one. The page table is read for 32 boxes at once.
  WARPFIT_DEVICE void start(const AttendArguments& arguments) {
    if (slots_.range.empty()) return;
    if (next_lane_ == 0) {
      box_ = look_up(arguments, slots_, tile::lane_index() / step_boxes, LoadIndex{});
      met_bad_page_ |= box_.bad;
    }
    tile::BoxOrigin origins[step_boxes];
#pragma unroll
    for (int i = 0; i < step_boxes; ++i) {
      const int lane = next_lane_ + i;
      origins[i] = ragged_box(key_head_, ptx::shuffle(box_.end, lane), ptx::shuffle(box_.existing, lane));
    }
    next_lane_ = (next_lane_ + step_boxes) % warp_size;
    slots_.range.begin += Config.block_keys();

    const ValueTile value_tile = values_in(filled_.stage());
    const auto copy = [&](KeyTile key_tile, SharedAddress barrier) {
#pragma unroll
      for (int i = 0; i < step_boxes; ++i) {
        const int row = warp_ * Config.warp_keys + i * box_keys;
        copy_box(key_tile.from_row(row), arguments.k, origins[i], barrier);
        copy_box(value_tile.from_row(row), arguments.v, origins[i], barrier);
      }
    };
    filled_.fill(copy, (KeyTile::bytes + ValueTile::bytes) / Config.warps());
  }

  template <typename Tile>
  static WARPFIT_DEVICE void copy_box(Tile to, const TensorMap& map, const tile::BoxOrigin& origin,
                                      SharedAddress barrier) {
    for_each_panel<Tile>(origin,
                         [&](int offset, const int (&at)[5]) { ptx::stream_box(to.base + offset, map, at, barrier); });
  }

  int warp_;
  int key_head_;
  // Two positions in the ring. A stage's barrier serves its values too.
  tile::Pipeline<KeyTile, Config.stages> filled_;
  tile::Pipeline<KeyTile, Config.stages> read_;
  bool holds_step_ = false;
  Slots slots_{};      // Those not yet started.
  Box box_{};          // The lane's.
  int next_lane_ = 0;  // That knows the next box.
  bool met_bad_page_ = false;
};

}  // namespace warpfit::attn::cache
