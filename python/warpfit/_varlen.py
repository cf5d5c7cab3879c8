"""`warpfit.attention_varlen`, and the operators behind it."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from warpfit import _native
from warpfit._attention import (
    DESCALES,
    SCORING_SCHEMA,
    dropout_arguments,
    exact_outputs,
    new_output,
    precision_code,
    readable_gradient,
    scoring_options,
)
from warpfit._checks import check_flag, wrong_type
from warpfit._operator import GradientOperator, Operator, Options, Tensors
from warpfit._tensors import empty

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NAME = "attention_varlen"

# What both passes take, after their own inputs and options.
_SHARED_INPUTS = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seqused_q?",
    "seqused_k?",
    "alibi_slopes?",
    "dropout_seed?",
    "sinks?",
)
_SHARED_OPTIONS = f"bool deterministic, float dropout, SymInt? max_seqlen_q, SymInt? max_seqlen_k, {SCORING_SCHEMA}"


def _shared_arguments(inputs: Tensors, options: Options) -> "_native.Arguments":
    of_q, of_k, used_q, used_k, alibi_slopes, seed, sinks = inputs[-len(_SHARED_INPUTS) :]
    _, deterministic, dropout, max_q, max_k, *scoring = options
    sequences = of_q, of_k, max_q, max_k, used_q, used_k
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    return *sequences, *scoring, alibi_slopes, sinks, None, deterministic, dropout, seed


class _Forward(Operator):
    name = _NAME
    inputs = ("q", "k", "v", *DESCALES, *_SHARED_INPUTS)
    options = f"bool return_lse, {_SHARED_OPTIONS}, int precision"
    output_count = 2
    differentiable = ("q", "k", "v", "sinks")
    autocast = ("q", "k", "v")

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        for name, tensor in zip("qkv", inputs, strict=False):
            if tensor.ndim != 3:
                raise ValueError(
                    f"warpfit.{_NAME}: {name} has shape {tuple(tensor.shape)}; "
                    "it must have 3 dimensions (tokens, heads, head size)"
                )
        q, _, v = inputs[:3]
        tokens, heads, _ = q.shape
        lse = empty(q, (heads, tokens), torch.float32) if options[0] else None
        return new_output(q, (tokens, heads, v.shape[2])), lse

    def has_usual_output(self, inputs: Any, options: Options) -> bool:
        return not options[0]

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> "_native.Arguments":
        shared = _shared_arguments(inputs, options[:-1])
        return *inputs[:3], *outputs, *shared, options[-1], *inputs[3:6]

    def training_options(self, options: Options) -> Options:
        return True, *options[1:]

    def saved(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return *outputs, *inputs

    def gradients(self, saved: Any, options: Options, grad_outputs: Tensors, wanted: Sequence[bool]) -> Tensors:
        out, lse = exact_outputs(self, saved[2:], options, saved[:2])
        q, k, v, _, _, _, *shared = saved[2:]
        grad_out, grad_lse = grad_outputs
        inputs = readable_gradient(grad_out, out), q, k, v, out, lse, grad_lse, *shared
        *of_qkv, of_sinks = _BACKWARD.call(inputs, (wanted[-1], *options[1:-1]))
        return *of_qkv, *[None] * (len(DESCALES) + len(shared) - 1), of_sinks


class _Backward(GradientOperator):
    name = "attention_varlen_backward"
    inputs = ("grad_out", "q", "k", "v", "out", "lse", "grad_lse?", *_SHARED_INPUTS)
    options = f"bool sinks_grad, {_SHARED_OPTIONS}"
    output_count = 4

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        sinks = inputs[-1]
        of_sinks = sinks.new_empty(sinks.shape, dtype=torch.float32) if options[0] else None
        return *(empty(tensor, (*tensor.shape,), tensor.dtype) for tensor in inputs[1:4]), of_sinks

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> "_native.Arguments":
        tensors = *inputs[:6], *outputs[:3], inputs[6], outputs[3], None
        return *tensors, *_shared_arguments(inputs, options)


_FORWARD = _Forward()
_BACKWARD = _Backward()


class _Options(TypedDict, total=False):
    """For type checkers: the options that do not change what `attention_varlen` returns."""

    seqused_q: Tensor | None
    seqused_k: Tensor | None
    causal: bool | str
    scale: float | None
    precision: str
    window: tuple[int | None, int | None] | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout: float
    dropout_seed: Tensor | None
    deterministic: bool
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None


_Length = int | Tensor


# fmt: off
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: _Length,
    max_seqlen_k: _Length, *, return_lse: Literal[False] = False, **options: "Unpack[_Options]",
) -> Tensor: ...
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: _Length,
    max_seqlen_k: _Length, *, return_lse: Literal[True], **options: "Unpack[_Options]",
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: _Length,
    max_seqlen_k: _Length, *, return_lse: bool, **options: "Unpack[_Options]",
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: _Length,
    max_seqlen_k: _Length,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    causal: bool | str = False,
    scale: float | None = None,
    precision: str = "exact",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` within each of several sequences that are packed, one after another, into the same tensors.

    Sequences may be empty. The options not named here are those of `attention`, with a sequence for a batch entry.

    Args:
        q: (query tokens, heads, head size).
        k: (key tokens, key heads, head size).
        v: (key tokens, key heads, value size).
        cu_seqlens_q: int32, (sequences + 1), on q's device. Sequence i has the queries from entry i up to entry i + 1.
            A GPU finds bad values only when it runs: it writes NaN, and `warpfit.check` or the next call raises.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The most queries in a sequence. It guides the order of the work, and no result depends on it.
        max_seqlen_k: The same for the keys.
        seqused_q: int32, (sequences). Only so many of a sequence's queries, from its first, belong to it.
        seqused_k: The same for the keys.
        return_lse: Also returns the lse, as float32 (heads, query tokens).

    Returns:
        A contiguous (query tokens, heads, value size). Tokens that no sequence owns get zeros, as do their gradients.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor is None:
            raise wrong_type(_NAME, name, None, "a torch.Tensor")
    indices = (
        _check_indices("cu_seqlens_q", cu_seqlens_q),
        _check_indices("cu_seqlens_k", cu_seqlens_k),
        None if seqused_q is None else _check_indices("seqused_q", seqused_q),
        None if seqused_k is None else _check_indices("seqused_k", seqused_k),
    )
    dropout, seed = dropout_arguments(_NAME, dropout, dropout_seed, q)
    options = (
        check_flag(_NAME, "return_lse", return_lse),
        check_flag(_NAME, "deterministic", deterministic),
        dropout,
        _longest("max_seqlen_q", max_seqlen_q),
        _longest("max_seqlen_k", max_seqlen_k),
        *scoring_options(_NAME, "bshd", causal, window, scale, softcap),
        precision_code(_NAME, precision),
    )
    out: Tensor
    out, lse = _FORWARD.call((q, k, v, q_descale, k_descale, v_descale, *indices, alibi_slopes, seed, sinks), options)
    return (out, lse) if return_lse else out


def attention_varlen_backward(
    tensors: Sequence[Tensor],
    sequences: Sequence[Tensor | None],
    longest: Sequence[_Length],
    *,
    causal: bool,
    scale: float | None,
    window: tuple[int | None, int | None] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool = False,
) -> Sequence[Tensor]:
    """`attention_backward` for packed sequences, which the drop-in modules need.

    Args:
        tensors: The gradient of the output, q, k, v, the output and the lse.
        sequences: cu_seqlens_q, cu_seqlens_k, seqused_q and seqused_k.
        longest: max_seqlen_q and max_seqlen_k.
    """
    options = (
        *(False, deterministic, dropout, _longest("max_seqlen_q", longest[0]), _longest("max_seqlen_k", longest[1])),
        *scoring_options(_NAME, "bshd", causal, window, scale, softcap),
    )
    gradients: Sequence[Tensor] = _BACKWARD.call(
        (*tensors, None, *sequences, alibi_slopes, dropout_seed, None), options
    )
    return gradients[:3]


def _check_indices(name: str, indices: object) -> Tensor:
    if not isinstance(indices, Tensor):
        raise wrong_type(_NAME, name, indices, "a torch.Tensor of int32")
    if indices.dtype != torch.int32:
        raise ValueError(f"warpfit.{_NAME}: {name} has type {indices.dtype}; convert it with .to(torch.int32)")
    return indices


def _longest(name: str, length: Any) -> Any:
    """None stands for a tensor. Reading it would wait for the GPU and break a graph, which no hint is worth."""
    if isinstance(length, Tensor) and length.numel() == 1 and not length.is_floating_point():
        return None
    if isinstance(length, bool) or not isinstance(length, (int, torch.SymInt, numbers.Integral)):
        raise wrong_type(_NAME, name, length, "an integer, or a tensor that holds one")
    return length if isinstance(length, (int, torch.SymInt)) else int(length)
