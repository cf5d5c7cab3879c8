"""Runs 8-bit attention with its kernels pinned, and measures its error."""

import os
from unittest import mock

import pytest
import torch

import warpfit
from support import reference, targets

# The targets and precisions that differ in their kernels.
HOPPER = ("gpu/int8_fp8", "gpu/int8_fp16")
PORTABLE = ("gpu-as-rtx4090/int8_fp8", "gpu-as-t4/int8_fp16", "gpu-as-a100/int8_fp16")
EMULATED = ("emulated-h100/int8_fp8", "emulated-h100/int8_fp16", "emulated-rtx4090/int8_fp8", "emulated-t4/int8_fp16")

# Relative L1 error on unit-normal inputs. Few and short rows scatter more than those of the stated limits.
LIMITS = {"int8_fp8": 0.045, "int8_fp16": 0.016}
LSE_LIMIT = 0.08


def on(*modes):
    """Runs a test with each of these, given as "target/precision"."""
    pairs = (mode.split("/") for mode in modes)
    chosen = [targets.parameter(*targets.select(name), precision, label=precision) for name, precision in pairs]
    return pytest.mark.parametrize(("target", "precision"), chosen, indirect=["target"])


EVERY_FORM = on(*EMULATED, *HOPPER, *PORTABLE, "gpu-as-a6000/int8_fp16", "gpu-as-rtx5090/int8_fp8")


def pinned():
    """Holds calls to an 8-bit kernel."""
    return mock.patch.dict(os.environ, WARPFIT_KERNEL="int8")


def kernel_of(plan):
    return next(kernel.name for kernel in plan.kernels if kernel.name.startswith("attention_forward"))


def run(function, *arguments, precision, **options):
    """Returns the output and the lse, having checked that an 8-bit kernel makes them."""
    with pinned():
        assert "_int8_" in kernel_of(warpfit.explain(function, *arguments, precision=precision, **options))
        return function(*arguments, precision=precision, return_lse=True, **options)


def relative_error(actual, exact, relative_to=None):
    return float((actual - exact).abs().sum() / (exact if relative_to is None else relative_to).abs().sum())


def with_offset(inputs, tensor, size):
    """Adds one normal vector for each head to all its tokens."""
    return tensor + size * inputs.normal(*tensor.shape[:-3], 1, *tensor.shape[-2:])


def assert_close(found, expected, precision, relative_to=None):
    (out, lse), (exact_out, exact_lse) = found, expected
    assert relative_error(out, exact_out, relative_to) <= LIMITS[precision]
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-6, atol=LSE_LIMIT)


def check(inputs, q, k, v, precision, **options):
    """Gives k and v offsets, and holds the error to what it would be without them."""
    k, offset_v = with_offset(inputs, k, 4), with_offset(inputs, v, 2 if v.dtype == torch.float16 else 0.25)
    found = run(warpfit.attention, q, k, offset_v, precision=precision, **options)
    expected = reference.attention(q, k, offset_v, **options)
    assert_close(found, expected, precision, reference.attention(q, k, v, **options)[0])
    return found
