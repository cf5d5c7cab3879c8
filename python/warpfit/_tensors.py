"""How a PyTorch tensor reaches the library.

Operations call its functions through this module, so that tests can present tensors as an emulated GPU's.
"""

from collections.abc import Callable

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


def stream(tensor: torch.Tensor) -> int:
    """The current stream of the tensor's device, without the cost of making a `torch.cuda.Stream`."""
    device = tensor.get_device()
    return 0 if device < 0 else torch._C._cuda_getCurrentRawStream(device)
