"""`warpfit.attention` as a PyTorch operator: compilers, graphs, streams and transforms."""

import functools
import threading

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import warpfit
from support import aqlm
from support.accuracy import assert_attention, check_attention
from support.inputs import Inputs
from warpfit import _native, _operator, _tensors

pytestmark = pytest.mark.targets("cpu", "gpu")

OPERATOR = torch.ops.warpfit.attention.default
NO_OPTIONS = (*[None] * 7, False, False, 0, 0, None, None, None, None, 0.0, 0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def profiles_run(monkeypatch):
    """The profile that was in force at each call of the library."""
    profiles, run = [], _operator.Operator.run

    def recording_run(*args):
        profiles.append(_native.current_profile())
        return run(*args)

    monkeypatch.setattr(_operator.Operator, "run", recording_run)
    return profiles


def small_qkv():
    return [torch.randn(1, 5, 2, 8) for _ in range(3)]


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_outputs_are_contiguous_whatever_the_inputs(target, layout):
    q, k, v = (tensor.transpose(1, 2) for tensor in Inputs(target).qkv(6, 6, batch=2, heads=3))
    out, lse = check_attention(q, k, v, layout=layout)
    assert out.is_contiguous()
    assert lse.is_contiguous()


@pytest.mark.parametrize("with_options", [False, True])
def test_opcheck(target, with_options):
    inputs = Inputs(target)
    q, k, v = inputs.qkv(9, 17, batch=2, heads=4, key_heads=2)
    options = (None, inputs.uniform(4), inputs.uniform(9, 17) < 0.8, *[None] * 4)
    options += (True, False, 0, 1, 12, None, 0.2, None, 0.0, 2)
    results = torch.library.opcheck(OPERATOR, (q, k, v, *(options if with_options else NO_OPTIONS)))
    assert set(results.values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_length(target):
    def layer(q, k, v, mask):
        window = (k.shape[1] // 2, None)
        return warpfit.attention(q, k, v, causal=True, scale=0.2, window=window, mask=mask, return_lse=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    inputs = Inputs(target)
    for length in (256, 333):
        operands = (*inputs.qkv(length, length + 9, heads=2), inputs.uniform(length + 9) < 0.9)
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(compiled(*operands), layer(*operands), rtol=0, atol=0)


@pytest.mark.targets("gpu")
def test_reduce_overhead_replays_with_new_inputs(target):
    compiled = torch.compile(lambda *qkv: warpfit.attention(*qkv, causal=True), mode="reduce-overhead", fullgraph=True)
    inputs = Inputs(target)
    for length in (256, 256, 256, 333, 333, 333):
        qkv = inputs.qkv(length, length, heads=2)
        assert_attention(compiled(*qkv), None, *qkv, causal=True)


@pytest.mark.targets("gpu", "gpu-portable")
def test_a_cuda_graph_replays_with_new_inputs_and_a_new_mask(target):
    inputs = Inputs(target, head_size=88)  # Few other tests use this kernel, so it is loaded during the capture.
    qkv, mask = inputs.qkv(300, 500, heads=2), inputs.uniform(500) < 0.5
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = warpfit.attention(*qkv, mask=mask)
    for keys in (500, 100, 400):
        for tensor in qkv:
            tensor.copy_(inputs.normal(*tensor.shape))
        mask.copy_(torch.arange(500) < keys)
        graph.replay()
        assert_attention(out, None, *qkv, mask=mask)


@pytest.mark.targets("gpu", "gpu-portable")
def test_a_side_stream_waits_for_its_slow_producer_and_the_host_does_not(target):
    qkv = Inputs(target).qkv(300, 300, heads=2)
    late = [torch.zeros_like(tensor) for tensor in qkv]
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        warpfit.attention(*late)  # Compiles, and leaves this stream's allocator a block for the output.
        stream.synchronize()
        torch.cuda._sleep(500_000_000)
        for destination, source in zip(late, qkv, strict=True):
            destination.copy_(source)
        out = warpfit.attention(*late)
    assert not stream.query()
    warpfit.check()
    assert stream.query()
    assert_attention(out, None, *qkv)


def test_compiled_code_follows_behave_as(profiles_run):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(warpfit.attention, backend=counter, fullgraph=True)
    qkv, usual = small_qkv(), _native.current_profile()
    compiled(*qkv)
    with warpfit.behave_as("RTX 4090"):
        compiled(*qkv)
        with warpfit.behave_as("t4"):
            compiled(*qkv)
        compiled(*qkv)
    compiled(*qkv)
    assert profiles_run == [usual, "rtx4090", "t4", "rtx4090", usual]
    assert counter.frame_count == 3  # Or a CUDA graph recorded under one profile would be replayed under another.


def test_behave_as_holds_for_one_thread_and_ends_with_an_exception(profiles_run):
    qkv, usual = small_qkv(), _native.current_profile()

    @warpfit.behave_as("t4")
    def work():
        thread = threading.Thread(target=warpfit.attention, args=qkv)
        thread.start()
        thread.join()
        warpfit.attention(*qkv)
        raise KeyError

    with pytest.raises(KeyError):
        work()
    warpfit.attention(*qkv)
    assert profiles_run == [usual, "t4", usual]


def test_modes_tracers_and_the_profiler_see_the_call():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    seen, qkv = [], small_qkv()
    with Recorder():
        warpfit.attention(*qkv)
    assert seen == [OPERATOR]

    traced = make_fx(lambda q, k, v: warpfit.attention(q, k, v))(*small_qkv())
    assert torch.equal(traced(*qkv), warpfit.attention(*qkv))

    with torch.autograd.profiler.profile() as profile:
        warpfit.attention(*qkv)
    assert "warpfit::attention" in {event.name for event in profile.function_events}


def test_vmap_and_lazily_negated_views_give_the_right_values():
    q, k, v = small_qkv()
    mapped = torch.vmap(warpfit.attention, in_dims=(0, None, None))(torch.stack([q, -q]), k, v)
    assert torch.equal(mapped[1], warpfit.attention(-q, k, v))
    assert torch.equal(warpfit.attention(torch.complex(q, q).conj().imag, k, v), mapped[1])


@pytest.mark.parametrize("fake", [False, True], ids=["real", "fake"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: {"q": [1.0]}, TypeError, "q is of type list; it must be a torch.Tensor"),
        (lambda q: {"k": None}, TypeError, "k is of type NoneType"),
        (lambda q: {"mask": True}, TypeError, "mask is of type bool"),
        (lambda q: {"v": q.double()}, ValueError, "v has type torch.float64; convert it"),
        (lambda q: {"mask": q.long()}, ValueError, "mask has type torch.int64"),
        (lambda q: {"k": q[0]}, ValueError, r"k has shape \(5, 2, 8\); it must have 4 dimensions"),
        (lambda q: {"scale": "0.5"}, TypeError, "scale is of type str; it must be a number"),
        (lambda q: {"softcap": q}, TypeError, "softcap is of type .*Tensor"),
        (lambda q: {"layout": "BSHD"}, ValueError, "layout is 'BSHD'; it must be 'bshd' or 'bhsd'"),
        (lambda q: {"causal": "yes"}, ValueError, "causal is 'yes'; it must be True, False"),
        (lambda q: {"window": 128}, TypeError, "window is 128; it must be a pair"),
        (lambda q: {"window": (1.5, 0)}, TypeError, "the left side of window is of type float"),
        (lambda q: {"return_lse": "no"}, TypeError, "return_lse is of type str"),
    ],
)
def test_wrong_python_types_get_a_clear_error(change, error, message, fake):
    with FakeTensorMode() if fake else torch.no_grad():
        q = torch.zeros(1, 5, 2, 8)
        with pytest.raises(error, match=f"warpfit.attention: {message}"):
            warpfit.attention(**{"q": q, "k": q, "v": q, **change(q)})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (torch.Tensor.to_sparse, "k is a torch.sparse_coo tensor"),
        (lambda k: torch.nested.nested_tensor(list(k)), "k is a nested tensor"),
        (lambda k: torch.nested.nested_tensor(list(k), layout=torch.jagged), "k is a nested tensor"),
        (lambda k: k.to("meta"), "k is on meta and q is on cpu"),
    ],
)
def test_tensors_without_plain_memory_are_refused(convert, message):
    q, k, v = small_qkv()
    with pytest.raises(ValueError, match=message):
        warpfit.attention(q, convert(k), v)


def test_other_kinds_of_device_are_refused():
    with FakeTensorMode():
        q = torch.empty(1, 5, 2, 8, device="xla")
        with pytest.raises(ValueError, match=r"q is on xla.*; it must be on a CUDA device or the CPU"):
            warpfit.attention(q, q, q)


def test_explain_plans_without_running(profiles_run):
    q = torch.empty(2, 16, 4096, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    plan = warpfit.explain(warpfit.attention, q, q, q, layout="bhsd", causal="top_left", gpu="h100")
    assert [kernel.name for kernel in plan.kernels] == ["attention_forward_hopper"]
    assert "attention_forward_hopper" in str(plan)
    assert warpfit.explain(warpfit.scaled_dot_product_attention, q, q, q, is_causal=True, gpu="h100") == plan
    assert warpfit.explain(warpfit.attention, *small_qkv()).kernels[0].name.startswith("attention_forward_cpu")
    assert not profiles_run


def test_explain_sees_the_alignment_of_a_meta_view():
    storage = torch.empty(1, 512, 2, 72, dtype=torch.float16, device="meta")
    aligned, shifted = (
        warpfit.explain(warpfit.attention, *[storage[..., first : first + 64]] * 3, gpu="h100") for first in (8, 1)
    )
    assert aligned.kernels[0].name == "attention_forward_hopper"
    assert shifted.passed_over[0].name == "attention_forward_hopper"


def test_explain_refuses_what_is_not_an_operation():
    with pytest.raises(ValueError, match="relu calls 0 of warpfit's operations"):
        warpfit.explain(torch.relu, torch.ones(1))
    with pytest.raises(TypeError, match="function is of type str"):
        warpfit.explain("attention")


@pytest.mark.gpu
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("shape", [(7,), (2, 1, 3, 8), (2, 0, 3)])
def test_quickly_made_outputs_are_like_any_other_tensor(shape, inference):
    like = torch.zeros(1, device=f"cuda:{torch.cuda.device_count() - 1}")
    with torch.inference_mode(inference):
        made, usual = _tensors.empty(like, shape, torch.bfloat16), like.new_empty(shape, dtype=torch.bfloat16)
    for trait in ("shape", "dtype", "device", "requires_grad"):
        assert getattr(made, trait) == getattr(usual, trait)
    assert (made.stride(), made.is_inference()) == (usual.stride(), usual.is_inference())
    assert made.untyped_storage().resizable()
    with pytest.raises(torch.cuda.OutOfMemoryError):
        _tensors.empty(like, (2**50,), torch.bool)


def _calls_made_in_one_step(device):
    def normal(*shape, dtype=torch.float16):
        return torch.randn(shape, device=device).to(dtype)

    def indices(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    q, k, v = normal(2, 3, 4, 64), normal(2, 5, 2, 64), normal(2, 5, 2, 32)
    yield lambda: warpfit.attention(q, k, v)
    yield lambda: warpfit.attention(q[:, :0], k, v)
    yield lambda: warpfit.attention(*(x.to(torch.float8_e4m3fn).transpose(1, 2) for x in (q, k, k)), layout="bhsd")
    yield lambda: warpfit.attention_varlen(q[0], k[0], v[0], indices(0, 3), indices(0, 5), 3, 5)
    yield lambda: warpfit.attention_with_cache(q, k, v, indices(5, 4))
    layer, x = aqlm.random_layer((2, 8, 8, 2), 64, 24, torch.float16, device), normal(1, 3, 64)
    yield lambda: warpfit.aqlm.linear(x, **layer)
    if device != "cpu":
        for dtype in (torch.float16, torch.int8):
            yield functools.partial(warpfit.gemm, normal(3, 64, dtype=dtype), normal(24, 64, dtype=dtype))


@pytest.mark.skipif(not _tensors.passed_as_they_are, reason="this PyTorch lacks DLPack's exchange table")
def test_outputs_made_in_one_step_are_those_of_allocate_and_fill(target, monkeypatch):
    for call in _calls_made_in_one_step(target.device):
        with monkeypatch.context() as patch:
            patch.setattr(_operator.Operator, "fill", None)
            found = call()
        with monkeypatch.context() as patch:
            patch.setattr(_operator.Operator, "may_skip_fill", False)
            expected = call()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
