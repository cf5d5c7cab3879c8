"""Decoding on Hopper, where keys come by TMA and a share is guessed ahead of the kernel's turn."""

import pytest
import torch

import warpfit
from support.inputs import Inputs
from support.kv_cache import assert_call, check_call, make_call, snapshot
from test_serving_errors import assert_fault

pytestmark = pytest.mark.targets("emulated-h100", "gpu")


@pytest.fixture(autouse=True)
def _on_hopper(target):
    if target.kind == "gpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")


def in_boxes(call):
    return any(
        ".boxes = 1" in kernel.config for kernel in warpfit.explain(warpfit.attention_with_cache, **call).kernels
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("shares", [0, 1, 7])
def test_boxes_stop_at_a_length_and_follow_pages_from_part_to_part(target, shares, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", f"portable:warps=4,shares={shares}")
    call = make_call(Inputs(target), [0, 2301, 64, 17, 130], 2304, queries=2, heads=(2, 1), page_size=48)
    assert in_boxes(call)
    check_call(call, causal=True)


def test_a_window_may_start_within_a_page_and_those_behind_it_are_not_read(target):
    call = make_call(Inputs(target), [300, 20], 320, heads=(2, 1), page_size=16)
    call["page_table"][0, : (299 - 150) // 16] = -1
    check_call(call, window=(150, 0))


def test_left_padding_is_skipped_in_a_cache_without_pages(target):
    call = make_call(Inputs(target), [900, 50, 120], 900, left_padding=[37, 50, 0], cache_rows=[2, 0, 1])
    assert in_boxes(call)
    check_call(call, window=(700, 0))


def test_a_guess_is_made_again_beyond_a_warp_of_sequences(target, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", "portable:warps=4,shares=34")
    check_call(make_call(Inputs(target), [5] * 32 + [790, 3], 800, heads=(1, 1), page_size=16))


@pytest.mark.sanitize
def test_a_few_short_sequences_take_eight_warps_each(target):
    call = make_call(Inputs(target), [500, 0, 129, 17], 512, heads=(4, 2), page_size=16)
    assert [kernel.threads for kernel in warpfit.explain(warpfit.attention_with_cache, **call).kernels] == [256]
    check_call(call)


def test_an_fp8_cache_comes_in_boxes_too(target):
    call = make_call(Inputs(target, torch.bfloat16, 48, 128), [600, 21], 608, page_size=16, fp8=True)
    assert in_boxes(call)
    check_call(call)


@pytest.mark.parametrize("choice", ["warps=2", "warps=4", "warps=8,shares=3", "rows=16"])
def test_tilings_that_tuning_offers_come_in_boxes(target, choice, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", f"portable:{choice}")
    call = make_call(Inputs(target), [900, 70], 912, queries=20 if "rows" in choice else 2, heads=(2, 1), page_size=16)
    assert in_boxes(call)
    check_call(call, window=(500, 0))


@pytest.mark.sanitize
def test_bad_index_data_is_neither_prefetched_nor_read(target):
    good = make_call(Inputs(target), [9, 600, 20], 640, page_size=16)
    for name, index, value, words in (
        ("lengths", 1, 641, r"lengths\[1\]"),
        ("page_table", (1, 0), -1, "gives sequence 1 a page"),
        ("page_table", (1, 37), len(good["k_cache"]), "gives sequence 1 a page"),
    ):
        call = good | {name: good[name].clone()}
        call[name][index] = value
        assert_fault(target, call, words)


@pytest.mark.targets("gpu")
def test_lengths_may_come_from_a_kernel_that_still_runs_when_decoding_starts(target):
    """A product lets the kernel behind it start early, and this one takes long to count its ones."""
    call = make_call(Inputs(target), [3000] * 8, 3000, page_size=16)
    ones = torch.ones(1, 2**16, dtype=torch.int8, device="cuda")
    for count in (0, 3000, 700, 2999):
        counted = (torch.arange(2**16, device="cuda") < count).to(torch.int8).repeat(8, 1)
        before = snapshot(call) | {"lengths": torch.full_like(call["lengths"], count)}
        torch.cuda._sleep(2_000_000)
        call["lengths"] = warpfit.gemm(ones, counted, out_dtype=torch.int32)[0]
        assert_call(before, call, *warpfit.attention_with_cache(**call, return_lse=True))
