"""Presents CPU tensors to warpfit as the tensors of an emulated GPU.

with emulated("t4") as gpu:
    out = warpfit.attention(q, k, v)
assert gpu.launches[0].target == "sm_75"
"""

import contextlib
import ctypes
import dataclasses
import functools
import threading
import weakref

from emulator import library
from warpfit import _native, _tensors

_Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_char_p, *[ctypes.c_int] * 3)
_PLAIN = _plain_view, _plain_stream, _ = _tensors.view, _tensors.stream, _tensors.passed_as_they_are
_thread = threading.local()


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: str
    device: str  # The name of the GPU that it ran on.
    target: str  # Of its binary, such as "sm_90a" or "compute_75".
    threads: int
    blocks: int
    shared_bytes: int


class EmulatedGpu:
    def __init__(self, name):
        self.name = name
        self.index = _device_indices()[library.GPUS.index(name)]  # As warpfit numbers devices.
        self.stream = 0  # The handle that calls are given.
        self.launches = []
        self.observer = _Observer(self._record)
        self._extents = {}

    def _record(self, kernel, device, target, *sizes):
        self.launches.append(Launch(kernel.decode(), library.GPUS[device], target.decode(), *sizes))

    def admit(self, tensor):
        """Registers the tensor's memory until it is freed, so that a stale extent cannot hide a stray access."""
        key = tensor.data_ptr(), library.span_bytes(tensor)
        if key not in self._extents or not self._extents[key].alive:
            self._extents[key] = weakref.finalize(tensor.untyped_storage(), library.register(tensor, self.name))

    def forget_memory(self):
        for forget in self._extents.values():
            forget()


@functools.cache
def _device_indices():
    library.load()
    return _native.attach_platform(str(library.PATH))


def _view(tensor):
    address, type_code, device, shape, strides = _plain_view(tensor)
    gpu = getattr(_thread, "gpu", None)
    if gpu is not None and tensor.is_cpu:
        gpu.admit(tensor)
        device = gpu.index
    return address, type_code, device, shape, strides


def _stream(tensor):
    gpu = getattr(_thread, "gpu", None)
    return gpu.stream if gpu is not None and tensor.is_cpu else _plain_stream(tensor)


def _select(gpu):
    _thread.gpu = gpu
    library.load().warpfit_emulator_observe_launches(gpu and gpu.observer)


_users = 0
_users_lock = threading.Lock()


def _count_users(change):
    """Keeps the replacements in place for as long as any thread needs them."""
    global _users
    with _users_lock:
        _users += change
        _tensors.view, _tensors.stream, _tensors.passed_as_they_are = (_view, _stream, False) if _users else _PLAIN


@contextlib.contextmanager
def emulated(name):
    """Sends this thread's calls on CPU tensors to the emulated GPU `name`, and yields its EmulatedGpu."""
    gpu, outer = EmulatedGpu(name), getattr(_thread, "gpu", None)
    _count_users(+1)
    _select(gpu)
    try:
        yield gpu
    finally:
        _select(outer)
        _count_users(-1)
        gpu.forget_memory()
