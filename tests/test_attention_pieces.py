"""Tiles that are cut along their keys give what whole ones do."""

import math

import pytest
import torch

import warpfit
from support.accuracy import check_attention
from support.inputs import Inputs

pytestmark = pytest.mark.targets("emulated-h100", "emulated-a6000", "all-gpu")


def family_of(target):
    return "hopper" if target.name in ("emulated-h100", "gpu") else "portable"


@pytest.fixture
def check_in_pieces(target, monkeypatch):
    def check(parts, q, k, v, **options):
        tiling = "warps=12," if family_of(target) == "hopper" else ""
        monkeypatch.setenv("WARPFIT_KERNEL", f"{family_of(target)}:{tiling}parts={parts}")
        assert warpfit.explain(warpfit.attention, q, k, v, **options).kernels[-1].name == "attention_join"
        return check_attention(q, k, v, **options)

    return check


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("parts", "queries", "keys", "options"),
    [
        (2, 70, 500, {}),
        (5, 3, 700, {"causal": True}),
        (3, 230, 230, {"causal": True}),  # Some pieces have no key.
        (2, 300, 100, {"causal": True}),  # And some rows.
        (3, 200, 600, {"window": (150, 77)}),
    ],
)
def test_pieces_are_accurate(target, check_in_pieces, parts, queries, keys, options):
    inputs = Inputs(target, head_size=56)
    q, k, v = inputs.qkv(queries, keys, batch=2, heads=2, key_heads=1)
    check_in_pieces(parts, q, k, v, **options)
    check_in_pieces(parts, q, k, v, sinks=inputs.normal(2, dtype=torch.float32), **options)


def test_pieces_count_by_their_keys_beside_a_huge_mask(target, check_in_pieces):
    inputs = Inputs(target)
    q, k, v = inputs.qkv(20, 300)
    mask = inputs.normal(1, 1, 20, 300, dtype=torch.float32)
    mask[..., 3, :] = torch.finfo(torch.float32).min
    mask[..., 4, :200] = -math.inf
    mask[..., 5, :] = -math.inf
    check_in_pieces(2, q, k, v, mask=mask)


def test_pieces_drop_the_weights_that_whole_tiles_drop(target, monkeypatch):
    q, k, v = Inputs(target).qkv(20, 300)
    q[..., 0], k[:, :128, :, 0], v[:, :128] = (
        8,
        -30,
        60000,
    )  # A piece of no weight, which dropout's scale would overflow.
    seed = torch.tensor([3, 4], dtype=torch.int32, device=target.device)
    results = []
    for parts in (1, 2):
        monkeypatch.setenv("WARPFIT_KERNEL", f"{family_of(target)}:parts={parts}")
        results.append(warpfit.attention(q, k, v, dropout=0.5, dropout_seed=seed))
    torch.testing.assert_close(*results, rtol=2e-3, atol=1e-3)


@pytest.mark.targets("emulated-t4", "gpu-portable")
def test_pieces_join_into_rows_of_any_size(target, check_in_pieces):
    check_in_pieces(3, *Inputs(target, torch.bfloat16, head_size=61).qkv(20, 300, heads=2))


@pytest.mark.targets("gpu", "gpu-portable")
@pytest.mark.parametrize("head_size", [64, 96, 128, 256, 512])
def test_planned_cuts_are_accurate_and_repeatable(target, head_size):
    q, k, v = Inputs(target, torch.bfloat16, head_size).qkv(700, 9000, batch=2, heads=23)
    out, _ = check_attention(q, k, v)
    assert torch.equal(out, warpfit.attention(q, k, v))
    check_attention(q[:, :5, :3], k[:, :, :3], v[:, :, :3], causal=True)
