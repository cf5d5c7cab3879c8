"""`warpfit.attention_with_cache`, and the operator behind it."""

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from warpfit import _native
from warpfit._attention import SCORING_SCHEMA, layout_code, scoring_options
from warpfit._checks import check_flag, wrong_type
from warpfit._operator import Operator, Options, Tensors
from warpfit._tensors import empty

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NAME = "attention_with_cache"


class _WithCache(Operator):
    name = _NAME
    inputs = (
        *("q", "k_cache!", "v_cache!", "lengths"),
        *("k?", "v?", "page_table?", "cache_rows?", "left_padding?", "k_descale?", "v_descale?"),
        *("alibi_slopes?", "sinks?", "rotary_cos?", "rotary_sin?", "rotary_positions?"),
    )
    options = f"bool return_lse, bool rotary_interleaved, {SCORING_SCHEMA}"
    output_count = 2

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        q, _, v_cache = inputs[:3]
        return_lse, _, layout = options[:3]
        for name, tensor in (("q", q), ("v_cache", v_cache)):
            if tensor.ndim != 4:
                raise ValueError(f"warpfit.{_NAME}: {name} has shape {tuple(tensor.shape)}; it must have 4 dimensions")
        batch, second, third, _ = q.shape
        out = empty(q, (batch, second, third, v_cache.shape[3]), q.dtype)
        if not return_lse:
            return out, None
        rows = (batch, second, third) if layout == layout_code(_NAME, "bhsd") else (batch, third, second)
        return out, empty(q, rows, torch.float32)

    def has_usual_output(self, inputs: Any, options: Options) -> bool:
        return not options[0]

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> "_native.Arguments":
        return *inputs[:4], *outputs, *inputs[4:11], *options[2:], *inputs[11:], options[1]

    def run(self, inputs: Any, options: Options) -> Any:
        outputs = super().run(inputs, options)
        if inputs[4] is not None:  # So that autograd notices if it has saved the cache.
            for cache in inputs[1:3]:
                if not cache.is_inference():
                    torch.autograd.graph.increment_version(cache)
        return outputs


_WITH_CACHE = _WithCache()


class _Options(TypedDict, total=False):
    """For type checkers: the options that do not change what `attention_with_cache` returns."""

    k: Tensor | None
    v: Tensor | None
    page_table: Tensor | None
    cache_rows: Tensor | None
    left_padding: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_positions: Tensor | None
    rotary_interleaved: bool
    causal: bool | str
    scale: float | None
    layout: str
    window: tuple[int | None, int | None] | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None


# fmt: off
@overload
def attention_with_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *,
    return_lse: Literal[False] = False, **options: "Unpack[_Options]",
) -> Tensor: ...
@overload
def attention_with_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *,
    return_lse: Literal[True], **options: "Unpack[_Options]",
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_with_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *,
    return_lse: bool, **options: "Unpack[_Options]",
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
    left_padding: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_positions: Tensor | None = None,
    rotary_interleaved: bool = False,
    causal: bool | str = False,
    scale: float | None = None,
    layout: str = "bshd",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends new tokens to a KV cache in place, and attends to all that it then holds. There is no backward pass.

    Index tensors are int32 and stay on the device, so a call can be captured in a CUDA graph. On a GPU a bad value in
    one gives NaN in that sequence's output, and `warpfit.check()` or the next call raises. On the CPU this call does.

    Args:
        q: (batch, queries, heads, head size).
        k_cache: (rows, capacity, key heads, head size), of q's type or torch.float8_e4m3fn. With a page table,
            (pages, page size, key heads, head size).
        v_cache: The same, with any head size.
        lengths: (batch). The slots in use before this call, left padding included. The call does not advance it.
        k: New keys, (batch, tokens, key heads, head size), of q's type. They are stored from each length on.
        v: New values.
        page_table: (rows, pages in a row). Slot i of a row lies in its page i // page size.
        cache_rows: (batch). Each sequence's row of the page table, or else of the cache. By default its own index.
        left_padding: (batch). The slots at the start of each row that hold no token.
        k_descale: float32, broadcast to (batch, key heads). An FP8 cache's keys are multiplied by it as they are
            read, and divided as they are stored.
        v_descale: The same for values.
        rotary_cos: (positions, pairs), of float32 or q's type. Rotates the first 2 * pairs columns of q and k.
        rotary_sin: The same.
        rotary_positions: (batch). The position of the first new token, by default `lengths`. Later new tokens count
            on from it. So do the queries if the call is causal or has a window; otherwise they all take it.
        rotary_interleaved: Pairs adjacent columns, as GPT-J does, rather than columns i and i + pairs, as Llama does.
        causal: This and the options after it are those of `warpfit.attention`. `layout` holds for the caches too.

    Returns:
        What `warpfit.attention` would for each sequence's keys.
    """
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("lengths", lengths)):
        if not isinstance(tensor, Tensor):
            raise wrong_type(_NAME, name, tensor, "an int32 tensor" if name == "lengths" else "a torch.Tensor")
    inputs = (
        *(q, k_cache, v_cache, lengths, k, v, page_table, cache_rows, left_padding, k_descale, v_descale),
        *(alibi_slopes, sinks, rotary_cos, rotary_sin, rotary_positions),
    )
    options = (
        return_lse is not False and check_flag(_NAME, "return_lse", return_lse),
        rotary_interleaved is not False and check_flag(_NAME, "rotary_interleaved", rotary_interleaved),
        *scoring_options(_NAME, layout, causal, window, scale, softcap),
    )
    out: Tensor
    out, lse = _WITH_CACHE.call(inputs, options)
    return (out, lse) if return_lse else out
