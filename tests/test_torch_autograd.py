"""Attention under autograd: compilers, autocast, checkpoints, transforms, and the derivatives that are refused."""

import concurrent.futures
import re

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import warpfit
from support.gradients import check_gradients, differentiate, normal_like
from support.inputs import Inputs
from warpfit import _native
from warpfit._operator import Operator

pytestmark = [pytest.mark.targets("cpu", "gpu"), pytest.mark.filterwarnings("ignore:There is a performance drop")]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def calls(monkeypatch):
    """The operation, the profile in force and the arguments of each call of the library."""
    seen, run = [], _native.run

    def recording_run(operation, arguments, *rest):
        seen.append((operation, _native.current_profile(), arguments))
        return run(operation, arguments, *rest)

    monkeypatch.setattr(_native, "run", recording_run)
    monkeypatch.setattr(Operator, "may_skip_fill", False)
    return seen


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def small_qkv():
    return leaves(*torch.randn(3, 1, 5, 2, 8, generator=torch.Generator().manual_seed(0)))


def layer(q, k, v):
    return warpfit.attention(q, k, v, causal=True, deterministic=True)


def gradients_of(function, *tensors):
    tensors = leaves(*tensors)
    out = function(*tensors)
    return torch.autograd.grad(out, tensors, normal_like(out))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_backward_twice_gives_the_same_gradients(target):
    qkv = leaves(*Inputs(target).qkv(70, 90, heads=2))
    out = layer(*qkv)
    first = torch.autograd.grad(out, qkv, normal_like(out), retain_graph=True)
    assert_same(torch.autograd.grad(out, qkv, normal_like(out)), first)


def test_a_gradient_of_stride_zero(target):
    q, k, v = Inputs(target).qkv(70, 90, heads=2)
    for shape in ((), (64,), (70, 1, 1)):
        check_gradients(q, k, v, grad_out=normal_like(q.new_empty(shape)).expand_as(q))


def test_only_what_requires_a_gradient_gets_one(calls):
    q, k, v = small_qkv()
    sinks, mask = torch.ones(2), torch.zeros(5, 5)
    warpfit.attention(q.detach(), k, v.detach(), sinks=sinks, mask=mask).sum().backward()
    assert_same(k.grad, torch.autograd.grad(warpfit.attention(q, k, v, sinks=sinks).sum(), k)[0])
    assert calls[1][2][9:12] == (None, None, None)  # No gradient of the lse, the sinks or the mask.


def test_a_changed_input_or_output_is_noticed():
    out = layer(*small_qkv())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mul_(2).sum().backward()


def test_opcheck_with_gradients(target):
    inputs = Inputs(target)
    tensors = leaves(*inputs.qkv(9, 18, heads=4, key_heads=2), inputs.uniform(4), inputs.normal(9, 18))
    recorded = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if getattr(func, "namespace", None) == "warpfit":
                recorded.append((func, args))
            return func(*args, **(kwargs or {}))

    options = {"sinks": tensors[3], "mask": tensors[4], "causal": True, "deterministic": True}
    with Recorder():
        out, lse = warpfit.attention(*tensors[:3], return_lse=True, **options)
        options = {name: value.detach() if torch.is_tensor(value) else value for name, value in options.items()}
        warpfit.attention_backward(*(x.detach() for x in (out, *tensors[:3], out, lse)), mask_grad=True, **options)
    assert len(recorded) == 2
    for operator, args in recorded:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_one_compiled_graph_trains_at_every_length(target):
    def model(q, k, v, mask, sinks):
        window = (k.shape[1] // 2, None)
        return warpfit.attention(q, k, v, window=window, mask=mask, sinks=sinks, deterministic=True)

    backend = "inductor" if target.kind == "gpu" else "aot_eager"
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    inputs = Inputs(target)
    for length in (256, 333):
        operands = (*inputs.qkv(length, length + 9, heads=2), inputs.normal(length + 9), inputs.uniform(2))
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(gradients_of(compiled, *operands), gradients_of(model, *operands))


@pytest.mark.targets("gpu", "gpu-portable")
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_cuda_graph_replays_both_passes_with_new_inputs(target, deterministic):
    inputs = Inputs(target)
    operands = dict(zip("qkv", inputs.qkv(300, 500, heads=2), strict=True))
    grad_outputs = normal_like(operands["q"]), None

    def step():
        return differentiate(
            lambda **qkv: warpfit.attention(**qkv, deterministic=deterministic, return_lse=True), operands, grad_outputs
        )

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    for _ in range(3):
        for tensor in operands.values():
            tensor.copy_(inputs.normal(*tensor.shape))
        graph.replay()
        torch.testing.assert_close(found, check_gradients(**operands), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_change_nothing(target, reentrant):
    tensors = Inputs(target).qkv(70, 90, heads=2)
    qkv = leaves(*tensors)
    out = checkpoint(layer, *qkv, use_reentrant=reentrant)
    out.backward(normal_like(out))
    assert_same([tensor.grad for tensor in qkv], gradients_of(layer, *tensors))


def test_autocast_narrows_the_operands_and_widens_their_gradients(target):
    q, k, v = Inputs(target, torch.float32, 128).qkv(30, 50)
    expected = gradients_of(layer, q.bfloat16(), k.bfloat16(), v.bfloat16())
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        with torch.autocast(target.device.type, torch.bfloat16):
            found = gradients_of(function, q, k, v.bfloat16())
        assert_same(found, (expected[0].float(), expected[1].float(), expected[2]))


@pytest.mark.skipif(torch.__version__ < "2.5", reason="PyTorch has enable_gqa from 2.5")
def test_sdpa_has_pytorchs_gradients():
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 3, 4, 9, 8), (3, 2, 11, 8), (1, 1, 2, 11, 8), (3, 1, 9, 11)
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    ours, theirs = (
        gradients_of(lambda *args, sdpa=sdpa: sdpa(*args, enable_gqa=True), *tensors)
        for sdpa in (warpfit.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_keeps_the_forward_passes_profile(calls, compiled):
    function = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    with warpfit.behave_as("t4"):
        loss = function(*small_qkv()).sum()
    with concurrent.futures.ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(loss.backward).result()
    assert [call[:2] for call in calls] == [("attention", "t4"), ("attention_backward", "t4")]


@pytest.mark.parametrize(("option", "mode"), [(False, False), (True, False), (False, True)])
def test_the_option_or_pytorchs_mode_makes_the_backward_pass_deterministic(calls, option, mode):
    loss = warpfit.attention(*small_qkv(), deterministic=option).sum()
    torch.use_deterministic_algorithms(mode)
    try:
        loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)
    operation, _, arguments = calls[-1]
    assert ("deterministic" in _native.explain(operation, arguments, None)["problem"]) == (option or mode)


def test_torch_func_gives_gradients_for_each_sample():
    q, k, v = (tensor.detach() for tensor in small_qkv())
    samples = torch.stack([q, -q, 2 * q])

    def loss(q):
        return layer(q, k, v).square().sum()

    expected = torch.stack([torch.autograd.grad(loss(sample), sample)[0] for sample in leaves(*samples)])
    assert_same(torch.vmap(torch.func.grad(loss))(samples), expected)
    if torch.__version__ >= "2.5":  # Before that, vmap fails on the absent gradient of an unused output.
        assert_same(torch.func.grad(lambda samples: torch.vmap(loss)(samples).sum())(samples), expected)


def test_a_second_derivative_is_refused_when_it_is_taken():
    q, k, v = small_qkv()
    (grad_q,) = torch.autograd.grad(layer(q, k, v).sum(), q, create_graph=True)
    assert_same(grad_q, torch.autograd.grad(layer(q, k, v).sum(), q)[0])
    refusal = pytest.raises(NotImplementedError, match=r"warpfit\.attention_backward: there is no second derivative")
    with refusal:
        grad_q.square().sum().backward()
    with refusal:
        torch.func.grad(lambda q: torch.func.grad(lambda q: layer(q, k, v).sum())(q).sum())(q)


def test_a_gradient_for_alibi_slopes_is_refused_before_any_launch(calls):
    qkv, slopes = small_qkv(), torch.ones(2, requires_grad=True)
    for function in (warpfit.attention, torch.compile(warpfit.attention, backend="aot_eager", fullgraph=True)):
        with pytest.raises(RuntimeError, match=r"warpfit\.attention: alibi_slopes requires a gradient.*detach"):
            function(*qkv, alibi_slopes=slopes)
    assert not calls
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not warpfit.attention(*qkv, alibi_slopes=slopes).requires_grad


def test_forward_mode_is_refused():
    q, k, v = (tensor.detach() for tensor in small_qkv())
    refusal = pytest.raises(NotImplementedError, match="q has a tangent, and there is no forward-mode derivative")
    with refusal:
        torch.func.jvp(lambda q: layer(q, k, v), (q,), (q,))
    with refusal, forward_ad.dual_level():
        layer(forward_ad.make_dual(q, q), k, v)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lse": None}, TypeError, "lse is of type NoneType"),
        ({"lse": torch.zeros(1, 5, 2)}, ValueError, "lse has shape (1, 5, 2); it must be (batch, heads, queries)"),
        ({"grad_lse": torch.zeros(1, 2, 5).half()}, ValueError, "grad_lse is float16; it must be float32"),
        ({"grad_out": torch.zeros(1, 4, 2, 8)}, ValueError, "grad_out has shape (1, 4, 2, 8); it must be"),
        ({"out": torch.zeros(1, 5, 2, 8).half()}, ValueError, "out is float16; it must be float32, as q is"),
        ({"k": torch.zeros(5, 2, 8)}, ValueError, "k has shape (5, 2, 8); it needs 4 dimensions"),
        ({"window": 3}, TypeError, "window is 3; it must be a pair"),
        ({"deterministic": 1}, TypeError, "deterministic is of type int"),
        ({"sinks_grad": True}, ValueError, "sinks_grad is True, so sinks must be given"),
        ({"mask_grad": True, "mask": torch.ones(5).bool()}, ValueError, "which needs an additive mask"),
        ({"mask_grad": True, "mask": torch.ones(5, 1)}, ValueError, "expand it to all 5 keys"),
    ],
)
def test_bad_arguments_of_the_backward_pass_get_a_clear_error(change, error, message):
    good = dict.fromkeys(("grad_out", "q", "k", "v", "out"), torch.zeros(1, 5, 2, 8)) | {"lse": torch.zeros(1, 2, 5)}
    with pytest.raises(error, match=rf"^warpfit\.attention_backward: .*{re.escape(message)}"):
        warpfit.attention_backward(**good | change)
