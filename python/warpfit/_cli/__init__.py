"""The `warpfit` command. Each subcommand is a module with a docstring, `EXAMPLES`, `configure` and `run`."""

import argparse
import sys
from collections.abc import Sequence

import warpfit
from warpfit._cli import bench, compat, doctor, explain, precompile, quantize, run, tune

_COMMANDS = {
    "doctor": doctor,
    "explain": explain,
    "precompile": precompile,
    "bench": bench,
    "tune": tune,
    "quantize": quantize,
    "run": run,
    "compat": compat,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, RuntimeError, MemoryError, OSError, ImportError) as error:
        message = str(error)
        print(message if message.startswith("warpfit") else f"warpfit: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="warpfit",
        description=warpfit.__doc__,
        epilog=_examples([module.EXAMPLES[0] for module in _COMMANDS.values()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"warpfit {warpfit.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=(module.__doc__ or "").partition("\n")[0],
            description=module.__doc__,
            epilog=_examples(module.EXAMPLES),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=module.run)
        module.configure(command)
    return parser


def _examples(lines: Sequence[str]) -> str:
    return "examples:\n" + "\n".join(f"  {line}" for line in lines)
