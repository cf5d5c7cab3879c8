// Divides the backward pass's work on each block of keys among tiles, so that they fill the GPU.
//
// A tile may walk through all the query heads of its group, through some, through one, or through a slice of one.
// Unless it has them all, it leaves only a part of dK and dV, in the workspace.
#pragma once

#include "attention/backward.hpp"

namespace warpfit::attn {

/// The parts of a key's gradients: a divisor of the number of heads in a group, or a multiple.
[[nodiscard]] int choose_parts(const BackwardProblem& problem, const runtime::Kernel& main,
                               const runtime::DeviceInfo& device, const runtime::Pin& pin);

}  // namespace warpfit::attn
