"""Arithmetic on packed numbers, held to one meaning as in test_instructions.py."""

import pytest
import torch

import test_instructions
from emulator.runner import Probe
from test_instructions import ELEMENTS, EVERY_GPU, words

check = test_instructions.check


@EVERY_GPU
def test_products_of_bytes_and_halves(check, architecture):
    given = words(64, 4)
    octets, halves = given.view(torch.uint8).long(), given.view(torch.int16).long() & 0xFFFF
    products = [(octets[:, :4] * octets[:, 4:8]).sum(1), (halves[:, :2] * octets[:, 4:6]).sum(1)]
    expected = (torch.column_stack(products) + given[:, 2:3]).int()
    check(Probe("packed_products", architecture, threads=64, header="packed.cuh"), given, expected)


@pytest.mark.parametrize(("dtype", "architecture"), [(torch.float16, "compute_75"), (torch.bfloat16, "compute_80")])
def test_sums_of_pairs(check, dtype, architecture):
    given = (torch.randn(256, 2, 2) * 2.0 ** torch.randint(-20, 14, (256, 1, 2))).to(dtype)
    probe = Probe(f"packed_sums<{ELEMENTS[dtype]}>", architecture, threads=256, header="packed.cuh")
    check(probe, given, given[:, 0] + given[:, 1])


@EVERY_GPU
def test_maxima_of_halves(check, architecture):
    given = words(64, 2)
    halves = given.view(torch.int16).long() & 0xFFFF
    expected = torch.maximum(halves[:, :2], halves[:, 2:]).short()
    check(Probe("packed_maxima", architecture, threads=64, header="packed.cuh"), given, expected)
