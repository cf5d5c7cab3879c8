// Streams one head's keys and values from the cache into shared memory, a step of keys at a time.
//
// Every key is looked up by itself, so pages may have any size and a step may start anywhere. Nothing outside the
// range is read: what the cache holds there may be NaN, and what the table holds there need not be a page.
//
// With cp.async the stages form a ring, and all but one are in flight while that one is multiplied. Otherwise there is
// one stage, and the next step waits in registers.
#pragma once

#include "kernels/attention/cache/arguments.hpp"
#include "kernels/attention/cache/directory.cuh"
#include "kernels/tile/loader.cuh"

namespace warpfit::attn::cache {

/// Which tokens to read.
struct Slots {
  int row;
  Range range;
};

WARPFIT_DEVICE Slots slots_of(const CachedSequence& sequence, Range keys) {
  return {sequence.row, {sequence.first + keys.begin, sequence.first + keys.end}};
}

/// Reads one side of the cache. The lanes that load the same rows share out the work of finding them.
template <AttendConfig Config, int Columns, tile::Scales Rule>
class Reader {
 public:
  using Tile = tile::SharedTile<Config.block_keys(), Columns * bytes_of(Config.cache_element)>;
  using Loader = tile::Loader<Config.cache_element, Tile, Config.warps() * warp_size, Config.copy, Rule>;

  WARPFIT_DEVICE Reader(SharedAddress ring, int key_head) : loader({ring}), ring_(ring), key_head_(key_head) {}

  [[nodiscard]] WARPFIT_DEVICE Tile tile(int stage) const { return {ring_ + stage * Tile::bytes}; }

  WARPFIT_DEVICE void look_up(const Directory& directory, const Slots& slots) {
#pragma unroll
    for (int i = 0; i < lookups; ++i) {
      const int slot = own_slot(slots, i);
      pages_[i] = slot < slots.range.end ? directory.page_of<true>(slots.row, slot, LoadIndex{}) : 0;
    }
  }

  /// Finds the rows of the step that was looked up, and returns whether the thread met a bad page number.
  WARPFIT_DEVICE bool find(const Directory& directory, const Slots& slots, const Matrices& tokens, int first_column) {
    bool bad = false;
#pragma unroll
    for (int i = 0; i < lookups; ++i) {
      const int slot = own_slot(slots, i);
      const bool wanted = slot < slots.range.end;
      const bool exists = wanted && directory.has_page(pages_[i]);
      bad |= wanted != exists;
      const int place = directory.place_in_page<true>(slot);
      found_[i] =
          exists ? reinterpret_cast<uint64_t>(at(tokens, tokens.offset(pages_[i], key_head_, place), first_column)) : 0;
    }
    return bad;
  }

  /// With pages, the step's rows must have been found.
  WARPFIT_DEVICE void start(int stage, const Slots& slots, const Matrices& tokens, Range columns) {
    const int64_t stride = column_stride(tokens);
    const int width = columns.end - columns.begin;
    loader.aim_at(tile(stage));
    if constexpr (Config.paged == 0) {
      const auto [first, end] = slots.range;
      loader.start({at(tokens, tokens.offset(slots.row, key_head_, first), columns.begin), tokens.row_stride, stride,
                    end - first, width});
    } else {
      loader.start_rows(width, stride, [&](int pass) {
        const uint64_t row = ptx::shuffle(found_[pass / sharers], (tile::lane_index() & -sharers) + pass % sharers);
        const void* first = reinterpret_cast<const void*>(row);
        return tile::GlobalRow{tile::element_at<Config.cache_element>(first, Loader::own_column() * stride), row != 0};
      });
    }
  }

  Loader loader;

 private:
  static constexpr int sharers = Tile::panel_chunks;
  static constexpr int lookups = ceil_div(Loader::passes, sharers);

  static WARPFIT_DEVICE int64_t column_stride(const Matrices& tokens) {
    return Config.copy == tile::Copy::elements ? tokens.column_stride : 1;
  }

  static WARPFIT_DEVICE uint8_t* at(const Matrices& tokens, int64_t row_offset, int column) {
    return tile::element_at<Config.cache_element>(tokens.data, row_offset + column * column_stride(tokens));
  }

  /// Lanes to spare repeat the step's last slot.
  static WARPFIT_DEVICE int own_slot(const Slots& slots, int lookup) {
    return slots.range.begin + min(Loader::row_of(lookup * sharers + tile::lane_index() % sharers), Tile::rows - 1);
  }

  SharedAddress ring_;
  int key_head_;
  int pages_[lookups];
  uint64_t found_[lookups];  // Addresses, or 0 for rows of zeros.
};

/// All the threads of the block call each function.
template <AttendConfig Config>
class KeyStream {
 public:
  WARPFIT_DEVICE KeyStream(const AttendArguments& /*arguments*/, int key_head, int first_column)
      : keys_(ptx::shared_base() + storage_of<Config>().keys, key_head),
        values_(ptx::shared_base() + storage_of<Config>().values, key_head),
        key_head_(key_head),
        first_column_(first_column) {}

  WARPFIT_DEVICE void open(const AttendArguments& arguments, const Slots& slots) {
    *this = KeyStream(arguments, key_head_, first_column_);
    slots_ = slots;
    look_up(arguments);
#pragma unroll 1
    for (int stage = 0; stage < max(Config.stages - 1, 1); ++stage) start(arguments, stage, find_step(arguments));
  }

  /// Gives up the step in use, and waits for the next.
  WARPFIT_DEVICE void advance(const AttendArguments& arguments) {
    const Slots step = find_step(arguments);
    if constexpr (Config.copy == tile::Copy::async) {
      ptx::wait_copies<2 * (Config.stages - 2)>();
      ptx::sync_block();
      start(arguments, stage_, step);
      stage_ = stage_ == Config.stages - 1 ? 0 : stage_ + 1;
    } else {
      ptx::sync_block();
      keys_.loader.finish();
      values_.loader.finish();
      start(arguments, 0, step);
      ptx::sync_block();
    }
  }

  /// After this the stages' memory is free.
  WARPFIT_DEVICE void close() {
    if constexpr (Config.copy == tile::Copy::async) ptx::wait_copies<0>();
    ptx::sync_block();
  }

  [[nodiscard]] WARPFIT_DEVICE bool met_bad_page() const { return met_bad_page_; }

  [[nodiscard]] WARPFIT_DEVICE auto keys() const { return keys_.tile(stage_); }
  [[nodiscard]] WARPFIT_DEVICE auto values() const { return values_.tile(stage_); }

  /// Those of tile::Loader, for bf16 that becomes fp16.
  [[nodiscard]] WARPFIT_DEVICE float key_scale() const { return keys_.loader.scale(); }
  [[nodiscard]] WARPFIT_DEVICE float value_scale() const { return values_.loader.scale(); }
  [[nodiscard]] WARPFIT_DEVICE int value_growth() const { return values_.loader.growth(); }

 private:
  static_assert(Config.copy == tile::Copy::async ? Config.stages >= 2 : Config.stages == 1);

  WARPFIT_DEVICE void look_up(const AttendArguments& arguments) {
    if constexpr (Config.paged != 0) {
      keys_.look_up(arguments.directory, slots_);
      values_.look_up(arguments.directory, slots_);
    }
  }

  /// Finds the next step's rows, and asks for the page numbers of the step after it. Loads return in order, so that
  /// must happen ahead of the step's copies: a barrier between them keeps the assembler from swapping the two.
  WARPFIT_DEVICE Slots find_step(const AttendArguments& arguments) {
    const Slots step = slots_;
    slots_.range.begin += Config.block_keys();
    if constexpr (Config.paged != 0) {
      met_bad_page_ |= keys_.find(arguments.directory, step, arguments.keys.tokens, 0);
      values_.find(arguments.directory, step, arguments.values.tokens, first_column_);
    }
    look_up(arguments);
    return step;
  }

  WARPFIT_DEVICE void start(const AttendArguments& arguments, int stage, const Slots& step) {
    keys_.start(stage, step, arguments.keys.tokens, {0, arguments.shape.head_size});
    values_.start(stage, step, arguments.values.tokens, {first_column_, arguments.shape.value_size});
  }

  Reader<Config, Config.head_size, tile::Scales::independent> keys_;
  Reader<Config, Config.value_size, tile::Scales::never_fall> values_;
  Slots slots_{};  // Those not yet started.
  int key_head_;
  int first_column_;
  int stage_ = Config.stages - 1;
  bool met_bad_page_ = false;
};

}  // namespace warpfit::attn::cache
