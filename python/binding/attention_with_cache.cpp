#include "operations.hpp"

namespace warpfit::python {

AnyProblem read_attention_with_cache(Arguments& arguments) {
  const Tensor q = arguments.tensor("q");
  const Tensor k_cache = arguments.tensor("k_cache");
  const Tensor v_cache = arguments.tensor("v_cache");
  const auto out = [&] { return with_last_size(q, v_cache); };
  const AttentionWithCacheTensors tensors{.q = q,
                                          .k_cache = k_cache,
                                          .v_cache = v_cache,
                                          .lengths = arguments.tensor("lengths"),
                                          .out = arguments.output("out", out),
                                          .lse = arguments.optional_tensor("lse"),
                                          .k = arguments.optional_tensor("k"),
                                          .v = arguments.optional_tensor("v"),
                                          .page_table = arguments.optional_tensor("page_table"),
                                          .cache_rows = arguments.optional_tensor("cache_rows"),
                                          .left_padding = arguments.optional_tensor("left_padding"),
                                          .k_descale = arguments.optional_tensor("k_descale"),
                                          .v_descale = arguments.optional_tensor("v_descale")};
  const AttentionWithCacheOptions options{
      .layout = arguments.choice("layout", Layout::bhsd),
      .causal = arguments.choice("causal", Causal::top_left),
      .window = {.left = arguments.optional_integer(), .right = arguments.optional_integer()},
      .scale = arguments.optional_real(),
      .softcap = arguments.optional_real(),
      .alibi_slopes = arguments.optional_tensor("alibi_slopes"),
      .sinks = arguments.optional_tensor("sinks"),
      .rotary_cos = arguments.optional_tensor("rotary_cos"),
      .rotary_sin = arguments.optional_tensor("rotary_sin"),
      .rotary_positions = arguments.optional_tensor("rotary_positions"),
      .rotary_interleaved = arguments.choice("rotary_interleaved", true)};
  arguments.finish();
  return attn::cache::check(tensors, options);
}

}  // namespace warpfit::python
