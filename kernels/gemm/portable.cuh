// GEMM on mma.sync, for every GPU from Turing on.
//
// A block takes one output tile, or several in rotation where the grid is held to a share of the SMs. Its warps form
// a grid over the tile. All threads load, into a ring of stages; the one barrier of a step publishes the stage that
// has arrived and frees the one that was read last. Without cp.async the ring has two stages, and registers are a
// third.
// A warp reads its operands one slice ahead of its products, so that it has products left to start after the barrier.
//
// In an all-gather, the first blocks are the couriers before they take their tiles.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/parallel/gather.cuh"
#include "kernels/tile/loader.cuh"
#include "kernels/tile/transposed.cuh"

namespace warpfit::mm {

template <Config C>
class PortableGemm {
 public:
  WARPFIT_DEVICE PortableGemm(const Arguments& arguments, const Work& work)
      : arguments_(arguments), work_(work), a_(stage(0).a()), weight_(stage(0).weight()) {}

  WARPFIT_DEVICE void run() {
    constexpr int warps_across = C.block_columns / C.warp_columns;
    const int warp = tile::warp_index();
    const int row = warp / warps_across * 16 * C.row_tiles;
    const int column = warp % warps_across * C.warp_columns;

    Sums<C> sums;
    sums.clear();
#pragma unroll
    for (int step = 0; step < C.stages - 1; ++step) start_loads(step, step);
    finish_loads<C.stages - 2>();
    ptx::sync_block();
    Slice next = read_slice(0, 0, row, column);
    start_loads(C.stages - 1, C.stages - 1);

#pragma unroll 1
    for (int step = 0, slot = 0; step < work_.steps; ++step) {
      if constexpr (narrows) {
        // The sums count in units of both operands' scales.
        if (const int growth = a_.growth() + weight_.growth()) sums.scale(ptx::exp2(static_cast<float>(-growth)));
      }
      Sums<C> part;
      if constexpr (C.promoted) part.clear();
#pragma unroll
      for (int slice = 1; slice <= slices; ++slice) {
        const Slice current = next;
        if (slice < slices) {
          next = read_slice(slot, slice, row, column);
        } else {
          finish_loads<C.stages - 2>();
          ptx::sync_block();
          const int freed = slot;
          slot = slot + 1 == C.stages ? 0 : slot + 1;
          next = read_slice(slot, 0, row, column);
          start_loads(step + C.stages, freed);
        }
        multiply_add(C.promoted ? part : sums, current);
      }
      if constexpr (C.promoted) sums.for_each([&](float& sum, int line, int i) { sum += part.at(line, i); });
    }
    if constexpr (C.copy == tile::Copy::async) finish_loads<0>();

    if constexpr (narrows) {
      sums.scale(min(a_.scale(), weight_.scale()));  // The other way round might overflow.
      sums.scale(max(a_.scale(), weight_.scale()));
    }
    if constexpr (tile::product_scale<C.element> != 1.0F) sums.scale(tile::product_scale<C.element>);
    Epilogue<C, false> epilogue;
    epilogue.take(arguments_, sums, work_.row + row, work_.column + column, work_.split);
    epilogue.store_all(arguments_);
  }

 private:
  // To a loader, two 8-bit elements are one of 16 bits.
  static constexpr Element loaded = bytes_of(C.element) == 2 ? Element{C.element} : Element::float16;
  template <typename Tile>
  using Loader = tile::Loader<loaded, Tile, C.warps() * warp_size, C.copy, tile::Scales::never_fall>;
  static constexpr bool narrows = Loader<typename Stage<C>::A>::narrows;
  static_assert(C.copy == tile::Copy::async || C.stages == 2);

  /// What a warp multiplies for 32 bytes of the sum.
  struct Slice {
    Words<4> a[C.row_tiles];
    Words<4> weight[C.warp_columns / 16];
  };
  static constexpr int slices = C.step_bytes / 32;

  static WARPFIT_DEVICE Stage<C> stage(int slot) { return {ptx::shared_base() + slot * Stage<C>::bytes}; }

  /// Past the last step it loads zeros, which keeps the count of loads in flight the same.
  WARPFIT_DEVICE void start_loads(int step, int slot) {
    const int depth = (work_.first_step + step) * (C.step_bytes / 2);
    const auto part_of = [&](const tile::GlobalTile& operand, bool transposed, int first) {
      tile::GlobalTile part = operand;
      part.column_stride = 1;
      part = part.from_row(transposed ? depth : first).from_column(transposed ? first : depth);
      if (step >= work_.steps) part.columns = 0;
      return part;
    };
    a_.aim_at(stage(slot).a());
    a_.start(part_of(arguments_.a, C.a_transposed, work_.row));
    weight_.aim_at(stage(slot).weight());
    weight_.start(part_of(arguments_.weight, C.weight_transposed, work_.column));
  }

  template <int LaterSteps>
  WARPFIT_DEVICE void finish_loads() {
    a_.template finish<2 * LaterSteps + 1>();
    weight_.template finish<2 * LaterSteps>();
  }

  static WARPFIT_DEVICE Slice read_slice(int slot, int slice, int row, int column) {
    const Stage<C> from = stage(slot);
    const auto a = [&] {
      if constexpr (C.a_transposed) {
        using Columns = tile::FromColumn<typename Stage<C>::A>;
        return tile::TransposedOperand<Columns, C.step_bytes / 2>(Columns{from.a(), row});
      } else {
        return tile::SharedOperand(from.a().from_row(row));
      }
    }();
    using Weight = typename Stage<C>::Weight;
    const tile::RightOperand<sum_of<C.weight_transposed>, Weight> weight(
        {from.weight().base + Stage<C>::offset_of(column)});
    Slice to;
#pragma unroll
    for (int i = 0; i < C.row_tiles; ++i) to.a[i] = a.block(i, slice);
#pragma unroll
    for (int i = 0; i < C.warp_columns / 16; ++i) to.weight[i] = weight.block(i, slice);
    return to;
  }

  static WARPFIT_DEVICE void multiply_add(Sums<C>& sums, const Slice& slice) {
#pragma unroll
    for (int i = 0; i < C.warp_columns / 16; ++i) {
      tile::multiply_block<tile::mma_element<C.element>>(sums, i, slice.a, slice.weight[i]);
    }
  }

  const Arguments& arguments_;
  Work work_;
  Loader<typename Stage<C>::A> a_;
  Loader<typename Stage<C>::Weight> weight_;
};

template <Config C>
WARPFIT_DEVICE void multiply_portable(const Arguments& arguments) {
  constexpr bool gathers = C.collective == Collective::all_gather;
  if (!may_start<C>(arguments)) return;
  if constexpr (gathers) {
    if (ptx::block_index() < arguments.exchange.courier_blocks) parallel::send_shard(arguments.exchange);
  }

  parallel::Arrivals arrivals;
#pragma unroll 1
  for (int index = ptx::block_index(); index < arguments.schedule.tiles; index += ptx::block_count()) {
    const Work work = arguments.schedule.at<C>(index, 0);
    if constexpr (gathers) arrivals.await(arguments.exchange, work.row, C.block_rows);
    PortableGemm<C>(arguments, work).run();
    ptx::sync_block();
  }
}

}  // namespace warpfit::mm
