"""Stands in the way of every operation's calls, and tunes each problem once, on the tensors that it came with."""

import contextlib
import dataclasses
import json
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from warpfit import _native, _tensors
from warpfit._cli.tune import records
from warpfit._cli.tune.race import UNTUNED, Outcome, race
from warpfit._cli.tune.trial import Trial
from warpfit._operator import Operator, Options, Tensors

_PLAIN_FILL = Operator.fill


class Watcher:
    """Once entered, tunes up to `limit` problems of the operations that `wants` accepts, and reports each."""

    def __init__(self, path: Path, report: Callable[[Outcome], None], limit: int, wants: Callable[[str], bool]) -> None:
        self._path, self._report, self._left, self._wants = path, report, limit, wants
        self._seen: set[tuple[str, str]] = set()
        self._lock = threading.Lock()  # Two races at once would time each other.

    def __enter__(self) -> None:
        def fill(operator: Operator, inputs: Tensors, options: Options, outputs: Tensors) -> None:
            _PLAIN_FILL(operator, inputs, options, outputs)  # First, so that a bad call fails as it always does.
            with self._lock, torch.no_grad():
                self._consider(operator, inputs, options, outputs)

        Operator.fill = fill  # type: ignore[method-assign, assignment]
        Operator.may_skip_fill = False

    def __exit__(self, *exception: object) -> None:
        Operator.fill = _PLAIN_FILL  # type: ignore[method-assign]
        Operator.may_skip_fill = True

    def _consider(self, operator: Operator, inputs: Any, options: Options, outputs: Tensors) -> None:
        first = inputs[0]
        if not self._wants(operator.name) or _tensors.view(first)[2] < 0:
            return
        with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
            if first.is_cuda and torch.cuda.is_current_stream_capturing():
                return
            arguments = operator.planned(_tensors.view, inputs, options, outputs).arguments
            plan = _native.explain(operator.name, arguments, None)
            if (key := (plan["problem"], str(plan["device"]))) in self._seen:
                return
            self._seen.add(key)
            found = _native.candidates(operator.name, arguments, None)
            outcome = self._tune(found, lambda: Trial(_PLAIN_FILL, operator, inputs, options, outputs, plan["problem"]))

        is_settled = not outcome.skipped or outcome.candidates == 1
        if outcome.choice != UNTUNED or (is_settled and plan["tuning"]):  # The latter removes an older record.
            records.save(self._path, _record(found, outcome))
        self._report(outcome)

    def _tune(self, found: "_native.Candidates", make_trial: Callable[[], Trial]) -> Outcome:
        choices = [candidate["choice"] for candidate in found["candidates"]]
        outcome = Outcome(found["problem"], found["gpu"], len(choices))
        if len(choices) == 1:
            outcome.skipped = "it has only one plan"
        elif self._left == 0:
            outcome.skipped = "--limit has been reached"
        else:
            self._left -= 1
            try:
                race(make_trial(), choices, outcome)
            except torch.cuda.OutOfMemoryError:
                outcome.skipped = "the GPU has no room for copies of what it writes"
        return outcome


def _record(found: "_native.Candidates", outcome: Outcome) -> "_native.TuningRecord":
    fingerprints = {candidate["choice"]: candidate["fingerprint"] for candidate in found["candidates"]}
    return {
        "problem": outcome.problem,
        "gpu": outcome.gpu,
        "choice": outcome.choice,
        "plans": f"{fingerprints[UNTUNED]} -> {fingerprints[outcome.choice]}",
        "time": outcome.times() if outcome.choice != UNTUNED else "",
    }


def is_tunable(operation: str) -> bool:
    """The ranks of a fused call must all take one plan, and none can run it alone."""
    return not operation.startswith("parallel.")


@dataclass(frozen=True)
class Session:
    """What the command tells the processes of a program. Each of those leaves its outcomes in `folder`."""

    path: str
    folder: str
    limit: int

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def decode(text: str) -> "Session":
        return Session(**json.loads(text))

    def watcher(self) -> Watcher:
        return Watcher(Path(self.path), self._report, self.limit, is_tunable)

    def outcomes(self) -> list[Outcome]:
        lines = (line for file in sorted(Path(self.folder).iterdir()) for line in file.read_text().splitlines(True))
        return [Outcome(**json.loads(line)) for line in lines if line.endswith("\n")]

    def _report(self, outcome: Outcome) -> None:
        if not outcome.skipped:
            print(outcome, file=sys.stderr, flush=True)
        # A process may outlive the command, and with that the folder.
        with contextlib.suppress(FileNotFoundError), Path(self.folder, str(os.getpid())).open("a") as file:
            print(json.dumps(dataclasses.asdict(outcome)), file=file)
