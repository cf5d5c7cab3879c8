"""What `precision` means to the planner, to autograd and on a host with several kinds of GPU."""

import re

import pytest
import torch

import warpfit
from emulator.harness import emulated
from emulator.runner import EmulatedDevice
from support import gradients, quantized, reference, targets, varlen
from support.inputs import Inputs
from test_compilation import require_recent_nvrtc
from warpfit import _native
from warpfit._explain import intercept

VIDEO = {"batch": 2, "heads": 30, "length": 17776, "head_size": 64}


def explain(gpu, precision, batch, heads, length, head_size, queries=None, **options):
    k = torch.empty(batch, length, heads, head_size, dtype=torch.bfloat16, device="meta")
    return warpfit.explain(warpfit.attention, k[:, :queries], k, k, gpu=gpu, precision=precision, **options)


@pytest.mark.parametrize(
    ("gpu", "kernel"),
    [
        ("t4", "int8_fp16_portable"),
        ("a100", "int8_fp16_portable"),
        ("rtx3090", "int8_fp16_portable"),
        ("rtx4090", "int8_fp8_portable"),
        ("l40s", "int8_fp8_portable"),
        ("h100", "int8_fp8_hopper"),
        ("rtx5090", "int8_fp8_portable"),
    ],
)
def test_video_takes_the_most_loss_that_the_gpu_has_a_use_for(gpu, kernel):
    plan = explain(gpu, "int8_fp8", **VIDEO)
    assert quantized.kernel_of(plan) == f"attention_forward_{kernel}"
    assert ("needs FP8 tensor cores" in str(plan)) == ("fp16" in kernel)
    assert "fp8" not in quantized.kernel_of(explain(gpu, "int8_fp16", **VIDEO))
    assert "int8" not in str(explain(gpu, "exact", **VIDEO))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"length": 256}, "would save less time than quantizing takes"),
        ({"queries": 1}, "would save less time than quantizing takes"),
        ({"window": (64, 64)}, "would save less time than quantizing takes"),
        ({"head_size": 320}, "needs head sizes up to 256"),
        ({"dropout": 0.1}, "has no dropout"),
    ],
    ids=str,
)
@pytest.mark.parametrize("gpu", ["rtx4090", "h100"])
def test_the_plan_says_why_it_stays_exact(gpu, change, reason):
    plan = explain(gpu, "int8_fp8", **VIDEO | change)
    assert "int8" not in quantized.kernel_of(plan)
    assert reason in str(plan)


def test_hopper_stays_exact_if_most_scores_would_need_converting():
    mask = torch.empty(1, 1, VIDEO["length"], VIDEO["length"], dtype=torch.bfloat16, device="meta")
    for options in ({"softcap": 30.0}, {"mask": mask}):
        plan = explain("h100", "int8_fp8", **VIDEO, **options)
        assert quantized.kernel_of(plan) == "attention_forward_hopper"
        assert "capped or added to" in str(plan)
    assert "int8_fp8" in quantized.kernel_of(explain("h100", "int8_fp8", **VIDEO, mask=mask[:, :, :1]))


@pytest.mark.parametrize(
    ("gpu", "precision", "offered"),
    [
        ("h100", "exact", set()),
        ("h100", "int8_fp16", {"int8_fp16_hopper"}),
        ("h100", "int8_fp8", {"int8_fp16_hopper", "int8_fp8_hopper"}),
        ("rtx4090", "int8_fp16", {"int8_fp16_portable"}),
        ("t4", "int8_fp8", {"int8_fp16_portable"}),
    ],
)
def test_tuning_tries_the_8_bit_kernels_that_the_call_allows(gpu, precision, offered):
    q = torch.empty(1, 500, 8, 64, dtype=torch.float16, device="meta")
    found = _native.candidates(*intercept(warpfit.attention, (q, q, q), {"precision": precision}), gpu)
    assert set(re.findall(r"int8_fp\d+_[a-z]+", " ".join(each["choice"] for each in found["candidates"]))) == offered


@pytest.mark.parametrize(("precision", "head_size"), [("exact", 64), ("int8_fp8", 320)])
def test_a_pin_that_cannot_be_met_is_an_error(precision, head_size):
    with quantized.pinned(), pytest.raises(ValueError, match=r"WARPFIT_KERNEL names .*int8.*, which"):
        explain("h100", precision, **VIDEO | {"head_size": head_size})


@pytest.mark.parametrize(
    ("gpu", "precision", "instruction"),
    [
        ("t4", "int8_fp16", "m16n8k8.row.col.f16.f16.f16.f16"),
        ("rtx3090", "int8_fp16", "m16n8k16.row.col.f16.f16.f16.f16"),
        ("rtx4090", "int8_fp8", "m16n8k32.row.col.f16.e4m3.e4m3.f16"),
        ("rtx5090", "int8_fp8", "m16n8k32.row.col.f16.e4m3.e4m3.f16"),
    ],
)
def test_geforce_cards_sum_a_block_in_fp16(gpu, precision, instruction):
    """A capability that NVRTC does not know makes it return PTX, in which the instructions can be read."""
    if error := _native.nvrtc_status()["error"]:
        pytest.skip(error)
    if "e4m3" in instruction:
        require_recent_nvrtc("FP8 with fp16 sums needs NVRTC 12.8")
    q = torch.empty(1, 16384, 16, 64, dtype=torch.float16, device="meta")
    call = intercept(warpfit.attention, (q, q, q), {"precision": precision})
    ptx = _native.compile(*call, _native.profiles()[gpu] | {"capability": 990})[-1]["image"].decode()
    assert {form for form in re.findall(r"mma\.sync\.aligned\.(\S+)", ptx) if "s8" not in form} == {instruction}


@pytest.mark.emulated
def test_ada_and_hopper_run_fp8_while_an_a100_is_device_0_and_current():
    q, k, v = Inputs(targets.TARGETS[0], torch.bfloat16, 128).qkv(70, 200, heads=2)
    for name, family, target in [("rtx4090", "portable", "sm_89"), ("h100", "hopper", "sm_90a")] * 2:
        with EmulatedDevice("a100").current(), emulated(name) as gpu:
            found = quantized.run(warpfit.attention, q, k, v, precision="int8_fp8")
        quantized.assert_close(found, reference.attention(q, k, v), "int8_fp8")
        assert gpu.launches[-1].kernel == f"attention_forward_int8_fp8_{family}"
        assert {(launch.device, launch.target) for launch in gpu.launches} == {(name, target)}


@quantized.on("emulated-h100/int8_fp8", "gpu/int8_fp8")
def test_gradients_are_those_of_exact_attention(target, precision):
    inputs = Inputs(target, torch.bfloat16, 128)
    q, k, v = inputs.qkv(70, 150, heads=2)
    k[:, ::50] *= 8
    grad_out = gradients.normal_like(q)
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    exact = warpfit.attention(q, k, v, deterministic=True)
    with quantized.pinned():
        out = warpfit.attention(q, k, v, precision=precision, deterministic=True)
    found = torch.autograd.grad(out, leaves, grad_out)
    assert not torch.equal(out, exact)
    assert all(map(torch.equal, found, torch.autograd.grad(exact, leaves, grad_out)))


@pytest.mark.targets("cpu", "gpu")
def test_packed_sequences_have_gradients_too(target):
    q, k, v, cu_q, cu_k = varlen.pack(Inputs(target), [9, 30], [40, 17], heads=2)
    found, operands, grad_outputs = varlen.gradients(q, k, v, cu_q, cu_k, precision="int8_fp8")
    varlen.assert_backward(found, operands, grad_outputs, cu_q, cu_k)


def test_the_cpu_is_exact_in_every_precision():
    q, k, v = Inputs(targets.TARGETS[0]).qkv(20, 50)
    assert torch.equal(warpfit.attention(q, k, v, precision="int8_fp8"), warpfit.attention(q, k, v))


def test_bad_calls_say_what_is_wrong():
    q = torch.zeros(2, 4, 3, 16, dtype=torch.bfloat16)
    small = q.to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="precision is 'fp8'; it must be 'exact', 'int8_fp16' or 'int8_fp8'"):
        warpfit.attention(q, q, q, precision="fp8")
    with pytest.raises(ValueError, match="q_descale is only for q, k and v of type float8_e4m3"):
        warpfit.attention(q, q, q, q_descale=torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"v_descale .*\(batch, key heads\)"):
        warpfit.attention(small, small, small, v_descale=torch.ones(3, 2))
    with pytest.raises(ValueError, match=r"k .*float8_e4m3"):
        warpfit.attention(small, q, small)
    out = warpfit.attention(small.requires_grad_(), small, small)
    with pytest.raises(NotImplementedError, match="FP8 inputs have no backward pass"):
        out.sum().backward()
