// The public functions, and the way from their tensors and options to a Problem.
#include <algorithm>
#include <limits>
#include <optional>

#include "attention/cache/problem.hpp"
#include "attention/checker.hpp"
#include "runtime/execute.hpp"

namespace warpfit {
namespace attn::cache {
namespace {

using core::shape_of;
using core::stride_of;
using Given = std::optional<Tensor>;

constexpr int max_int = std::numeric_limits<int>::max();

void require_together(const Checker& checker, std::string_view first_name, const Given& first,
                      std::string_view second_name, const Given& second) {
  if (first.has_value() == second.has_value()) return;
  checker.reject(first ? first_name : second_name, " is given without ", first ? second_name : first_name,
                 "; give both or neither");
}

/// An index for each sequence.
Matrices indices(Checker& checker, std::string_view name, const Given& tensor, const Shape& shape) {
  if (!tensor) return {};
  checker.require_view({name, *tensor}, {DataType::int32});
  checker.require_shape({name, *tensor}, {shape.batch}, "(batch)");
  return {.data = tensor->data, .batch_stride = stride_of(*tensor, 0)};
}

Matrices descale(Checker& checker, std::string_view name, const Given& tensor, const Problem& problem) {
  if (!tensor) return {};
  if (problem.cache_element != Element::float8_e4m3) {
    checker.reject(name, " is given and the cache is ", checker.type(), "; only a cache of FP8 has scales");
  }
  checker.require_view({name, *tensor}, {DataType::float32});
  checker.require_broadcast({name, *tensor}, {problem.shape.batch, problem.shape.key_heads}, "(batch, key heads)");
  return {tensor->data, stride_of(*tensor, tensor->rank - 2), stride_of(*tensor, tensor->rank - 1)};
}

void check_cache(Checker& checker, const AttentionWithCacheTensors& tensors, Problem& problem) {
  problem.keys.tokens = checker.input_of({"k_cache", tensors.k_cache}, {checker.type(), DataType::float8_e4m3});
  problem.values.tokens = checker.input_of({"v_cache", tensors.v_cache}, {checker.type(), DataType::float8_e4m3});
  if (tensors.k_cache.type != tensors.v_cache.type) {
    checker.reject("k_cache is ", tensors.k_cache.type, " and v_cache is ", tensors.v_cache.type,
                   "; they must be of one type");
  }
  if (tensors.k_cache.shape[0] != tensors.v_cache.shape[0]) {
    checker.reject("k_cache has shape ", shape_of(tensors.k_cache), " and v_cache ", shape_of(tensors.v_cache),
                   "; they may differ only in their last dimension");
  }
  problem.cache_element = core::element_of(tensors.k_cache.type);

  // But for their first dimension, the caches fit q as k and v would.
  Tensor k_rows = tensors.k_cache;
  Tensor v_rows = tensors.v_cache;
  k_rows.shape[0] = v_rows.shape[0] = tensors.q.shape[0];
  problem.shape = checker.shape({"q", tensors.q}, {"k_cache", k_rows}, {"v_cache", v_rows});
  problem.keys.descale = descale(checker, "k_descale", tensors.k_descale, problem);
  problem.values.descale = descale(checker, "v_descale", tensors.v_descale, problem);
}

void check_directory(Checker& checker, const AttentionWithCacheTensors& tensors, Problem& problem) {
  Shape& shape = problem.shape;
  Directory& directory = problem.directory;
  directory.lengths = indices(checker, "lengths", tensors.lengths, shape);
  directory.left_padding = indices(checker, "left_padding", tensors.left_padding, shape);
  problem.has_left_padding = tensors.left_padding.has_value();
  directory.rows = indices(checker, "cache_rows", tensors.cache_rows, shape);
  directory.page_size = tile::Divisor::of(std::max(shape.keys, 1));
  directory.page_count =
      checker.in_range({"k_cache", tensors.k_cache}, "first dimension", tensors.k_cache.shape[0], 0, max_int);
  directory.row_count = directory.page_count;

  problem.paged = tensors.page_table.has_value();
  if (tensors.page_table) {
    const Tensor& table = *tensors.page_table;
    checker.require_view({"page_table", table}, {DataType::int32});
    if (table.rank != 2) {
      checker.reject("page_table has shape ", shape_of(table), "; it needs 2 dimensions, (rows, pages in a row)");
    }
    directory.page_table = {
        .data = table.data, .batch_stride = stride_of(table, 0), .column_stride = stride_of(table, 1)};
    directory.row_count = checker.in_range({"page_table", table}, "row count", table.shape[0], 0, max_int);
    const int64_t slots = std::min<int64_t>(table.shape[1], max_length) * shape.keys;
    shape.keys = static_cast<int>(std::min<int64_t>(slots, max_length - 1));
  }
  directory.capacity = shape.keys;
  if (!tensors.cache_rows && directory.row_count < shape.batch) {
    checker.reject(problem.paged ? "page_table" : "k_cache", " has ", directory.row_count,
                   " rows and q has a batch size of ", shape.batch, "; give each sequence a row, or give cache_rows");
  }
}

void check_new_tokens(Checker& checker, const AttentionWithCacheTensors& tensors, Problem& problem) {
  require_together(checker, "k", tensors.k, "v", tensors.v);
  if (!tensors.k || !tensors.v) return;
  const Shape& shape = problem.shape;
  const Argument k{"k", *tensors.k};
  checker.input(k);
  const int tokens = checker.in_range(k, "length", checker.extents_of(*tensors.k).rows, 0, max_length - 1);
  problem.k = checker.input(k, {shape.batch, tokens, shape.key_heads, shape.head_size});
  problem.v = checker.input({"v", *tensors.v}, {shape.batch, tokens, shape.key_heads, shape.value_size});
  if (tokens > shape.keys && shape.batch > 0) {
    checker.reject("k has ", tokens, " new tokens, and a row of the cache holds ", shape.keys, "; use a larger cache");
  }
  checker.require_no_overlap({"k_cache", tensors.k_cache});
  checker.require_no_overlap({"v_cache", tensors.v_cache});
  problem.directory.appended = tokens;
}

void check_rotary(Checker& checker, const AttentionWithCacheOptions& options, bool has_new_tokens, Problem& problem) {
  Directory& directory = problem.directory;
  directory.last_position = max_int;
  problem.table_element = problem.element;
  require_together(checker, "rotary_cos", options.rotary_cos, "rotary_sin", options.rotary_sin);
  if (!options.rotary_cos || !options.rotary_sin) {
    if (!options.rotary_positions && !options.rotary_interleaved) return;
    checker.reject(options.rotary_positions ? "rotary_positions" : "rotary_interleaved",
                   " is given without rotary_cos and rotary_sin; give them too, or leave it out");
  }
  if (!has_new_tokens)
    checker.reject("rotary_cos is given without k and v; give the new tokens, or rotate q beforehand");

  const Tensor& cos = *options.rotary_cos;
  const Tensor& sin = *options.rotary_sin;
  const Shape& shape = problem.shape;
  checker.require_view({"rotary_cos", cos}, {DataType::float32, checker.type()});
  checker.require_view({"rotary_sin", sin}, {cos.type});
  if (cos.rank != 2 || cos.shape[1] < 1 || cos.shape[1] > shape.head_size / 2) {
    checker.reject("rotary_cos has shape ", shape_of(cos), "; it must be (positions, pairs), with from 1 to ",
                   shape.head_size / 2, " pairs for a head size of ", shape.head_size);
  }
  checker.require_shape({"rotary_sin", sin}, shape_of(cos), "that of rotary_cos");

  const auto table = [](const Tensor& tensor) {
    return Matrices{.data = tensor.data, .row_stride = stride_of(tensor, 0), .column_stride = stride_of(tensor, 1)};
  };
  const bool ordered = options.causal != Causal::none || options.window.left || options.window.right;
  problem.rotary = {table(cos), table(sin), static_cast<int>(cos.shape[1]), options.rotary_interleaved,
                    ordered ? 1 : 0};
  problem.table_element = core::element_of(cos.type);
  directory.positions = indices(checker, "rotary_positions", options.rotary_positions, shape);
  const int spanned = std::max(directory.appended, ordered ? shape.queries : 1);
  directory.last_position = static_cast<int>(std::min<int64_t>(cos.shape[0], max_int)) - spanned;
}

}  // namespace

Problem check(const AttentionWithCacheTensors& tensors, const AttentionWithCacheOptions& options) {
  Checker checker(Problem::operation, tensors.q, options.layout);
  Problem problem;
  problem.device = tensors.q.device;
  problem.element = checker.element();
  problem.q = checker.input({"q", tensors.q});
  check_cache(checker, tensors, problem);
  check_directory(checker, tensors, problem);
  check_new_tokens(checker, tensors, problem);
  check_rotary(checker, options, tensors.k.has_value(), problem);

  const Shape& shape = problem.shape;
  problem.scoring = checker.scoring({.causal = options.causal,
                                     .window = options.window,
                                     .scale = options.scale,
                                     .softcap = options.softcap,
                                     .alibi_slopes = options.alibi_slopes,
                                     .sinks = options.sinks},
                                    shape);
  problem.has_slopes = options.alibi_slopes.has_value();
  problem.has_sinks = options.sinks.has_value();
  problem.out = checker.output({"out", tensors.out}, {shape.batch, shape.queries, shape.heads, shape.value_size});
  if (tensors.lse) problem.lse = checker.row_output({"lse", *tensors.lse}, shape);
  if (int64_t{shape.queries} * shape.heads > max_length) {
    checker.reject("q has ", shape.queries, " queries and ", shape.heads, " heads; their product must be at most ",
                   max_length, ", so feed the prompt in chunks");
  }
  problem.without_data = checker.without_data();
  return problem;
}

core::Line describe(const Problem& problem) {
  const Directory& directory = problem.directory;
  core::Line text = describe(static_cast<const attn::Problem&>(problem));
  text.add(", from a cache of ", core::short_name(problem.cache_element));
  if (problem.paged) text.add(" in pages of ", directory.page_size.value);
  if (problem.has_left_padding) text.add(", left-padded");
  if (directory.appended > 0) text.add(", appending ", directory.appended);
  if (problem.rotary.pairs > 0) text.add(", rotary");
  return text;
}

}  // namespace attn::cache

void attention_with_cache(const AttentionWithCacheTensors& tensors, const AttentionWithCacheOptions& options,
                          const Execution& execution) {
  runtime::run(attn::cache::check(tensors, options), execution);
}

std::size_t workspace_bytes(const AttentionWithCacheTensors& tensors, const AttentionWithCacheOptions& options) {
  return runtime::workspace_bytes(attn::cache::check(tensors, options));
}

void prepare(const AttentionWithCacheTensors& tensors, const AttentionWithCacheOptions& options,
             const Execution& execution) {
  runtime::prepare(attn::cache::check(tensors, options), execution.stream);
}

}  // namespace warpfit
