"""Times several ways of doing one job, so that the ratios between them are fair.

A GPU's power cap slows whoever runs longest, so contenders take turns in short bursts, with a rest after each. An idle
kernel ahead of each burst keeps the GPU waiting until the host has enqueued all of it, which keeps host time out.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpfit import _native

_WARM_UP = 2  # Turns of a single call that do not count: one compiles, and one shows how many calls make a burst.
_ROUNDS = 5
_BURST_SECONDS = 0.015
_REST_SECONDS = 0.030
_MOST_CALLS = 250  # In a burst. Many more would fill the driver's queue, and the host would wait for the idle kernel.
_CYCLES_PER_SECOND = 3e9  # Above any GPU's clock, so that the idle kernel lasts at least as long as it is asked to.


@dataclass
class Timing:
    """Medians over the bursts, for one call. If the contender failed they are NaN, and `failure` says why."""

    seconds: float = math.nan
    host_seconds: float = math.nan
    failure: str | None = None


def time_in_turns(
    contenders: Mapping[str, Callable[[], Any]],
    check: Callable[[str, Any], object] = lambda name, result: None,
    device: str = "cuda",
) -> dict[str, Timing]:
    """Times each contender. One that raises drops out, and the others go on.

    `check` gets a contender's name and the last result of each burst, and raises if that is wrong.
    """
    entries = {name: _Entry(call) for name, call in contenders.items()}
    for _ in range(_WARM_UP + _ROUNDS):
        for name, entry in entries.items():
            if entry.failure is not None:
                continue
            try:
                check(name, entry.take_turn(_burst_on(device), _BURST_SECONDS))
            except Exception as error:  # Contenders are other people's code, and fail in their own ways.
                entry.failure = str(error).strip().partition("\n")[0] or type(error).__name__
            time.sleep(_REST_SECONDS)
    return {name: entry.summary() for name, entry in entries.items()}


def time_briefly(call: Callable[[], Any], burst_seconds: float, device: str) -> float:
    """Seconds for one call, from a single burst: enough to sort many contenders. The call must have run before."""
    entry = _Entry(call)
    for _ in range(_WARM_UP + 1):
        entry.take_turn(_burst_on(device), burst_seconds)
    return entry.summary().seconds


def rotate(operands: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    """Cycles over enough copies of the operands that the GPU's L2 cache cannot hold them."""
    copies = ([tensor.clone() for tensor in operands] for _ in range(copies_beyond_l2(operands) - 1))
    return itertools.cycle([operands, *copies])


def copies_beyond_l2(operands: Sequence[torch.Tensor]) -> int:
    if not operands[0].is_cuda:
        return 1
    cache_bytes = _native.device_info(operands[0].get_device())["l2_bytes"]
    return min(math.ceil(2 * cache_bytes / max(sum(tensor.nbytes for tensor in operands), 1)), _MOST_CALLS)


_Burst = Callable[[Callable[[], Any], int, float], tuple[Timing, Any]]


def _burst_on(device: str) -> _Burst:
    return gpu_burst if device == "cuda" else cpu_burst


@dataclass
class _Entry:
    call: Callable[[], Any]
    turns: list[Timing] = field(default_factory=list)
    failure: str | None = None

    def take_turn(self, burst: _Burst, burst_seconds: float) -> Any:
        calls, idle_seconds = 1, 0.001
        if len(self.turns) >= _WARM_UP:
            last = self.turns[-1]
            calls = max(1, min(round(burst_seconds / max(last.seconds, 1e-9)), _MOST_CALLS))
            idle_seconds += min(calls * last.host_seconds, 0.05)
        timing, result = burst(self.call, calls, idle_seconds)
        self.turns.append(timing)
        return result

    def summary(self) -> Timing:
        if self.failure is not None:
            return Timing(failure=self.failure)
        turns = self.turns[_WARM_UP:]
        return Timing(statistics.median(t.seconds for t in turns), statistics.median(t.host_seconds for t in turns))


def cpu_burst(call: Callable[[], Any], calls: int, _idle_seconds: float = 0.0) -> tuple[Timing, Any]:
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    result = call()
    seconds = (time.perf_counter() - start) / calls
    return Timing(seconds, seconds), result


def gpu_burst(call: Callable[[], Any], calls: int, idle_seconds: float) -> tuple[Timing, Any]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int(idle_seconds * _CYCLES_PER_SECOND))
    start.record()
    host, result = cpu_burst(call, calls)
    end.record()
    end.synchronize()
    return Timing(start.elapsed_time(end) / 1e3 / calls, host.seconds), result
