"""Finds the fastest of a call's candidates: one short burst of each, and then a fair race of the best few."""

import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from warpfit._cli import timing
from warpfit._cli.tune.trial import Trial

UNTUNED = ""

_HEAT_SECONDS = 0.003
_FINALISTS = 3  # Beside the untuned plan.
_LEAST_GAIN = 1.02  # Two races of one pair of plans differ by about as much.


@dataclass
class Outcome:
    """One problem's tuning. `seconds` holds the finalists, and `failures` the candidates that dropped out."""

    problem: str
    gpu: str
    candidates: int
    choice: str = UNTUNED
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    #: Why it was not tuned, if it was not.
    skipped: str | None = None

    def times(self) -> str:
        return f"{self.seconds[UNTUNED] * 1e6:.1f} -> {self.seconds[self.choice] * 1e6:.1f} us"

    def __str__(self) -> str:
        lines = [f"{self.problem}, on {self.gpu}"]
        lines += [f"  failed       {choice or 'the untuned plan'}: {why}" for choice, why in self.failures.items()]
        if self.skipped:
            lines.append(f"  not tuned    {self.skipped}")
        elif self.choice == UNTUNED:
            microseconds = self.seconds[UNTUNED] * 1e6
            lines.append(f"  kept         the untuned plan, of {self.candidates} candidates ({microseconds:.1f} us)")
        else:
            lines.append(f"  chose        {self.choice}, of {self.candidates} candidates ({self.times()})")
        return "\n".join(lines)


def race(trial: Trial, choices: list[str], outcome: Outcome) -> None:
    """Enters the times, the failures and the winner in `outcome`."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = {choice: pool.submit(trial.compile, choice) for choice in choices}

    heats = {}
    for choice, compilation in compiled.items():
        try:
            compilation.result()
            trial.check(choice)
            heats[choice] = _heat(trial, choice)
        except (RuntimeError, ValueError) as error:
            if "out of memory" not in str(error):  # A plan whose workspace does not fit is merely no use.
                outcome.failures[choice] = str(error).strip().partition("\n")[0]

    finalists = [UNTUNED, *sorted(heats, key=heats.__getitem__)[:_FINALISTS]]
    contenders = {choice: functools.partial(trial.run, choice) for choice in finalists}
    results = timing.time_in_turns(contenders, lambda choice, _: trial.check(choice), trial.device)
    for choice, result in results.items():
        if result.failure is None:
            outcome.seconds[choice] = result.seconds
        else:
            outcome.failures[choice] = result.failure

    if UNTUNED not in outcome.seconds:
        outcome.skipped = "there is nothing to compare the candidates with"
        return
    fastest = min(outcome.seconds, key=outcome.seconds.__getitem__)
    if outcome.seconds[fastest] * _LEAST_GAIN < outcome.seconds[UNTUNED]:
        outcome.choice = fastest


def _heat(trial: Trial, choice: str) -> float:
    seconds = timing.time_briefly(functools.partial(trial.run, choice), _HEAT_SECONDS, trial.device)
    time.sleep(2 * _HEAT_SECONDS)
    return seconds
