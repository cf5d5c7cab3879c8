"""`warpfit.merge_attention`, and the operator behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit import _native
from warpfit._attention import layout_code
from warpfit._checks import check_tensor, wrong_type
from warpfit._operator import Operator, Options, Tensors

_NAME = "merge_attention"
_MOST_PARTS = 8  # warpfit::max_merge_parts


class _Merge(Operator):
    """Its inputs are pairs of an output and its lse, of which the later may be None."""

    name = _NAME
    differentiable = tuple(f"{name}_{part}" for part in range(_MOST_PARTS) for name in ("out", "lse"))
    inputs = (*differentiable[:2], *(f"{name}?" for name in differentiable[2:]))
    options = "int layout, ScalarType dtype"
    output_count = 2

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        out, lse = inputs[:2]
        return out.new_empty(out.shape, dtype=options[1]), out.new_empty(lse.shape, dtype=torch.float32)

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> "_native.Arguments":
        return options[0], *outputs, *inputs

    def gradients(self, saved: Any, options: Options, grad_outputs: Tensors, wanted: Sequence[bool]) -> Tensors:
        def beside_outputs(rows: Tensor) -> Tensor:
            """Exchanges the lse's order of heads and queries with the layout's."""
            return rows.mT if options[0] == layout_code(_NAME, "bshd") else rows

        grad_out, grad_lse = grad_outputs
        outs = [out for out in saved[::2] if out is not None]
        lses = torch.stack([beside_outputs(lse) for lse in saved[1::2] if lse is not None])
        empty = lses == -torch.inf
        weights = lses.masked_fill(empty.all(0), 0).softmax(0).masked_fill(empty, 0)

        grad_out = torch.zeros_like(outs[0], dtype=torch.float32) if grad_out is None else grad_out.float()
        grad_weights = torch.stack([(grad_out * out).sum(-1) for out in outs]).masked_fill(empty, 0)
        grad_weights = grad_weights - (weights * grad_weights).sum(0)
        grad_lses = weights * (grad_weights if grad_lse is None else grad_weights + beside_outputs(grad_lse))

        gradients: list[Tensor | None] = []
        for part, out in enumerate(outs):
            gradients += (grad_out * weights[part, ..., None]).to(out.dtype), beside_outputs(grad_lses[part])
        return gradients + [None] * (len(saved) - len(gradients))


_MERGE = _Merge()


def merge_attention(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """Joins results of attention over separate parts of the keys into the result over all of them.

    Gradients flow to every part's output and lse.

    Args:
        outputs: Each part's output, in a list or stacked along a first dimension. They have one shape, with or without
            a batch dimension, and any strides. Each is float16, bfloat16 or float32.
        lses: Each part's lse, likewise. Where one is minus infinity, that row of the part's output is ignored.
        layout: That of the outputs, "bshd" or "bhsd".

    Returns:
        The output, which is float32 if the parts differ in type, and the lse.
    """
    outputs, lses = _parts("outputs", outputs), _parts("lses", lses)
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(
            f"warpfit.{_NAME}: there are {len(outputs)} outputs and {len(lses)} lses; "
            "there must be one of each for every part, and at least one part"
        )
    code = layout_code(_NAME, layout)
    dtype = outputs[0].dtype if all(out.dtype == outputs[0].dtype for out in outputs) else torch.float32
    tensors = [tensor for part, out in enumerate(outputs) for tensor in (out, lses[part])]
    while len(tensors) > 2 * _MOST_PARTS:
        tensors = [*_MERGE.call(tensors[: 2 * _MOST_PARTS], (code, torch.float32)), *tensors[2 * _MOST_PARTS :]]
    out, lse = _MERGE.call([*tensors, *[None] * (2 * _MOST_PARTS - len(tensors))], (code, dtype))
    return out, lse


def _parts(name: str, parts: object) -> Sequence[Tensor]:
    if isinstance(parts, Tensor) and parts.ndim != 0:
        check_tensor(_NAME, name, parts)
        return parts.unbind()
    if not isinstance(parts, (list, tuple)):
        raise wrong_type(_NAME, name, parts, "a list of tensors, or a tensor in which they are stacked")
    for index, part in enumerate(parts):
        check_tensor(_NAME, f"{name}[{index}]", part)
        if part.shape != parts[0].shape:
            raise ValueError(
                f"warpfit.{_NAME}: {name}[{index}] has shape {tuple(part.shape)}; "
                f"it must be that of {name}[0], {tuple(parts[0].shape)}"
            )
    return parts
