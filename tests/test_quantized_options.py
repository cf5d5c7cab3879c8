"""Every forward option means the same in 8 bits, on keys and values whose means are far from zero."""

import math

import pytest
import torch

import warpfit
from support import quantized, reference, varlen
from support.accuracy import assert_attention
from support.inputs import Inputs, amid_nans
from support.quantized import EVERY_FORM, HOPPER, PORTABLE, check, on, relative_error, with_offset

EACH_FAMILY = on("emulated-h100/int8_fp8", "emulated-t4/int8_fp16", *HOPPER, *PORTABLE)
ON_HOPPER = on("emulated-h100/int8_fp8", "gpu/int8_fp8")


@pytest.fixture
def inputs(target):
    return Inputs(target, torch.bfloat16, 128)


@pytest.fixture
def narrow(target):
    return Inputs(target, torch.float16, 64)


@pytest.mark.sanitize
@EVERY_FORM
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (9, 9, {}),
        (150, 290, {"causal": True}),
        (150, 70, {"causal": True}),
        (150, 290, {"causal": "top_left"}),
        (140, 400, {"window": (150, 20), "scale": 0.05}),
    ],
    ids=["short", "causal", "empty-rows", "top-left", "window"],
)
def test_bands_and_grouped_heads(precision, queries, keys, options, inputs):
    check(inputs, *inputs.qkv(queries, keys, batch=2, heads=4, key_heads=2), precision, **options)


@pytest.mark.sanitize
@on("emulated-h100/int8_fp8", "emulated-h100/int8_fp16", *HOPPER)
@pytest.mark.parametrize(("parts", "queries", "keys"), [(2, 70, 500), (4, 300, 230)])
def test_tiles_that_are_cut_into_pieces(precision, parts, queries, keys, inputs, monkeypatch):
    monkeypatch.setenv("WARPFIT_KERNEL", f"int8:parts={parts}")
    q, k, plain_v = inputs.qkv(queries, keys, heads=2)
    k, v = with_offset(inputs, k, 2), with_offset(inputs, plain_v, 0.25)
    options = {"causal": True, "sinks": torch.tensor([5.0, -math.inf], device=q.device)}
    plan = warpfit.explain(warpfit.attention, q, k, v, precision=precision, **options)
    assert plan.kernels[-1].name == "attention_join"
    found = warpfit.attention(q, k, v, precision=precision, return_lse=True, **options)
    quantized.assert_close(found, reference.attention(q, k, v, **options), precision)


@EVERY_FORM
def test_sinks_compete_with_the_true_scores(precision, inputs):
    q, k, v = inputs.qkv(70, 200, heads=3)
    k, v = with_offset(inputs, k, 2), with_offset(inputs, v, 1)
    sinks = torch.tensor([6.0, -math.inf, 3.0], device=q.device)
    found = quantized.run(warpfit.attention, q, k, v, precision=precision, sinks=sinks)
    quantized.assert_close(found, reference.attention(q, k, v, sinks=sinks), precision)


@pytest.mark.sanitize
@EACH_FAMILY
def test_a_cap_alibi_and_an_additive_mask_see_the_true_scores(precision, narrow):
    mask = narrow.normal(2, 1, 70, 300, dtype=torch.float32)
    mask[0, :, 5], mask[1, :, :, 100:270] = -math.inf, -math.inf
    options = {"softcap": 8.0, "alibi_slopes": narrow.uniform(2) / 50, "mask": mask}
    check(narrow, *narrow.qkv(70, 300, batch=2, heads=2), precision, **options)


@on("emulated-h100/int8_fp8", "emulated-h100/int8_fp16", *HOPPER)
@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_blocks_that_a_mask_of_numbers_leaves_alone_join_the_others(precision, scale, narrow):
    mask = torch.zeros(2, 1, 1, 700, device=narrow.device)
    mask[0, ..., 650:], mask[0, ..., 200:300], mask[1, ..., 400:] = -math.inf, 1.5, torch.finfo(torch.float32).min
    check(narrow, *narrow.qkv(40, 700, batch=2, heads=2), precision, mask=mask, scale=scale)


@on("gpu/int8_fp8", "gpu-as-rtx4090/int8_fp8")
@pytest.mark.parametrize("options", [{"softcap": 8.0}, {"scale": 0.0}, {"scale": -0.1}], ids=str)
def test_scales_and_caps_alone(precision, options, narrow):
    check(narrow, *narrow.qkv(200, 500, heads=2), precision, **options)


@pytest.mark.sanitize
@EACH_FAMILY
@pytest.mark.parametrize("padding", [1e4, math.nan])
def test_padding_stays_out_of_centres_and_scales(precision, padding, narrow):
    q, k, v = narrow.qkv(40, 300, batch=2, heads=2)
    k, v = with_offset(narrow, k, 4), with_offset(narrow, v, 1)
    mask = narrow.uniform(2, 1, 40, 300) < 0.9
    hidden = narrow.uniform(2, 300) < 0.5
    mask &= ~hidden[:, None, None]
    clean = quantized.run(warpfit.attention, q, k, v, precision=precision, mask=mask)
    quantized.assert_close(clean, reference.attention(q, k, v, mask=mask), precision)
    k[hidden] = padding
    v[hidden] = padding if math.isfinite(padding) else 0  # As in exact attention, a weight of zero does not stop NaN.
    assert all(map(torch.equal, quantized.run(warpfit.attention, q, k, v, precision=precision, mask=mask), clean))


@EACH_FAMILY
def test_padding_that_a_large_negative_number_marks(precision, narrow):
    q, k, v = narrow.qkv(40, 300, batch=2, heads=2)
    mask = torch.zeros(2, 1, 40, 300, device=q.device)
    mask[0, ..., 170:], mask[1, ..., :30] = -1e4, torch.finfo(torch.float32).min
    k[0, 170:], v[0, 170:], k[1, :30], v[1, :30] = 1e4, 1e4, -1e4, 1e4
    check(narrow, q, k, v, precision, mask=mask, softcap=30.0, alibi_slopes=narrow.uniform(2) / 100)


@EACH_FAMILY
def test_rows_that_hold_only_the_lowest_float_average_the_values(precision, narrow):
    mask = torch.zeros(2, 1, 40, 300, device=narrow.device)
    mask[0], mask[1, :, 7] = [torch.finfo(torch.float32).min] * 2
    q, k, v = narrow.qkv(40, 300, batch=2, heads=2)
    options = {"mask": mask, "softcap": 30.0, "alibi_slopes": narrow.uniform(2) / 100}
    out, _ = quantized.run(warpfit.attention, q, k, v, precision=precision, **options)
    assert relative_error(out[0], v[0].double().mean(0).expand(40, -1, -1)) <= 0.045
    assert relative_error(out[1, 7], v[1].double().mean(0)) <= 0.045


@EVERY_FORM
def test_keys_outside_the_band_stay_out_of_centres_and_scales(precision, inputs):
    q, k, v = inputs.qkv(100, 300)
    k[:, 100:], v[:, 100:] = 1e4, 1e4
    check(inputs, q, k, v, precision, causal="top_left")


@pytest.mark.sanitize
@ON_HOPPER
@pytest.mark.parametrize("margin", [8, 3], ids=["aligned", "misaligned"])
def test_views(precision, margin, inputs):
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs.qkv(50, 140, batch=2, heads=2))
    views = amid_nans(q, margin)[0], amid_nans(k[:1], margin)[0].expand_as(k), amid_nans(v, margin)[0]
    found = quantized.run(warpfit.attention, *views, precision=precision, layout="bhsd")
    quantized.assert_close(found, reference.attention(*views, layout="bhsd"), precision)
    with quantized.pinned():
        assert "int8_fp8_hopper" in quantized.kernel_of(
            warpfit.explain(warpfit.attention, *views, precision=precision, layout="bhsd")
        )


@ON_HOPPER
def test_offsets_past_2_to_the_31(precision, narrow, vast_memory):
    q, k, v = narrow.qkv(20, 20)
    fused = vast_memory.as_strided((3, 1, 20, 1, 64), (64, 0, 2**31 // 18 // 8 * 8, 0, 1))
    fused.copy_(torch.stack([q, k, v]))
    found = quantized.run(warpfit.attention, *fused, precision=precision)
    quantized.assert_close(found, reference.attention(q, k, v), precision)


@on(*HOPPER)
@pytest.mark.parametrize("sizes", [(8, 8), (72, 72), (160, 160), (192, 128), (33, 77)], ids=str)
def test_head_sizes(target, precision, sizes):
    inputs = Inputs(target, torch.float16, *sizes)
    check(inputs, *inputs.qkv(300, 500, heads=4), precision, causal=True)


@on("emulated-h100/int8_fp8", *HOPPER, *PORTABLE[:2])
def test_the_widest_head(target, precision):
    inputs = Inputs(target, torch.float16, 256)
    check(inputs, *inputs.qkv(70, 150), precision)


@pytest.mark.sanitize
@EACH_FAMILY
def test_each_packed_sequence_has_its_own_centres(precision, narrow):
    lengths = [70, 0, 5, 200, 30], [140, 9, 0, 300, 30]
    q, k, plain_v, cu_q, cu_k = varlen.pack(narrow, *lengths, heads=2, key_heads=1, before=3, after=4)
    v = plain_v.clone()
    for keys in varlen.spans(cu_k):
        k[keys], v[keys] = with_offset(narrow, k[keys], 4), with_offset(narrow, v[keys], 2)
    k[:3], v[:3], k[-4:], v[-4:] = [math.nan] * 4

    def attend():
        return quantized.run(warpfit.attention_varlen, q, k, v, cu_q, cu_k, 200, 300, precision=precision, causal=True)

    clean = attend()
    expected, plain = (varlen.definition(q, k, values, cu_q, cu_k, causal=True) for values in (v, plain_v))
    quantized.assert_close(clean, expected, precision, plain[0])
    k[cu_k[1] - 1], v[cu_k[1] - 1] = math.nan, math.nan
    assert torch.equal(attend()[0][cu_q[1] :], clean[0][cu_q[1] :])


@pytest.mark.sanitize
@EACH_FAMILY
@pytest.mark.parametrize("bad", [[0, 200, 100, 300], [0, 100, 200, 2**30], [-5, 100, 200, 300]], ids=str)
def test_offsets_that_make_no_sense_are_reported(precision, bad, narrow):
    q, k, v, cu_q, cu_k = varlen.pack(narrow, [100] * 3, heads=2, key_heads=1)
    results = quantized.run(
        warpfit.attention_varlen, q, k, v, cu_q, cu_k.new_tensor(bad), 100, 100, precision=precision
    )
    assert all(result.isnan().all() for result in results)
    with pytest.raises(RuntimeError, match="cu_seqlens_k"):
        warpfit.check()
    found = quantized.run(warpfit.attention_varlen, q, k, v, cu_q, cu_k, 100, 100, precision=precision)
    quantized.assert_close(found, varlen.definition(q, k, v, cu_q, cu_k), precision)


@on("gpu/int8_fp8")
def test_65536_sequences(precision, narrow):
    check(narrow, *narrow.qkv(16, 16, batch=65536), precision)


@on("gpu/int8_fp8")
def test_a_graph_replays_with_new_inputs(precision, inputs):
    q, k, v = inputs.qkv(300, 500, heads=2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = quantized.run(warpfit.attention, q, k, v, precision=precision, causal=True)
    for tensor, new in zip((q, k, v), inputs.qkv(300, 500, heads=2), strict=True):
        tensor.copy_(new)
    graph.replay()
    quantized.assert_close(found, reference.attention(q, k, v, causal=True), precision)


def float8_inputs(inputs, *shape, **sizes):
    """FP8 q, k and v, their descale factors, and the tensors that they stand for."""
    tensors = [(40 * tensor).to(torch.float8_e4m3fn) for tensor in inputs.qkv(*shape, **sizes)]
    batch, _, key_heads, _ = tensors[1].shape
    # Powers of two keep the tensors that they stand for exact in bfloat16.
    factors = {f"{name}_descale": 2 ** (-6 + (inputs.uniform(batch, key_heads) < 0.5).float()) for name in "qkv"}
    meant = [
        (tensor.float() * factor.repeat_interleave(tensor.shape[2] // key_heads, 1)[:, None, :, None]).bfloat16()
        for tensor, factor in zip(tensors, factors.values(), strict=True)
    ]
    return tensors, factors, meant


@pytest.mark.sanitize
@pytest.mark.targets("cpu", "emulated-h100", "emulated-t4", "gpu", "gpu-as-t4")
def test_fp8_inputs_lose_nothing_more_in_exact_attention(target):
    tensors, factors, meant = float8_inputs(Inputs(target, torch.bfloat16, 128), 40, 150, batch=2, heads=4, key_heads=2)
    assert_attention(*warpfit.attention(*tensors, **factors, causal=True, return_lse=True), *meant, causal=True)


@pytest.mark.targets("cpu", "emulated-h100", "gpu")
def test_packed_fp8_inputs_have_factors_for_each_sequence(target):
    tensors, factors, meant = float8_inputs(Inputs(target), 30, 30, batch=3, heads=2)
    cu = varlen.offsets([30] * 3, target.device)
    out = warpfit.attention_varlen(*(tensor.flatten(0, 1) for tensor in tensors), cu, cu, 30, 30, **factors)
    assert_attention(out.view_as(meant[0]), None, *meant)


@pytest.mark.targets("cpu", "emulated-t4", "gpu")
@pytest.mark.parametrize("lengths", [(5, 0), (0, 5)], ids=["no-keys", "no-queries"])
def test_empty_fp8_inputs(target, lengths):
    tensors, factors, meant = float8_inputs(Inputs(target, torch.bfloat16, 128), *lengths)
    assert torch.equal(warpfit.attention(*tensors, **factors, precision="int8_fp8"), torch.zeros_like(meant[0]))


@ON_HOPPER
def test_fp8_inputs_in_8_bits(precision, inputs):
    tensors, factors, meant = float8_inputs(inputs, 40, 150, batch=2, heads=4, key_heads=2)
    out, lse = quantized.run(warpfit.attention, *tensors, precision=precision, **factors)
    assert out.dtype == torch.bfloat16
    quantized.assert_close((out, lse), reference.attention(*meant), precision)


@ON_HOPPER
def test_the_result_is_the_same_on_every_run(precision, inputs):
    q, k, v = inputs.qkv(20, 700, heads=2)
    first, second = (quantized.run(warpfit.attention, q, k, v, precision=precision)[0] for _ in range(2))
    assert relative_error(first, second) == 0
