"""The planner of `attention_with_cache`, and what real NVRTC makes of its plans. No GPU is needed."""

import math
import random

import pytest

from test_compilation import assert_clean
from test_plans import PROFILES, draw_device
from warpfit import _native

FLOAT16, BFLOAT16, FLOAT32, _, INT32, FP8 = range(6)


def call(batch=16, capacity=8192, queries=1, heads=(32, 8), sizes=(128, 128), type=BFLOAT16, **options):
    """A causal call that appends. The options are `page_size`, `fp8`, `rotary`, `softcap` and the caches' `address`."""

    def view(type, *shape, address=0):
        return address, type, 0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    slots = options.get("page_size") or capacity
    row_pages = -(-capacity // slots)
    cache_type = FP8 if options.get("fp8") else type
    caches = [
        view(cache_type, batch * row_pages, slots, heads[1], size, address=options.get("address", 0)) for size in sizes
    ]
    q, out = (view(type, batch, queries, heads[0], size) for size in sizes)
    new = [view(type, batch, queries, heads[1], size) for size in sizes]
    table = view(INT32, batch, row_pages) if options.get("page_size") else None
    rotary = view(type, capacity, 1) if options.get("rotary") else None
    tensors = q, *caches, view(INT32, batch), out, None, *new, table, *[None] * 4
    return *tensors, 0, 1, None, None, None, options.get("softcap"), None, None, rotary, rotary, None, False


def plan(device, **settings):
    return _native.explain("attention_with_cache", call(**settings), device)


def draw_settings(rng):
    def count(bits):
        return int(2 ** rng.uniform(0, bits))

    def size():
        return rng.choice([rng.randint(2, 512), 8 * rng.randint(1, 64), 128])

    key_heads, queries = count(5), rng.choice([1, count(10)])
    return {
        "batch": count(9),
        "capacity": queries + count(20),
        "queries": queries,
        "heads": (key_heads * count(5), key_heads),
        "sizes": (size(), size()),
        "type": rng.choice([FLOAT16, BFLOAT16]),
        "page_size": rng.choice([None, count(9)]),
        "fp8": rng.random() < 0.3,
        "rotary": rng.random() < 0.5,
        "address": rng.choice([0, 0, 2]),
    }


def test_every_call_fits_every_device():
    rng = random.Random(0)
    for _ in range(4000):
        device = rng.choice([draw_device(rng), rng.choice(list(PROFILES.values()))])
        settings = draw_settings(rng)
        kernels = plan(device, **settings)["kernels"]
        context = f"{settings} on {device}: {kernels}"
        assert kernels[0]["name"] == "attention_cache_append"
        assert kernels[1]["name"] in ("attention_cache_hopper", "attention_cache_portable")
        for kernel in kernels:
            assert 1 <= kernel["blocks"] <= device["max_blocks"], context
            assert kernel["threads"] in range(32, device["threads_per_block"] + 1, 32), context
            assert kernel["shared_bytes"] <= device["shared_bytes_per_block"], context


def test_the_binaries_of_decoding_do_not_depend_on_batch_capacity_or_page_size():
    """But for whether TMA's boxes fit the pages, and for the shortest caches."""
    rng = random.Random(0)
    for device in list(PROFILES) * 20:
        unit, other = rng.choice([1, 16]), draw_settings(rng)
        settings = draw_settings(rng) | {"queries": 1, "heads": (2 * rng.randint(1, 16), 2), "page_size": 3 * unit}
        page_size = unit * rng.randrange(3, 99, 2)
        changes = {"batch": other["batch"], "capacity": other["capacity"] + 2048, "page_size": page_size}
        first, second = (
            [kernel["config"] for kernel in plan(device, **each)["kernels"][:2]]
            for each in (settings | {"capacity": 2048}, settings | changes)
        )
        assert first == second


def test_little_work_takes_lower_blocks_of_rows():
    def config(**settings):
        return plan("a100", queries=32, **settings)["kernels"][1]["config"]

    assert ".row_tiles = 2" in config(batch=32, capacity=8192)
    assert ".row_tiles = 1" in config(batch=1, capacity=4096)


@pytest.mark.parametrize("profile", ["t4", "a6000", "h100"])
def test_one_long_sequence_fills_the_gpu_and_a_vast_batch_is_not_split(profile):
    _, attend, merge = plan(profile, batch=1, capacity=2**17)["kernels"]
    assert attend["blocks"] >= PROFILES[profile]["sm_count"] * 0.9
    assert merge["name"] == "attention_cache_merge"
    large = plan(profile, batch=4096)
    assert len(large["kernels"]) == 2
    assert large["workspace_bytes"] == 0


def test_short_sequences_stay_whole_if_they_fill_the_gpu():
    def merges(**settings):
        return plan("h100", **settings)["kernels"][-1]["name"] == "attention_cache_merge"

    assert not merges(batch=14, capacity=1500)
    assert merges(batch=2, capacity=1500)
    assert merges(batch=14, capacity=6000)


def test_hopper_takes_a_prompt_that_fills_it_or_is_short_and_says_why_not_another():
    assert plan("h100", batch=2, queries=512, page_size=16)["kernels"][1]["name"] == "attention_cache_hopper"
    assert plan("h100", batch=1, queries=64, capacity=256)["kernels"][1]["name"] == "attention_cache_hopper"
    for words, change in {
        "fill the GPU": {"queries": 8},
        "multiple of 8": {"page_size": 4},
        "16 bits": {"fp8": True},
    }.items():
        assert words in str(plan("h100", **{"batch": 2, "queries": 512} | change)["passed_over"])


def test_workspace_does_not_grow_with_capacity():
    assert (
        plan("h100", batch=1, capacity=2**28)["workspace_bytes"]
        == plan("h100", batch=1, capacity=2**15)["workspace_bytes"]
    )


def test_a_plan_states_its_problem():
    assert plan("t4", page_size=16, fp8=True, rotary=True)["problem"] == (
        "attention, 16 x 32/8 heads x 1 x 8192, head size 128, bf16, causal, from a cache of fp8 in pages of 16, "
        "appending 1, rotary"
    )


@pytest.mark.parametrize(
    ("gpu", "settings"),
    [
        ("t4", {"page_size": 16, "batch": 1}),
        ("a100", {"page_size": 16, "fp8": True, "batch": 512}),
        ("h100", {"page_size": 16, "batch": 512, "softcap": 30.0}),
        ("h100", {"page_size": 16, "queries": 512}),
    ],
)
def test_the_kernels_compile_without_spills(gpu, settings):
    if reason := _native.nvrtc_status()["error"]:
        pytest.skip(reason)
    for kernel in _native.compile("attention_with_cache", call(**settings), gpu):
        assert_clean(kernel, may_spill=False)
