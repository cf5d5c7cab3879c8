// Attention over a KV cache, on mma.sync. Decoding is bound by memory, so this one kernel does it on every GPU.
//
// A block takes some packed rows (packed_rows.cuh) of one key head through one share of the batch's keys (split.cuh),
// a sequence at a time. Its warps form a grid. With few rows they all hold the same rows and share out each step's
// keys; with many, as when a prompt is fed in chunks, each holds its own rows and sees all the keys.
//
// Keys come through one of two streams: by TMA where the GPU, the pages and the tiling allow (box_stream.cuh), and
// else by the threads' own copies (key_stream.cuh).
//
// Each warp keeps its own softmax, so the only barriers in the loop are the stream's. After a sequence the warps leave
// their records in shared memory, over the tiles, and the block merges them.
#pragma once

#include "kernels/attention/cache/box_stream.cuh"
#include "kernels/attention/cache/float8_products.cuh"
#include "kernels/attention/cache/key_stream.cuh"
#include "kernels/attention/cache/packed_rows.cuh"
#include "kernels/attention/cache/records.cuh"
#include "kernels/attention/cache/split.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/tile/fault.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/warp_mma.cuh"

namespace warpfit::attn::cache {

/// The type in which the tensor cores multiply. FP8 is widened to fp16, which holds it exactly.
template <AttendConfig Config>
inline constexpr Element product_element = Config.float8() ? Element::float16 : tile::mma_element<Config.element>;

/// Queries that must be narrowed pass through registers, however the keys travel.
template <AttendConfig Config>
inline constexpr tile::Copy query_copy =
    Config.copy == tile::Copy::async && product_element<Config> != Config.element ? tile::Copy::chunks
                                                                                  : tile::Copy{Config.copy};

template <AttendConfig Config>
using QueryLoader =
    tile::Loader<Config.element, tile::SharedTile<Config.block_rows(), 2 * Config.head_size>,
                 Config.warps() * warp_size, query_copy<Config>, tile::Scales::independent, product_element<Config>>;

/// What one block works on.
struct Assignment {
  int share;
  int key_head;
  int first_column;
  PackedRows rows;
};

/// Neighbouring blocks read neighbouring heads, and the last rows, which see most, come first.
template <AttendConfig Config>
WARPFIT_DEVICE Assignment assignment(const AttendArguments& arguments) {
  const int index = ptx::block_index() / Config.value_chunks;
  const int above_heads = arguments.key_heads.quotient(index);
  const int key_head = index - above_heads * arguments.key_heads.value;
  const int share = arguments.row_blocks.quotient(above_heads);
  const int first_row = ((share + 1) * arguments.row_blocks.value - 1 - above_heads) * Config.block_rows();
  const int group = arguments.group.value;
  return {share,
          key_head,
          ptx::block_index() % Config.value_chunks * Config.value_size,
          {arguments.group, key_head * group, first_row,
           min(arguments.shape.queries * group - first_row, Config.block_rows())}};
}

template <AttendConfig Config>
WARPFIT_DEVICE SharedAddress record_in_block(int key_warp, int row) {
  return ptx::shared_base() + (key_warp * Config.block_rows() + row) * record_bytes(Config.value_size);
}

/// Ends a warp's softmax.
template <AttendConfig Config>
WARPFIT_DEVICE void leave_records(int rows, int key_warp, int first_row, const Softmax<Config.row_tiles>& softmax,
                                  tile::Accumulator<Config.row_tiles, Config.value_size>& output) {
  const auto store = [](SharedAddress to, float value) { ptx::store_shared(to, Words<1>{{ptx::to_bits(value)}}); };
#pragma unroll
  for (int n = 0; n < 2 * Config.row_tiles; ++n) {
    const RowResult result = softmax.finish(n, -infinity);
    const int row = first_row + tile::lane_row() + tile::row_offset(n);
    if (row >= rows) continue;
    const SharedAddress record = record_in_block<Config>(key_warp, row);
    output.for_each_in(n, [&](float value, int held) {
      const int column = Config.float8() ? float8_output_column(held) : tile::lane_column() + tile::column_offset(held);
      store(record + 4 * column, value * result.factor);
    });
    if (tile::lane_column() == 0) store(record + 4 * Config.value_size, result.lse);
  }
}

template <AttendConfig Config>
WARPFIT_DEVICE void merge_warps(const AttendArguments& arguments, const Assignment& work, const Part& part,
                                bool faulty) {
  constexpr uint32_t not_a_number = 0x7fffffffU;
  constexpr int quads = Config.value_size / 4;
  for (int index = ptx::thread_index(); index < work.rows.count * quads; index += Config.warps() * warp_size) {
    const int row = index / quads;
    const int column = index % quads * 4;
    Merged merged;
#pragma unroll
    for (int key_warp = 0; key_warp < Config.key_warps; ++key_warp) {
      const SharedAddress record = record_in_block<Config>(key_warp, row);
      const uint32_t lse = faulty ? not_a_number : ptx::load_shared<1>(record + 4 * Config.value_size).word[0];
      RecordSlice{ptx::load_shared<4>(record + 4 * column), ptx::from_bits(lse)}.add_to(merged);
    }

    const Place place{work.rows.query(row), work.rows.head(row), work.first_column + column};
    if (part.parts.count > 1) {
      store_record(arguments.results, arguments.shape, part.parts.place_of(part.index), place, merged);
    } else {
      store_result<Config.element>(arguments.results, arguments.shape, arguments.scoring, part.batch, place, merged);
    }
  }
}

/// Also moves the share on: with boxes while the first keys are on their way, but the other stream and the taller
/// tilings have no registers for two parts.
template <AttendConfig Config, typename Stream>
WARPFIT_DEVICE void attend_part(const AttendArguments& arguments, const Assignment& work, Share<Config>& share,
                                Stream& stream) {
  using tile::Sum;
  constexpr Element type = product_element<Config>;
  constexpr bool scaled = type != Config.cache_element;
  constexpr AttendStorage storage(Config);

  const Shape& shape = arguments.shape;
  const Scoring& scoring = arguments.scoring;
  const Part part = share.part();
  const int batch = part.batch;
  const CachedSequence& sequence = part.sequence;
  const Band band(shape.queries, sequence.keys, scoring.reach);
  const Range keys = part.steps_with(band.keys_of_any(work.rows.queries()), Config.block_keys());

  const SharedAddress shared = ptx::shared_base();
  QueryLoader<Config> queries({shared});
  queries.start_rows(shape.head_size, arguments.q.column_stride, [&](int pass) {
    const int row = queries.row_of(pass);
    const int64_t offset = arguments.q.offset(batch, work.rows.head(row), work.rows.query(row)) +
                           queries.own_column() * arguments.q.column_stride;
    return tile::GlobalRow{tile::element_at<Config.element>(arguments.q.data, offset), row < work.rows.count};
  });
  stream.open(arguments, slots_of(sequence, keys));
  if constexpr (Config.boxes != 0) share.advance(arguments);
  // A KeyStream's first wait and barrier cover the queries too.
  if constexpr (Config.boxes != 0 || query_copy<Config> != tile::Copy::async) queries.finish();
  if constexpr (Config.boxes != 0) ptx::sync_block();

  const int warp = tile::warp_index();
  const int key_warp = warp % Config.key_warps;
  const int first_row = warp / Config.key_warps * Config.row_tiles * 16;
  const int own_keys = key_warp * Config.warp_keys;
  const auto own_queries = queries.tile().from_row(first_row);
  const auto descale = [&](const Store& store) {
    return Config.float8() ? tile::widened_float8_scale * load_descale(store, batch, work.key_head) : 1.0F;
  };
  const float score_scale = queries.scale() * descale(arguments.keys);
  const PackedScorer<Config.scores, Config.row_tiles, Config.warp_keys> scorer(scoring, band, batch, work.rows,
                                                                               first_row);
  Softmax<Config.row_tiles> softmax(score_unit<Config.scores>(scoring));
  tile::Accumulator<Config.row_tiles, Config.value_size> output;
  output.clear();

  for (int first_key = keys.begin; first_key < keys.end; first_key += Config.block_keys()) {
    stream.advance(arguments);

    tile::Accumulator<Config.row_tiles, Config.warp_keys> scores;
    scores.clear();
    if constexpr (const auto step_keys = stream.keys().from_row(own_keys); Config.float8()) {
      add_float8_scores(scores, own_queries, step_keys);
    } else {
      tile::multiply_add<type, Sum::along_rows>(scores, tile::SharedOperand(own_queries), step_keys);
    }
    if constexpr (scaled) scores.scale(score_scale * stream.key_scale());
    scorer.apply(scores, scoring, first_key + own_keys);
    softmax.absorb(scores).apply(output);

    // The output counts in units of v's scale.
    if (const int growth = stream.value_growth(); growth > 0) {
      output.scale(ptx::exp2(static_cast<float>(-growth)));
    }
    tile::Operand<Config.row_tiles, Config.warp_keys> weights;
    tile::narrow<type>(weights, scores);
    if constexpr (const auto step_values = stream.values().from_row(own_keys); Config.float8()) {
      add_float8_values(output, weights, step_values);
    } else {
      tile::multiply_add<type, Sum::down_columns>(output, weights, step_values);
    }
  }
  stream.close();

  if constexpr (scaled) output.scale(stream.value_scale() * descale(arguments.values));
  leave_records<Config>(work.rows.count, key_warp, first_row, softmax, output);
  const Fault own_fault = ptx::any_lane(stream.met_bad_page()) ? Fault::cache_page : sequence.fault;
  if (tile::lane_index() == 0) {
    if (own_fault != Fault::none) tile::report(arguments.fault, own_fault, batch);
    ptx::store_shared(shared + storage.faults + 4 * warp, Words<1>{{static_cast<uint32_t>(own_fault)}});
  }
  ptx::sync_block();

  const uint32_t fault =
      ptx::load_shared<1>(shared + storage.faults + 4 * (tile::lane_index() % Config.warps())).word[0];
  merge_warps<Config>(arguments, work, part, ptx::any_lane(fault != 0));
  const bool is_first = part.index == 0 && work.key_head == 0 && work.rows.first == 0 && work.first_column == 0;
  if (arguments.shares != 0 && is_first && ptx::thread_index() == 0) {
    ptx::store_global(arguments.results.parts + batch, part.parts);
  }
  if constexpr (Config.boxes == 0) share.advance(arguments);
}

/// Waits for the kernel's turn. Working out a share takes a microsecond, so where the kernel may have started early, it
/// does that first, and afterwards only checks that the index data has stayed as it was.
template <AttendConfig Config, typename Stream>
WARPFIT_DEVICE Share<Config> share_in_turn(const AttendArguments& arguments, const Assignment& work,
                                           const Stream& stream) {
  if constexpr (target_has<Feature::tensor_copy>) {
    if (Config.boxes != 0 || Share<Config>::holds_all(arguments)) {
      const Share<Config> guess(arguments, work.share, PeekIndex{});
      if constexpr (Config.boxes != 0) {
        if (guess.has_part()) stream.prefetch(arguments, slots_of(guess.part().sequence, guess.part().keys));
      }
      tile::take_turn_in_stream();
      if (guess.stands(arguments)) return guess;
    } else {
      tile::take_turn_in_stream();
    }
  }
  return {arguments, work.share, LoadIndex{}};
}

template <AttendConfig Config, typename Stream>
WARPFIT_DEVICE void attend_share(const AttendArguments& arguments) {
  const Assignment work = assignment<Config>(arguments);
  Stream stream(arguments, work.key_head, work.first_column);
  for (auto share = share_in_turn<Config>(arguments, work, stream); share.has_part();) {
    attend_part<Config>(arguments, work, share, stream);
    // The next part's keys will overwrite the records.
    if constexpr (Config.boxes != 0) ptx::fence_async_proxy();
    ptx::sync_block();
  }
}

template <AttendConfig Config>
WARPFIT_DEVICE void attend(const AttendArguments& arguments) {
  if constexpr (Config.boxes != 0) {
    attend_share<Config, BoxStream<Config>>(arguments);
  } else {
    attend_share<Config, KeyStream<Config>>(arguments);
  }
}

}  // namespace warpfit::attn::cache
