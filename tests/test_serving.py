"""What `attention_with_cache` computes and stores.

Emulated kernels are costly to compile, and the H100 runs the A6000's code here. So most tests run on one emulated GPU,
and share their type and head size.
"""

import itertools
import random

import pytest
import torch

import warpfit
from support import targets
from support.inputs import Inputs, amid_nans
from support.kv_cache import FP8, assert_call, check_call, indices, make_call, rotary_tables, same_bits, snapshot

pytestmark = pytest.mark.targets("cpu", "emulated-a6000", "gpu", "gpu-as-t4")
with_turing = pytest.mark.targets("all-cpu", "emulated-a6000", "emulated-t4", "gpu", "gpu-as-t4", "gpu-as-a6000")


def kernel_names(call):
    return [kernel.name for kernel in warpfit.explain(warpfit.attention_with_cache, **call).kernels]


@pytest.mark.sanitize
@pytest.mark.parametrize("page_size", [None, 1, 7, 16, 256])
def test_what_lies_beyond_a_length_is_never_read(target, page_size):
    check_call(make_call(Inputs(target), [32, 64, 96, 48, 0, 1, 128], 128, page_size=page_size))


@pytest.mark.sanitize
@pytest.mark.parametrize("page_size", [None, 5])
def test_new_tokens_land_at_each_length_and_nowhere_else(target, page_size):
    call = make_call(Inputs(target), [0, 63, 97], 100, queries=3, new=3, page_size=page_size)
    check_call(call, causal=True)
    assert call["lengths"].tolist() == [0, 63, 97]


def test_queries_and_new_tokens_may_differ_in_number(target):
    for queries, new in ((1, 5), (6, 2), (0, 4)):
        check_call(make_call(Inputs(target), [0, 70], 80, queries=queries, new=new), causal=True)


@pytest.mark.parametrize("page_size", [None, 16])
def test_rows_are_selected_and_left_padding_is_skipped(target, page_size):
    lists = {"cache_rows": [4, 0, 2], "left_padding": [0, 37, 50]}
    check_call(
        make_call(Inputs(target), [90, 120, 50], 128, queries=2, new=2, page_size=page_size, **lists), causal=True
    )


def test_sequences_may_share_a_row_that_they_only_read(target):
    check_call(make_call(Inputs(target), [90, 40, 90], 96, cache_rows=[1, 1, 1]))


@pytest.mark.sanitize
@pytest.mark.parametrize("page_size", [None, 24])
def test_long_sequences_are_split_and_merged_beside_short_ones(target, page_size):
    inputs = Inputs(target)
    call = make_call(inputs, [3, 2900, 0, 700], 3000, queries=2, new=1, heads=(3, 1), page_size=page_size)
    assert target.kind == "cpu" or kernel_names(call)[-1] == "attention_cache_merge"
    check_call(call, causal=True, sinks=inputs.normal(3, dtype=torch.float32) + 6)


@pytest.mark.sanitize
@pytest.mark.targets("emulated-a6000", "gpu", "gpu-as-t4")
@pytest.mark.parametrize("shares", [1, 2, 5, 40])
def test_a_share_may_hold_many_sequences_and_cut_any(target, shares, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", f"portable:warps=4,shares={shares}")
    lengths = [0, 500, 64, 0, 65, 1, 700, 130, 0]
    call = make_call(Inputs(target), lengths, 704, queries=2, heads=(2, 1), page_size=16)
    for options in ({"causal": True}, {"window": (200, 0)}):
        check_call(call, **options)


@pytest.mark.targets("emulated-a6000", "gpu")
def test_a_share_may_end_within_a_window_of_several_blocks_of_queries(target, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", "portable:shares=3")
    call = make_call(Inputs(target), [600], 608, queries=150, heads=(3, 1), page_size=16)
    check_call(call, window=(300, 0))


@pytest.mark.targets("emulated-a6000", "gpu", "gpu-as-t4")
def test_parts_are_found_beyond_the_first_warp_of_sequences(target, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", "portable:warps=4,shares=70")
    lengths = [5] * 70
    lengths[31], lengths[32], lengths[69] = 600, 790, 520
    check_call(make_call(Inputs(target), lengths, 800, heads=(1, 1), page_size=16))


@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "heads"), [(5, (6, 2)), (150, (3, 1))])
def test_several_queries_see_their_own_keys(target, queries, heads):
    call = make_call(Inputs(target), [0, 600], 760, queries=queries, new=queries, heads=heads, page_size=16)
    for options in ({"causal": True}, {"window": (40, 3)}, {"causal": "top_left"}):
        check_call(snapshot(call), **options)


def test_pages_behind_a_window_may_be_given_up(target):
    call = make_call(Inputs(target), [300, 20], 320, new=1, page_size=16)
    call["page_table"][0, : (300 - 50) // 16] = -1
    check_call(call, window=(50, 0))


def test_each_head_of_a_group_has_its_own_slope_and_sink(target):
    inputs = Inputs(target)
    call = make_call(inputs, [0, 1, 600], 600, queries=3, heads=(6, 2))
    for slopes in (inputs.uniform(6), inputs.uniform(3, 6)):
        check_call(call, alibi_slopes=slopes / 8, sinks=inputs.normal(6), softcap=3.0, scale=-0.3, causal=True)


@pytest.mark.sanitize
@pytest.mark.parametrize(("interleaved", "pairs"), [(False, 32), (True, 32), (False, 5), (True, 12)])
def test_new_keys_are_stored_rotated_and_queries_follow_them(target, interleaved, pairs):
    inputs = Inputs(target)
    call = make_call(inputs, [9, 60], 64, queries=4, new=4, left_padding=[3, 0]) | rotary_tables(inputs, 64, pairs)
    for options in ({"causal": True}, {"window": (8, None)}, {}, {"rotary_positions": indices(inputs, [60, 0])}):
        check_call(snapshot(call), rotary_interleaved=interleaved, **options)


@pytest.mark.sanitize
@with_turing
def test_an_fp8_cache_is_scaled_as_it_is_stored_and_read(target):
    inputs = Inputs(target, torch.bfloat16, 128)
    call = make_call(inputs, [0, 77, 600], 610, queries=2, new=2, page_size=16, fp8=True)
    call |= rotary_tables(inputs, 610, 64, torch.float32)
    check_call(snapshot(call), causal=True)
    check_call(snapshot(call), k_descale=call["k_descale"][0], v_descale=call["v_descale"][0, 0])
    del call["k_descale"], call["v_descale"]
    check_call(call | {"q": call["q"] * 2.0**30}, scale=2.0**-38)


def test_zeros_under_a_descale_of_zero_stay_zeros(target):
    inputs = Inputs(target, torch.bfloat16, 128)
    call = make_call(inputs, [0, 9], 16, new=1, page_size=16, fp8=True) | rotary_tables(inputs, 16, 64, torch.float32)
    call |= {name: call[name] * 0 for name in ("k", "v", "k_descale", "v_descale")}
    out, lse = warpfit.attention_with_cache(**call, return_lse=True)
    assert not out.any()
    torch.testing.assert_close(lse[:, 0, 0].exp(), lse.new_tensor([1, 10]))


@with_turing
def test_every_fp8_number_is_read_and_written_exactly(target):
    inputs = Inputs(target, torch.bfloat16, 128)
    numbers = torch.arange(256, dtype=torch.uint8, device=target.device).view(FP8).float()
    call = make_call(inputs, [0] * 8, 1, new=1, heads=(1, 1), page_size=1, fp8=True) | rotary_tables(
        inputs, 1, 64, torch.float32
    )
    del call["v_descale"]
    ties = (numbers + numbers.roll(1)) / 2
    call["v"] = torch.cat([numbers, ties, ties * (1 + 2**-6), numbers * 3]).to(inputs.dtype).view(8, 1, 1, 128)
    out = warpfit.attention_with_cache(**call)
    expected = call["v"].float().clamp(-448, 448).to(FP8).to(inputs.dtype)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sanitize
@pytest.mark.targets("cpu", "emulated-t4", "gpu", "gpu-as-t4")
def test_bf16_keeps_its_range(target):
    call = make_call(Inputs(target, torch.bfloat16), [700, 130], 700)
    call["v_cache"] *= 2.0**30
    call["v_cache"][:, 100:] *= 2.0**12
    check_call(call | {"q": call["q"] * 2.0**-30, "k_cache": call["k_cache"] * 2.0**30})


def test_large_values_do_not_overflow(target):
    call = make_call(Inputs(target), [4096], 4096, heads=(1, 1))
    out = warpfit.attention_with_cache(**call | {"q": call["q"] * 0, "v_cache": torch.full_like(call["v_cache"], 2000)})
    assert (out == 2000).all()


def test_heads_may_come_before_tokens(target):
    inputs = Inputs(target)
    call = make_call(inputs, [5, 90], 96, queries=2, new=2, page_size=16) | rotary_tables(inputs, 96, 8)
    for name in ("q", "k", "v", "k_cache", "v_cache"):
        call[name] = call[name].transpose(1, 2).contiguous()
    check_call(call, layout="bhsd", causal=True)


@pytest.mark.sanitize
def test_any_view_works_and_its_surroundings_stay(target):
    inputs = Inputs(target, head_size=37, value_size=21)
    call = make_call(inputs, [530, 90], 540, queries=2, new=2, page_size=6) | rotary_tables(inputs, 540, 18)
    call["k_cache"], base = amid_nans(call["k_cache"], before=3)
    call["lengths"] = call["lengths"].repeat_interleave(3)[::3]
    for name in ("q", "k", "v_cache", "page_table", "rotary_cos"):
        call[name] = call[name].transpose(0, -1).contiguous().transpose(0, -1)
    check_call(call, causal=True)
    assert (~base.isnan()).sum() == (~call["k_cache"].isnan()).sum()


@pytest.mark.targets("cpu", "emulated-t4", "gpu", "gpu-as-t4")
def test_the_widest_heads_work(target):
    check_call(make_call(Inputs(target, head_size=512), [520, 3], 530, new=1, heads=(5, 1)))


def test_empty_calls_work(target):
    inputs = Inputs(target)
    assert warpfit.attention_with_cache(**make_call(inputs, [], 16, new=1)).shape == (0, 1, 4, 64)
    for page_size in (None, 16):
        call = make_call(inputs, [0, 0], 16, page_size=page_size)
        call |= {name: call[name][:, :0] for name in ("k_cache", "v_cache")}
        out, lse = warpfit.attention_with_cache(**call, return_lse=True)
        assert not out.any()
        assert (lse == -torch.inf).all()


def test_decoding_token_by_token_gives_what_attention_does(target):
    inputs = Inputs(target)
    q, k, v = inputs.qkv(9, 9, batch=2, heads=4, key_heads=2)
    call = make_call(inputs, [0, 0], 9, new=9, page_size=4)
    steps = []
    for tokens in (slice(0, 5), *(slice(i, i + 1) for i in range(5, 9))):
        new = {"q": q[:, tokens], "k": k[:, tokens], "v": v[:, tokens]}
        steps.append(warpfit.attention_with_cache(**call | new, causal=True))
        call["lengths"] += tokens.stop - tokens.start
    whole = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2).float().repeat_interleave(4 // x.shape[2], 1) for x in (q, k, v)), is_causal=True
    )
    torch.testing.assert_close(torch.cat(steps, 1).float(), whole.transpose(1, 2), rtol=0, atol=3e-3)


@pytest.mark.targets("gpu")
def test_offsets_pass_two_to_the_31(target):
    inputs = Inputs(target)
    call = make_call(inputs, [700, 900], 1024, new=1, page_size=16)
    pages = len(call["k_cache"])
    pool = torch.empty(pages, 2**31 // (pages // 2) // 64 * 64 * 2 // 3, dtype=inputs.dtype, device=target.device)
    assert pool.numel() > 2**31
    for name, columns in (("k_cache", slice(0, 2048)), ("v_cache", slice(2048, 4096))):
        call[name] = pool[:, columns].view(pages, 16, 2, 64).copy_(call[name])
    check_call(call)


@pytest.mark.targets("cpu", "gpu")
def test_a_batch_may_exceed_65535(target):
    inputs = Inputs(target, head_size=8)
    q, k, v = inputs.qkv(1, 1, batch=65536)
    k_cache, v_cache = torch.full((2, 65536, 2, 1, 8), torch.nan, dtype=q.dtype, device=q.device)
    out = warpfit.attention_with_cache(q, k_cache, v_cache, indices(inputs, [0] * 65536), k=k, v=v)
    assert torch.equal(out, v)
    assert torch.equal(k_cache[:, :1], k)


@pytest.mark.targets("gpu")
def test_a_captured_step_follows_the_lengths(target):
    inputs = Inputs(target)
    call = make_call(inputs, [1500, 30], 2048, new=1, page_size=16) | rotary_tables(inputs, 2048, 32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = warpfit.attention_with_cache(**call, return_lse=True)
    for lengths in ([1500, 30], [0, 2047], [600, 601]):
        for name, tensor in make_call(inputs, lengths, 2048, new=1, page_size=16).items():
            call[name].copy_(tensor)
        before = snapshot(call)
        graph.replay()
        assert_call(before, call, out, lse)
        first = out.clone()
        graph.replay()
        assert same_bits(out, first)


SEEDS = {"cpu": range(16), "gpu": range(12), "gpu-as-t4": range(3), "gpu-as-a6000": range(3, 6)}


@pytest.mark.parametrize(
    ("target", "seed"),
    [targets.parameter(t, seed, label=str(seed)) for t in targets.select(*SEEDS) for seed in SEEDS[t.name]],
    indirect=["target"],
)
def test_a_seeded_sweep_meets_the_error_rule(target, seed):
    choose = random.Random(seed)
    head_size, value_size = choose.choice([(40, 40), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (72, 512)])
    types = [torch.float16, torch.bfloat16, torch.float32][: 3 if target.kind == "cpu" else 2]
    inputs = Inputs(target, types[seed % len(types)], head_size, value_size, seed)
    shape = {
        "heads": choose.choice([(2, 2), (8, 2), (7, 1), (32, 1)]),
        "queries": choose.choice([1, 1, 3, 9, 40]),
        "page_size": choose.choice([None, 1, 16, 48]),
        "fp8": choose.random() < 0.3,
    }
    capacities = (70, 600) if target.kind == "cpu" else (70, 1100, 5000)
    for capacity, options in itertools.product(capacities, ({"causal": True}, {"window": (choose.randrange(900), 1)})):
        lengths = [choose.randrange(capacity - 40) for _ in range(choose.randint(1, 3))]
        padding = [choose.randint(0, length // 2) for length in lengths]
        call = make_call(inputs, lengths, capacity, new=shape["queries"], left_padding=padding, **shape)
        check_call(call | rotary_tables(inputs, capacity, choose.randint(1, head_size // 2)), **options)
