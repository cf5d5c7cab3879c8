"""Properties of the planner, over every profile and over made-up devices. Nothing here compiles or runs."""

import math
import random
import re
from dataclasses import dataclass, replace

import pytest

from warpfit import _native

FLOAT16, BFLOAT16, FLOAT32, BOOL = range(4)
PROFILES = _native.profiles()


@dataclass(frozen=True)
class Call:
    batch: int = 2
    heads: int = 8
    key_heads: int = 8
    queries: int = 4096
    keys: int = 4096
    head_size: int = 128
    value_size: int = 128
    type: int = BFLOAT16
    address: int = 0
    causal: int = 0
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    lse: bool = False
    mask_type: int | None = None
    mask_per_query: bool = False
    precision: int = 0

    def plan(self, device):
        def view(*shape, type=self.type, address=0):
            return address, type, 0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

        mask_shape = (self.queries if self.mask_per_query else 1, self.keys)
        arguments = (
            view(self.batch, self.queries, self.heads, self.head_size, address=self.address),
            view(self.batch, self.keys, self.key_heads, self.head_size),
            view(self.batch, self.keys, self.key_heads, self.value_size),
            view(self.batch, self.queries, self.heads, self.value_size),
            view(self.batch, self.heads, self.queries, type=FLOAT32) if self.lse else None,
            0,
            self.causal,
            self.window,
            None,
            self.scale,
            self.softcap,
            view(self.heads, type=FLOAT32) if self.alibi else None,
            view(self.heads) if self.sinks else None,
            None if self.mask_type is None else view(*mask_shape, type=self.mask_type),
            *(False, 0.0, None, self.precision, None, None, None),
        )
        return _native.explain("attention", arguments, device)


def with_drawn_run_time_values(rng, call):
    """Redraws all that a kernel must not be compiled for. The tensors stay within a few hundred gigabytes."""

    def count(bits):
        return int(2 ** rng.uniform(0, bits))

    while True:
        batch, key_heads, group, queries, keys = count(20), count(8), count(4), count(24), count(24)
        if batch * key_heads * group * max(queries, keys) < 2**30 and (
            not call.mask_per_query or queries * keys < 2**36
        ):
            break
    call = replace(call, batch=batch, heads=key_heads * group, key_heads=key_heads, queries=queries, keys=keys)
    call = replace(call, causal=rng.randrange(3), window=rng.choice([None, count(16)]), scale=rng.choice([None, 0.3]))
    return replace(call, sinks=rng.random() < 0.5, lse=rng.random() < 0.5)


def draw_call(rng):
    def size():
        return rng.choice([rng.randint(1, 512), 8 * rng.randint(1, 64), 32 * rng.randint(1, 8)])

    type, head_size = rng.choice([FLOAT16, BFLOAT16]), size()
    call = Call(
        head_size=head_size,
        value_size=rng.choice([head_size, size()]),
        type=type,
        address=rng.choice([0, 0, 0, 2]),
        softcap=rng.choice([None, 30.0]),
        alibi=rng.random() < 0.3,
        mask_type=rng.choice([None, None, BOOL, FLOAT32, type]),
        mask_per_query=rng.random() < 0.5,
    )
    return with_drawn_run_time_values(rng, call)


def draw_device(rng):
    """Some real GPU's instructions, with limits that no real one combines them with."""
    shared_bytes = rng.randint(64, 320) * 1024
    reserved = rng.choice([0, 1024, 2048])
    return rng.choice(list(PROFILES.values())) | {
        "name": "made up",
        "sm_count": rng.choice([1, 7, rng.randint(1, 400)]),
        "shared_bytes_per_block": shared_bytes,
        "shared_bytes_per_sm": shared_bytes * rng.choice([1, 1, 2]) + reserved,
        "reserved_shared_bytes": reserved,
        "threads_per_sm": rng.choice([1024, 1536, 2048]),
        "registers_per_sm": rng.choice([65536, 65536, 131072]),
        "l2_bytes": rng.choice([0, 2**20, 2**28]),
    }


def forward_of(plan):
    (forward,) = (kernel for kernel in plan["kernels"] if kernel["name"].startswith("attention_forward_"))
    return forward


def assert_fits(call, device):
    plan = call.plan(device)
    context = f"{call} on {device}: {plan['kernels']}"
    for kernel in plan["kernels"]:
        threads, resident, shared_bytes = kernel["threads"], kernel["blocks_per_sm"], kernel["shared_bytes"]
        assert 1 <= kernel["blocks"] <= device["max_blocks"], context
        assert threads in range(32, device["threads_per_block"] + 1, 32), context
        assert 1 <= resident <= device["threads_per_sm"] // threads, context
        assert shared_bytes <= device["shared_bytes_per_block"], context
        assert resident * (shared_bytes + device["reserved_shared_bytes"]) <= device["shared_bytes_per_sm"], context
    # A thread of an attention kernel holds its share of the scores and of the output.
    forward = forward_of(plan)
    assert device["registers_per_sm"] // (forward["threads"] * forward["blocks_per_sm"]) >= 128, context
    if "warpgroup_mma" not in device["features"]:
        assert forward["name"].endswith("_portable"), context


@pytest.mark.parametrize("profile", PROFILES)
def test_every_call_fits_every_profile(profile):
    rng = random.Random(profile)
    for _ in range(300):
        assert_fits(draw_call(rng), PROFILES[profile])


def test_every_call_fits_made_up_devices():
    rng = random.Random(0)
    for _ in range(3000):
        assert_fits(draw_call(rng), draw_device(rng))


def test_8_bits_fit_too_and_need_no_more_workspace_than_its_inputs():
    rng = random.Random(0)
    in_8_bits = 0
    for _ in range(3000):
        call = replace(draw_call(rng), precision=rng.choice([1, 2]))
        device = rng.choice([draw_device(rng), *PROFILES.values()])
        assert_fits(call, device)
        plan = call.plan(device)
        if "int8" in forward_of(plan)["name"]:
            in_8_bits += 1
            of_keys = call.key_heads * call.keys * (call.head_size + call.value_size)
            assert plan["workspace_bytes"] <= 2 * call.batch * (call.heads * call.queries * call.head_size + of_keys)
    assert in_8_bits > 100


@pytest.mark.parametrize("profile", ["t4", "h100"])
def test_the_largest_counts_fit(profile):
    small = Call(batch=1, heads=1, key_heads=1, queries=1, keys=1, head_size=8, value_size=8)
    longest = 2**29 - 1
    for change in ({"batch": 2**30}, {"heads": 2**30}, {"queries": longest, "keys": longest}):
        assert_fits(replace(small, **change), PROFILES[profile])
    with pytest.raises(ValueError, match="split the batch"):
        replace(small, batch=2**30 + 1).plan(profile)


def test_a_grid_that_the_device_cannot_launch_is_refused():
    with pytest.raises(ValueError, match="launches 65535; split the batch"):
        Call(batch=65536).plan(PROFILES["t4"] | {"max_blocks": 65535})


@pytest.mark.parametrize("profile", ["h20", "h100"])
def test_hopper_kernels_serve_the_multiples_of_8_up_to_256(profile):
    rng = random.Random(profile)
    for size in range(1, 513):
        for value_size in (size, 8 * rng.randint(1, 32)):
            plan = replace(draw_call(rng), head_size=size, value_size=value_size, address=0).plan(profile)
            served = size % 8 == 0 and size <= 256
            assert (forward_of(plan)["name"] == "attention_forward_hopper") == served, plan["text"]
            assert served or "attention_forward_hopper" in [refusal["name"] for refusal in plan["passed_over"]]


@pytest.mark.parametrize("profile", ["t4", "a6000", "a100", "h100"])
def test_batch_and_length_choose_among_few_binaries(profile):
    def binary(call):
        if call.mask_type is not None:  # The number of keys sets the alignment of a mask's rows, which may matter.
            call = replace(call, keys=16 * call.keys)
        kernels = (kernel for kernel in call.plan(profile)["kernels"] if kernel["name"] != "attention_join")
        return tuple((k["name"], k["config"], k["threads"], k["blocks_per_sm"]) for k in kernels)

    rng = random.Random(profile)
    for _ in range(100):
        call = draw_call(rng)
        binaries = {binary(with_drawn_run_time_values(rng, call)) for _ in range(8)}
        assert len(binaries) <= (4 if profile == "h100" else 1), f"{call}: {binaries}"


@pytest.mark.parametrize(
    ("call", "consumers"),
    [
        (Call(queries=30000, keys=30000), 3),
        (Call(batch=64, queries=256, keys=256), 2),
        (Call(batch=1, heads=2, key_heads=2, queries=500, keys=500, head_size=64, value_size=64), 2),
        (Call(queries=30000, keys=30000, head_size=256, value_size=256), 2),
    ],
)
def test_a_third_consumer_joins_unless_its_rows_are_wasted(call, consumers):
    assert forward_of(call.plan("h100"))["threads"] == 128 * (1 + consumers)


def test_only_short_sequences_take_short_blocks_of_keys_where_long_ones_fit():
    def block_keys(length):
        call = Call(batch=1, queries=length, keys=length, head_size=64, value_size=64)
        return int(re.search(r"block_keys = (\d+)", forward_of(call.plan("h100"))["config"])[1])

    assert block_keys(300) == 64
    assert {block_keys(length) for length in range(1025, 9000, 97)} == {128}


@pytest.mark.parametrize(("batch", "heads", "length", "consumers"), [(6, 12, 284, 3), (6, 8, 327, 2)])
def test_a_second_round_of_only_the_shortest_tiles_counts_for_little(batch, heads, length, consumers):
    call = Call(batch=batch, heads=heads, key_heads=heads, queries=length, keys=length, causal=1)
    kernel = forward_of(call.plan("h100"))
    assert (kernel["threads"], kernel["blocks"]) == (128 * (1 + consumers), 132)


def test_brief_causal_calls_do_without_a_counter_of_tiles():
    def has_counter(**settings):
        plan = replace(Call(batch=8, queries=512, keys=512, causal=1), **settings).plan("h100")
        assert [kernel["blocks"] for kernel in plan["kernels"]] == [132]
        return plan["workspace_bytes"] > 0

    assert not has_counter()
    assert has_counter(batch=64)
    assert has_counter(window=100)


@pytest.mark.parametrize("profile", ["h100", "a100"])
def test_tiles_are_cut_only_where_sms_would_idle(profile):
    def is_cut(**sizes):
        return Call(**sizes).plan(profile)["kernels"][-1]["name"] == "attention_join"

    assert is_cut(batch=1, heads=2, key_heads=2, queries=200, keys=30000)
    assert not is_cut(batch=1, heads=2, key_heads=2, queries=200, keys=200)
    assert not is_cut(batch=256, queries=256, keys=256)


def test_pieces_take_little_workspace_however_long_the_keys():
    rng = random.Random(0)
    for _ in range(200):
        call = Call(batch=rng.randint(1, 9), queries=rng.randint(1, 9000), keys=2 ** rng.randint(10, 24))
        assert call.plan("h100")["workspace_bytes"] <= 26 * 2**20, call


def test_a_plan_follows_from_limits_and_not_from_the_name():
    rng = random.Random(0)
    for name, device in PROFILES.items():
        call = draw_call(rng)
        assert call.plan(name)["kernels"] == call.plan(device | {"name": "unheard of", "capability": 990})["kernels"]


@pytest.mark.parametrize("profile", ["t4", "h100"])
@pytest.mark.parametrize("mask_type", [None, BOOL])
def test_workspace_is_linear_in_length(profile, mask_type):
    def workspace(length):
        return Call(queries=length, keys=length, causal=1, mask_type=mask_type).plan(profile)["workspace_bytes"]

    assert workspace(2**22) <= 64 * workspace(2**16)


@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}, {"heads": 0, "key_heads": 0}], ids=str)
def test_no_output_needs_no_launch(empty):
    assert Call(**empty).plan("h100")["kernels"] == []


def test_a_plan_states_its_problem():
    assert Call(causal=1).plan("t4")["problem"] == "attention, 2 x 8 heads x 4096 x 4096, head size 128, bf16, causal"
    call = Call(key_heads=2, value_size=64, causal=2, window=9, softcap=30.0, alibi=True, sinks=True, mask_type=BOOL)
    assert call.plan("t4")["problem"] == (
        "attention, 2 x 8/2 heads x 4096 x 4096, head size 128/64, bf16, window (9, 0) from the top left, softcap 30, "
        "ALiBi, sinks, boolean mask"
    )
