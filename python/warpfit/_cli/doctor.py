"""Report on the driver, NVRTC, the cache and each GPU, and run a short self-test.

The report is meant to be pasted into a bug report. The exit status is 1 if a self-test fails.
"""

import argparse
import json
import os
import platform
from typing import Any

import torch

import warpfit
from warpfit import _native
from warpfit._cli.operations import all_operations

EXAMPLES = ["warpfit doctor", "warpfit doctor --json"]


def configure(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    report = _examine()
    print(json.dumps(report, indent=2) if arguments.json else _text(report))
    return 0 if report["ok"] else 1


def _examine() -> dict[str, Any]:
    count, no_gpu = _count_gpus()
    devices = [_examine_gpu(index) for index in range(count)]
    name = f"{platform.machine()}, {torch.get_num_threads()} threads"
    devices.append({"device": "cpu", "name": name, "limits": None, "self_tests": _self_tests("cpu")})
    return {
        "warpfit": warpfit.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "system": platform.platform(),
        "driver": _native.driver_status(),
        "nvrtc": _native.nvrtc_status(),
        "cache": _native.cache_status(),
        "tuning": _native.tuning_status(),
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith("WARPFIT_") or name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
        },
        "no_gpu": no_gpu,
        "devices": devices,
        "ok": all(test["error"] is None for device in devices for test in device["self_tests"]),
    }


def _count_gpus() -> tuple[int, str | None]:
    """The number of GPUs, and if it is 0, the reason."""
    try:
        count = _native.device_count()
    except RuntimeError as error:
        return 0, str(error)
    return count, None if count else "the driver lists none; see nvidia-smi and CUDA_VISIBLE_DEVICES"


def _examine_gpu(index: int) -> dict[str, Any]:
    device = f"cuda:{index}"
    try:
        limits = _native.device_info(index)
    except RuntimeError as error:
        tests = [{"operation": "all", "kernels": [], "error": str(error)}]
        return {"device": device, "name": "not usable", "limits": None, "self_tests": tests}
    return {"device": device, "name": limits["name"], "limits": limits, "self_tests": _self_tests(device)}


def _self_tests(device: str) -> list[dict[str, Any]]:
    tests = []
    for operation in all_operations():
        test: dict[str, Any] = {"operation": operation.name, "kernels": [], "error": None}
        try:
            if device != "cpu" and torch.version.cuda is None:
                raise RuntimeError("this PyTorch was built without CUDA; install a build that has it")
            test["kernels"] = list(operation.self_test(device))
        except Exception as error:  # Whatever went wrong belongs in the report.
            test["error"] = str(error) or type(error).__name__
        if test["kernels"] or test["error"]:
            tests.append(test)
    return tests


def _text(report: dict[str, Any]) -> str:
    lines = [
        ("warpfit", report["warpfit"]),
        ("Python", f"{report['python']} on {report['system']}"),
        ("PyTorch", report["torch"]),
        ("driver", _library_text(report["driver"])),
        ("NVRTC", _library_text(report["nvrtc"])),
        ("cache", _cache_text(report["cache"])),
        ("tuning", _tuning_text(report["tuning"])),
        *(("", damage) for damage in report["tuning"]["damage"]),
        *(("setting", f"{name}={value}") for name, value in report["environment"].items()),
    ]
    if report["no_gpu"]:
        lines.append(("GPU", f"none: {report['no_gpu']}"))
    for device in report["devices"]:
        lines.append((device["device"], device["name"]))
        if device["limits"]:
            lines += [("", line) for line in _limits_text(device["limits"])]
        for test in device["self_tests"]:
            outcome = f"FAILED: {test['error']}" if test["error"] else f"passed ({', '.join(test['kernels'])})"
            lines.append(("", f"self-test of {test['operation']} {outcome}"))
    return "\n".join(f"{label:9}{text}" for label, text in lines)


def _library_text(status: "_native.LibraryStatus") -> str:
    return f"not usable: {status['error']}" if status["error"] else f"{status['version']}, {status['path']}"


def _cache_text(cache: "_native.CacheStatus") -> str:
    usage = f"{cache['kernels']} kernels, {cache['bytes'] / 2**20:.1f} of {cache['limit_bytes'] / 2**20:.0f} MiB"
    return f"{cache['folder'] or 'no folder'}, {usage}" + (
        f"; not writable: {cache['error']}" if cache["error"] else ""
    )


def _tuning_text(tuning: "_native.TuningStatus") -> str:
    return f"{tuning['path']}, {tuning['records']} records" if tuning["path"] else "off"


def _limits_text(gpu: "_native.DeviceInfo") -> list[str]:
    return [
        f"sm_{gpu['capability']}, {gpu['sm_count']} SMs, {gpu['l2_bytes'] / 2**20:.0f} MiB of L2",
        f"a block: {gpu['shared_bytes_per_block'] // 1024} KiB shared, {gpu['threads_per_block']} threads; "
        f"an SM: {gpu['shared_bytes_per_sm'] // 1024} KiB shared, {gpu['threads_per_sm']} threads, "
        f"{gpu['registers_per_sm']} registers",
        f"features: {', '.join(gpu['features']) or 'those of Turing'}",
    ]
