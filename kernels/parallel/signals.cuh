// How a rank waits for another, never for longer than its timeout.
#pragma once

#include "kernels/parallel/exchange.hpp"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/signal.cuh"
#include "kernels/tile/fault.cuh"
#include "kernels/tile/fragment.cuh"

namespace warpfit::parallel {

WARPFIT_DEVICE bool has_failed(const Group& group) { return ptx::load_global<uint64_t>(&group.own()->failed) != 0; }

WARPFIT_DEVICE void fail(const Group& group, Fault fault, int peer) {
  tile::report(group.fault, fault, peer);
  ptx::store_release(&group.own()->failed, uint64_t{static_cast<uint32_t>(fault)} << 32U | peer);
}

/// Polls until `peer` has made `done()` true, or the rank has failed.
template <typename Done>
WARPFIT_DEVICE void wait_for(const Group& group, int peer, Done done) {
  for (const uint64_t start = ptx::nanoseconds(); !done(); ptx::pause()) {
    if (ptx::load_acquire(&group.own()->failed) != 0) return;
    if (ptx::nanoseconds() - start > group.timeout_nanoseconds) return fail(group, Fault::rank_absent, peer);
  }
}

/// One thread's share of a link that is slowed on purpose. On a real link it does nothing.
/// A warp calls and waits as a whole, which lets the compiler keep the loops around it in uniform registers.
class Throttle {
 public:
  /// Call before sending. Holds the thread while the link's short queue is full.
  WARPFIT_DEVICE void admit(const Exchange& exchange, float chunks) {
    if (exchange.chunk_nanoseconds == 0.0F) return;
    while (ptx::any_lane(ptx::nanoseconds() + queue_nanoseconds < idle_from_)) ptx::pause();
    const auto cost = static_cast<uint64_t>(exchange.chunk_nanoseconds * chunks);
    idle_from_ = max(idle_from_, ptx::nanoseconds()) + cost;
  }

  /// Waits until all that was admitted has crossed.
  WARPFIT_DEVICE void drain() const {
    while (ptx::any_lane(idle_from_ != 0 && ptx::nanoseconds() < idle_from_)) ptx::pause();
  }

 private:
  static constexpr uint64_t queue_nanoseconds = 2000;

  uint64_t idle_from_ = 0;
};

}  // namespace warpfit::parallel
