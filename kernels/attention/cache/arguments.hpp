// The configuration, shared memory and arguments of the kernels that work on a KV cache.
#pragma once

#include "kernels/attention/cache/sequences.hpp"
#include "kernels/attention/forward.hpp"
#include "kernels/base.hpp"
#include "kernels/tile/layout.hpp"

namespace warpfit::attn::cache {

/// Of the kernels that append and merge.
inline constexpr int small_kernel_threads = 256;

/// What starting and ending a part is taken to cost, in steps of keys. The smallest share is a step more.
inline constexpr int gap_steps = 3;

/// The keys that the attending kernel copies by TMA at once. They must lie in one page.
inline constexpr int box_keys = 16;

struct AppendConfig {
  Element element = Element::float16;
  Element cache_element = Element::float16;
  Element table_element = Element::float16;
  int paged = 0;
  int run = 1;  // The columns of one load or store: 8 where all tensors allow it, and else 1.
};

struct AppendArguments {
  Shape shape;
  Directory directory;
  Rotary rotary;
  Matrices q, k, v;
  Matrices rotated_q;
  Store keys, values;
  tile::Divisor heads, key_heads;
  tile::Divisor lines;  // Heads of tokens, for each sequence,
  int query_lines;      // and those of them that are q's: all of its, or none.
  int lane_bits;        // Two to this power is the threads that share a line.
  int* tiles_taken;     // The Hopper kernel's counter, to be zeroed, or null.
  FaultWord* fault;
};

/// What some of its keys give a row is a record: the normalised output in float32, then the lse in a chunk of its own.
WARPFIT_HOST_DEVICE constexpr int record_bytes(int columns) { return 4 * columns + tile::chunk_bytes; }

struct AttendConfig {
  Element element = Element::float16;
  Element cache_element = Element::float16;
  int head_size = 0;   // The bucket; narrower heads are padded with zeros.
  int value_size = 0;  // The output columns of one block.
  int value_chunks = 1;
  int row_warps = 1;  // The warps form a grid: these take different rows,
  int key_warps = 1;  // and these different keys.
  int row_tiles = 1;  // Each warp has 16 rows for each.
  int warp_keys = 16;
  int stages = 1;
  int paged = 0;
  int boxes = 0;  // Keys and values come by TMA, whatever `copy` says.
  tile::Copy copy = tile::Copy::async;
  ScoreConfig scores;

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int warps() const { return row_warps * key_warps; }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int block_rows() const { return row_warps * row_tiles * 16; }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int block_keys() const { return key_warps * warp_keys; }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool float8() const { return cache_element == Element::float8_e4m3; }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int step_bytes(int columns) const {
    return block_keys() * columns * bytes_of(cache_element);
  }
};

/// Offsets in shared memory. While keys stream, q comes first; afterwards the warps' records do.
struct AttendStorage {
  int keys;
  int values;
  int faults;    // A word for each warp, after the records.
  int barriers;  // With boxes, a pipeline's for each warp.
  int end;

  WARPFIT_HOST_DEVICE constexpr explicit AttendStorage(const AttendConfig& config)
      : keys(config.block_rows() * config.head_size * 2),
        values(keys + config.stages * config.step_bytes(config.head_size)),
        faults(config.key_warps * config.block_rows() * record_bytes(config.value_size)),
        barriers(max(values + config.stages * config.step_bytes(config.value_size), faults + 8 * config.warps())),
        end(barriers + config.boxes * config.warps() * tile::pipeline_barrier_bytes(config.stages)) {}
};

template <AttendConfig Config>
WARPFIT_HOST_DEVICE constexpr AttendStorage storage_of() {
  constexpr AttendStorage offsets(Config);
  return offsets;
}

/// The shares (split.cuh) that hold some of one sequence's keys.
struct alignas(8) Parts {
  int first;
  int count;

  /// Of a share's parts, only the first and the last can be less than a sequence, so it needs two places for records.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int place_of(int index) const {
    return 2 * (first + index) + (index == 0 ? 1 : 0);
  }
};

/// Where results go: to `out` and `lse`, or for a sequence of several parts to the workspace, to be merged.
struct Results {
  Matrices out;
  Matrices lse;      // Without data unless it is wanted.
  Parts* parts;      // For each sequence.
  uint8_t* records;  // By place, query and head.
  int columns;       // Of a record: all the chunks of values.

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr uint8_t* record(const Shape& shape, int place, int query,
                                                              int head) const {
    return records + ((int64_t{place} * shape.queries + query) * shape.heads + head) * record_bytes(columns);
  }
};

struct AttendArguments {
  // With boxes:
  TensorMap k{}, v{};        // Ragged maps of all the cache's slots in a line,
  int page_step = 0;         // on which pages start this far apart.
  int prefetched_steps = 0;  // At most.

  Shape shape;
  Scoring scoring;
  Directory directory;
  Matrices q;
  Store keys, values;
  Results results;
  tile::Divisor group;  // Query heads for each key head.
  tile::Divisor key_heads;
  tile::Divisor row_blocks;
  int shares;  // Into which the batch's keys are divided. With 0, each sequence is one.
  FaultWord* fault;
};

struct PrefillConfig {
  ForwardConfig forward;
  int box_rows = 0;  // Divides a block of keys, and a page.
  int paged = 0;
};

/// The maps of k and v are ragged ones, of all the cache's slots in a line.
struct PrefillArguments : HopperForwardArguments {
  Directory directory;
  int page_step;  // From the start of a page to that of the next on that line.
  FaultWord* fault;
};

struct MergeConfig {
  Element element = Element::float16;
};

struct MergeArguments {
  Shape shape;
  Scoring scoring;
  Results results;
  int part_lanes;  // The lanes that share four columns of a row, and take its parts in turn. A power of two.
};

}  // namespace warpfit::attn::cache
