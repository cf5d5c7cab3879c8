"""Attention against float64, over seeded random shapes and options.

A variant fixes what kernels are compiled for. Its test then draws several calls that differ in all the rest.
"""

import random

import pytest
import torch
from torch import bfloat16, float16, float32

import warpfit
from support import targets
from support.accuracy import check_attention
from support.draws import Variant, draw_call, draw_shape, draw_variant, in_float32
from support.inputs import Inputs

EVERYWHERE = [Variant(float16, 64, 64), Variant(bfloat16, 128, 128), Variant(float16, 256, 256)]

MAIN = [
    Variant(float16, 64, 64, softcap=True),
    Variant(float16, 64, 64, alibi=True),
    Variant(float16, 64, 64, mask=torch.bool),
    Variant(float16, 64, 64, mask=float16),
    Variant(float16, 64, 64, mask=float32),
    Variant(bfloat16, 128, 128, mask=bfloat16),
    Variant(bfloat16, 128, 128, softcap=True, alibi=True, mask=torch.bool),
    Variant(bfloat16, 1, 1),
    Variant(float16, 8, 24),
    Variant(float16, 40, 40),
    Variant(bfloat16, 72, 72),
    Variant(float16, 160, 160),
    Variant(bfloat16, 192, 128),
    Variant(float16, 33, 301),
    Variant(bfloat16, 512, 512),
]

# Between them, these reach every way in which a kernel reads or writes memory.
EDGES = [
    *EVERYWHERE,
    Variant(float16, 64, 64, mask=float16),
    Variant(bfloat16, 128, 128, softcap=True, alibi=True, mask=torch.bool),
    Variant(bfloat16, 72, 72),
    Variant(float16, 33, 301),
    Variant(bfloat16, 512, 512),
]

# How many calls a variant gets, their greatest length, and their greatest number of multiplications.
EFFORT = {"cpu": (4, 500, 6e7), "emulated": (6, 500, 1e8), "gpu": (6, 1500, 4e9)}


def variants_for(target):
    variants = EVERYWHERE if target.minor else EVERYWHERE + MAIN
    if not target.minor:
        rng = random.Random(target.name)
        variants = variants + [draw_variant(rng) for _ in range(4 if target.profile else 12)]
    if target.kind == "cpu":
        variants = variants + [in_float32(variant) for variant in EVERYWHERE + MAIN]
    return list(dict.fromkeys(variants))


def expected_kernel(target, variant, device):
    if target.kind == "cpu":
        return f"attention_forward_{target.pin or 'cpu'}"
    fits_hopper = all(size % 8 == 0 and size <= 256 for size in (variant.head_size, variant.value_size))
    hopper = fits_hopper and "warpgroup_mma" in device["features"] and not target.pin
    return "attention_forward_hopper" if hopper else "attention_forward_portable"


def forward_kernel(plan):
    return next(kernel.name for kernel in plan.kernels if kernel.name.startswith("attention_forward"))


def take_turns_with_tilings(monkeypatch, plan, variant, call):
    """Left to the planner, the Hopper kernel would seldom have three consumers on problems this small."""
    if forward_kernel(plan).endswith("hopper") and max(variant.head_size, variant.value_size) <= 128:
        monkeypatch.setenv("WARPFIT_KERNEL", f"hopper:warps={8 if call % 2 else 12}")


@pytest.mark.parametrize(
    ("target", "variant"),
    [targets.parameter(target, v, label=str(v)) for target in targets.TARGETS for v in variants_for(target)],
    indirect=["target"],
)
def test_random_calls_are_accurate(target, variant, monkeypatch):
    rng = random.Random(f"{target.name} {variant}")
    inputs = Inputs(target, variant.dtype, variant.head_size, variant.value_size, seed=rng.getrandbits(32))
    calls, longest, budget = EFFORT[target.kind]
    for call in range(calls):
        tensors, options = draw_call(rng, variant, inputs, draw_shape(rng, variant, longest, budget, long=call == 0))
        plan = warpfit.explain(warpfit.attention, *tensors, **options)
        print(plan, {name: getattr(value, "shape", value) for name, value in options.items()})  # Shown on failure.
        assert forward_kernel(plan).startswith(expected_kernel(target, variant, plan.device))
        with monkeypatch.context() as patch:
            take_turns_with_tilings(patch, plan, variant, call)
            check_attention(*tensors, **options)


@pytest.mark.sanitize
@pytest.mark.targets("gpu", "gpu-portable", "gpu-as-t4")
@pytest.mark.parametrize("variant", EDGES, ids=str)
def test_lengths_that_end_inside_a_block(target, variant, monkeypatch):
    rng = random.Random(str(variant))
    inputs = Inputs(target, variant.dtype, variant.head_size, variant.value_size)
    for call, shape in enumerate(((2, 4, 2, 261, 403), (1, 1, 1, 131, 3))):
        tensors, options = draw_call(rng, variant, inputs, shape)
        with monkeypatch.context() as patch:
            take_turns_with_tilings(patch, warpfit.explain(warpfit.attention, *tensors, **options), variant, call)
            check_attention(*tensors, **options)
