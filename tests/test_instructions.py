"""Holds every wrapper in kernels/ptx/ to one meaning in PyTorch, in the emulator and on a real GPU."""

import math
import re
from pathlib import Path

import pytest
import torch

from emulator import runner
from emulator.runner import Probe, TensorMap

ELEMENTS = {torch.float16: "Element::float16", torch.bfloat16: "Element::bfloat16"}
EVERY_GPU = pytest.mark.parametrize("architecture", ["compute_75", "sm_90a"])
FROM_AMPERE = pytest.mark.parametrize("architecture", ["compute_80", "sm_90a"])
SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, -1e-40, 3e38, -3e38, 2.0**-126]
NOTHING = torch.zeros(4, dtype=torch.int32)


def differences(label, got, wanted, rtol, atol):
    """Says where two tensors differ, with enough of both to see a pattern. Empty if they agree."""
    wrong = ~torch.isclose(got.double(), wanted.double(), rtol=rtol, atol=atol, equal_nan=True)
    if not wrong.any():
        return ""
    places = wrong.nonzero().tolist()
    lines = [f"{label}: {len(places)} of {wrong.numel()} differ, shape {tuple(wrong.shape)}"]
    for axis in range(wrong.dim()):
        lines.append(f"  wrong along axis {axis}: {sorted({place[axis] for place in places})[:64]}")
    for place in places[:8] + places[8 :: len(places) // 32 + 1]:
        lines.append(f"  {place}: {got[tuple(place)].item()!r}, not {wanted[tuple(place)].item()!r}")
    return "\n".join(lines)


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("emulated", "gpu")])
def check(request):
    """Runs a probe and compares its output. A GPU runs it only once the emulator has found no deadlock in it."""
    torch.manual_seed(0)

    def check(probe, given, expected, *, rtol=0.0, atol=0.0):
        blank = torch.zeros_like(expected)
        emulated = runner.EmulatedDevice("h100").run(probe, given, blank)
        reports = [differences("emulator against PyTorch", emulated, expected, rtol, atol)]
        if request.param == "gpu":
            major, minor = torch.cuda.get_device_capability()
            capability, needed = 10 * major + minor, int(re.search(r"\d+", probe.target)[0])
            if capability < needed or (probe.target == "sm_90a" and capability != needed):
                pytest.skip(f"this GPU cannot run {probe.target}")
            real = runner.RealDevice().run(probe, given, blank)
            reports.append(differences("GPU against emulator", real, emulated, rtol, atol))
        if any(reports):
            pytest.fail("\n".join([repr(probe), *filter(None, reports)]), pytrace=False)
        log = runner.real_compiler().compile(probe)[1]
        assert "C7508" not in log, "the assembler dropped setmaxnreg"

    return check


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def small_integers(*shape):
    """Their products and sums are exact in any order and precision."""
    return torch.randint(-8, 9, shape).float()


def test_every_wrapper_has_a_probe_and_every_probe_a_test():
    function = re.compile(r"^WARPFIT_DEVICE \S+ (\w+)\(", re.MULTILINE)
    wrappers = {name for path in runner.ROOT.glob("kernels/ptx/*") for name in function.findall(path.read_text())}
    probes = "".join(path.read_text() for path in runner.PROBES.iterdir() if path.name != "faults.cuh")
    assert wrappers == set(re.findall(r"ptx::(\w+)", probes))
    kernels = set(re.findall(r"void (\w+)\(const Arguments& arguments\)", probes))
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_instructions*.py"))
    assert kernels == set(re.findall(r'Probe\(\s*f?"(\w+)', tests))


@EVERY_GPU
def test_bit_operations(check, architecture):
    given = words(64, 3)
    given[:, 0] = (given[:, 0].long() & 0xFFFFFFFF) >> torch.arange(64) % 33
    zeros = torch.tensor([32 - (a & 0xFFFFFFFF).bit_length() for a in given[:, 0].tolist()], dtype=torch.int32)
    permuted = given.view(torch.uint8).gather(1, given[:, 2:] >> 4 * torch.arange(4) & 7).view(torch.int32)
    check(Probe("bit_operations", architecture, blocks=2), given, torch.column_stack([zeros, permuted]))


@EVERY_GPU
def test_exact_arithmetic(check, architecture):
    given = torch.randn(256, 3)
    given[:144, :2] = torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL))
    given[200:, 2] = -given[200:, 0] * given[200:, 1]  # Leaves only what an unfused product would round away.
    a, b, c = given.double().T
    expected = torch.stack([a.abs(), a.fmax(b), a * b + c], 1).float()
    check(Probe("exact_arithmetic", architecture, blocks=8), given, expected)


@EVERY_GPU
@pytest.mark.parametrize(
    ("index", "function", "rtol", "atol"),
    # Each wrapper's documented error, and the half unit of rounding the expected value.
    [
        (0, torch.exp2, 2.5 * 2**-23, 0),
        (1, torch.log2, 2.5 * 2**-23, 2**-22),
        (2, torch.reciprocal, 1.5 * 2**-23, 0),
        (3, torch.tanh, 2**-11 + 2**-24, 0),
    ],
    ids=["exp2", "log2", "reciprocal", "tanh"],
)
def test_approximations(check, architecture, index, function, rtol, atol):
    def flush(values):
        return values if function is torch.tanh else values * ~(values.abs() < 2.0**-126)

    given = torch.cat([torch.tensor(SPECIAL), torch.linspace(-150, 130, 500), torch.randn(512)])
    expected = flush(function(flush(given).double()).float())
    check(Probe("approximations", architecture, blocks=32, settings=(index,)), given, expected, rtol=rtol, atol=atol)


@EVERY_GPU
def test_widening_every_float16(check, architecture):
    given = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    check(Probe("widening", architecture, blocks=2048), given, given.float())


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("compute_75", torch.half), ("sm_90a", torch.half), ("compute_80", torch.bfloat16), ("sm_90a", torch.bfloat16)],
    ids=str,
)
def test_packing_rounds_to_nearest_even(check, architecture, dtype):
    ties = 1 + (torch.arange(50) + 0.5) * torch.finfo(dtype).eps
    wide = torch.randn(448) * 2.0 ** torch.randint(-28, 18, (448,))
    given = torch.cat([torch.tensor([*SPECIAL, 65519.0, 65520.0]), ties, wide])
    check(Probe(f"packing<{ELEMENTS[dtype]}>", architecture, blocks=8), given, given.to(dtype))


@EVERY_GPU
def test_places(check, architecture):
    expected = torch.tensor([[thread, block, 3, 0] for block in range(3) for thread in range(48)], dtype=torch.int32)
    check(Probe("places", architecture, threads=48, blocks=3, shared_bytes=16), NOTHING, expected)


@EVERY_GPU
def test_lane_exchanges(check, architecture):
    given = torch.randint(0, 100, (2, 32))
    given[1, 7] = 100
    lanes = torch.arange(32)
    odd, large = (given % 2 << lanes).sum(1, keepdim=True), (given >= 100).any(1, keepdim=True)
    columns = torch.broadcast_tensors(given.gather(1, given % 32), given[:, lanes ^ 21], odd, large)
    check(Probe("lane_exchanges", architecture, threads=64), given.int(), torch.stack(columns, 2).int())


def test_election_picks_lane_zero(check):
    check(Probe("election", threads=64), NOTHING, (torch.arange(64) % 32 == 0).int())


@EVERY_GPU
def test_atomic_add_returns_each_value_once(check, architecture):
    expected = torch.tensor([256, *range(0, 256, 2)], dtype=torch.int32)
    check(Probe("tickets", architecture, threads=64, blocks=2), NOTHING, expected)


@EVERY_GPU
def test_shared_exchanges_go_on_without_a_warp_that_exited(check, architecture):
    given = words(64, 4)
    expected = given.flip(0)
    expected[:, 0] = expected[torch.arange(64) ^ 31, 0]
    check(Probe("shared_exchanges", architecture, threads=96, shared_bytes=1280), given, expected)


@EVERY_GPU
def test_named_barriers(check, architecture):
    given = words(4, 32)
    check(Probe("named_barriers", architecture, threads=64, shared_bytes=128), given, given)


def test_phase_barriers(check):
    given = words(4, 32)
    check(Probe("phase_barriers", threads=64, shared_bytes=144), given, given)


def test_register_handover(check):
    probe = Probe("register_handover<24, 240>", threads=384)
    assert "Used 168 registers" in runner.real_compiler().compile(probe)[1]  # With fewer, it would wait for ever.
    check(probe, NOTHING, torch.tensor([24] * 128 + [240] * 256, dtype=torch.int32))


@FROM_AMPERE
def test_async_copies(check, architecture):
    given = words(64, 4)
    expected = given.flip(0) * (torch.arange(64) % 32 % 3 != 0)[:, None]
    check(Probe("async_copies", architecture, shared_bytes=1024), given, expected)


def fragments(matrix):
    """A row for each thread: its pairs from each 8 x 8 block of its warp's 16 rows, down and then across."""
    rows, columns = matrix.shape
    blocks = matrix.reshape(-1, min(rows, 16) // 8, 8, columns // 8, 4, 2)  # warp, block, row, block, pair, element
    return blocks.permute(0, 2, 4, 3, 1, 5).flatten(3).flatten(0, 2).contiguous()


@EVERY_GPU
@pytest.mark.parametrize("transposed", ["false", "true"])
def test_matrix_loads(check, architecture, transposed):
    given = torch.arange(256, dtype=torch.int16).view(32, 8)
    matrices = given[5 * torch.arange(32) % 32].view(4, 8, 8)
    expected = torch.cat([fragments(matrix.T if transposed == "true" else matrix) for matrix in matrices], 1)
    check(Probe(f"matrix_loads<{transposed}>", architecture, shared_bytes=512), given, expected)


@pytest.mark.parametrize(
    ("architecture", "dtype", "depth"),
    [
        ("compute_75", torch.half, 8),
        ("compute_80", torch.bfloat16, 8),
        *((name, dtype, 16) for name in ("compute_80", "sm_90a") for dtype in ELEMENTS),
    ],
    ids=str,
)
def test_warp_products(check, architecture, dtype, depth):
    a, b, sums = small_integers(16, depth), small_integers(depth, 8), small_integers(16, 8)
    given = torch.zeros(32, 24, dtype=dtype)
    given[:, : depth // 2] = fragments(a)
    given[:, 8 : 8 + depth // 4] = fragments(b.T)
    given[:, 16:] = fragments(sums).view(dtype)
    check(Probe(f"warp_product<{ELEMENTS[dtype]}, {depth}>", architecture), given, fragments(sums + a @ b))


def swizzled(image, row_bytes):
    """Within each 128 bytes, chunks trade places according to which 128 bytes of the pattern those are."""
    lines = image.reshape(-1, 8, 16 // image.element_size())
    line = torch.arange(len(lines))[:, None]
    return lines[line, torch.arange(8) ^ line % (row_bytes // 16)].flatten()


BOXES = {  # Changes to a box inside a tensor of 100 x 20 x 3 x 2 x 2, innermost first.
    "inside": {},
    "past-the-ends": {"at": (96, 15, 2, 1, 1)},  # A row ends in the middle of a chunk.
    "before-the-starts": {"at": (-8, -3, -1, 0, 0)},
    "wholly-outside": {"at": (0, 0, 0, 2, 0)},
    "stride-zero": {"strides": (104, 0, 2080, 0)},
    "strides-out-of-order": {"strides": (312, 104, 12480, 6240)},
    "off-the-pattern's-start": {"shared_offset": 384},
}


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize("case", BOXES)
def test_box_copies(check, case, swizzle):
    usual = {"at": (8, 2, 1, 1, 1), "strides": (104, 2080, 6240, 12480), "shared_offset": 0}
    at, strides, shared_offset = (usual | BOXES[case]).values()
    sizes, box = (100, 20, 3, 2, 2), (swizzle // 2, 12, 2, 1, 1)
    given = torch.arange(1, 24961, dtype=torch.int16)  # A value tells where it came from.

    tensor = given.as_strided(sizes[::-1], (1, *strides)[::-1])
    margins = (64, 4, 1, 1, 1)
    padded = torch.nn.functional.pad(tensor, [side for margin in margins for side in (margin, 3 * margin)])
    window = [
        slice(start + margin, start + margin + size) for start, margin, size in zip(at, margins, box, strict=True)
    ]
    copied = padded[tuple(window[::-1])].flatten()
    image = torch.full((4096,), -1, dtype=torch.int16)
    image[shared_offset // 2 :][: len(copied)] = copied

    view = TensorMap(sizes, tuple(2 * stride for stride in strides), box, swizzle)
    settings = (*at, 2 * len(copied), shared_offset)
    for streams in ("false", "true"):
        probe = Probe(f"box_copy<{streams}>", shared_bytes=8200, settings=settings, map=view)
        check(probe, given, swizzled(image, swizzle).view(-1, 64))


@pytest.mark.parametrize("swizzle", [64, 128])
@pytest.mark.parametrize(("column", "row"), [(8, 2), (80, 15), (0, 2**29)])
def test_box_stores_drop_what_lies_outside(check, column, row, swizzle):
    image, matrix = torch.arange(1, 4097, dtype=torch.int16), torch.zeros(30, 104, dtype=torch.int16)
    given = torch.cat([swizzled(image, swizzle), matrix.flatten()])
    inside = matrix[:20, :96][row : row + 12, column : column + swizzle // 2]
    inside.copy_(image.view(-1, swizzle // 2)[: inside.shape[0], : inside.shape[1]])

    view = TensorMap((96, 20, 1, 1, 1), (208, 0, 0, 0), (swizzle // 2, 12, 1, 1, 1), swizzle, offset_bytes=8192)
    probe = Probe("box_store", shared_bytes=8192, settings=(column, row, 0, 0, 0, len(given) // 8), map=view)
    check(probe, given, matrix)


def descriptor_words(swizzle, leading_bytes, stride_bytes, starts):
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    return (mode << 30 | stride_bytes // 16, *(leading_bytes // 16 << 16 | start // 16 for start in starts))


def shared_operand(matrix, transposed, swizzle, base):
    """Lays out an operand that sums along its 64 columns as TMA would: in panels of `swizzle` bytes a row."""
    stored = matrix.T if transposed else matrix
    image = swizzled(torch.cat(stored.split(swizzle // 2, 1)), swizzle)
    panel_bytes = len(stored) * swizzle
    if transposed:
        starts = [base + 16 * step * swizzle for step in range(4)]
    else:
        starts = [base + 32 * step // swizzle * panel_bytes + 32 * step % swizzle for step in range(4)]
    return image, descriptor_words(swizzle, panel_bytes if transposed else 16, 8 * swizzle, starts)


def product_probe(dtype, columns, left, transpose_b, steps, image, add, descriptors):
    options = f"{ELEMENTS[dtype]}, {columns}, Left::{left}, {str(transpose_b).lower()}, {steps}"
    settings = (len(image) // 8, add, *descriptors)
    return Probe(f"warpgroup_product<{options}>", threads=128, shared_bytes=2 * len(image), settings=settings)


@pytest.mark.parametrize("transpose_b", [False, True], ids=["b", "b_transposed"])
@pytest.mark.parametrize("left", ["registers", "shared", "shared_transposed"])
@pytest.mark.parametrize(
    ("dtype", "columns", "swizzle", "add"),
    [(torch.half, 48, 32, 1), (torch.bfloat16, 96, 64, 0), (torch.half, 128, 128, 0), (torch.bfloat16, 256, 128, 1)],
    ids=str,
)
def test_warpgroup_products(check, dtype, columns, swizzle, add, left, transpose_b):
    a, b = small_integers(64, 64), small_integers(columns, 64)
    a_image, a_words = shared_operand(a.to(dtype), left == "shared_transposed", swizzle, 0)
    b_image, b_words = shared_operand(b.to(dtype), transpose_b, swizzle, 2 * len(a_image))
    image = torch.cat([a_image, b_image])
    held = [fragments(step).to(dtype).flatten() for step in a.split(16, 1)]
    probe = product_probe(dtype, columns, left, transpose_b, 4, image, add, a_words + b_words)
    check(probe, torch.cat([image, *held]), fragments(a @ b.T + add))


@pytest.mark.parametrize("transposed", [False, True], ids=["b", "b_transposed"])
@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
def test_descriptors_name_these_chunks(check, swizzle, transposed):
    """Multiplies the identity by shared memory in which each chunk holds its own number."""
    start, width = 1024, swizzle // 2
    leading, stride = (3072, 1024) if transposed or swizzle == 16 else (16, 2048)
    numbers = torch.arange(2048).repeat_interleave(8).half()
    unswizzled = swizzled(numbers, swizzle)[start // 2 :]
    if not transposed:  # Columns in eights, then summed elements in eights.
        b = unswizzled.as_strided((16, 8, 2, 8), (stride // 2, width, leading // 2 if swizzle == 16 else 8, 1))
    else:  # Columns in panels, then summed elements in eights.
        across, down = (stride, leading) if swizzle == 16 else (leading, stride)
        b = unswizzled.as_strided((128 // width, width, 2, 8), (across // 2, 1, down // 2, width))
    identity = torch.eye(16).repeat(4, 1)
    descriptors = 2 * descriptor_words(swizzle, leading, stride, [start] * 4)
    probe = product_probe(torch.half, 128, "registers", transposed, 1, numbers, 0, descriptors)
    given = torch.cat([numbers, fragments(identity).half().flatten()])
    check(probe, given, fragments(identity @ b.reshape(128, 16).T.float()))
