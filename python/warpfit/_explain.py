"""`warpfit.explain`: the plan for a call, without running it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from warpfit import _native, _tensors
from warpfit._checks import wrong_type
from warpfit._operator import OPERATORS, NativeCall, as_results


@dataclass(frozen=True)
class Kernel:
    """One launch. On the CPU it has only a name, and its numbers are 0."""

    name: str
    config: str
    shared_bytes: int
    threads: int
    grid: tuple[int, int, int]


@dataclass(frozen=True)
class Refusal:
    """Why a faster kernel does not run."""

    name: str
    reason: str


@dataclass(frozen=True)
class Plan:
    """What a call would run. Print it, or read its fields, which may change from one release to the next."""

    problem: str
    device: "_native.DeviceInfo | None"
    kernels: list[Kernel]
    passed_over: list[Refusal]
    workspace_bytes: int
    text: str
    #: For a call of `warpfit.parallel`, how the ranks' data travels. The kernels are those of one chunk.
    way: str | None = None
    #: What became of the problem's tuning record, if it has one.
    tuning: str | None = None

    def __repr__(self) -> str:
        return self.text


def explain(function: Callable[..., Any], *args: Any, gpu: str | None = None, **options: Any) -> Plan:
    """Returns the plan for `function(*args, **options)`. It compiles and launches nothing.

    Args:
        function: An operation, such as `warpfit.attention`.
        args: Its arguments. Meta tensors will do.
        gpu: A profile, such as "t4", "RTX 4090" or "sm_86", to plan for; that needs no GPU. By default the plan is
            for the tensors' device. Meta tensors stand for the current GPU, or for the CPU where there is none.

    Example:
        >>> q = torch.empty(2, 4096, 16, 128, dtype=torch.bfloat16, device="meta")
        >>> print(warpfit.explain(warpfit.attention, q, q, q, causal=True, gpu="t4"))
    """
    if gpu is not None and not isinstance(gpu, str):
        raise wrong_type("explain", "gpu", gpu, "a name such as 'rtx4090', or None")
    meta_device = -1
    if gpu is None and all(arg.is_meta for arg in args if isinstance(arg, Tensor)):
        if torch.cuda.is_available():
            meta_device = torch.cuda.current_device()
        else:
            gpu = _native.current_profile()
    call = _only_call(function, args, options, meta_device)
    found = _native.explain(call.operation, call.arguments, gpu)
    return Plan(
        problem=found["problem"],
        device=found["device"],
        kernels=[
            Kernel(k["name"], k["config"], k["shared_bytes"], k["threads"], (k["blocks"], 1, 1))
            for k in found["kernels"]
        ],
        passed_over=[Refusal(**refusal) for refusal in found["passed_over"]],
        workspace_bytes=found["workspace_bytes"],
        text=found["text"].rstrip("\n") + (f"\n  way          {call.way}" if call.way else ""),
        way=call.way,
        tuning=found["tuning"],
    )


def intercept(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any], meta_device: int = -1
) -> tuple["_native.Operation", "_native.Arguments"]:
    """Returns what `function` would ask of the library, fit for planning and compiling but not for running."""
    return _only_call(function, args, options, meta_device)[:2]


def _only_call(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any], meta_device: int
) -> NativeCall:
    if not callable(function):
        raise wrong_type("explain", "function", function, "an operation such as warpfit.attention")
    interceptor = _Interceptor(meta_device)
    with interceptor:
        function(*args, **options)
    if len(interceptor.calls) != 1:
        raise ValueError(
            f"warpfit.explain: {getattr(function, '__name__', 'function')} calls {len(interceptor.calls)} of warpfit's "
            "operations; it must be one of them, such as warpfit.attention"
        )
    return interceptor.calls[0]


class _Interceptor(TorchFunctionMode):
    """Records the calls of warpfit's operators, and answers them with meta tensors."""

    def __init__(self, meta_device: int) -> None:
        super().__init__()
        self._meta_device = meta_device
        self.calls: list[NativeCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = OPERATORS.get(func)
        if operator is None:
            return func(*args, **(kwargs or {}))
        inputs, options = operator.split(args)
        real = [tensor for tensor in inputs if tensor is not None and not tensor.is_meta]
        view = functools.partial(_view, _tensors.view(real[0])[2] if real else self._meta_device)
        stand_ins = [None if tensor is None else tensor.to("meta") for tensor in inputs]
        outputs = operator.allocate(stand_ins, options)
        self.calls.append(operator.planned(view, inputs, options, outputs))
        return as_results(outputs, args[0])


def _view(meta_device: int, tensor: Tensor) -> _tensors.View:
    if not tensor.is_meta:
        return _tensors.view(tensor)
    address = int(tensor.storage_offset()) * tensor.element_size()  # As aligned as it would be in a real allocation.
    return address, _tensors.TYPE_CODES[tensor.dtype], meta_device, tensor.shape, tensor.stride()
