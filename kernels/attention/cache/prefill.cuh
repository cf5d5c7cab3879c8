// Attention of many queries over a KV cache, on wgmma and TMA: the Hopper forward kernel, fed from the cache.
//
// Its consumers see packed sequences. Its producer looks each tile's sequence up in the directory, and checks the pages
// that the tile will read. It pieces a block of keys together from boxes that each lie in one page.
// What no query of the tile sees arrives as zeros, in the way that `ragged_box` describes.
#pragma once

#include "kernels/attention/cache/arguments.hpp"
#include "kernels/attention/cache/directory.cuh"
#include "kernels/attention/forward_hopper.cuh"
#include "kernels/tile/fault.cuh"

namespace warpfit::attn::cache {

/// The shuffle tells the compiler that all lanes agree, which spares the producer's few registers.
struct LoadUniformIndex {
  WARPFIT_DEVICE int operator()(const int* address) const { return ptx::shuffle(LoadIndex{}(address), 0); }
};

/// The producer warp calls each function with all its lanes.
template <PrefillConfig Config>
class CacheFeed {
 public:
  /// A block of keys. Each lane speaks for the box with its number.
  struct Origin {
    int row;  // The block's first key.
    int head;
    int end;       // Of the rows to read, on the line of slots,
    int existing;  // and how many they are.
  };

  WARPFIT_DEVICE explicit CacheFeed(const PrefillArguments& arguments) : arguments_(arguments) {}

  WARPFIT_DEVICE SequenceTile tile(int index) {
    const ForwardArguments& common = arguments_.common;
    if (index >= common.schedule.tiles) return {};
    const WorkTile work = common.schedule.at(index);
    const CachedSequence sequence = arguments_.directory.locate(work.batch, LoadUniformIndex{});
    const int queries = common.shape.queries;
    const int first = work.block * block_queries;
    const Range seen =
        Band(queries, sequence.keys, common.scoring.reach).keys_of_any({first, min(first + block_queries, queries)});
    // Tiles come longest first, so most read no page that the one before did not.
    const bool checked = sequence.row == row_ && seen.begin >= seen_.begin && seen.end <= seen_.end;
    row_ = sequence.row;
    first_slot_ = sequence.first;
    seen_ = seen;

    const Fault fault = !checked && sees_bad_page() ? Fault::cache_page : sequence.fault;
    if (fault == Fault::none) return {work, {0, queries, 0, sequence.keys}, Owner::sequence, true};
    tile::report(arguments_.fault, fault, work.batch);
    seen_ = {};
    return {work, {0, queries, 0, 0}, Owner::unknown, true};
  }

  [[nodiscard]] WARPFIT_DEVICE tile::BoxOrigin queries(const SequenceTile& work) const {
    return {work.block * block_queries, work.head, work.batch};
  }

  [[nodiscard]] WARPFIT_DEVICE Origin keys(const SequenceTile& work, int first_key) const {
    const Directory& directory = arguments_.directory;
    const int key = first_key + tile::lane_index() * box_rows;
    const bool seen = tile::lane_index() < boxes && key + box_rows > seen_.begin;
    const int existing = seen ? clamp(seen_.end - key, 0, box_rows) : 0;
    const int page = existing > 0 ? directory.page_of<paged>(row_, key, LoadIndex{}) : 0;
    const int start = page * arguments_.page_step + directory.place_in_page<paged>(first_slot_ + key);
    return {first_key, work.key_head, existing > 0 ? start + existing : 0, existing};
  }

  template <typename Tile, int Stages>
  WARPFIT_DEVICE void fill(tile::Pipeline<Tile, Stages>& pipeline, const TensorMap& map, const Origin& origin) const {
    pipeline.fill_together([&](Tile to, SharedAddress barrier) {
#pragma unroll 2  // More would spill, and less would starve the consumers.
      for (int box = 0; box < boxes; ++box) {
        const auto at = ragged_box(origin.head, ptx::shuffle(origin.end, box), ptx::shuffle(origin.existing, box));
        if (ptx::elect_one()) tile::copy_tile(to.from_row(box * box_rows), map, at, barrier);
      }
    });
  }

 private:
  static constexpr bool paged = Config.paged != 0;
  static constexpr int block_queries = Config.forward.block_queries();
  static constexpr int block_keys = Config.forward.block_keys;
  static constexpr int box_rows = Config.box_rows;
  static constexpr int boxes = block_keys / box_rows;

  /// Pages come without left padding here, so keys are slots.
  [[nodiscard]] WARPFIT_DEVICE bool sees_bad_page() const {
    const Directory& directory = arguments_.directory;
    if (!paged || seen_.empty()) return false;
    // Each lane takes a run of entries, so that the first load brings nearly all of them into L1.
    const int first = directory.page_size.quotient(seen_.begin);
    const int last = directory.page_size.quotient(seen_.end - 1);
    const int run = (last - first) / warp_size + 1;
    bool bad = false;
#pragma unroll 4
    for (int i = 0; i < run; ++i) {
      bad |= !directory.has_page(directory.entry(row_, min(first + tile::lane_index() * run + i, last), LoadIndex{}));
    }
    return ptx::any_lane(bad);
  }

  const PrefillArguments& arguments_;
  // Of the newest tile:
  int row_ = 0;
  int first_slot_ = 0;
  Range seen_{};
};

template <PrefillConfig Config>
WARPFIT_DEVICE void prefill(const PrefillArguments& arguments) {
  static_assert(Config.forward.packed != 0);
  run_hopper_forward<Config.forward>(arguments, CacheFeed<Config>(arguments));
}

}  // namespace warpfit::attn::cache
