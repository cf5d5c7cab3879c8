"""8-bit attention keeps its stated error, on ordinary and on extreme inputs."""

import math

import pytest
import torch

import warpfit
from support import quantized, reference, targets
from support.inputs import Inputs
from support.quantized import EMULATED, EVERY_FORM, HOPPER, PORTABLE, on, relative_error, with_offset

# Relative L1 error against float64, in percent.
STATED_LIMITS = {
    "plain": {"int8_fp8": 4.1, "int8_fp16": 1.3},
    "k-offset": {"int8_fp8": 4.1, "int8_fp16": 1.3},
    "q-offset": {"int8_fp8": 4.1, "int8_fp16": 3.0},
    "v-offset": {"int8_fp8": 0.25, "int8_fp16": 0.25},
    "outlier-keys": {"int8_fp8": 3.0, "int8_fp16": 1.3},
    "sharp": {"int8_fp8": 4.1, "int8_fp16": 2.7},
}


@pytest.fixture
def inputs(target):
    return Inputs(target, torch.bfloat16, 128)


def attend(q, k, v, precision, **options):
    return quantized.run(warpfit.attention, q, k, v, precision=precision, **options)[0]


@on(*EMULATED[:3], *HOPPER, *PORTABLE)
@pytest.mark.parametrize("kind", STATED_LIMITS)
def test_the_stated_limits_hold(target, precision, kind, inputs):
    """Under an offset of q, a few keys decide a whole head, so it takes many heads for the figure to settle."""
    q, k, v = inputs.qkv(128, 4000, heads=64) if target.kind == "gpu" else inputs.qkv(16, 500, heads=24)
    if kind == "k-offset":
        k = with_offset(inputs, k, 20)
    elif kind == "q-offset":
        q = with_offset(inputs, q, 4)
    elif kind == "v-offset":
        v = with_offset(inputs, v, 8)
    elif kind == "outlier-keys":
        k[:, :: k.shape[1] // 8] *= 30
    elif kind == "sharp":
        q *= 4
    error = 100 * relative_error(attend(q, k, v, precision), reference.attention(q, k, v)[0])
    assert error <= STATED_LIMITS[kind][precision]


@EVERY_FORM
def test_channels_of_outliers_are_spread(precision, inputs):
    q, k, v = inputs.qkv(64, 300)
    q[..., [3, 77]] /= 12
    k[..., [3, 77]] *= 12
    error = relative_error(attend(q, k, v, precision), reference.attention(q, k, v)[0])
    assert error <= quantized.LIMITS[precision] + 0.008  # Without the rotation it is over twice the plain error.


@on("emulated-h100/int8_fp8", "emulated-rtx4090/int8_fp8", "gpu/int8_fp8", "gpu-as-rtx4090/int8_fp8")
def test_the_values_of_a_key_that_stands_out_are_rounded_with_care(precision, inputs):
    q, k, v = inputs.qkv(4, 200, heads=16)
    q[:] = k[:, 77:78]
    k[:, 77] *= 10
    error = relative_error(attend(q, k, v, precision), v[:, 77:78].expand_as(q).double())
    assert error <= 0.0205  # With a scale taken blindly, e4m3 errs by 2.25%.


@on("emulated-h100/int8_fp16", "gpu/int8_fp16")
@pytest.mark.parametrize("octaves", [3.9, 4.1, 7.9, 30])
def test_whole_blocks_of_scores_may_lie_far_above_those_before(target, precision, octaves):
    """Blocks are taken from the last to the first, and fp16 has little room for the sums of their weights."""
    inputs = Inputs(target, torch.float16, 64)
    q, k, v = inputs.qkv(9, 768)
    q[:], k[:] = 1, 0
    k[:, :384] = octaves * math.log(2) / 8
    assert relative_error(attend(q, k, v, precision), reference.attention(q, k, v)[0]) <= quantized.LIMITS[precision]


@EVERY_FORM
def test_values_that_repeat_do_not_add_up_their_errors(precision, inputs):
    q, k, v = inputs.qkv(16, 2000)
    v = v.sign() * 1.3
    assert relative_error(attend(q, k, v, precision), reference.attention(q, k, v)[0]) <= quantized.LIMITS[precision]


@EVERY_FORM
@pytest.mark.parametrize("value", [0.0, 2000.0, 1e5, -1e-30, 1e30])
def test_constant_values_come_out_as_they_are(precision, value, inputs):
    q, k, v = inputs.qkv(9, 300)
    v.fill_(value)
    for queries, keys in ((q * 0, k), (q, k * 0), (q, k * 0 + 3)):
        torch.testing.assert_close(attend(queries, keys, v, precision), v[:, :9], rtol=2**-7, atol=0)


@EVERY_FORM
def test_no_sum_overflows_when_all_its_terms_are_at_their_largest(precision, inputs):
    q, k, v = inputs.qkv(9, 512)
    v[:, :384], v[:, 384:] = 448, -3 * 448
    out = attend(q * 0, k, v, precision, causal="top_left")
    torch.testing.assert_close(out, v[:, :9])
    q = inputs.qkv(512, 1)[0] * 0
    out = attend(q, k, v, precision, causal=True)
    torch.testing.assert_close(out.double(), reference.attention(q, k, v, causal=True)[0], rtol=0, atol=0.07 * 448)


@EVERY_FORM
@pytest.mark.parametrize("exponents", [(-100, 100, 100), (100, -100, -100), (-60, -60, 0)], ids=str)
def test_tiny_and_huge_tensors_keep_their_error(precision, exponents, inputs):
    q, k, v = (tensor * 2.0**exponent for tensor, exponent in zip(inputs.qkv(40, 200), exponents, strict=True))
    assert relative_error(attend(q, k, v, precision), reference.attention(q, k, v)[0]) <= quantized.LIMITS[precision]


@EVERY_FORM
@pytest.mark.parametrize("size", [30.0, 1e4, 1e15])
def test_huge_scores_choose_the_best_key(precision, size, inputs):
    _, k, v = inputs.qkv(1, 200)
    assert relative_error(attend(k * size, k * size, v, precision), v.double()) <= quantized.LIMITS[precision]


@EVERY_FORM
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_shows_in_its_own_head_and_in_no_other(precision, bad, inputs):
    q, k, v = inputs.qkv(20, 150, batch=2, heads=2)
    clean = attend(q, k, v, precision)
    q[0, 5, 0, 7], k[0, 140, 1, 3], v[1, 3, 0, 100] = bad, bad, bad
    out = attend(q, k, v, precision)
    assert not any(part.isfinite().any() for part in (out[0, 5, 0], out[0, :, 1], out[1, :, 0, 100]))
    assert torch.equal(out[1, :, 1], clean[1, :, 1])
    assert torch.equal(out[0, 6:, 0], clean[0, 6:, 0])


@on(*HOPPER, *PORTABLE)
def test_the_error_does_not_grow_with_the_length(precision, inputs):
    q, k, v = inputs.qkv(64, 100_000, heads=8)
    error = 100 * relative_error(attend(q, k, v, precision), reference.attention(q, k, v)[0])
    assert error <= STATED_LIMITS["plain"][precision]


@on(*HOPPER, *PORTABLE)
def test_sums_survive_100_000_keys(precision, inputs):
    """The values drift, so that a sum grows with every key. One key outweighs each of the others 50,000 times."""
    q, k, v = inputs.qkv(64, 100_000)
    v += torch.linspace(-4, 4, 100_000, device=v.device)[:, None, None].abs() * inputs.normal(128)
    q[..., 0], k[..., 0] = 8, 0
    k[:, -1, :, 0] = 16
    out, lse = quantized.run(warpfit.attention, q, k, v, precision=precision)
    exact, exact_lse = reference.attention(q, k, v)
    assert relative_error(out, exact) <= 0.015
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=quantized.LSE_LIMIT)


@pytest.mark.parametrize(
    "target",
    [
        targets.parameter(target)
        for target in (*targets.select("gpu", "gpu-as-rtx4090"), targets.Target("gpu-as-l40s", "gpu", "l40s"))
    ],
    indirect=True,
)
def test_the_cogvideox_shape(target):
    q, k, v = Inputs(target, torch.bfloat16, 64).qkv(17776, 17776, batch=2, heads=30)
    assert "int8_fp8" in quantized.kernel_of(warpfit.explain(warpfit.attention, q, k, v, precision="int8_fp8"))
    out = warpfit.attention(q, k, v, precision="int8_fp8")
    assert out.isfinite().all()
    exact = torch.cat([reference.attention(q[:, ::101, [h]], k[:, :, [h]], v[:, :, [h]])[0] for h in range(30)], 2)
    assert relative_error(out[:, ::101], exact) <= 0.041
