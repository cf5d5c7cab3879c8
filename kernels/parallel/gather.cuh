// The all-gather inside a GEMM: couriers push this rank's shard to the peers, while loaders wait for the peers' shards.
//
// Rank r multiplies the shards in the order r, r + 1, ..., so it sends to r - 1 first, and at any moment each rank
// hears from one other. Couriers wait for nobody and share the work through a counter. One running block on each rank
// is therefore enough for progress.
#pragma once

#include "kernels/parallel/signals.cuh"
#include "kernels/tile/layout.hpp"

namespace warpfit::parallel {

/// The warp copies `chunks` consecutive chunks, with four loads in flight for each lane.
WARPFIT_DEVICE void copy_chunks(uint8_t* to, const uint8_t* from, int chunks) {
  constexpr int batch = 4;
  constexpr int step = warp_size * tile::chunk_bytes;
  to += tile::lane_index() * tile::chunk_bytes;
  from += tile::lane_index() * tile::chunk_bytes;
#pragma unroll 1
  for (int left = chunks - tile::lane_index(); left > 0; left -= batch * warp_size) {
    Words<4> held[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (left > i * warp_size) held[i] = ptx::load_global<Words<4>>(from + i * step);
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (left > i * warp_size) ptx::store_streaming(to + i * step, held[i]);
    }
    from += batch * step;
    to += batch * step;
  }
}

/// Makes the warp a courier until no piece is left. Whoever ends a part's last piece raises its flag.
WARPFIT_DEVICE void send_shard(const Exchange& exchange) {
  const Group& group = exchange.group;
  Header* own = group.own();
  const bool leads = tile::lane_index() == 0;
  if (ptx::any_lane(has_failed(group))) return;
  while (true) {
    const int index = ptx::shuffle(leads ? ptx::atomic_add(&own->pieces_taken, 1) : 0, 0);
    const int parts_taken = exchange.part_pieces.quotient(index);
    const int turn = parts_taken / shard_parts;
    const int part = parts_taken % shard_parts;
    if (turn >= group.size - 1) return;
    const int peer = group.rank - 1 - turn + (turn < group.rank ? 0 : group.size);
    const int piece = index - parts_taken * exchange.part_pieces.value;
    const int64_t offset = part * exchange.part_bytes + int64_t{piece} * exchange.piece_bytes;
    const int64_t end = min((part + 1) * exchange.part_bytes, exchange.shard_bytes);
    const int chunks = static_cast<int>(clamp<int64_t>(end - offset, 0, exchange.piece_bytes)) / tile::chunk_bytes;

    Throttle throttle;
    throttle.admit(exchange, static_cast<float>(ceil_div(chunks, warp_size)));
    copy_chunks(exchange.shard(peer, group.rank) + offset, exchange.own_shard + offset, chunks);
    ptx::fence_system();
    throttle.drain();
    ptx::sync_warp();
    if (leads && ptx::atomic_add(&own->pieces_sent[peer * shard_parts + part], 1) == exchange.part_pieces.value - 1) {
      ptx::fence_system();
      ptx::store_release(&group.header(peer)->landed[group.rank * shard_parts + part],
                         ptx::load_global<uint64_t>(&own->meeting));
    }
  }
}

/// Which parts of the shards a warp knows to have landed. Each lane watches one.
class Arrivals {
 public:
  /// Waits until the warp may read `count` rows from `first` on.
  WARPFIT_DEVICE void await(const Exchange& exchange, int first, int count) {
    const Group& group = exchange.group;
    const int source = tile::lane_index() / shard_parts;
    const int part = tile::lane_index() % shard_parts;
    const int rows = exchange.shard_rows.value;
    if (!seen_ && source < group.size && source != group.rank &&
        max(part * exchange.part_rows, first - source * rows) <
            min(min((part + 1) * exchange.part_rows, rows), first + count - source * rows)) {
      const auto meeting = ptx::load_global<uint64_t>(&group.own()->meeting);
      wait_for(group, source, [&] { return ptx::load_acquire(&group.own()->landed[tile::lane_index()]) == meeting; });
      seen_ = true;
    }
    ptx::sync_warp();
  }

 private:
  bool seen_ = false;
};

}  // namespace warpfit::parallel
