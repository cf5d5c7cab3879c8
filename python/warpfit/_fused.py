"""The fused GEMM operations for one rank, given its peers' buffers. include/warpfit/parallel.hpp has the rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit._gemm import INPUTS, check_arguments, product_tensors, result_type
from warpfit._operator import Operator, Options, Tensors

_PEERS = "int rank, int[] buffers, int buffer_bytes, float timeout, int ranks_on_device, float simulated_link_rate"


class Peers(NamedTuple):
    """warpfit::parallel::Peers. For planning alone, the addresses may be 0."""

    rank: int
    buffers: Sequence[int]  # The address of each rank's.
    buffer_bytes: int
    timeout: float = 60.0
    ranks_on_device: int = 1
    simulated_link_rate: float = 0.0


def buffer_bytes(rows: int, row_bytes: int) -> int:
    """As warpfit::parallel::buffer_bytes."""
    return 1024 + rows * ((row_bytes + 16 + 127) // 128 * 128)


def _peer_arguments(rank: int, buffers: Sequence[int], *others: float) -> tuple[float, ...]:
    return rank, len(buffers), *others, *buffers


class _AllGatherGemm(Operator):
    name = "parallel.all_gather_gemm"
    inputs = INPUTS
    options = f"ScalarType? out_dtype, bool return_gathered, {_PEERS}"
    output_count = 2

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        a, weight = inputs[:2]
        dtype = result_type(self.name, a, weight, options[0])
        rows = a.shape[0] * len(options[3])
        return a.new_empty(rows, weight.shape[0], dtype=dtype), a.new_empty(rows, a.shape[1]) if options[1] else None

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> Any:
        out, gathered = outputs
        return *product_tensors(inputs, out), gathered, *_peer_arguments(*options[2:])


class _GemmReduceScatter(Operator):
    name = "parallel.gemm_reduce_scatter"
    inputs = INPUTS
    options = f"ScalarType? out_dtype, {_PEERS}"
    output_count = 1

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        a, weight = inputs[:2]
        dtype = result_type(self.name, a, weight, options[0])
        return (a.new_empty(a.shape[0] // max(len(options[2]), 1), weight.shape[0], dtype=dtype),)

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> Any:
        return *product_tensors(inputs, outputs[0]), *_peer_arguments(*options[1:])


ALL_GATHER_GEMM = _AllGatherGemm()
GEMM_REDUCE_SCATTER = _GemmReduceScatter()


def all_gather_gemm(
    a: Tensor,
    weight: Tensor,
    peers: Peers,
    *,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_gathered: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`warpfit.gemm` of all ranks' `a`, one below the other, with this rank's weight; and those rows, if asked for."""
    check_arguments(ALL_GATHER_GEMM.name, a, weight, out_dtype)
    inputs = a, weight, bias, a_scale, weight_scale
    out, gathered = ALL_GATHER_GEMM.call(inputs, (out_dtype, return_gathered, *peers))
    return out, gathered if return_gathered else None


def gemm_reduce_scatter(
    a: Tensor,
    weight: Tensor,
    peers: Peers,
    *,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """This rank's rows of the sum of all ranks' `warpfit.gemm`, plus its bias."""
    check_arguments(GEMM_REDUCE_SCATTER.name, a, weight, out_dtype)
    out: Tensor = GEMM_REDUCE_SCATTER.call((a, weight, bias, a_scale, weight_scale), (out_dtype, *peers))[0]
    return out
