// Probes of arithmetic on packed numbers.
#pragma once

#include "kernels/ptx/packed.cuh"
#include "probes/probe.cuh"

namespace warpfit::probes {

WARPFIT_DEVICE void packed_products(const Arguments& arguments) {
  const int thread = ptx::thread_index();
  const auto [word] = arguments.read<Words<4>>(thread);
  arguments.write_row(thread, ptx::dot_bytes(word[0], word[1], word[2]), ptx::dot_halves(word[0], word[1], word[2]));
}

WARPFIT_DEVICE void packed_maxima(const Arguments& arguments) {
  const auto [word] = arguments.read<Words<2>>(ptx::thread_index());
  arguments.write(ptx::thread_index(), ptx::max_halves(word[0], word[1]));
}

template <Element Type>
WARPFIT_DEVICE void packed_sums(const Arguments& arguments) {
  const auto [word] = arguments.read<Words<2>>(ptx::thread_index());
  arguments.write(ptx::thread_index(), ptx::add_pairs<Type>(word[0], word[1]));
}

}  // namespace warpfit::probes
