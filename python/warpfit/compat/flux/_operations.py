"""Flux's three dense operations. As there, they have no gradients. Each result is a new tensor."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from warpfit._gemm import gemm
from warpfit.compat._refusals import refusal
from warpfit.compat.flux._options import AllGatherOption, ReduceScatterOption
from warpfit.parallel import Context, all_gather_gemm, gemm_reduce_scatter

_Maybe = Tensor | None

# Flux has no call that frees its buffers, so all of a group's operations share one context for good. A destroyed
# group must be free to go: if its threads outlive the interpreter, they may abort the process.
_contexts: WeakKeyDictionary[dist.ProcessGroup, Context] = WeakKeyDictionary()


def init_flux_shm(pg: dist.ProcessGroup) -> None:
    """Connects the group's ranks, each with its current GPU. An operation's constructor does so too."""
    if pg not in _contexts:
        _contexts[pg] = Context(pg)


class GroupBarrier:
    def __init__(self, process_group: dist.ProcessGroup, ring_mode: bool = False) -> None:
        self._group = process_group

    def barrier_all(self, stream: int | None = None) -> None:
        """Waits on the host, for this rank's GPU and then for the other ranks."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        dist.barrier(self._group)


class _Product:
    def __init__(self, input_dtype: torch.dtype, output_dtype: torch.dtype | None, transpose_weight: bool) -> None:
        self._input_dtype, self._output_dtype, self._transposed = input_dtype, output_dtype, transpose_weight

    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        raise NotImplementedError

    def profiling(self, *args: Any, prof_ctx: object = None, **keywords: Any) -> Tensor:
        """`forward`: there are no candidates to time."""
        if prof_ctx is not None:
            raise refusal(f"flux.{type(self).__name__}.profiling", "prof_ctx", "`warpfit explain` shows the plan")
        return self.forward(*args, **keywords)

    def _operands(self, input: Tensor, weight: Tensor, transposed: bool, output_scale: _Maybe) -> tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise refusal(self._name(), "output_scale", "multiply weight_scale by it")
        if input.dtype != self._input_dtype or input.ndim != 2 or weight.ndim != 2:
            raise ValueError(
                f"{self._name()}: input is {tuple(input.shape)} of {input.dtype}, and weight {tuple(weight.shape)}; "
                f"they must be matrices, and input must have the type {self._input_dtype}"
            )
        input, weight = input.detach(), weight.detach().T if transposed else weight.detach()
        if torch.float8_e5m2 in (input.dtype, weight.dtype):  # bfloat16 holds both kinds of FP8 exactly.
            return input.bfloat16(), weight.bfloat16()
        return input, weight

    def _check_size(self, what: str, size: int, name: str, declared: int, *, exactly: bool = True) -> None:
        if size > declared or (exactly and size != declared):
            raise ValueError(
                f"{self._name()}: there are {size} {what}, and the constructor was given {name}={declared}"
            )

    def _name(self) -> str:
        return f"flux.{type(self).__name__}.forward"

    def _multiply(self, product: Any, bias: _Maybe, into: _Maybe, scales: tuple[_Maybe, _Maybe]) -> Tensor:
        """`product` takes the keywords of `warpfit.gemm`, whose bias is a single row. Flux's may be a matrix."""
        is_row = bias is not None and (bias.ndim == 1 or bias.shape[0] == 1) and bias.is_floating_point()
        row = bias.detach().flatten() if bias is not None and is_row else None
        out: Tensor = product(bias=row, a_scale=scales[0], weight_scale=scales[1], out_dtype=self._output_dtype)
        if bias is not None and not is_row:
            out += bias.detach()
        return out if into is None else into.copy_(out)


# fmt: off
class GemmOnly(_Product):
    """`warpfit.gemm`."""

    def __init__(
        self, input_dtype: torch.dtype, weight_dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None, transpose_weight: bool = False, use_fp8_gemm: bool = False,
    ) -> None:
        super().__init__(input_dtype, output_dtype, transpose_weight)

    def forward(
        self, input: Tensor, weight: Tensor, bias: _Maybe = None, output_buf: _Maybe = None, input_scale: _Maybe = None,
        weight_scale: _Maybe = None, output_scale: _Maybe = None, fast_accum: bool = False,
    ) -> Tensor:
        a, weight = self._operands(input, weight, self._transposed, output_scale)

        def product(**options: Any) -> Tensor:
            if options["out_dtype"] is None and a.dtype == torch.int8 and input_scale is None and weight_scale is None:
                options["out_dtype"] = torch.int32
            return gemm(a, weight, **options)

        return self._multiply(product, bias, output_buf, (input_scale, weight_scale))


class AGKernel(_Product):
    """`warpfit.parallel.all_gather_gemm`."""

    def __init__(
        self, tp_group: dist.ProcessGroup, nnodes: int, full_m: int, n_dim: int, k_dim: int, input_dtype: torch.dtype,
        output_dtype: torch.dtype | None = None, use_pdl: bool = False, *, transpose_weight: bool = False,
        local_copy: bool = True,
    ) -> None:
        """`transpose_weight` and `local_copy` are from earlier releases. The local rows are always copied."""
        super().__init__(input_dtype, output_dtype, transpose_weight)
        init_flux_shm(tp_group)
        self._context, self._sizes = _contexts[tp_group], (full_m, n_dim, k_dim)

    def forward(
        self, input: Tensor, weight: Tensor, bias: _Maybe = None, output: _Maybe = None, input_scale: _Maybe = None,
        weight_scale: _Maybe = None, output_scale: _Maybe = None, fast_accum: bool = False,
        transpose_weight: bool = False, all_gather_option: AllGatherOption | None = None, gathered_input: _Maybe = None,
    ) -> Tensor:
        if all_gather_option is not None and all_gather_option.input_buffer_copied:
            raise refusal(self._name(), "input_buffer_copied", "pass the rows as `input`")
        a, weight = self._operands(input, weight, transpose_weight or self._transposed, output_scale)
        self._check_size("rows in all", len(a) * self._context.world_size, "full_m", self._sizes[0], exactly=False)
        self._check_size("rows of weight", weight.shape[0], "n_dim", self._sizes[1])
        self._check_size("columns of input", a.shape[1], "k_dim", self._sizes[2])

        def product(**options: Any) -> Any:
            if gathered_input is None:
                return all_gather_gemm(a, weight, self._context, **options)
            out, gathered = all_gather_gemm(a, weight, self._context, return_gathered=True, **options)
            gathered_input.copy_(gathered)
            return out

        return self._multiply(product, bias, output, (input_scale, weight_scale))

    def gemm_only(
        self, input: Tensor, weight: Tensor, bias: _Maybe = None, input_scale: _Maybe = None,
        weight_scale: _Maybe = None, output_scale: _Maybe = None, fast_accum: bool = False,
        transpose_weight: bool = False,
    ) -> Tensor:
        """The product of rows that have been gathered already."""
        alone = GemmOnly(self._input_dtype, None, self._output_dtype, transpose_weight or self._transposed)
        return alone.forward(input, weight, bias, None, input_scale, weight_scale, output_scale)

    def reset_signals(self) -> None:
        """Signals need no reset."""

    def copy_local(self, input: Tensor) -> None:
        """`forward` copies the rows that it is given."""


class GemmRS(_Product):
    """`warpfit.parallel.gemm_reduce_scatter`, which always adds the ranks' parts in float32 and in a fixed order."""

    def __init__(
        self, tp_group: dist.ProcessGroup, nnodes: int, max_m: int, n_dim: int, input_dtype: torch.dtype,
        output_dtype: torch.dtype | None = None, transpose_weight: bool = False, fuse_reduction: bool = False,
        ring_reduction: bool = False,
    ) -> None:
        super().__init__(input_dtype, output_dtype, transpose_weight)
        init_flux_shm(tp_group)
        self._group, self._context, self._sizes = tp_group, _contexts[tp_group], (max_m, n_dim)

    def forward(
        self, input: Tensor, weight: Tensor, bias: _Maybe = None, input_scale: _Maybe = None,
        weight_scale: _Maybe = None, output_scale: _Maybe = None, fast_accum: bool = False,
        reduce_scatter_option: ReduceScatterOption | None = None,
    ) -> Tensor:
        """With 16 bits, every rank adds its own (M, N) bias to the sum. With 8, all pass a row and rank 0's counts."""
        a, weight = self._operands(input, weight, self._transposed, output_scale)
        self._check_size("rows of input", len(a), "max_m", self._sizes[0], exactly=False)
        self._check_size("rows of weight", len(weight), "n_dim", self._sizes[1])
        if bias is not None and input.element_size() == 1:
            bias = bias.detach().flatten().clone()
            dist.broadcast(bias, dist.get_global_rank(self._group, 0), self._group)
        elif bias is not None:
            # As more columns of this rank's product, the bias needs no collective that the others must join.
            identity = torch.eye(len(weight), dtype=a.dtype, device=a.device)
            a = torch.cat([a, bias.detach().to(a.dtype).expand(len(a), len(weight))], 1)
            weight, bias = torch.cat([weight, identity], 1), None
        scales = {"a_scale": input_scale, "weight_scale": weight_scale}
        return gemm_reduce_scatter(a, weight, self._context, bias=bias, out_dtype=self._output_dtype, **scales)

    def forward_reduce_scatter(self, input: Tensor, weight: Tensor, bias: _Maybe = None) -> Tensor:
        """The last of Flux's separate steps. Here it does them all."""
        return self.forward(input, weight, bias)

    def forward_barrier(self, input: Tensor, weight: Tensor, bias: _Maybe = None) -> None:
        """Every call begins with a meeting of its own."""

    def zero_buffers(self) -> None:
        """Buffers need no clearing."""
# fmt: on
