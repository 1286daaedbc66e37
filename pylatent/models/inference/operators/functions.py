"""Attention and GELU, which transformers call as functions rather than as layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .... import _cpu
from ..identity import is_self_contained
from .layers import NativeForward
from .memory import new_rows
from .values import LINE, Operator, is_plain


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    """Return `scaled_dot_product_attention`, or None if the kernel does not take the arguments."""
    given = query, key, value
    if attn_mask is not None or dropout_p or is_causal or torch.is_autocast_enabled("cpu"):
        return None
    if not all(_is_readable(x) and x.ndim == 4 and x.stride(3) == 1 for x in given):
        return None
    count, heads, queries, width = query.shape
    if width % LINE or not key.shape == value.shape == (count, heads, key.shape[2], width):
        return None
    if not query.stride(0) >= query.stride(2) >= query.stride(1):  # torch gives the query's layout
        return None
    y = new_rows(count, queries, heads, width)
    q, k, v = ((x.data_ptr(), x.shape[2], *x.stride()[:3]) for x in given)
    _cpu.attend(
        q,
        k,
        v,
        (count, heads, width),
        width**-0.5 if scale is None else scale,
        y.data_ptr(),
        Operator.instruction_set,
        torch.get_num_threads(),
    )
    return y.transpose(1, 2)


def gelu(input: Any, approximate: str = "none") -> torch.Tensor | None:
    """Return `gelu`, or None if the kernel does not take the arguments."""
    is_dense = _is_readable(input) and input.is_contiguous()
    if approximate != "none" or not is_dense or not input.ndim or input.shape[-1] % LINE:
        return None
    y, options = new_rows(*input.shape), (Operator.instruction_set, torch.get_num_threads())
    _cpu.gelu(input.data_ptr(), input.numel(), y.data_ptr(), *options)
    return y


def _is_readable(x: Any) -> bool:
    return is_plain(x) and not (x.requires_grad and torch.is_grad_enabled())


def suits_native_functions(model: nn.Module) -> bool:
    """Tell whether a model is a library's transformer. Catching calls slows all others a little.

    Inside any such context torch's own attention layers change their path, and with it the values
    of padded tokens. A user's code may notice one too.
    """
    layers = list(model.modules())
    return (
        is_self_contained(model)
        and any(isinstance(layer, nn.LayerNorm | nn.RMSNorm) for layer in layers)
        and not any(isinstance(layer, nn.MultiheadAttention) for layer in layers)
    )


_NATIVE: dict[object, Callable[..., torch.Tensor | None]] = {
    nn.functional.scaled_dot_product_attention: attention,
    nn.functional.gelu: gelu,
}


def dispatch(function: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    """Make a call, natively if possible. Return the function that was used, and its result."""
    if isinstance(function, NativeForward) and function.is_current():
        function = function.native.forward
    native = None if "out" in keywords else _NATIVE.get(function)
    if native and (result := native(*arguments, **keywords)) is not None:
        return native, result
    return function, function(*arguments, **keywords)


class NativeFunctions(TorchFunctionMode):
    """A context in which this thread's calls of those functions go to the kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(func, args, kwargs or {})[1]
