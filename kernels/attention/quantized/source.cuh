// Reads the caller's q, k and v, in any type and with any strides, for the kernels that prepare them.
#pragma once

#include "kernels/attention/quantized/prepare.hpp"
#include "kernels/attention/quantized/quarter.cuh"
#include "kernels/tile/elements.cuh"
#include "kernels/tile/float8.cuh"
#include "kernels/tile/fragment.cuh"
#include "kernels/tile/launch_order.cuh"

namespace warpfit::attn {

inline constexpr int no_key = -1;

/// One head's share of a block of tokens.
struct TokenBlock {
  Sequence sequence;
  int batch;
  int head;
  int block;
  bool exists;  // Lists end with spare entries, and hold tokens that no sequence owns.
  bool owned;
};

template <PrepareConfig Config>
WARPFIT_DEVICE TokenBlock token_block(const TokenBlocks& blocks, const Shape& shape, int index) {
  const int entry = blocks.heads.quotient(index);
  const int head = index - entry * blocks.heads.value;
  if constexpr (Config.packed) {
    const auto [segment, block, count] = ptx::load_global<ListedBlock>(blocks.list + entry);
    return {segment.sequence, segment.batch, head, block, count != 0, count != 0 && segment.owner == Owner::sequence};
  } else {
    const int batch = blocks.blocks.quotient(entry);
    return {{0, shape.queries, 0, shape.keys}, batch, head, entry - batch * blocks.blocks.value, true, true};
  }
}

/// Eight adjacent elements of a token, as they lay in memory.
template <Element Type>
struct Chunk {
  Words<2 * bytes_of(Type)> bits;

  [[nodiscard]] WARPFIT_DEVICE float at(int i) const {
    if constexpr (Type == Element::float8_e4m3) {
      const uint32_t pair = tile::widen_float8(bits.word[i / 4], i / 2 % 2);
      return tile::unpack<Element::float16>(pair, i % 2) * tile::widened_float8_scale;
    } else {
      return tile::unpack<Type>(bits.word[i / 2], i % 2);
    }
  }
};

/// The tokens of one sequence and head.
template <PrepareConfig Config>
class Tokens {
 public:
  WARPFIT_DEVICE Tokens(const Matrices& tensor, const TokenBlock& block, int first, int columns)
      : data_(tile::element_at<Config.input>(tensor.data, tensor.offset(block.batch, block.head, first))),
        row_stride_(tensor.row_stride * bytes_of(Config.input)),
        column_stride_(Config.in_chunks ? 1 : tensor.column_stride),
        columns_(columns) {}

  /// Gives zeros past the last column, and without touching memory unless `wanted`.
  [[nodiscard]] WARPFIT_DEVICE Chunk<Config.input> load(int token, int column, bool wanted) const {
    constexpr int bytes = bytes_of(Config.input);
    const uint8_t* first = data_ + token * row_stride_ + bytes * column * column_stride_;
    Chunk<Config.input> chunk{};
    if constexpr (Config.in_chunks) {
      if (wanted && column < columns_) chunk.bits = ptx::load_global<Words<2 * bytes>>(first);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!wanted || column + i >= columns_) continue;
        chunk.bits.word[i * bytes / 4] |= tile::load_bits<bytes>(first + bytes * i * column_stride_)
                                          << (8 * bytes * i % 32);
      }
    }
    return chunk;
  }

 private:
  const uint8_t* data_;
  int64_t row_stride_;  // In bytes.
  int64_t column_stride_;
  int columns_;
};

/// The ranks of one sequence's keys, under the band and the mask.
template <PrepareConfig Config>
class KeyRanks {
 public:
  WARPFIT_DEVICE KeyRanks(const PrepareArguments& arguments, const TokenBlock& block)
      : seen_(Band(block.sequence.queries, block.sequence.keys, arguments.reach)
                  .keys_of_any({0, block.sequence.queries})),
        ranks_(static_cast<const Rank*>(arguments.ranks.data) + arguments.ranks.offset(block.batch, block.head)) {}

  /// Outside this range, all are hidden.
  [[nodiscard]] WARPFIT_DEVICE Range seen() const { return seen_; }

  [[nodiscard]] WARPFIT_DEVICE Rank of(int key) const {
    if (key < seen_.begin || key >= seen_.end) return Rank::hidden;
    return Config.ranked ? ptx::load_global<Rank>(ranks_ + key) : Rank::shown;
  }

 private:
  Range seen_;
  const Rank* ranks_;
};

template <PrepareConfig Config>
WARPFIT_DEVICE float descale_of(const PreparedOperand& operand, int batch, int key_head) {
  if (Config.input != Element::float8_e4m3 || operand.descale.data == nullptr) return 1.0F;
  return tile::load_number<Element::float32>(operand.descale.data, operand.descale.offset(batch, key_head));
}

template <PrepareConfig Config>
WARPFIT_DEVICE int slot_of(const TokenBlock& block) {
  return first_slot(Config.packed, block.sequence, block.batch, Config.block_keys) + block.block;
}

/// The block's scales for one lane of a quad.
template <PrepareConfig Config>
WARPFIT_DEVICE BlockScales* scales_of(const PrepareArguments& arguments, const TokenBlock& block, int lane) {
  const Matrices& scales = arguments.terms.blocks;
  return static_cast<BlockScales*>(scales.data) + scales.offset(block.batch, block.head, slot_of<Config>(block)) + lane;
}

template <PrepareConfig Config>
WARPFIT_DEVICE float* errors_of(const PrepareArguments& arguments, const TokenBlock& block) {
  const Matrices& errors = arguments.errors;
  return static_cast<float*>(errors.data) + errors.offset(block.batch, block.head, slot_of<Config>(block));
}

WARPFIT_DEVICE float* centres_of(const QuantizedTerms& terms, int batch, int key_head) {
  return static_cast<float*>(terms.centres.data) + terms.centres.offset(batch, key_head);
}

}  // namespace warpfit::attn
