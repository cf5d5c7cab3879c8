"""The planner of the matrix products, and what real NVRTC makes of its plans. No GPU is needed."""

import json
import random

import pytest

from test_compilation import assert_clean
from test_plans import PROFILES, draw_device
from warpfit import _fused, _native
from warpfit._cli import main

FLOAT16, BFLOAT16, FLOAT32, _, _, FP8, INT8 = range(7)
GEMM, GATHER, SCATTER = "gemm", "parallel.all_gather_gemm", "parallel.gemm_reduce_scatter"


def call(operation=GEMM, m=4096, n=12288, k=6144, type=FLOAT16, out=FLOAT16, world=2, **options):
    """`m` counts the rows of one rank. The options are `bias`, `scales`, `address`, `transposed` and `sharing`."""

    def matrix(name, type, rows, columns, address=0):
        return address, type, 0, (rows, columns), (1, rows) if name in options.get("transposed", ()) else (columns, 1)

    def vector(name, length):
        return (0, FLOAT32, 0, (length,), (1,)) if options.get(name) else None

    a_rows, out_rows = (m * world if operation == each else m for each in (SCATTER, GATHER))
    tensors = matrix("a", type, a_rows, k, options.get("address", 0)), matrix("weight", type, n, k)
    tensors += matrix("out", out, out_rows, n), vector("bias", n), vector("scales", a_rows), vector("scales", n)
    size = _fused.buffer_bytes(m * world, 4 * max(n, k))
    peers = world - 1, world, size, 1.0, world if options.get("sharing") else 1, 0.0, *[0] * world
    return operation, tensors + {GEMM: (), GATHER: (None, *peers), SCATTER: peers}[operation]


def product_of(plan):
    (kernel,) = (kernel for kernel in plan["kernels"] if kernel["name"] in ("gemm_hopper", "gemm_portable"))
    return kernel


def draw_settings(rng):
    def size():
        return rng.choice([1, 8, 128]) * int(2 ** rng.uniform(0, 9.9))

    return {
        "operation": rng.choice([GEMM, GEMM, GATHER, SCATTER]),
        **{name: size() for name in "mnk"},
        "type": rng.choice([FLOAT16, BFLOAT16, FP8, INT8]),
        "out": rng.choice([FLOAT16, BFLOAT16, FLOAT32]),
        "world": rng.randint(1, 8),
        "address": rng.choice([0, 0, 2]),
        "transposed": rng.sample(["a", "weight", "out"], rng.randint(0, 2)),
        **{name: rng.random() < 0.5 for name in ("bias", "scales", "sharing")},
    }


def test_every_call_fits_every_device():
    rng = random.Random(0)
    for _ in range(5000):
        device = rng.choice([draw_device(rng), rng.choice(list(PROFILES.values()))])
        settings = draw_settings(rng)
        plan = _native.explain(*call(**settings), device)
        context = f"{settings} on {device}: {plan['text']}"
        for kernel in plan["kernels"]:
            assert 1 <= kernel["blocks"] <= device["max_blocks"], context
            assert kernel["threads"] in range(32, device["threads_per_block"] + 1, 32), context
            assert kernel["shared_bytes"] <= device["shared_bytes_per_block"], context
        product = product_of(plan)
        assert (product["name"] == "gemm_hopper") == ("warpgroup_mma" in device["features"]), context
        held = product["blocks_per_sm"] * (product["shared_bytes"] + device["reserved_shared_bytes"])
        assert held <= device["shared_bytes_per_sm"], context
        if settings["sharing"] and settings["world"] > 1 and settings["operation"] != GEMM:  # They all need room.
            assert product["blocks"] <= max(device["sm_count"] // settings["world"], 1), context


@pytest.mark.parametrize("profile", ["t4", "a6000", "h100"])
def test_a_long_sum_of_few_rows_fills_the_gpu(profile):
    plan = _native.explain(*call(m=16, n=1024, k=65536), profile)
    assert product_of(plan)["blocks"] >= 0.8 * PROFILES[profile]["sm_count"]


@pytest.mark.parametrize("profile", ["t4", "a6000", "h100"])
def test_a_large_product_is_one_launch(profile):
    plan = _native.explain(*call(transposed=["a", "weight"], bias=True), profile)
    assert len(plan["kernels"]) == 1
    assert plan["workspace_bytes"] <= PROFILES[profile]["sm_count"] * 192 * 1024


@pytest.mark.parametrize("profile", ["t4", "a6000", "h100"])
def test_a_layer_needs_few_binaries_for_all_row_counts(profile):
    kernels = {product_of(_native.explain(*call(m=m, n=4096, k=4096), profile))["config"] for m in range(1, 9000, 7)}
    assert len(kernels) <= 13


@pytest.mark.parametrize("profile", ["t4", "a6000", "h100"])
@pytest.mark.parametrize("shape", [(1, 4096, 4096), (200, 1000, 8192), (4096, 12288, 6144)], ids=str)
def test_tuning_is_offered_a_few_different_plans(profile, shape):
    found = _native.candidates(*call(GEMM, *shape), profile)["candidates"]
    assert 4 <= len(found) <= 30
    assert any("block_columns" in each["choice"] or "block_rows" in each["choice"] for each in found)
    assert any("splits" in each["choice"] for each in found) == (shape[0] < 4096)


def test_layouts_are_different_problems():
    layouts = [], ["a"], ["weight"], ["a", "weight"]
    assert len({_native.explain(*call(transposed=names), "h100")["problem"] for names in layouts}) == 4


@pytest.mark.parametrize("profile", ["a6000", "a40"])
@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("gemm -m 4096 -n 12288 -k 49152", "gemm, 4096 x 12288 x 49152, fp16"),
        ("gemm-reduce-scatter --world 2 -m 4096 -n 12288 -k 49152", "4096 x 12288 x 24576, fp16, rank 0 of 2"),
        ("all-gather-gemm --world 4 --dtype int8 --bias", "12288 x 12288, int8 to bf16, scales, bias, rank 0 of 4"),
    ],
    ids=["gemm", "scatter", "gather"],
)
def test_the_command_explains_a_product(capsys, profile, line, problem):
    assert main(["explain", *line.split(), "--gpu", profile, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["problem"].endswith(problem)
    assert 0 < product_of(plan)["shared_bytes"] <= 99 * 1024


def test_the_command_refuses_a_size_that_ranks_cannot_share(capsys):
    assert main(["explain", "gemm-reduce-scatter", "--world", "3", "--gpu", "a40"]) == 1
    assert "-m is 4096, which 3 ranks cannot share" in capsys.readouterr().err


EIGHT_BITS = {"out": BFLOAT16, "scales": True, "bias": True}


@pytest.mark.parametrize(
    ("gpu", "settings"),
    [
        ("t4", {"type": INT8, **EIGHT_BITS}),
        ("t4", {}),
        ("a100", {"type": BFLOAT16, "transposed": ["weight"]}),
        ("a6000", {"operation": SCATTER}),
        ("rtx4090", {"type": FP8, **EIGHT_BITS}),
        ("h100", {"bias": True}),
        ("h100", {"type": FP8, **EIGHT_BITS}),
        ("h100", {"type": INT8, **EIGHT_BITS}),
        ("h100", {"operation": GATHER}),
        ("h100", {"operation": SCATTER}),
    ],
)
def test_large_products_compile_without_spills(gpu, settings):
    if reason := _native.nvrtc_status()["error"]:
        pytest.skip(reason)
    for kernel in _native.compile(*call(**settings), gpu):
        assert_clean(kernel, may_spill=False)
        assert "serialized" not in kernel["log"]
