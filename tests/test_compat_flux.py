"""The drop-in for Flux."""

import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.group import Group, groups, torchrun
from warpfit.compat import flux

EXAMPLE = Path(__file__).parents[1] / "examples" / "flux_mlp.py"


def whole_numbers(seed, *shape):
    """Small enough that every sum here is exact in 16 bits."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).float()


def follow_conventions(group):
    world, rank = dist.group.WORLD, dist.get_rank()
    a, weight, bias = (whole_numbers(seed, 2, *shape) for seed, shape in enumerate([(8, 32), (16, 32), (8, 16)]))
    own = slice(4 * rank, 4 * rank + 4)

    def mine(tensors, dtype=torch.float16):
        return tensors[rank].to(group.device).to(dtype)

    def check(found, expected, dtype):
        assert found.dtype == dtype
        assert torch.equal(found.float().cpu(), expected)

    scatter, sums = flux.GemmRS(world, 1, 8, 16, torch.float16), (a @ weight.mT).sum(0)
    check(scatter.forward(mine(a), mine(weight), mine(bias)), (sums + bias.sum(0))[own], torch.float16)
    check(scatter.forward(mine(a), mine(weight), mine(bias) if rank else None), (sums + bias[1])[own], torch.float16)
    with pytest.raises(ValueError, match="16 rows of input, and the constructor was given max_m=8"):
        scatter.forward(mine(weight), mine(weight))

    scales = {
        "input_scale": torch.full((8, 1), 0.5).to(group.device),
        "weight_scale": torch.ones(1, 16).to(group.device),
    }
    narrow = mine(a, torch.int8), mine(weight, torch.int8), mine(bias, torch.bfloat16)[:1]
    check(
        flux.GemmRS(world, 1, 8, 16, torch.int8).forward(*narrow, **scales),
        (sums / 2 + bias[0, 0])[own],
        torch.bfloat16,
    )

    gather, rows = flux.AGKernel(world, 1, 16, 16, 32, torch.float16), a.flatten(0, 1)
    output, gathered = (torch.empty(16, n, dtype=torch.float16, device=group.device) for n in (16, 32))
    operands = mine(a), mine(weight).T.contiguous(), mine(bias).repeat(2, 1), output
    assert gather.forward(*operands, transpose_weight=True, gathered_input=gathered) is output
    check(output, rows @ weight[rank].T + bias[rank].repeat(2, 1), torch.float16)
    check(gathered, rows, torch.float16)
    check(gather.gemm_only(gathered, mine(weight)), rows @ weight[rank].T, torch.float16)
    with pytest.raises(NotImplementedError, match="input_buffer_copied"):
        gather.forward(mine(a), mine(weight), all_gather_option=flux.AllGatherOption(input_buffer_copied=True))
    flux.GroupBarrier(world).barrier_all()


@groups(Group("cpu", "aa"), Group("gpu", "aa"))
def test_biases_scales_and_buffers_keep_their_meaning(group):
    group.run(follow_conventions)


def destroy_a_group(group):
    own = dist.new_group()
    flux.init_flux_shm(own)
    watch = weakref.ref(own)
    dist.destroy_process_group(own)
    del own
    assert watch() is None


@groups(Group("cpu", "aa"))
def test_a_destroyed_group_is_not_kept_alive(group):
    group.run(destroy_a_group)


@pytest.mark.targets("cpu", "gpu")
@pytest.mark.parametrize(
    ("dtype", "result"),
    [(torch.float16, torch.float16), (torch.int8, torch.int32), (torch.float8_e5m2, torch.bfloat16)],
)
def test_a_product_alone_has_fluxs_result_type(target, dtype, result):
    a, weight = whole_numbers(0, 5, 32), whole_numbers(1, 16, 32)
    operation, operands = flux.GemmOnly(dtype, dtype), [x.to(target.device).to(dtype) for x in (a, weight)]
    assert flux.bitwise_check(operation.profiling(*operands).cpu(), (a @ weight.T).to(result))
    with pytest.raises(NotImplementedError, match="output_scale"):
        operation.forward(*operands, output_scale=torch.ones(1))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_script_in_fluxs_style_runs_under_torchrun(device):
    assert f"2 ranks on {device} agree with PyTorch" in torchrun(EXAMPLE, gpu=device == "cuda")
