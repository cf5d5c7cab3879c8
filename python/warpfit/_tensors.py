"""How a PyTorch tensor reaches the library, and how outputs are made for it.

Operations call its functions through this module, so that tests can present tensors as an emulated GPU's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from warpfit import _native

#: Data pointer, type code, CUDA device index or -1 for the CPU, shape, strides.
View = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]

#: The values of warpfit::DataType.
TYPE_CODES = {
    torch.float16: 0,
    torch.bfloat16: 1,
    torch.float32: 2,
    torch.bool: 3,
    torch.int32: 4,
    torch.float8_e4m3fn: 5,
    torch.int8: 6,
    torch.int16: 7,
}


def view(tensor: torch.Tensor) -> View:
    return tensor.data_ptr(), TYPE_CODES[tensor.dtype], tensor.get_device(), tensor.shape, tensor.stride()


#: Whether the library takes a tensor in place of its view, which is quicker. It does from PyTorch 2.11 on.
passed_as_they_are = _native.accept_tensors(torch.Tensor)


def with_views(arguments: "_native.Arguments", view: Callable[[torch.Tensor], View]) -> "_native.Arguments":
    """Replaces each tensor by its view."""
    return tuple([x if x is None or not isinstance(x, torch.Tensor) else view(x) for x in arguments])


#: What compiled code allocates with. It goes around the dispatcher, and so takes half the time of `new_empty`.
_empty_on_current_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def empty(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A contiguous tensor on the device of `like`, which may be fake. `shape` must not be a torch.Size."""
    if type(like) is torch.Tensor and _empty_on_current_gpu:
        device = like.get_device()
        if device >= 0 and device == torch._C._cuda_getDevice():
            made: torch.Tensor = _empty_on_current_gpu(shape, _contiguous_strides(shape), dtype)
            return made
    return like.new_empty(shape, dtype=dtype)


@functools.lru_cache(maxsize=1024)
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(strides[::-1])


def stream(tensor: torch.Tensor) -> int:
    """The current stream of the tensor's device, without the cost of making a `torch.cuda.Stream`."""
    device = tensor.get_device()
    return 0 if device < 0 else torch._C._cuda_getCurrentRawStream(device)


_native.use_pytorch(
    empty,
    _empty_on_current_gpu,
    tuple(TYPE_CODES),
    getattr(torch._C, "_cuda_getDevice", None),
    getattr(torch._C, "_cuda_getCurrentRawStream", None),
    torch.get_num_threads,
)
