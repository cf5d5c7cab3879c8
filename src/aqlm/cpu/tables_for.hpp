// Lookup tables for 8-bit codes: with each entry's product with each group of the input at hand, a code costs one
// addition, however long its entry is.
#pragma once

#include "aqlm/cpu/routines.hpp"

namespace warpfit::aqlm::cpu {

// NOLINTBEGIN(*-avoid-c-arrays): core/cpu/instruction_set.hpp says what this code may call.
template <typename Isa>
class TablesFor {
 public:
  static constexpr int features_per_call = 512;

  static void tabulate(const Decoder& decoder, int codebook, int first_entry, const float* input, float* columns,
                       float* table) {
    const int64_t size = decoder.scheme.in_group;
    const float* entries = decoder.entries + codebook * decoder.codebook_size + first_entry * size;
    for (int entry = 0; entry < table_slice; ++entry) {
      for (int64_t i = 0; i < size; ++i) columns[i * table_slice + entry] = entries[entry * size + i];
    }
    table += int64_t{codebook} * table_entries + first_entry;
    const int64_t group_stride = int64_t{decoder.scheme.codebooks} * table_entries;
    for (int group = 0; group < decoder.groups; ++group, input += size, table += group_stride) {
      for (int first = 0; first < table_slice; first += vectors * Isa::lanes) {
        typename Isa::Floats sums[vectors]{};
        for (int64_t i = 0; i < size; ++i) {
          const float* column = columns + i * table_slice + first;
          for (int j = 0; j < vectors; ++j) sums[j] += Math::load(column + j * Isa::lanes) * input[i];
        }
        for (int j = 0; j < vectors; ++j) Math::store(table + first + j * Isa::lanes, sums[j]);
      }
    }
  }

  static void look_up(const Decoder& decoder, Span features, const float* table, float* sums) {
    const int64_t stride = decoder.codes.row_stride;
    const uint8_t* codes = static_cast<const uint8_t*>(decoder.codes.data) + features.first * stride;
    const int64_t width = int64_t{decoder.groups} * decoder.scheme.codebooks;
    int64_t first = 0;
    for (; first + strip <= width; first += strip) {
      look_up_strip<strip>(codes + first, stride, features.count, table + first * table_entries, sums);
    }
    for (; first < width; ++first) {
      look_up_strip<1>(codes + first, stride, features.count, table + first * table_entries, sums);
    }
  }

 private:
  using Math = core::VectorMath<Isa>;

  static constexpr int vectors = 4;
  static constexpr int strip = 32;  // Columns of codes whose tables stay in the first-level cache.
  static constexpr int rows_ahead = 16;

  template <int Width>
  static void look_up_strip(const uint8_t* codes, int64_t stride, int count, const float* table, float* sums) {
    for (int feature = 0; feature < count; ++feature, codes += stride) {
      __builtin_prefetch(codes + rows_ahead * stride);  // A processor follows no stride as long as a row.
      sums[feature] += sum_of<Width>(codes, table);
    }
  }

  /// As a tree, so that few additions wait for each other. Loads are the limit, so eight codes share one.
  template <int Width>
  static float sum_of(const uint8_t* codes, const float* table) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    if constexpr (Width <= 8) {
      uint64_t word = 0;
      __builtin_memcpy(&word, codes, Width);
      float sum = table[word & 0xffU];
      for (int64_t i = 1; i < Width; ++i) sum += (table + i * table_entries)[(word >> 8 * i) & 0xffU];
      return sum;
    } else {
      return sum_of<Width / 2>(codes, table) + sum_of<Width / 2>(codes + Width / 2, table + Width / 2 * table_entries);
    }
  }
};
// NOLINTEND(*-avoid-c-arrays)

}  // namespace warpfit::aqlm::cpu
