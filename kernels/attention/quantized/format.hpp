// How 8-bit attention stores its operands. The kernels of this folder write them, and the forward kernels read them.
//
// q and k become int8, token by token as they were. A query has a scale of its own. A block of keys has four, one for
// the columns of each lane of a quad, so that a lane needs one factor for each row of scores. The keys lose their
// centre first. That lowers all the scores of a row by the same `shift`, which is restored where it matters.
//
// v is read as it is, or staged: centred, scaled and transposed a block at a time. A block's product with its weights
// is then formed apart, in sums that may be narrow, and added to the output in float32.
#pragma once

#include "kernels/attention/operands.hpp"
#include "kernels/attention/sequences.hpp"
#include "kernels/base.hpp"

namespace warpfit::attn {

/// The form with a footer is for wgmma, and the others for mma.sync.
enum class Staging : int { none, float8, float8_half_sums, float16_half_sums, float8_with_footer };

WARPFIT_HOST_DEVICE constexpr Element staged_element(Staging staging) {
  return staging == Staging::float16_half_sums ? Element::float16 : Element::float8_e4m3;
}

WARPFIT_HOST_DEVICE constexpr bool has_half_sums(Staging staging) {
  return staging == Staging::float8_half_sums || staging == Staging::float16_half_sums;
}

/// A footer is eight more rows of a staged block. The even ones are all 1/4, so that each lane of a quad finds a
/// quarter of its weights' sum in the product. Row `scales_row` starts with the block's scales.
WARPFIT_HOST_DEVICE constexpr int footer_rows(Staging staging) {
  return staging == Staging::float8_with_footer ? 8 : 0;
}
inline constexpr int scales_row = 1;

/// On mma.sync, the largest weight of a row in a staged block is 2 to this power.
WARPFIT_HOST_DEVICE constexpr int top_weight_exponent(Staging staging) { return has_half_sums(staging) ? 4 : 8; }

/// The largest magnitude of a staged value. In fp16, a block's sum must stay below 65504 even with weights of 18, to
/// which 16 can round. Such blocks have up to 128 keys.
WARPFIT_HOST_DEVICE constexpr float largest_staged_value(Staging staging, int block_keys) {
  return !has_half_sums(staging) ? 448.0F : block_keys > 64 ? 28.0F : 56.0F;
}

/// The floats next to this one are the integers, so adding an integer below 2^22 to its bits adds that to its value.
/// Products of int8 are summed onto it, and need no conversion afterwards.
inline constexpr float integer_zero = 0x1.8p23F;

/// On wgmma, they are summed onto a bias that only keeps them positive. A product of 32 bytes that are all 255
/// outweighs 128 elements of q and k.
WARPFIT_HOST_DEVICE constexpr int product_bias(int head_size) { return ceil_div(head_size, 128) * 32 * 255 * 255; }

/// q . k = scale * (the key's scale) * (the product of the integers) + shift.
struct alignas(8) QueryTerms {
  float scale;
  float shift;
};

/// What one lane of a quad needs of a block.
struct alignas(8) BlockScales {
  float keys;
  float values;
};

inline constexpr int block_scale_bytes = 4 * sizeof(BlockScales);

/// Strides count the elements named here.
struct QuantizedTerms {
  Matrices queries;  // QueryTerms, a row for each token.
  Matrices blocks;   // Four BlockScales in a row for each slot.
  Matrices centres;  // One row of float32 for each sequence and key head: the centre of k, then that of v.
};

/// Blocks of keys are kept in numbered slots. Packed sequence number `batch` may leave one unused ahead of its own.
WARPFIT_HOST_DEVICE constexpr int first_slot(bool packed, const Sequence& sequence, int batch, int block_keys) {
  return packed ? sequence.first_key / block_keys + batch : 0;
}

/// Of each stored batch entry and key head.
WARPFIT_HOST_DEVICE constexpr int slot_count(bool packed, const Shape& shape, int block_keys) {
  return ceil_div(shape.keys, block_keys) + (packed ? shape.batch : 0);
}

}  // namespace warpfit::attn
