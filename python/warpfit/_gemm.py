"""`warpfit.gemm`, and the operator behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit import _native, _tensors
from warpfit._checks import wrong_type
from warpfit._operator import Operator, Options, Tensors

INPUTS = ("a", "weight", "bias?", "a_scale?", "weight_scale?")
_OUT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32)


def result_type(function: str, a: Tensor, weight: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    """Makes the checks that must come before an output is allocated."""
    for name, tensor, meaning in (("a", a, "(M, K)"), ("weight", weight, "(N, K)")):
        if tensor.ndim != 2:
            raise ValueError(
                f"warpfit.{function}: {name} has shape {tuple(tensor.shape)}; it must have 2 dimensions {meaning}"
            )
    if out_dtype is None:
        return a.dtype if a.dtype in _OUT_TYPES else torch.bfloat16
    return out_dtype


def check_arguments(function: str, a: object, weight: object, out_dtype: object) -> None:
    if a is None or weight is None:
        raise wrong_type(function, "a" if a is None else "weight", None, "a torch.Tensor")
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise wrong_type(function, "out_dtype", out_dtype, "a torch.dtype, or None")
    if out_dtype is not None and out_dtype not in _OUT_TYPES:
        raise ValueError(
            f"warpfit.{function}: out_dtype is {out_dtype}; it must be float16, bfloat16, float32 or int32"
        )


def product_tensors(inputs: Tensors, out: Tensor) -> "_native.Arguments":
    a, weight, bias, a_scale, weight_scale = inputs
    return a, weight, out, bias, a_scale, weight_scale


class _Gemm(Operator):
    name = "gemm"
    inputs = INPUTS
    options = "ScalarType? out_dtype"
    output_count = 1
    differentiable = autocast = ("a", "weight", "bias")

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        a, weight = inputs[:2]
        dtype = result_type("gemm", a, weight, options[0])
        return (_tensors.empty(a, (a.shape[0], weight.shape[0]), dtype),)

    def has_usual_output(self, inputs: Any, options: Options) -> bool:
        return options[0] is None and not inputs[0].is_cpu

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> Any:
        return product_tensors(inputs, outputs[0])

    def gradients(self, saved: Any, options: Options, grad_outputs: Any, wanted: Sequence[bool]) -> Tensors:
        a, weight, bias, a_scale, weight_scale = saved
        (grad,) = grad_outputs
        grad_bias = grad.sum(0, dtype=torch.float32).to(bias.dtype) if wanted[2] else None
        if a.element_size() == 1 or not (wanted[0] or wanted[1]):
            return None, None, grad_bias, None, None
        if a_scale is not None:
            grad = grad * a_scale.reshape(-1, 1)
        if weight_scale is not None:
            grad = grad * weight_scale.reshape(1, -1)
        grad = grad.to(a.dtype)
        grad_a = gemm(grad, weight.T) if wanted[0] else None
        grad_weight = gemm(grad.T, a.T) if wanted[1] else None
        return grad_a, grad_weight, grad_bias, None, None

    def fill(self, inputs: Any, options: Options, outputs: Any) -> None:
        if not inputs[0].is_cpu or _tensors.view(inputs[0])[2] >= 0:
            super().fill(inputs, options, outputs)
            return
        _native.prepare(*self.planned(_tensors.view, inputs, options, outputs)[:2], 0)  # Only checks.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            outputs[0].copy_(_multiply_with_blas(*inputs))


def _multiply_with_blas(
    a: Tensor, weight: Tensor, bias: Tensor | None, a_scale: Tensor | None, weight_scale: Tensor | None
) -> Tensor:
    wide = torch.float64 if a.dtype == torch.int8 else torch.float32  # Sums of integers stay exact.
    out = a.to(wide) @ weight.to(wide).T
    if a_scale is not None:
        out *= a_scale.reshape(a_scale.numel(), 1)
    if weight_scale is not None:
        out *= weight_scale.flatten()
    return out if bias is None else out.add_(bias)


GEMM = _Gemm()


def gemm(
    a: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes a_scale * (a @ weight.T) * weight_scale + bias, on the tensors' device and its current stream.

    Args:
        a: (M, K), with any strides. float16, bfloat16, int8 or float8_e4m3fn, and on the CPU also float32.
        weight: (N, K), of a's type. For a weight that is stored as (K, N), pass `weight.T`.
        bias: (N), in float16, bfloat16 or float32.
        a_scale: float32. One number, or one for each row of a.
        weight_scale: float32. One number, or one for each row of weight, which is a column of the result.
        out_dtype: float16, bfloat16 or float32; for int8 without scales or bias, also int32. The default is a's type,
            and bfloat16 for the 8-bit types.

    Returns:
        A contiguous (M, N) tensor. Sums are kept in float32, or for int8 in int32, and rounded once.
    """
    check_arguments("gemm", a, weight, out_dtype)
    out: Tensor = GEMM.call((a, weight, bias, a_scale, weight_scale), (out_dtype,))[0]
    return out
