"""PyTorch's `scaled_dot_product_attention`, translated onto `warpfit.attention`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpfit._attention import attention
from warpfit._checks import check_flag, check_number, check_tensor, wrong_type
from warpfit._operator import autocast

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with the signature and meaning of `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: (..., heads, queries, head size). The leading dimensions are optional, and broadcast.
        key: (..., key heads, keys, head size).
        value: (..., key heads, keys, value size).
        attn_mask: Broadcasts to (..., heads, queries, keys). Boolean, where True attends, or added to the scores, or
            a `torch.nn.attention.bias.CausalBias`.
        dropout_p: The probability with which each weight is dropped. As in PyTorch, a model's eval mode must pass 0.
        is_causal: Query i sees keys 0 to i. It combines with a mask.
        scale: Multiplies the scores. The default is 1 / sqrt(head size).
        enable_gqa: Lets the query heads be a multiple of the key heads.
    """
    return translate(attention, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def translate(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Makes PyTorch's call into one of `attend`, which takes the arguments of `attention`."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        _check_operands(query, key, value)
    dropout = dropout_p if type(dropout_p) is float else check_number(_NAME, "dropout_p", dropout_p)
    if not 0.0 <= dropout <= 1.0:
        raise ValueError(f"warpfit.{_NAME}: dropout_p is {dropout_p}; it must be a probability, from 0 to 1")
    causal: bool | str = is_causal is not False and check_flag(_NAME, "is_causal", is_causal) and "top_left"
    grouped = enable_gqa is not False and check_flag(_NAME, "enable_gqa", enable_gqa)

    if attn_mask is not None:
        if is_causal_bias(attn_mask):
            causal, attn_mask = _diagonal_of(attn_mask, query, key, is_causal), None
        elif not isinstance(attn_mask, Tensor):
            raise wrong_type(_NAME, "attn_mask", attn_mask, "a torch.Tensor or None")

    if torch._C._is_any_autocast_enabled():
        query, key, value, attn_mask = autocast(query), autocast(key), autocast(value), autocast(attn_mask)

    if _needs_no_reshaping(query, key, value, grouped):
        return attend(query, key, value, causal=causal, scale=scale, layout="bhsd", mask=attn_mask, dropout=dropout)

    _check_operands(query, key, value)
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    query, key, value = _match_heads(query, key, value, grouped)
    batch = _batch_shape(query, key, value)
    query, key, value = (_merge_batch(tensor, batch) for tensor in (query, key, value))
    mask = None if attn_mask is None else _merge_mask_batch(attn_mask, batch, rank)
    out = attend(query, key, value, causal=causal, scale=scale, layout="bhsd", mask=mask, dropout=dropout)
    return out.view((*batch, *out.shape[1:])[-rank:])


def is_causal_bias(mask: object) -> bool:
    """By name, because importing the class would import all of torch.compile."""
    return type(mask).__name__ == "CausalBias"


def _needs_no_reshaping(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    try:
        q, k, v = query.shape, key.shape, value.shape
    except RuntimeError:  # A nested tensor may have no shape.
        return False
    return len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (grouped or q[1] == k[1])


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(_NAME, name, tensor)
        if tensor.ndim < 2:
            raise ValueError(
                f"warpfit.{_NAME}: {name} has shape {tuple(tensor.shape)}; it must end in (sequence, head size)"
            )


def _diagonal_of(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> str:
    _check_operands(query, key, key)
    if is_causal:
        raise ValueError(f"warpfit.{_NAME}: attn_mask is a CausalBias, so is_causal must be False")
    if bias.seq_len_q != query.shape[-2] or bias.seq_len_kv != key.shape[-2]:
        raise ValueError(
            f"warpfit.{_NAME}: attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
            f"it must be made for {query.shape[-2]} and {key.shape[-2]}"
        )
    return "top_left" if bias.variant.name == "UPPER_LEFT" else "bottom_right"


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)]


def _match_heads(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives key and value the same number of heads, and query a multiple of it."""
    counts = query.shape[-3], key.shape[-3], value.shape[-3]
    heads = counts[0] if grouped else _broadcast(counts)
    if heads is None or any(count != heads and (count == 0 or heads % count != 0) for count in counts):
        needed = "the first must be a multiple of the others" if grouped else "they must broadcast, or set enable_gqa"
        raise ValueError(
            f"warpfit.{_NAME}: query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads; {needed}"
        )
    key_heads = _broadcast(counts[1:]) or heads
    return _with_heads(query, heads), _with_heads(key, key_heads), _with_heads(value, key_heads)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[-3] == heads or tensor.shape[-3] == 1:
        return tensor.expand(*tensor.shape[:-3], heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)


def _broadcast(sizes: tuple[int, ...]) -> int | None:
    """The size that all of these broadcast to, if there is one."""
    common = 1
    for size in sizes:
        if size != 1:
            if common != 1 and common != size:
                return None
            common = size
    return common


def _batch_shape(query: Tensor, key: Tensor, value: Tensor) -> list[int]:
    batch = []
    for axis in range(query.ndim - 3):
        size = _broadcast((query.shape[axis], key.shape[axis], value.shape[axis]))
        if size is None:
            raise ValueError(
                f"warpfit.{_NAME}: query, key and value have the batch sizes {tuple(query.shape[:-3])}, "
                f"{tuple(key.shape[:-3])} and {tuple(value.shape[:-3])}; they must broadcast"
            )
        batch.append(size)
    return batch


def _merge_batch(tensor: Tensor, batch: list[int]) -> Tensor:
    """Makes one dimension of the batch's. That copies only where no single stride can step through them."""
    return tensor.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *tensor.shape[-3:])


def _merge_mask_batch(mask: Tensor, batch: list[int], rank: int) -> Tensor:
    check_tensor(_NAME, "attn_mask", mask)
    full = _with_rank(mask, len(batch) + 3)
    if mask.ndim > rank or any(full.shape[axis] != 1 and full.shape[axis] != size for axis, size in enumerate(batch)):
        raise ValueError(
            f"warpfit.{_NAME}: attn_mask has shape {tuple(mask.shape)}; "
            f"it must broadcast to the scores, which have {rank} dimensions and the batch sizes {tuple(batch)}"
        )
    return _merge_batch(full, batch)
