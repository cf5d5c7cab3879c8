// Gives a tile its sequence. Past this point, packed sequences and an ordinary batch look alike to a kernel.
#pragma once

#include "kernels/attention/block_list.hpp"
#include "kernels/attention/operands.hpp"
#include "kernels/attention/pieces.hpp"
#include "kernels/attention/schedule.hpp"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/thread.cuh"
#include "kernels/tile/fragment.cuh"
#include "kernels/tile/pipeline.cuh"

namespace warpfit::attn {

/// `block` counts from the start of the sequence.
struct SequenceTile : WorkTile {
  Sequence sequence;
  Owner owner;
  bool exists;  // False from the index after the last tile on, and then the rest means nothing.
  int piece = no_piece;

  [[nodiscard]] WARPFIT_DEVICE Band band(const Reach& reach) const { return {sequence.queries, sequence.keys, reach}; }
};

/// `list` serves only packed sequences.
template <bool Packed>
WARPFIT_DEVICE SequenceTile tile_at(const Schedule& schedule, const Shape& shape, const ListedBlock* list, int index) {
  if constexpr (Packed) {
    // A segment of n blocks takes up n entries of the list, and so as many indices as it has tiles.
    if (index >= schedule.tiles) return {};
    const int entry = schedule.heads.quotient(index);
    const auto [segment, block, blocks] = ptx::load_global<ListedBlock>(list + entry);
    if (blocks == 0) return {};
    WorkTile work = schedule.in_sequence(index - (entry - block) * schedule.heads.value, blocks);
    work.batch = segment.batch;
    return {work, segment.sequence, segment.owner, true};
  } else {
    return {schedule.at(index), {0, shape.queries, 0, shape.keys}, Owner::sequence, index < schedule.tiles};
  }
}

/// Passes tiles from one warp to others through shared memory, which the caller's barriers guard.
template <bool Packed>
struct TileMessage {
  SharedAddress slot;

  /// One thread calls.
  WARPFIT_DEVICE void write(const SequenceTile& work) const {
    const auto [first_query, queries, first_key, keys] = work.sequence;
    write_chunk(slot, work.batch, work.head, work.exists ? work.block : -1,
                Packed ? static_cast<int>(work.owner) : work.piece);
    if constexpr (Packed) write_chunk(slot + 16, first_query, queries, first_key, keys);
  }

  /// A warp calls with all its lanes. The shuffles tell the compiler that they agree.
  [[nodiscard]] WARPFIT_DEVICE SequenceTile read(const Schedule& schedule, const Shape& shape) const {
    const auto [batch, head, block, last] = read_chunk(slot);
    const WorkTile work{batch, head, schedule.group.quotient(head), block};
    if constexpr (Packed) {
      const auto [first_query, queries, first_key, keys] = read_chunk(slot + 16);
      return {work, {first_query, queries, first_key, keys}, static_cast<Owner>(last), block >= 0};
    } else {
      return {work, {0, shape.queries, 0, shape.keys}, Owner::sequence, block >= 0, last};
    }
  }

 private:
  struct Chunk {
    int first, second, third, fourth;
  };

  static WARPFIT_DEVICE Chunk read_chunk(SharedAddress address) {
    const Words<4> words = ptx::load_shared<4>(address);
    const auto word = [&](int index) { return ptx::shuffle(static_cast<int>(words.word[index]), 0); };
    return {word(0), word(1), word(2), word(3)};
  }

  template <typename... Ints>
  static WARPFIT_DEVICE void write_chunk(SharedAddress address, Ints... values) {
    ptx::store_shared(address, Words<4>{{static_cast<uint32_t>(values)...}});
  }
};

/// The TMA coordinates of a box whose first `existing` rows are the tokens just ahead of `end`, and the rest zeros.
///
/// TMA gives zeros only beyond a dimension's size, so the box goes where its existing rows are the map's last. The next
/// two coordinates bring the address back: one steps by tokens, and the other completes `ragged_rows` tokens to a
/// multiple of 2^64 bytes. The map cannot simply start that much earlier, because TMA faults if its start is unmapped.
WARPFIT_DEVICE tile::BoxOrigin ragged_box(int head, int end, int existing) {
  return {ragged_rows - existing, head, end, ragged_rows};
}

/// The TMA coordinates of the `Rows` rows from `row` on of a sequence that has `count` rows and starts at `first`.
/// Rows past the sequence's end must arrive as zeros: a weight of zero would not stop a neighbour's NaN.
template <bool Packed, int Rows>
WARPFIT_DEVICE tile::BoxOrigin box_origin(int batch, int head, int first, int count, int row) {
  if constexpr (Packed) {
    return ragged_box(head, first + min(row + Rows, count), clamp(count - row, 0, Rows));
  } else {
    return {row, head, batch};
  }
}

template <bool Packed, int Rows>
WARPFIT_DEVICE tile::BoxOrigin query_box(const SequenceTile& work, int head, int query) {
  return box_origin<Packed, Rows>(work.batch, head, work.sequence.first_query, work.sequence.queries, query);
}

template <bool Packed, int Rows>
WARPFIT_DEVICE tile::BoxOrigin key_box(const SequenceTile& work, int key) {
  return box_origin<Packed, Rows>(work.batch, work.key_head, work.sequence.first_key, work.sequence.keys, key);
}

}  // namespace warpfit::attn
