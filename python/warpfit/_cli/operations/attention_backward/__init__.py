"""Attention's backward pass on the command line."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch

import warpfit
from warpfit._cli.operations import Call, Flags, Operation, Row, Suite
from warpfit._cli.operations.attention.case import FLAGS, Case
from warpfit._cli.operations.attention.suites import SHAPES, VARIANTS, row_of, yardsticks_for
from warpfit._cli.operations.attention_backward.workload import BackwardWorkload
from warpfit._cli.timing import time_in_turns


def _read(flags: Flags) -> tuple[Case, bool]:
    """The case, and whether it is to be deterministic."""
    rest = dict(flags)
    deterministic = bool(rest.pop("deterministic", False))
    return Case(**rest), deterministic


def _call(flags: Flags) -> Call:
    case, deterministic = _read(flags)
    forward = case.call()
    q, k, v = forward.args
    out = q.new_empty(*q.shape[:3], case.value_dim)
    lse = q.new_empty(case.batch, case.heads, case.length, dtype=torch.float32)
    return Call(
        warpfit.attention_backward, [out, q, k, v, out, lse], {**forward.options, "deterministic": deterministic}
    )


def _common_calls() -> Iterator[Call]:
    # Lengths are run-time values, but the planner may choose shorter blocks for few queries.
    for dtype, head_dim, mask, length in itertools.product(("fp16", "bf16"), (64, 128), (None, "square"), (64, 8192)):
        yield _call({"dtype": dtype, "head_dim": head_dim, "mask": mask, "length": length})


def _self_test(device: str) -> list[str]:
    case = Case(2, 4, 300, 64, kv_heads=2, dtype="fp32" if device == "cpu" else "fp16", causal=True)
    workload = BackwardWorkload(case, device)
    workload.check(workload.warpfit())
    return workload.kernels


def _speed_row(label: str, workload: BackwardWorkload, yardsticks: list[str], device: str = "cuda") -> Row:
    contenders = {"warpfit": workload.warpfit, **{name: workload.stock(name) for name in yardsticks}}
    timings = time_in_turns(contenders, lambda _, gradients: workload.check(gradients), device)
    work = workload.useful_flop() / (1e12 if device == "cuda" else 1e9)
    return row_of(label, workload.main_kernel, timings, lambda _, timing: work / timing.seconds)


def _backward() -> Iterator[Row]:
    for label, case in SHAPES.items():
        yield _speed_row(label, BackwardWorkload(case, "cuda"), ["cuDNN"])


def _portable() -> Iterator[Row]:
    for label, case in SHAPES.items():
        with warpfit.behave_as("a100"):
            row = _speed_row(label, BackwardWorkload(case, "cuda"), ["FA2"])
        yield row


def _options() -> Iterator[Row]:
    plain = BackwardWorkload(SHAPES["8k full"], "cuda")
    for label, changes in {**VARIANTS, "deterministic": {"deterministic": True}}.items():
        case, deterministic = _read({**dataclasses.asdict(plain.case), **changes})
        yield _variant_row(label, BackwardWorkload(case, "cuda", deterministic=deterministic), plain)


def _variant_row(label: str, variant: BackwardWorkload, plain: BackwardWorkload) -> Row:
    workloads = {"warpfit": variant, "plain": plain}
    contenders = {name: workload.warpfit for name, workload in workloads.items()}
    timings = time_in_turns(contenders, lambda name, gradients: workloads[name].check(gradients))
    return row_of(label, variant.main_kernel, timings, lambda name, t: workloads[name].useful_flop() / t.seconds / 1e12)


def _own_suite(flags: Flags) -> Suite:
    case, deterministic = _read(flags)
    on_gpu = torch.cuda.is_available() and case.dtype != "fp32"
    device, yardsticks = "cuda" if on_gpu else "cpu", yardsticks_for(case, on_gpu=on_gpu)
    label = f"{case.batch} x {case.heads} x {case.length} x {case.head_dim}"
    return Suite(
        "own",
        f"Backward on the {'GPU' if on_gpu else 'CPU'}, {case.dtype}, useful work",
        "TFLOP/s" if on_gpu else "GFLOP/s",
        ["warpfit", *yardsticks],
        lambda: [_speed_row(label, BackwardWorkload(case, device, deterministic=deterministic), yardsticks, device)],
        needs_gpu=on_gpu,
    )


OPERATION = Operation(
    name="attention-backward",
    summary="warpfit.attention_backward",
    flags={**FLAGS, "--deterministic": {"action": "store_true", "help": "give the same bits on every run"}},
    call=_call,
    common_calls=_common_calls,
    self_test=_self_test,
    suites=[
        Suite("backward", "Backward, bf16", "TFLOP/s", ["warpfit", "cuDNN"], _backward, has_mean=True),
        Suite(
            "portable", "Backward, bf16, behaving as an A100", "TFLOP/s", ["warpfit", "FA2"], _portable, has_mean=True
        ),
        Suite(
            "options", "Backward options at 2 x 16 x 8192 x 128, useful work", "TFLOP/s", ["warpfit", "plain"], _options
        ),
    ],
    own_suite=_own_suite,
)
