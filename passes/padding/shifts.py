"""Ops that move rows along the length, or mix near ones: a slice, a join, a convolution.

Such an op runs padded, between two sets of rows. For each position of its result, it names the
positions of an operand that it reads: a tensor ``[result length, any]``, in which a number out of
range stands for none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.rewrite import arguments
from ragged_compile.rewrite.match import rank, shape

from .layouts import Layout


class Sources(NamedTuple):
    """``function(old, new, *inputs)``, given the positions of the operand and of the result."""

    function: Callable[..., Tensor]
    inputs: tuple[Any, ...] = ()


def _is_along_length(node: Node, layout: Layout, dims: Any) -> bool:
    listed = dims if isinstance(dims, list | tuple) else [dims]
    return [dim % rank(node) for dim in listed] == [layout.length.dim]


def of_slice(node: Node, given: Node, layout: Layout) -> Sources | None:
    named = arguments(node)
    if not _is_along_length(node, layout, named["dim"]):
        return None
    bounds = named["start"], named["end"], named["step"]
    return Sources(lambda old, new, *bounds: old[slice(*bounds), None], bounds)


def of_flip(node: Node, given: Node, layout: Layout) -> Sources | None:
    along = _is_along_length(node, layout, arguments(node)["dims"])
    return Sources(lambda old, new: old.flip(0)[:, None]) if along else None


def of_roll(node: Node, given: Node, layout: Layout) -> Sources | None:
    named = arguments(node)
    if not _is_along_length(node, layout, named["dims"]):
        return None
    return Sources(lambda old, new, shifts: old.roll(shifts, 0)[:, None], (named["shifts"],))


def _after(old: Tensor, new: Tensor, offset: int) -> Tensor:
    return new[:, None] - offset


def of_cat(node: Node, given: Node, layout: Layout) -> Sources | None:
    parts, dim = arguments(node).values()
    is_regular = parts.count(given) == 1 and all(rank(part) == rank(node) for part in parts)
    if not is_regular or not _is_along_length(node, layout, dim):
        return None
    return Sources(_after, (sum(shape(part)[dim] for part in parts[: parts.index(given)]),))


def of_pad(node: Node, given: Node, layout: Layout) -> Sources | None:
    amounts = arguments(node)["pad"]
    padded = {rank(node) - 1 - at // 2 for at, amount in enumerate(amounts) if amount != 0}
    if padded & layout.dims != {layout.length.dim}:
        return None
    return Sources(_after, (amounts[2 * (rank(node) - 1 - layout.length.dim)],))


def of_convolution(node: Node, given: Node, layout: Layout) -> Sources | None:
    named, axis = arguments(node), layout.length.dim - 2
    is_batched = rank(node) == rank(named["weight"]) and layout.dims <= {0, layout.length.dim}
    if given is not named["input"] or axis < 0 or not is_batched:
        return None

    def setting(name: str) -> Any:
        return named[name][axis % len(named[name])]

    width, dilation = shape(named["weight"])[layout.length.dim], setting("dilation")
    if isinstance(named["padding"], str):
        padding = dilation * (width - 1) // 2 if named["padding"] == "same" else 0
    else:
        padding = setting("padding")

    def window(
        old: Tensor, new: Tensor, width: int, stride: int, step: int, padding: int
    ) -> Tensor:
        return new[:, None] * stride - padding + torch.arange(width, device=new.device) * step

    return Sources(window, (width, setting("stride"), dilation, padding))
