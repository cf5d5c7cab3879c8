"""The `warpfit` command, and what importing the package does."""

import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import warpfit
from warpfit import _native
from warpfit._cli import explain
from warpfit._cli.operations import all_operations
from warpfit._cli.operations.attention.case import Case, Workload
from warpfit._cli.timing import time_in_turns

SMALL = "--heads 2 --length 96 --head-dim 32"


def python(*args, **environment):
    child = subprocess.run([sys.executable, *args], env={**os.environ, **environment}, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    return child


def test_importing_is_silent_and_loads_nothing_heavy(tmp_path):
    script = """
import subprocess, sys, torch, warnings
before = set(sys.modules)
subprocess.Popen = None
warnings.simplefilter("error")
import warpfit
warpfit.attention(*[torch.ones(1, 1, 1, 8)] * 3)
assert not torch.cuda.is_initialized()
assert not {"torch._dynamo", "cuda.pathfinder", "matplotlib"} & (set(sys.modules) - before)
"""
    child = python("-c", script, WARPFIT_CACHE_DIR=str(tmp_path / "cache"))
    assert child.stdout == child.stderr == ""
    assert not list(tmp_path.iterdir())


def test_python_and_cmake_give_one_version(command):
    cmake = (Path(__file__).parents[1] / "CMakeLists.txt").read_text()
    version = re.search(r"project\(warpfit VERSION (\S+)", cmake)[1]
    assert command("--version").out == f"warpfit {version}\n"


@pytest.mark.parametrize("name", ["", "doctor", "explain", "explain attention", "precompile", "bench attention"])
def test_help_has_examples(command, name):
    assert "examples:\n  warpfit " in command(f"{name} --help").out


@pytest.mark.parametrize("example", explain.EXAMPLES)
def test_the_examples_of_explain_run(command, example):
    assert "attention_forward" in command(example.removeprefix("warpfit ")).out


@pytest.mark.parametrize(("gpu", "kernel", "kib"), [("h100", "hopper", 227), ("'RTX 2080 Ti'", "portable", 64)])
def test_explain_gives_the_launches_as_json(command, gpu, kernel, kib):
    plan = json.loads(command(f"explain attention --gpu {gpu} --mask padding --json").out)
    assert [launch["name"] for launch in plan["kernels"][:2]] == [
        "attention_mask_summary",
        f"attention_forward_{kernel}",
    ]
    launch = plan["kernels"][1]
    assert 0 < launch["shared_bytes"] <= kib * 1024
    assert launch["threads"] % 32 == 0
    assert min(launch["grid"]) >= 1


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("explain softmax", 2, "attention"),
        ("explain attention --length -3", 2, "not a whole number"),
        ("explain attention --window 4 left", 2, "neither a number of keys nor 'none'"),
        ("explain attention --gpu voodoo", 1, "rtx4090"),
        ("explain attention --gpu t4 --heads 12 --kv-heads 5", 1, "multiple"),
        ("explain attention --gpu t4 --head-dim 513", 1, "512"),
        ("precompile", 1, "--gpu"),
        ("bench attention sideways", 1, "forward, portable"),
        ("bench attention cpu --length 8", 1, "not both"),
        ("bench attention cpu --plot missing/speed.png", 1, "folder that exists"),
        ("bench attention --heads 12 --kv-heads 5 --length 8 --json", 1, "multiple"),
    ],
)
def test_bad_arguments_get_a_message(command, line, status, message):
    assert message in command(line, status).err


def test_doctor_without_a_gpu_says_why_and_tests_the_cpu():
    report = json.loads(python("-m", "warpfit", "doctor", "--json", CUDA_VISIBLE_DEVICES="").stdout)
    assert report["no_gpu"]
    (cpu,) = report["devices"]
    assert {test["error"] for test in cpu["self_tests"]} == {None}
    assert {"attention", "attention-with-cache"} <= {test["operation"] for test in cpu["self_tests"]}


def test_doctor_tests_every_device(command):
    assert command("doctor").out.count("self-test of attention passed") == 1 + torch.cuda.device_count()


def test_doctor_reports_a_wrong_result(command, monkeypatch):
    run = Workload.warpfit
    monkeypatch.setattr(Workload, "warpfit", lambda self: run(self) * 1.1)
    assert "self-test of attention FAILED: wrong result" in command("doctor", status=1).out


def test_precompile_fills_the_cache_once(tmp_path):
    if reason := _native.nvrtc_status()["error"]:
        pytest.skip(reason)
    line = ["-m", "warpfit", "precompile", "attention", "--gpu", "t4", "--gpu", "rtx2080ti", "--head-dim", "32"]
    first, second = (python(*line, WARPFIT_CACHE_DIR=str(tmp_path)).stdout for _ in range(2))
    assert re.findall(r"^(\w+) +sm_75", first, re.MULTILINE) == ["compiled"] * 2  # The forward kernel and the join.
    assert re.findall(r"^(\w+) +sm_75", second, re.MULTILINE) == ["present"] * 2


@pytest.mark.parametrize("gpu", ["a100", "h100", "h20"])
@pytest.mark.parametrize(
    ("name", "flags", "drawn"),
    [
        ("attention", {"head_dim": 64}, "length"),
        ("attention", {"head_dim": 96, "causal": True, "mask": "padding"}, "length"),
        ("attention-with-cache", {"page_size": 16, "append": True}, "kv_length"),
    ],
)
def test_precompiling_one_problem_serves_all_its_batches_and_lengths(name, flags, drawn, gpu):
    def binaries(calls):
        plans = (warpfit.explain(call.function, *call.args, gpu=gpu, **call.options) for call in calls)
        return {(kernel.name, kernel.config) for plan in plans for kernel in plan.kernels}

    (operation,) = (each for each in all_operations() if each.name == name)
    rng = random.Random(0)
    sizes = [{"batch": rng.randint(1, 9), drawn: 16 * round(2 ** rng.uniform(1, 9))} for _ in range(100)]
    assert binaries(operation.call(flags | each) for each in sizes) <= binaries(operation.calls_of_any_size(flags))


def test_bench_gives_a_table_json_and_a_plot(command, tmp_path):
    printed = command(f"bench --json attention {SMALL} --dtype fp32 --causal --plot {tmp_path / 'speed.png'}")
    (suite,) = json.loads(printed.out)["suites"]
    (row,) = suite["rows"]
    assert row["ratios"]["PyTorch"] == row["values"]["warpfit"] / row["values"]["PyTorch"]
    assert row["kernel"] in printed.err
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags", ["--window 20 5 --softcap 3 --alibi --sinks --kv-length 50", "--batch 3 --mask additive --value-dim 16"]
)
def test_bench_checks_every_option_against_its_own_reference(command, flags):
    (suite,) = json.loads(command(f"bench attention {SMALL} --kv-heads 1 {flags} --json").out)["suites"]
    assert suite["rows"][0]["values"]["warpfit"] > 0


def test_bench_gives_no_figure_for_a_wrong_result(command, monkeypatch):
    monkeypatch.setattr(Workload, "warpfit", lambda self: warpfit.attention(*self.operands, causal=True))
    (suite,) = json.loads(command(f"bench attention {SMALL} --dtype fp32 --json", status=1).out)["suites"]
    (row,) = suite["rows"]
    assert list(row["values"]) == ["PyTorch"]
    assert "wrong result" in row["failures"]["warpfit"]


def test_useful_work_leaves_out_hidden_scores():
    per_score = 4 * 2 * 8
    assert Case(1, 2, 10, 8).useful_flop() == 100 * per_score
    assert Case(1, 2, 10, 8, causal=True).useful_flop() == 55 * per_score
    assert Case(1, 2, 10, 8, window=(1, 0)).useful_flop() == 19 * per_score
    assert Case(2, 2, 10, 8, mask="padding").useful_flop() == (100 + 60) * per_score


def test_a_failing_contender_does_not_stop_the_others():
    timings = time_in_turns({"broken": lambda: 1 / 0, "sound": lambda: time.sleep(0.002)}, device="cpu")
    assert timings["broken"].failure == "division by zero"
    assert timings["sound"].failure is None
    assert timings["sound"].seconds >= 0.002
