// Looks codes up, a chunk of an entry at a time. The codebooks have no gaps and start on a chunk boundary.
//
// Replicated entries lie in lines of eight chunks that span all the banks. A line holds the same chunk of the same
// entry of every codebook, over and over, and each lane of a quarter warp reads a place of its own. The lanes therefore
// go through the codebooks in different orders, which does not matter to a sum.
#pragma once

#include "kernels/aqlm/linear.hpp"
#include "kernels/features.hpp"
#include "kernels/ptx/bulk.cuh"
#include "kernels/ptx/launch_order.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/packed.cuh"
#include "kernels/ptx/thread.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/tile/fragment.cuh"

namespace warpfit::aqlm {

/// Exchanges each byte with the one whose index differs in the bits of `mask`, which is below 8.
template <int Count>
WARPFIT_DEVICE void exchange_bytes(uint32_t (&words)[Count], uint32_t mask) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const uint32_t low = words[i];
    const uint32_t high = words[min(i + 1, Count - 1)];
    words[i] = ptx::permute_bytes(low, high, 0x3210U ^ (mask * 0x1111U));
    if (i + 1 < Count) words[i + 1] = ptx::permute_bytes(low, high, 0x7654U ^ (mask * 0x1111U));
  }
}

/// One of the unsigned numbers of `Bytes` (1 or 2) bytes in a word.
template <int Bytes>
struct Packed {
  uint32_t word;
  int position;

  [[nodiscard]] WARPFIT_DEVICE uint32_t value() const {
    return word >> (8 * Bytes * position) & ((1U << 8 * Bytes) - 1);
  }

  /// One instruction where the factor is a byte, which makes an address of a code.
  template <uint32_t Factor>
  [[nodiscard]] WARPFIT_DEVICE uint32_t times(uint32_t plus) const {
    if (Factor > 0xffU) return value() * Factor + plus;
    return Bytes == 1 ? ptx::dot_bytes(word, Factor << 8 * position, plus)
                      : ptx::dot_halves(word, Factor << 8 * position, plus);
  }
};

/// Code `index` of some words, without the bits that a code lacks.
template <Config C>
WARPFIT_DEVICE Packed<C.scheme.code_bytes()> code_in(const uint32_t* words, int index) {
  constexpr int word_codes = 4 / C.scheme.code_bytes();
  constexpr uint32_t mask = C.scheme.code_mask() * (word_codes == 4 ? 0x01010101U : 0x00010001U);
  return {words[index / word_codes] & mask, index % word_codes};
}

/// The first of a feature's codes.
template <Config C>
WARPFIT_DEVICE const uint8_t* row_of_codes(const Layer& layer, int feature) {
  return static_cast<const uint8_t*>(layer.codes.data) +
         feature / C.scheme.out_group * layer.codes.row_stride * C.scheme.code_bytes();
}

template <Config C>
class Entries {
 public:
  using Code = Packed<C.scheme.code_bytes()>;

  /// What need not wait for the kernel ahead, with all the threads of the block: sends the codebooks to L2, a share
  /// from each block, and sets up the barrier of a copy in bulk.
  static WARPFIT_DEVICE void prefetch(const Codebooks& codebooks) {
    if constexpr (target_has<Feature::tensor_copy>) {
      constexpr int bytes = all_chunks * tile::chunk_bytes;
      constexpr int piece = 8192;
      if (ptx::thread_index() == 0 && ptx::block_index() < ceil_div(bytes, piece)) {
        const int first = ptx::block_index() * piece;
        ptx::prefetch_global(static_cast<const uint8_t*>(codebooks.data) + first, min(piece, bytes - first));
      }
    }
    if constexpr (copies_in_bulk) {
      if (ptx::thread_index() == 0) {
        ptx::barrier_init(barrier(), 1);
        ptx::barrier_arrive_expecting(barrier(), C.entry_bytes());
        ptx::fence_async_proxy();
      }
      ptx::sync_block();
    }
  }

  /// Starts to fill the beginning of shared memory, with all the threads of the block.
  WARPFIT_DEVICE Entries(const Codebooks& codebooks, int part)
      : global_(static_cast<const Words<4>*>(codebooks.data)),
        shared_(ptx::shuffle(ptx::shared_base(), 0)),
        origin_(C.parts > 1 ? ptx::shuffle(-part * C.part_entries() * entry_size, 0) : 0) {
    if constexpr (replicated) {
      if (has_first_chunk()) first_chunk_ = load_distinct(ptx::thread_index());
      ptx::sync_warp();  // Or the assembler moves that load behind the caller's.
#pragma unroll 8
      for (int first = C.warps * warp_size; first < distinct_chunks; first += C.warps * warp_size) {
        const int index = min(first + ptx::thread_index(), distinct_chunks - 1);
        const Words<4> chunk = load_distinct(index);
        if (index == first + ptx::thread_index()) store_copies(index, chunk);
      }
    } else if constexpr (copies_in_bulk) {
      copy_in_bulk(part);
    } else {
      copy_by_chunks(part);
    }
  }

  /// A barrier of the block, after which `chunk` may be called.
  WARPFIT_DEVICE void wait() const {
    if constexpr (copies_in_bulk) ptx::barrier_wait(barrier(), 0);
    if constexpr (copies_async) ptx::wait_copies<0>();
    if constexpr (replicated) replicate();
    ptx::sync_block();
  }

  /// What `wait` does for replicated entries, but for the barrier.
  WARPFIT_DEVICE void replicate() const {
    if (has_first_chunk()) store_copies(ptx::thread_index(), first_chunk_);
  }

  /// The codebook that this lane reads in a turn.
  static WARPFIT_DEVICE int book(int turn) { return replicated ? turn ^ (ptx::thread_index() & (books - 1)) : turn; }

  /// Where this lane finds chunk `index` of a replicated entry of `book(turn)`.
  [[nodiscard]] WARPFIT_DEVICE SharedAddress own_copy(int turn, Code code, int index) const {
    constexpr uint32_t line_bytes = line_chunks * tile::chunk_bytes;
    const uint32_t place = ((ptx::thread_index() & (line_chunks - 1)) ^ turn) * tile::chunk_bytes;
    return code.template times<C.entry_chunks() * line_bytes>(shared_ + place) + index * line_bytes;
  }

  /// Chunk `index` of an entry of `book(turn)`, or zeros if another part has it.
  [[nodiscard]] WARPFIT_DEVICE Words<4> chunk(int turn, Code code, int index) const {
    if constexpr (replicated) {
      return ptx::load_shared<4>(own_copy(turn, code, index));
    } else if constexpr (C.placement == Placement::shared) {
      if (!holds(turn, code)) return {};
      return held_chunk(turn, code, index);
    } else {
      return global_chunk(turn, code, index);
    }
  }

  [[nodiscard]] WARPFIT_DEVICE bool holds(int book, Code code) const {
    return C.parts == 1 || offset_of(book, code) < static_cast<uint32_t>(C.entry_bytes());
  }

  /// Only for a code that this block `holds`.
  [[nodiscard]] WARPFIT_DEVICE Words<4> held_chunk(int book, Code code, int index) const {
    return ptx::load_shared<4>(shared_ + offset_of(book, code) + index * tile::chunk_bytes);
  }

  [[nodiscard]] WARPFIT_DEVICE Words<4> global_chunk(int book, Code code, int index) const {
    return ptx::load_global<Words<4>>(global_ + (book * book_chunks + code.value() * C.entry_chunks() + index));
  }

 private:
  static constexpr bool replicated = C.placement == Placement::replicated;
  static constexpr bool copies_in_bulk = C.placement == Placement::shared && C.barrier_bytes != 0;
  static constexpr bool copies_async =
      C.placement == Placement::shared && !copies_in_bulk && target_has<Feature::async_copy>;
  static constexpr int books = C.scheme.codebooks;
  static constexpr int entry_size = C.width == 1 ? 0 : C.entry_chunks() * tile::chunk_bytes;  // Else it may overflow.
  static constexpr int book_chunks = max(C.scheme.entries() * entry_size / tile::chunk_bytes, 1);
  static constexpr int all_chunks = books * book_chunks;
  static constexpr int copies = replicated ? line_chunks / books : 1;
  static constexpr int distinct_chunks = C.entry_bytes() / tile::chunk_bytes / copies;

  [[nodiscard]] WARPFIT_DEVICE uint32_t offset_of(int book, Code code) const {
    const uint32_t offset = code.template times<entry_size>(origin_ + book * book_chunks * tile::chunk_bytes);
    return C.overlap == 0 ? offset : offset & (all_chunks * tile::chunk_bytes - 1);
  }

  static WARPFIT_DEVICE bool has_first_chunk() {
    return distinct_chunks >= C.warps * warp_size || ptx::thread_index() < distinct_chunks;
  }

  WARPFIT_DEVICE void store_copies(uint32_t index, const Words<4>& chunk) const {
#pragma unroll
    for (int copy = 0; copy < copies; ++copy) ptx::store_shared(address_of_copy(index, copy), chunk);
  }

  /// All SMs read the same few lines of L2, which serves one request after another, so each chunk is read only once.
  /// Neighbouring lanes take different codebooks, so that their copies go to different banks. With cp.async, that
  /// pattern takes 1.5 us longer.
  [[nodiscard]] WARPFIT_DEVICE Words<4> load_distinct(uint32_t index) const {
    return ptx::load_global<Words<4>>(global_ + index % books * book_chunks + index / books);
  }

  static WARPFIT_DEVICE SharedAddress barrier() { return ptx::shared_base() + C.entry_bytes(); }

  WARPFIT_DEVICE void copy_by_chunks(int part) const {
#pragma unroll 4
    for (int index = ptx::thread_index(); index < distinct_chunks; index += C.warps * warp_size) {
      const int source = (part * C.part_entries() * C.entry_chunks() + index) % uint32_t{all_chunks};
      if constexpr (copies_async) {
        ptx::copy_async(address_of_copy(index, 0), global_ + source, true);
      } else {
        ptx::store_shared(address_of_copy(index, 0), ptx::load_global<Words<4>>(global_ + source));
      }
    }
    if constexpr (copies_async) ptx::commit_copies();
  }

  /// Each warp starts a piece, in two runs where it passes the end of the codebooks.
  WARPFIT_DEVICE void copy_in_bulk(int part) const {
    constexpr int piece = round_up(ceil_div(distinct_chunks, C.warps), line_chunks);
    int index = tile::warp_index() * piece;
    const int end = min(index + piece, distinct_chunks);
    if (!ptx::elect_one()) return;
#pragma unroll 1
    while (index < end) {
      const int source = (part * C.part_entries() * C.entry_chunks() + index) % uint32_t{all_chunks};
      const int run = min(end - index, all_chunks - source);
      ptx::copy_bulk(address_of_copy(index, 0), global_ + source, run * tile::chunk_bytes, barrier());
      index += run;
    }
  }

  static WARPFIT_DEVICE SharedAddress address_of_copy(uint32_t index, uint32_t copy) {
    const uint32_t place = replicated ? index / books * line_chunks + (index + copy * books) % line_chunks : index;
    return ptx::shared_base() + place * tile::chunk_bytes;
  }

  const Words<4>* global_;
  SharedAddress shared_;    // Through a shuffle, or the compiler would derive it anew under each lookup's condition.
  uint32_t origin_;         // Where the first entry of all would lie in shared memory.
  Words<4> first_chunk_{};  // In flight from the constructor to `replicate`.
};

}  // namespace warpfit::aqlm
