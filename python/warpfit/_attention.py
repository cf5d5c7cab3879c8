"""`warpfit.attention` and its backward pass, and the operators behind them."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor

from warpfit import _native
from warpfit._checks import check_flag, check_number, wrong_type
from warpfit._operator import GradientOperator, Operator, Options, Tensors
from warpfit._tensors import empty

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The values of warpfit::Layout, warpfit::Causal and warpfit::Precision.
_LAYOUTS = {"bshd": 0, "bhsd": 1}
_DIAGONALS = {"bottom_right": 1, "top_left": 2}
_PRECISIONS = {"exact": 0, "int8_fp16": 1, "int8_fp8": 2}

_WIDEST_WINDOW = 2**63 - 1


#: What `scoring_options` returns, in an operator's schema.
SCORING_SCHEMA = "int layout, int causal, SymInt? window_left, SymInt? window_right, float? scale, float? softcap"
#: The inputs that go with FP8 tensors.
DESCALES = ("q_descale?", "k_descale?", "v_descale?")


class _Forward(Operator):
    name = "attention"
    inputs = ("q", "k", "v", "alibi_slopes?", "sinks?", "mask?", "dropout_seed?", *DESCALES)
    options = f"bool return_lse, bool deterministic, {SCORING_SCHEMA}, float dropout, int precision"
    output_count = 2
    differentiable = ("q", "k", "v", "sinks", "mask")
    autocast = ("q", "k", "v")

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        q, return_lse, layout = inputs[0], options[0], options[2]
        q_shape, v_shape = q.shape, inputs[2].shape
        if not len(q_shape) == inputs[1].ndim == len(v_shape) == 4:
            name, tensor = next(pair for pair in zip("qkv", inputs, strict=False) if pair[1].ndim != 4)
            order = "heads, sequence" if layout == _LAYOUTS["bhsd"] else "sequence, heads"
            raise ValueError(
                f"warpfit.attention: {name} has shape {tuple(tensor.shape)}; "
                f"it must have 4 dimensions (batch, {order}, head size)"
            )
        batch, second, third, _ = q_shape
        out = new_output(q, (batch, second, third, v_shape[3]))
        if not return_lse:
            return out, None
        rows = (batch, second, third) if layout == _LAYOUTS["bhsd"] else (batch, third, second)
        return out, empty(q, rows, torch.float32)

    def has_usual_output(self, inputs: Any, options: Options) -> bool:
        return not options[0]

    def arguments(self, inputs: Tensors, options: Options, outputs: Tensors) -> "_native.Arguments":
        q, k, v, alibi_slopes, sinks, mask, seed, q_descale, k_descale, v_descale = inputs
        _, deterministic, layout, causal, left, right, scale, softcap, dropout, precision = options
        out, lse = outputs
        return (
            q, k, v, out, lse, layout, causal, left, right, scale, softcap, alibi_slopes, sinks, mask,
            deterministic, dropout, seed, precision, q_descale, k_descale, v_descale,
        )  # fmt: skip

    def training_options(self, options: Options) -> Options:
        return True, *options[1:]

    def saved(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return *inputs, *outputs

    def gradients(self, saved: Any, options: Options, grad_outputs: Tensors, wanted: Sequence[bool]) -> Tensors:
        q, k, v, alibi_slopes, sinks, mask, seed = saved[:7]
        out, lse = exact_outputs(self, saved[:-2], options, saved[-2:])
        grad_out, grad_lse = grad_outputs
        grad_out = readable_gradient(grad_out, out)
        shifts_rows = wanted[5] and (mask.ndim == 0 or mask.shape[-1] == 1)
        grad_q, grad_k, grad_v, grad_sinks, grad_mask = _BACKWARD.call(
            (grad_out, q, k, v, out, lse, grad_lse, alibi_slopes, sinks, mask, seed),
            (wanted[4], wanted[5] and not shifts_rows, *options[1:-1]),
        )
        if shifts_rows:
            grad_mask = _shift_gradient(grad_out, out, grad_lse, lse, sinks, layout=options[2]).sum_to_size(mask.shape)
        return grad_q, grad_k, grad_v, None, grad_sinks, grad_mask, None, None, None, None


class _Backward(GradientOperator):
    name = "attention_backward"
    inputs = ("grad_out", "q", "k", "v", "out", "lse", "grad_lse?", "alibi_slopes?", "sinks?", "mask?", "dropout_seed?")
    options = f"bool sinks_grad, bool mask_grad, bool deterministic, {SCORING_SCHEMA}, float dropout"
    output_count = 5

    def allocate(self, inputs: Any, options: Options) -> Tensors:
        gradients: list[Tensor | None] = [empty(tensor, (*tensor.shape,), tensor.dtype) for tensor in inputs[1:4]]
        for name, tensor, wanted in zip(("sinks", "mask"), inputs[8:], options, strict=False):
            if wanted and tensor is None:
                raise ValueError(f"warpfit.attention_backward: {name}_grad is True, so {name} must be given")
            gradients.append(tensor.new_empty(tensor.shape, dtype=torch.float32) if wanted else None)
        return gradients

    def arguments(self, inputs: Any, options: Options, outputs: Any) -> "_native.Arguments":
        tensors = *inputs[:6], *outputs[:3], inputs[6], *outputs[3:]
        deterministic = options[2] or torch.are_deterministic_algorithms_enabled()
        return *tensors, *options[3:-1], *inputs[7:10], deterministic, options[-1], inputs[10]


_FORWARD = _Forward()
_BACKWARD = _Backward()


def new_output(q: Tensor, shape: tuple[int, ...]) -> Tensor:
    dtype = q.dtype
    return empty(q, shape, torch.bfloat16 if dtype is torch.float8_e4m3fn else dtype)


def exact_outputs(forward: Operator, inputs: Any, options: Options, outputs: Any) -> Any:
    """The output and lse that a backward pass starts from, for an operator whose last option is the precision.

    The backward pass forms exact scores, and weighs them by the lse. With that of 8-bit scores, the weights of a row
    can be far from adding up to 1.
    """
    if inputs[0].dtype is torch.float8_e4m3fn:
        raise NotImplementedError(
            f"warpfit.{forward.name}: FP8 inputs have no backward pass; convert q, k and v to bfloat16 to train"
        )
    if options[-1] == _PRECISIONS["exact"]:
        return outputs
    return forward.call(inputs, (*options[:-1], _PRECISIONS["exact"]))


def readable_gradient(grad_out: Tensor | None, out: Tensor) -> Tensor:
    """The gradient of `out.sum()` has strides of 0. A copy costs far less than the kernel that reads such a view."""
    if grad_out is None:
        return torch.zeros_like(out)
    return grad_out if grad_out.stride(-1) == 1 else grad_out.contiguous()


def _shift_gradient(
    grad_out: Tensor, out: Tensor, grad_lse: Tensor | None, lse: Tensor, sinks: Tensor | None, layout: int
) -> Tensor:
    """The gradient of a number that is added to all of a row's scores, and so shows only in the lse and the sink."""
    gradient = torch.zeros_like(lse) if grad_lse is None else grad_lse
    if sinks is not None:
        products = (grad_out.float() * out).sum(3)
        products = products if layout == _LAYOUTS["bhsd"] else products.mT
        gradient = gradient + (sinks[:, None] - lse).exp() * (products - gradient)
    return gradient.masked_fill(lse == -torch.inf, 0)[..., None]


class _Options(TypedDict, total=False):
    """For type checkers: the options that do not change what `attention` returns."""

    causal: bool | str
    scale: float | None
    precision: str
    layout: str
    window: tuple[int | None, int | None] | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    dropout: float
    dropout_seed: Tensor | None
    deterministic: bool
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: "Unpack[_Options]"
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: "Unpack[_Options]"
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: "Unpack[_Options]"
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    precision: str = "exact",
    layout: str = "bshd",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes softmax(scale * q k^T) v, on the tensors' device and its current stream.

    Gradients flow from the output and the lse to q, k, v, sinks and an additive mask.

    Args:
        q: (batch, queries, heads, head size), with any strides. float16, bfloat16 or float8_e4m3fn, and on the CPU
            also float32.
        k: (batch, keys, key heads, head size). The query heads must be a multiple of the key heads.
        v: (batch, keys, key heads, value size).
        causal: Hides the keys after each query's diagonal key. With True the diagonal ends at the bottom right, so
            that the last query sees every key. With "top_left" the first query sees only the first key.
        scale: Multiplies the scores. The default is 1 / sqrt(head size).
        precision: The most loss allowed: "exact", "int8_fp16" (q k^T in int8) or "int8_fp8" (the product with v in
            FP8 too). A more exact kernel runs where it is faster. Gradients are always those of exact attention.
        layout: "bshd" as above, or "bhsd" for heads ahead of the sequence. It holds for the output too.
        window: (left, right): how many keys a query sees on each side of its diagonal key. None is unbounded.
        softcap: Replaces each scaled score s by softcap * tanh(s / softcap).
        alibi_slopes: float32, (heads) or (batch, heads). Adds -slope * |distance from the diagonal| to each score.
        sinks: (heads). One more score in each row's softmax, whose value is zero.
        mask: Broadcasts to (batch, heads, queries, keys). Boolean, where True attends, or added to the scores.
        dropout: The probability with which each weight is set to zero, after softmax. The others are divided by
            1 - dropout. The lse does not change.
        dropout_seed: int32, (2), on q's device. Decides the pattern; by default it is drawn from PyTorch's generator.
        deterministic: Makes the gradients the same bits on every run, as PyTorch's deterministic mode also does.
        return_lse: Also returns the natural logarithm of each row's softmax denominator, as float32
            (batch, heads, queries).
        q_descale: For FP8 inputs, the factor that q stands to be multiplied by. float32, broadcast to
            (batch, key heads). k_descale and v_descale are the same for k and v.

    Returns:
        A contiguous tensor of q's type and shape, with v's last size; bfloat16 for FP8 inputs. A row that sees no key
        is zero.
    """
    if q is None or k is None or v is None:
        raise wrong_type("attention", "q" if q is None else "k" if k is None else "v", None, "a torch.Tensor")
    seed = dropout_seed
    if type(dropout) is not float or dropout != 0.0:
        dropout, seed = dropout_arguments("attention", dropout, seed, q)
    options = (
        return_lse is not False and check_flag("attention", "return_lse", return_lse),
        deterministic is not False and check_flag("attention", "deterministic", deterministic),
        *scoring_options("attention", layout, causal, window, scale, softcap),
        dropout,
        precision_code("attention", precision),
    )
    out: Tensor
    out, lse = _FORWARD.call((q, k, v, alibi_slopes, sinks, mask, seed, q_descale, k_descale, v_descale), options)
    return (out, lse) if return_lse else out


def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    grad_lse: Tensor | None = None,
    causal: bool | str = False,
    scale: float | None = None,
    layout: str = "bshd",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool = False,
    sinks_grad: bool = False,
    mask_grad: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of `attention`, from a given output and lse. Autograd does this by itself.

    `out` and `lse` are used as they are. So k and v may be one part of the keys that those were made from, as in ring
    attention: the gradients of k and v are then complete, and that of q is this part's share of a sum.

    Args:
        grad_out: The gradient of `out`. The other tensors and the options not named here are those of `attention`.
        grad_lse: The gradient of `lse`, where the loss depends on it.
        dropout_seed: With dropout, the one that the forward pass was given.
        sinks_grad: Also returns the gradient of `sinks`, in float32.
        mask_grad: Also returns the gradient of an additive `mask`, in float32.

    Returns:
        The gradients of q, k and v, contiguous, and then those that were asked for.
    """
    function = "attention_backward"
    for name, tensor in (("grad_out", grad_out), ("q", q), ("k", k), ("v", v), ("out", out), ("lse", lse)):
        if tensor is None:
            raise wrong_type(function, name, None, "a torch.Tensor")
    options = (
        check_flag(function, "sinks_grad", sinks_grad),
        check_flag(function, "mask_grad", mask_grad),
        check_flag(function, "deterministic", deterministic),
        *scoring_options(function, layout, causal, window, scale, softcap),
        check_number(function, "dropout", dropout),
    )
    gradients = _BACKWARD.call(
        (grad_out, q, k, v, out, lse, grad_lse, alibi_slopes, sinks, mask, dropout_seed), options
    )
    return tuple(gradients[i] for i, wanted in enumerate((True, True, True, sinks_grad, mask_grad)) if wanted)


def scoring_options(
    function: str, layout: object, causal: object, window: object, scale: object, softcap: object
) -> Options:
    """Checks the Python types of the options that attention's operations share, and returns `SCORING_SCHEMA`."""
    left, right = (None, None) if window is None else _window_sides(function, window)
    return (
        layout_code(function, layout),
        0 if causal is False else _causal_code(function, causal),
        left,
        right,
        None if scale is None else check_number(function, "scale", scale),
        None if softcap is None else check_number(function, "softcap", softcap),
    )


def dropout_arguments(function: str, dropout: object, seed: Tensor | None, q: object) -> tuple[float, Tensor | None]:
    """The probability and its seed.

    The seed is drawn by an ordinary operator and stays on the device. So whatever PyTorch does to replay or to refresh
    random numbers, in checkpoints, CUDA graphs and compiled code, it does to this.
    """
    probability = check_number(function, "dropout", dropout)
    if probability != 0 and seed is None and isinstance(q, Tensor):
        seed = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=q.device)
    return probability, seed


def layout_code(function: str, layout: object) -> int:
    if isinstance(layout, str) and layout in _LAYOUTS:
        return _LAYOUTS[layout]
    raise ValueError(f"warpfit.{function}: layout is {layout!r}; it must be 'bshd' or 'bhsd'")


def precision_code(function: str, precision: object) -> int:
    if isinstance(precision, str) and precision in _PRECISIONS:
        return _PRECISIONS[precision]
    raise ValueError(f"warpfit.{function}: precision is {precision!r}; it must be 'exact', 'int8_fp16' or 'int8_fp8'")


def _causal_code(function: str, causal: object) -> int:
    if isinstance(causal, (bool, torch.SymBool)):
        return _DIAGONALS["bottom_right"] if causal else 0
    if isinstance(causal, str) and causal in _DIAGONALS:
        return _DIAGONALS[causal]
    raise ValueError(f"warpfit.{function}: causal is {causal!r}; it must be True, False, 'bottom_right' or 'top_left'")


def _window_sides(function: str, window: object) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"warpfit.{function}: window is {window!r}; it must be a pair (left, right), such as (128, 0)")
    return _window_side(function, "left", window[0]), _window_side(function, "right", window[1])


def _window_side(function: str, name: str, side: Any) -> int | None:
    if side is None:
        return None
    if isinstance(side, bool) or not isinstance(side, (int, torch.SymInt, numbers.Integral)):
        raise wrong_type(function, f"the {name} side of window", side, "an integer, or None for no bound")
    return min(int(side), _WIDEST_WINDOW)
