"""AQLM's results, against a dense float64 layer.

Each scheme is a kernel of its own, so emulated GPUs take a case for each branch, and real ones the sweeps.
"""

import random

import pytest
import torch

import warpfit
from support import aqlm
from support.gradients import normal_like
from support.inputs import amid_nans
from support.views import spread
from warpfit import _operator

HALF = torch.float16
UNUSUAL = [(3, 5, 3, 2), (2, 12, 4)]
ONE_OF_EACH = pytest.mark.targets("cpu", "emulated-h100", "gpu")
ROWS = (1, 3, 16, 130)  # Each has a kernel of its own.
ROWS_AND_PINS = [*((rows, "") for rows in ROWS), (3, "table"), (20, ""), (130, "dequantize")]


def kernels_of(x, layer):
    return [kernel.name for kernel in warpfit.explain(warpfit.aqlm.linear, x, **layer).kernels]


@pytest.mark.targets("cpu", "emulated-h100", "gpu", "gpu-as-t4")
@pytest.mark.parametrize("scheme", [*aqlm.PUBLISHED, *UNUSUAL], ids=str)
def test_every_scheme_matches_the_dense_layer(target, scheme):
    types = {"cpu": (HALF, torch.bfloat16, torch.float32), "gpu": (HALF, torch.bfloat16)}
    for dtype in types.get(target.name, (HALF,)):
        layer = aqlm.random_layer(scheme, 384, 24, dtype, target.device)
        for rows in (1, 12) if target.profile else (1, 3, 12, 130):
            aqlm.check_linear(aqlm.random_input(rows, layer), layer)
        aqlm.check_dequantize(layer)
        for rows in (1, 12):
            aqlm.check_linear_gradients(aqlm.random_input(rows, layer), layer)


@pytest.mark.sanitize
@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize(
    ("scheme", "rows", "width", "height", "pin", "kernel"),
    [
        pytest.param("2x8", 1, 576, 75, "", "table", id="last-strip-short"),
        pytest.param("2x8", 1, 576, 1100, "table:sms=1,tables=4", "table", id="four-tables-and-many-features"),
        pytest.param("2x8", 1, 6464, 500, "table:sms=26,tables=2", "table", id="many-strips-joined"),
        pytest.param("2x8", 3, 3392, 300, "table:sms=28,tables=2,rows=2", "table", id="pairs-of-rows-joined"),
        pytest.param("2x8", 3, 576, 300, "table:sms=1,tables=4,rows=2", "table", id="pairs-of-rows-in-parts"),
        pytest.param("2x8", 3, 1088, 700, "mma:sms=1", "mma", id="idle-warp-and-many-passes"),
        pytest.param("2x8", 7, 576, 75, "", "mma", id="eight-rows"),
        pytest.param((2, 7, 24), 2, 192, 40, "table", "table", id="short-codes-and-an-odd-group"),
        pytest.param("2x8", 19, 4160, 70, "mma:sms=4", "mma", id="two-strips-and-two-batches"),
        pytest.param("1x16", 2, 1024, 300, "mma:parts=5,sms=5", "mma", id="codebook-in-parts"),
        pytest.param("1x16", 16, 512, 150, "mma:parts=5,sms=5,warps=16", "mma", id="shortest-ring"),
        pytest.param("1x16", 7, 1472, 90, "mma:parts=5,sms=5,strips=1", "mma", id="eight-warps-and-odd-teams"),
        pytest.param("1x16", 4, 1984, 300, "mma:parts=5,sms=5", "mma", id="deferred-sums-round-the-ring"),
        pytest.param("2x8", 7, 576, 166, "wgmma:sms=2,parts=1", "wgmma", id="idle-warps-and-a-short-step"),
        pytest.param("2x8", 27, 1088, 150, "wgmma:parts=3", "wgmma", id="uneven-parts"),
        pytest.param("2x8", 300, 192, 366, "wgmma:sms=4,rows=160,joins=1", "wgmma", id="shared-last-wave"),
        pytest.param("1x8", 70, 384, 300, "wgmma:sms=1,rows=64", "wgmma", id="one-codebook-and-many-tiles"),
        pytest.param((4, 6, 16), 20, 320, 40, "wgmma", "wgmma", id="four-short-codebooks"),
        pytest.param("1x16", 29, 840, 300, "gather:strips=2,sms=2", "gather", id="gathered-in-strips"),
        pytest.param("1x16", 450, 72, 20, "", "gather", id="gathered-for-two-batches"),
        pytest.param("1x16g16", 130, 208, 75, "", "gather", id="gathered-with-a-short-step"),
        pytest.param("2x8", 5, 1096, 20, "", "general", id="odd-width"),
        pytest.param("2x8", 130, 200, 75, "", "dequantize", id="many-rows"),
    ],
)
def test_the_edges_of_each_kernel(target, scheme, rows, width, height, pin, kernel, monkeypatch):
    if kernel == "wgmma" and target.name == "gpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setenv("WARPFIT_KERNEL", pin)
    layer = aqlm.random_layer(scheme, width, height, HALF, target.device)
    x, _ = amid_nans(aqlm.random_input(rows, layer))
    assert kernels_of(x, layer)[0] == f"aqlm_{kernel}"
    aqlm.check_linear(x, layer)


@pytest.mark.sanitize
@pytest.mark.targets("emulated-a100", "gpu-as-a100")
def test_entries_are_gathered_without_wgmma(target, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", "gather:sms=1,features=256")
    layer = aqlm.random_layer("1x16", 328, 270, torch.bfloat16, target.device)
    x, _ = amid_nans(aqlm.random_input(20, layer))
    aqlm.check_linear(x, layer)


@pytest.mark.sanitize
@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize(("scheme", "dtype"), [("1x16", HALF), ("1x16g16", torch.bfloat16)], ids=["fp16", "bf16"])
def test_weights_decoded_during_the_product_give_the_same_bits(target, scheme, dtype, monkeypatch):
    on_card = target.kind != "emulated"
    layer = aqlm.random_layer(scheme, 1168 if on_card else 80, 20000 if on_card else 1000, dtype, target.device)
    x = aqlm.random_input(2000 if on_card else 520, layer)
    results = {}
    for overlap in (1, 0):
        monkeypatch.setenv("WARPFIT_KERNEL", f"hopper:overlap={overlap}" + ("" if on_card else ",sms=2"))
        results[kernels_of(x, layer)[1]] = warpfit.aqlm.linear(x, **layer)
    aqlm.assert_linear(results["aqlm_gemm"], x, layer)
    assert torch.equal(results["aqlm_gemm"], results["gemm_hopper"])


@pytest.mark.targets("emulated-t4", "gpu-as-t4")
@pytest.mark.parametrize(("rows", "pin"), [(1, ""), (2, "table"), (3, ""), (12, "")])
def test_2x8_runs_from_64_kib_of_shared_memory(target, rows, pin, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", pin)
    layer = aqlm.random_layer("2x8", 576, 75, HALF, target.device)
    x = aqlm.random_input(rows, layer)
    for gpu in (None, "rtx2080ti"):
        kernel = warpfit.explain(warpfit.aqlm.linear, x, **layer, gpu=gpu).kernels[0]
        assert layer["codebooks"].nbytes <= kernel.shared_bytes <= 65536
        assert kernel.name == "aqlm_table" or "Placement::replicated" in kernel.config
    aqlm.check_linear(x, layer)


@pytest.mark.targets("emulated-t4", "emulated-a6000", "gpu-as-t4")
def test_bf16_keeps_its_range(target):
    layer = aqlm.random_layer("2x8", 256, 40, torch.bfloat16, target.device)
    layer["codebooks"] *= 2.0**-30
    aqlm.check_linear(aqlm.random_input(3, layer) * 2.0**30, layer)


@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize(("rows", "pin"), [(2, "table"), (20, "")])
def test_bf16_keeps_its_range_where_it_holds_products_or_weights(target, rows, pin, monkeypatch):
    if target.name == "gpu" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs tensor cores that take bf16")
    monkeypatch.setenv("WARPFIT_KERNEL", pin)
    layer = aqlm.random_layer("2x8", 256, 40, torch.bfloat16, target.device)
    layer["codebooks"] *= 2.0**-30
    layer["scales"] *= 2.0**-40
    aqlm.check_linear(aqlm.random_input(rows, layer) * 2.0**70, layer)


@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize(
    ("entries", "scale", "row_sizes", "outlier"),
    [
        pytest.param(2.0**-13, 2.0**8, (2.0**11, 2.0**-9), 1, id="unlike-rows"),
        pytest.param(10, 2.0**-12, (1e4, 1), 1, id="products-overflow"),
        pytest.param(10, 2.0**-10, (1, 1), 1e4, id="one-massive-activation"),
        pytest.param(1e4, 2.0**-20, (1e4, 1e2), 1, id="largest-entries"),
        pytest.param(1e-3, 2.0**14, (1e-4, 1e-6), 1, id="products-underflow"),
    ],
)
def test_two_rows_of_a_table_keep_their_own_ranges(target, entries, scale, row_sizes, outlier, monkeypatch):
    """Entries and inputs are normal, with these deviations."""
    monkeypatch.setenv("WARPFIT_KERNEL", "table")
    layer = aqlm.random_layer("2x8", 576, 40, HALF, target.device, bias=False)
    layer["codebooks"] = normal_like(layer["codebooks"], 3) * entries
    layer["scales"] *= scale
    x = aqlm.random_input(2, layer) * torch.tensor(row_sizes, dtype=HALF, device=target.device)[:, None]
    x[0, 77] *= outlier
    exact = aqlm.dense_linear(x, **layer)
    errors = (warpfit.aqlm.linear(x, **layer) - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.max() < torch.finfo(HALF).eps


@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize(
    ("rows", "width", "height"), [(1, 64, 1), (1, 576, 75), (1, 6464, 1001), (2, 1088, 17), (3, 3392, 700)]
)
def test_joined_strips_leave_no_mark_for_a_later_call(target, rows, width, height, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", "table:sms=30,tables=2,rows=2")
    workspaces, allocate = [], _operator._allocate_workspace
    monkeypatch.setattr(
        _operator, "_allocate_workspace", lambda *args: workspaces.append(allocate(*args).zero_()) or workspaces[-1]
    )
    layer = aqlm.random_layer("2x8", width, height, HALF, target.device)
    x = aqlm.random_input(rows, layer)
    assert kernels_of(x, layer) == ["aqlm_table"]
    aqlm.check_linear(x, layer)
    (workspace,) = workspaces
    assert not workspace.view(torch.uint8).any()


@pytest.mark.targets("gpu")
def test_strips_are_joined_alike_while_other_streams_take_the_sms(target):
    layer = aqlm.random_layer("2x8", 11008, 4096, HALF, target.device)
    x = aqlm.random_input(1, layer)
    alone = aqlm.check_linear(x, layer)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(8)]:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            results += [warpfit.aqlm.linear(x, **layer) for _ in range(100)]
    torch.cuda.synchronize()
    assert torch.stack(results).eq(alone).all()


@pytest.mark.targets("gpu", "gpu-as-a100")
@pytest.mark.parametrize("scheme", ["2x8", "1x16"])
def test_layers_of_a_real_model(target, scheme):
    for width, height in ((4096, 11008), (11008, 4096)):
        layer = aqlm.random_layer(scheme, width, height, HALF, target.device)
        for rows in (1, 16) if target.profile else (1, 4, 8, 16, 29, 300, 1100):
            x = aqlm.random_input(rows, layer)
            assert torch.equal(aqlm.check_linear(x, layer), warpfit.aqlm.linear(x, **layer))


@pytest.mark.targets("cpu", "gpu")
def test_any_width_and_any_code_width(target):
    rng = random.Random(0)
    for bits in range(1, 17):
        count, group, out_group = rng.choice([1, 2, 3, 4]), rng.choice([1, 5, 8, 8, 8, 16]), rng.choice([1, 1, 1, 3])
        width, height = (
            group * rng.choice([rng.randint(1, 200), 64 * rng.randint(1, 9)]),
            out_group * rng.randint(1, 99),
        )
        layer = aqlm.random_layer((count, bits, group, out_group), width, height, HALF, target.device)
        aqlm.check_linear(aqlm.random_input(rng.choice(ROWS), layer), layer)


def _reversed_in_memory(tensor):
    order = range(tensor.ndim)[::-1]
    return tensor.permute(*order).contiguous().permute(*order)


def _misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


VIEWS = {
    "reversed": _reversed_in_memory,
    "misaligned": _misaligned,
    "every_other_row": lambda tensor: tensor.repeat_interleave(2, 0)[::2],
    "broadcast": lambda tensor: tensor[:1].expand_as(tensor),
}


@ONE_OF_EACH
@pytest.mark.parametrize("view", VIEWS)
def test_each_operand_may_have_any_strides(target, view):
    layer = aqlm.random_layer("2x8", 128, 24, HALF, target.device)
    for rows in ROWS if target.kind != "emulated" else (1, 3, 20):
        x = aqlm.random_input(rows, layer)
        aqlm.check_linear(VIEWS[view](x), layer)
        for name, tensor in layer.items():
            aqlm.check_linear(x, layer | {name: VIEWS[view](tensor)})


@ONE_OF_EACH
def test_leading_dimensions_count_as_rows(target):
    layer = aqlm.random_layer("2x8", 128, 24, HALF, target.device)
    x = aqlm.random_input(12, layer).view(3, 4, 128)
    for view in (x[:1, :3], x[:1, :3].transpose(0, 1), x[:, -1:], x[:, :0], x[0, 0], x[None, :, :1]):
        assert aqlm.check_linear(view, layer).shape == (*view.shape[:-1], 24)
    aqlm.check_linear(x, layer)


@ONE_OF_EACH
def test_offsets_past_2_to_the_31(target, vast_memory):
    layer = aqlm.random_layer("2x8", 128, 17, HALF, target.device)
    layer["codes"] = spread(vast_memory.view(torch.int8), layer["codes"], 0, 1)
    aqlm.check_linear(aqlm.random_input(1, layer), layer)
    for rows in (3, 17):
        aqlm.check_linear(spread(vast_memory, aqlm.random_input(rows, layer), 0, 0), layer)
    aqlm.check_dequantize(layer)


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("pin", ["", "table", "mma", "general"])
def test_more_rows_than_a_grid_has_in_y(target, pin, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", pin)
    layer = aqlm.random_layer("2x8", 64, 9, HALF, target.device)
    aqlm.check_linear(aqlm.random_input(2**20 + 3, layer), layer)


@ONE_OF_EACH
@pytest.mark.parametrize(("rows", "width", "height"), [(0, 64, 8), (3, 0, 8), (130, 0, 8), (3, 64, 0)])
def test_empty_sizes(target, rows, width, height):
    layer = aqlm.random_layer("2x8", width, height, HALF, target.device)
    x = aqlm.random_input(rows, layer)
    assert torch.equal(warpfit.aqlm.linear(x, **layer), layer["bias"].expand(rows, height))
    aqlm.check_dequantize(layer)
    aqlm.check_linear_gradients(x, layer)


@ONE_OF_EACH
@pytest.mark.parametrize(("rows", "pin"), ROWS_AND_PINS)
def test_scales_and_bias_are_optional_and_sums_are_wide(target, rows, pin, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", pin)
    layer = aqlm.random_layer("2x8", 576, 24, HALF, target.device, bias=False)
    aqlm.check_linear(aqlm.random_input(rows, layer), layer | {"scales": None})
    layer["codebooks"].fill_(512.0)
    layer["scales"].fill_(2.0**-12)
    assert warpfit.aqlm.linear(aqlm.random_input(rows, layer).fill_(128.0), **layer).eq(576 * 32).all()


@ONE_OF_EACH
@pytest.mark.parametrize(("rows", "pin"), ROWS_AND_PINS)
def test_a_nan_reaches_only_what_depends_on_it(target, rows, pin, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", pin)
    layer = aqlm.random_layer("2x8", 576, 24, HALF, target.device)
    layer["codes"][layer["codes"] == 0] = 1
    layer["codes"][5, -1, 1] = 0
    layer["codebooks"][:, 0] = torch.nan
    x = aqlm.random_input(rows, layer)
    x[1:2, 7] = torch.nan
    assert torch.equal(warpfit.aqlm.linear(x, **layer).isnan(), aqlm.dense_linear(x, **layer).isnan())


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("scheme", ["2x8", "1x16"])
def test_calls_that_overlap_wait_for_their_input(target, scheme):
    layer = aqlm.random_layer(scheme, 4096, 4096, HALF, target.device, bias=False)
    for rows in (1, 4, 40):
        results = []
        for pause in (torch.cuda.synchronize, lambda: None):
            x = aqlm.random_input(rows, layer)
            torch.cuda._sleep(10**7)
            for _ in range(24):
                x = warpfit.aqlm.linear(x, **layer)
                pause()
            results.append(x)
        assert torch.equal(*results)
