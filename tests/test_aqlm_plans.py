"""Plans and compilation for AQLM layers, and their commands. No GPU is needed."""

import json
import random

import pytest
import torch

import warpfit
from support.aqlm import PUBLISHED
from test_compilation import TARGETS, assert_clean
from test_plans import PROFILES, draw_device
from warpfit import _native
from warpfit._cli import main
from warpfit._explain import intercept
from warpfit.aqlm._functions import prepared_linear


def linear_call(scheme, rows, width=4096, height=11008, dtype=torch.float16, sorted_shape=None):
    count, bits, group, out_group = (*PUBLISHED.get(scheme, scheme), 1)[:4]
    layer = warpfit.aqlm.Linear(width, height, group, out_group, count, bits, device="meta", dtype=dtype)
    x = torch.empty(rows, width, dtype=dtype, device="meta")
    sorted_codes = sorted_shape and torch.empty(sorted_shape, dtype=torch.int8, device="meta")
    return intercept(prepared_linear, (x, layer.codes, layer.codebooks, layer.scales, layer.bias, sorted_codes), {})


def test_every_layer_gets_a_plan_within_the_limits():
    rng = random.Random(0)
    for device in [*PROFILES.values()] * 20 + [draw_device(rng) for _ in range(300)]:
        drawn = rng.randint(1, 9), rng.randint(1, 16), rng.choice([1, 3, 8, 16, 32, 64]), rng.choice([1, 1, 2])
        scheme = rng.choice([drawn, (*rng.choice(list(PUBLISHED.values())), 1)])
        rows, groups, height = (int(2 ** rng.uniform(0, bits)) for bits in (10, 10, 17))
        sizes = rows, groups * scheme[2] * rng.choice([1, 16]), height * scheme[3]
        plan = _native.explain(*linear_call(scheme, *sizes, rng.choice([torch.float16, torch.bfloat16])), device)
        for kernel in plan["kernels"]:
            assert kernel["shared_bytes"] <= device["shared_bytes_per_block"], plan["text"]
            assert kernel["threads"] * kernel["blocks_per_sm"] <= device["threads_per_sm"], plan["text"]
            assert 1 <= kernel["blocks"] <= device["max_blocks"], plan["text"]
        assert rows > 16 or plan["kernels"][0]["name"] != "aqlm_dequantize", plan["text"]


@pytest.mark.parametrize("scheme", PUBLISHED)
def test_published_schemes_decode_with_tuned_kernels_and_a_small_workspace(scheme):
    for gpu in PROFILES:
        for rows in (1, 2, 16):
            plan = _native.explain(*linear_call(scheme, rows), gpu)
            assert plan["kernels"][0]["name"] in ("aqlm_table", "aqlm_mma", "aqlm_wgmma"), plan["text"]
            assert plan["workspace_bytes"] <= 2 * 4096 * 11008 / 10, plan["text"]
        many = _native.explain(*linear_call(scheme, 2048), gpu)["kernels"]
        assert many[0]["name"] == "aqlm_wgmma" or many[1]["name"].startswith(("gemm_", "aqlm_gemm"))


@pytest.mark.parametrize("rows", [17, 64, 100, 300, 2048])
def test_hopper_never_writes_the_weights_of_2x8(rows):
    for width, height in ((4096, 11008), (11008, 4096), (5120, 5120), (8192, 1024)):
        plan = _native.explain(*linear_call("2x8", rows, width, height), "h100")
        assert plan["kernels"][0]["name"] == "aqlm_wgmma", plan["text"]


def test_sorted_codes_that_do_not_fit_the_gpu_are_passed_over():
    call = linear_call("1x16", 1, sorted_shape=(1, 8, 2752, 800))
    assert _native.explain(*call, "h100")["kernels"][0]["name"] == "aqlm_sorted"
    plan = _native.explain(*call, "t4")
    assert plan["kernels"][0]["name"] == "aqlm_mma"
    assert "too large for this GPU's shared memory" in plan["passed_over"][0]["reason"]
    with pytest.raises(ValueError, match="sorted_codes has shape"):
        _native.explain(*linear_call("1x16", 1, sorted_shape=(1, 8, 2751, 800)), "h100")


def test_a_large_codebook_needs_no_dense_matrix_for_dozens_of_rows():
    for gpu in ("a100", "rtx4090", "h100"):
        for rows in (17, 128):
            plan = _native.explain(*linear_call("1x16", rows), gpu)
            assert plan["kernels"][0]["name"] == "aqlm_gather", plan["text"]
            assert plan["workspace_bytes"] <= 2 * 4096 * 11008 / 3, plan["text"]


def test_a_prepared_layer_is_a_problem_of_its_own():
    plain, prepared = (
        _native.explain(*linear_call("1x16", 1, sorted_shape=shape), "h100")["text"]
        for shape in (None, (1, 8, 2752, 800))
    )
    assert "fp16, bias, prepared, on" in prepared
    assert "fp16, bias, on" in plain


MAIN_CALLS = [
    ("2x8", 1),
    ("2x8", 4),
    ("2x8", 16),
    ("2x8", 64),
    ("2x8", 2048),
    ("1x16", 1),
    ("1x16", 16),
    ("1x16", 64),
    ("1x16", 2048),
    ("8x8g32", 1),
]


@pytest.mark.parametrize(
    ("gpu", "scheme", "rows"), [*(("h100", *call) for call in MAIN_CALLS), *((gpu, "2x8", 3) for gpu in TARGETS)]
)
def test_the_kernels_compile_cleanly(gpu, scheme, rows):
    if error := _native.nvrtc_status()["error"]:
        pytest.skip(error)
    for kernel in _native.compile(*linear_call(scheme, rows), gpu):
        assert_clean(kernel, may_spill=False)


@pytest.mark.parametrize(("gpu", "shape"), [("h100", (1, 8, 2752, 800)), ("rtx4090", (2, 16, 688, 800))])
def test_the_kernel_for_sorted_codes_compiles_cleanly(gpu, shape):
    if error := _native.nvrtc_status()["error"]:
        pytest.skip(error)
    kernel, _ = _native.compile(*linear_call("1x16", 1, sorted_shape=shape), gpu)
    assert kernel["name"] == "aqlm_sorted"
    assert_clean(kernel, may_spill=False)


def test_the_commands_take_a_scheme(capsys):
    problem = ["aqlm", "--scheme", "2x8", "--rows", "1", "--in-features", "256", "--out-features", "64"]
    assert main(["explain", *problem, "--gpu", "rtx2080ti", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kernels"][0]["name"] == "aqlm_table"
    assert main(["bench", *problem, "--dtype", "fp32", "--json"]) == 0
    (suite,) = json.loads(capsys.readouterr().out)["suites"]
    assert suite["rows"][0]["values"].keys() == {"warpfit", "dense"}
