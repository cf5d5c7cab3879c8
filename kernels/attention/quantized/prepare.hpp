// The configuration and arguments of the kernels that run ahead of 8-bit attention, or of attention on FP8 inputs.
#pragma once

#include "kernels/attention/block_list.hpp"
#include "kernels/attention/quantized/format.hpp"
#include "kernels/tile/divisor.hpp"

namespace warpfit::attn {

inline constexpr int prepare_warps = 8;
inline constexpr int prepare_threads = prepare_warps * warp_size;
inline constexpr int prepare_quads = prepare_threads / 4;
/// The parts of shared memory through which the warps of a block join their results. Each has a word for each thread.
inline constexpr int key_exchange = 0, value_exchange = 1, error_exchange = 2;
inline constexpr int exchange_bytes = 3 * 4 * prepare_threads;
inline constexpr int centre_columns = 32;  // That one block of threads averages.

/// How much a key can count under a mask. Centres are taken from the `shown` keys, and a scale from the highest rank
/// in its group.
enum class Rank : uint8_t {
  hidden,  // From every query. It is stored as the centre.
  faint,   // Every query adds a large negative number. It matters only to rows that see nothing better.
  shown,
};

struct KeyRankConfig {
  Element mask_type;
};

struct KeyRankArguments {
  Matrices mask;
  Matrices ranks;  // One row.
  Reach reach;
  int queries;
  int keys;
  int heads;  // Of the ranks.
  int group;  // The mask's heads for each of them.
};

struct PrepareConfig {
  Element input = Element::float16;
  Element widened = Element::bfloat16;  // What operands become if they are neither quantized nor staged.
  int in_chunks = 0;                    // Eight elements of q, k and v can be loaded as one.
  int head_size = 0;                    // Padded, as the next is.
  int value_size = 0;
  int block_queries = 0;  // Zero where q stays as it is.
  int block_keys = 0;
  int int8_queries = 0;
  int int8_scores = 0;
  Staging staging = Staging::none;
  int packed = 0;
  int ranked = 0;

  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool rewrites_values() const {
    return staging != Staging::none || input == Element::float8_e4m3;
  }

  /// Whether staging rounds the values, so that their mean error must be added to their centre.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr bool recentres() const {
    return staging != Staging::none && input != Element::float8_e4m3;
  }

  /// For the errors, each eight keys of a block get a row of floats.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int shared_bytes() const {
    return exchange_bytes + (recentres() ? block_keys / 8 * error_row_bytes() : 0);
  }
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int error_row_bytes() const { return 4 * value_size + 16; }

  /// Of the kernels that find centres. Their sums are short, unless a mask's ranks must be read.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int centre_warps() const { return ranked != 0 ? prepare_warps : 2; }

  /// The floats of a row of centres.
  [[nodiscard]] WARPFIT_HOST_DEVICE constexpr int centre_size() const {
    return head_size + (staging == Staging::none ? 0 : value_size);
  }
};

/// The blocks of tokens on one side, and their heads.
struct TokenBlocks {
  const ListedBlock* list;  // Of packed sequences.
  tile::Divisor blocks;     // Of each entry of an ordinary batch.
  tile::Divisor heads;
  int count;  // Times the heads.
};

struct PreparedOperand {
  Matrices from;
  Matrices descale;  // float32, 1 x 1 for each key head; or without data.
  Matrices to;       // Of 16-bit units. The rows of staged values are their slots.
};

struct PrepareArguments {
  Shape shape;
  Reach reach;
  tile::Divisor group;
  TokenBlocks query_blocks, key_blocks;
  PreparedOperand q, k, v;
  Matrices ranks;
  Matrices errors;  // float32, a row for each slot: the sums of what staging took from its shown values.
  QuantizedTerms terms;
  int* tiles_taken;  // The forward kernel's counter, which is cleared along the way; or null.
};

}  // namespace warpfit::attn
