"""Selecting, slicing and splitting, along the batch, within each sequence, or along features."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.subclasses import allow_unbound_sizes, assume, guard_or_false, has_data
from ragged_compile.tensors import checks
from ragged_compile.tensors.varlen.handlers.features import after_dropping, canonical, run_on_slots
from ragged_compile.tensors.varlen.handlers.pointwise import implements
from ragged_compile.tensors.varlen.tensor import (
    VarLenTensor,
    copy_spans,
    slots_of,
    unwrap,
    view_of,
    wrap,
)
from ragged_compile.tensors.wrapper import UnsupportedOp


def _sequence_dim(x: VarLenTensor) -> int:
    """Where the ragged dimension is once the batch dimension is gone."""
    return x.ragged_dim - (x.batch_dim < x.ragged_dim)


def _sequence(values: Tensor, dim: int, start: int, length: int) -> Tensor:
    if isinstance(start, torch.SymInt):
        assume(start >= 0)
        assume(length >= 0)
        assume(start <= values.shape[dim])
        assume(start + length <= values.shape[dim])
        allow_unbound_sizes(values)
        if values.requires_grad:
            # AOTAutograd cannot return several differentiable views beside a subclass.
            return values.narrow(dim, start, length).clone()
    return values.narrow(dim, start, length)


@implements("select")
def select(func: Any, x: VarLenTensor, dim: int, index: int) -> Tensor:
    dim, layout = canonical(dim, x._values.dim()), x._layout
    if dim == x.batch_dim:
        if guard_or_false(index < -layout.batch) or guard_or_false(index >= layout.batch):
            raise IndexError(f"row {index} is out of range for {layout.batch} rows")
        start, length = layout.starts[index].item(), layout.sequence_lengths()[index].item()
        return _sequence(x.values(), _sequence_dim(x), start, length)  # type: ignore[arg-type]
    if dim == x.ragged_dim:
        slots = layout.starts + checks.checked_position(layout.sequence_lengths(), index)
        return slots_of(x).index_select(0, slots).movedim(0, x.batch_dim - (dim < x.batch_dim))
    return view_of(x, unwrap(x).select(dim, index), layout, after_dropping(x._dims, [dim]))


@implements("unbind")
def unbind(func: Any, x: VarLenTensor, dim: int = 0) -> tuple[Tensor, ...]:
    dim, layout = canonical(dim, x._values.dim()), x._layout
    if dim == x.ragged_dim:
        raise UnsupportedOp("along the ragged dimension")
    if dim != x.batch_dim:
        dims = after_dropping(x._dims, [dim])
        return tuple(view_of(x, part, layout, dims) for part in unwrap(x).unbind(dim))
    values, lengths = x.values(), layout.sequence_lengths().tolist()
    if not has_data(values):
        runs = zip(layout.starts.tolist(), lengths)
        return tuple(_sequence(values, _sequence_dim(x), start, length) for start, length in runs)
    # One split has one backward, where a slice for each sequence would take quadratic time.
    edges = [
        edge for start, n in zip(layout.starts.tolist(), lengths) for edge in (start, start + n)
    ]
    sizes = [stop - start for start, stop in itertools.pairwise([0, *edges, layout.slots])]
    return values.split_with_sizes(sizes, _sequence_dim(x))[1::2]


def _clamp_edge(edge: int | None, default: Any, size: Any) -> Any:
    """Place one end of a slice as Python does, for one size or a tensor of them."""
    if edge is None:
        return default
    if isinstance(size, Tensor):
        return (size + edge).clamp(min=0) if edge < 0 else size.clamp(max=edge)
    return torch.sym_max(size + edge, 0) if edge < 0 else torch.sym_min(size, edge)


@implements("slice")
def slice_dim(
    func: Any, x: VarLenTensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> VarLenTensor:
    dim, layout = canonical(dim, x._values.dim()), x._layout
    if dim not in x._dims:
        return view_of(x, torch.ops.aten.slice(unwrap(x), dim, start, end, step), layout, x._dims)
    lengths, bound = layout.sequence_lengths(), layout.max_length
    if dim == x.batch_dim:
        picked = slice(start, end, step)
        return view_of(
            x, unwrap(x), layout.with_spans(layout.starts[picked], lengths[picked], bound), x._dims
        )
    if step != 1:
        raise UnsupportedOp("with a step along the ragged dimension")
    first, last = _clamp_edge(start, 0, lengths), _clamp_edge(end, lengths, lengths)
    if start is not None and end is not None and start < 0 <= end:
        # This slice is longest in a short sequence.
        bound = torch.sym_min(bound, torch.sym_min(-start, end))
    else:
        bound = torch.sym_max(_clamp_edge(end, bound, bound) - _clamp_edge(start, 0, bound), 0)
    sliced = layout.with_spans(layout.starts + first, (last - first).clamp(min=0), bound)
    return view_of(x, unwrap(x), sliced, x._dims)


@implements("narrow")
def narrow(func: Any, x: VarLenTensor, dim: int, start: int, length: int) -> VarLenTensor:
    size, start = x.shape[dim], _as_integer(start)
    if length < 0 or start < -size or (start + size if start < 0 else start) + length > size:
        raise IndexError(f"cannot take {length} entries from {start} in a dimension of size {size}")
    end = start + length
    return slice_dim(func, x, dim, start, None if start < 0 and end == 0 else end)


@implements("split_with_sizes")
def split_with_sizes(
    func: Any, x: VarLenTensor, split_sizes: Sequence[int], dim: int = 0
) -> tuple[VarLenTensor, ...]:
    dim = canonical(dim, x._values.dim())
    if dim not in x._dims:
        parts = unwrap(x).split_with_sizes(split_sizes, dim)
        return tuple(view_of(x, part, x._layout, x._dims) for part in parts)
    if sum(split_sizes) != x.shape[dim] or any(size < 0 for size in split_sizes):
        raise ValueError(
            f"split sizes must be 0 or more and add up to {x.shape[dim]}, the size of dimension "
            f"{dim}, but got {list(split_sizes)}"
        )
    edges = itertools.pairwise([0, *itertools.accumulate(split_sizes)])
    return tuple(slice_dim(func, x, dim, start, end) for start, end in edges)


@implements("split")
def split(func: Any, x: VarLenTensor, split_size: Any, dim: int = 0) -> tuple[VarLenTensor, ...]:
    if isinstance(split_size, Sequence):
        return split_with_sizes(func, x, split_size, dim)
    size = x.shape[dim]
    if split_size < 0 or (split_size == 0 and size != 0):
        raise ValueError(f"split_size must be positive, but got {split_size}")
    whole = 0 if size == 0 else int((size - 1) // split_size)
    return split_with_sizes(func, x, [split_size] * whole + [size - whole * split_size], dim)


@implements("chunk")
def chunk(func: Any, x: VarLenTensor, chunks: int, dim: int = 0) -> tuple[VarLenTensor, ...]:
    if chunks <= 0:
        raise ValueError(f"chunks must be positive, but got {chunks}")
    if x.shape[dim] == 0:
        return split_with_sizes(func, x, [0] * chunks, dim)
    return split(func, x, (x.shape[dim] + chunks - 1) // chunks, dim)


@implements("index_select")
def index_select(func: Any, x: Tensor, dim: int, index: Tensor) -> VarLenTensor:
    if not isinstance(x, VarLenTensor) or isinstance(index, VarLenTensor) or index.dim() > 1:
        raise UnsupportedOp("unless the index is dense and 1-D")
    dim, layout = canonical(dim, x._values.dim()), x._layout
    if dim == x.ragged_dim:
        raise UnsupportedOp("by a tensor along the ragged dimension")
    if dim != x.batch_dim:
        return run_on_slots(torch.index_select, x, (x, dim, index), {}, x._dims)
    picked = checks.checked_index(
        checks.as_indices("index", index, x.device).view(-1), layout.batch
    )
    return copy_spans(x, layout.starts[picked], layout.sequence_lengths()[picked])


def _pick(x: VarLenTensor, dim: int, key: Any) -> VarLenTensor:
    """Index one dimension by a list, an index tensor or a mask."""
    index = torch.as_tensor(key, device=x.device)
    if index.dtype == torch.bool:
        if index.dim() != 1 or index.shape[0] != x.shape[dim]:
            raise IndexError(
                f"a mask for dimension {dim} needs shape [{x.shape[dim]}], "
                f"but got {list(index.shape)}"
            )
        index = index.nonzero().squeeze(1)
        if dim == x.batch_dim and not has_data(index):
            picked = index_select(None, x, dim, index)
            return wrap(unwrap(picked), picked._layout.recounted(), x._dims)
    else:
        index = checks.as_indices("an index", key, x.device)
    if dim not in x._dims:
        index = torch.where(index < 0, index + x.shape[dim], index)
    return index_select(None, x, dim, index)


def _as_integer(key: Any) -> Any:
    """Return a key that selects one entry as an integer, and any other as it is."""
    if isinstance(key, bool):
        raise UnsupportedOp("by a bool")
    if isinstance(key, Tensor):
        is_scalar = not isinstance(key, VarLenTensor) and key.dim() == 0
        return key.item() if is_scalar and key.dtype != torch.bool else key
    is_array = getattr(key, "ndim", 0) > 0
    if isinstance(key, torch.SymInt) or is_array or not hasattr(key, "__index__"):
        return key
    return operator.index(key)


def _keys(x: Tensor, key: Any) -> list[Any]:
    keys = [_as_integer(part) for part in (key if isinstance(key, tuple) else (key,))]
    used = sum(part is not None and part is not ... for part in keys)
    if used > x.dim():
        raise IndexError(f"{used} indices are too many for a tensor with {x.dim()} dimensions")
    fill = [slice(None)] * (x.dim() - used)
    return [item for part in keys for item in (fill if part is ... else [part])]


def _is_basic(key: Any) -> bool:
    return key is None or isinstance(key, (slice, int, torch.SymInt))


def _slice_items_first(x: VarLenTensor, keys: list[Any]) -> tuple[VarLenTensor, list[Any]]:
    """Trace ``x[i, a:b]`` as ``x[:, a:b][i]``, whose length is a symbol of its own.

    Inductor cannot compile the backward of an output whose size is a formula on such a symbol.
    """
    places = [number for number, part in enumerate(keys) if part is not None]
    if has_data(x._values) or len(places) <= max(x._dims):
        return x, keys
    sequence, items = (keys[places[dim]] for dim in x._dims)
    is_one_sequence = isinstance(sequence, (int, torch.SymInt))
    if not (is_one_sequence and isinstance(items, slice) and items.step is None):
        return x, keys
    if items.start is None and items.stop is None:
        return x, keys
    sliced = slice_dim(None, x, x.ragged_dim, _as_integer(items.start), _as_integer(items.stop))
    return sliced, [slice(None) if at == places[x.ragged_dim] else k for at, k in enumerate(keys)]


@implements("__getitem__")
def get_item(func: Any, x: Tensor, key: Any) -> Tensor:
    if not isinstance(x, VarLenTensor):
        # table[ids]
        if not isinstance(key, VarLenTensor) or key.dtype == torch.bool:
            raise UnsupportedOp("as a mask, or as one of several indices")
        return run_on_slots(operator.getitem, key, (x, key), {}, key._dims)
    keys = _keys(x, key)
    if sum(not _is_basic(part) for part in keys) > 1 or any(
        isinstance(k, VarLenTensor) for k in keys
    ):
        raise UnsupportedOp("by several tensors or by a VarLenTensor")
    result: Any
    result, keys = _slice_items_first(x, keys)
    dim = 0
    for number, part in enumerate(keys):
        if not isinstance(result, VarLenTensor):
            result = result[(slice(None),) * dim + tuple(keys[number:])]
            break
        if isinstance(part, (int, torch.SymInt)):
            result = select(func, result, dim, part)
            continue
        if part is None:
            result = result.unsqueeze(dim)
        elif not isinstance(part, slice):
            result = _pick(result, dim, part)
        elif any(edge is not None for edge in (part.start, part.stop, part.step)):
            start, end, step = map(_as_integer, (part.start, part.stop, part.step))
            result = slice_dim(func, result, dim, start, end, 1 if step is None else step)
        dim += 1
    allow_unbound_sizes(x._values)
    return result


@implements("__setitem__")
def set_item(func: Any, x: Tensor, key: Any, value: Any) -> None:
    if not isinstance(x, VarLenTensor):
        raise UnsupportedOp("into a dense tensor")
    if isinstance(key, VarLenTensor) and key.dtype == torch.bool:
        x.masked_fill_(key[(..., *[None] * (x.dim() - key.dim()))], value)
        return
    keys = _keys(x, key)
    indexed = [part for part in keys if part is not None]
    selected = {dim for dim, part in enumerate(indexed) if not isinstance(part, slice)}
    if not all(map(_is_basic, keys)) or (x.ragged_dim in selected and x.batch_dim not in selected):
        raise UnsupportedOp("at a tensor index, or at one position of every row")
    if torch.is_grad_enabled() and (x.requires_grad or getattr(value, "requires_grad", False)):
        raise UnsupportedOp("while gradients are recorded")
    target = get_item(func, x, key)
    if isinstance(value, Tensor):
        target.copy_(value)
    else:
        target.fill_(value)
