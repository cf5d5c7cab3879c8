#include "operations.hpp"

namespace warpfit::python {

AttentionOptions read_attention_options(Arguments& arguments) {
  return {.layout = arguments.choice("layout", Layout::bhsd),
          .causal = arguments.choice("causal", Causal::top_left),
          .window = {.left = arguments.optional_integer(), .right = arguments.optional_integer()},
          .scale = arguments.optional_real(),
          .softcap = arguments.optional_real(),
          .alibi_slopes = arguments.optional_tensor("alibi_slopes"),
          .sinks = arguments.optional_tensor("sinks"),
          .mask = arguments.optional_tensor("mask")};
}

namespace {

AttentionTensors read_tensors(Arguments& arguments) {
  const Tensor q = arguments.tensor("q");
  const Tensor k = arguments.tensor("k");
  const Tensor v = arguments.tensor("v");
  const auto out = [&] { return widened(with_last_size(q, v)); };
  return {.q = q, .k = k, .v = v, .out = arguments.output("out", out), .lse = arguments.optional_tensor("lse")};
}

AttentionBackwardTensors read_backward_tensors(Arguments& arguments) {
  return {.grad_out = arguments.tensor("grad_out"),
          .q = arguments.tensor("q"),
          .k = arguments.tensor("k"),
          .v = arguments.tensor("v"),
          .out = arguments.tensor("out"),
          .lse = arguments.tensor("lse"),
          .grad_q = arguments.tensor("grad_q"),
          .grad_k = arguments.tensor("grad_k"),
          .grad_v = arguments.tensor("grad_v"),
          .grad_lse = arguments.optional_tensor("grad_lse"),
          .grad_sinks = arguments.optional_tensor("grad_sinks"),
          .grad_mask = arguments.optional_tensor("grad_mask")};
}

PackedSequences read_sequences(Arguments& arguments) {
  return {.cu_seqlens_q = arguments.tensor("cu_seqlens_q"),
          .cu_seqlens_k = arguments.tensor("cu_seqlens_k"),
          .max_seqlen_q = arguments.optional_integer(),
          .max_seqlen_k = arguments.optional_integer(),
          .seqused_q = arguments.optional_tensor("seqused_q"),
          .seqused_k = arguments.optional_tensor("seqused_k")};
}

/// A call may end early, and leave the later options at their defaults.
AttentionOptions read_all_options(Arguments& arguments) {
  AttentionOptions options = read_attention_options(arguments);
  if (arguments.has_more()) options.deterministic = arguments.choice("deterministic", true);
  if (arguments.has_more()) {
    options.dropout = arguments.optional_real().value_or(0.0);
    options.dropout_seed = arguments.optional_tensor("dropout_seed");
  }
  if (arguments.has_more()) {
    options.precision = arguments.choice("precision", Precision::int8_fp8);
    options.q_descale = arguments.optional_tensor("q_descale");
    options.k_descale = arguments.optional_tensor("k_descale");
    options.v_descale = arguments.optional_tensor("v_descale");
  }
  arguments.finish();
  return options;
}

}  // namespace

AnyProblem read_attention(Arguments& arguments) {
  const AttentionTensors tensors = read_tensors(arguments);
  return attn::check(tensors, read_all_options(arguments));
}

AnyProblem read_attention_backward(Arguments& arguments) {
  const AttentionBackwardTensors tensors = read_backward_tensors(arguments);
  return attn::check(tensors, read_all_options(arguments));
}

AnyProblem read_attention_varlen(Arguments& arguments) {
  const AttentionTensors tensors = read_tensors(arguments);
  const PackedSequences sequences = read_sequences(arguments);
  return attn::check(tensors, sequences, read_all_options(arguments));
}

AnyProblem read_attention_varlen_backward(Arguments& arguments) {
  const AttentionBackwardTensors tensors = read_backward_tensors(arguments);
  const PackedSequences sequences = read_sequences(arguments);
  return attn::check(tensors, sequences, read_all_options(arguments));
}

}  // namespace warpfit::python
