#include "attention/cache/slot_line.hpp"

#include "attention/packed.hpp"
#include "attention/tiling.hpp"

namespace warpfit::attn::cache {
namespace {

/// How many tokens apart the pages start, or -1 unless that is a whole number.
std::int64_t page_step_of(const Matrices& tokens) {
  const bool whole = tokens.row_stride != 0 && tokens.batch_stride % tokens.row_stride == 0;
  return whole ? tokens.batch_stride / tokens.row_stride : -1;
}

}  // namespace

std::optional<runtime::Refusal> SlotLine::refusal(std::string_view kernel, const Problem& problem, int box_rows) {
  using runtime::Refusal;
  if (problem.directory.page_count == 0) return Refusal{kernel, "needs at least one key"};
  const SlotLine line(problem);
  if (line.page_step_ < 0 || line.page_step_ > max_length || line.page_step_ != page_step_of(problem.values.tokens) ||
      line.rows() >= ragged_rows) {
    return Refusal{kernel, "needs pages that lie a whole number of tokens apart"};
  }
  if (problem.paged && (problem.directory.page_size.value % box_rows != 0 || problem.has_left_padding)) {
    return Refusal{kernel, "needs pages of a multiple of {} tokens, without left padding", box_rows};
  }
  return std::nullopt;
}

SlotLine::SlotLine(const Problem& problem) : problem_(problem), page_step_(page_step_of(problem.keys.tokens)) {}

std::int64_t SlotLine::rows() const {
  return page_step_ * (problem_.directory.page_count - 1) + problem_.directory.page_size.value;
}

TensorMap SlotLine::map(const runtime::Stream& stream, Matrices tokens, int columns, int box_rows,
                        int tile_columns) const {
  const int unit = 2 / bytes_of(problem_.cache_element);
  tokens.head_stride /= unit;
  tokens.row_stride /= unit;
  const MapExtents extents{problem_.shape.key_heads, static_cast<int>(rows()), columns / unit};
  return stream.encode(ragged(map_shape(tokens, 1, extents, box_rows, tile_columns / unit)));
}

}  // namespace warpfit::attn::cache
