"""Real NVRTC compiles the main plans for every architecture, and ptxas has no complaint. No GPU is needed."""

import ast
import re
from pathlib import Path

import pytest

from support import process
from warpfit import _native
from warpfit._cli.operations import all_operations
from warpfit._explain import intercept

TARGETS = {
    "t4": "sm_75",
    "a100": "sm_80",
    "a6000": "sm_86",
    "rtx4090": "sm_89",
    "h100": "sm_90a",
    "b200": "sm_100",
    "rtx5090": "sm_120",
}
BLACKWELL = ("b200", "rtx5090")
FLOAT16, BFLOAT16, FLOAT32, BOOL = range(4)
INT8_FP16, INT8_FP8 = 1, 2


def view(dtype, *shape):
    strides = [1]
    for extent in shape[:0:-1]:
        strides.insert(0, strides[0] * extent)
    return (0, dtype, 0, shape, tuple(strides))


def attention(dtype, head_size, *, softcap=None, alibi=False, mask=None, precision=0):
    length = 65536 if precision else 4096  # Long enough for the planner to want 8 bits.
    q = view(dtype, 2, length, 16, head_size)
    slopes = view(FLOAT32, 16) if alibi else None
    mask = None if mask is None else view(mask, 2, 1, length, length)
    return (
        q,
        q,
        q,
        q,
        None,
        0,
        1,
        None,
        None,
        None,
        softcap,
        slopes,
        None,
        mask,
        False,
        0.0,
        None,
        precision,
        None,
        None,
        None,
    )


# Tuned plans must not spill. The others must compile, and on Hopper keep wgmma asynchronous.
TUNED = {
    "fp16-64": attention(FLOAT16, 64),
    "bf16-128": attention(BFLOAT16, 128),
    "fp16-256": attention(FLOAT16, 256),
}
TUNED_ON_HOPPER = {
    **{f"bf16-{size}": attention(BFLOAT16, size) for size in (32, 96, 160, 192)},
    "softcap": attention(BFLOAT16, 128, softcap=30.0),
    "padding": attention(BFLOAT16, 128, mask=BOOL),
}
GENERAL = {
    "every-option": attention(FLOAT16, 128, softcap=30.0, alibi=True, mask=FLOAT32),
    "unaligned-511": attention(BFLOAT16, 511),
}
PLANS = TUNED | TUNED_ON_HOPPER | GENERAL
CASES = [(gpu, plan) for gpu in TARGETS for plan in TUNED | GENERAL] + [("h100", plan) for plan in TUNED_ON_HOPPER]
QUANTIZED = {
    "h100-fp8-64": ("h100", attention(BFLOAT16, 64, precision=INT8_FP8)),
    "h100-fp8-128": ("h100", attention(BFLOAT16, 128, precision=INT8_FP8)),
    "h100-fp16-128": ("h100", attention(BFLOAT16, 128, precision=INT8_FP16)),
    "rtx4090-fp8-128": ("rtx4090", attention(BFLOAT16, 128, precision=INT8_FP8)),
    "t4-fp16-64": ("t4", attention(FLOAT16, 64, precision=INT8_FP16)),
}


def require_recent_nvrtc(reason):
    if tuple(map(int, _native.nvrtc_status()["version"].split("."))) < (12, 8):
        pytest.skip(reason)


def assert_clean(kernel, *, may_spill):
    require_recent_nvrtc("the kernel compiles, and its code is held to a standard only from NVRTC 12.8")
    log = f"{kernel['source']}\n{kernel['log']}"
    assert kernel["image"].startswith(b"\x7fELF")
    assert "are serialized" not in log, f"wgmma is serialised in\n{log}"
    assert "C7508" not in log, f"setmaxnreg is ignored in\n{log}"
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
    assert spills, f"ptxas gave no report for\n{log}"
    assert may_spill or set(spills) == {"0"}, f"registers spill in\n{log}"


@pytest.mark.parametrize(("gpu", "plan"), CASES)
def test_a_plan_compiles_cleanly(gpu, plan):
    status = _native.nvrtc_status()
    if status["error"]:
        pytest.skip(status["error"])
    if gpu in BLACKWELL:
        require_recent_nvrtc("Blackwell's targets need NVRTC 12.8")
    kernels = _native.compile("attention", PLANS[plan], gpu)
    assert kernels
    for kernel in kernels:
        assert kernel["target"] == TARGETS[gpu]
        assert_clean(kernel, may_spill=plan in GENERAL)


@pytest.mark.parametrize("plan", QUANTIZED)
def test_an_8_bit_plan_compiles_cleanly(plan):
    if error := _native.nvrtc_status()["error"]:
        pytest.skip(error)
    gpu, call = QUANTIZED[plan]
    kernels = _native.compile("attention", call, gpu)
    assert any("int8" in kernel["name"] for kernel in kernels)
    for kernel in kernels:
        assert_clean(kernel, may_spill=False)
        assert "C7517" not in kernel["log"], f"ptxas adds a wait for wgmma in {kernel['name']}"


@pytest.mark.parametrize("gpu", BLACKWELL)
@pytest.mark.parametrize("operation", all_operations(), ids=lambda operation: operation.name)
def test_every_operation_compiles_for_the_targets_that_no_card_imitates(operation, gpu):
    if error := _native.nvrtc_status()["error"]:
        pytest.skip(error)
    require_recent_nvrtc("Blackwell's targets need NVRTC 12.8")
    call = operation.call({"precision": "int8_fp8", "length": 30000} if operation.name == "attention" else {})
    kernels = _native.compile(*intercept(call.function, call.args, call.options)[:2], gpu)
    assert {kernel["target"] for kernel in kernels} == {TARGETS[gpu]}
    for kernel in kernels:
        assert_clean(kernel, may_spill=True)


def old_nvrtc(version):
    found = list((Path(__file__).parents[1] / "build").glob(f"nvrtc-{version}.*/**/libnvrtc.so.12"))
    if not found:
        pytest.skip(f"needs the NVRTC {version} that `make test` installs")
    return str(found[0])


@pytest.mark.parametrize("gpu", TARGETS)
def test_the_oldest_nvrtc_serves_every_gpu_but_is_not_trusted_with_wgmma(gpu):
    code = f"""
assert _native.nvrtc_status()["version"] == "12.1", _native.nvrtc_status()
import locale
encoding = locale.nl_langinfo(locale.CODESET)
plans = {[PLANS["bf16-128"], PLANS["every-option"]]}
print([kernel for plan in plans for kernel in _native.compile("attention", plan, {gpu!r})])
assert locale.nl_langinfo(locale.CODESET) == encoding
"""
    printed, warnings = process.run(code, WARPFIT_NVRTC=old_nvrtc("12.1"))
    assert warnings.count("name NVRTC 12.4 or newer") == (gpu == "h100")
    kernels = [kernel for kernel in ast.literal_eval(printed) if kernel["name"] != "attention_join"]
    assert len(kernels) == 3
    for kernel in kernels:
        assert "hopper" not in kernel["name"]
        if gpu in BLACKWELL:
            assert kernel["target"] == "compute_90"
            assert re.search(rb"^\.target sm_90$", kernel["image"], re.MULTILINE)
            assert b"wgmma" not in kernel["image"]
        else:
            assert kernel["target"] == TARGETS[gpu].removesuffix("a")
            assert_clean(kernel, may_spill=True)


_COMPILE_PROBLEMS = """
from warpfit import _native
from warpfit._cli.operations import all_operations
from warpfit._explain import intercept

operations, kernels = {{operation.name: operation for operation in all_operations()}}, []
for gpu, name, flags in {}:
    call = operations[name].call(flags)
    kernels += _native.compile(*intercept(call.function, call.args, call.options), gpu)
print(kernels)
"""


def compile_with(version, problems):
    """Old releases refuse some C++, crash on some, and serialise wgmma where later ones do not."""
    kernels = ast.literal_eval(process.run(_COMPILE_PROBLEMS.format(problems), WARPFIT_NVRTC=old_nvrtc(version))[0])
    for kernel in kernels:
        assert_clean(kernel, may_spill=True)
    return {kernel["name"] for kernel in kernels}


def test_the_oldest_nvrtc_compiles_the_other_operations():
    problems = [
        ("h100", "attention", {"precision": "int8_fp8", "length": 32768, "head_dim": 64}),
        ("h100", "attention-backward", {"head_dim": 64}),
        ("h100", "attention-with-cache", {"page_size": 16}),
        *(("h100", "aqlm", {"rows": rows}) for rows in (1, 16)),
        *(("h100", "aqlm", {"scheme": (1, 16), "rows": rows}) for rows in (64, 2048)),
        ("t4", "attention-varlen", {"head_dim": 32}),
        ("rtx4090", "attention-with-cache", {"head_dim": 64, "fp8": True, "rotary": True}),
        ("rtx4090", "gemm", {"dtype": "fp8", "m": 16}),
    ]
    assert {"attention_backward_portable", "aqlm_gather", "gemm_portable"} <= compile_with("12.1", problems)


def test_the_oldest_nvrtc_for_wgmma_compiles_the_hopper_family():
    problems = [
        ("h100", "attention", {"precision": "int8_fp8", "length": 32768, "head_dim": 64}),
        ("h100", "attention", {"precision": "int8_fp16", "length": 32768}),
        ("h100", "attention-backward", {"batch": 8, "length": 1024, "causal": True}),
        ("h100", "attention-with-cache", {"length": 512, "page_size": 16}),
        ("h100", "aqlm", {"rows": 64}),
        ("h100", "aqlm", {"scheme": (1, 16), "rows": 2048}),
        ("h100", "gemm", {"m": 4096, "n": 12288, "k": 6144}),
    ]
    wanted = {"attention_forward_int8_fp16_hopper", "attention_cache_hopper", "aqlm_wgmma", "aqlm_gemm"}
    assert wanted <= compile_with("12.4", problems)
