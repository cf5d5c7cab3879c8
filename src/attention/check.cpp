// From a caller's tensors and options to a Problem, and from a Problem to words.
#include <algorithm>
#include <string>

#include "attention/backward.hpp"
#include "attention/checker.hpp"
#include "attention/precision.hpp"
#include "attention/problem.hpp"
#include "attention/varlen.hpp"
#include "core/errors.hpp"

namespace warpfit::attn {
namespace {

using core::short_name;

core::Line describe(const Reach& reach) {
  const auto side = [](int keys) { return keys == max_length ? core::Line("None") : core::Line(keys); };
  core::Line text;
  if (reach.left == max_length && reach.right == 0) {
    text.add(", causal");
  } else if (reach.left != max_length || reach.right != max_length) {
    text.add(", window (", side(reach.left), ", ", side(reach.right), ")");
  }
  if (reach.from_top_left) text.add(" from the top left");
  return text;
}

Indices check_indices(Checker& checker, const Argument& argument, int64_t length, std::string_view meaning) {
  checker.require_view(argument, {DataType::int32});
  checker.require_shape(argument, {length}, meaning);
  return {static_cast<const int*>(argument.tensor.data), core::stride_of(argument.tensor, 0)};
}

int check_longest(const Checker& checker, std::string_view name, std::optional<int64_t> given, int tokens) {
  if (given && *given < 0) checker.reject(name, " is ", *given, "; it must be 0 or more");
  return static_cast<int>(min<int64_t>(given.value_or(tokens), tokens));
}

/// The values of the index data are left to whoever can read them.
Packed check_sequences(Checker& checker, const PackedSequences& given, const Shape& shape) {
  const Argument first{"cu_seqlens_q", given.cu_seqlens_q};
  checker.require_view(first, {DataType::int32});
  if (first.tensor.rank != 1 || first.tensor.shape[0] == 0) {
    checker.reject("cu_seqlens_q has shape ", core::shape_of(first.tensor), "; it must be (sequences + 1)");
  }
  const int count = checker.in_range(first, "length", first.tensor.shape[0], 1, max_length) - 1;
  const auto division = [&](const Argument& offsets, std::string_view name, const auto& used, int tokens) {
    return Division{.offsets = check_indices(checker, offsets, count + 1, "(sequences + 1)"),
                    .used = used ? check_indices(checker, {name, *used}, count, "(sequences)") : Indices{},
                    .tokens = tokens};
  };
  return {.packing = {division(first, "seqused_q", given.seqused_q, shape.queries),
                      division({"cu_seqlens_k", given.cu_seqlens_k}, "seqused_k", given.seqused_k, shape.keys), count},
          .max_queries = check_longest(checker, "max_seqlen_q", given.max_seqlen_q, shape.queries),
          .max_keys = check_longest(checker, "max_seqlen_k", given.max_seqlen_k, shape.keys),
          .has_used_queries = given.seqused_q.has_value(),
          .has_used_keys = given.seqused_k.has_value()};
}

Matrices check_descale(Checker& checker, const Argument& argument, const Problem& problem) {
  const auto& [name, tensor] = argument;
  if (!problem.has_float8_inputs) checker.reject(name, " is only for q, k and v of type float8_e4m3; leave it out");
  checker.require_view(argument, {DataType::float32});
  checker.require_broadcast(argument, {problem.shape.batch, problem.shape.key_heads}, "(batch, key heads)");
  return {tensor.data, core::stride_of(tensor, tensor.rank - 2), core::stride_of(tensor, tensor.rank - 1)};
}

/// What both passes read. `sequences` is null for an ordinary batch.
template <typename Tensors>
Problem check_inputs(Checker& checker, const Tensors& tensors, const PackedSequences* sequences,
                     const AttentionOptions& options) {
  if (sequences != nullptr && (options.layout != Layout::bshd || options.mask)) {
    checker.reject("packed sequences take neither a layout nor a mask; leave both at their defaults");
  }
  const Argument q{"q", tensors.q};
  const Argument k{"k", tensors.k};
  const Argument v{"v", tensors.v};

  Problem problem;
  problem.device = tensors.q.device;
  problem.element = checker.element();
  problem.has_float8_inputs = tensors.q.type == DataType::float8_e4m3;
  problem.q = checker.input_of(q, {tensors.q.type});
  problem.k = checker.input_of(k, {tensors.q.type});
  problem.v = checker.input_of(v, {tensors.q.type});
  problem.shape = checker.shape(q, k, v);
  if (sequences != nullptr) {
    problem.packed = check_sequences(checker, *sequences, problem.shape);
    problem.shape.batch = problem.packed->packing.sequences;
  }
  problem.scoring = checker.scoring(options, problem.shape);
  problem.has_slopes =
      options.alibi_slopes && !(problem.packed && problem.shape.batch == 0);  // Then there may be none to read.
  problem.has_sinks = options.sinks.has_value();
  problem.has_mask = options.mask.has_value();
  problem.has_dropout = options.dropout != 0.0;
  if (options.q_descale) problem.q_descale = check_descale(checker, {"q_descale", *options.q_descale}, problem);
  if (options.k_descale) problem.k_descale = check_descale(checker, {"k_descale", *options.k_descale}, problem);
  if (options.v_descale) problem.v_descale = check_descale(checker, {"v_descale", *options.v_descale}, problem);
  return problem;
}

Problem check_pass(std::string_view operation, const AttentionTensors& tensors, const PackedSequences* sequences,
                   const AttentionOptions& options) {
  Tensor like_output = tensors.q;
  if (like_output.type == DataType::float8_e4m3) like_output.type = DataType::bfloat16;
  Checker checker(operation, like_output, options.layout, sequences != nullptr);
  Problem problem = check_inputs(checker, tensors, sequences, options);
  if (options.precision > Precision::int8_fp8) checker.reject("precision must be exact, int8_fp16 or int8_fp8");
  problem.precision = options.precision;
  const Shape& shape = problem.shape;
  problem.out = checker.output({"out", tensors.out}, {shape.batch, shape.queries, shape.heads, shape.value_size});
  if (tensors.lse) problem.lse = checker.row_output({"lse", *tensors.lse}, shape);
  problem.without_data = checker.without_data();
  return problem;
}

BackwardProblem check_pass(std::string_view operation, const AttentionBackwardTensors& tensors,
                           const PackedSequences* sequences, const AttentionOptions& options) {
  Checker checker(operation, tensors.q, options.layout, sequences != nullptr);
  BackwardProblem problem{check_inputs(checker, tensors, sequences, options)};
  const Shape& shape = problem.shape;
  const auto [batch, heads, key_heads, queries, keys, head_size, value_size] = shape;

  problem.out = checker.input({"out", tensors.out}, {batch, queries, heads, value_size});
  problem.grad_out = checker.input({"grad_out", tensors.grad_out}, {batch, queries, heads, value_size});
  problem.lse = checker.row_input({"lse", tensors.lse}, shape);
  if (tensors.grad_lse) problem.grad_lse = checker.row_input({"grad_lse", *tensors.grad_lse}, shape);

  problem.grad_q = checker.output({"grad_q", tensors.grad_q}, {batch, queries, heads, head_size});
  problem.grad_k = checker.output({"grad_k", tensors.grad_k}, {batch, keys, key_heads, head_size});
  problem.grad_v = checker.output({"grad_v", tensors.grad_v}, {batch, keys, key_heads, value_size});
  if (tensors.grad_sinks) {
    if (!options.sinks) checker.reject("a gradient of sinks was asked for, without sinks");
    problem.grad_sinks = checker.sinks_gradient({"grad_sinks", *tensors.grad_sinks}, shape);
  }
  if (tensors.grad_mask) {
    if (!options.mask || options.mask->type == DataType::boolean) {
      checker.reject("a gradient of mask was asked for, which needs an additive mask");
    }
    if (keys != (options.mask->rank == 0 ? 1 : core::shape_of(*options.mask).back())) {
      checker.reject("mask has shape ", core::shape_of(*options.mask), "; for its gradient, expand it to all ", keys,
                     " keys");
    }
    problem.grad_mask = checker.mask_gradient({"grad_mask", *tensors.grad_mask}, *options.mask);
  }
  problem.has_grad_lse = tensors.grad_lse.has_value();
  problem.has_grad_sinks = tensors.grad_sinks.has_value();
  problem.has_grad_mask = tensors.grad_mask && std::ranges::count(core::shape_of(*tensors.grad_mask), 0) == 0;
  problem.deterministic = options.deterministic;
  problem.without_data = checker.without_data();
  return problem;
}

}  // namespace

Problem check(const AttentionTensors& tensors, const AttentionOptions& options) {
  return check_pass(Problem::operation, tensors, nullptr, options);
}

BackwardProblem check(const AttentionBackwardTensors& tensors, const AttentionOptions& options) {
  return check_pass(BackwardProblem::operation, tensors, nullptr, options);
}

VarlenProblem check(const AttentionTensors& tensors, const PackedSequences& sequences,
                    const AttentionOptions& options) {
  return {check_pass(VarlenProblem::operation, tensors, &sequences, options)};
}

VarlenBackwardProblem check(const AttentionBackwardTensors& tensors, const PackedSequences& sequences,
                            const AttentionOptions& options) {
  return {check_pass(VarlenBackwardProblem::operation, tensors, &sequences, options)};
}

core::Line describe(const Problem& problem) {
  const Shape& shape = problem.shape;
  const Scoring& scoring = problem.scoring;
  core::Line text = problem.packed
                        ? core::Line(VarlenProblem::operation, ", ", shape.batch, " sequences in ", shape.heads)
                        : core::Line(Problem::operation, ", ", shape.batch, " x ", shape.heads);
  if (shape.key_heads != shape.heads) text.add("/", shape.key_heads);
  text.add(" heads x ", shape.queries, " x ", shape.keys, ", head size ", shape.head_size);
  if (shape.value_size != shape.head_size) text.add("/", shape.value_size);
  text.add(", ", short_name(problem.input_element()), describe(scoring.reach));
  if (problem.precision != Precision::exact) text.add(", ", name_of(problem.precision));
  if (scoring.softcap != 0.0F) text.add(", softcap ", double{scoring.softcap});
  if (problem.has_slopes) text.add(", ALiBi");
  if (problem.has_sinks) text.add(", sinks");
  if (problem.has_dropout) text.add(", dropout");
  if (problem.has_mask) text.add(", ", short_name(scoring.mask_type), " mask");
  return text;
}

core::Line describe(const BackwardProblem& problem) {
  core::Line text("backward of ", describe(static_cast<const Problem&>(problem)));
  if (problem.has_grad_mask) text.add(" and its gradient");
  if (problem.has_grad_sinks) text.add(", the sinks' gradient");
  if (problem.deterministic) text.add(", deterministic");
  return text;
}

}  // namespace warpfit::attn
