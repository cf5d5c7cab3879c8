// Plans and launches the join of tiles that the forward kernel has cut; see kernels/attention/pieces.hpp.
#pragma once

#include <cstddef>

#include "attention/problem.hpp"
#include "kernels/attention/forward.hpp"

namespace warpfit::attn {

/// The last `tiles` tiles become `parts` pieces each.
struct Cut {
  int tiles = 0;
  int parts = 1;

  [[nodiscard]] int pieces() const { return tiles * parts; }
};

/// The pieces lie at the end of the workspace. Where no tile is cut, none of this does anything.
class Join {
 public:
  Join(const ForwardConfig& config, const Cut& cut) : config_(config), cut_(cut) {}

  [[nodiscard]] static Cut cut_of(const runtime::Plan& plan);

  /// Completes a plan that ends in the forward kernel.
  void plan(const Problem& problem, runtime::Plan& plan) const;

  [[nodiscard]] Pieces pieces(int all_tiles, std::byte* workspace_end) const;
  void launch(const runtime::Plan& plan, runtime::Stream& stream, const ForwardArguments& forward) const;

 private:
  [[nodiscard]] std::size_t rows() const { return static_cast<std::size_t>(cut_.pieces()) * config_.block_queries(); }
  [[nodiscard]] std::size_t bytes() const { return rows() * (std::size_t{2} * columns() + sizeof(RowWeights)); }
  [[nodiscard]] int columns() const { return config_.value_size * config_.value_chunks; }

  ForwardConfig config_;
  Cut cut_;
};

}  // namespace warpfit::attn
