// The kernels that run ahead of the forward kernel when that cannot take q, k and v as they are, and their workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "attention/problem.hpp"
#include "kernels/attention/forward.hpp"
#include "kernels/attention/quantized/prepare.hpp"

namespace warpfit::attn {

[[nodiscard]] std::string print(Staging staging);

class Preparation {
 public:
  /// Takes the workspace from `offset` on. `problem` must outlive it.
  Preparation(const Problem& problem, const ForwardConfig& forward, std::size_t offset);

  [[nodiscard]] static bool is_needed(const Problem& problem, const ForwardConfig& forward) {
    return forward.int8_scores != 0 || problem.has_float8_inputs;
  }

  /// Hopper's 8-bit kernel quantizes q itself, from 16 bits that TMA can load.
  [[nodiscard]] static bool rewrites_queries(const Problem& problem, const ForwardConfig& forward);

  /// Of its part of the workspace.
  [[nodiscard]] std::size_t end() const { return end_; }

  void plan(runtime::Plan& plan) const;

  /// Points `forward` at the results. Its list of blocks must be in place. Ahead of 8-bit attention it also clears
  /// `tiles_taken`, unless that is null.
  void launch(runtime::Stream& stream, void* workspace, int* tiles_taken, ForwardArguments& forward) const;

 private:
  /// Matrices without gaps, at an offset in the workspace.
  struct Region {
    std::size_t offset = 0;
    Matrices strides;

    [[nodiscard]] Matrices in(void* workspace) const;
  };

  Region reserve(int batch, int heads, std::int64_t rows, std::int64_t columns, int element_bytes);
  [[nodiscard]] Region scales_in_footers(int row_bytes) const;
  [[nodiscard]] std::int64_t blocks_of(Side side, int rows) const;
  [[nodiscard]] runtime::Launch rank_launch() const;
  [[nodiscard]] runtime::Launch centre_launch(const runtime::KernelSource& source, int columns) const;
  [[nodiscard]] runtime::Launch prepare_launch() const;

  const Problem& problem_;
  PrepareConfig config_;
  std::size_t end_;
  int rank_batch_ = 1;
  int rank_heads_ = 1;
  Region q_, k_, v_, query_terms_, block_scales_, centres_, errors_, ranks_, key_list_;
};

}  // namespace warpfit::attn
