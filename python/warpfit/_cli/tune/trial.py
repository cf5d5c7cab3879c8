"""Runs one call under any of its candidates, on tensors of its own, and tells whether the result is right."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from warpfit import _native, _tensors
from warpfit._cli.timing import copies_beyond_l2
from warpfit._operator import Operator, Options, Tensors

Fill = Callable[[Operator, Tensors, Options, Tensors], None]

_ALIGNMENT = 256  # The most that a planner asks of an address.
_COMPARED_AT_ONCE = 2**24  # Elements, which take 4 bytes each several times over.
# How far a row may lie from the untuned plan's where the caller accepts 8 bits. A wrong row lies at 1 or beyond.
_ACCEPTED_LOSS = {"int8_fp16": 0.15, "int8_fp8": 0.25}


class Trial:
    """It never writes to the caller's tensors: outputs, and inputs that the operation writes, are twins of theirs."""

    def __init__(
        self, fill: Fill, operator: Operator, inputs: Tensors, options: Options, outputs: Tensors, problem: str
    ) -> None:
        self._fill, self._operator, self._options = fill, operator, options
        self.device = next(x for x in inputs if x is not None).device.type
        self._profile = _native.current_profile()
        self._is_written = [name.endswith("!") for name in operator.inputs]
        self._given = inputs
        self._inputs = [_twin(x) if written else x for x, written in zip(inputs, self._is_written, strict=True)]
        self._outputs = [_twin(x) for x in outputs]
        self._arguments = operator.planned(_tensors.view, self._inputs, options, self._outputs).arguments
        self._limit = max(
            _rounding_limit([*inputs, *outputs]), *(v * (k in problem) for k, v in _ACCEPTED_LOSS.items())
        )

        copies = copies_beyond_l2([_memory_of(x) for x in inputs if x is not None])
        self._rotation = itertools.cycle([self._inputs, *([_twin(x) for x in inputs] for _ in range(copies - 1))])
        self._expected = [result.clone() for result in self._results_of("")]

    def compile(self, choice: str) -> None:
        """May run on any thread."""
        _native.set_profile(self._profile)
        with _trying(choice):
            _native.prepare(self._operator.name, self._arguments, 0)

    def run(self, choice: str) -> None:
        """One call, on operands that L2 no longer holds."""
        with _trying(choice):
            self._fill(self._operator, next(self._rotation), self._options, self._outputs)

    def check(self, choice: str) -> None:
        """Raises unless each row of each result is that of the untuned plan, but for rounding."""
        for actual, expected in zip(self._results_of(choice), self._expected, strict=True):
            limit = self._limit if expected.is_floating_point() else 0.0
            if not (distance := largest_row_distance(actual, expected)) <= limit:
                raise RuntimeError(f"wrong result: a row lies {distance:.2g} from the untuned plan's, over {limit:.2g}")

    def _results_of(self, choice: str) -> list[Tensor]:
        """Starts from the caller's inputs and from spoiled outputs, so that no plan passes on another's work."""
        results = [output for output in self._outputs if output is not None]
        for output in results:
            _memory_of(output).view(torch.uint8).fill_(0xFF)  # NaN in every floating-point type.
        for twin, given, written in zip(self._inputs, self._given, self._is_written, strict=True):
            if written and twin is not None and given is not None:
                _memory_of(twin).copy_(_memory_of(given))
                results.append(twin)
        with _trying(choice):
            self._fill(self._operator, self._inputs, self._options, self._outputs)
        return results


def largest_row_distance(actual: Tensor, expected: Tensor) -> float:
    """Relative to the row's own norm, or to the usual one if that is larger. NaN and infinity must be in one place."""
    if expected.numel() == 0:
        return 0.0
    if expected.numel() > _COMPARED_AT_ONCE and expected.ndim > 1:
        longest = max(range(expected.ndim - 1), key=expected.size)
        if expected.size(longest) > 1:
            return max(map(largest_row_distance, actual.chunk(2, longest), expected.chunk(2, longest)))
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    actual, expected = actual.float(), expected.float()
    is_finite = expected.isfinite()
    agrees = (actual == expected) | (actual.isnan() & expected.isnan())
    if not torch.where(is_finite, actual.isfinite(), agrees).all():
        return math.inf
    norms = torch.linalg.vector_norm(expected.where(is_finite, 0), dim=-1, dtype=torch.float64)
    distances = torch.linalg.vector_norm((actual - expected).where(is_finite, 0), dim=-1, dtype=torch.float64)
    return float((distances / norms.clamp(min=max(float(norms.mean()), 1e-30))).max())


def _rounding_limit(tensors: Sequence[Tensor | None]) -> float:
    """Plans differ in the order of their sums, and in where they round to 16 bits. FP8 sums are as coarse as bf16."""
    is_coarse = any(x is not None and x.dtype in (torch.bfloat16, torch.float8_e4m3fn) for x in tensors)
    return 4 * torch.finfo(torch.bfloat16 if is_coarse else torch.float16).eps


@contextlib.contextmanager
def _trying(choice: str) -> Iterator[None]:
    _native.try_choice(choice)
    try:
        yield
    finally:
        _native.try_choice(None)


def _memory_of(tensor: Tensor) -> Tensor:
    """All that lies from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))


def _twin(tensor: Tensor | None) -> Tensor | None:
    """A copy with the same strides and alignment, which therefore gets the same plan."""
    if tensor is None:
        return None
    memory, step = _memory_of(tensor), tensor.element_size()
    room = memory.new_empty(len(memory) + _ALIGNMENT // step)
    copy = room[(tensor.data_ptr() - room.data_ptr()) % _ALIGNMENT // step :][: len(memory)].copy_(memory)
    return copy.as_strided(tensor.shape, tensor.stride())
