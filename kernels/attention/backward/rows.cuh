// The small kernels before and after the main one, all bound by memory. A quad of lanes takes a row.
#pragma once

#include "kernels/attention/backward/arguments.hpp"
#include "kernels/attention/query_rows.cuh"
#include "kernels/tile/block_reduce.cuh"
#include "kernels/tile/launch_order.cuh"

namespace warpfit::attn {

/// The row that this lane works on.
template <RowsConfig Config>
struct Row : SequenceTile {
  int index;  // Within the sequence.

  /// The warp has the rows of one `cell` of block `number`.
  WARPFIT_DEVICE Row(const Shape& shape, const RowBlocks& blocks, int number, int cell)
      : SequenceTile(block_at(shape, blocks, number)),
        index(block * blocks.rows + cell * cell_queries + tile::lane_row()) {}

  /// `group` counts the rows of all blocks of queries, in units of `rows_per_block`.
  static WARPFIT_DEVICE Row of_queries(const RowsArguments& arguments, int group) {
    const auto warp = static_cast<uint32_t>(group * rows_warps + tile::warp_index());
    const auto cells = static_cast<uint32_t>(arguments.queries.rows / cell_queries);
    return {arguments.shape, arguments.queries, static_cast<int>(warp / cells), static_cast<int>(warp % cells)};
  }

  static WARPFIT_DEVICE SequenceTile block_at(const Shape& shape, const RowBlocks& blocks, int number) {
    return blocks.list != nullptr ? tile_at<true>(blocks.schedule, shape, blocks.list, number)
                                  : tile_at<false>(blocks.schedule, shape, nullptr, number);
  }

  [[nodiscard]] WARPFIT_DEVICE int token() const { return sequence.first_query + index; }

  /// Calls visit(column) with the first of each 8 columns that are this lane's.
  template <typename Visit>
  static WARPFIT_DEVICE void for_each_chunk(int columns, Visit visit) {
#pragma unroll 4
    for (int column = 4 * tile::lane_column(); column < columns; column += 32) visit(column);
  }

  [[nodiscard]] WARPFIT_DEVICE uint8_t* at(const Matrices& tensor, int of_head, int column) const {
    const int64_t column_stride = Config.in_chunks ? 1 : tensor.column_stride;
    return tile::element_at<Config.element>(tensor.data,
                                            tensor.offset(batch, of_head, token()) + column * column_stride);
  }

  WARPFIT_DEVICE void load(float (&to)[8], const Matrices& tensor, int of_head, int column, int columns) const {
    Words<4> chunk{};
    if constexpr (Config.in_chunks) chunk = ptx::load_global<Words<4>>(at(tensor, of_head, column));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!Config.in_chunks && column + i < columns) {
        chunk.word[i / 2] |= tile::load_bits<2>(at(tensor, of_head, column + i)) << (i % 2 * 16);
      }
      to[i] = tile::unpack<Config.element>(chunk.word[i / 2], i % 2);
    }
  }

  WARPFIT_DEVICE void store(const Matrices& tensor, int of_head, int column, int columns,
                            const float (&from)[8]) const {
    Words<4> chunk;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      chunk.word[i / 2] = tile::pack<Config.element>(from[i / 2 * 2], from[i / 2 * 2 + 1]);
      if (!Config.in_chunks && column + i < columns) {
        ptx::store_global(at(tensor, of_head, column + i), static_cast<uint16_t>(chunk.word[i / 2] >> (i % 2 * 16)));
      }
    }
    if constexpr (Config.in_chunks) ptx::store_global(at(tensor, of_head, column), chunk);
  }

  [[nodiscard]] WARPFIT_DEVICE float number(const Matrices& tensor) const {
    return tile::load_number<Element::float32>(tensor.data, tensor.offset(batch, head, token()));
  }
};

/// A mask such as the lowest float swallows the scores, and the logarithm of their number too: lse is then just the
/// mask's value. Counts the keys that share such a row's weight.
template <RowsConfig Config>
WARPFIT_DEVICE float count_tied_keys(const RowsArguments& arguments, const Row<Config>& row, float lse) {
  const Matrices& mask = arguments.scoring.mask;
  float count = 0.0F;
  if (lse <= -0x1p24F && lse != -infinity) {
    const Range keys = Band(arguments.shape.queries, arguments.shape.keys, arguments.scoring.reach).keys_of(row.index);
    const int64_t line = mask.offset(row.batch, row.head, row.index);
#pragma unroll 8
    for (int key = keys.begin + tile::lane_index() % 4; key < keys.end; key += 4) {
      if (tile::load_number<Config.mask_type>(mask.data, line + key * mask.column_stride) == lse) count += 1.0F;
    }
  }
  return max(tile::row_sum(count), 1.0F);
}

/// Writes the statistics of all queries, up to the end of the last block, and clears what the main kernel adds to.
template <RowsConfig Config>
WARPFIT_DEVICE void prepare_backward(const RowsArguments& arguments) {
  tile::take_turn_in_stream();
  const Shape& shape = arguments.shape;
  const QueryWorkspace& workspace = arguments.workspace;
  const auto row = Row<Config>::of_queries(arguments, ptx::block_index());
  if (ptx::block_index() == 0 && ptx::thread_index() == 0) ptx::store_global(arguments.tiles_taken, 0);
  if (!row.exists || row.owner != Owner::sequence) return;

  float delta = 0.0F;
  float lse = -infinity;
  if (row.index < row.sequence.queries) {
    lse = row.number(arguments.lse);
    if (arguments.grad_lse.data != nullptr && tile::lane_column() == 0) delta = -row.number(arguments.grad_lse);
    row.for_each_chunk(shape.value_size, [&](int column) {
      float out[8];
      float grad_out[8];
      row.load(out, arguments.out, row.head, column, shape.value_size);
      row.load(grad_out, arguments.grad_out, row.head, column, shape.value_size);
#pragma unroll
      for (int i = 0; i < 8; ++i) delta = ptx::fma(out[i], grad_out[i], delta);
    });
  }
  delta = tile::row_sum(delta);

  constexpr int count = statistic_count(Config.mask_type);
  const int64_t first_block = workspace.first_block(row.batch, row.sequence, row.head, arguments.queries.rows);
  float* statistics = workspace.statistics + first_block * count * arguments.queries.rows;
  const auto write = [&](Statistic which, float value) {
    if (tile::lane_column() == 0) ptx::store_global(statistics + statistic_index(row.index, which, count), value);
  };
  constexpr bool additive = Config.mask_type != Element::boolean;
  write(Statistic::offset, lse == -infinity ? lse : lse * (additive ? -1.0F : -log2_e));
  write(Statistic::minus_delta, lse == -infinity ? 0.0F : -delta);
  if constexpr (additive) write(Statistic::excess, -ptx::log2(count_tied_keys(arguments, row, lse)));

  const int first = row.index - tile::lane_row();
  if (workspace.order != Order::any && first == row.block * arguments.queries.rows && tile::lane_index() < max_pieces) {
    ptx::store_global(workspace.turns + (first_block + row.block) * max_pieces + tile::lane_index(), 0);
  }
  const Range cell_rows{first, min(first + cell_queries, row.sequence.queries)};
  if (cell_rows.empty() || !(workspace.cleared || row.band(arguments.scoring.reach).keys_of_any(cell_rows).empty()))
    return;
  for (int column = 0; column < shape.head_size; column += cell_columns) {
    float* cell = workspace.cell(row.batch, row.sequence, row.head, first, column);
    ptx::store_global(cell + 4 * tile::lane_index(), Words<4>{});
  }
}

/// Scales and rounds the sums of dQ.
template <RowsConfig Config>
WARPFIT_DEVICE void round_query_gradient(const RowsArguments& arguments, int group) {
  const Shape& shape = arguments.shape;
  const auto row = Row<Config>::of_queries(arguments, group);
  if (!row.exists || row.index >= row.sequence.queries) return;
  const float scale = as_owned({arguments.scoring.scale, 0.0F}, row.owner).factor;
  row.for_each_chunk(shape.head_size, [&](int column) {
    const float* sums = arguments.workspace.cell(row.batch, row.sequence, row.head, row.index, column) +
                        index_in_cell(tile::lane_row(), column % cell_columns);
    Words<4> halves[2] = {};
    if (row.owner == Owner::sequence) {
      halves[0] = ptx::load_global<Words<4>>(sums);
      halves[1] = ptx::load_global<Words<4>>(sums + 4);
    }
    float gradients[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) gradients[i] = ptx::from_bits(halves[i / 4].word[i % 4]) * scale;
    row.store(arguments.grad_q, row.head, column, shape.head_size, gradients);
  });
}

/// Adds up the parts of dK and dV. They may be many and the rows few, so a lane has only one chunk of one gradient.
template <RowsConfig Config>
WARPFIT_DEVICE void sum_parts(const RowsArguments& arguments, int group) {
  const Shape& shape = arguments.shape;
  const Schedule& schedule = arguments.keys.schedule;
  const Row<Config> row(shape, arguments.keys, arguments.whole_blocks + group, tile::warp_index());
  if (row.index >= shape.keys || (group < schedule.section_tiles.value && row.index < arguments.whole_keys)) return;
  const auto sum = [&](const KeyGradient& gradient, int share, int columns) {
    const int column = share * part_columns + 4 * tile::lane_column();
    if (share < 0 || column >= columns) return;
    float total[8] = {};
#pragma unroll 4
    for (int part = 0; part < arguments.parts; ++part) {
      float term[8];
      row.load(term, gradient.parts, row.key_head, part * columns + column, (part + 1) * columns);
#pragma unroll
      for (int i = 0; i < 8; ++i) total[i] += term[i];
    }
    row.store(gradient.total, row.key_head, column, columns, total);
  };
  const int share = row.head - row.key_head * schedule.group.value;
  sum(arguments.grad_k, share, shape.head_size);
  sum(arguments.grad_v, share - ceil_div(shape.head_size, part_columns), shape.value_size);
}

/// One launch does both, since a small problem would spend as long on starting another as on running it.
template <RowsConfig Config>
WARPFIT_DEVICE void finish_backward(const RowsArguments& arguments) {
  tile::take_turn_in_stream();
  if (ptx::block_index() < arguments.summed_blocks) {
    sum_parts<Config>(arguments, ptx::block_index());
  } else {
    round_query_gradient<Config>(arguments, ptx::block_index() - arguments.summed_blocks);
  }
}

/// A sink is a key whose value is zero, so its gradient is the sum of -P delta. A block takes a head, and each warp
/// whole blocks of queries.
template <RowsConfig Config>
WARPFIT_DEVICE void sum_sink_gradient(const RowsArguments& arguments) {
  tile::take_turn_in_stream();
  constexpr int count = statistic_count(Config.mask_type);
  const QueryWorkspace& workspace = arguments.workspace;
  const int rows = arguments.queries.rows;
  const int heads = arguments.shape.heads;
  const int head = ptx::block_index();
  const float sink = load_sink<Config.element>(arguments.scoring, head);
  float sum = 0.0F;
  // All heads form one section, so they take turns in the schedule.
  for (int number = tile::warp_index() * heads + head; number < arguments.queries.schedule.tiles;
       number += rows_warps * heads) {
    const SequenceTile work = Row<Config>::block_at(arguments.shape, arguments.queries, number);
    if (!work.exists) break;
    sum += as_owned({}, work.owner).factor;
    if (work.owner != Owner::sequence) continue;
    const float* statistics =
        workspace.statistics + workspace.first_block(work.batch, work.sequence, head, rows) * count * rows;
    const int end = min((work.block + 1) * rows, work.sequence.queries);
    for (int query = work.block * rows + tile::lane_index(); query < end; query += warp_size) {
      const int64_t index = arguments.lse.offset(work.batch, head, work.sequence.first_query + query);
      const float lse = tile::load_number<Element::float32>(arguments.lse.data, index);
      const float* minus_delta = statistics + statistic_index(query, Statistic::minus_delta, count);
      if (lse != -infinity) sum += ptx::exp2((sink - lse) * log2_e) * ptx::load_global<float>(minus_delta);
    }
  }
  sum = tile::combine_in_block<rows_warps>(sum, ptx::shared_base(), [](float a, float b) { return a + b; });
  const Matrices& gradient = arguments.grad_sinks;
  if (ptx::thread_index() == 0) ptx::store_global(static_cast<float*>(gradient.data) + gradient.offset(0, head), sum);
}

}  // namespace warpfit::attn
