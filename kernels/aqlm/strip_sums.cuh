// Adds up the strips of linear_table inside that kernel, which spares a launch and the wait between two kernels.
//
// The blocks that share a range of features leave their sums in the workspace, and each of their warps finishes at most
// one batch of features. A sum travels in one word with a mark, so the warp polls the sums themselves, with no fence.
// It erases what it has read, and the workspace needs no clearing: one store writes a strip's 16 words for a batch, and
// all of them must show the mark.
//
// A warp may wait only for blocks that have started, since the others might need its SM. Blocks start in order, so that
// is safe once the range's last block has started. That block and the batch's owner therefore both raise the batch's
// flag, and the second to do so finishes the batch and lowers the flag. Unless the last block is late, that is the
// owner.
#pragma once

#include "kernels/aqlm/output.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/signal.cuh"
#include "kernels/tile/fragment.cuh"

namespace warpfit::aqlm::table {

template <Config C>
class StripSums {
 public:
  /// `lane_word` is where this lane's sums lie among those of a batch: by row, and then by feature.
  WARPFIT_DEVICE StripSums(const Arguments& arguments, const Share& share, int lane_word)
      : arguments_(arguments), share_(share), warp_(tile::warp_index()) {
    const int first_block = ptx::block_index() - share.part;
    flag_ = (first_block + tile::lane_index()) * block_warps + warp_;
    words_ = ptx::block_count() * block_warps + first_block * arguments.division.range_features * C.batch_rows;
    next_ = words_ + (warp_ * strips() + share.part) * batch_words + lane_word;
  }

  /// Call it as soon as the kernel has its turn.
  WARPFIT_DEVICE void announce_start() {
    if (is_last() && tile::lane_index() < share_.part) at_start_ = raise_flag();
  }

  /// Call it with the first loads of codes. A warp waits for all its loads together, so a later one would stall it.
  WARPFIT_DEVICE void load_ahead() { own_output_ = output_of(share_.part); }

  /// Call it well after the start, and well before `finish`, which needs the answers.
  WARPFIT_DEVICE void claim_batch() {
    if (!is_last() && tile::lane_index() == share_.part) at_claim_ = raise_flag();
  }

  /// Takes this lane's sum for one of the warp's batches after another, even beyond the layer's edges.
  WARPFIT_DEVICE void put(float sum, bool has_word) {
    if (has_word) ptx::store_relaxed(at(next_), uint64_t{written} << 32U | ptx::to_bits(sum));
    next_ += block_warps * strips() * batch_words;
  }

  WARPFIT_DEVICE void finish() const {
    const bool is_second = at_start_ == raised || at_claim_ == raised;
    if (is_second) ptx::store_relaxed(at(flag_), 0);
    uint32_t owners = ptx::ballot(is_second) | (is_last() && has_batch(share_.part) ? 1U << share_.part : 0);
#pragma unroll 1
    while (owners != 0) {
      const int owner = 31 - ptx::leading_zeros(owners);
      owners ^= 1U << owner;
      const OutputFeature<C> output = owner == share_.part ? own_output_ : output_of(owner);
      const float sum = add_up(batch_of(owner));
      const int row = tile::lane_index() / batch_features;
      if (row < share_.rows && feature_of(owner) < share_.end_feature) {
        output.store(arguments_.out, share_.first_row + row, feature_of(owner), sum);
      }
    }
  }

 private:
  static constexpr uint64_t raised = 0xffa5fdd17fb3fe49;  // Like `written`, NaN in every floating type.
  static constexpr uint32_t written = 0xffa9fdc7;
  static constexpr int batch_words = C.batch_rows * batch_features;  // For one strip.

  [[nodiscard]] WARPFIT_DEVICE uint64_t* at(uint32_t word) const {
    return reinterpret_cast<uint64_t*>(arguments_.partial) + word;
  }

  [[nodiscard]] WARPFIT_DEVICE int strips() const { return arguments_.division.parts; }
  [[nodiscard]] WARPFIT_DEVICE bool is_last() const { return share_.part == strips() - 1; }

  /// What this warp's counterpart owns in the block of strip `owner`.
  [[nodiscard]] WARPFIT_DEVICE int batch_of(int owner) const { return warp_ * strips() + owner; }
  [[nodiscard]] WARPFIT_DEVICE bool has_batch(int owner) const {
    return share_.first_feature + batch_of(owner) * batch_features < share_.end_feature;
  }
  [[nodiscard]] WARPFIT_DEVICE int feature_of(int owner) const {
    return share_.first_feature + batch_of(owner) * batch_features + tile::lane_index() % batch_features;
  }
  [[nodiscard]] WARPFIT_DEVICE OutputFeature<C> output_of(int owner) const {
    return {arguments_, min(feature_of(owner), share_.end_feature - 1)};
  }

  /// A lane stands for the strip of its index.
  [[nodiscard]] WARPFIT_DEVICE uint64_t raise_flag() const {
    return has_batch(tile::lane_index()) ? ptx::exchange_relaxed(at(flag_), raised) : 0;
  }

  [[nodiscard]] WARPFIT_DEVICE float add_up(int batch) const {
    constexpr int loads = 12;
    uint64_t* first = at(words_ + batch * strips() * batch_words);
    float sum = 0.0F;
#pragma unroll 1
    for (int left = strips() * batch_words; left > 0; left -= loads * warp_size, first += loads * warp_size) {
      uint64_t* own = first + tile::lane_index();
      const auto exists = [&](int i) { return i * warp_size < left - tile::lane_index(); };
      uint64_t words[loads];
      for (;; ptx::pause()) {
        bool lacks = false;
#pragma unroll
        for (int i = 0; i < loads; ++i) {
          words[i] = exists(i) ? ptx::load_relaxed(own + i * warp_size) : uint64_t{written} << 32U;
        }
#pragma unroll
        for (const uint64_t word : words) lacks |= word >> 32U != written;
        if (!ptx::any_lane(lacks)) break;
      }
#pragma unroll
      for (int i = 0; i < loads; ++i) {
        sum += ptx::from_bits(static_cast<uint32_t>(words[i]));
        if (exists(i)) ptx::store_relaxed(own + i * warp_size, 0);
      }
    }
    return C.batch_rows == 1 ? sum + ptx::shuffle_xor(sum, batch_words) : sum;
  }

  const Arguments& arguments_;
  const Share& share_;
  int warp_;
  // These three count words of the workspace.
  uint32_t flag_;
  uint32_t words_;  // The range's: by batch, and then by strip.
  uint32_t next_;
  // What the flag was. To overwrite one variable, the warp would first wait for all its loads.
  uint64_t at_start_ = 0;
  uint64_t at_claim_ = 0;
  OutputFeature<C> own_output_;
};

/// The same interface where the strips are left to the kernel `finish`.
template <Config C>
class PartialSums {
 public:
  WARPFIT_DEVICE PartialSums(const Arguments& arguments, const Share& share, int lane_word) {
    const int row = lane_word / batch_features;
    const int feature = share.first_feature + tile::warp_index() * batch_features + lane_word % batch_features;
    next_ = partial_sum(arguments, share.part, share.first_row + row, feature);
    left_ = row < share.rows ? share.end_feature - feature : 0;
  }

  WARPFIT_DEVICE void announce_start() {}
  WARPFIT_DEVICE void load_ahead() {}
  WARPFIT_DEVICE void claim_batch() {}
  WARPFIT_DEVICE void finish() const {}

  WARPFIT_DEVICE void put(float sum, bool has_word) {
    if (has_word && left_ > 0) ptx::store_global(next_, sum);
    next_ += block_warps * batch_features;
    left_ -= block_warps * batch_features;
  }

 private:
  float* next_;
  int left_;
};

}  // namespace warpfit::aqlm::table
