// Turns queries and keys into int8. The four lanes of a quad share a token.
#pragma once

#include "kernels/attention/quantized/magnitude.cuh"
#include "kernels/attention/quantized/source.cuh"

namespace warpfit::attn {

WARPFIT_DEVICE uint8_t* row_of(const Matrices& tokens, const TokenBlock& block, int token) {
  return tile::element_at<Element::float16>(tokens.data, tokens.offset(block.batch, block.head, token));
}

template <PrepareConfig Config>
WARPFIT_DEVICE void quantize_queries(const PrepareArguments& arguments, const TokenBlock& block) {
  constexpr int passes = ceil_div(Config.block_queries, prepare_quads);
  const Sequence& sequence = block.sequence;
  const Tokens<Config> tokens(arguments.q.from, block, sequence.first_query, arguments.shape.head_size);
  const int first = block.block * Config.block_queries + ptx::thread_index() / 4;
  const int end = min((block.block + 1) * Config.block_queries, sequence.queries);
  Chunk<Config.input> chunks[passes][Config.head_size / 32];
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    const int query = first + pass * prepare_quads;
    for_own_chunks<Config.head_size>(
        [&](int i, int column) { chunks[pass][i] = tokens.load(query, column, query < end); });
  }

  const int key_head = arguments.group.quotient(block.head);
  const float* centre = sequence.keys > 0 ? centres_of(arguments.terms, block.batch, key_head) : nullptr;
  const float descale =
      descale_of<Config>(arguments.q, block.batch, key_head) * descale_of<Config>(arguments.k, block.batch, key_head);
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    Quarter<Config.head_size> own;
#pragma unroll
    for (int i = 0; i < own.size; ++i) own.values[i] = chunks[pass][i / 8].at(i % 8);
    const bool exists = first + pass * prepare_quads < end;
    const int token = sequence.first_query + first + pass * prepare_quads;
    Words<2> bytes[Config.head_size / 32];
    const auto [scale, shift] =
        own.quantize_query(centre, [&](int i, int, const Words<2>& chunk) { bytes[i] = chunk; });
    if (!exists) continue;
    uint8_t* row = row_of(arguments.q.to, block, token);
    for_own_chunks<Config.head_size>([&](int i, int column) { ptx::store_global(row + column, bytes[i]); });
    if (tile::lane_column() != 0) continue;
    const Matrices& terms = arguments.terms.queries;
    ptx::store_global(static_cast<QueryTerms*>(terms.data) + terms.offset(block.batch, block.head, token),
                      QueryTerms{scale * descale, shift * descale});
  }
}

/// A warp has eight adjacent keys in each pass, so those that share a scale are in groups of eight lanes.
/// Returns the place in the block of the largest key, if that is over twice as large as all of another group.
template <PrepareConfig Config>
WARPFIT_DEVICE int quantize_keys(const PrepareArguments& arguments, const TokenBlock& block) {
  constexpr int passes = ceil_div(Config.block_keys, prepare_quads);
  const Sequence& sequence = block.sequence;
  const Tokens<Config> tokens(arguments.k.from, block, sequence.first_key, arguments.shape.head_size);
  const KeyRanks<Config> ranks(arguments, block);
  const int first = block.block * Config.block_keys + ptx::thread_index() / 4;
  const int end = min((block.block + 1) * Config.block_keys, sequence.keys);
  const float* centre = centres_of(arguments.terms, block.batch, block.head);

  Rank rank[passes];
  Chunk<Config.input> chunks[passes][Config.head_size / 32];
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    const int key = first + pass * prepare_quads;
    rank[pass] = key < end ? ranks.of(key) : Rank::hidden;
    for_own_chunks<Config.head_size>(
        [&](int i, int column) { chunks[pass][i] = tokens.load(key, column, rank[pass] != Rank::hidden); });
  }

  Quarter<Config.head_size> own[passes];
  for_own_chunks<Config.head_size>([&](int i, int column) {
    float middle[8];
    load_floats(middle, centre + column);
#pragma unroll
    for (int j = 0; j < 8 * passes; ++j) {
      const float kept = rank[j / 8] == Rank::hidden ? 0.0F : 1.0F;
      own[j / 8].values[8 * i + j % 8] = ptx::fma(middle[j % 8], -kept, chunks[j / 8][i].at(j % 8));
    }
  });
  Magnitude magnitude;
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    own[pass].rotate();
    magnitude.include(own[pass].values, rank[pass], ptx::thread_index() / 4 + pass * prepare_quads);
  }
  magnitude.share<8>();
  magnitude.share_among_warps(key_exchange);

  uint8_t* row = row_of(arguments.k.to, block, sequence.first_key + first);
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    const int key = first + pass * prepare_quads;
    if (key >= end) break;
    own[pass].round(magnitude.value(), Config.ranked, [&](int, int column, const Words<2>& bytes) {
      ptx::store_global(row + pass * prepare_quads * Config.head_size + column, bytes);
    });
  }
  if (ptx::thread_index() < warp_size && ptx::thread_index() % 8 == 0) {
    ptx::store_global(&scales_of<Config>(arguments, block, ptx::thread_index() / 8)->keys,
                      magnitude.value() * (1.0F / 127.0F));
  }

  const float of_group = magnitude.value();
  magnitude.share<warp_size, 8>();
  return ptx::any_lane(magnitude.value() > 2.0F * of_group) ? magnitude.tag() : no_key;
}

}  // namespace warpfit::attn
