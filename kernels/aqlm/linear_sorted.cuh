// One row, for a codebook that shared memory cannot hold, from codes that were sorted ahead of time.
//
// A block holds one part of the codebook and one strip of the input, and reads only the list that the sorting made for
// that part, for each feature of its range. Each code in a list comes with its position in the strip. Lists have one
// length, so a few codes lie in another part's list, and those are looked up in global memory: any order gives the same
// sum, and a good one only makes it fast.
//
// Eight lanes take a feature. Each has a copy of the input in banks of its own, and the sorting gives it mostly entries
// from those banks. The tensor cores multiply every quad's entries by every quad's input, and the diagonal is kept.
#pragma once

#include "kernels/aqlm/entries.cuh"
#include "kernels/aqlm/output.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/warp_mma.cuh"

namespace warpfit::aqlm {
namespace sorted {

/// A lane's share of a record: the codes, the low bytes of their positions, and the ninth bits.
struct Record {
  Words<4> codes;
  Words<2> low;
  uint32_t high;

  WARPFIT_DEVICE void load(const uint8_t* record) {
    codes = ptx::load_global<Words<4>>(record + 16 * tile::lane_index());
    low = ptx::load_global<Words<2>>(record + 16 * warp_size + 8 * tile::lane_index());
    high = tile::load_bits<1>(record + 24 * warp_size + tile::lane_index());
  }
};

/// A block's strip of the input, in shared memory after the entries: a line of copies for each group.
template <Config C>
class InputStrip {
 public:
  /// With all the threads of the block. A barrier must follow.
  WARPFIT_DEVICE InputStrip(const Arguments& arguments, int row, int strip) {
    constexpr int threads = C.warps * warp_size;
    constexpr int turns = ceil_div(groups * line_chunks, threads);
    Words<4> chunks[turns];
#pragma unroll
    for (int i = 0; i < turns; ++i) {
      const int column = (strip * groups + (i * threads + ptx::thread_index()) / line_chunks) * chunk_elements;
      const bool inside = column < arguments.layer.in_features;
      chunks[i] = inside ? ptx::load_global<Words<4>>(address_of<C.element>(arguments.input, row, column)) : Words<4>{};
    }
#pragma unroll
    for (int i = 0; i < turns; ++i) {
      const int index = i * threads + ptx::thread_index();
      const auto& [word] = chunks[i];
      if (index < groups * line_chunks)
        ptx::store_shared(address(index), Words<4>{{word[0], word[2], word[1], word[3]}});
    }
  }

  /// The even words of an item's group, and then the odd ones.
  [[nodiscard]] WARPFIT_DEVICE Words<4> chunk(const Record& record, int item) const {
    constexpr uint32_t line_bytes = line_chunks * tile::chunk_bytes;
    const Packed<1> low{record.low.word[item / 4] & (min(groups, 256) - 1U) * 0x01010101U, item % 4};
    const uint32_t high = groups > 256 ? record.high << (15 - item) & 256 * line_bytes : 0;
    return ptx::load_shared<4>(address(0) +
                               low.times<line_bytes>(high | ptx::thread_index() % line_chunks * tile::chunk_bytes));
  }

 private:
  static constexpr int groups = strip_groups(C);

  static WARPFIT_DEVICE SharedAddress address(uint32_t index) {
    return ptx::shared_base() + C.common_bytes() + index * tile::chunk_bytes;
  }
};

/// The entries of the last codes of a record's lists, where another part has them. That is where the sorting puts
/// strays, so they are fetched a record ahead.
template <Config C>
struct Strays {
  Words<4> entries[lane_items / C.steps];

  WARPFIT_DEVICE void load(const Entries<C>& from, const Record& record) {
#pragma unroll
    for (int item = C.steps - 1; item < lane_items; item += C.steps) {
      const auto code = code_in<C>(record.codes.word, item);
      if (!from.holds(0, code)) entries[item / C.steps] = from.global_chunk(0, code, 0);
    }
  }

  /// Whether the warp has others. A load from global memory takes its time even if no lane wants it.
  static WARPFIT_DEVICE bool are_elsewhere(const Entries<C>& from, const Record& record) {
    bool found = false;
#pragma unroll
    for (int item = 0; item < lane_items; ++item) {
      found |= item % C.steps != C.steps - 1 && !from.holds(0, code_in<C>(record.codes.word, item));
    }
    return ptx::any_lane(found);
  }
};

/// The sum of a record's `list`-th four lists. That of the n-th arrives in lane 9n.
template <Config C>
WARPFIT_DEVICE float multiply(const Entries<C>& entries, const InputStrip<C>& input, const Record& record,
                              const Strays<C>& strays, bool strays_elsewhere, int list) {
  float even[4] = {};  // As a left operand, a chunk has its even words in the upper rows,
  float odd[4] = {};   // and its odd words in the lower.
#pragma unroll
  for (int step = 0; step < C.steps; ++step) {
    const int item = list * C.steps + step;
    const auto code = code_in<C>(record.codes.word, item);
    const bool is_last = step == C.steps - 1;
    Words<4> weights = strays.entries[list];
    if ((!is_last && !strays_elsewhere) || entries.holds(0, code)) {
      weights = entries.held_chunk(0, code, 0);
    } else if (!is_last) {
      weights = entries.global_chunk(0, code, 0);
    }
    const Words<4> chunk = input.chunk(record, item);
    tile::mma<C.element>(even, weights, chunk.word[0], chunk.word[1]);
    tile::mma<C.element>(odd, weights, chunk.word[2], chunk.word[3]);
  }
  return even[0] + odd[2] + ptx::shuffle_xor(even[1] + odd[3], 4);
}

}  // namespace sorted

template <Config C>
WARPFIT_DEVICE void linear_sorted(const Arguments& arguments) {
  using namespace sorted;
  constexpr int features = record_features(C.steps);
  const Share share(arguments, 1);
  const int count = ceil_div(share.end_feature - share.first_feature, features);
  const int64_t first = int64_t{share.part} * ceil_div(arguments.layer.out_features, features);
  const uint8_t* records = arguments.sorted_codes + (first + share.first_feature / features) * record_bytes;
  const int warp = tile::warp_index();

  Entries<C>::prefetch(arguments.layer.codebooks);
  tile::take_turn_in_stream();
  const Entries<C> entries(arguments.layer.codebooks, share.part % C.parts);
  // A warp waits for all its loads together, so it starts those of a turn at once, and uses them in the next.
  Record next{};
  Record later{};
  Strays<C> next_strays{};
  const auto fetch = [&](Record& record, int index) {
    if (index < count) record.load(records + int64_t{index} * record_bytes);
  };
  fetch(next, warp);
  fetch(later, warp + C.warps);
  const InputStrip<C> input(arguments, share.first_row, share.part / C.parts);
  next_strays.load(entries, next);
  entries.wait();

  int feature = share.first_feature + warp * features + tile::lane_index() / 8;
  float* to = partial_sum(arguments, share.part, share.first_row, feature);
#pragma unroll 1
  for (int index = warp; index < count; index += C.warps, feature += C.warps * features, to += C.warps * features) {
    const Record record = next;
    const Strays<C> strays = next_strays;
    next = later;
    next_strays.load(entries, next);
    fetch(later, index + 2 * C.warps);
    const auto finish = [&](bool strays_elsewhere) {
#pragma unroll
      for (int list = 0; list < lane_items / C.steps; ++list) {
        const float sum = multiply(entries, input, record, strays, strays_elsewhere, list);
        if (tile::lane_index() % 9 == 0 && feature + 4 * list < share.end_feature)
          ptx::store_global(to + 4 * list, sum);
      }
    };
    // Each case gets code of its own.
    if (Strays<C>::are_elsewhere(entries, record)) {
      finish(true);
    } else {
      finish(false);
    }
  }
}

}  // namespace warpfit::aqlm
