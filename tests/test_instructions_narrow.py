"""The 8-bit products and fp16 sums, held to one meaning as in test_instructions.py."""

import dataclasses
import math

import pytest
import torch

import test_instructions
from emulator.runner import Probe
from test_instructions import fragments, shared_operand, small_integers

check = test_instructions.check

FP8 = torch.float8_e4m3fn
ELEMENTS = {
    torch.half: "Element::float16",
    torch.int8: "Element::int8",
    torch.uint8: "Element::uint8",
    FP8: "Element::float8_e4m3",
}


def operand(dtype, *shape):
    if dtype.is_floating_point:
        return small_integers(*shape) / 2
    return torch.randint(256, shape).float() + torch.iinfo(dtype).min


def in_pairs(matrix, dtype):
    """Two 8-bit elements lie where one 16-bit element would."""
    return matrix.to(dtype).view(torch.int16)


@pytest.mark.parametrize("architecture", ["compute_89", "sm_90a"])
def test_packing_float8_rounds_to_nearest_even_and_saturates(check, architecture):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    special = torch.tensor([math.nan, math.inf, -math.inf, 1e9, 464.0, 1e-30])
    given = torch.cat([special, exact, -ties, ties, torch.randn(127) * 30])
    expected = given.clamp(-448, 448).to(FP8).view(torch.uint8)
    check(Probe("float8_packing", architecture, blocks=4, header="narrow.cuh"), given, expected)


@pytest.mark.parametrize("architecture", ["compute_89", "sm_90a"])
def test_widening_every_float8(check, architecture):
    given = torch.arange(256).to(torch.uint8)
    check(Probe("float8_widening", architecture, threads=128, header="narrow.cuh"), given, given.view(FP8).half())


def test_a_clamped_fma_keeps_subnormal_numbers_and_takes_nan_to_zero(check):
    given = torch.randn(32, 3) * torch.tensor([2.0**-130, 1, 2.0**-130])
    given[:3, 0] = torch.tensor([math.nan, -math.inf, 1e9]) * given[:3, 1].sign()
    a, b, c = given.double().T
    expected = (a * b + c).nan_to_num(0).clamp(0, 1).float().view(torch.int32)
    check(Probe("clamped_fma", "sm_90a", header="narrow.cuh"), given, expected)


def test_arithmetic_on_pairs(check):
    numbers = torch.randn(3, 64) * torch.logspace(-4, 2, 64)
    halves, bfloats = numbers.half(), numbers.bfloat16()
    fused = [(a.double() * b + c).to(a.dtype).view(torch.int16) for a, b, c in (halves, bfloats)]
    given = torch.cat([halves.view(torch.int16), bfloats.view(torch.int16)])
    expected = torch.cat([fused[0], (given[0] + given[1]).clamp(min=0), fused[1]])
    check(Probe("pair_arithmetic", "sm_90a", header="narrow.cuh"), given, expected)


@pytest.mark.parametrize(
    ("architecture", "dtype", "sum_type"),
    [
        ("compute_75", torch.int8, torch.int32),
        ("compute_80", torch.int8, torch.int32),
        ("compute_89", FP8, torch.float),
        ("compute_75", torch.half, torch.half),
        ("compute_80", torch.half, torch.half),
        ("compute_89", FP8, torch.half),
    ],
    ids=str,
)
def test_narrow_products(check, architecture, dtype, sum_type):
    wide = architecture != "compute_75"
    pairs = 16 if wide else 8
    depth = 2 * pairs // dtype.itemsize
    a, b, sums = operand(dtype, 16, depth), operand(dtype, 8, depth), small_integers(16, 8)
    given = torch.zeros(32, 24, dtype=torch.int16)
    given[:, : pairs // 2] = fragments(in_pairs(a, dtype))
    given[:, 8 : 8 + pairs // 4] = fragments(in_pairs(b, dtype))
    given[:, 16 : 16 + 2 * sum_type.itemsize] = in_pairs(fragments(sums), sum_type)
    options = f"{ELEMENTS[dtype]}, {int(wide)}, {int(sum_type == torch.half)}"
    probe = Probe(f"narrow_product<{options}>", architecture, header="narrow.cuh")
    check(probe, given, fragments(sums + a @ b.T).to(sum_type))


@pytest.mark.parametrize(
    ("dtype", "columns", "swizzle", "left"),
    [
        (torch.int8, 96, 64, "registers"),
        (torch.int8, 96, 64, "shared"),
        (torch.uint8, 64, 32, "shared"),
        (FP8, 136, 128, "registers"),
        (FP8, 128, 128, "shared"),
    ],
    ids=str,
)
def test_narrow_warpgroup_products(check, dtype, columns, swizzle, left):
    a, b = operand(dtype, 64, 128), operand(dtype, columns, 128)
    a_image, a_words = shared_operand(in_pairs(a, dtype), False, swizzle, 0)
    b_image, b_words = shared_operand(in_pairs(b, dtype), False, swizzle, 2 * len(a_image))
    image = torch.cat([a_image, b_image])
    held = [fragments(step).flatten() for step in in_pairs(a, dtype).split(16, 1)]
    probe = test_instructions.product_probe(torch.half, columns, left, False, 4, image, 1, a_words + b_words)
    probe = dataclasses.replace(probe, function=probe.function.replace(ELEMENTS[torch.half], ELEMENTS[dtype]))
    product = fragments(a @ b.T)
    expected = product.int() + torch.ones(1).view(torch.int32) if dtype != FP8 else product + 1
    check(probe, torch.cat([image, *held]), expected)
