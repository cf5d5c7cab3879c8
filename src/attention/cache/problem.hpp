// A checked call on a KV cache, and the steps that the runtime takes it through.
#pragma once

#include <string_view>

#include "attention/problem.hpp"
#include "core/line.hpp"
#include "kernels/attention/cache/sequences.hpp"
#include "warpfit/attention_with_cache.hpp"

namespace warpfit::attn::cache {

/// Here `k` and `v` are the new tokens, and `shape.keys` is the cache's capacity.
struct Problem : attn::Problem {
  static constexpr std::string_view operation = "attention_with_cache";

  Element cache_element = Element::float16;
  Element table_element = Element::float16;  // Of the rotary tables.
  bool paged = false;
  bool has_left_padding = false;
  Directory directory;
  Rotary rotary;
  Store keys, values;
};

Problem check(const AttentionWithCacheTensors& tensors, const AttentionWithCacheOptions& options);
core::Line describe(const Problem& problem);
runtime::Plan plan(const Problem& problem, const runtime::DeviceInfo& device, const runtime::Pin& pin);
void launch(const Problem& problem, const runtime::Plan& plan, runtime::Stream& stream, void* workspace);
std::string_view cpu_kernel_name(const Problem& problem, const runtime::Pin& pin);
void run_on_cpu(const Problem& problem, const runtime::Pin& pin, int threads);

}  // namespace warpfit::attn::cache
