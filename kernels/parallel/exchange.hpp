// What the ranks of a fused operation share, and the arguments that describe it.
//
// Each rank owns one buffer that all ranks can write: a header, then one shard for each rank. Data and flags are only
// ever pushed, so a rank polls nothing but its own memory, and no atomic crosses a link.
//
// A call begins with a meeting of all ranks. Streams run in order, so once it has ended every rank is done with the
// call before, and the shards may be overwritten. Flags are never reset: they hold the number of the latest meeting,
// which is counted on the device so that a replayed graph counts too.
#pragma once

#include "kernels/base.hpp"
#include "kernels/fault.hpp"
#include "kernels/tile/divisor.hpp"

namespace warpfit::parallel {

inline constexpr int max_ranks = 8;
inline constexpr int shard_parts = warp_size / max_ranks;  // An all-gather has a flag for each, and a lane watches it.
inline constexpr int header_bytes = 1024;

/// All zeros at first.
struct Header {
  // Written by the peers, each in its own place.
  uint64_t arrived[2][max_ranks];  // A meeting's number and its call's signature. A peer may be one meeting ahead.
  uint64_t landed[max_ranks * shard_parts];  // The meeting after which that part of a peer's shard was last sent here.
  // Written by the owner.
  alignas(128) uint64_t meeting;
  uint64_t failed;  // A fault and its peer. Once set, the rank neither waits nor sends, and its results are NaN.
  alignas(128) int pieces_taken;
  int pieces_sent[max_ranks * shard_parts];
};
static_assert(sizeof(Header) <= header_bytes);

struct Group {
  uint8_t* buffers[max_ranks];
  int rank;
  int size;
  uint64_t timeout_nanoseconds;
  FaultWord* fault;

  [[nodiscard]] WARPFIT_HOST_DEVICE Header* header(int owner) const {
    return reinterpret_cast<Header*>(buffers[owner]);
  }
  [[nodiscard]] WARPFIT_HOST_DEVICE Header* own() const { return header(rank); }
};

struct MeetArguments {
  Group group;
  uint32_t signature;  // Of all that the ranks must agree on.
};

struct Exchange {
  Group group;
  tile::Divisor shard_rows;
  int64_t shard_bytes;
  uint8_t* own_shard;  // An all-gather's: in the own buffer, or the caller's rows if they lie just as they would.
  // Each part of an all-gather's shard travels in pieces, which warps take as they become free.
  int part_rows;
  int64_t part_bytes;
  int piece_bytes;
  tile::Divisor part_pieces;
  int courier_blocks;  // In the portable family, how many of the first blocks send before they multiply.
  // Of a link that is slowed on purpose: what one sending thread takes for a chunk. Zero for a real link.
  float chunk_nanoseconds;

  [[nodiscard]] WARPFIT_HOST_DEVICE uint8_t* shard(int owner, int source) const {
    return group.buffers[owner] + header_bytes + source * shard_bytes;
  }

  [[nodiscard]] WARPFIT_HOST_DEVICE int first_own_row() const { return group.rank * shard_rows.value; }

  /// Whether `count` rows from `first` on are all in this rank's shard.
  [[nodiscard]] WARPFIT_HOST_DEVICE bool owns(int first, int count) const {
    return first >= first_own_row() && first + count <= first_own_row() + shard_rows.value;
  }

  /// Where this rank's part of a reduce-scatter's `row` goes.
  [[nodiscard]] WARPFIT_HOST_DEVICE uint8_t* row_at_owner(int row, int64_t row_bytes) const {
    const int owner = shard_rows.quotient(row);
    return shard(owner, group.rank) + (row - owner * shard_rows.value) * row_bytes;
  }
};

}  // namespace warpfit::parallel
