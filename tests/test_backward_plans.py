"""Plans and compilation for the backward pass, and its commands. No GPU is needed."""

import json
import random
from dataclasses import replace

import pytest
import torch

import warpfit
from test_compilation import assert_clean
from test_plans import BOOL, PROFILES, Call, draw_call, draw_device, with_drawn_run_time_values
from warpfit import _native
from warpfit._cli import main
from warpfit._cli.operations.attention_backward.workload import BackwardWorkload
from warpfit._explain import intercept

TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.bool]
FAMILIES = ("attention_backward_hopper", "attention_backward_portable")


def backward_call(call, **options):
    """The backward pass of one of test_plans.py's calls, as the native module takes it."""

    def empty(*shape, type=call.type):
        return torch.empty(shape, dtype=TYPES[type], device="meta")

    q, out = (empty(call.batch, call.queries, call.heads, size) for size in (call.head_size, call.value_size))
    k, v = (empty(call.batch, call.keys, call.key_heads, size) for size in (call.head_size, call.value_size))
    options |= {"causal": [False, True, "top_left"][call.causal], "window": (call.window, None)}
    options |= {"softcap": call.softcap, "alibi_slopes": empty(call.heads, type=2) if call.alibi else None}
    if call.sinks:
        options |= {"sinks": empty(call.heads), "sinks_grad": True}
    if call.mask_type is not None:
        options["mask"] = empty(call.queries if call.mask_per_query else 1, call.keys, type=call.mask_type)
    lse = empty(call.batch, call.heads, call.queries, type=2)
    return intercept(warpfit.attention_backward, (out, q, k, v, out, lse), options)


def plan(call, device, **options):
    return _native.explain(*backward_call(call, **options), device)


def main_kernel(call, device, **options):
    (kernel,) = (kernel for kernel in plan(call, device, **options)["kernels"] if kernel["name"] in FAMILIES)
    return kernel


def test_every_backward_call_fits_every_profile_and_made_up_devices():
    rng = random.Random(0)
    for device in [*PROFILES.values()] * 40 + [draw_device(rng) for _ in range(600)]:
        call = draw_call(rng)
        if call.batch * call.heads * max(call.queries, call.keys, 128) >= 2**33:
            continue
        learned = call.mask_type not in (None, BOOL) and rng.random() < 0.5
        for kernel in plan(call, device, deterministic=rng.random() < 0.5, mask_grad=learned)["kernels"]:
            context = f"{call} on {device}: {kernel}"
            assert 1 <= kernel["blocks"] <= device["max_blocks"], context
            assert kernel["threads"] <= device["threads_per_block"], context
            assert kernel["shared_bytes"] <= device["shared_bytes_per_block"], context
            assert "warpgroup_mma" in device["features"] or "hopper" not in kernel["name"], context


def test_the_hopper_kernel_serves_the_multiples_of_8_up_to_256():
    rng = random.Random(0)
    for size in [*range(8, 513, 8), 1, 100, 255]:
        for value_size in (size, 8 * rng.randint(1, 32)):
            call = replace(draw_call(rng), batch=1, head_size=size, value_size=value_size)
            assert (main_kernel(call, "h20")["name"] == FAMILIES[0]) == (size % 8 == 0 and size <= 256), call


@pytest.mark.parametrize(("profile", "binaries"), [("t4", 1), ("h100", 2)])
def test_batch_and_length_choose_among_few_binaries(profile, binaries):
    rng = random.Random(profile)
    for _ in range(40):
        call = draw_call(rng)
        calls = [replace(with_drawn_run_time_values(rng, call), batch=1) for _ in range(5)]
        assert (
            len({main_kernel(each, profile, deterministic=rng.random() < 0.5)["config"] for each in calls}) <= binaries
        )


def test_short_walks_take_shorter_blocks():
    short, long = (main_kernel(Call(queries=size, keys=size, causal=1), "h100")["config"] for size in (1024, 8192))
    assert ".block_queries = 64" in short
    assert ".block_queries = 80" in long


@pytest.mark.parametrize("profile", ["t4", "h20"])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("length", [4096, 65536, 2**20])
def test_the_workspace_is_little_more_than_one_float32_gradient_of_q(profile, deterministic, length):
    call = Call(batch=8, heads=16, key_heads=16, queries=length, keys=length, causal=1)
    assert plan(call, profile, deterministic=deterministic)["workspace_bytes"] <= 1.05 * 4 * 8 * 16 * length * 128


def test_too_many_tokens_are_refused():
    with pytest.raises(ValueError, match="split the batch"):
        plan(Call(batch=2**30, queries=1, keys=1), "h100")


@pytest.mark.parametrize(
    ("gpu", "call", "may_spill"),
    [
        ("h100", Call(head_size=64, value_size=64), False),
        ("h100", Call(key_heads=1, sinks=True), False),
        ("h100", Call(head_size=256, value_size=256, softcap=30.0, mask_type=BOOL), True),
        ("a100", Call(), False),
        ("rtx4090", Call(head_size=64, value_size=64), False),
        ("t4", Call(), True),
    ],
)
def test_the_kernels_compile_cleanly(gpu, call, may_spill):
    if error := _native.nvrtc_status()["error"]:
        pytest.skip(error)
    for kernel in _native.compile(*backward_call(call), gpu):
        assert_clean(kernel, may_spill=may_spill)
        assert "C7512" not in kernel["log"], "wgmma is serialised for lack of registers"


def bench(capsys, flags):
    status = main(f"bench attention-backward --heads 2 --length 96 --head-dim 32 --dtype fp32 --json {flags}".split())
    (suite,) = json.loads(capsys.readouterr().out)["suites"]
    return status, suite["rows"][0]


@pytest.mark.parametrize(
    "flags",
    ["--causal --kv-heads 1", "--window 20 5 --softcap 3 --alibi --sinks --kv-length 50 --batch 2 --mask additive"],
)
def test_bench_checks_gradients_against_its_own_reference(capsys, flags):
    status, row = bench(capsys, flags)
    if torch.__version__ < "2.5":  # The yardstick lacks enable_gqa.
        row["failures"].pop("PyTorch", None)
    assert (status, row["failures"]) == (0, {})


@pytest.mark.parametrize("wrong", range(3))
def test_bench_gives_no_figure_for_a_wrong_gradient(capsys, monkeypatch, wrong):
    def spoiled(workload, run=BackwardWorkload.warpfit):
        return [gradient * (1.01 if index == wrong else 1) for index, gradient in enumerate(run(workload))]

    monkeypatch.setattr(BackwardWorkload, "warpfit", spoiled)
    status, row = bench(capsys, "--alibi")
    assert status == 1
    assert "wrong result" in row["failures"]["warpfit"]


def test_explain_shows_the_backward_plan(capsys):
    assert main(["explain", "attention-backward", "--gpu", "h20", "--causal", "--deterministic"]) == 0
    printed = capsys.readouterr().out
    assert "deterministic" in printed
    assert FAMILIES[0] in printed
