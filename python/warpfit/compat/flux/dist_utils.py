"""Joins the ranks that torchrun has started. Without a GPU it uses gloo, so that a script can be tried anywhere."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


class DistEnv:
    def __init__(self, deterministic: bool = True) -> None:
        self.RANK, self.LOCAL_RANK = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
        self.WORLD_SIZE, self.LOCAL_WORLD_SIZE = (
            int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")
        )
        self.NNODES = self.WORLD_SIZE // self.LOCAL_WORLD_SIZE
        if deterministic:  # First: this imports parts of PyTorch that would keep an existing group alive for good.
            self.setup_deterministic(self.RANK)
        gpus = torch.cuda.device_count()
        if not dist.is_initialized():
            if gpus:
                torch.cuda.set_device(self.LOCAL_RANK % gpus)
            backend = "nccl" if gpus >= self.LOCAL_WORLD_SIZE else "gloo"  # NCCL refuses ranks that share a GPU.
            dist.init_process_group(backend, rank=self.RANK, world_size=self.WORLD_SIZE)

    def setup_deterministic(self, init_seed: int) -> None:
        """Also keeps cuBLAS's sums in float32, so that it can serve as a reference."""
        torch.manual_seed(init_seed + self.RANK)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        for kind in ("fp16", "bf16"):
            setattr(torch.backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction", False)

    def get_world(self) -> Any:
        return dist.group.WORLD

    def new_group(self, ranks: Sequence[int]) -> Any:
        return dist.new_group(list(ranks))


_environments: list[DistEnv] = []


def get_dist_env(deterministic: bool = True) -> DistEnv:
    """The first call decides."""
    if not _environments:
        _environments.append(DistEnv(deterministic))
    return _environments[0]
