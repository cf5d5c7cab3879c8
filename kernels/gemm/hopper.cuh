// GEMM on wgmma and TMA.
//
// One block stays on each SM and takes output tiles in rotation. Its first warp is the producer, which streams a and
// the weight through one pipeline. Each of the other warpgroups is a consumer of 64 or 128 rows. Where it has the
// registers, it stores its last tile between the steps of the next.
//
// Power limits the clock, so the tile that moves the fewest bytes is the fastest. The blocks of a cluster take tiles
// one below the other, or side by side, and each loads its share of the operand that they have in common (feed.cuh).
//
// Blocks keep pace with each other (pace.cuh), and may share the tiles of the last wave (handover.cuh).
//
// The three warps beside the producer are the couriers of an all-gather, and may be those of a reduce-scatter
// (relay.cuh). Otherwise they may write the weight, ahead of the tiles that read it.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/feed.cuh"
#include "kernels/gemm/handover.cuh"
#include "kernels/gemm/pace.cuh"
#include "kernels/gemm/relay.cuh"
#include "kernels/parallel/gather.cuh"
#include "kernels/tile/pipeline.cuh"
#include "kernels/tile/warpgroup_mma.cuh"

namespace warpfit::mm {

template <Config C>
class HopperGemm {
 public:
  WARPFIT_DEVICE explicit HopperGemm(SharedAddress shared) : stages_(shared, shared + C.tiles_end()) {}

  WARPFIT_DEVICE void initialise(const HopperArguments& arguments) const {
    if (const int index = ptx::block_index() / C.cluster_blocks; index < arguments.common.schedule.end()) {
      const Work work = arguments.common.schedule.at<C>(index, member());
      a_of(arguments, work).prefetch_map();
      weight_of(arguments, work).prefetch_map();
    }
    stages_.initialise(C.warps());
    ptx::fence_async_proxy();
  }

  template <typename Supplier>
  WARPFIT_DEVICE void produce(const HopperArguments& arguments, const Supplier& supplier) {
    parallel::Arrivals arrivals;
    Pace pace(arguments.pacing);
    bool backwards = true;  // Every other tile starts on the steps that L2 still holds from the last.
    for_each_tile(arguments.common.schedule, [&](const Work& work) {
      if constexpr (C.collective == Collective::all_gather) {
        arrivals.await(arguments.common.exchange, work.row, C.block_rows);
        ptx::fence_async_global();
      }
      supplier.await(work.column);
      backwards = !backwards;
      const AFeed a = a_of(arguments, work);
      const WeightFeed weight = weight_of(arguments, work);
      for (int i = 0; i < work.steps; ++i) {
        const int step = work.first_step + (backwards ? work.steps - 1 - i : i);
        pace.keep(arguments.pacing);
        stages_.acquire();
        const auto start = [&](Stage<C> stage, SharedAddress barrier) {
          a.load(stage.a(), step, barrier);
          weight.load(stage.weight(), step, barrier);
        };
        stages_.fill(start, a.bytes() + weight.bytes());
      }
    });
    if constexpr (C.cluster_blocks > 1) stages_.drain();
  }

  WARPFIT_DEVICE void relay(const HopperArguments& arguments, int courier) const {
    Relay<C> relay;
    for_each_tile(arguments.common.schedule, [&](const Work& work) {
      if (relay.carries(arguments.common, work)) relay.send(arguments, work, courier);
    });
    relay.drain();
  }

  WARPFIT_DEVICE void consume(const HopperArguments& mapped, int warp) {
    const Arguments& arguments = mapped.common;
    const int own_row = warp / 4 * 64 * C.row_tiles + warp % 4 * 16;
    Epilogue<C, true> epilogue;
    Pipeline unreleased = stages_;  // Trails by the step that is still running.
    for_each_tile(arguments.schedule, [&](const Work& work) {
      Sums<C> sums;
      sums.clear();
      tile::pin(sums);
      int owed = 0;  // Pieces that are due, in units of 1 / work.steps.
#pragma unroll 1
      for (int step = 0; step == 0 || step < work.steps; ++step) {  // An empty loop would cost copies of the sums.
        if constexpr (C.promoted) {
          add_step(sums, warp / 4);
        } else {
          stages_.wait();
          start_product(sums, warp / 4, 0, step > 0);
          stages_.advance();
          ptx::wgmma_wait<1>();
          if (step > 0) unreleased.release();
        }
        if constexpr (defers) {
#pragma unroll 1
          for (owed += epilogue.pieces; owed >= work.steps; owed -= work.steps) epilogue.store_piece(arguments);
        }
      }
      if constexpr (!C.promoted) {
        tile::finish_product<0>(sums);
        unreleased.release();
      }
      const int place = (work.shared * C.cluster_blocks + member()) * C.warps() + warp;
      if (work.shared >= 0 && !join_sums<C>(mapped.handover, place, sums)) return epilogue.take_nothing();
      if constexpr (!defers) epilogue = {};  // So that no register keeps its state through the steps.
      epilogue.take(arguments, sums, work.row + own_row, work.column, work.split);
      if constexpr (C.relays()) {
        if (Relay<C>::carries(arguments, work)) return Relay<C>::put(mapped, epilogue, warp / 4, own_row);
      }
      if constexpr (!defers) epilogue.store_all(arguments);
    });
    if constexpr (defers) epilogue.store_all(arguments);
  }

 private:
  using Pipeline = tile::Pipeline<Stage<C>, C.stages, 2, C.cluster_blocks>;

  using AFeed = Feed<typename Stage<C>::A, C.a_transposed, C.blocks_across()>;
  using WeightFeed = Feed<typename Stage<C>::Weight, C.weight_transposed, C.blocks_down()>;

  static constexpr bool defers = C.defers();

  static WARPFIT_DEVICE AFeed a_of(const HopperArguments& arguments, const Work& work) {
    if constexpr (C.collective == Collective::all_gather) {
      if (const parallel::Exchange& exchange = arguments.common.exchange; exchange.owns(work.row, C.block_rows)) {
        return {arguments.own_a, exchange.shard_rows.value, work.row - exchange.first_own_row(), member()};
      }
    }
    return {arguments.a, arguments.common.a.rows, work.row, member()};
  }

  static WARPFIT_DEVICE WeightFeed weight_of(const HopperArguments& arguments, const Work& work) {
    return {arguments.weight, arguments.common.weight.rows, work.column, member()};
  }

  static WARPFIT_DEVICE int member() { return ptx::block_index() & (C.cluster_blocks - 1); }

  template <typename Visit>
  static WARPFIT_DEVICE void for_each_tile(const Schedule& schedule, Visit visit) {
    const int clusters = ptx::block_count() / C.cluster_blocks;
#pragma unroll 1
    for (int index = ptx::block_index() / C.cluster_blocks; index < schedule.end();
         index = schedule.after(index, clusters)) {
      Work work = schedule.at<C>(index, member());
      work.is_last = index + clusters >= schedule.end();
      visit(work);
    }
  }

  /// Starts the stage's product for the columns from `first` on.
  template <int Columns>
  WARPFIT_DEVICE void start_product(tile::Accumulator<C.row_tiles, Columns>& sums, int warpgroup, int first,
                                    bool accumulate) const {
    // In a cluster, the upper bits of a shared address name the block. A descriptor has other fields there.
    const Stage<C> stage{stages_.tile().base & 0x3ffffU};
    const typename Stage<C>::Weight weight{stage.weight().base + Stage<C>::offset_of(first)};
    ptx::wgmma_fence();
#pragma unroll
    for (int part = 0; part < C.step_bytes / 32; ++part) {
#pragma unroll
      for (int i = 0; i < C.row_tiles; ++i) {
        const typename Stage<C>::A a{stage.base + Stage<C>::offset_of(64 * (C.row_tiles * warpgroup + i))};
        ptx::wgmma<C.element, Columns, C.a_transposed, C.weight_transposed>(
            sums.sums[i], tile::descriptor<sum_of<C.a_transposed>>(a, part),
            tile::descriptor<sum_of<C.weight_transposed>>(weight, part), accumulate || part > 0);
      }
    }
    ptx::wgmma_commit();
  }

  /// Multiplies a stage into sums of its own, in two halves if they would not fit, and adds those in float32.
  WARPFIT_DEVICE void add_step(Sums<C>& sums, int warpgroup) {
    constexpr int width = C.block_columns > 192 ? C.block_columns / 2 : C.block_columns;
    stages_.wait();
#pragma unroll
    for (int first = 0; first < C.block_columns; first += width) {
      tile::Accumulator<1, width> part;
      tile::pin(part);
      start_product(part, warpgroup, first, false);
      tile::finish_product<0>(part);
      if (first + width == C.block_columns) stages_.release();
      part.for_each([&](float value, int row, int column) { sums.at(row, first / 4 + column) += value; });
    }
  }

  Pipeline stages_;
};

/// The interface of what writes the weight while the product runs.
struct NoSupplier {
  /// Run by each warp beside the producer, with 40 registers.
  WARPFIT_DEVICE void work() const {}
  /// Returns once TMA may read the weight's rows for this tile.
  WARPFIT_DEVICE void await(int /*first_column*/) const {}
};

template <Config C, typename Supplier = NoSupplier>
WARPFIT_DEVICE void multiply_hopper(const HopperArguments& arguments, const Supplier& supplier = {}) {
  constexpr bool short_of_registers = C.warps() > 4;
  HopperGemm<C> block(ptx::shared_base());
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) block.initialise(arguments);
  if constexpr (C.cluster_blocks > 1) {
    ptx::sync_cluster();
  } else {
    ptx::sync_block();
  }
  if (!may_start<C>(arguments.common)) return;

  if (warp < 4) {
    if constexpr (short_of_registers) ptx::shrink_registers<40>();
    if (warp == 0) {
      block.produce(arguments, supplier);
    } else if constexpr (C.collective == Collective::all_gather) {
      parallel::send_shard(arguments.common.exchange);
    } else if constexpr (C.relays()) {
      block.relay(arguments, warp - 1);
    } else {
      supplier.work();
    }
  } else {
    if constexpr (short_of_registers) ptx::grow_registers<C.consumer_registers()>();
    block.consume(arguments, warp - 4);
  }
}

}  // namespace warpfit::mm
