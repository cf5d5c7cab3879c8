// Attention's forward pass on mma.sync, for every GPU from Turing on and for every tensor.
//
// A block takes one tile of queries through all the key blocks that it can see, and each warp owns some of its rows.
// Heads too wide for one block's registers are split by output columns, and each block repeats the scores.
//
// Shared memory holds one tile each of q, k and v. The tile of v loads while k is multiplied, and the next tile of k
// while v is. Each of the two barriers in the loop publishes the tile that has arrived and frees the other one.
#pragma once

#include "kernels/attention/forward.hpp"
#include "kernels/attention/query_rows.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/loader.cuh"
#include "kernels/tile/warp_mma.cuh"

namespace warpfit::attn {

/// A tile that is `Prepared` for 8-bit attention is aligned, and is copied as it is.
/// The braces drop a const, which NVRTC 12.1 takes for another type.
template <ForwardConfig Config, bool Prepared, int Rows, int RowBytes, tile::Scales Rule = tile::Scales::independent>
using ForwardLoader = tile::Loader<Prepared ? Element::float16 : Element{Config.element},
                                   tile::SharedTile<Rows, RowBytes>, Config.warps * warp_size,
                                   !Prepared                         ? tile::Copy{Config.copy}
                                   : target_has<Feature::async_copy> ? tile::Copy::async
                                                                     : tile::Copy::chunks,
                                   Rule>;

/// What the tile of v for one block of keys is loaded from.
template <ForwardConfig Config>
WARPFIT_DEVICE tile::GlobalTile value_block(const ForwardArguments& arguments, const SequenceTile& work, int first_key,
                                            int first_column) {
  const Sequence& own = work.sequence;
  if constexpr (Config.staged()) {
    constexpr int units = Config.value_row_bytes() / 2;
    const int64_t index = arguments.v.offset(work.batch, work.key_head, slot_of<Config>(work, first_key));
    return {tile::element_at<Element::float16>(arguments.v.data, index + first_column * units), units, 1,
            first_key < own.keys ? Config.value_size : 0, units};
  } else {
    return matrix_of(arguments.v, work.batch, work.key_head, own.keys, arguments.shape.value_size, own.first_key)
        .from_column(first_column)
        .from_row(first_key);
  }
}

template <ForwardConfig Config>
WARPFIT_DEVICE void forward_portable(const ForwardArguments& arguments) {
  using Rows = QueryRows<Config>;
  using tile::Sum;
  constexpr Element key_type = tile::mma_element<Config.key_type()>;
  constexpr Element value_type = tile::mma_element<Config.value_type()>;
  constexpr bool int8_scores = Config.int8_scores != 0;
  // Where the scores take half of all registers, the next load waits until they have been narrowed.
  constexpr bool loads_late = Config.row_tiles * Config.block_keys >= 256;
  constexpr int block_queries = Config.block_queries();
  constexpr ForwardStorage storage(Config);

  tile::take_turn_in_stream();
  const SequenceTile work = forward_tile<Config>(arguments, ptx::block_index() / Config.value_chunks);
  if (Config.packed && !work.exists) return;
  const Sequence& own = work.sequence;
  const int first_column = ptx::block_index() % Config.value_chunks * Config.value_size;
  const int head_units = int8_scores ? Config.head_bytes() / 2 : arguments.shape.head_size;
  const auto q = matrix_of(arguments.q, work.batch, work.head, own.queries, head_units, own.first_query);
  const auto k = matrix_of(arguments.k, work.batch, work.key_head, own.keys, head_units, own.first_key);

  const SharedAddress shared = ptx::shared_base();
  ForwardLoader<Config, int8_scores, block_queries, Config.head_bytes()> queries({shared});
  ForwardLoader<Config, int8_scores, Config.block_keys, Config.head_bytes()> keys({shared + storage.keys});
  ForwardLoader<Config, Config.staged(), Config.value_rows(), Config.value_row_bytes(), tile::Scales::never_fall>
      values({shared + storage.values});

  const int warp = tile::warp_index();
  queries.start(q.from_row(work.block * block_queries));
  Rows rows(arguments, work, warp);
  keys.start(k.from_row(rows.blocks().first_key()));
  queries.finish();

  typename Rows::Output output;
  output.clear();
  for (bool more = true; more;) {
    const auto block = rows.blocks();
    const BlockScales scales = load_scales<Config>(arguments, work, block.first_key());
    keys.finish();
    ptx::sync_block();
    values.start(value_block<Config>(arguments, work, block.first_key(), first_column));

    const tile::SharedOperand own_queries(queries.tile().from_row(warp * Rows::warp_rows),
                                          tile::fresh_thread_index() % warp_size);
    typename Rows::Scores scores;
    scores.fill(int8_scores ? integer_zero : 0.0F);
    tile::multiply_add<key_type, Sum::along_rows>(scores, own_queries, keys.tile());
    if constexpr (keys.narrows) scores.scale(queries.scale() * keys.scale());

    values.finish();
    ptx::sync_block();
    more = rows.blocks().advance();
    if (more && !loads_late) keys.start(k.from_row(rows.blocks().first_key()));

    const auto rescale = rows.weigh(arguments, scores, block, scales);
    rescale.apply(output);
    // The output counts in units of v's scale.
    if (values.narrows && values.growth() > 0) output.scale(ptx::exp2(static_cast<float>(-values.growth())));
    typename Rows::Weights weights;
    tile::narrow<value_type>(weights, scores);
    if (more && loads_late) keys.start(k.from_row(rows.blocks().first_key()));
    if constexpr (Config.staged()) {
      tile::multiply_add_scaled<value_type, has_half_sums(Config.staging)>(output, weights, values.tile(),
                                                                           rescale.gains);
    } else {
      tile::multiply_add<value_type, Sum::down_columns>(output, weights, values.tile());
    }
  }

  if constexpr (values.narrows) output.scale(values.scale());
  rows.finish(arguments, first_column == 0).store(arguments, output, first_column);
}

}  // namespace warpfit::attn
