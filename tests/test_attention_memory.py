"""Views, sizes and offsets: attention reads and writes where it should, and nowhere else."""

import math

import pytest
import torch

import warpfit
from support.accuracy import assert_attention, check_attention
from support.inputs import Inputs, amid_nans
from support.native import attention_into
from support.views import VIEWS, padded, require_gpu_memory, spread


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_each_operand_may_be_any_view(target, views):
    tensors = Inputs(target).qkv(70, 135, batch=2, heads=2)
    check_attention(*(view(tensor) for view, tensor in zip(views, tensors, strict=True)))


def test_one_misaligned_operand_is_enough_to_matter(target):
    tensors = Inputs(target).qkv(30, 50, heads=2)
    for odd in range(3):
        check_attention(*(padded(1, 7)(tensor) if i == odd else tensor for i, tensor in enumerate(tensors)))


def test_options_may_be_views(target):
    inputs = Inputs(target)
    q, k, v = inputs.qkv(30, 50, batch=2, heads=2)
    check_attention(q, k, v, alibi_slopes=inputs.uniform(4, 6)[::2, 1::3].T, sinks=inputs.normal(7)[1::3])
    check_attention(q, k, v, mask=(inputs.uniform(2, 1, 61, 153) < 0.7)[..., 1::2, 3::3])
    check_attention(q, k, v, mask=inputs.normal(30, 57)[:, 1:51])


@pytest.mark.parametrize(
    "shape",
    [{"keys": 0}, {"queries": 0}, {"queries": 0, "keys": 0}, {"batch": 0}, {"heads": 0}],
    ids=lambda shape: "no_" + "_or_".join(shape),
)
def test_empty_inputs(target, shape):
    shape = {"queries": 5, "keys": 7, "batch": 2, "heads": 2} | shape
    inputs = Inputs(target)
    q, k, v = inputs.qkv(**shape)
    mask = inputs.uniform(shape["queries"], shape["keys"]) < 0.5
    for options in ({}, {"causal": True, "sinks": inputs.normal(shape["heads"])}, {"mask": mask}):
        out, _ = check_attention(q, k, v, **options)
        assert not out.any()


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (1001, 503)])
def test_stale_memory_never_shows(target, inputs, queries, keys):
    q, k, v = (amid_nans(tensor)[0] for tensor in inputs.qkv(queries, keys))
    stale = [torch.full_like(q, math.nan) for _ in range(8)]
    del stale  # The allocator hands these out next.
    check_attention(q, k, v, causal=True)


@pytest.mark.parametrize("margins", [(8, 8), (1, 2)], ids=["aligned", "misaligned"])
def test_a_callers_outputs_are_written_in_full_and_no_further(target, margins):
    inputs = Inputs(target, head_size=40)
    q, k, v = (amid_nans(tensor)[0] for tensor in inputs.qkv(131, 77, batch=2, heads=2))
    for mask in (None, inputs.uniform(131, 77) < 0.5) if margins == (8, 8) else (None,):
        out, out_base = amid_nans(torch.full_like(q, math.nan), *margins)
        lse, lse_base = amid_nans(q.new_full((2, 2, 131), math.nan, dtype=torch.float32), *margins)
        attention_into(out, lse, q, k, v, mask)
        assert_attention(out, lse, q, k, v, mask=mask)
        assert out_base.isfinite().sum() == out.numel()
        assert lse_base.isfinite().sum() == lse.numel()


def test_offsets_past_2_to_the_31(target, vast_memory):
    inputs = Inputs(target)
    tensors = inputs.qkv(65, 65, batch=2, heads=2)
    mask = inputs.normal(2, 2, 65, 65)

    for axis in range(3):
        q, k, v, out = (
            spread(vast_memory, tensor, axis, slot) for slot, tensor in enumerate([*tensors, tensors[0] * math.nan])
        )
        attention_into(out, None, q, k, v, spread(vast_memory, mask, axis, slot=4))
        assert_attention(out.contiguous(), None, *tensors, mask=mask)


@pytest.mark.targets("gpu", "gpu-portable")
def test_views_of_one_tensor_of_more_than_2_to_the_31_elements(target):
    require_gpu_memory(7 * 2**30)
    q, k, v = torch.randn(1, 99866, 3, 56, 128, dtype=torch.bfloat16, device=target.device).unbind(2)
    out = warpfit.attention(q, k, v, causal=True)
    for head in (slice(0, 1), slice(55, 56)):
        assert_attention(out[:, -40:, head], None, q[:, -40:, head], k[:, :, head], v[:, :, head], causal=True)
    del q, k, v, out
    torch.cuda.empty_cache()


@pytest.mark.targets("cpu", "all-gpu")
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65537)])
def test_more_sequences_or_heads_than_a_grid_dimension_holds(target, batch, heads):
    x = Inputs(target).normal(batch, 16, heads, 4 if target.kind == "cpu" else 64)
    out = warpfit.attention(x, x, x, causal=True)
    assert torch.equal(out[:, 0], x[:, 0])  # Each first query sees only its own key.
    last = x[-3:, :, -3:]
    assert_attention(out[-3:, :, -3:], None, last, last, last, causal=True)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (2, 0)}], ids=["dealt", "counted"])
def test_more_tiles_than_multiprocessors(target, options):
    length = 700 if target.kind == "gpu" else 9
    q, k, v = Inputs(target).qkv(length, length, batch=10, heads=28 if target.kind == "emulated" else 14, key_heads=7)
    check_attention(q, k, v, **options)


@pytest.mark.targets("gpu", "gpu-portable")
def test_extra_memory_is_linear_in_length(target):
    inputs = Inputs(target)
    q, k, v = inputs.qkv(65536, 65536)
    mask = inputs.uniform(65536) < 0.9
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = warpfit.attention(q, k, v, mask=mask)
    assert torch.cuda.max_memory_allocated() - before <= 2 * out.nbytes
    assert_attention(out[:, -20:], None, q[:, -20:], k, v, mask=mask)
