"""Attention, AQLM and fused GEMM kernels that are fitted to your GPU at run time."""

from warpfit import _transformers, _tuning, aqlm, compat, parallel
from warpfit._attention import attention, attention_backward
from warpfit._cache import attention_with_cache
from warpfit._explain import explain
from warpfit._gemm import gemm
from warpfit._merge import merge_attention
from warpfit._patch import patch
from warpfit._runtime import behave_as, check
from warpfit._sdpa import scaled_dot_product_attention
from warpfit._varlen import attention_varlen

__all__ = [
    "aqlm",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_with_cache",
    "behave_as",
    "check",
    "compat",
    "explain",
    "gemm",
    "merge_attention",
    "parallel",
    "patch",
    "scaled_dot_product_attention",
]
__version__ = "0.1.0"

_transformers.register_when_imported()
_tuning.watch_if_asked()
