"""Packed sequences, forward. Emulated GPUs share one kernel each between all of these tests."""

import math
import random

import pytest
import torch

import warpfit
from support import varlen
from support.dropout import seed_on
from support.inputs import Inputs

pytestmark = pytest.mark.targets("cpu", "emulated-h100", "emulated-t4", "gpu", "gpu-portable", "gpu-as-t4")


def indices(target, *values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": "top_left", "window": (20, None)}], ids=["full", "causal", "window"]
)
def test_each_sequence_attends_within_itself(target, options):
    queries, keys = [130, 0, 1, 17, 5, 0, 128], [131, 9, 1, 260, 0, 0, 64]
    varlen.check_forward(*varlen.pack(Inputs(target), queries, keys, heads=4, key_heads=2), **options)


def test_equal_lengths_give_the_bits_of_an_ordinary_batch_in_the_same_tiling(target, monkeypatch):
    q, k, v = Inputs(target).qkv(40, 70, batch=3, heads=2)
    if any("hopper" in kernel.name for kernel in warpfit.explain(warpfit.attention, q, k, v).kernels):
        monkeypatch.setenv("WARPFIT_KERNEL", "hopper:block_keys=128")  # Packed sequences take no shorter blocks.
    cu_q, cu_k = varlen.offsets([40] * 3, q.device), varlen.offsets([70] * 3, q.device)
    out = warpfit.attention_varlen(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_q, cu_k, 40, 70, causal=True)
    assert torch.equal(out, warpfit.attention(q, k, v, causal=True).flatten(0, 1))


@pytest.mark.sanitize
def test_tokens_that_no_sequence_owns_are_zero_and_never_read(target):
    inputs = Inputs(target)
    q, k, v, cu_q, cu_k = varlen.pack(inputs, [30, 9], heads=2, before=3, after=140)
    for tensor in (q, k, v):
        tensor[:3] = tensor[42:] = math.nan
    out, lse = varlen.check_forward(q, k, v, cu_q, cu_k, sinks=inputs.uniform(2))
    assert not out[42:].any()
    assert (lse[:, :3] == -math.inf).all()


def test_a_sequence_of_nans_spoils_no_other(target):
    q, k, v, cu_q, cu_k = varlen.pack(Inputs(target), [7, 20, 9])
    clean, _ = varlen.call(q, k, v, cu_q, cu_k)
    for tensor in (q, k, v):
        tensor[7:27] = math.nan
    out, _ = varlen.call(q, k, v, cu_q, cu_k)
    assert torch.equal(out[:7], clean[:7])
    assert torch.equal(out[27:], clean[27:])


@pytest.mark.sanitize
def test_seqused_cuts_sequences_short(target):
    q, k, v, cu_q, cu_k = varlen.pack(Inputs(target), [140, 10, 10], after=2)
    v[100:140] = math.nan
    used = {"seqused_q": indices(target, 3, 0, 10), "seqused_k": indices(target, 100, 10, 1)}
    varlen.check_forward(q, k, v, cu_q, cu_k, causal=True, **used)


@pytest.mark.parametrize(
    ("queries", "keys", "after"), [([], [], 0), ([], [], 5), ([0, 0], [3, 4], 0), ([3, 4], [0, 0], 0), ([1], [1], 0)]
)
def test_there_may_be_next_to_nothing(target, queries, keys, after):
    varlen.check_forward(*varlen.pack(Inputs(target), queries, keys, after=after))


def test_there_may_be_more_sequences_than_threads_that_list_them(target):
    lengths = [(n % 29 == 0) * (1 + n % 7) for n in range(700)]
    varlen.check_forward(*varlen.pack(Inputs(target), lengths), causal=True)


def test_views_of_one_tensor_and_strided_offsets_are_read_in_place(target):
    q, k, v = Inputs(target).normal(50, 3, 2, 64).unbind(1)
    cu_seqlens = indices(target, 0, -1, 11, -1, 50)[::2]
    varlen.check_forward(q, k, v, cu_seqlens, cu_seqlens)


@pytest.mark.parametrize("longest", [0, 2**31 - 1, 2**62, torch.tensor(3)], ids=str)
def test_no_result_depends_on_max_seqlen(target, longest):
    packed = varlen.pack(Inputs(target), [135, 20], heads=3)
    assert torch.equal(varlen.call(*packed, longest, causal=True)[0], varlen.call(*packed, causal=True)[0])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("cu_q", (0, 12, 8, 20), r"cu_seqlens_q\[2\] is"),
        ("cu_q", (-(2**31), 4, 8, 20), r"cu_seqlens_q\[0\] is"),
        ("cu_k", (0, 4, 8, 21), r"cu_seqlens_k\[3\] is"),
        ("cu_k", (0, 2**31 - 1, 8, 20), r"cu_seqlens_k\[1\] is"),
        ("seqused_q", (4, -1, 0), r"seqused_q\[1\] is"),
        ("seqused_k", (4, 4, 13), r"seqused_k\[2\] is"),
    ],
)
def test_bad_index_data_is_reported_and_the_device_stays_usable(target, name, values, message):
    q, k, v, cu_q, cu_k = varlen.pack(Inputs(target), [4, 4, 12], heads=2)
    bad = {"cu_q": cu_q, "cu_k": cu_k, "longest": 12, name: indices(target, *values)}
    if target.kind == "cpu":
        with pytest.raises(ValueError, match=message):
            varlen.call(q, k, v, **bad)
    else:
        assert all(result.isnan().all() for result in varlen.call(q, k, v, **bad))
        with pytest.raises(RuntimeError, match="warpfit.attention_varlen: " + message):
            warpfit.check()
    warpfit.check()
    varlen.check_forward(q, k, v, cu_q, cu_k)


@pytest.mark.targets("emulated-h100", "gpu")
def test_the_next_call_of_any_operation_raises_a_fault_once(target):
    q, k, v, cu_seqlens, _ = varlen.pack(Inputs(target), [4, 4])
    assert varlen.call(q, k, v, cu_seqlens + 1, cu_seqlens)[0].isnan().all()
    with pytest.raises(RuntimeError, match=r"attention_varlen: cu_seqlens_q\[2\].*An earlier call found this on cuda"):
        warpfit.attention(q[None], k[None], v[None])
    assert warpfit.attention(q[None], k[None], v[None]).isfinite().all()


@pytest.mark.targets("cpu")
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(1, 8, 1, 64)}, ValueError, r"q has shape \(1, 8, 1, 64\); it must have 3 dimensions"),
        ({"v": torch.zeros(7, 1, 64)}, ValueError, "k has a length of 8 and v of 7"),
        ({"cu_seqlens_q": [0, 8]}, TypeError, "cu_seqlens_q is of type list"),
        ({"cu_seqlens_k": torch.tensor([0, 8])}, ValueError, r"cu_seqlens_k has type torch.int64; convert it"),
        ({"cu_seqlens_q": torch.zeros(0, dtype=torch.int32)}, ValueError, r"it must be \(sequences \+ 1\)"),
        ({"cu_seqlens_k": torch.zeros(3, dtype=torch.int32)}, ValueError, r"must be \(sequences \+ 1\) = \(2\)"),
        ({"seqused_k": torch.zeros(2, dtype=torch.int32)}, ValueError, r"must be \(sequences\) = \(1\)"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q is -1"),
        ({"max_seqlen_k": 8.0}, TypeError, "max_seqlen_k is of type float"),
        ({"alibi_slopes": torch.zeros(2, 1)}, ValueError, r"alibi_slopes has shape \(2, 1\)"),
    ],
)
def test_a_bad_call_says_what_is_wrong(target, change, error, message):
    names = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    arguments = dict(zip(names, (*varlen.pack(Inputs(target, torch.float32), [8]), 8, 8), strict=True))
    with pytest.raises(error, match="warpfit.attention_varlen: .*" + message):
        warpfit.attention_varlen(**arguments | change)


def random_case(target, seed):
    """Inputs and options. The seed's remainder picks those that decide the kernel, so that few are compiled."""
    pick = random.Random(seed)
    dtype, head_size, value_size, rare = [
        (torch.bfloat16, 128, 128, False),
        (torch.float16, 72, 40, True),
        (torch.bfloat16, 256, 256, False),
        (torch.float16, 330, 330, False),
    ][seed % 4]
    inputs = Inputs(target, torch.float32 if target.kind == "cpu" else dtype, head_size, value_size, seed)
    count, longest = pick.randint(1, 9), 100 if target.kind == "cpu" else 700
    queries, keys = ([pick.choice((0, 1, 64, pick.randint(2, longest))) for _ in range(count)] for _ in range(2))
    heads = pick.choice((2, 6))
    packed = varlen.pack(inputs, queries, keys, heads, 2, pick.choice((0, 5)), pick.choice((1, 200)))
    options = {"causal": pick.choice((False, True, "top_left")), "window": pick.choice((None, (50, 7)))}
    if rare:
        options |= {"softcap": 5.0, "alibi_slopes": inputs.uniform(count, heads) / 8, "sinks": inputs.uniform(heads)}
        options |= {"dropout": 0.2, "dropout_seed": seed_on(target.device, seed)}
    if pick.random() < 0.4:
        options["seqused_q"] = indices(target, *(pick.randint(0, length) for length in queries))
        options["seqused_k"] = indices(target, *(pick.randint(0, length) for length in keys))
    return packed, options


@pytest.mark.targets("cpu", "gpu", "gpu-as-t4", "gpu-as-a6000")
@pytest.mark.parametrize("seed", range(12))
def test_a_random_case_matches(target, seed):
    packed, options = random_case(target, seed)
    varlen.check_forward(*packed, **options)


@pytest.mark.targets("gpu", "gpu-portable")
def test_65536_sequences_match(target):
    q, k, v = Inputs(target).qkv(16, 16, batch=65536)
    cu_seqlens = torch.arange(65537, dtype=torch.int32, device=q.device) * 16
    out = warpfit.attention_varlen(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens, cu_seqlens, 16, 16)
    assert torch.equal(out, warpfit.attention(q, k, v).flatten(0, 1))


@pytest.mark.targets("gpu", "gpu-portable")
def test_offsets_may_pass_2_to_the_31(target):
    storage = torch.empty(40, 2**26, dtype=torch.float16, device=target.device)
    q, k, v = storage[:, :192].view(40, 3, 1, 64).copy_(Inputs(target).normal(40, 3, 1, 64)).unbind(1)
    cu_seqlens = varlen.offsets([30, 3, 7], q.device)
    varlen.check_forward(q, k, v, cu_seqlens, cu_seqlens)


@pytest.mark.targets("gpu")
def test_nothing_need_be_mapped_ahead_of_a_tensor(target):
    torch.cuda.empty_cache()
    stores = [torch.empty(40, 2**21, dtype=torch.float16, device=target.device) for _ in range(4)]
    storage = sorted(stores, key=torch.Tensor.data_ptr)[-1]
    del stores
    torch.cuda.empty_cache()
    q, k, v = storage[:, :192].view(40, 3, 1, 64).copy_(Inputs(target).normal(40, 3, 1, 64)).unbind(1)
    varlen.check_forward(q, k, v, varlen.offsets([30, 3, 7], q.device), varlen.offsets([0, 3, 37], q.device))


@pytest.mark.targets("gpu", "gpu-portable")
def test_a_graph_follows_new_lengths_and_reports_bad_ones(target):
    q, k, v, cu_seqlens, _ = varlen.pack(Inputs(target), [100, 200, 300], heads=2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = warpfit.attention_varlen(q, k, v, cu_seqlens, cu_seqlens, 300, 300)
    cu_seqlens.copy_(varlen.offsets([1, 0, 550], q.device))
    graph.replay()
    assert torch.equal(out, varlen.check_forward(q, k, v, cu_seqlens, cu_seqlens)[0])
    cu_seqlens[3] = 601
    graph.replay()
    with pytest.raises(RuntimeError, match=r"cu_seqlens_q\[3\]"):
        warpfit.check()
