// GEMM on wgmma and TMA.
//
// One block stays on each SM and takes output tiles in rotation. Its first warp is the producer, which streams a and
// the weight through one pipeline. Each of the other warpgroups is a consumer of 64 rows, and stores its last tile
// between the steps of the next.
//
// The blocks of a cluster take tiles one below the other. Each loads its share of the weight's tile for all of them,
// which saves a third of the traffic from L2 and the power that it draws.
//
// Blocks keep pace with each other (pace.cuh), and may share the tiles of the last wave (handover.cuh).
//
// In an all-gather, the three warps beside the producer are the couriers. Otherwise they may write the weight,
// ahead of the tiles that read it.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/handover.cuh"
#include "kernels/gemm/pace.cuh"
#include "kernels/parallel/gather.cuh"
#include "kernels/tile/pipeline.cuh"
#include "kernels/tile/warpgroup_mma.cuh"

namespace warpfit::mm {

template <Config C>
class HopperGemm {
 public:
  WARPFIT_DEVICE explicit HopperGemm(SharedAddress shared) : stages_(shared, shared + C.tiles_end()) {}

  WARPFIT_DEVICE void initialise() const {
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
      for (int i = 0; i < work.steps; ++i) {
        const int step = work.first_step + (backwards ? work.steps - 1 - i : i);
        pace.keep(arguments.pacing);
        stages_.acquire();
        const auto start = [&](Stage<C> stage, SharedAddress barrier) {
          load<C.a_transposed, 1>(stage.a(), arguments.a, work.row, step, barrier);
          load<C.weight_transposed, C.cluster_blocks>(stage.weight(), arguments.weight, work.column, step, barrier);
        };
        stages_.fill(start, arguments.loaded_bytes);
      }
    });
    if constexpr (C.cluster_blocks > 1) stages_.drain();
  }

  WARPFIT_DEVICE void consume(const Arguments& arguments, const Handover& handover, int warp) {
    Epilogue<C> epilogue;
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
      if (work.shared >= 0 && !join_sums<C>(handover, place, sums)) return epilogue.take_nothing();
      epilogue.take(arguments, sums, work.row + 16 * warp, work.column, work.split);
      if constexpr (!defers) epilogue.store_all(arguments);
    });
    if constexpr (defers) epilogue.store_all(arguments);
  }

 private:
  using Pipeline = tile::Pipeline<Stage<C>, C.stages, 2, C.cluster_blocks>;

  /// Whether there are registers to hold a result during the next tile.
  static constexpr bool defers = !C.promoted || C.block_columns <= 128;

  static WARPFIT_DEVICE int member() { return ptx::block_index() & (C.cluster_blocks - 1); }

  template <typename Visit>
  static WARPFIT_DEVICE void for_each_tile(const Schedule& schedule, Visit visit) {
    const int clusters = ptx::block_count() / C.cluster_blocks;
#pragma unroll 1
    for (int index = ptx::block_index() / C.cluster_blocks; index < schedule.end();
         index = schedule.after(index, clusters)) {
      visit(schedule.at<C>(index, member()));
    }
  }

  /// Loads the operand's rows from `first` on. The map's box is one of `Sharers` slices of a panel.
  template <bool Transposed, int Sharers, typename Tile>
  static WARPFIT_DEVICE void load(Tile to, const TensorMap& map, int first, int step, SharedAddress barrier) {
    const int depth = step * (C.step_bytes / 2);
    const int slice = Sharers == 1 ? 0 : member() * (Tile::rows / Sharers);
#pragma unroll
    for (int panel = 0; panel < Tile::panels; ++panel) {
      const SharedAddress place = to.from_row(slice).base + panel * Tile::panel_bytes;
      const int at[5] = {(Transposed ? first : depth) + panel * Tile::swizzle / 2,
                         (Transposed ? depth : first) + slice};
      if constexpr (Sharers == 1) {
        ptx::copy_box(place, map, at, barrier);
      } else {
        ptx::multicast_box(place, map, at, barrier, Sharers);
      }
    }
  }

  /// Starts the stage's product for the columns from `first` on.
  template <int Columns>
  WARPFIT_DEVICE void start_product(tile::Accumulator<1, Columns>& sums, int warpgroup, int first,
                                    bool accumulate) const {
    // In a cluster, the upper bits of a shared address name the block. A descriptor has other fields there.
    const Stage<C> stage{stages_.tile().base & 0x3ffffU};
    const typename Stage<C>::A a{stage.base + Stage<C>::offset_of(64 * warpgroup)};
    const typename Stage<C>::Weight weight{stage.weight().base + Stage<C>::offset_of(first)};
    ptx::wgmma_fence();
#pragma unroll
    for (int part = 0; part < C.step_bytes / 32; ++part) {
      ptx::wgmma<C.element, Columns, C.a_transposed, C.weight_transposed>(
          sums.sums[0], tile::descriptor<sum_of<C.a_transposed>>(a, part),
          tile::descriptor<sum_of<C.weight_transposed>>(weight, part), accumulate || part > 0);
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
  if (warp == 0 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(arguments.a);
    ptx::prefetch_tensor_map(arguments.weight);
    block.initialise();
  }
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
    } else {
      supplier.work();
    }
  } else {
    if constexpr (short_of_registers) ptx::grow_registers<232>();
    block.consume(arguments.common, arguments.handover, warp - 4);
  }
}

}  // namespace warpfit::mm
