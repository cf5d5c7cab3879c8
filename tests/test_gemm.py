"""warpfit.gemm gives the right product for every type, layout, size and tiling."""

import pytest
import torch

import warpfit
from support.gemm import FP8, NAMES, assert_product, check_gemm, kernel_names, operand, pin, reference, scales
from support.inputs import amid_nans
from warpfit import _native, _operator, _tensors

GPUS = ("emulated-h100", "emulated-t4", "emulated-a6000", "all-gpu")
# Emulated kernels take a second each to compile, so most tests share this one.
SMALL = {"hopper": "block_rows=64,block_columns=64", "portable": "block_rows=32"}
LARGE = {"hopper": "block_rows=128,block_columns=256,cluster_blocks=2", "portable": "block_columns=256"}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def small_tiles(monkeypatch, target):
    if target.kind == "emulated":
        pin(monkeypatch, target, **SMALL)


@pytest.mark.sanitize
@pytest.mark.usefixtures("small_tiles")
def test_any_size(target):
    for m, n, k in [(1, 1, 1), (1, 8, 8), (9, 9, 9), (64, 128, 64), (67, 203, 136), (130, 72, 101), (3, 5, 0)]:
        a, weight = (amid_nans(operand(target, torch.float16, rows, k))[0] for rows in (m, n))
        check_gemm(a, weight)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (0, 0, 0)], ids=str)
def test_empty_outputs(target, shape):
    m, n, k = shape
    check_gemm(operand(target, torch.float16, m, k), operand(target, torch.float16, n, k))


@pytest.mark.sanitize
@pytest.mark.targets(*GPUS)
def test_blocks_take_tile_after_tile(monkeypatch, target):
    """Two SMs for ten tiles or more, in bands, with fewer steps than a result has pieces and with more."""
    pin(monkeypatch, target, **{family: f"{settings},sms=2,splits=1" for family, settings in LARGE.items()})
    for m, n, k in [(600, 520, 72), (260, 264, 600)]:
        check_gemm(operand(target, torch.float16, m, k), operand(target, torch.float16, n, k))


@pytest.mark.sanitize
@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize(("dtype", "sms", "tiles"), [(torch.float16, 3, 5), (torch.int8, 5, 1)], ids=["fp16", "int8"])
def test_idle_blocks_share_the_last_tiles(monkeypatch, target, dtype, sms, tiles):
    pin(monkeypatch, target, f"{SMALL['hopper']},sms={sms},splits=1")
    a, weight = (operand(target, dtype, rows, 9472 // dtype.itemsize) for rows in (9, 64 * tiles - 8))
    out_dtype = torch.int32 if dtype == torch.int8 else None
    assert warpfit.explain(warpfit.gemm, a, weight, out_dtype=out_dtype).workspace_bytes > 0
    workspace = torch.full((1 << 16,), 7, dtype=torch.int8, device=target.device)
    monkeypatch.setattr(_operator, "_allocate_workspace", lambda *_: workspace[-workspace.data_ptr() % 256 :])
    for _ in range(2):  # The second call finds what the first left.
        a.neg_()
        out = warpfit.gemm(a, weight, out_dtype=out_dtype)
        if out_dtype:
            assert torch.equal(out, reference(a, weight).int())
        else:
            assert_product(out, a, weight)


@pytest.mark.sanitize
@pytest.mark.targets("emulated-h100", "gpu")
def test_blocks_keep_pace_without_depending_on_it(monkeypatch, target):
    """The emulator runs one block after another, so there the first waits in vain."""
    pin(monkeypatch, target, f"{SMALL['hopper']},sms=2,splits=1")
    a, weight = operand(target, torch.float16, 9, 8200), operand(target, torch.float16, 256, 8200)
    assert warpfit.explain(warpfit.gemm, a, weight).workspace_bytes > 0
    check_gemm(a, weight)


@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        (torch.float16, "block_columns=160"),
        (FP8, "block_columns=256,cluster_blocks=2"),
        (torch.float16, "block_rows=192"),
    ],
    ids=["160", "fp8", "192-rows"],
)
def test_tiles_of_other_sizes(monkeypatch, target, dtype, tile):
    pin(monkeypatch, target, f"{tile},sms=2,splits=1")
    check_gemm(operand(target, dtype, 140, 272), operand(target, dtype, 328, 272))


@pytest.mark.sanitize
@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize(("across", "transposed"), [(2, False), (1, False), (2, True)])
def test_the_largest_tile(monkeypatch, target, across, transposed):
    """Edges leave a block without rows, columns, or a slice to load. The last sum is long enough to share."""
    pin(monkeypatch, target, f"block_rows=256,blocks_across={across},sms=4,splits=1")
    for m, n, k in [(600, 408, 72), (136, 88, 64), (8, 200, 1400)]:
        a, weight = operand(target, torch.float16, m, k), operand(target, torch.float16, n, k)
        if transposed:
            a, weight = a.T.contiguous().T, weight.T.contiguous().T
        check_gemm(a, weight, bias=operand(target, torch.float16, n))


@pytest.mark.sanitize
@pytest.mark.targets("cpu", *GPUS)
def test_transposed_operands_are_read_in_place(monkeypatch, target):
    a, weight = operand(target, torch.bfloat16, 75, 136).T, operand(target, torch.bfloat16, 75, 264).T
    if target.kind != "cpu":
        pin(monkeypatch, target, **LARGE)
        assert len(kernel_names(a, weight)) == 1
    check_gemm(a, weight, bias=operand(target, torch.bfloat16, 264))


@pytest.mark.targets("emulated-a6000", "gpu-as-a6000")
@pytest.mark.parametrize(("rows", "row_tiles"), [(16, 1), (32, 1), (64, 2), (128, 2), (128, 4)])
def test_every_portable_tile_takes_transposed_operands(monkeypatch, target, rows, row_tiles):
    pin(monkeypatch, target, portable=f"block_rows={rows},block_columns=128,row_tiles={row_tiles}")
    check_gemm(operand(target, torch.float16, 75, 136).T, operand(target, torch.float16, 75, 136).T)


@pytest.mark.usefixtures("small_tiles")
def test_any_strides(target):
    base = operand(target, torch.float16, 80, 150)
    views = [base[:40, 1:73], base[::2, :144:2], base[:72, 3:43].T, base[:1, :72].expand(40, 72)]
    views += [base[:40, :1].expand(40, 72), base[0, :72].clone().expand(40, 72)]
    for a, weight in zip(views, views[1:] + views[:1], strict=True):
        check_gemm(a, weight)


@pytest.mark.sanitize
@pytest.mark.targets("cpu", "emulated-rtx4090", *GPUS)
@pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=NAMES.get)
@pytest.mark.usefixtures("small_tiles")
def test_eight_bits_with_scales(target, dtype):
    for m, n, k, per_row in [(70, 136, 272, True), (33, 41, 100, False)]:
        weight = operand(target, dtype, n, k) if per_row else operand(target, dtype, k, n).T
        terms = {
            "a_scale": scales(target, dtype, *((m, 1) if per_row else ())),
            "weight_scale": scales(target, dtype, *((1, n) if per_row else (1,))),
            "bias": operand(target, torch.float32, n),
        }
        check_gemm(operand(target, dtype, m, k), weight, **terms)
        check_gemm(operand(target, dtype, m, k), weight, **terms | {"a_scale": None})


@pytest.mark.targets("cpu", "emulated-h100", "all-gpu")
@pytest.mark.usefixtures("small_tiles")
def test_int8_to_int32_is_exact(target):
    a, weight = operand(target, torch.int8, 19, 2048), operand(target, torch.int8, 35, 2048)
    a[0], weight[0] = -127, 127
    a[0, 0] = 2  # An odd sum beyond 2^24, which float32 cannot hold.
    assert torch.equal(warpfit.gemm(a, weight, out_dtype=torch.int32), reference(a, weight).int())


@pytest.mark.targets("cpu", "emulated-a6000", "all-gpu")
@pytest.mark.usefixtures("small_tiles")
def test_nan_in_fp8_reaches_its_row_alone(target):
    a, weight = operand(target, torch.float32, 8, 64), operand(target, FP8, 8, 64)
    a[3, 5] = torch.nan
    out = warpfit.gemm(a.to(FP8), weight, a_scale=scales(target, FP8), bias=operand(target, torch.float32, 8))
    assert torch.equal(out.isnan(), (torch.arange(8, device=out.device) == 3)[:, None].expand(8, 8))


@pytest.mark.sanitize
@pytest.mark.targets(*GPUS)
@pytest.mark.usefixtures("small_tiles")
def test_few_tiles_split_the_sum(target):
    a, weight = operand(target, torch.float16, 5, 4200), operand(target, torch.float16, 61, 4200)
    assert kernel_names(a, weight)[-1] == "gemm_sum"
    bias = operand(target, torch.float16, 61)
    out = check_gemm(a, weight, bias=bias)
    assert torch.equal(out, warpfit.gemm(a, weight, bias=bias))
    check_gemm(a[:, :64], weight[:, :64], out_dtype=torch.float32)


@pytest.mark.targets("emulated-t4", "all-gpu")
def test_bfloat16_keeps_its_range(monkeypatch, target):
    pin(monkeypatch, target, **LARGE)
    growing = 2.0 ** (torch.arange(96, device=target.device) // 8)[:, None]
    a, weight = (operand(target, torch.float32, 96, 16) * growing for _ in range(2))
    for shift in (0, 100):
        operands = (a * 2.0**shift).bfloat16().T, (weight * 2.0**-shift).bfloat16().T
        check_gemm(*operands, bias=operand(target, torch.bfloat16, 16))


@pytest.mark.targets(*GPUS)
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("place", ["aligned", "misaligned", "transposed"])
def test_a_callers_output_is_written_and_nothing_around_it(target, place):
    a, weight = operand(target, torch.float16, 21, 64), operand(target, torch.float16, 40, 64)
    blank = a.new_full((40, 21) if place == "transposed" else (21, 40), torch.nan)
    out, base = amid_nans(blank, before=3 if place == "misaligned" else 8)
    out = out.T if place == "transposed" else out
    views = *map(_tensors.view, (a, weight, out)), None, None, None
    assert _native.run("gemm", views, _tensors.stream(a), None, 0) == 0
    assert_product(out, a, weight)
    assert base.isnan().sum() == base.numel() - out.numel()


@pytest.mark.targets("emulated-h100", "emulated-a6000", "gpu", "gpu-portable")
@pytest.mark.usefixtures("small_tiles")
def test_offsets_past_32_bits(target, vast_memory):
    rows = vast_memory.as_strided((3, 64), (2**30, 1))
    rows.copy_(operand(target, torch.float16, 3, 64))
    check_gemm(rows, rows)
    check_gemm(rows[:, 1:], rows[:, :-1])


@pytest.mark.targets("cpu", "gpu")
def test_gradients(target):
    given = {"a": (24, 40), "weight": (56, 40), "bias": (56,)}
    given = {name: operand(target, torch.bfloat16, *shape).requires_grad_() for name, shape in given.items()}
    terms = {"a_scale": scales(target, FP8, 24), "weight_scale": scales(target, FP8, 56)}
    grad = operand(target, torch.bfloat16, 24, 56)
    found = torch.autograd.grad(warpfit.gemm(**given, **terms), list(given.values()), grad)
    exact = torch.autograd.grad(reference(**given, **terms), list(given.values()), grad.double())
    for one, other in zip(found, exact, strict=True):
        assert (one - other).abs().max() <= 2**-7 * other.abs().max()


@pytest.mark.targets("cpu", "gpu")
def test_it_is_a_sound_operator(target):
    a, weight = operand(target, torch.float16, 16, 32).requires_grad_(), operand(target, torch.float16, 24, 32)
    torch.library.opcheck(torch.ops.warpfit.gemm.default, (a, weight, None, None, None, None))
    compiled = torch.compile(warpfit.gemm, fullgraph=True, dynamic=True, backend="eager")
    for rows in (16, 9):
        assert torch.equal(compiled(a[:rows].detach(), weight), warpfit.gemm(a[:rows], weight))


def _half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"a": None}, TypeError, "a is of type NoneType"),
        ({"a": _half(2, 4, 8)}, ValueError, r"a has shape \(2, 4, 8\); it must have 2 dimensions"),
        ({"a": _half(4, 8).int()}, ValueError, "a is int32; it must be float16"),
        ({"weight": _half(8, 6)}, ValueError, r"pass a weight that is \(K, N\) transposed"),
        ({"weight": _half(6, 8).bfloat16()}, ValueError, "weight is bfloat16; it must be float16, as a is"),
        ({"bias": _half(4)}, ValueError, r"bias has shape \(4\); it must be \(N\) = \(6\)"),
        ({"a_scale": torch.ones(6)}, ValueError, "one for each of the 4 rows of a"),
        ({"a_scale": torch.ones(2, 2)}, ValueError, "one for each of the 4 rows of a"),
        ({"weight_scale": _half(6)}, ValueError, "weight_scale is float16; it must be float32"),
        ({"out_dtype": torch.int32}, ValueError, "takes a plain product of int8"),
        ({"out_dtype": torch.float64}, ValueError, "out_dtype is torch.float64"),
        ({"out_dtype": "half"}, TypeError, "out_dtype is of type str"),
    ],
)
def test_bad_calls_say_what_is_wrong(change, error, words):
    with pytest.raises(error, match=f"warpfit.gemm: .*{words}"):
        warpfit.gemm(**{"a": _half(4, 8), "weight": _half(6, 8)} | change)


@pytest.mark.targets("gpu", "gpu-portable", "gpu-as-t4")
@pytest.mark.parametrize("dtype", list(NAMES), ids=NAMES.get)
def test_the_planners_own_tilings(target, dtype):
    for m, n, k in [(7, 4096, 4096), (300, 3000, 1000), (2100, 4100, 528)]:
        check_gemm(operand(target, dtype, m, k), operand(target, dtype, n, k), weight_scale=scales(target, dtype, n))


@pytest.mark.targets("gpu", "gpu-portable")
@pytest.mark.parametrize("transposed", ["a", "weight"])
def test_one_transposed_operand(target, transposed):
    for m, n, k in [(40, 4096, 520), (1000, 2304, 520)]:
        operands = {"a": operand(target, torch.float16, m, k), "weight": operand(target, torch.float16, n, k)}
        operands[transposed] = operands[transposed].T.contiguous().T
        check_gemm(**operands)


@pytest.mark.targets("gpu", "gpu-as-rtx4090")
def test_long_sums_of_fp8_do_not_drift(target):
    a, weight = (operand(target, torch.float32, 2048, 16384).abs().to(FP8) for _ in range(2))
    check_gemm(a, weight, out_dtype=torch.float16)


@pytest.mark.targets("gpu")
def test_int8_sums_beyond_32_bits(target):
    a = torch.full((1536, 140000), -128, dtype=torch.int8, device=target.device)
    assert (warpfit.gemm(a, a, out_dtype=torch.float32) == 140000 * 128.0**2).all()


@pytest.mark.targets("gpu")
def test_a_captured_call_uses_new_inputs(target):
    a, weight = operand(target, torch.float16, 5, 4099), operand(target, torch.float16, 200, 4099)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = warpfit.gemm(a, weight)
    a.normal_()
    graph.replay()
    assert_product(out, a, weight)
