"""The backward pass on inputs that strain it: empty rows, extreme values, views and sizes."""

import functools
import math

import pytest
import torch

import warpfit
from support import reference
from support.gradients import assert_gradients, check_gradients, differentiate, normal_like
from support.inputs import Inputs, amid_nans
from support.native import backward_into
from support.views import VIEWS, spread

# For tests whose kernels no others share, each of which costs each GPU a compilation.
CARD = "gpu", "gpu-portable", "gpu-as-t4"
one_emulated_gpu = pytest.mark.targets("cpu", "emulated-t4", *CARD)
both_families = pytest.mark.targets("cpu", "emulated-h100", "emulated-t4", *CARD)


def gradients_of(q, k, v, grad_out, **options):
    out, lse = warpfit.attention(q, k, v, return_lse=True, **options)
    return warpfit.attention_backward(grad_out, q, k, v, out, lse, **options)


def assert_right(gradients, q, k, v, grad_out, **options):
    found, operands = dict(zip("qkv", gradients, strict=True)), {"q": q, "k": k, "v": v}
    definition = functools.partial(reference.attention, **options)
    assert_gradients(found, definition, operands, (grad_out, None), dtype=q.dtype, terms=k.shape[1])


@pytest.mark.parametrize("causal", [True, "top_left"])
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (300, 20), (20, 300)])
def test_rows_and_keys_outside_the_band_get_zeros(target, queries, keys, causal):
    found = check_gradients(*Inputs(target).qkv(queries, keys), causal=causal, through_lse=True)
    if causal == "top_left":
        assert not found["k"][:, queries:].any()
        assert not found["v"][:, queries:].any()
    else:
        assert not found["q"][:, : max(queries - keys, 0)].any()


@pytest.mark.parametrize("sink", [-math.inf, -1e4, 0.5, 1e4])
def test_sinks_get_gradients_from_rows_that_see_no_key_too(target, sink):
    q, k, v = Inputs(target).qkv(70, 30, batch=2)
    sinks = torch.full((1,), sink, device=target.device)
    check_gradients(q, k, v, causal=True, sinks=sinks, also=["sinks"], through_lse=True)


def test_a_loss_of_the_lse_alone(target):
    operands = dict(zip("qkv", Inputs(target).qkv(40, 70), strict=True))
    grad_outputs = None, normal_like(torch.empty(1, 1, 40, device=target.device))
    found = differentiate(functools.partial(warpfit.attention, return_lse=True), operands, grad_outputs)
    assert_gradients(found, reference.attention, operands, grad_outputs, dtype=torch.float16, terms=70)
    assert not found["v"].any()


def test_parts_of_the_keys_take_the_whole_output_and_lse(target):
    q, k, v = Inputs(target).qkv(90, 200, heads=2, key_heads=1)
    grad_out = normal_like(q)
    out, lse = warpfit.attention(q, k, v, causal=True, return_lse=True)
    early = warpfit.attention_backward(grad_out, q, k[:, :110], v[:, :110], out, lse)
    late = warpfit.attention_backward(grad_out, q, k[:, 110:], v[:, 110:], out, lse, causal=True)
    joined = early[0] + late[0], torch.cat([early[1], late[1]], 1), torch.cat([early[2], late[2]], 1)
    assert_right(joined, q, k, v, grad_out, causal=True)


@one_emulated_gpu
@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-30])
def test_any_finite_scale_has_gradients(target, scale):
    check_gradients(*Inputs(target).qkv(140, 130), scale=scale, causal=True)


def test_the_widest_window_hides_no_gradient(target):
    check_gradients(*Inputs(target).qkv(140, 70), window=(2**31 - 1, 2**31 - 1))


@both_families
def test_the_gradient_of_a_mask_is_summed_where_it_broadcasts(target):
    inputs = Inputs(target)
    q, k, v = inputs.qkv(9, 22, batch=2, heads=3)
    for shape in [(22,), (9, 22), (3, 1, 22), (2, 1, 1, 22), (2, 1, 9, 22), (2, 3, 9, 22)]:
        check_gradients(q, k, v, mask=inputs.normal(*shape), also=["mask"], causal=True)


@pytest.mark.targets("cpu", *CARD)
def test_a_mask_that_broadcasts_over_the_keys_gets_its_gradient_from_the_lse_and_the_sink(target):
    inputs = Inputs(target)
    q, k, v = inputs.qkv(9, 22, batch=2, heads=3)
    for shape in [(), (9, 1), (2, 3, 1, 1)]:
        for sinks in (None, inputs.normal(3)):
            check_gradients(q, k, v, mask=inputs.normal(*shape), sinks=sinks, also=["mask"], through_lse=True)


@one_emulated_gpu
def test_gradients_under_a_mask_of_the_lowest_finite_number_match_pytorch(target):
    inputs = Inputs(target)
    q, k, v = inputs.qkv(140, 200)
    lowered = inputs.uniform(140, 200) < 0.5
    lowered[5] = lowered[120:] = True
    for dtype in (torch.float16, torch.float32):
        mask = torch.zeros_like(lowered, dtype=dtype).masked_fill(lowered, torch.finfo(dtype).min)
        check_gradients(q, k, v, mask=mask, also=["mask"], causal=True, plain_dtype=torch.float32)


@both_families
@pytest.mark.parametrize("factor", [2.0**30, 2.0**-30])
def test_bfloat16_gradients_keep_their_range(target, factor):
    q, k, v = Inputs(target, torch.bfloat16, 128).qkv(70, 150)
    grad_out = normal_like(q)
    grad_q, grad_k, grad_v = gradients_of(q * factor, k / factor, v * factor, grad_out * factor)
    assert_right((grad_q / factor, grad_k / factor**3, grad_v / factor), q, k, v, grad_out)


@both_families
@pytest.mark.parametrize("factor", [2.0**30, 2.0**-30])
def test_a_bfloat16_gradient_may_change_size_along_the_queries(target, factor):
    q, k, v = Inputs(target, torch.bfloat16, 128).qkv(300, 70)
    grad_out = normal_like(q)
    grad_out[:, 140:] *= factor
    check_gradients(q, k, v, grad_out=grad_out)


@both_families
@pytest.mark.parametrize("spoiled", [math.inf, math.nan])
def test_an_overflow_reaches_every_gradient_of_its_own_head(target, inputs, spoiled):
    q, k, v = inputs.qkv(70, 70, heads=2)
    grad_out = normal_like(q)
    grad_out[0, 33, 1, 5] = spoiled
    for gradient in gradients_of(q, k, v, grad_out, causal=True):
        assert gradient[:, :, 0].isfinite().all()
        assert not gradient[:, :, 1].isfinite().all()


def test_zeros_give_zero_gradients(target):
    q, k, v = Inputs(target).qkv(20, 100)
    assert not any(gradient.any() for gradient in gradients_of(q, k, v, torch.zeros_like(q)))


def test_deterministic_gradients_are_the_same_bits_every_time(target):
    inputs = Inputs(target)
    length, repeats = (2100, 8) if target.kind == "gpu" else (140, 1)
    q, k, v = inputs.qkv(length, length, batch=2, heads=4, key_heads=2)
    cases = [{"causal": True}, {"sinks": inputs.normal(4), "sinks_grad": True}]
    if target.kind != "emulated":
        cases.append({"mask": inputs.normal(length), "mask_grad": True})
    for options in cases:
        forward_options = {name: value for name, value in options.items() if not name.endswith("_grad")}
        tensors = normal_like(q), q, k, v, *warpfit.attention(q, k, v, return_lse=True, **forward_options)
        first = warpfit.attention_backward(*tensors, deterministic=True, **options)
        for _ in range(repeats):
            again = warpfit.attention_backward(*tensors, deterministic=True, **options)
            torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.targets("cpu", "emulated-h100", *CARD)
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_each_operand_of_the_backward_pass_may_be_any_view(target, views):
    tensors = Inputs(target).qkv(40, 70, batch=2, heads=2)
    q, k, v = (view(tensor) for view, tensor in zip(views, tensors, strict=True))
    grad_out = views[1](normal_like(q))
    out, lse = warpfit.attention(q.contiguous(), k.contiguous(), v.contiguous(), return_lse=True)
    out, lse = amid_nans(out)[0], lse.mT.contiguous().mT
    assert_right(warpfit.attention_backward(grad_out, q, k, v, out, lse), q, k, v, grad_out)


@both_families
@pytest.mark.parametrize(
    "shape",
    [{"keys": 0}, {"queries": 0}, {"queries": 0, "keys": 0}, {"batch": 0}, {"heads": 0}, {"heads": 0, "key_heads": 2}],
    ids=str,
)
def test_gradients_of_empty_inputs(target, shape):
    shape = {"queries": 5, "keys": 8, "batch": 2, "heads": 2} | shape
    inputs = Inputs(target)
    q, k, v = inputs.qkv(**shape)
    options = {"sinks": inputs.normal(shape["heads"]), "mask": inputs.normal(shape["keys"])}
    out, lse = warpfit.attention(q, k, v, return_lse=True, **options)
    gradients = [torch.full_like(tensor, math.nan) for tensor in (q, k, v, *(x.float() for x in options.values()))]
    backward_into(gradients, normal_like(out), q, k, v, out, lse, **options)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (1001, 503)])
def test_a_callers_gradients_are_written_in_full_and_no_further(target, queries, keys):
    q, k, v = (amid_nans(tensor)[0] for tensor in Inputs(target).qkv(queries, keys))
    out, lse = (amid_nans(tensor)[0] for tensor in warpfit.attention(q, k, v, causal=True, return_lse=True))
    grad_out = amid_nans(normal_like(q))[0]
    gradients, bases = zip(*(amid_nans(torch.full_like(tensor, math.nan)) for tensor in (q, k, v)), strict=True)
    backward_into(gradients, grad_out, q, k, v, out, lse, causal=True)
    assert_right(gradients, q, k, v, grad_out, causal=True)
    assert [base.isfinite().sum() for base in bases] == [gradient.numel() for gradient in gradients]


@both_families
@pytest.mark.parametrize(("queries", "keys", "causal"), [(200, 60, "top_left"), (300, 260, True)])
def test_a_window_leaves_no_sum_of_the_workspace_as_it_was(target, queries, keys, causal):
    q, k, v = Inputs(target).qkv(queries, keys)
    options = {"causal": causal, "window": (20, None)}
    grad_out, gradients = normal_like(q), [torch.full_like(tensor, math.nan) for tensor in (q, k, v)]
    backward_into(gradients, grad_out, q, k, v, *warpfit.attention(q, k, v, return_lse=True, **options), **options)
    assert_right(gradients, q, k, v, grad_out, **options)


@pytest.mark.targets("emulated-t4", "gpu", "gpu-portable")
@pytest.mark.parametrize("deterministic", [False, True])
def test_with_tiles_to_spare_each_takes_several_heads_of_a_group(target, deterministic):
    batch, length = (140, 130) if target.kind == "gpu" else (80, 9)
    q, k, v = Inputs(target).qkv(length, length, batch, heads=8 if target.kind == "gpu" else 4, key_heads=2)
    lse = q.new_empty(batch, q.shape[2], length, dtype=torch.float32)
    grouped, alone = (
        warpfit.explain(warpfit.attention_backward, q, q, *pair, q, lse, causal=True) for pair in ((k, v), (q, q))
    )
    assert grouped.workspace_bytes <= alone.workspace_bytes
    check_gradients(q, k, v, causal=True, deterministic=deterministic)


def test_gradients_at_offsets_past_2_to_the_31(target, vast_memory):
    q, k, v = Inputs(target).qkv(65, 65, batch=2, heads=2)
    grad_out = normal_like(q)
    out, lse = warpfit.attention(q, k, v, return_lse=True)
    for axis in range(3):
        tensors = grad_out, q, k, v, out, *[q * math.nan] * 3
        far = [spread(vast_memory, tensor, axis, slot) for slot, tensor in enumerate(tensors)]
        backward_into(far[5:], *far[:5], lse)
        assert_right([gradient.contiguous() for gradient in far[5:]], q, k, v, grad_out)


@pytest.mark.targets("cpu", *CARD)
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65537)])
def test_gradients_of_more_sequences_or_heads_than_a_grid_dimension_holds(target, batch, heads):
    x = Inputs(target).normal(batch, *((2, heads, 4) if target.kind == "cpu" else (16, heads, 64)))
    last = x[-3:, :, -3:]
    gradients = gradients_of(x, x, x, x, causal=True)
    assert_right([gradient[-3:, :, -3:] for gradient in gradients], last, last, last, last, causal=True)


@pytest.mark.targets("gpu", "gpu-portable")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("batch", "length", "heads"), [(12288, 4, 16), (1, 32768, 2)])
def test_the_backward_passes_memory_follows_the_token_count(target, batch, length, heads, deterministic):
    x = Inputs(target, torch.bfloat16).normal(batch, length, heads, 128)
    out, lse = warpfit.attention(x, x, x, return_lse=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    grad_q, _, _ = warpfit.attention_backward(x, x, x, x, out, lse, deterministic=deterministic)
    assert torch.cuda.max_memory_allocated() - before <= (3 + 8) * x.nbytes  # Three gradients, and their float32 sums.
    rows, keys = x[-1:, -4:], x[-1:]
    found, definition = {"q": grad_q[-1:, -4:]}, functools.partial(reference.attention, k=keys, v=keys)
    assert_gradients(found, definition, {"q": rows}, (rows, None), dtype=x.dtype, terms=length)


@pytest.mark.targets("cpu", "emulated-h100", "emulated-a6000", *CARD)
@pytest.mark.parametrize(("rows", "keys"), [(1, 141), (101, 140), (101, 141)], ids=["shared", "words", "bytes"])
def test_any_nonzero_byte_of_a_boolean_mask_shows_its_key(target, rows, keys):
    q, k, v = Inputs(target, torch.bfloat16, 128, 128).qkv(101, keys, 1, heads=2, key_heads=2)
    generator = torch.Generator().manual_seed(0)
    stored = torch.tensor([0, 0, 1, 2, 128], dtype=torch.uint8)[torch.randint(5, (2, rows, keys), generator=generator)]
    stored, grad_out = stored.to(q.device), normal_like(q)
    options = {"softcap": 30.0, "alibi_slopes": torch.tensor([0.02, 0.01], device=q.device)}  # A kernel of the sweep.
    gradients = gradients_of(q, k, v, grad_out, mask=stored.view(torch.bool), **options)
    assert_right(gradients, q, k, v, grad_out, mask=stored != 0, **options)
