"""Attention over a KV cache on the command line."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import warpfit
from warpfit._cli.operations import Call, Flags, Operation, Row, Suite
from warpfit._cli.operations.attention import case as dense
from warpfit._cli.operations.attention.suites import row_of
from warpfit._cli.timing import rotate, time_in_turns

_FLAGS: Mapping[str, Mapping[str, Any]] = {
    "--batch": dense.FLAGS["--batch"],
    "--heads": dense.size_flag("query heads (default: 32)"),
    "--kv-heads": dense.size_flag("key and value heads (default: 8)"),
    "--length": dense.size_flag("queries in a sequence (default: 1)"),
    "--kv-length": dense.size_flag("capacity of a sequence's cache (default: 8192)"),
    **{flag: dense.FLAGS[flag] for flag in ("--head-dim", "--dtype", "--softcap")},
    "--page-size": dense.size_flag("tokens in a page (default: no pages)"),
    "--fp8": {"action": "store_true", "help": "keep the cache in FP8"},
    "--append": {"action": "store_true", "help": "append a token for each query"},
    "--rotary": {"action": "store_true", "help": "append, and rotate by tables of the operands' type"},
    "--uneven": {"action": "store_true", "help": "halve the length from each sequence to the next, in rounds of six"},
}


@dataclass(frozen=True)
class Case:
    """The fields are the flags above. Every call is causal."""

    batch: int = 1
    kv_length: int = 8192
    heads: int = 32
    kv_heads: int = 8
    length: int = 1
    head_dim: int = 128
    dtype: str = "bf16"
    softcap: float | None = None
    page_size: int = 0
    fp8: bool = False
    append: bool = False
    rotary: bool = False
    uneven: bool = False

    def key_counts(self) -> list[int]:
        """For each sequence, new tokens included."""
        halvings = (index % 6 if self.uneven else 0 for index in range(self.batch))
        return [max(self.kv_length >> count, self.length) for count in halvings]

    def operands(self, device: str) -> dict[str, Any]:
        """The call's keyword arguments. Only the index tensors are filled in."""
        if self.length > self.kv_length:
            raise ValueError(f"--length is {self.length}; it must be at most --kv-length, which is {self.kv_length}")
        dtype = dense.DTYPES[self.dtype]

        def tokens(first: int, second: int, heads: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(first, second, heads, self.head_dim, dtype=dtype, device=device)

        call: dict[str, Any] = {
            "q": tokens(self.batch, self.length, self.heads),
            "causal": True,
            "softcap": self.softcap,
        }
        slots = self.page_size or self.kv_length
        pages = self.batch * math.ceil(self.kv_length / slots)
        for name in ("k_cache", "v_cache"):
            call[name] = tokens(pages, slots, self.kv_heads, torch.float8_e4m3fn if self.fp8 else dtype)
        if self.page_size:
            call["page_table"] = torch.randperm(pages, device=device).int().view(self.batch, -1)
        if self.append or self.rotary:
            call |= {name: tokens(self.batch, self.length, self.kv_heads) for name in "kv"}
        if self.rotary:
            shape = self.kv_length, self.head_dim // 2
            call |= {name: torch.empty(shape, dtype=dtype, device=device) for name in ("rotary_cos", "rotary_sin")}
        lengths = torch.empty(self.batch, dtype=torch.int32, device=device)
        if device != "meta":
            lengths.copy_(torch.tensor(self.key_counts()) - (self.length if "k" in call else 0))
        return call | {"lengths": lengths}

    def call(self) -> Call:
        operands = self.operands("meta")
        tensors = [operands.pop(name) for name in ("q", "k_cache", "v_cache", "lengths")]
        return Call(warpfit.attention_with_cache, tensors, operands)

    def read_bytes(self) -> int:
        size = 1 if self.fp8 else dense.DTYPES[self.dtype].itemsize
        return 2 * sum(self.key_counts()) * self.kv_heads * self.head_dim * size

    def useful_flop(self) -> float:
        scores = sum(self.length * (keys - (self.length - 1) / 2) for keys in self.key_counts())
        return 4 * scores * self.heads * self.head_dim


class Workload:
    """Random normal operands for a case, and the float64 result for the last query of its first and last sequence."""

    def __init__(self, case: Case, device: str) -> None:
        self.case = case
        self.call = call = case.operands(device)
        generator = torch.Generator(device).manual_seed(0)
        for name in sorted({"q", "k", "v", "k_cache", "v_cache"} & call.keys()):
            call[name].copy_(torch.randn(call[name].shape, dtype=call["q"].dtype, device=device, generator=generator))
        if case.rotary:  # Half a turn, which only changes signs.
            call["rotary_cos"].fill_(-1)
            call["rotary_sin"].zero_()
        plan = warpfit.explain(warpfit.attention_with_cache, **call)
        self.kernels = [kernel.name for kernel in plan.kernels]
        self._copies = rotate([call.pop("k_cache"), call.pop("v_cache")])
        self._sequences = sorted({0, case.batch - 1})
        self._expected = torch.stack([self._reference(sequence) for sequence in self._sequences])

    def warpfit(self) -> Tensor:
        k_cache, v_cache = next(self._copies)
        out: Tensor = warpfit.attention_with_cache(k_cache=k_cache, v_cache=v_cache, **self.call)
        return out

    def dense(self) -> Tensor:
        return warpfit.attention(self.call["q"], *next(self._copies), causal=True)

    def cudnn(self) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (self.call["q"], *next(self._copies)))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)

    def check(self, out: Tensor) -> None:
        """It leaves `out` full of NaN, so that the next call cannot pass by skipping it."""
        error = float((out[self._sequences, -1] - self._expected).norm() / self._expected.norm())
        out.fill_(math.nan)
        if not error <= (limit := max(4 * torch.finfo(out.dtype).eps, 2e-5)):
            raise RuntimeError(f"wrong result: the relative error is {error:.2g}, and the limit is {limit:.2g}")

    def _reference(self, sequence: int) -> Tensor:
        case, call = self.case, self.call
        pages = call["page_table"][sequence].tolist() if case.page_size else [sequence]
        count = case.key_counts()[sequence]
        k, v = (
            cache.view(torch.uint8)[pages].view(cache.dtype).flatten(0, 1)[:count].double()
            for cache in next(self._copies)
        )
        q = call["q"][sequence, -1].double().unflatten(0, (case.kv_heads, -1))
        if "k" in call:
            stored = torch.float8_e4m3fn if case.fp8 else call["q"].dtype
            k[-case.length :], v[-case.length :] = (call[name][sequence].to(stored).double() for name in "kv")
        if case.rotary:
            for turned in (q, k[-case.length :]):
                turned[..., : case.head_dim // 2 * 2] *= -1
        scores = torch.einsum("hgd,khd->hgk", q, k) / math.sqrt(case.head_dim)
        if case.softcap is not None:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        return torch.einsum("hgk,khd->hgd", scores.softmax(-1), v).flatten(0, 1)


def _row(label: str, case: Case, yardstick: str | None, work: Callable[[Case], float], device: str = "cuda") -> Row:
    """The yardstick gets a full cache of q's type without pages, and is credited with that work."""
    workloads = {"warpfit": Workload(case, device)}
    contenders = {"warpfit": workloads["warpfit"].warpfit}
    if yardstick is not None:
        plain = replace(case, page_size=0, fp8=False, append=False, rotary=False, uneven=False)
        other = workloads[yardstick] = workloads["warpfit"] if plain == case else Workload(plain, device)
        contenders[yardstick] = other.cudnn if yardstick == "cuDNN" else other.dense
    timings = time_in_turns(contenders, lambda name, out: workloads[name].check(out), device)
    kernel = next(name for name in workloads["warpfit"].kernels if not name.endswith("_append"))
    return row_of(label, kernel, timings, lambda name, timing: work(workloads[name].case) / timing.seconds)


def _gigabytes(case: Case) -> float:
    return case.read_bytes() / 1e9


def _decode() -> Iterator[Row]:
    for page_size, (batch, keys) in itertools.product((0, 16), ((1, 32768), (16, 8192), (64, 2048))):
        label = f"{batch} x {keys // 1024}k" + (f", pages of {page_size}" if page_size else "")
        yield _row(label, Case(batch, keys, page_size=page_size), "cuDNN", _gigabytes)


def _decode_options() -> Iterator[Row]:
    paged = Case(16, 8192, page_size=16)
    variants = {
        "append, rotary": replace(paged, rotary=True),
        "pages of 1": replace(paged, page_size=1),
        "FP8": replace(paged, fp8=True),
        "lengths from 1k to 32k": replace(paged, kv_length=32768, uneven=True),
    }
    for label, case in variants.items():
        yield _row(label, case, "cuDNN", _gigabytes)


def _prefill() -> Iterator[Row]:
    for length in (512, 2048):
        case = Case(2, 8192, length=length, page_size=16, rotary=True)
        yield _row(f"{length} new tokens", case, "attention", lambda case: case.useful_flop() / 1e12)


def _own_suite(flags: Flags) -> Suite:
    case = Case(**flags)
    device = "cuda" if torch.cuda.is_available() and case.dtype != "fp32" else "cpu"
    yardstick = "cuDNN" if device == "cuda" and case.length == 1 and case.softcap is None else None
    return Suite(
        "own",
        f"Reading a KV cache on the {'GPU' if device == 'cuda' else 'CPU'}, {case.dtype}",
        "GB/s",
        ["warpfit", yardstick] if yardstick else ["warpfit"],
        lambda: [_row(f"{case.batch} x {case.kv_length}", case, yardstick, _gigabytes, device)],
        needs_gpu=device == "cuda",
    )


def _common_calls() -> Iterator[Call]:
    for dtype, head_dim, page_size, length in itertools.product(("fp16", "bf16"), (64, 128), (0, 16), (1, 8, 16, 512)):
        flags = {"length": length, "head_dim": head_dim, "dtype": dtype, "page_size": page_size, "rotary": True}
        yield from OPERATION.calls_of_any_size(flags)


def _self_test(device: str) -> list[str]:
    dtype = "fp32" if device == "cpu" else "fp16"
    workload = Workload(Case(3, 1000, 4, 2, 2, 64, dtype, page_size=16, rotary=True, uneven=True), device)
    workload.check(workload.warpfit())
    return workload.kernels


OPERATION = Operation(
    name="attention-with-cache",
    summary="warpfit.attention_with_cache",
    flags=_FLAGS,
    call=lambda flags: Case(**flags).call(),
    common_calls=_common_calls,
    self_test=_self_test,
    suites=[
        Suite("decode", "Decoding, 32/8 heads of 128, bf16", "GB/s", ["warpfit", "cuDNN"], _decode, has_mean=True),
        Suite("decode-options", "Paged decoding at 16 x 8k, bytes read", "GB/s", ["warpfit", "cuDNN"], _decode_options),
        Suite("prefill", "A chunk of a prompt, paged, at 2 x 8k", "TFLOP/s", ["warpfit", "attention"], _prefill),
    ],
    own_suite=_own_suite,
    other_sizes=[{"batch": 1, "length": 1, "kv_length": kv_length} for kv_length in (512, 8192)],
)
