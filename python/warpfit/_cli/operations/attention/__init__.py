"""Attention on the command line."""

import itertools
from collections.abc import Iterator

from warpfit._cli.operations import Call, Operation
from warpfit._cli.operations.attention import eight_bit
from warpfit._cli.operations.attention.case import FLAGS, Case, Workload
from warpfit._cli.operations.attention.suites import SUITES, own_suite

_OTHER_SIZES = [
    {"batch": 1, "heads": heads, "kv_heads": heads, "length": length, "kv_length": kv_length}
    for heads, length, kv_length in ((1, 1, 8192), (1, 1, 64), (16, 192, 8192), (16, 8192, 64))
]


def _common_calls() -> Iterator[Call]:
    for dtype, head_dim, mask in itertools.product(("fp16", "bf16"), (64, 128), (None, "square")):
        yield from OPERATION.calls_of_any_size({"head_dim": head_dim, "dtype": dtype, "mask": mask})


def _self_test(device: str) -> list[str]:
    cases = [
        Case(2, 4, 300, 64, kv_heads=2, dtype="fp32" if device == "cpu" else "fp16", causal=True),
        Case(2, 2, 77, 36, kv_length=200, dtype="bf16", mask="padding"),
    ]
    kernels = set()
    for case in cases:
        workload = Workload(case, device)
        workload.check(workload.warpfit())
        kernels.add(workload.kernel)
    return sorted(kernels)


OPERATION = Operation(
    name="attention",
    summary="warpfit.attention",
    flags={
        **FLAGS,
        "--precision": {
            "choices": ["exact", "int8_fp16", "int8_fp8"],
            "help": "the most loss allowed (default: exact)",
        },
    },
    call=lambda flags: Case(**flags).call(),
    common_calls=_common_calls,
    self_test=_self_test,
    suites=[*SUITES, *eight_bit.SUITES],
    own_suite=own_suite,
    other_sizes=_OTHER_SIZES,
)
