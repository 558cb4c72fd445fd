"""Linear layers with merged weights and a fused activation."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile._torch.kernels import storage_address
from ragged_compile._torch.shapes import provably
from ragged_compile.kernels.build import forget_prepacked
from ragged_compile.ops import originals
from ragged_compile.ops.library import LIBRARY, define_public_op, define_raw_op, needs_gradient
from ragged_compile.ops.quantise import rounded_input, rounded_weight
from ragged_compile.options import CHOICES

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}

_refreshes = 0


def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    activation: str = "none",
    gated: bool = False,
    frozen: bool = False,
    precision: str = "full",
) -> Tensor:
    """``activation(cat([x @ w.T + b for w, b in zip(weights, biases)], -1))``, contiguous.

    With ``gated``, two weights give ``activation(x @ w0.T + b0) * (x @ w1.T + b1)``.

    The result has the dtype of ``x``, under autocast too. Float32 weights and biases may serve a
    16-bit ``x``, and int8 weights any ``x``, as if they were cast to it.

    ``frozen`` allows a prepacked copy of the weights to be kept for as long as they live. Pass it
    only for tensors that outlive the call, or views of them, and never for a computed weight.
    A ``precision`` other than "full" needs it, and rounds the operands as ops/quantise.py says.
    """
    settings = {"activation": activation, "gated": gated, "frozen": frozen, "precision": precision}
    return torch.ops.ragged.linear.default(x, list(weights), list(biases), **settings)


def forget_prepacked_weights() -> None:
    """Drop every prepacked copy, so that the next call with ``frozen=True`` reads the weights."""
    global _refreshes
    _refreshes += 1
    forget_prepacked(0)
    for casts in _watched.copy().values():
        casts.clear()


def refreshes() -> int:
    """How often that was asked for. Whatever else is kept of frozen weights depends on it."""
    return _refreshes


def _check(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    activation: str,
    gated: bool,
    frozen: bool,
    precision: str,
) -> None:
    if precision not in (known := CHOICES["precision"] if frozen else ("full",)):
        raise ValueError(f"with {frozen=}, precision must be in {known}, but got {precision!r}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, but got {activation!r}")
    if not weights or len(weights) != len(biases):
        raise ValueError(
            "linear needs at least one weight, and a bias or None for each, but got "
            f"{len(weights)} weights and {len(biases)} biases"
        )
    if not x.is_floating_point():
        raise TypeError(f"x must be floating point, but it is {x.dtype}")
    for weight, bias in zip(weights, biases):
        if x.dim() == 0 or weight.dim() != 2 or provably(weight.shape[1] != x.shape[-1]):
            raise ValueError(
                "linear needs x of shape [..., K] and weights of shape [N, K], but got "
                f"{list(x.shape)} and {list(weight.shape)}"
            )
        if bias is not None and (bias.dim() != 1 or provably(bias.shape[0] != weight.shape[0])):
            raise ValueError(
                f"a weight of shape {list(weight.shape)} needs a bias of shape "
                f"[{weight.shape[0]}], but got {list(bias.shape)}"
            )
        stored = x.dtype if weight.dtype == torch.int8 else weight.dtype
        for dtype in (stored, x.dtype if bias is None else bias.dtype):
            if dtype != x.dtype and (dtype != torch.float32 or x.dtype.itemsize != 2):
                raise TypeError(f"x is {x.dtype}, but a weight or bias is {dtype}")
    if gated and (len(weights) != 2 or provably(weights[0].shape[0] != weights[1].shape[0])):
        shapes = [list(weight.shape) for weight in weights]
        raise ValueError(f"gated=True needs two weights of one shape, but got {shapes}")


def _reference(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    activation: str,
    gated: bool,
    frozen: bool,
    precision: str = "full",
) -> Tensor:
    _check(x, weights, biases, activation, gated, frozen, precision)
    given = x if precision == "full" else rounded_input(x, precision)
    cast = partial(_cast_once, precision=precision) if frozen else Tensor.to
    parts = [
        F.linear(given, cast(weight, given.dtype), None if bias is None else bias.to(given.dtype))
        for weight, bias in zip(weights, biases)
    ]
    activated = ACTIVATIONS[activation](
        parts[0] if gated or len(parts) == 1 else torch.cat(parts, -1)
    )
    return (activated * parts[1] if gated else activated).to(x.dtype).contiguous()


def _differentiable(*arguments: Any) -> Tensor:
    _refuse_derivative(*arguments[6:])
    return _reference(*arguments[:5], frozen=False)  # type: ignore[misc]


def _refuse_derivative(precision: str = "full") -> None:
    if precision != "full":
        raise NotImplementedError(
            f"A linear layer in {precision} has no derivative. Call it under torch.no_grad()."
        )


def _cast_once(weight: Tensor, dtype: torch.dtype, precision: str) -> Tensor:
    """The reference's form of a prepacked copy."""
    if weight.dtype == dtype and precision == "full":
        return weight
    _watch(weight)
    casts = _watched[storage_address(weight.untyped_storage())]
    key = (weight.storage_offset(), weight.shape, weight.stride(), dtype, precision)
    if (cast := casts.get(key)) is None:
        weight = weight.detach()
        cast = weight.to(dtype) if precision == "full" else rounded_weight(weight, precision)
        casts[key] = cast
    return cast


def _fake(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    activation: str,
    gated: bool,
    frozen: bool,
    precision: str = "full",
) -> Tensor:
    _check(x, weights, biases, activation, gated, frozen, precision)
    width = weights[0].shape[0] if gated else sum(weight.shape[0] for weight in weights)
    return x.new_empty((*x.shape[:-1], width))


class _Product(torch.autograd.Function):
    """The merged product alone: autograd differentiates the activation after it."""

    @staticmethod
    def forward(ctx: Any, frozen: bool, x: Tensor, *parameters: Any) -> Tensor:
        weights, biases = list(parameters[0::2]), list(parameters[1::2])
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2::2]) else None, *weights)
        return torch.ops.ragged._linear.default(x, weights, biases, "none", False, frozen)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        needs_x, *needs = ctx.needs_input_grad[1:]
        rows = math.prod(grad.shape[:-1])
        parts = grad.reshape(rows, grad.shape[-1]).split([w.shape[0] for w in weights], dim=1)
        grad_x = None
        if needs_x:
            first, *rest = (linear(part, [w.t()], [None]) for part, w in zip(parts, weights))
            grad_x = sum(rest, first).view(*grad.shape[:-1], first.shape[-1])
        columns = None if x is None else x.reshape(rows, x.shape[-1]).t()
        grads: list[Tensor | None] = []
        for part, needs_weight, needs_bias in zip(parts, needs[0::2], needs[1::2]):
            given = [columns] if needs_weight and columns is not None else []
            grads.append(linear(part.t(), given, [None]) if given else None)
            grads.append(part.sum(0) if needs_bias else None)
        return None, grad_x, *grads


def _dispatch_autograd(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    *,
    activation: str = "none",
    gated: bool = False,
    frozen: bool = False,
    precision: str = "full",
) -> Tensor:
    call = (x, weights, biases, activation, gated, frozen, precision)
    if not needs_gradient(x, *weights, *biases):
        return torch.ops.ragged._linear.default(*call)
    _check(*call)
    _refuse_derivative(precision)
    # A weight that is being trained is about to change, whatever the caller said.
    frozen = frozen and not needs_gradient(*weights)
    parameters = [parameter for pair in zip(weights, biases) for parameter in pair]
    product = _Product.apply(frozen, x, *parameters)
    if not gated:
        return ACTIVATIONS[activation](product)
    gate, up = product.unflatten(-1, (2, product.shape[-1] // 2)).unbind(-2)
    return (ACTIVATIONS[activation](gate) * up).contiguous()


# For the address of each storage that has prepacked copies, those that the reference made.
_watched: dict[int, dict[Hashable, Tensor]] = {}


def _watch(weight: Tensor, start: int = 0, unread: int = 0) -> None:
    """Free the prepacked copies of ``weight`` with its storage. The kernel calls this too."""
    storage = weight.untyped_storage()
    if unread and not storage.resizable():
        originals.release(start, unread)
    address = storage_address(storage)
    if address not in _watched:
        _watched[address] = {}
        weakref.finalize(storage, _release, address).atexit = False


def _release(address: int) -> None:
    _watched.pop(address, None)
    forget_prepacked(address)


_WEIGHTS = "Tensor[] weights, Tensor?[] biases"
_SETTINGS = 'str activation, bool gated, bool frozen, str precision="full"'
define_raw_op(
    "_linear", f"(Tensor x, {_WEIGHTS}, {_SETTINGS}) -> Tensor", _reference, _fake, _differentiable
)
# For merged calls. Each result has the bits that `_linear` gives for that input alone.
define_raw_op(
    "_linear_of_each",
    f"(Tensor[] inputs, {_WEIGHTS}, {_SETTINGS}) -> Tensor[]",
    *[lambda inputs, *rest: [torch.ops.ragged._linear.default(x, *rest) for x in inputs]] * 3,
)
define_public_op(
    "linear",
    f'(Tensor x, {_WEIGHTS}, *, str activation="none", bool gated=False, bool frozen=False, '
    'str precision="full") -> Tensor',
    _dispatch_autograd,
)
LIBRARY.define("_watch_prepacked(Tensor weight, int start, int unread) -> ()")
LIBRARY.impl("_watch_prepacked", _watch, "CompositeExplicitAutograd")
