"""What the commands need to know about each operation.

Every module or package in this folder defines `OPERATION`, and the commands find it there.
"""

import argparse
import importlib
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

#: The flags that the user gave to describe a problem, by their Python names.
Flags = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """A call of a public function, on meta tensors."""

    function: Callable[..., Any]
    args: Sequence[Any]
    options: Mapping[str, Any]


@dataclass
class Row:
    """One problem's measurements, by contender. A contender that failed has a reason and no value."""

    label: str
    kernel: str
    values: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    """A table of measurements. The first contender's value is divided by each of the others, its yardsticks."""

    name: str
    title: str
    unit: str
    contenders: Sequence[str]
    rows: Callable[[], Iterable[Row]]
    needs_gpu: bool = True
    has_mean: bool = False
    #: Whether it is run by all the ranks of torchrun, which run no other suite.
    across_ranks: bool = False


@dataclass(frozen=True)
class Operation:
    name: str
    summary: str
    #: The flags that describe a problem, each with its arguments for `add_argument`, but no default.
    flags: Mapping[str, Mapping[str, Any]]
    call: Callable[[Flags], Call]
    #: What `precompile` compiles unless it is given a problem.
    common_calls: Callable[[], Iterable[Call]]
    #: Runs on a device such as "cuda:1". Names the kernels that ran, if it has any for that device, or raises.
    self_test: Callable[[str], Sequence[str]]
    suites: Sequence[Suite]
    #: The suite that times the user's own problem.
    own_suite: Callable[[Flags], Suite]
    #: Sizes are run-time values, but may choose among a few tilings. Between them, these flags lead to all of those.
    other_sizes: Sequence[Flags] = ()

    def calls_of_any_size(self, flags: Flags) -> list[Call]:
        return [self.call({**flags, **sizes}) for sizes in ({}, *self.other_sizes)]

    def given_flags(self, arguments: argparse.Namespace) -> Flags:
        names = (flag.lstrip("-").replace("-", "_") for flag in self.flags)
        return {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}


def all_operations() -> list[Operation]:
    return [importlib.import_module(f"{__name__}.{found.name}").OPERATION for found in pkgutil.iter_modules(__path__)]


def add_operations(command: argparse.ArgumentParser, *, required: bool) -> list[argparse.ArgumentParser]:
    """Gives a command a subcommand for each operation, which sets `operation`. Returns their parsers."""
    command.set_defaults(operation=None)
    subcommands = command.add_subparsers(title="operations", metavar="OPERATION", required=required)
    parsers = []
    for operation in all_operations():
        parser = subcommands.add_parser(
            operation.name,
            help=operation.summary,
            description=command.description,
            epilog=command.epilog,
            formatter_class=command.formatter_class,
            argument_default=argparse.SUPPRESS,  # So that a flag given ahead of the operation's name stands.
        )
        parser.set_defaults(operation=operation)
        problem = parser.add_argument_group("the problem")
        for flag, settings in operation.flags.items():
            problem.add_argument(flag, **settings)
        parsers.append(parser)
    return parsers


def torchrun_ranks() -> int:
    """How many ranks torchrun has started, or 0 if it has not started this process."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def whole_number(text: str) -> int:
    """The type of a flag that is a size."""
    if not text.isdecimal() or not 0 < int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^63 - 1")
    return int(text)
