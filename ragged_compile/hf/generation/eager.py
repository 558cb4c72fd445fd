"""Our linear kernels, and so ``precision``, for the code of a model that no graph holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ragged_compile._torch.kernels import GROUPED_MM, may_have_tangents
from ragged_compile.ops import GROUPED_LINEAR
from ragged_compile.ops.support import LINEAR
from ragged_compile.options import Options

_PLAIN = (Tensor, nn.Parameter)


def addresses_of(modules: Iterable[nn.Module]) -> frozenset[int]:
    """Where the weights begin that may be a linear layer's, or those of a layer of experts."""
    weights = (w for module in modules for w in module.parameters(recurse=False))
    plain = (w for w in weights if type(w) is nn.Parameter and w.layout == torch.strided)
    return frozenset(w.data_ptr() for w in plain if w.is_cpu and w.dim() in (2, 3))


def _linear(x: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    return x, weight, bias, None


def _addmm(bias: Any, x: Any, weight: Any) -> tuple[Any, ...] | None:
    return (x, weight.mT, bias, None) if bias.shape == weight.shape[1:] else None


def _matmul(x: Any, weight: Any) -> tuple[Any, ...] | None:
    return (x, weight.mT, None, None) if isinstance(weight, Tensor) and weight.dim() == 2 else None


def _grouped(x: Any, weights: Any, offs: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    is_plain = offs is not None and bias is None and out_dtype is None and x.dim() == 2
    return (x, weights.mT, None, offs) if is_plain else None


# Each gives a call's input, its weight as [..., outputs, inputs], its bias, and the ends of any
# groups of rows.
_PRODUCTS: dict[Any, Callable[..., tuple[Any, ...] | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    GROUPED_MM: _grouped,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
}


class EagerKernels(TorchFunctionMode):
    """It takes the products with one model's weights, and passes every other call on."""

    def __init__(self, addresses: frozenset[int], options: Options) -> None:
        super().__init__()
        self.addresses, self.options = addresses, options
        self.calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS and not torch.compiler.is_dynamo_compiling():
            try:
                operands = _PRODUCTS[func](*args, **kwargs)
            except (TypeError, RuntimeError):  # other arguments, or a mistake for torch to name
                operands = None
            if operands is not None and self._takes(*operands):
                return self._run(*operands)
        return func(*args, **kwargs)

    def _takes(self, x: Any, weight: Any, bias: Any, ends: Any) -> bool:
        given = (x, weight) if bias is None else (x, weight, bias)
        if any(type(tensor) not in _PLAIN or tensor.layout != torch.strided for tensor in given):
            return False
        is_lowered = self.options.precision != "full" and x.dtype == torch.float16
        return (
            (LINEAR.is_tuned_for(x) or is_lowered)
            and weight.data_ptr() in self.addresses
            and weight.dim() == 2 + (ends is not None)
            and x.shape[-1:] == weight.shape[-1:]
            and (bias is None or bias.shape == weight.shape[:1])
            and all(tensor.dtype == x.dtype and not tensor.is_nested for tensor in given)
            and not (torch.is_grad_enabled() or may_have_tangents())
            and "linear" not in self.options.skip_passes
        )

    def _run(self, x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
        settings = self.options.freeze, self.options.precision
        self.calls += 1
        if ends is not None:
            return GROUPED_LINEAR(x, weight, ends, *settings)
        if torch.is_autocast_enabled("cpu"):
            x = x.to(torch.get_autocast_dtype("cpu"))
            if weight.dtype not in (x.dtype, torch.float32):
                return F.linear(x, weight, bias)
        return torch.ops.ragged._linear.default(x, [weight], [bias], "none", False, *settings)
