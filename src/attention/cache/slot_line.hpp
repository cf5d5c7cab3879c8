// How TMA sees a cache: all its slots are rows of one matrix for each head, with other rows between the pages.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "attention/cache/problem.hpp"

namespace warpfit::attn::cache {

class SlotLine {
 public:
  /// Why `kernel` cannot read the cache in boxes of `box_rows` slots. `hopper_refusal` must have found nothing.
  static std::optional<runtime::Refusal> refusal(std::string_view kernel, const Problem& problem, int box_rows);

  explicit SlotLine(const Problem& problem);

  /// From the start of a page to that of the next.
  [[nodiscard]] int page_step() const { return static_cast<int>(page_step_); }

  /// Ragged maps, whose box is one panel of a tile. They count in pairs of bytes, whatever the cache holds.
  [[nodiscard]] TensorMap map_keys(const runtime::Stream& stream, int box_rows, int tile_columns) const {
    return map(stream, problem_.keys.tokens, problem_.shape.head_size, box_rows, tile_columns);
  }
  [[nodiscard]] TensorMap map_values(const runtime::Stream& stream, int box_rows, int tile_columns) const {
    return map(stream, problem_.values.tokens, problem_.shape.value_size, box_rows, tile_columns);
  }

 private:
  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] TensorMap map(const runtime::Stream& stream, Matrices tokens, int columns, int box_rows,
                              int tile_columns) const;

  const Problem& problem_;
  std::int64_t page_step_;
};

}  // namespace warpfit::attn::cache
