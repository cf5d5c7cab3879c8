"""`warpfit.aqlm.linear` and `dequantize`, and the operators behind them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit import _native
from warpfit._checks import wrong_type
from warpfit._gemm import gemm
from warpfit._operator import Operator, Options, Tensors, is_plain_call
from warpfit._tensors import empty
from warpfit.aqlm._sorting import is_current


def _features(function: str, codes: Tensor, codebooks: Tensor) -> tuple[int, int]:
    """The shape of the dense weight matrix."""
    of_codes, of_codebooks = codes.shape, codebooks.shape
    if len(of_codes) != 3 or len(of_codebooks) != 4:
        raise ValueError(
            f"warpfit.{function}: codes has shape {tuple(codes.shape)} and codebooks {tuple(codebooks.shape)}; they "
            "must be (out features / out group, in features / in group, codebooks) and "
            "(codebooks, entries, out group, in group)"
        )
    return of_codes[0] * of_codebooks[2], of_codes[1] * of_codebooks[3]


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Only the CPU has float32 operands, which `gemm` does not take."""
    return left @ right if left.dtype == torch.float32 else gemm(left, right.T, out_dtype=dtype)


def _weight_gradients(
    grad_weight: Tensor, codes: Tensor, codebooks: Tensor, scales: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """From the gradient of the dense matrix to those of the codebooks and the scales. Sums are float32."""
    (rows, groups, _), (count, entries, out_group, in_group) = codes.shape, codebooks.shape
    grad_codebooks = grad_scales = None
    if wanted[0]:
        terms = grad_weight.reshape(rows, out_group, groups, in_group).transpose(1, 2).float()
        terms = (terms if scales is None else terms * scales).reshape(rows * groups, out_group * in_group)
        indices = codes.reshape(rows * groups, count).int() & (entries - 1)
        sums = [torch.ops.aten.embedding_dense_backward(terms, book, entries, -1, False) for book in indices.unbind(1)]
        grad_codebooks = torch.stack(sums).view(codebooks.shape).to(codebooks.dtype)
    if wanted[1]:
        terms = grad_weight.float() * dequantize(codes, codebooks)
        grad_scales = terms.reshape(rows, 1, 1, out_group * groups * in_group).sum(3, keepdim=True).to(codebooks.dtype)
    return grad_codebooks, grad_scales


class _Dequantize(Operator):
    name = "aqlm.dequantize"
    inputs = ("codebooks", "codes", "scales?")
    options = ""
    output_count = 1
    differentiable = ("codebooks", "scales")

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        codebooks, codes, _ = inputs
        return (codebooks.new_empty(_features(self.name, codes, codebooks)),)

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> "_native.Arguments":
        codebooks, codes, scales = inputs
        return codes, codebooks, scales, outputs[0]

    def gradients(self, saved: Any, options: Options, grad_outputs: Any, wanted: Sequence[bool]) -> Tensors:
        codebooks, codes, scales = saved
        grad_codebooks, grad_scales = _weight_gradients(grad_outputs[0], codes, codebooks, scales, wanted[::2])
        return grad_codebooks, None, grad_scales


class _Linear(Operator):
    name = "aqlm.linear"
    inputs = ("input", "codes", "codebooks", "scales?", "bias?", "sorted_codes?")
    options = ""
    output_count = 1
    differentiable = autocast = ("input", "codebooks", "scales", "bias")

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        input, codes, codebooks = inputs[:3]
        if not (shape := input.shape):
            raise ValueError("warpfit.aqlm.linear: input has no dimensions; it must be (..., in features)")
        return (empty(input, (*tuple(shape)[:-1], _features(self.name, codes, codebooks)[0]), input.dtype),)

    def has_usual_output(self, inputs: Any, options: Options) -> bool:
        return True

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> "_native.Arguments":
        input, codes, codebooks, scales, bias, sorted_codes = inputs
        usable = sorted_codes is not None and (sorted_codes.is_meta or is_current(sorted_codes, codes))
        return input, codes, codebooks, scales, outputs[0], bias, sorted_codes if usable else None

    def saved(self, inputs: Any, outputs: Tensors) -> Tensors:
        input, codes, codebooks, scales = inputs[:4]
        trains_weights = codebooks.requires_grad or (scales is not None and scales.requires_grad)
        return input if trains_weights else None, codes, codebooks, scales

    def gradients(self, saved: Any, options: Options, grad_outputs: Any, wanted: Sequence[bool]) -> Tensors:
        input, codes, codebooks, scales = saved
        (grad_out,) = grad_outputs
        grad_input = grad_codebooks = grad_scales = None
        if wanted[0]:
            grad_input = _product(grad_out, dequantize(codes, codebooks, scales), grad_out.dtype)
        if wanted[2] or wanted[3]:
            grad_weight = _product(grad_out.T, input, torch.float32)
            grad_codebooks, grad_scales = _weight_gradients(grad_weight, codes, codebooks, scales, wanted[2:4])
        return grad_input, None, grad_codebooks, grad_scales, grad_out.sum(0) if wanted[4] else None, None


_DEQUANTIZE = _Dequantize()
_LINEAR = _Linear()


def linear(
    input: Tensor, codes: Tensor, codebooks: Tensor, scales: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Computes `input @ dequantize(codes, codebooks, scales).T + bias`, on the tensors' device and its current stream.

    Args:
        input: (..., in features), with any strides. float16 or bfloat16, and on the CPU also float32.
        codes: (out features / out group, in features / in group, codebooks). int8 for up to 256 entries, else int16.
            A code is taken modulo the number of entries.
        codebooks: (codebooks, entries, out group, in group), of input's type. The entries are a power of two.
        scales: (out features / out group, 1, 1, 1), of input's type.
        bias: (out features), of input's type.

    Returns:
        A new contiguous tensor, (..., out features). It is differentiable in all but the codes.
    """
    return prepared_linear(input, codes, codebooks, scales, bias, None)


def prepared_linear(
    input: Tensor,
    codes: Tensor,
    codebooks: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    sorted_codes: Tensor | None,
) -> Tensor:
    """`linear`, which may read a sorted copy of the codes instead."""
    if not isinstance(input, Tensor) or codes is None or codebooks is None:
        name, value = (
            ("codes", None) if codes is None else ("codebooks", None) if codebooks is None else ("input", input)
        )
        raise wrong_type("aqlm.linear", name, value, "a torch.Tensor")
    rank, weights = input.ndim, (codes, codebooks, scales, bias, sorted_codes)
    if rank == 3 and is_plain_call(inputs := (input, *weights)) and input.is_contiguous():
        made: Tensor = _LINEAR.run(inputs, ())[0]  # The library finds the rows sooner than PyTorch makes two views.
        return made
    rows = input if rank in (0, 2) else input.flatten(0, -2) if rank > 2 else input.unsqueeze(0)
    out: Tensor = _LINEAR.call((rows, *weights), ())[0]
    return out if rank == 2 else out.view(*input.shape[:-1], out.shape[1])


def dequantize(codes: Tensor, codebooks: Tensor, scales: Tensor | None = None) -> Tensor:
    """Returns the dense weight matrix, (out features, in features), in the codebooks' type.

    The arguments are those of `linear`. It is differentiable in the codebooks and the scales.
    """
    if codes is None or codebooks is None:
        raise wrong_type("aqlm.dequantize", "codes" if codes is None else "codebooks", None, "a torch.Tensor")
    out: Tensor = _DEQUANTIZE.call((codebooks, codes, scales), ())[0]
    return out
