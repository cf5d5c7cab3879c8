"""The C++ library. Private: nothing here is promised to last.

Bad arguments raise ValueError (TypeError where a value has the wrong Python type), a lack of memory raises MemoryError,
and a missing or failing driver or compiler raises RuntimeError. Every call that may take time releases the GIL.
Importing opens neither the driver nor NVRTC.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypedDict

from torch import Tensor, dtype

# (address, type, device, shape, strides). The type is a value of _tensors.TYPE_CODES. The device is a
# CUDA index, or -1 for the CPU. Shape and strides are tuples (torch.Size is one), and strides count elements. Only
# `run` reads the memory; elsewhere the address matters for its alignment alone, and may be 0.
View: TypeAlias = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]

Operation: TypeAlias = str
# What the operation's function in python/binding/ reads, in that order. An enumerator is its number.
Arguments: TypeAlias = tuple[Tensor | View | int | float | None, ...]

class DeviceInfo(TypedDict):
    name: str
    capability: int  # 86 for sm_86.
    features: list[str]  # Of async_copy, wide_mma, bfloat16, fp8_mma, tensor_copy and warpgroup_mma.
    sm_count: int
    shared_bytes_per_block: int
    shared_bytes_per_sm: int
    reserved_shared_bytes: int
    threads_per_block: int
    threads_per_sm: int
    registers_per_sm: int
    max_blocks: int
    l2_bytes: int

class Launch(TypedDict):
    """On the CPU there is one, with only a name: its config is empty and its numbers are 0."""

    name: str
    config: str
    shared_bytes: int
    threads: int
    blocks: int
    blocks_per_sm: int

class Refusal(TypedDict):
    name: str
    reason: str

class Explanation(TypedDict):
    problem: str  # One line.
    device: DeviceInfo | None  # None for the CPU.
    kernels: list[Launch]
    passed_over: list[Refusal]
    workspace_bytes: int
    tuning: str | None  # What became of the problem's tuning record, if it has one.
    text: str  # All of it, laid out for a person.

class Compilation(TypedDict):
    name: str
    target: str  # "sm_90a", or "compute_90" where the GPU is newer than NVRTC.
    source: str  # The few generated lines around the kernel.
    image: bytes  # The cubin, or the PTX for a compute_ target.
    log: str  # With ptxas's registers, spills and warnings, for a cubin.
    seconds: float

class CachedKernel(TypedDict):
    name: str
    target: str
    path: str
    compiled: bool  # False if the cache had it already.

class LibraryStatus(TypedDict):
    """Either a version, such as "13.0", and a path, or the reason why the library cannot be used."""

    version: str | None
    path: str | None
    error: str | None

class CacheStatus(TypedDict):
    folder: str | None  # None if the user has no cache folder.
    kernels: int
    bytes: int
    limit_bytes: int
    error: str | None  # Why kernels cannot be stored there.

class Candidate(TypedDict):
    choice: str  # A pin's text; empty for the untuned plan.
    fingerprint: str

class Candidates(TypedDict):
    problem: str
    gpu: str
    candidates: list[Candidate]  # The untuned plan is the first.

class TuningRecord(TypedDict):
    problem: str
    gpu: str
    choice: str
    plans: str
    time: str

class TuningStatus(TypedDict):
    path: str | None  # None if tuning is off, or the user has no folder for settings.
    records: int
    damage: list[str]

def run(
    operation: Operation, arguments: Arguments, stream: int, workspace: Tensor | View | None, cpu_threads: int, /
) -> int:
    """Enqueue the operation on `stream`, or compute it on `cpu_threads` threads (0: all cores), and return 0.

    If it needs more workspace than it was given, do nothing and return the bytes that it needs. The workspace is a
    one-dimensional view without gaps, of any type, on the tensors' device.
    """

def call(operation: Operation, arguments: Arguments, allocate_workspace: Callable[[Tensor, int], Tensor], /) -> Tensor:
    """`run` on PyTorch's current stream or threads, making the output that is given as `...`, and return that.

    The first argument must be a tensor. `allocate_workspace` gets it and a number of bytes, if a workspace is needed.
    """

def prepare(operation: Operation, arguments: Arguments, stream: int, /) -> None:
    """Compile and load the kernels that `run` would launch."""

def explain(operation: Operation, arguments: Arguments, gpu: str | DeviceInfo | None, /) -> Explanation:
    """Plan for a profile or a made-up device, or with None for the tensors' own device under the current profile.

    Given a `gpu`, this ignores the views' devices and needs neither a driver nor NVRTC.
    """

def precompile(operation: Operation, arguments: Arguments, gpu: str, /) -> list[CachedKernel]:
    """Put the plan's kernels for a profile in the disk cache. Needs NVRTC but no GPU; ignores the views' devices."""

def compile(operation: Operation, arguments: Arguments, gpu: str | DeviceInfo, /) -> list[Compilation]:
    """Compile the plan's kernels for a profile afresh, bypassing the caches. Needs NVRTC but no GPU."""

def check() -> None:
    """Raise, as RuntimeError, a fault that a kernel has reported on any device. Waits for default streams only."""

def candidates(operation: Operation, arguments: Arguments, gpu: str | DeviceInfo | None, /) -> Candidates:
    """The plans that tuning tries. `gpu` is as for `explain`, but the tensors' own device must be a GPU."""

def try_choice(choice: str | None, /) -> None:
    """Hold this thread's calls to a candidate, in place of WARPFIT_KERNEL and any record, or with None release them."""

def tuning_status() -> TuningStatus:
    """The tuning file as it is on disk now."""

def tuning_text_with(path: str, record: TuningRecord, /) -> bytes:
    """The file's text with the record in place of any for its problem and GPU. One with no choice only removes those.

    ValueError if the file cannot be read, or is not in a format that this release knows.
    """

def reload_tuning() -> None:
    """Have later calls take their records from the tuning file as it is now."""

def profiles() -> dict[str, DeviceInfo]:
    """Every profile, by its canonical name, such as "rtx4090"."""

def find_profile(name: str, /) -> str:
    """The canonical name for a spelling such as "RTX 4090", "sm_86" or "8.6". ValueError lists the known ones."""

def current_profile() -> str | None:
    """The canonical name of the profile that this thread's calls behave as: its own, else WARPFIT_BEHAVE_AS."""

def set_profile(name: str | None, /) -> str | None:
    """Set this thread's own profile, or with None clear it. Return the one that it had, to be restored later."""

def device_count() -> int:
    """The number of the system's GPUs. RuntimeError says why there is no usable driver."""

def device_info(index: int, /) -> DeviceInfo:
    """A device as the driver describes it, whatever the profile. RuntimeError if it is older than Turing."""

def driver_status() -> LibraryStatus: ...
def nvrtc_status() -> LibraryStatus: ...
def cache_status() -> CacheStatus: ...
def set_nvrtc_finder(finder: Callable[[], Sequence[str]], /) -> None:
    """Give a function that lists paths at which NVRTC may be, best first.

    It is called at most once, when NVRTC is first needed, and only if WARPFIT_NVRTC is unset and the process has not
    loaded a suitable NVRTC. If it raises, it counts as having found nothing.
    """

def accept_tensors(tensor_type: type, /) -> bool:
    """Take objects of this type wherever a View goes. False if it lacks DLPack's C exchange table."""

def use_pytorch(
    empty: Callable[[Tensor, tuple[int, ...], dtype], Tensor],
    empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], dtype], Tensor] | None,
    types: tuple[dtype, ...],
    current_gpu: Callable[[], int] | None,
    current_stream: Callable[[int], int] | None,
    cpu_threads: Callable[[], int],
    /,
) -> None:
    """Give `call` what it needs of PyTorch. The types are in the order of their codes; a CPU build gives None."""

def attach_platform(path: str, /) -> list[int]:
    """Use a library that exports the driver's and NVRTC's entry points, beside the system's own.

    Return the indices of its devices, which start at 64. Attaching the same path again returns the same indices.
    """

def allocate_peer_memory(device: int, size: int, /) -> tuple[int, bytes]:
    """Return the address of `size` bytes of zeros, and a handle by which other processes of the host can map them."""

def free_peer_memory(device: int, address: int, /) -> None: ...
def map_peer_memory(device: int, handle: bytes, /) -> int:
    """Return the address at which the device's kernels reach another process's memory. RuntimeError if they cannot."""

def unmap_peer_memory(device: int, address: int, /) -> None: ...
