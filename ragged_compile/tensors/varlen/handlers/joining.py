"""``cat`` and ``stack``: more sequences, longer sequences, or more features."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile._torch.subclasses import allow_unbound_sizes, has_data
from ragged_compile.tensors.varlen.convert import same_size
from ragged_compile.tensors.varlen.handlers.features import canonical
from ragged_compile.tensors.varlen.handlers.pointwise import implements, spread
from ragged_compile.tensors.varlen.layout import Layout, take
from ragged_compile.tensors.varlen.tensor import (
    BATCH_FIRST,
    Dims,
    VarLenTensor,
    from_slots,
    slots_of,
    values_in,
    wrap,
)
from ragged_compile.tensors.wrapper import UnsupportedOp


def as_var_len(x: Tensor, dims: Dims) -> VarLenTensor:
    """Read a dense tensor as sequences of one length."""
    if isinstance(x, VarLenTensor):
        return x
    padded = x.movedim(dims, BATCH_FIRST)
    layout = Layout.uniform(padded.shape[0], padded.shape[1], x.device)
    return from_slots(padded.flatten(0, 1), layout, dims)


def _more_sequences(parts: list[VarLenTensor]) -> tuple[Tensor, Layout]:
    layouts = [part._layout for part in parts]
    starts, slots = [], 0
    for layout in layouts:
        starts.append(layout.starts + slots)
        slots = slots + layout.slots
    offsets = torch.cat([*starts, starts[0].new_full((1,), slots)])
    holes = any(layout.has_holes for layout in layouts)
    lengths = torch.cat([layout.sequence_lengths() for layout in layouts]) if holes else None
    bound = functools.reduce(torch.sym_max, [layout.max_length for layout in layouts])
    values = torch.cat([slots_of(part) for part in parts])
    return values, Layout.of(offsets, lengths, bound, values.shape[0])


def _longer_sequences(parts: list[VarLenTensor]) -> tuple[Tensor, Layout]:
    layouts = [part._layout for part in parts]
    if not all(same_size(layout.batch, layouts[0].batch) for layout in layouts):
        raise ValueError(f"cannot join the rows of tensors with {[y.batch for y in layouts]} rows")
    source = torch.cat([slots_of(part) for part in parts])
    joined = Layout.end_to_end(
        torch.stack([layout.sequence_lengths() for layout in layouts]).sum(0),
        sum(layout.max_length for layout in layouts),
        source.shape[0],
        holes=any(layout.has_holes for layout in layouts),
    )
    owners, position = joined.owners(), joined.positions()
    index, base = torch.zeros_like(position), 0
    for layout in layouts:
        # Each part claims every position from its first on, until a later part takes over.
        index = torch.where(position >= 0, base + layout.offsets[owners] + position, index)
        position = position - F.pad(layout.sequence_lengths(), (0, 1))[owners]
        base = base + layout.slots
    return take(source, index, joined.is_real() if joined.has_holes else None), joined


@implements("cat concat concatenate")
def cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> VarLenTensor:
    first = next(tensor for tensor in tensors if isinstance(tensor, VarLenTensor))
    rank, dims, layout = first.dim(), first._dims, first._layout
    dim = canonical(dim, rank)
    # Like torch, pass over the 1-D empty tensor that starts an accumulation.
    tensors = [tensor for tensor in tensors if tensor.dim() != 1 or tensor.shape[0] != 0]
    if any(tensor.dim() != rank for tensor in tensors):
        raise ValueError(f"cannot join tensors of shapes {[list(t.shape) for t in tensors]}")
    if any(getattr(tensor, "_dims", dims) != dims for tensor in tensors):
        raise UnsupportedOp("on tensors whose batch or ragged dimensions differ")
    if dim in dims:
        join = _more_sequences if dim == first.batch_dim else _longer_sequences
        parts = [as_var_len(tensor, dims) for tensor in tensors]
        # The holes of a slice are its source's other sequences, so they stay behind. A graph that
        # may train keeps them: Inductor cannot compile a backward on sums of data-dependent sizes.
        if has_data(first._values) or not torch.is_grad_enabled():
            parts = [part.compact() for part in parts]
            allow_unbound_sizes(first._values)
        return from_slots(*join(parts), dims)

    def values_of(tensor: Tensor) -> Tensor:
        if isinstance(tensor, VarLenTensor):
            return values_in(tensor, layout)
        sizes = [layout.slots if d == first.ragged_dim else -1 for d in range(rank)]
        return spread(tensor, layout, dims, rank).expand(sizes)

    return wrap(torch.cat([values_of(tensor) for tensor in tensors], dim), layout, dims)


@implements("stack")
def stack(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> VarLenTensor:
    return cat(func, [tensor.unsqueeze(dim) for tensor in tensors], dim)
