// Brings q, k and v into the form of format.hpp, in one pass. What stays in 16 bits is copied if the forward kernel
// cannot read it as it is.
//
// A block of threads takes one head of one block of tokens, of q or of k and then v, and holds it in registers until
// its scales are known.
#pragma once

#include "kernels/attention/quantized/int8_tokens.cuh"
#include "kernels/attention/quantized/staged_values.cuh"

namespace warpfit::attn {

/// Copies tokens as aligned 16-bit numbers, times their descale factor. `tokens` is the place of their sequence.
template <PrepareConfig Config, int Rows, int Columns>
WARPFIT_DEVICE void widen(const PreparedOperand& operand, const TokenBlock& block, Range tokens, int columns,
                          float descale) {
  const Tokens<Config> source(operand.from, block, tokens.begin, columns);
  const int end = min((block.block + 1) * Rows, tokens.end - tokens.begin);
  for (int token = block.block * Rows + ptx::thread_index() / 4; token < end; token += prepare_quads) {
    Chunk<Config.input> chunks[Columns / 32];
    for_own_chunks<Columns>([&](int i, int column) { chunks[i] = source.load(token, column, true); });
    for_own_chunks<Columns>([&](int i, int column) {
      Words<4> words;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        words.word[j] = tile::pack<Config.widened>(chunks[i].at(2 * j) * descale, chunks[i].at(2 * j + 1) * descale);
      }
      const int64_t index = operand.to.offset(block.batch, block.head, tokens.begin + token) + column;
      ptx::store_global(tile::element_at<Config.widened>(operand.to.data, index), words);
    });
  }
}

template <PrepareConfig Config>
WARPFIT_DEVICE void prepare_queries(const PrepareArguments& arguments, const TokenBlock& block) {
  if constexpr (Config.int8_queries) {
    quantize_queries<Config>(arguments, block);
  } else {
    // The scales of quantized keys lack their descale factor.
    const auto factor = [&](const PreparedOperand& operand) {
      return block.owned ? descale_of<Config>(operand, block.batch, arguments.group.quotient(block.head)) : 0.0F;
    };
    const Range tokens{block.sequence.first_query, block.sequence.first_query + block.sequence.queries};
    widen<Config, Config.block_queries, Config.head_size>(
        arguments.q, block, tokens, arguments.shape.head_size,
        factor(arguments.q) * (Config.int8_scores ? factor(arguments.k) : 1.0F));
  }
}

template <PrepareConfig Config>
WARPFIT_DEVICE void prepare_keys_and_values(const PrepareArguments& arguments, const TokenBlock& block) {
  const Shape& shape = arguments.shape;
  const Range tokens{block.sequence.first_key, block.sequence.first_key + block.sequence.keys};
  const auto factor = [&](const PreparedOperand& operand) {
    return descale_of<Config>(operand, block.batch, block.head);
  };
  int large_key = no_key;
  if constexpr (Config.int8_scores) {
    large_key = quantize_keys<Config>(arguments, block);
  } else {
    widen<Config, Config.block_keys, Config.head_size>(arguments.k, block, tokens, shape.head_size,
                                                       factor(arguments.k));
  }
  if constexpr (Config.staging != Staging::none) {
    stage_values<Config>(arguments, block, large_key);
  } else if constexpr (Config.input == Element::float8_e4m3) {
    widen<Config, Config.block_keys, Config.value_size>(arguments.v, block, tokens, shape.value_size,
                                                        factor(arguments.v));
  }
}

/// The blocks for k and v come first, because they take longer.
template <PrepareConfig Config>
WARPFIT_DEVICE void prepare_operands(const PrepareArguments& arguments) {
  tile::take_turn_in_stream();
  const int of_queries = ptx::block_index() - arguments.key_blocks.count;
  if (of_queries < 0) {
    const TokenBlock block = token_block<Config>(arguments.key_blocks, arguments.shape, ptx::block_index());
    if (block.owned) prepare_keys_and_values<Config>(arguments, block);
  } else if constexpr (Config.block_queries != 0) {
    const TokenBlock block = token_block<Config>(arguments.query_blocks, arguments.shape, of_queries);
    if (block.exists) prepare_queries<Config>(arguments, block);
  }
}

}  // namespace warpfit::attn
