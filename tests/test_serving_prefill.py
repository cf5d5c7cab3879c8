"""The Hopper kernel of `attention_with_cache`. It is pinned, because few of these calls would fill the GPU."""

import random

import pytest
import torch

import warpfit
from support.inputs import Inputs
from support.kv_cache import assert_call, check_call, make_call, rotary_tables, snapshot
from test_serving_errors import assert_fault

pytestmark = pytest.mark.targets("emulated-h100", "gpu")


@pytest.fixture(autouse=True)
def _pinned(target):
    if target.kind == "gpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPFIT_KERNEL", "hopper")
        yield


@pytest.mark.sanitize
@pytest.mark.parametrize("page_size", [None, 8, 48, 256])
def test_a_chunk_of_a_prompt_sees_its_own_keys_and_no_other_slot(target, page_size):
    inputs = Inputs(target)
    call = make_call(inputs, [0, 301], 520, queries=200, new=200, heads=(2, 1), page_size=page_size, cache_rows=[2, 0])
    for options in ({"causal": True}, {"window": (40, 3)}, {"causal": "top_left"}):
        check_call(snapshot(call) | rotary_tables(inputs, 520, 32), **options)


def test_left_padding_is_skipped_and_a_sequence_may_have_no_keys(target):
    inputs = Inputs(target)
    call = make_call(inputs, [200, 50, 0, 1], 200, queries=5, left_padding=[37, 50, 0, 0])
    check_call(call, sinks=inputs.normal(4))
    check_call(call, causal=True)


def test_the_caches_may_interleave_and_hold_heads_ahead_of_tokens(target):
    call = make_call(Inputs(target), [70, 20], 96, queries=9, new=9, page_size=16)
    call["k_cache"], call["v_cache"] = torch.stack([call[f"{name}_cache"].transpose(1, 2) for name in "kv"], 1).unbind(
        1
    )
    check_call(call | {name: call[name].transpose(1, 2) for name in "qkv"}, layout="bhsd", causal=True)


def test_pages_behind_a_window_are_not_read(target):
    call = make_call(Inputs(target), [300, 20], 320, queries=9, new=9, page_size=16)
    call["k_cache"][call["page_table"][0, 14]] = call["v_cache"][call["page_table"][0, 14]] = torch.nan
    call["page_table"][0, :14] = -1
    check_call(call, window=(50, 0))


def test_there_may_be_more_tiles_than_multiprocessors(target):
    for new in (0, 1):  # Their counter is zeroed by the appending kernel, if there is one.
        check_call(make_call(Inputs(target), [3, 140, 17], 144, new=new, heads=(48, 2), page_size=16))


def test_a_bad_page_is_found_after_tiles_of_the_same_row_that_did_not_see_it(target):
    call = make_call(Inputs(target), [20, 140, 20], 144, heads=(144, 1), page_size=16, cache_rows=[0, 0, 0])
    call["page_table"][0, 8] = -1
    assert_fault(target, call, "gives sequence 1 a page")


@pytest.mark.sanitize
def test_bad_index_data_spoils_only_its_own_sequence_and_is_reported(target):
    good = make_call(Inputs(target), [9, 600, 20], 640, queries=3, page_size=8, cache_rows=[2, 0, 1])
    for name, index, value, words in (
        ("lengths", 1, 641, r"lengths\[1\]"),
        ("cache_rows", 1, -1, r"cache_rows\[1\]"),
        ("page_table", (0, 0), -1, "gives sequence 1 a page"),
        ("page_table", (0, 74), len(good["k_cache"]), "gives sequence 1 a page"),
    ):
        call = good | {name: good[name].clone()}
        call[name][index] = value
        assert_fault(target, call, words)


@pytest.mark.targets("gpu")
def test_a_captured_chunk_follows_the_lengths(target):
    shape = {"queries": 300, "new": 300, "heads": (48, 4), "page_size": 16}
    call = make_call(Inputs(target), [0, 0], 1024, **shape) | {"causal": True}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = warpfit.attention_with_cache(**call, return_lse=True)
    for lengths in ([700, 30], [0, 724]):
        for name, tensor in make_call(Inputs(target), lengths, 1024, **shape).items():
            call[name].copy_(tensor)
        before = snapshot(call)
        graph.replay()
        assert_call(before, call, out, lse)


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("seed", range(6))
def test_a_seeded_sweep_of_prompts_meets_the_error_rule(target, seed):
    choose = random.Random(seed)
    sizes = [(40, 40), (128, 128), (96, 96), (192, 128), (256, 256), (128, 128)][seed]
    inputs = Inputs(target, (torch.float16, torch.bfloat16)[seed % 2], *sizes, seed)
    rare = {"softcap": 4.0, "alibi_slopes": inputs.uniform(2, 6) / 8, "sinks": inputs.normal(6)} if seed == 5 else {}
    for page_size in (None, 16, 40, 512):
        new, lengths = choose.randint(1, 700), [choose.randrange(2300) for _ in range(2)]
        call = make_call(inputs, lengths, 3000, queries=new, new=new, heads=(6, 2), page_size=page_size)
        check_call(call, causal=choose.random() < 0.7, window=choose.choice([None, (choose.randrange(900), 1)]), **rare)
