// Up to 16 rows at a time, on tensor cores. The weights go from the codebooks straight into operand registers.
//
// A product's sum may run in any order, so a lane loads whole chunks of entries and passes them on as they are. The
// input is the other operand, in the same order, and stays in registers: a warp keeps a slice of its columns, and
// streams the codes of that slice for one tile of 8 output features after another. A quad takes a feature, and each of
// its lanes some spans of 64 columns, whose codes are one load.
//
// A block owns a range of features and a strip of columns. A team of warps covers the strip, and the block's teams take
// turns with the tiles. The warps leave their sums in a ring in shared memory. Each time half of it is full the team
// meets at its barrier, and its warps add that half up, in a fixed order, while they go on to fill the other. Where
// barriers can lie in shared memory, a warp arrives a tile before it waits, so that it seldom has to.
#pragma once

#include "kernels/aqlm/entries.cuh"
#include "kernels/aqlm/output.cuh"
#include "kernels/tile/launch_order.cuh"
#include "kernels/tile/store.cuh"
#include "kernels/tile/warp_mma.cuh"

namespace warpfit::aqlm {
namespace mma {

inline constexpr int span_chunks = span_columns / chunk_elements;

/// The same value, which the compiler can no longer derive. It would do so for each tile, from the thread's index.
WARPFIT_DEVICE uint32_t kept(uint32_t value) { return ptx::shuffle(value, tile::lane_index()); }

/// This warp's place among those that share its sums.
template <Config C>
struct Team {
  static constexpr int step = teams(C) * tile_features;  // From one of the team's tiles to the next.

  int index;
  int member;
  int first_feature;

  WARPFIT_DEVICE explicit Team(const Share& share)
      : index(C.team_warps == C.warps ? 0 : tile::warp_index() / C.team_warps),
        member(tile::warp_index() - index * C.team_warps),
        first_feature(index < teams(C) ? share.first_feature + index * tile_features : share.end_feature) {}
};

/// Whether two quads share a feature, so that a load takes whole cache lines. It needs columns of the product to spare.
template <Config C>
inline constexpr bool is_folded = C.batch_rows == 2;

/// Whether odd quads load their two spans in reverse order, so that a load spreads over all the banks of L1.
/// Eight rows leave no registers for it.
template <Config C>
inline constexpr bool is_staggered = !is_folded<C> && C.spans == 2 && C.batch_rows != 8;

/// The codes of a lane's span, for one feature.
template <Config C>
struct SpanCodes {
  static constexpr int count = span_bytes(C.scheme) / 4;
  static constexpr int load_words = load_bytes(C.scheme) / 4;

  uint32_t words[count];

  WARPFIT_DEVICE void load(const uint8_t* address) {
#pragma unroll
    for (int first = 0; first < count; first += load_words) {
      const auto loaded = ptx::load_global<Words<load_words>>(address + 4 * first);
#pragma unroll
      for (int i = 0; i < load_words; ++i) words[first + i] = loaded.word[i];
    }
  }

  /// With each group's codes in the order of the lane's turns.
  [[nodiscard]] WARPFIT_DEVICE SpanCodes in_turns() const {
    SpanCodes ordered = *this;
    if constexpr (C.placement == Placement::replicated) exchange_bytes(ordered.words, Entries<C>::book(0));
    return ordered;
  }

  /// The sum of `Count` codebooks' shares in a chunk of the span's weights, from `turn` on.
  template <int Count>
  [[nodiscard]] WARPFIT_DEVICE Words<4> look_up(const Entries<C>& entries, int chunk, int turn) const {
    const int index = chunk / C.entry_chunks() * C.scheme.codebooks + turn;
    Words<4> weights = entries.chunk(turn, code_in<C>(words, index), chunk % C.entry_chunks());
    if constexpr (Count == 2) {
      const Words<4> next = look_up<1>(entries, chunk, turn + 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) weights.word[i] = ptx::add_pairs<C.element>(weights.word[i], next.word[i]);
    }
    return weights;
  }
};

/// Loads a lane's codes for one of the team's tiles after another.
template <Config C>
class CodeStream {
 public:
  /// A lane beyond the last column reads the last span again, so that its zeros meet no entry that the feature lacks.
  WARPFIT_DEVICE CodeStream(const Layer& layer, const Share& share, const Team<C>& team, int column)
      : stride_(team.step * layer.codes.row_stride * C.scheme.code_bytes()) {
    const int lane = tile::lane_index();
    const auto offset = [&](int load) {
      const int span = column / span_columns +
                       (is_folded<C> ? lane % 8 : 4 * (load ^ (is_staggered<C> ? lane / 4 % 2 : 0)) + lane % 4);
      return int64_t{min(span, layer.in_features / span_columns - 1)} * span_bytes(C.scheme);
    };
    const int feature = team.first_feature + lane / (is_folded<C> ? 8 : 4);
    left_ = share.end_feature - feature;
#pragma unroll
    for (int i = 0; i < C.spans; ++i) next_[i] = row_of_codes<C>(layer, feature + i * load_features) + offset(i);
  }

  /// Puts what was fetched in the order of its use.
  WARPFIT_DEVICE void arrange(SpanCodes<C> (&codes)[C.spans], const SpanCodes<C> (&fetched)[C.spans]) const {
#pragma unroll
    for (int span = 0; span < C.spans; ++span) {
      SpanCodes<C> own = fetched[span];
      if constexpr (is_staggered<C>) {
#pragma unroll
        for (int i = 0; i < own.count; ++i)
          own.words[i] = ptx::permute_bytes(own.words[i], fetched[1 - span].words[i], selector_);
      }
      codes[span] = own.in_turns();
    }
  }

  /// Beyond the last feature it leaves the codes as they are.
  WARPFIT_DEVICE void fetch(SpanCodes<C> (&codes)[C.spans]) {
#pragma unroll
    for (int i = 0; i < C.spans; ++i) {
      if (i * load_features < left_) codes[i].load(next_[i]);
      next_[i] += stride_;
    }
    left_ -= Team<C>::step;
  }

 private:
  static constexpr int load_features = is_folded<C> ? 4 : 0;  // From one load of a tile to the next.

  uint32_t selector_ = kept(tile::lane_row() % 2 != 0 ? 0x7654 : 0x3210);
  int64_t stride_;
  int left_;  // The features from this lane's next to the end of the range.
  const uint8_t* next_[C.spans];
};

/// A warp's slice of the input, and its products. What lies beyond the input's rows or columns is zero.
///
/// For 16 rows the input is the left operand, and a chunk of weights makes the right operands of two instructions. For
/// fewer, a chunk is a whole left operand, with its even words in the upper rows and its odd words in the lower. A row
/// of the input then takes two columns of the right operand, one for each, so an instruction serves four rows.
/// Folded, a row takes four, since odd and even quads hold different halves of the slice, and a load half of the tile.
template <Config C>
class InputSlice {
 public:
  /// An instruction waits for the last on the same sums, so the fewer the warps, the more sums each keeps going.
  static constexpr int chains = C.batch_rows == 16 && C.spans == 2 ? 4 : 2;
  using Sums = float[chains][4];

  /// The quads load neighbouring chunks, and then deal them out by span.
  WARPFIT_DEVICE InputSlice(const Arguments& arguments, const Share& share, int first_column) {
    const bool odd = tile::lane_row() % 2 != 0;
#pragma unroll
    for (int part = 0; part < row_parts; ++part) {
      const int row = is_left ? tile::lane_row() + 8 * part : tile::lane_row() / (folded ? 4 : 2) + 4 * part;
      const int column =
          first_column + (folded ? tile::lane_row() / 2 % 2 * 4 * span_columns : 0) + 4 * tile::lane_column();
      const uint8_t* first = address_of<C.element>(arguments.input, share.first_row + row, column);
#pragma unroll
      for (int i = 0; i < chunks; ++i) {
        const int offset = 4 * chunk_elements * i;
        const bool inside = row < share.rows && column + offset < arguments.layer.in_features;
        const Words<4> chunk = inside ? ptx::load_global<Words<4>>(first + 2 * offset) : Words<4>{};
        auto& words = words_[i / 8 * 8 + i % 2 * 4 + i % 8 / 2][part];
#pragma unroll
        for (int word = 0; word < chunk_words; ++word) {
          words[word] = is_left ? chunk.word[word] : odd ? chunk.word[(2 * word + 1) % 4] : chunk.word[2 * word % 4];
        }
      }
    }
#pragma unroll
    for (int item = 0; item < chunks / 4 * row_parts * chunk_words; ++item) {
      deal(item / chunk_words / row_parts * 4, item / chunk_words % row_parts, item % chunk_words);
    }
  }

  /// The products with the tile that has these codes. Calls meanwhile(), which may still read the last sums, while the
  /// first lookups are under way.
  template <typename Work>
  WARPFIT_DEVICE void multiply(Sums& sums, const Entries<C>& entries, const SpanCodes<C> (&codes)[C.spans],
                               Work meanwhile) const {
    constexpr int turns = C.scheme.codebooks / added_books;
    constexpr int items = C.spans * span_chunks * turns;
    const auto look_up = [&](int item) {
      const int chunk = item / turns;
      return codes[chunk / span_chunks].template look_up<added_books>(entries, chunk % span_chunks,
                                                                      item % turns * added_books);
    };
    Words<4> weights[items];
#pragma unroll
    for (int item = 0; item < C.lookups_ahead; ++item) weights[item] = look_up(item);
    meanwhile();
#pragma unroll
    for (int i = 0; i < 4 * chains; ++i) sums[i / 4][i % 4] = 0.0F;
#pragma unroll
    for (int item = 0; item < items; ++item) {
      if (item + C.lookups_ahead < items) weights[item + C.lookups_ahead] = look_up(item + C.lookups_ahead);
      multiply_add(sums, item / turns, weights[item]);
    }
  }

  WARPFIT_DEVICE void multiply_add(Sums& sums, int chunk, const Words<4>& weights) const {
    const auto& input = words_[chunk % chunks];
#pragma unroll
    for (int i = 0; i < row_parts; ++i) {
      if constexpr (is_left) {
        const Words<4> left{{input[0][2 * i], input[1][2 * i], input[0][2 * i + 1], input[1][2 * i + 1]}};
        tile::mma<C.element>(sums[(2 * chunk + i) % chains], left, weights.word[2 * i], weights.word[2 * i + 1]);
      } else {
        const int chain = folded ? chunk / span_chunks : row_parts == 2 ? i : chunk % 2;
        tile::mma<C.element>(sums[chain], weights, input[i][0], input[i][1]);
      }
    }
  }

  /// Where this lane's sums go, from its warp's place in a tile's first line.
  static WARPFIT_DEVICE int lane_place() {
    const int lane = tile::lane_index();
    if constexpr (is_left) return lane / 16 * ring_pitch(C) + lane % 16 * 8;
    if constexpr (!folded) return 4 * (lane % 4 * tile_features + lane / 4);
    // Only where a feature's half of the slice meets the same half of a row is a sum of use. The others go to rows 2
    // and 3, which do not exist.
    const int half = lane / 4 % 2;
    return 4 * ((lane / 2 % 2 + 2 * (lane % 2 ^ half)) * tile_features + 4 * half + lane / 8);
  }

  WARPFIT_DEVICE void store(SharedAddress to, Sums& sums) const {
    if constexpr (chains == 4) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] += sums[2 + i / 4][i % 4];
    }
    const float whole[2] = {sums[0][0] + sums[0][3], sums[1][0] + sums[1][3]};
    const auto store_word = [](SharedAddress at, float sum) { ptx::store_shared(at, Words<1>{{ptx::to_bits(sum)}}); };
    if constexpr (is_left) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Words<2> pair{{ptx::to_bits(sums[0][i] + sums[1][i]), ptx::to_bits(sums[0][i + 1] + sums[1][i + 1])}};
        ptx::store_shared(to + i * ring_pitch(C), pair);
      }
    } else if constexpr (folded) {
      store_word(to, (upper_ ? whole[1] : whole[0]) + ptx::shuffle_xor(upper_ ? whole[0] : whole[1], 5));
    } else if constexpr (row_parts == 2) {
      store_word(to, whole[0]);
      store_word(to + ring_pitch(C), whole[1]);
    } else {
      store_word(to, whole[0] + whole[1]);
    }
  }

 private:
  static constexpr bool is_left = C.batch_rows == 16;
  static constexpr bool folded = is_folded<C>;
  static constexpr int row_parts = C.batch_rows <= 4 ? 1 : 2;  // The rows that a lane holds.
  static constexpr int chunk_words = is_left ? 4 : 2;          // And what it holds of each chunk.
  /// Where a chunk takes two instructions, adding two codebooks' chunks first costs less than multiplying each.
  static constexpr int added_books = row_parts == 2 && C.scheme.codebooks % 2 == 0 ? 2 : 1;
  static constexpr int chunks = (folded ? 1 : C.spans) * span_chunks;

  WARPFIT_DEVICE void deal(int first_chunk, int part, int word) {
    Words<4> across;
#pragma unroll
    for (int i = 0; i < 4; ++i) across.word[i] = words_[first_chunk + i][part][word];
    tile::transpose_in_quad(across);
#pragma unroll
    for (int i = 0; i < 4; ++i) words_[first_chunk + i][part][word] = across.word[i];
  }

  uint32_t words_[chunks][row_parts][chunk_words];
  bool upper_ = kept(tile::lane_row() % 2) != 0;  // When folded, the half of the slice that this lane looks up.
};

/// Whether a tile's sums are put away during the next one's first lookups, which takes registers for both.
template <Config C>
inline constexpr bool defers = C.lookups_ahead > 0;

/// Takes a team's sums to the output. A line of the ring holds 4 rows of a tile for each warp, and the members of a
/// team take turns in adding the lines up. Lines before the first tile and after the last are added up in vain.
///
/// For each tile, every member calls `collect_if_due` and then `put`, with the tile's place in its round. Where sums
/// are deferred, a tile of zeros comes first.
template <Config C>
class Collector {
 public:
  /// A barrier of the block must follow.
  static WARPFIT_DEVICE void initialise(const Team<C>& team) {
    if constexpr (splits_barrier) {
      if (team.member == 0 && ptx::elect_one()) ptx::barrier_init(barrier(team), C.team_warps);
    }
  }

  WARPFIT_DEVICE Collector(const Arguments& arguments, const Share& share, const Team<C>& team)
      : arguments_(arguments),
        share_(share),
        team_(team),
        place_(kept(address(0) + team.member * line_bytes + InputSlice<C>::lane_place())),
        own_line_(team.member - (defers<C> && all_take_part ? round_up(tile_lines + 1, half_lines) : 0)),
        features_(kept(max(share.end_feature - team.first_feature - tile::lane_index() % 8, 0))),
        partial_(partial_sum(arguments, share.part, share.first_row, team.first_feature + tile::lane_index() % 8)) {
    load_output();
  }

  /// Call it soon after the codes' loads. A warp waits for all its loads together, and this starts some.
  WARPFIT_DEVICE void collect_if_due(int tile) {
    if (ends_half(tile - 1) && (defers<C> || lines_ > 0)) collect();
  }

  WARPFIT_DEVICE void put(const InputSlice<C>& input, typename InputSlice<C>::Sums& sums, int tile) {
    input.store(place_ + (lines_ & (C.ring_lines - 1)) * ring_pitch(C), sums);
    lines_ += tile_lines;
    if (ends_half(tile)) arrive();
  }

  WARPFIT_DEVICE void finish() {
    if (!ends_half(0)) arrive();
    collect();
  }

 private:
  static constexpr bool splits_barrier = defers<C> && C.barrier_bytes != 0;
  static constexpr int half_lines = C.ring_lines / 2;
  static constexpr int tile_lines = mma::tile_lines(C);
  static constexpr bool all_take_part = half_lines % C.team_warps == 0;  // In each half, which then needs no branch.

  /// Of the team's first member.
  [[nodiscard]] WARPFIT_DEVICE SharedAddress address(int line) const {
    return ptx::shared_base() + C.common_bytes() + (line & (C.ring_lines - 1)) * ring_pitch(C) +
           team_.index * C.team_warps * line_bytes;
  }

  /// The first barrier is that of the entries.
  static WARPFIT_DEVICE SharedAddress barrier(const Team<C>& team) {
    return ptx::shared_base() + C.entry_bytes() + 8 * (1 + team.index);
  }

  /// Whether the last `put`, which was at this place in its round, filled a half. The place mostly decides.
  [[nodiscard]] WARPFIT_DEVICE bool ends_half(int tile) const {
    constexpr int half_tiles = half_lines / tile_lines;
    return tile % min(C.round_tiles, half_tiles) == 0 &&
           (half_tiles <= C.round_tiles || (lines_ & (half_lines - 1)) == 0);
  }

  WARPFIT_DEVICE void arrive() const {
    if constexpr (splits_barrier) {
      ptx::sync_warp();
      if (tile::lane_index() == 0) ptx::barrier_arrive(barrier(team_));
    }
  }

  WARPFIT_DEVICE void collect() {
    if constexpr (splits_barrier) {
      ptx::barrier_wait(barrier(team_), static_cast<uint32_t>(lines_ + half_lines - 1) / half_lines % 2);
    } else {
      ptx::sync_named(1 + team_.index, C.team_warps * warp_size);
    }
#pragma unroll 1
    for (int turn = 0; all_take_part ? turn < half_lines / C.team_warps : own_line_ < lines_; ++turn) {
      write(add_up());
      own_line_ += C.team_warps;
      load_output();
    }
  }

  /// From the team's first feature to that of the own line. Vast before the first tile.
  [[nodiscard]] WARPFIT_DEVICE uint32_t own_offset() const {
    return static_cast<uint32_t>(own_line_ & -tile_lines) * (Team<C>::step / tile_lines);
  }

  [[nodiscard]] WARPFIT_DEVICE bool is_feature() const { return own_offset() < features_; }

  [[nodiscard]] WARPFIT_DEVICE int own_feature() const {
    return team_.first_feature + static_cast<int>(own_offset()) + tile::lane_index() % 8;
  }

  /// Parts get their scale and bias in `finish`.
  [[nodiscard]] WARPFIT_DEVICE bool is_whole() const { return C.parts == 1 && arguments_.division.parts == 1; }

  WARPFIT_DEVICE void load_output() {
    if (is_whole() && is_feature()) output_ = OutputFeature<C>(arguments_, own_feature());
  }

  [[nodiscard]] WARPFIT_DEVICE float add_up() const {
    const SharedAddress first = address(own_line_) + 4 * tile::lane_index();
    float sums[C.team_warps];
#pragma unroll
    for (int i = 0; i < C.team_warps; ++i) {
      sums[i] = ptx::from_bits(ptx::load_shared<1>(first + i * line_bytes).word[0]);
    }
#pragma unroll
    for (int i = C.team_warps - 1; i > 0; --i) sums[(i - 1) / 2] += sums[i];
    return sums[0];
  }

  WARPFIT_DEVICE void write(float sum) const {
    const int line = C.team_warps % tile_lines == 0 ? team_.member : own_line_;
    const int row = (line & (tile_lines - 1)) * line_rows + tile::lane_index() / 8;
    // Worked out ahead of the branch, this leaves the store to a predicate. It takes registers.
    float* part = partial_ + int64_t{row} * arguments_.layer.out_features + own_offset();
    if (row >= share_.rows || !is_feature()) return;
    if (is_whole()) {
      output_.store(arguments_.out, share_.first_row + row, own_feature(), sum);
    } else {
      ptx::store_global(defers<C> ? part : partial_sum(arguments_, share_.part, share_.first_row + row, own_feature()),
                        sum);
    }
  }

  const Arguments& arguments_;
  const Share& share_;
  const Team<C>& team_;
  SharedAddress place_;                      // This lane's, in the first line.
  int lines_ = defers<C> ? -tile_lines : 0;  // That have been filled, in all.
  int own_line_;                             // The next that this warp adds up.
  uint32_t features_;                        // From this lane's first to the end of the range.
  float* partial_;                           // Of that first feature.
  OutputFeature<C> output_;                  // Of the own line.
};

}  // namespace mma

template <Config C>
WARPFIT_DEVICE void linear_mma(const Arguments& arguments) {
  using namespace mma;
  static_assert(defers<C> || C.round_tiles == 1);
  const Layer& layer = arguments.layer;
  const Share share(arguments, C.batch_rows);
  const Team<C> team(share);
  const int column = (share.part / C.parts * C.team_warps + team.member) * slice_columns(C);

  CodeStream<C> stream(layer, share, team, column);

  Collector<C>::initialise(team);
  Entries<C>::prefetch(layer.codebooks);
  tile::take_turn_in_stream();
  const Entries<C> entries(layer.codebooks, share.part % C.parts);
  SpanCodes<C> ahead[C.round_tiles][C.spans] = {};
#pragma unroll
  for (int i = 0; i < C.round_tiles; ++i) stream.fetch(ahead[i]);
  const InputSlice<C> input(arguments, share, column);
  entries.wait();
  if (team.first_feature >= share.end_feature) return;

  Collector<C> collector(arguments, share, team);
  typename InputSlice<C>::Sums sums = {};
  const auto catch_up = [&](int tile) {
    collector.collect_if_due(tile);
    if constexpr (defers<C>) collector.put(input, sums, tile);
  };
  for (int first = team.first_feature; first < share.end_feature; first += C.round_tiles * team.step) {
    SpanCodes<C> codes[C.round_tiles][C.spans];
#pragma unroll
    for (int i = 0; i < C.round_tiles; ++i) stream.arrange(codes[i], ahead[i]);
#pragma unroll
    for (int i = 0; i < C.round_tiles; ++i) stream.fetch(ahead[i]);
    ptx::sync_warp();  // Or the assembler moves the loads behind the lookups.
#pragma unroll
    for (int i = 0; i < C.round_tiles; ++i) {
      input.multiply(sums, entries, codes[i], [&] { catch_up(i); });
      if constexpr (!defers<C>) collector.put(input, sums, i);
    }
  }
  if constexpr (defers<C>) catch_up(0);
  collector.finish();
}

}  // namespace warpfit::aqlm
