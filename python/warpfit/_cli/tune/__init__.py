"""Time the planner's candidates on this GPU, and keep the winners for later calls.

Describe one problem with an operation and its flags, or give a program, whose calls are tuned as it makes them.
Records go to the file that WARPFIT_TUNING names, or else to your own. The exit status is 1 if a candidate or the
program fails.
"""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from warpfit._cli.operations import Flags, Operation, add_operations, whole_number
from warpfit._cli.report import Table
from warpfit._cli.tune import records
from warpfit._cli.tune.race import Outcome
from warpfit._cli.tune.watcher import Session, Watcher, is_tunable
from warpfit._explain import intercept
from warpfit._tuning import SESSION_VARIABLE

EXAMPLES = [
    "warpfit tune attention --batch 2 --heads 30 --length 17776 --head-dim 64",
    "warpfit tune --program python generate.py --steps 2",
]


def configure(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--limit", type=whole_number, default=32, metavar="N", help="problems to tune in each process (default: 32)"
    )
    command.add_argument("--program", nargs=argparse.REMAINDER, help="a command to run, with all that follows")
    add_operations(command, required=False)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.program and not arguments.operation:
        raise ValueError(f"warpfit tune: name an operation, or a command after --program; for example\n  {EXAMPLES[0]}")
    if os.environ.get("WARPFIT_KERNEL"):
        raise ValueError("warpfit tune: WARPFIT_KERNEL is set, and overrides every record; unset it")
    if arguments.program:
        return _tune_program(arguments.program, arguments.limit)
    return _tune_problem(arguments.operation, arguments.operation.given_flags(arguments))


def _tune_problem(operation: Operation, flags: Flags) -> int:
    """The problem's benchmark makes the call. It then times the winner beside its yardsticks, against float64."""
    call = operation.call(flags)
    name, _ = intercept(call.function, call.args, call.options)
    if not is_tunable(name):
        raise ValueError(f"warpfit tune: {operation.name} cannot be tuned, as its ranks must all take one plan")
    if not torch.cuda.is_available():
        raise RuntimeError("warpfit tune: this needs a GPU; `warpfit doctor` says what it finds")
    if not (suite := operation.own_suite(flags)).needs_gpu:
        raise ValueError("warpfit tune: only the CPU runs this problem, and it has nothing to tune; give a 16-bit type")

    path = records.writable_path()
    outcomes: list[Outcome] = []
    table = Table(operation.name, suite, sys.stdout)
    with Watcher(path, outcomes.append, 1, lambda each: each == name):
        table.measure()
    print("", *outcomes[:1], sep="\n")
    return _conclude(outcomes[:1], path, failed=table.failed())


def _tune_program(command: list[str], limit: int) -> int:
    path = records.writable_path()
    with tempfile.TemporaryDirectory(prefix="warpfit-tune-") as folder:
        session = Session(str(path), folder, limit)
        environment = {**os.environ, SESSION_VARIABLE: session.encode(), "WARPFIT_TUNING": str(path)}
        try:
            status = subprocess.run(command, env=environment, check=False).returncode
        except OSError as error:
            raise ValueError(f"warpfit tune: {command[0]} cannot be run ({error.strerror}); see --help") from error
        outcomes = session.outcomes()

    for reason, count in collections.Counter(outcome.skipped for outcome in outcomes if outcome.skipped).items():
        print(f"Not tuned, because {reason}: {count}")
    if status != 0:
        print(f"warpfit tune: {command[0]} ended with status {status}", file=sys.stderr)
    elif not outcomes:
        raise RuntimeError(f"warpfit tune: {command[0]} made no call of warpfit on a GPU, outside of CUDA graphs")
    return _conclude(outcomes, path, failed=status != 0)


def _conclude(outcomes: list[Outcome], path: Path, *, failed: bool) -> int:
    tuned, faster = sum(not each.skipped for each in outcomes), sum(bool(each.choice) for each in outcomes)
    print(f"Problems tuned: {tuned}. Faster plans saved in {path}: {faster}")
    return int(failed or any(outcome.failures for outcome in outcomes))
