"""Runs one suite on the CPU path, on emulated GPUs and on a real one.

A test that takes `target` runs on each main target, or on those that its `targets` marker names. One that also takes
`inputs` runs in each type. Select with `-m gpu`, `-m emulated` or `-k emulated-t4`.
"""

import os
import shlex

import pytest
import torch

from support import targets
from support.inputs import TYPE_NAMES, Inputs
from support.views import require_gpu_memory
from warpfit._cli import main

# Each pair costs a compilation on each GPU, so the two types also stand for the two usual head sizes.
HEAD_SIZES = {torch.float16: 64, torch.bfloat16: 128, torch.float32: 64}


def pytest_configure(config):
    for marker in (
        "gpu: needs a real GPU",
        "emulated: runs on an emulated GPU",
        "sanitize: a few seconds' worth that reaches every kernel and edge, for compute-sanitizer",
        "targets(*names): the targets to run on, instead of the main ones",
    ):
        config.addinivalue_line("markers", marker)
    os.environ["WARPFIT_TUNING"] = "off"  # The developer's own records would change the plans.
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_generate_tests(metafunc):
    own = (marker.args[0] for marker in metafunc.definition.iter_markers("parametrize"))
    if "target" not in metafunc.fixturenames or any("target" in names for names in own):
        return
    marker = metafunc.definition.get_closest_marker("targets")
    chosen = targets.select(*(marker.args if marker else ()))
    if "inputs" in metafunc.fixturenames:
        pairs = [
            targets.parameter(target, dtype, label=TYPE_NAMES[dtype])
            for target in chosen
            for dtype in HEAD_SIZES
            if dtype != torch.float32 or target.kind == "cpu"
        ]
        metafunc.parametrize(("target", "inputs"), pairs, indirect=True)
    else:
        metafunc.parametrize("target", [targets.parameter(target) for target in chosen], indirect=True)


def pytest_collection_modifyitems(items):
    """Keeps a target's tests together, so that parallel workers seldom compile the same kernel at once."""

    def position(item):
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        return targets.TARGETS.index(target) if target in targets.TARGETS else -1

    items.sort(key=position)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def target(request, monkeypatch):
    with request.param.entered() as entered:
        yield entered
        monkeypatch.undo()  # Any later, and it would put the target's pin back for the tests that follow.


@pytest.fixture
def inputs(request, target):
    return Inputs(target, request.param, HEAD_SIZES[request.param])


@pytest.fixture
def command(capsys):
    """Runs a `warpfit` command in this process, checks its exit status, and returns what it printed."""

    def run(line, status=0):
        try:
            actual = main(shlex.split(line))
        except SystemExit as stop:
            actual = stop.code
        printed = capsys.readouterr()
        assert actual == status, printed
        return printed

    return run


@pytest.fixture
def vast_memory(target, tmp_path):
    """More than 2^31 float16 elements, which on the host cost nothing until they are touched."""
    size = 2**31 + 2**27
    if target.kind == "gpu":
        require_gpu_memory(2 * size)
        memory = torch.empty(size, dtype=torch.float16, device=target.device)
    else:
        memory = torch.from_file(str(tmp_path / "sparse"), shared=True, size=size, dtype=torch.float16)
    yield memory
    memory.set_()
    torch.cuda.empty_cache()
    (tmp_path / "sparse").unlink(missing_ok=True)
