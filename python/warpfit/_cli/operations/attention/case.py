"""An attention problem as the command line describes it, with random operands and a reference to check against."""

import argparse
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import warpfit
from warpfit._cli.operations import Call, whole_number
from warpfit._cli.timing import rotate

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

_SAMPLED_HEADS = 4
SAMPLED_ROWS = 24


def _window_side(text: str) -> int | None:
    if text != "none" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of keys nor 'none'")
    return None if text == "none" else int(text)


def size_flag(meaning: str) -> dict[str, Any]:
    return {"type": whole_number, "metavar": "N", "help": meaning}


FLAGS: Mapping[str, Mapping[str, Any]] = {
    "--batch": size_flag("sequences (default: 1)"),
    "--heads": size_flag("query heads (default: 16)"),
    "--kv-heads": size_flag("key and value heads (default: as --heads)"),
    "--length": size_flag("queries in a sequence (default: 4096)"),
    "--kv-length": size_flag("keys in a sequence (default: as --length)"),
    "--head-dim": size_flag("head size (default: 128)"),
    "--value-dim": size_flag("head size of the values (default: as --head-dim)"),
    "--dtype": {"choices": list(DTYPES), "help": "type of the operands (default: bf16)"},
    "--layout": {"choices": ["bshd", "bhsd"], "help": "order of the dimensions (default: bshd)"},
    "--causal": {"action": "store_true", "help": "hide the keys after each query's diagonal key"},
    "--window": {
        "type": _window_side,
        "nargs": 2,
        "metavar": ("LEFT", "RIGHT"),
        "help": "keys seen on each side of the diagonal; 'none' is unbounded",
    },
    "--softcap": {"type": float, "metavar": "CAP", "help": "cap the scores"},
    "--alibi": {"action": "store_true", "help": "add ALiBi slopes"},
    "--sinks": {"action": "store_true", "help": "add a sink to each head"},
    "--mask": {
        "choices": ["padding", "square", "additive", "additive-fp32"],
        "help": "mask the end of each sequence: boolean (B, 1, 1, S), boolean (B, 1, S, S), or (B, 1, S, S) added",
    },
}


@dataclass
class Case:
    """The fields are the flags above. A size left at 0 takes its default from another."""

    batch: int = 1
    heads: int = 16
    length: int = 4096
    head_dim: int = 128
    kv_heads: int = 0
    kv_length: int = 0
    value_dim: int = 0
    dtype: str = "bf16"
    layout: str = "bshd"
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    mask: str | None = None
    precision: str = "exact"

    def __post_init__(self) -> None:
        self.kv_heads = self.kv_heads or self.heads
        self.kv_length = self.kv_length or self.length
        self.value_dim = self.value_dim or self.head_dim

    def shapes(self) -> list[tuple[int, int, int, int]]:
        sizes = [
            (self.length, self.heads, self.head_dim),
            (self.kv_length, self.kv_heads, self.head_dim),
            (self.kv_length, self.kv_heads, self.value_dim),
        ]
        return [(self.batch, s, h, d) if self.layout == "bshd" else (self.batch, h, s, d) for s, h, d in sizes]

    def options(self, device: str) -> dict[str, Any]:
        """The keyword arguments of `warpfit.attention` that are not at their defaults."""
        options: dict[str, Any] = {
            "layout": None if self.layout == "bshd" else self.layout,
            "causal": self.causal or None,
            "window": self.window,
            "softcap": self.softcap,
            "precision": None if self.precision == "exact" else self.precision,
            "alibi_slopes": torch.logspace(-1, -8, self.heads, base=2, device=device) if self.alibi else None,
            "sinks": torch.linspace(-1, 3, self.heads, device=device) if self.sinks else None,
            "mask": self._mask(device) if self.mask else None,
        }
        return {name: value for name, value in options.items() if value is not None}

    def call(self) -> Call:
        operands = [torch.empty(shape, dtype=DTYPES[self.dtype], device="meta") for shape in self.shapes()]
        return Call(warpfit.attention, operands, self.options("meta"))

    def unmasked_keys(self, device: str) -> Tensor:
        """For each sequence. With a mask they fall evenly from all the keys to a little over half."""
        share = torch.linspace(1, 0.55 if self.mask else 1, self.batch, dtype=torch.float64, device=device)
        return (share * self.kv_length).ceil().long()

    def visible_range(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The first key that each query sees, and the one after its last, the mask aside."""
        left, right = self.window or (None, None)
        right = 0 if self.causal else right
        everything = self.length + self.kv_length
        diagonal = rows + (self.kv_length - self.length)
        first = diagonal - (everything if left is None else min(left, everything))
        end = diagonal + (everything if right is None else min(right, everything)) + 1
        return first.clamp(0, self.kv_length), end.clamp(0, self.kv_length)

    def useful_flop(self) -> float:
        """Counts only the scores that are not hidden."""
        first, end = self.visible_range(torch.arange(self.length))
        scores = (torch.minimum(end, self.unmasked_keys("cpu")[:, None]) - first).clamp(min=0).sum()
        return 2.0 * int(scores) * self.heads * (self.head_dim + self.value_dim)

    def _mask(self, device: str) -> Tensor:
        attends = torch.arange(self.kv_length, device=device) < self.unmasked_keys(device).view(-1, 1, 1, 1)
        if self.mask == "padding":
            return attends
        if self.mask != "square":
            dtype = torch.float32 if self.mask == "additive-fp32" else DTYPES[self.dtype]
            attends = torch.zeros_like(attends, dtype=dtype).masked_fill(~attends, -math.inf)
        return attends.expand(-1, -1, self.length, -1).contiguous()


class Workload:
    """Random normal operands for a case, and the float64 result for a sample of its rows."""

    def __init__(self, case: Case, device: str) -> None:
        self.case = case
        generator = torch.Generator(device).manual_seed(0)
        self.operands = [
            torch.randn(shape, dtype=DTYPES[case.dtype], device=device, generator=generator) for shape in case.shapes()
        ]
        self.options = case.options(device)
        kernels = warpfit.explain(warpfit.attention, *self.operands, **self.options).kernels
        self.kernel = next(kernel.name for kernel in kernels if kernel.name.startswith("attention_forward"))
        self._copies = rotate(self.operands)
        heads = spread_evenly(case.batch * case.heads, _SAMPLED_HEADS)
        self.heads = [divmod(head, case.heads) for head in heads]
        self.rows = torch.tensor(spread_evenly(case.length, SAMPLED_ROWS), device=device)
        self._expected = [self._reference(sequence, head) for sequence, head in self.heads]

    def warpfit(self) -> Tensor:
        out: Tensor = warpfit.attention(*next(self._copies), **self.options)
        return out

    def as_bhsd(self, function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[[], Tensor]:
        """Makes a contender of a function that takes and returns (batch, heads, sequence, head size)."""
        if self.case.layout == "bhsd":
            return lambda: function(*next(self._copies))
        return lambda: function(*(tensor.transpose(1, 2) for tensor in next(self._copies))).transpose(1, 2)

    def check(self, out: Tensor) -> None:
        """Raises if a sampled row is wrong by more than rounding to the kernel's types explains.

        It leaves `out` full of NaN. The next call is likely to get the same memory, and must not pass by skipping it.
        """
        actual = torch.stack([self.matrix(out, sequence, head)[self.rows] for sequence, head in self.heads])
        out.fill_(math.nan)
        expected, spread = (torch.stack(parts) for parts in zip(*self._expected, strict=True))
        error = float(((actual - expected).square().mean(-1).sqrt() / spread).max())
        limit = max(4 * torch.finfo(out.dtype).eps, 2e-5, 0.08 * ("fp8" in self.kernel), 0.04 * ("int8" in self.kernel))
        if not error <= limit:
            raise RuntimeError(f"wrong result: a row's relative error is {error:.2g}, and the limit is {limit:.2g}")

    def matrix(self, tensor: Tensor, sequence: int, head: int) -> Tensor:
        return tensor[sequence, :, head] if self.case.layout == "bshd" else tensor[sequence, head]

    def scores(self, sequence: int, head: int, q: Tensor, k: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
        """Of some queries and keys of one head, which have the numbers `rows` and `keys`."""
        case = self.case
        scores = q @ k.T / math.sqrt(case.head_dim)
        if case.softcap is not None:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        if case.alibi:
            distance = (rows[:, None] + (case.kv_length - case.length) - keys).abs()
            scores = scores - self.options["alibi_slopes"][head].double() * distance
        first, end = case.visible_range(rows[:, None])
        hidden = (keys < first) | (keys >= end) | (keys >= int(case.unmasked_keys("cpu")[sequence]))
        return scores.masked_fill(hidden, -math.inf)

    def _reference(self, sequence: int, head: int) -> tuple[Tensor, Tensor]:
        """The sampled rows of one head, and the standard deviation that each has over the choice of values."""
        case, rows = self.case, self.rows
        key_head = head // (case.heads // case.kv_heads)
        q = self.matrix(self.operands[0], sequence, head)[rows].double()
        k, v = (self.matrix(tensor, sequence, key_head).double() for tensor in self.operands[1:])
        scores = self.scores(sequence, head, q, k, rows, torch.arange(case.kv_length, device=rows.device))
        lse = scores.logsumexp(-1, keepdim=True)
        if case.sinks:
            lse = torch.logaddexp(lse, self.options["sinks"][head].double())
        weights = (scores - lse).exp().nan_to_num(0)
        return weights @ v, weights.norm(dim=-1).clamp(min=1e-3)


def spread_evenly(size: int, count: int) -> list[int]:
    """Up to `count` evenly spaced indices, the first and the last among them."""
    return sorted({index * (size - 1) // (count - 1) for index in range(count)})
