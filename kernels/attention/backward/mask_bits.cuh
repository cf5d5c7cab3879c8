// A boolean mask as one bit for each of a lane's scores.
//
// A mask's elements lie along the keys, but a lane's scores along the queries. So the warp reads its part ahead of the
// products, while it has registers for the loads, and keeps only a word for each of a lane's keys.
#pragma once

#include "kernels/attention/backward/key_tile.cuh"

namespace warpfit::attn {

template <int RowTiles, int Queries>
class MaskBits {
 public:
  /// The mask from the warp's first key and query on. Beyond `keys` and `queries`, the last elements are read again.
  struct Part {
    const uint8_t* corner;
    int64_t key_stride;
    int64_t query_stride;
    int keys;
    int queries;

    [[nodiscard]] WARPFIT_DEVICE const uint8_t* at(int key, int query, int width = 1) const {
      return corner + min(key, keys - width) * key_stride + min(query, queries - 1) * query_stride;
    }
  };

  /// `in_words` promises that the keys can be read four at a time.
  WARPFIT_DEVICE void read(const Part& part, bool in_words) {
    if (part.query_stride == 0) {
      read_keys(part);
    } else if (in_words) {
      read_words(part);
    } else {
      read_elements(part);
    }
  }

  WARPFIT_DEVICE void hide(tile::Accumulator<RowTiles, Queries>& scores) const {
    scores.for_each([&](float& score, int row, int column) {
      if ((shown_[row] & 1U << bit_of(column)) == 0) score = -infinity;
    });
  }

 private:
  static constexpr int rows = 2 * RowTiles;
  static constexpr int groups = Queries / 8;  // A lane has two queries of each.
  static_assert(groups <= 16);

  static WARPFIT_DEVICE constexpr int bit_of(int column) { return column % 2 * 16 + column / 2; }
  static WARPFIT_DEVICE int key_of(int row) { return tile::lane_row() + tile::row_offset(row); }

  WARPFIT_DEVICE void read_keys(const Part& part) {
#pragma unroll
    for (int row = 0; row < rows; ++row) shown_[row] = tile::load_bits<1>(part.at(key_of(row), 0)) != 0 ? ~0U : 0U;
  }

  WARPFIT_DEVICE void read_elements(const Part& part) {
#pragma unroll
    for (int row = 0; row < rows; ++row) shown_[row] = 0;
#pragma unroll 10
    for (int column = 0; column < 2 * groups; ++column) {
#pragma unroll
      for (int row = 0; row < rows; ++row) {
        const uint32_t element =
            tile::load_bits<1>(part.at(key_of(row), tile::lane_column() + tile::column_offset(column)));
        shown_[row] |= min(element, 1U) << bit_of(column);
      }
    }
  }

  /// Each quad reads 16 keys of one query in every group, and gathers eight groups in the bits of each key's byte.
  WARPFIT_DEVICE void read_words(const Part& part) {
    constexpr int bytes = ceil_div(groups, 8);
    uint32_t gathered[RowTiles][bytes] = {};
#pragma unroll
    for (int group = 0; group < groups; ++group) {
#pragma unroll
      for (int row_tile = 0; row_tile < RowTiles; ++row_tile) {
        const uint32_t word =
            tile::load_bits<4>(part.at(16 * row_tile + 2 * tile::lane_column(), 8 * group + tile::lane_row(), 4));
        const uint32_t nonzero = (((word & 0x7f7f7f7fU) + 0x7f7f7f7fU) | word) & 0x80808080U;
        gathered[row_tile][group / 8] |= nonzero >> (7 - group % 8);
      }
    }
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      shown_[row] = 0;
#pragma unroll
      for (int i = 0; i < 2 * bytes; ++i) {
        const int column = i / 2 * 16 + i % 2;
        const int reader = 4 * (tile::lane_column() + column % 2) + key_of(row % 2) / 4;
        const uint32_t word = ptx::shuffle(gathered[row / 2][i / 2], reader);
        shown_[row] |= (word >> tile::lane_row() % 4 * 8 & 0xffU) << bit_of(column);
      }
    }
  }

  uint32_t shown_[rows] = {};
};

}  // namespace warpfit::attn
