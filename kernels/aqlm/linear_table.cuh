// One or two rows at a time, for codes of up to 8 bits: a code costs one load of a word from shared memory, whatever
// its group's size. The word holds one row's product in fp32, or two rows' in the input's type. Sums are fp32.
//
// A block owns a strip of the codes in each row of a range of features. It first tabulates the product of every entry
// with the part of the input that each code of the strip stands for. Eight lanes load a feature's strip, two or four
// words each, and each of those words has a table. A line of a table belongs to a code value, and a bank to a lane and
// a byte. The four features of a load go through their bytes in different orders, so that at each step the warp reads
// 32 different banks. strip_sums.cuh adds the strips up.
#pragma once

#include "kernels/aqlm/entries.cuh"
#include "kernels/aqlm/output.cuh"
#include "kernels/aqlm/strip_sums.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/store.cuh"
#include "kernels/tile/warp_mma.cuh"

namespace warpfit::aqlm {
namespace table {

inline constexpr int strip_lanes = table_codes / 4;
inline constexpr int load_features = warp_size / strip_lanes;
inline constexpr int batch_loads = batch_features / load_features;

/// Makes a warp's 16 lines of the tables on tensor cores. A product takes the same code of all eight lanes. Columns
/// beyond the layer's edge get zeros.
template <Config C>
class Tabulator {
 public:
  WARPFIT_DEVICE Tabulator(const Arguments& arguments, const Share& share)
      : line_(16 * tile::warp_index() + tile::lane_row()) {
    static_assert(lines == 16 * block_warps);
    const int first_chunk = (share.part * strip_lanes + tile::lane_row()) * lane_chunks + tile::lane_index() % 4;
#pragma unroll
    for (int row = 0; row < C.batch_rows; ++row) {
      rows_[row] =
          address_of<C.element>(arguments.input, share.first_row + row, 0) + int64_t{first_chunk} * tile::chunk_bytes;
      chunks_left_[row] = row < share.rows ? arguments.layer.in_features / chunk_elements - first_chunk : 0;
      ptx::pin_register(rows_[row]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int entry = (line_ + 8 * i) & C.scheme.code_mask();
      first_entries_[i] =
          tile::element_at<C.element>(arguments.layer.codebooks.data, entry * C.scheme.in_group + tile::lane_column());
      ptx::pin_register(first_entries_[i]);
    }
  }

  WARPFIT_DEVICE void load() {
#pragma unroll
    for (int i = 0; i < books * chunks * 2; ++i) {
      const int chunk = i / 2 / chunks * C.scheme.entries() * chunks + i / 2 % chunks;
      entries_[i / 2 / chunks][i / 2 % chunks][i % 2] =
          tile::load_bits<4>(first_entries_[i % 2] + chunk * tile::chunk_bytes);
    }
#pragma unroll
    for (int row = 0; row < C.batch_rows; ++row) {
#pragma unroll
      for (int i = 0; i < lane_chunks; i += 4) {
        const bool inside = i < chunks_left_[row] && i + tile::lane_index() % 4 < lane_chunks;
        inputs_[row][i / 4] = inside ? ptx::load_global<Words<4>>(rows_[row] + i * tile::chunk_bytes) : Words<4>{};
      }
    }
  }

  /// A barrier of the block, and the wait for `load`. The assembler would wait before it starts the caller's loads, or
  /// for those too if a value's first use is in a loop. So each value meets a zero that is read after the barrier.
  WARPFIT_DEVICE void wait() {
    // In a line that this warp will write.
    const SharedAddress own = ptx::shared_base() + table_bytes + line_ * line_bytes + 4 * tile::lane_index();
    ptx::store_shared(own, Words<1>{});
    ptx::sync_block();
    const uint32_t zero = ptx::load_shared<1>(own).word[0];
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < books * chunks * 2; ++i) entries_[i / 2 / chunks][i / 2 % chunks][i % 2] |= zero;
#pragma unroll
    for (auto& row : inputs_) {
#pragma unroll
      for (int i = 0; i < input_words; ++i) row[i / 4].word[i % 4] |= zero;
    }
  }

  /// Fits two rows' products into the range of their type. Returns what the sums of `own_row` must be multiplied by.
  /// A row that is not finite would spoil the other, so it is replaced by zeros, and its factor by NaN.
  WARPFIT_DEVICE float fit_range(int own_row) {
    constexpr bool is_narrow = C.element == Element::float16;
    constexpr uint32_t exponents = is_narrow ? 0x7c007c00U : 0x7f807f80U;
    uint32_t largest[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * input_words; ++i) {
      largest[i % 2] = ptx::max_halves(largest[i % 2], inputs_[i % 2][i / 8].word[i / 2 % 4] & exponents);
    }
    const uint32_t both = warp_max(ptx::max_halves(ptx::permute_bytes(largest[0], largest[1], 0x5410),
                                                   ptx::permute_bytes(largest[0], largest[1], 0x7632)));
    const int entry_exponent = is_narrow ? largest_entry_exponent() : 0;
    float own_factor = 1.0F;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t exponent = both >> 16 * row & 0xffffU;
      const bool is_finite = exponent != (exponents & 0xffffU);
      // Inputs stay below 2^15, and so do products, of up to 32 terms.
      const int shift =
          is_narrow ? min(min(15, 10 - entry_exponent) - (static_cast<int>(exponent >> 10U) - 14), 15) : 0;
      const float factor = ptx::from_bits((127 + shift) << 23U);
#pragma unroll
      for (int i = 0; i < input_words; ++i) {
        uint32_t& word = inputs_[row][i / 4].word[i % 4];
        if constexpr (is_narrow) word = ptx::fma_pairs<Element::float16>(word, ptx::pack_float16(factor, factor), 0);
        word = is_finite ? word : 0;
      }
      if (row == own_row) own_factor = ptx::from_bits(is_finite ? (127 - shift) << 23U : 0x7fffffffU);
    }
    return own_factor;
  }

  WARPFIT_DEVICE void write() {
#pragma unroll
    for (auto& row : inputs_) {
#pragma unroll
      for (Words<4>& words : row) tile::transpose_in_quad(words);
    }
    // Unrolled, the assembler would start all the products at once, and spill. So the input moves up instead.
#pragma unroll 1
    for (int table = 0; table < C.tables; table += round_tables) {
      write_round(ptx::shared_base() + table * table_bytes);
      constexpr int used = round_tables * lane_chunks / C.tables;
#pragma unroll
      for (auto& row : inputs_) {
#pragma unroll
        for (int i = used; i < lane_chunks; ++i) row[(i - used) / 4].word[(i - used) % 4] = row[i / 4].word[i % 4];
      }
    }
  }

 private:
  static constexpr int books = C.scheme.codebooks;
  static constexpr int chunks = C.entry_chunks();
  static constexpr int lane_chunks = 4 * C.tables / books * chunks;  // Of the input, for one lane's codes.
  /// The tables that are made at once: eight products' worth, but at least a code of every codebook.
  static constexpr int round_tables = C.batch_rows == 1 || books == 8 ? 2 : 1;
  static constexpr int input_words = round_up(lane_chunks, 4);

  /// A lane has the products of two neighbouring lanes' codes. Odd lines swap them, to keep to different banks.
  WARPFIT_DEVICE void write_round(SharedAddress tables) const {
    const bool odd = line_ % 2 != 0;
    const SharedAddress first = tables + line_ * line_bytes + (tile::lane_column() + odd) * tile::chunk_bytes;
#pragma unroll
    for (int table = 0; table < round_tables; ++table) {
      Words<4> chunks[4];
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        const Words<4> words = products(4 * table + byte);
#pragma unroll
        for (int i = 0; i < 4; ++i) chunks[i].word[byte] = odd ? words.word[i ^ 1] : words.word[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = table * table_bytes + i / 2 * 8 * line_bytes;
        ptx::store_shared((first ^ i % 2 * tile::chunk_bytes) + offset, chunks[i]);
      }
    }
  }

  static WARPFIT_DEVICE uint32_t warp_max(uint32_t halves) {
#pragma unroll
    for (int lanes = 1; lanes < warp_size; lanes *= 2)
      halves = ptx::max_halves(halves, ptx::shuffle_xor(halves, lanes));
    return halves;
  }

  /// All finite entries lie below two to this power. It is a barrier of the block.
  [[nodiscard]] WARPFIT_DEVICE int largest_entry_exponent() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < books * chunks * 2; ++i) {
      // One more than the exponent, which makes that of NaN zero.
      const uint32_t word = entries_[i / 2 / chunks][i / 2 % chunks][i % 2];
      largest = ptx::max_halves(largest, ((word & 0x7c007c00U) + 0x04000400U) & 0x7c007c00U);
    }
    const SharedAddress warps = ptx::shared_base();  // Where the tables will be.
    largest = warp_max(largest);
    if (tile::lane_index() == 0) ptx::store_shared(warps + line_ / 4, Words<1>{{largest}});
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < block_warps; i += 4) {
      for (const uint32_t word : ptx::load_shared<4>(warps + 4 * i).word) largest = ptx::max_halves(largest, word);
    }
    ptx::sync_block();
    return static_cast<int>(max(largest >> 16U, largest & 0xffffU) >> 10U) - 15;
  }

  /// The table's words for a lane's code, as the four sums of a product lie.
  [[nodiscard]] WARPFIT_DEVICE Words<4> products(int code) const {
    const auto& entry = entries_[code % books];
    float sums[C.batch_rows][4] = {};
#pragma unroll
    for (int row = 0; row < C.batch_rows; ++row) {
      const auto input = [&](int chunk) {
        const int index = code / books * chunks + chunk;
        return inputs_[row][index / 4].word[index % 4];
      };
#pragma unroll
      for (int i = 0; i < chunks; i += 2) {
        if (i + 1 == chunks) {
          ptx::mma_16x8x8<C.element>(sums[row], entry[i][0], entry[i][1], input(i));
        } else {
          const Words<4> left{{entry[i][0], entry[i][1], entry[i + 1][0], entry[i + 1][1]}};
          tile::mma<C.element>(sums[row], left, input(i), input(i + 1));
        }
      }
    }
    Words<4> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words.word[i] =
          C.batch_rows == 1 ? ptx::to_bits(sums[0][i]) : tile::pack<C.element>(sums[0][i], sums[C.batch_rows - 1][i]);
    }
    return words;
  }

  int line_;
  int chunks_left_[C.batch_rows];
  const uint8_t* rows_[C.batch_rows];
  const uint8_t* first_entries_[2];
  Words<4> inputs_[C.batch_rows][input_words / 4];
  uint32_t entries_[books][chunks][2];
};

template <Config C>
struct Batch {
  Words<C.tables> loads[batch_loads];
};

/// Loads one of a warp's batches after another.
template <Config C>
class BatchStream {
 public:
  /// A lane beyond the layer's edge reads the last codes again, so that its zeros meet no entry that the feature lacks.
  WARPFIT_DEVICE BatchStream(const Layer& layer, const Share& share, int first_feature)
      : stride_(static_cast<uint32_t>(layer.codes.row_stride)),
        feature_(first_feature + tile::lane_index() / strip_lanes),
        end_(share.end_feature) {
    constexpr int lane_codes = 4 * C.tables;
    const int code = (share.part * strip_lanes + tile::lane_index() % strip_lanes) * lane_codes;
    const int row_codes = layer.in_features / C.scheme.in_group * C.scheme.codebooks;
    column_ = row_of_codes<C>(layer, 0) + min(code, row_codes - lane_codes);
    ptx::pin_register(column_);
    ptx::pin_register(stride_);
  }

  /// Beyond the last feature it leaves the codes as they are.
  WARPFIT_DEVICE void fetch(Batch<C>& batch) {
#pragma unroll
    for (int i = 0; i < batch_loads; ++i) {
      uint32_t feature = feature_ + i * load_features;
      ptx::pin_register(feature);  // Or the compiler keeps a pointer for each load, and spills.
      if (feature < end_) batch.loads[i] = ptx::load_global<Words<C.tables>>(column_ + uint64_t{feature} * stride_);
    }
    feature_ += block_warps * batch_features;
  }

 private:
  uint32_t stride_;
  uint32_t feature_;
  uint32_t end_;
  const uint8_t* column_;
};

/// This lane's order of bytes, and their banks.
template <Config C>
class Reader {
 public:
  WARPFIT_DEVICE Reader() {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int byte = step ^ tile::lane_index() / strip_lanes;
      factors_[step] = ptx::shuffle(uint32_t{line_bytes} << 8 * byte, tile::lane_index());
      banks_[step] =
          ptx::shuffle(ptx::shared_base() + 4 * (tile::lane_index() % strip_lanes * 4 + byte), tile::lane_index());
    }
  }

  /// Which sum of a batch this lane gets. With one row, the lanes of a second have copies.
  static WARPFIT_DEVICE int own_row() { return tile::lane_index() / 4 % 2; }
  static WARPFIT_DEVICE int own_feature() {
    return tile::lane_index() % 4 * load_features + tile::lane_index() / strip_lanes;
  }

  [[nodiscard]] WARPFIT_DEVICE float add_up(const Batch<C>& batch) const {
    float sums[2][2];  // For each half of the batch: of its two loads, or of two rows.
#pragma unroll
    for (int half = 0; half < 2; ++half) add_half(sums[half], batch, 2 * half);
    if constexpr (C.batch_rows == 1) {
      const float first = combine(sums[0][0], sums[0][1], 1);
      const float quad = combine(first, combine(sums[1][0], sums[1][1], 1), 2);
      return quad + ptx::shuffle_xor(quad, 4);
    } else {
      const bool is_second = (tile::lane_index() & 2) != 0;
      return combine(is_second ? sums[1][0] : sums[0][0], is_second ? sums[1][1] : sums[0][1], 4);
    }
  }

 private:
  WARPFIT_DEVICE void add_half(float (&sums)[2], const Batch<C>& batch, int load) const {
    if constexpr (C.batch_rows == 1) {
#pragma unroll
      for (int i = 0; i < 8 * C.tables; ++i) {
        const float product = ptx::from_bits(look_up(batch, load + i % 2, i / 2));
        sums[i % 2] = i < 2 ? product : sums[i % 2] + product;
      }
    } else {
      // Tensor cores add pairs up over a quad. Each of its lanes gets the sums of both loads, and keeps those of one.
      float both[4] = {};
#pragma unroll
      for (int code = 0; code < 4 * C.tables; code += 2) {
        const Words<4> pairs{{look_up(batch, load, code), look_up(batch, load + 1, code),
                              look_up(batch, load, code + 1), look_up(batch, load + 1, code + 1)}};
        tile::mma<C.element>(both, pairs, selector_, selector_);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) sums[row] = tile::lane_index() % 2 != 0 ? both[2 + row] : both[row];
    }
  }

  [[nodiscard]] WARPFIT_DEVICE uint32_t look_up(const Batch<C>& batch, int load, int code) const {
    const SharedAddress word = ptx::dot_bytes(batch.loads[load].word[code / 4], factors_[code % 4], banks_[code % 4]);
    return ptx::load_shared<1>(word + code / 4 * table_bytes).word[0];
  }

  /// Lanes that differ in `bit` add their `lower` values up in one of them, and their `upper` ones in the other.
  static WARPFIT_DEVICE float combine(float lower, float upper, int bit) {
    const bool is_upper = (tile::lane_index() & bit) != 0;
    return (is_upper ? upper : lower) + ptx::shuffle_xor(is_upper ? lower : upper, bit);
  }

  uint32_t factors_[4];  // These two come through shuffles, or the compiler would derive them anew for each batch.
  SharedAddress banks_[4];
  uint32_t selector_ = tile::pack<C.element>(1.0F, 0.0F) << tile::lane_row() % 2 * 16;
};

/// Every index and address is worked out before the kernel's turn, while the kernel ahead still runs.
template <Config C, typename Sums>
WARPFIT_DEVICE void multiply(const Arguments& arguments) {
  constexpr int batches_in_flight = C.tables == 2 ? 3 : 2;
  const Share share(arguments, C.batch_rows);
  const int first_feature = share.first_feature + tile::warp_index() * batch_features;
  Tabulator<C> tabulator(arguments, share);
  BatchStream<C> stream(arguments.layer, share, first_feature);
  const Reader<C> reader;
  Sums sums(arguments, share, reader.own_row() * batch_features + reader.own_feature());
  Batch<C> batches[batches_in_flight] = {};

  Entries<C>::prefetch(arguments.layer.codebooks);
  tile::take_turn_in_stream();
  sums.announce_start();
  // Loads return in order, so the tables' come first. The codes are on their way while those are made.
  tabulator.load();
  ptx::sync_warp();
#pragma unroll
  for (Batch<C>& batch : batches) stream.fetch(batch);
  sums.load_ahead();
  tabulator.wait();
  float factor = 1.0F;
  if constexpr (C.batch_rows == 2) factor = tabulator.fit_range(reader.own_row());
  tabulator.write();
  ptx::sync_block();
  sums.claim_batch();

  for (int left = share.end_feature - first_feature; left > 0;) {
#pragma unroll
    for (Batch<C>& batch : batches) {
      if (left <= 0) break;
      const float sum = reader.add_up(batch) * factor;
      stream.fetch(batch);
      sums.put(sum, reader.own_row() < C.batch_rows);
      ptx::sync_warp();
      left -= block_warps * batch_features;
    }
  }
  sums.finish();
}

}  // namespace table

template <Config C>
WARPFIT_DEVICE void linear_table(const Arguments& arguments) {
  if constexpr (C.joins != 0) {
    table::multiply<C, table::StripSums<C>>(arguments);
  } else {
    table::multiply<C, table::PartialSums<C>>(arguments);
  }
}

}  // namespace warpfit::aqlm
