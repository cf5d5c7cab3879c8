"""Holds the untuned plans of random problems against their best candidates, and against their yardsticks.

    python benchmarks/random_shapes.py [--count 20] [--seed 0] [attention attention-backward ...]

Each problem runs as `warpfit tune` would run it, but with shorter bursts, and no record is used or kept.
"""

import argparse
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from warpfit._cli import timing
from warpfit._cli.operations import Operation, all_operations
from warpfit._cli.tune.race import UNTUNED, Outcome
from warpfit._cli.tune.watcher import Watcher
from warpfit._explain import intercept

Flags = dict[str, Any]


def spread(rng: random.Random, least: int, most: int, unit: int = 1) -> int:
    """Every octave is as likely as any other."""
    return max(round(least * (most / least) ** rng.random() / unit), 1) * unit


def heads(rng: random.Random) -> Flags:
    count = rng.choice([8, 12, 16, 24, 32])
    return {"heads": count, "kv_heads": count // rng.choice([1, 1, 4]), "head_dim": rng.choice([64, 96, 128, 128, 256])}


def attention(rng: random.Random) -> Flags:
    length = spread(rng, 256, 10000)
    return heads(rng) | {
        "batch": spread(rng, 1, min(16, 32768 // length)),
        "length": length,
        "causal": rng.random() < 0.5,
    }


def decoding(rng: random.Random) -> Flags:
    length = spread(rng, 512, 32768, 16)
    return heads(rng) | {"batch": spread(rng, 1, min(64, 131072 // length)), "kv_length": length}


def aqlm(rng: random.Random) -> Flags:
    layer = {"in_features": spread(rng, 2048, 14336, 256), "out_features": spread(rng, 2048, 14336, 256)}
    return layer | {"scheme": rng.choice([(2, 8), (1, 16)]), "rows": spread(rng, 1, 512)}


def gemm(rng: random.Random) -> Flags:
    return {"m": spread(rng, 16, 8192), "n": spread(rng, 1024, 14336, 128), "k": spread(rng, 1024, 14336, 128)}


DRAWS: dict[str, Callable[[random.Random], Flags]] = {
    "attention": attention,
    "attention-backward": attention,
    "attention-with-cache": decoding,
    "aqlm": aqlm,
    "gemm": gemm,
}


def problems(name: str, count: int, seed: int) -> Iterator[tuple[Operation, Flags]]:
    operation, rng = next(each for each in all_operations() if each.name == name), random.Random(seed)
    return ((operation, DRAWS[name](rng)) for _ in range(count))


def measure(operation: Operation, flags: Flags) -> str:
    call = operation.call(flags)
    name, _ = intercept(call.function, call.args, call.options)
    suite = operation.own_suite(flags)
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory() as folder, Watcher(Path(folder, "unused"), outcomes.append, 1, name.__eq__):
        (row,) = suite.rows()
    outcome, (ours, yardstick) = outcomes[0], [*suite.contenders, ""][:2]
    if outcome.failures or ours in row.failures:
        raise RuntimeError(f"{outcome}\n{row.failures}")
    speed = row.values[ours] / row.values.get(yardstick, float("nan"))
    best = min(outcome.seconds, key=outcome.seconds.__getitem__, default=UNTUNED)
    lag = outcome.seconds[UNTUNED] / outcome.seconds[best] if outcome.seconds else 1.0
    return (
        f"{lag:5.3f} x the time of the best of {outcome.candidates:2}, {speed:4.2f} x {yardstick}'s {suite.unit}: "
        f"{outcome.problem}  {best}"
    )


def shorten_bursts() -> None:
    timing._BURST_SECONDS, timing._REST_SECONDS = 0.004, 0.008


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operations", nargs="*", metavar="OPERATION", help=f"any of: {', '.join(DRAWS)} (default: all)")
    parser.add_argument("--count", type=int, default=20, help="problems for each operation")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.operations) - set(DRAWS):
        parser.error(f"unknown operations: {', '.join(sorted(unknown))}")
    os.environ["WARPFIT_TUNING"] = "off"
    shorten_bursts()
    print(torch.cuda.get_device_name())
    for name in arguments.operations or DRAWS:
        for operation, flags in problems(name, arguments.count, arguments.seed):
            print(measure(operation, flags), flush=True)


if __name__ == "__main__":
    main()
