// Divides the keys of a batch evenly, by lengths that only the device knows.
//
// The sequences are laid end to end, in steps of keys, with a gap ahead of each that stands for the cost of starting
// it. That line is cut into equal shares, as many as fill the GPU once. So a share may hold several short sequences,
// and a long sequence may lie in many shares. Every warp works this out for itself, and nothing is exchanged.
#pragma once

#include "kernels/attention/cache/arguments.hpp"
#include "kernels/attention/cache/directory.cuh"
#include "kernels/tile/fragment.cuh"

namespace warpfit::attn::cache {

/// What one share holds of one sequence.
struct Part {
  int batch;
  CachedSequence sequence;
  Range keys;
  int index;  // Among the sequence's `parts`.
  Parts parts;

  /// The keys that rows which see `seen` must read. Only whole steps are skipped: a step that ran over the part's end
  /// would count zeros for the next part's keys.
  [[nodiscard]] WARPFIT_DEVICE Range steps_with(Range seen, int step_keys) const {
    return {keys.begin + max(seen.begin - keys.begin, 0) / step_keys * step_keys, min(keys.end, seen.end)};
  }
};

/// Walks the parts of one share. A warp calls with all its lanes.
template <AttendConfig Config>
class Share {
 public:
  /// Starts at the first part. Where the batch is not divided, share `number` is that sequence.
  template <typename Load>
  WARPFIT_DEVICE Share(const AttendArguments& arguments, int number, Load load)
      : number_(number), batch_(number), held_(arguments.directory.locate(held_batch(arguments), load)) {
    if (arguments.shares != 0) seek(arguments, load);
    if (!reaches_next(arguments)) return;
    take(arguments, holds_all(arguments) ? held_by(batch_ % warp_size) : arguments.directory.locate(batch_, load));
  }

  /// Whether the lanes hold all the sequences that decide the first part.
  static WARPFIT_DEVICE bool holds_all(const AttendArguments& arguments) {
    return arguments.shares == 0 || arguments.shape.batch <= warp_size;
  }

  /// Whether the index data is known to be still what the share was made from.
  [[nodiscard]] WARPFIT_DEVICE bool stands(const AttendArguments& arguments) const {
    if (!holds_all(arguments)) return false;
    const CachedSequence now = arguments.directory.locate(held_batch(arguments), LoadIndex{});
    return !ptx::any_lane(now.row != held_.row || now.first != held_.first || now.keys != held_.keys ||
                          now.fault != held_.fault);
  }

  [[nodiscard]] WARPFIT_DEVICE bool has_part() const { return has_part_; }
  [[nodiscard]] WARPFIT_DEVICE const Part& part() const { return part_; }

  WARPFIT_DEVICE void advance(const AttendArguments& arguments) {
    has_part_ = false;
    part_ = {};  // Frees the registers of the old one.
    if (reaches_next(arguments)) take(arguments, arguments.directory.locate(batch_, LoadIndex{}));
  }

 private:
  static constexpr int step_keys = Config.block_keys();

  [[nodiscard]] WARPFIT_DEVICE int held_batch(const AttendArguments& arguments) const {
    return arguments.shares == 0 ? number_ : min(tile::lane_index(), arguments.shape.batch - 1);
  }

  /// Only what attending needs of it.
  [[nodiscard]] WARPFIT_DEVICE CachedSequence held_by(int lane) const {
    return {.row = ptx::shuffle(held_.row, lane),
            .first = ptx::shuffle(held_.first, lane),
            .keys = ptx::shuffle(held_.keys, lane),
            .fault = static_cast<Fault>(ptx::shuffle(static_cast<int>(held_.fault), lane))};
  }

  /// Sizes the shares, and passes the sequences that end before this one starts.
  template <typename Load>
  WARPFIT_DEVICE void seek(const AttendArguments& arguments, Load load) {
    const int lane = tile::lane_index();
    const int batches = arguments.shape.batch;
    const auto cost_of = [&](int batch) {
      return batch < batches ? gap_steps + steps_in(keys_seen(arguments, arguments.directory.locate(batch, load))) : 0;
    };

    const int first_cost = lane < batches ? gap_steps + steps_in(keys_seen(arguments, held_)) : 0;
    int total = first_cost;
#pragma unroll 1
    for (int batch = lane + warp_size; batch < batches; batch += warp_size) total += cost_of(batch);
#pragma unroll
    for (int lanes = 1; lanes < warp_size; lanes *= 2) total += ptx::shuffle_xor(total, lanes);
    size_ = max(ceil_div(total, arguments.shares), gap_steps + 1);

    batch_ = 0;
    for (int cost = first_cost; batch_ < batches; cost = cost_of(batch_ + lane)) {
      const int end = position_ + tile::running_sum(cost);
      const int passed = warp_size - ptx::leading_zeros(ptx::ballot(end <= number_ * size_));
      if (passed > 0) position_ = ptx::shuffle(end, passed - 1);
      batch_ += passed;
      if (passed < warp_size) break;
    }
  }

  [[nodiscard]] WARPFIT_DEVICE bool reaches_next(const AttendArguments& arguments) const {
    if (arguments.shares == 0) return batch_ == number_;
    return batch_ < arguments.shape.batch && position_ + gap_steps < (number_ + 1) * size_;
  }

  WARPFIT_DEVICE void take(const AttendArguments& arguments, const CachedSequence& sequence) {
    const Range keys = keys_seen(arguments, sequence);
    has_part_ = true;
    part_ = {batch_++, sequence, keys, 0, {number_, 1}};
    if (arguments.shares == 0) return;

    const int begin = position_ + gap_steps;
    const int steps = steps_in(keys);
    position_ = begin + steps;
    const auto key_at = [&](int share) { return keys.begin + clamp(share * size_ - begin, 0, steps) * step_keys; };
    const int first = begin / size_;
    part_.keys = {key_at(number_), min(key_at(number_ + 1), keys.end)};
    part_.index = number_ - first;
    part_.parts = {first, (position_ - 1) / size_ + 1 - first};
  }

  /// A window's keys start with the box that holds the first, or else boxes would straddle pages.
  static WARPFIT_DEVICE Range keys_seen(const AttendArguments& arguments, const CachedSequence& sequence) {
    constexpr int alignment = Config.boxes != 0 && Config.paged != 0 ? box_keys : 1;
    const int queries = arguments.shape.queries;
    const Range keys = Band(queries, sequence.keys, arguments.scoring.reach).keys_of_any({0, queries});
    return {keys.begin & -alignment, keys.end};
  }

  /// A sequence without keys has a step too, so that some share writes its zeros.
  static WARPFIT_DEVICE int steps_in(Range keys) { return ceil_div(max(keys.end - keys.begin, 1), step_keys); }

  int number_;
  int batch_;         // The next sequence,
  int position_ = 0;  // and where on the line its gap starts.
  int size_ = 0;
  CachedSequence held_;  // The lane's.
  bool has_part_ = false;
  Part part_{};
};

}  // namespace warpfit::attn::cache
