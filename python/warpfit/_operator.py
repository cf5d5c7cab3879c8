"""Makes an operation of the library into a PyTorch operator."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from warpfit import _native, _runtime, _tensors
from warpfit._checks import check_tensor

Tensors = Sequence[Tensor | None]
Options = Sequence[Any]
ViewFunction = Callable[[Tensor], _tensors.View]

_LIBRARY = torch.library.Library("warpfit", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_WORKSPACE_ALIGNMENT = 256

#: Every operator, by what `torch.ops` holds for it.
OPERATORS: dict[object, "Operator"] = {}


class NativeCall(NamedTuple):
    operation: "_native.Operation"
    arguments: "_native.Arguments"
    #: For a call of several ranks, how their data travels.
    way: str | None = None


class Operator:
    """One operation, registered as `torch.ops.warpfit.<name>(*inputs, *options, profile=None)`.

    A dot in the name becomes an underscore there.
    A subclass gives the schema, `allocate` and `arguments`. The first input is never None, and sets the device.
    One that has a derivative also gives `differentiable` and `gradients`.
    """

    name: "_native.Operation"
    #: Its name in `torch.ops.warpfit`, where another operator has the usual one.
    registered_as: str | None = None
    #: The schema, in parts. An input is a name, with ? after it if it may be None, and ! if it is written to.
    inputs: Sequence[str]
    options: str
    output_count: int
    #: The inputs that may require a gradient. A call in which another does is refused.
    differentiable: Sequence[str] = ()
    #: The inputs that torch.autocast converts.
    autocast: Sequence[str] = ()
    #: False while `fill` is replaced by something that must see every call.
    may_skip_fill = True

    def allocate(self, inputs: Tensors, options: Options) -> Tensors:
        """Makes the outputs, with None for one that was not asked for. Shapes may be symbolic."""
        raise NotImplementedError

    def arguments(self, inputs: Tensors, options: Options, outputs: Tensors) -> "_native.Arguments":
        """Arranges a call in the order in which the library reads it."""
        raise NotImplementedError

    def has_usual_output(self, inputs: Any, options: Options) -> bool:
        """Whether only the first output is asked for, and the library would make it as `allocate` does.

        The call then takes neither `allocate` nor `fill`, whose Python is a tenth of a tiny call's time.
        """
        return False

    def fill(self, inputs: Any, options: Options, outputs: Tensors) -> None:
        """Writes the outputs, unseen by autograd and the dispatcher."""
        arguments = self.arguments(inputs, options, outputs)
        if not _tensors.passed_as_they_are:
            arguments = _tensors.with_views(arguments, _tensors.view)
        stream, threads = _tensors.stream(inputs[0]), get_num_threads()
        if workspace_bytes := _native.run(self.name, arguments, stream, None, threads):
            workspace = _allocate_workspace(inputs[0], workspace_bytes)
            passed = workspace if _tensors.passed_as_they_are else _tensors.view(workspace)
            _native.run(self.name, arguments, stream, passed, threads)

    def planned(self, view: ViewFunction, inputs: Tensors, options: Options, outputs: Tensors) -> "NativeCall":
        """What `fill` would ask of the library."""
        return NativeCall(self.name, _tensors.with_views(self.arguments(inputs, options, outputs), view))

    def training_options(self, options: Options) -> Options:
        """The options of a call that will be differentiated, which may ask for more outputs."""
        return options

    def saved(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """What to keep for `gradients`."""
        return inputs

    def gradients(self, saved: Tensors, options: Options, grad_outputs: Tensors, wanted: Sequence[bool]) -> Tensors:
        """One for each input, of its shape; those not `wanted` may be None. So is that of an output that is unused.

        It runs under the forward call's profile. torch.compile traces it, so it may only call operators.
        """
        raise NotImplementedError

    def __init__(self) -> None:
        self._names = [name.rstrip("?!") for name in self.inputs]
        self._blanks: Any = (..., None)[: self.output_count]
        parameters = [_parameter(index, name) for index, name in enumerate(self.inputs)]
        if self.options:
            parameters.append(self.options)
        results = ", ".join(["Tensor"] * self.output_count)
        name = self.registered_as or self.name.replace(".", "_")
        _LIBRARY.define(
            f"{name}({', '.join(parameters)}, *, str? profile=None) -> ({results})",
            tags=(torch.Tag.pt2_compliant_tag,),
        )
        _LIBRARY.impl(name, self._kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._autograd_kernel, "Autograd")
        torch.library.register_fake(f"warpfit::{name}", self._fake_kernel, lib=_LIBRARY)
        self._registered = getattr(torch.ops.warpfit, name).default
        OPERATORS[self._registered] = self

    def call(self, inputs: Tensors, options: Options) -> Any:
        """Returns the outputs, always as a sequence. Those that were not asked for may be None or empty."""
        if is_plain_call(inputs):
            return self.run(inputs, options)
        if self.autocast and _is_any_autocast_enabled():
            self._check(inputs)
            inputs = [autocast(x) if self._names[i] in self.autocast else x for i, x in enumerate(inputs)]
        eager = not is_dynamo_compiling()
        if eager and _may_skip_dispatcher(inputs):
            if not _wants_gradient(inputs):
                return self.run(inputs, options)
            results = self._record(_Differentiated, _runtime.chosen_profile(), inputs, options)
        else:
            self._check(inputs)
            if eager and self.differentiable and _are_functorch_transforms_active():
                results = self._record(_Transformed, _runtime.chosen_profile(), inputs, options)
            else:
                results = self._registered(*inputs, *options, profile=_runtime.chosen_profile())
        return results if self.output_count > 1 else (results,)

    def run(self, inputs: Tensors, options: Options) -> Any:
        """Makes the outputs and fills them."""
        in_one_step = Operator.may_skip_fill and _tensors.passed_as_they_are and self.has_usual_output(inputs, options)
        try:
            if in_one_step:
                out = _native.call(self.name, self.arguments(inputs, options, self._blanks), _allocate_workspace)
                return (out, None) if self.output_count == 2 else (out,)
            outputs = self.allocate(inputs, options)
            self.fill(inputs, options, outputs)
        except Exception:
            self._check(inputs)  # A sparse or nested tensor, or one of an unknown type, has no view. This says so.
            if in_one_step:
                self.allocate(inputs, options)  # And this explains a wrong number of dimensions.
            raise
        return outputs

    def split(self, args: Sequence[Any]) -> tuple[Tensors, Options]:
        """Parts the registered operator's arguments into inputs and options."""
        return args[: len(self.inputs)], args[len(self.inputs) :]

    def _check(self, inputs: Tensors) -> None:
        for name, tensor in zip(self._names, inputs):  # noqa: B905  (torch.compile rejects `strict` before 2.5.)
            if tensor is not None:
                check_tensor(self.name, name, tensor)

    def _kernel(self, *args: Any, profile: str | None = None) -> Any:
        inputs, options = self.split(args)
        self._check(inputs)
        return self._run_as(profile, inputs, options)

    def _run_as(self, profile: str | None, inputs: Any, options: Options) -> Any:
        with _behaving_as(profile):
            return as_results(self.run(inputs, options), inputs[0])

    def _fake_kernel(self, *args: Any, profile: str | None = None) -> Any:
        inputs, options = self.split(args)
        self._check(inputs)
        for name, tensor in zip(self._names, inputs, strict=True):
            if tensor is not None and tensor.device != args[0].device:
                raise ValueError(
                    f"warpfit.{self.name}: {name} is on {tensor.device} and {self._names[0]} is on {args[0].device}; "
                    "they must be on one device"
                )
        return as_results(self.allocate(inputs, options), args[0])

    def _autograd_kernel(self, *args: Any, profile: str | None = None) -> Any:
        inputs, options = self.split(args)
        if _wants_gradient(inputs) or any(map(_has_tangent, inputs)):
            return self._record(_Differentiated, profile, inputs, options)
        return self._below_autograd(profile, inputs, options)

    def _below_autograd(self, profile: str | None, inputs: Tensors, options: Options) -> Any:
        if _may_skip_dispatcher(inputs):  # Compiled code comes this way.
            return self._run_as(profile, inputs, options)
        with torch._C._AutoDispatchBelowAutograd():
            return self._registered(*inputs, *options, profile=profile)

    def _record(self, function: Any, profile: str | None, inputs: Tensors, options: Options) -> Any:
        """Runs the call and enters it in autograd's graph."""
        for name, tensor in zip(self._names, inputs, strict=True):
            if _has_tangent(tensor):
                raise NotImplementedError(
                    f"warpfit.{self.name}: {name} has a tangent, and there is no forward-mode derivative; "
                    "use backward(), torch.autograd.grad or torch.func.grad"
                )
            if name not in self.differentiable and _wants_gradient((tensor,)):
                raise self._no_gradient(name)
        return function.apply(_Call(self, self.training_options(options), profile), *inputs)

    def _no_gradient(self, name: str) -> NotImplementedError:
        return NotImplementedError(
            f"warpfit.{self.name}: {name} requires a gradient, and this operation has none for it; "
            "detach the tensor, or make the call under torch.no_grad() or torch.inference_mode()"
        )


class GradientOperator(Operator):
    """The backward pass of another operator. It may run with `create_graph`, but refuses to be differentiated."""

    def __init__(self) -> None:
        super().__init__()
        self.differentiable = self._names

    def saved(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def gradients(self, saved: Tensors, options: Options, grad_outputs: Tensors, wanted: Sequence[bool]) -> Tensors:
        raise NotImplementedError(
            f"warpfit.{self.name}: there is no second derivative; "
            "write this part of the model in plain PyTorch, or detach its gradients"
        )


@dataclass(frozen=True)
class _Call:
    """All of a call but its tensors."""

    operator: Operator
    options: Options
    profile: str | None

    def remember(self, ctx: Any, inputs: Tensors, results: Any) -> None:
        ctx.call = self
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self.operator.saved(inputs, results if isinstance(results, tuple) else (results,)))


class _Differentiated(torch.autograd.Function):
    """The node in autograd's graph, for every operator."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor | None) -> Any:
        results = call.operator._below_autograd(call.profile, inputs, call.options)
        call.remember(ctx, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Any:
        call, wanted = ctx.call, ctx.needs_input_grad[1:]
        if all(gradient is None for gradient in grad_outputs):
            return (None,) * (1 + len(wanted))
        with _behaving_as(call.profile):  # For a GPU, autograd calls from a thread of its own.
            gradients = call.operator.gradients(ctx.saved_tensors, call.options, grad_outputs, wanted)
        for name, gradient, is_wanted in zip(call.operator._names, gradients, wanted, strict=True):
            if is_wanted and gradient is None:  # torch.vmap can hide from `_record` that one is required.
                raise call.operator._no_gradient(name)
        return None, *(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True))


class _Transformed(_Differentiated):
    """The same in the form that torch.func needs, which costs more for each call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *inputs: Tensor | None) -> Any:  # type: ignore[override]
        return call.operator._registered(*inputs, *call.options, profile=call.profile)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        inputs[0].remember(ctx, inputs[1:], output)


def autocast(tensor: Any) -> Any:
    """A floating-point tensor in the type that torch.autocast has set for its device, if it has."""
    if tensor is None or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tensor
    device_type = "cuda" if tensor.is_cuda else "cpu"
    return tensor.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else tensor


def as_results(outputs: Tensors, like: Tensor) -> Any:
    """What a registered operator returns: always tensors, and a single one bare."""
    results = [like.new_empty(0) if output is None else output for output in outputs]
    return tuple(results) if len(results) > 1 else results[0]


def _parameter(index: int, name: str) -> str:
    """An input, as a schema declares it."""
    written = f"({chr(ord('a') + index)}!)" if "!" in name else ""
    return f"Tensor{written}{'?' if '?' in name else ''} {name.rstrip('?!')}"


def _behaving_as(profile: str | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if profile is None else _runtime.behave_as(profile)


def _wants_gradient(inputs: Tensors) -> bool:
    for tensor in inputs:  # A loop takes a third of the time of `any`.
        if tensor is not None and tensor.requires_grad:
            return is_grad_enabled()
    return False


def _has_tangent(tensor: Tensor | None) -> bool:
    return forward_ad._current_level >= 0 and tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def is_plain_call(inputs: Tensors) -> bool:
    """Whether a call is eager, and of no concern to autocast, autograd or the dispatcher."""
    return not (is_dynamo_compiling() or _is_any_autocast_enabled()) and _may_skip_dispatcher(inputs, is_grad_enabled())


def _may_skip_dispatcher(inputs: Tensors, minds_gradients: bool = False) -> bool:
    """Whether the inputs are ordinary, and no mode, transform, tracer or profiler would miss the call.

    The way through the dispatcher takes longer than a small kernel runs.
    """
    for tensor in inputs:
        if tensor is not None and not (
            type(tensor) in _PLAIN_TYPES
            and not (minds_gradients and tensor.requires_grad)
            and (tensor.is_cuda or tensor.is_cpu)
            and not tensor.is_neg()
        ):
            return False
    return not (
        _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def _allocate_workspace(like: Tensor, size: int) -> Tensor:
    """Memory from PyTorch's allocator, which is ordered with the current stream and safe in a CUDA graph."""
    workspace = _tensors.empty(like, (size + _WORKSPACE_ALIGNMENT,), torch.bool)
    gap = -workspace.data_ptr() % _WORKSPACE_ALIGNMENT
    return workspace[gap:] if gap else workspace
