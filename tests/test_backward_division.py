"""The backward pass gives the same gradients however its work is divided among tiles."""

import pytest
import torch

import warpfit
from support.gradients import check_gradients
from support.inputs import Inputs
from warpfit import _native
from warpfit._explain import intercept

both_families = pytest.mark.targets("emulated-h100", "emulated-t4", "gpu", "gpu-portable", "gpu-as-t4")


def backward_arguments(q, k, v):
    return q, q, k, v, q, q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=torch.float32)


def plan_of(q, k, v, **options):
    return warpfit.explain(warpfit.attention_backward, *backward_arguments(q, k, v), **options)


def pin(monkeypatch, settings, q, k, v, **options):
    """Returns the bytes of workspace that the call then takes."""
    family = plan_of(q, k, v).kernels[1].name.rpartition("_")[2]
    monkeypatch.setenv("WARPFIT_KERNEL", f"{family}:{settings}")
    return plan_of(q, k, v, **options).workspace_bytes


@both_families
@pytest.mark.parametrize(
    ("key_heads", "options"),
    [(2, {}), (1, {"causal": True, "deterministic": True}), (2, {"window": (30, 10)})],
    ids=["plain", "grouped", "window"],
)
def test_slices_of_the_queries_add_up(target, monkeypatch, key_heads, options):
    q, k, v = Inputs(target).qkv(300, 140, 1, heads=2, key_heads=key_heads)
    whole, sliced = (pin(monkeypatch, f"tile_heads=1,slices={count}", q, k, v, **options) for count in (1, 3))
    assert sliced >= whole + 2 * (k.nbytes + v.nbytes)
    check_gradients(q, k, v, **options)


@pytest.mark.targets("emulated-t4", "gpu", "gpu-portable")
@pytest.mark.parametrize("deterministic", [False, True])
def test_only_the_last_wave_is_sliced_even_if_it_starts_inside_a_head(target, monkeypatch, deterministic):
    sms = torch.cuda.get_device_properties(0).multi_processor_count if target.kind == "gpu" else 40
    tiles = next(count for count in (3, 5, 7) if sms % count != 0)
    q, k, v = Inputs(target).qkv(130, 128 * tiles - 100, sms // (2 * tiles) + 1, heads=2, key_heads=2)
    whole, sliced = (pin(monkeypatch, f"slices={count}", q, k, v) for count in (1, 2))
    assert whole < sliced < whole + k.nbytes
    check_gradients(q, k, v, deterministic=deterministic)


@pytest.mark.targets("gpu", "gpu-portable")
def test_under_a_mask_the_last_tiles_are_sliced_whichever_it_hides(target, monkeypatch):
    batch = torch.cuda.get_device_properties(0).multi_processor_count * 3 // 5
    q, k, v = Inputs(target, torch.bfloat16, 128, 128).qkv(170, 300, batch, heads=2)
    lengths = torch.arange(batch, device=q.device) * 37 % k.shape[1] + 1
    options = {"mask": torch.arange(k.shape[1], device=q.device) < lengths.view(-1, 1, 1, 1), "softcap": 30.0}
    options["alibi_slopes"] = torch.tensor([0.02, 0.01], device=q.device)  # A kernel of the sweep.
    whole, sliced = (pin(monkeypatch, f"slices={count}", q, k, v, **options) for count in (1, 2))
    assert whole < sliced < whole + 2 * k.nbytes
    check_gradients(q, k, v, **options)


@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_tile_that_no_query_sees_may_follow_one_that_owes_a_gradient(target, deterministic):
    q, k, v = Inputs(target).qkv(70, 300, 150 if target.kind == "gpu" else 1, heads=2, key_heads=2)
    check_gradients(q, k, v, window=(80, 0), deterministic=deterministic)


@pytest.mark.targets("gpu", "gpu-as-t4", "gpu-as-a100")
@pytest.mark.parametrize("head_size", [96, 128])
def test_every_candidate_of_tuning_has_the_right_gradients(target, monkeypatch, head_size):
    q, k, v = Inputs(target, torch.bfloat16, head_size, head_size).qkv(523, 401, 1, heads=4, key_heads=2)
    call = intercept(warpfit.attention_backward, backward_arguments(q, k, v), {"causal": True})
    candidates = _native.candidates(*call, target.profile)["candidates"]
    assert len(candidates) > 3
    for candidate in candidates:
        monkeypatch.setenv("WARPFIT_KERNEL", candidate["choice"].removeprefix("attention_backward_"))
        check_gradients(q, k, v, causal=True)
