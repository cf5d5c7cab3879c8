"""Whatever befalls the disk cache, a call gives the right result. Each worker process checks its own."""

import os
import shutil
import signal
import stat

import pytest

from emulator import library
from support import process
from warpfit import _native


class Machine:
    """Starts workers that share one cache, on a real GPU or with the emulator in place of the driver and NVRTC."""

    def __init__(self, platform, folder):
        self.platform = platform
        self.cache = folder / "cache"
        self.environment = {"WARPFIT_CACHE_DIR": self.cache, "WARPFIT_LOG": 1}
        if platform == "gpu":
            self.environment["WARPFIT_NVRTC"] = _native.nvrtc_status()["path"]
            return
        library.load()
        (folder / "libcuda.so.1").symlink_to(library.PATH)
        # The emulator runs the host's compiler, which a worker's limit on file sizes is not meant for.
        (folder / "c++").write_text(f'#!/bin/sh\nulimit -S -f $(ulimit -H -f)\nexec {shutil.which("c++")} "$@"\n')
        (folder / "c++").chmod(0o755)
        for variable in ("LD_LIBRARY_PATH", "PATH"):
            self.environment[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
        self.environment["WARPFIT_NVRTC"] = library.PATH

    def start(self, hindrance="None", **environment):
        code = f"from cache_worker import *\nattend(_native, {self.platform!r}, lambda: {hindrance})"
        return process.start(code, **self.environment | environment)

    def attend(self, hindrance="None", **environment):
        """Returns the worker's log."""
        return process.finish(self.start(hindrance, **environment))[1]

    def kernels(self):
        return list(self.cache.glob("*.warpfit-kernel"))

    def partial_files(self):
        return list(self.cache.glob("*.warpfit-partial"))


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("emulated", "gpu")])
def machine(request, tmp_path):
    return Machine(request.param, tmp_path)


def test_eight_processes_fill_a_cold_cache_that_the_next_reads(machine):
    for worker in [machine.start() for _ in range(8)]:
        process.finish(worker)
    assert len(machine.kernels()) == 1
    assert not machine.partial_files()
    assert stat.S_IMODE(machine.cache.stat().st_mode) == 0o700

    log = machine.attend()
    assert "compiled" not in log
    assert log.count("from the cache") == 1
    assert log.count("  runs ") == 1, "two equal calls print one plan"


def test_a_damaged_or_truncated_file_is_replaced(machine):
    assert machine.attend().count("compiled") == 1
    (file,) = machine.kernels()
    whole = file.read_bytes()
    for broken in (whole[: len(whole) // 2], whole[:-500] + bytes([whole[-500] ^ 1]) + whole[-499:]):
        file.write_bytes(broken)
        assert "compiled" in machine.attend()
        assert "compiled" not in machine.attend()


def test_a_write_that_stops_short_leaves_no_kernel(machine):
    machine.attend()
    (file,) = machine.kernels()
    size = file.stat().st_size - 100
    file.unlink()

    assert "cannot store kernels" in machine.attend(f"limit_files({size}, fatal=False)")
    assert not machine.kernels() + machine.partial_files()

    killed = machine.start(f"limit_files({size}, fatal=True)")
    killed.communicate()
    assert killed.returncode == -signal.SIGXFSZ
    (partial,) = machine.partial_files()
    assert partial.stat().st_size == size
    assert not machine.kernels()

    os.utime(partial, (0, 0))
    assert "compiled" in machine.attend()
    assert machine.kernels() == [file]
    assert not machine.partial_files()


def test_a_read_only_folder_costs_only_time(machine):
    machine.cache.mkdir(0o500)
    assert "Permission denied" in machine.attend("obey_permissions()")
    assert not list(machine.cache.iterdir())


def test_the_cache_keeps_to_its_size_limit(machine):
    machine.cache.mkdir()
    old = machine.cache / "old.warpfit-kernel"
    old.write_bytes(bytes(2**20))
    os.utime(old, (0, 0))
    machine.attend(WARPFIT_CACHE_MIB=1)
    assert len(machine.kernels()) == 1
    assert not old.exists()


def test_a_precompiled_read_only_cache_needs_no_nvrtc(machine):
    def failure_without_nvrtc(**environment):
        worker = machine.start(WARPFIT_NVRTC=machine.cache / "absent", **environment)
        return worker.communicate()[1].splitlines()[-1]

    assert failure_without_nvrtc().startswith("RuntimeError: warpfit.attention: WARPFIT_NVRTC names no usable NVRTC")

    device = 0 if machine.platform == "gpu" else library.GPUS.index("a6000")
    precompile = f"""
from cache_worker import arguments
gpu = str(_native.device_info({device})["capability"])
print([kernel["compiled"] for _ in range(2) for kernel in _native.precompile("attention", arguments(), gpu)])
"""
    assert process.run(precompile, **machine.environment)[0].strip() == "[True, False]"
    machine.cache.chmod(0o500)
    assert "from the cache" in machine.attend("obey_permissions()", WARPFIT_NVRTC=machine.cache / "absent")
    assert "the cache lacks attention_forward_portable" in failure_without_nvrtc(
        WARPFIT_KERNEL="portable:block_keys=16"
    )


@pytest.mark.emulated
def test_a_plans_kernels_compile_at_the_same_time(tmp_path):
    machine, started = Machine("emulated", tmp_path), tmp_path / "started"
    (tmp_path / "c++").write_text(f"""#!/bin/sh
echo >> {started}
for wait in $(seq 300); do [ $(wc -l < {started}) -lt 2 ] && sleep 0.1; done
echo "$(wc -l < {started}) compilers have started" >&2
exit 1
""")
    with_mask = """
from cache_worker import arguments
try:
    _native.prepare("attention", (*arguments()[:-1], (0, 3, 0, (5, 5), (5, 1))), 0)
except RuntimeError as error:
    print(error)
"""
    error = process.run(with_mask, **machine.environment)[0]
    assert "could not compile attention_mask_summary" in error
    assert "2 compilers have started" in error
