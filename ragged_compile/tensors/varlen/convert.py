"""Turn lists, padded tensors and Arrow arrays into values ``[slots, ...]`` and their layout."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.subclasses import assume, guard_or_false, has_data
from ragged_compile.tensors import arrow, checks
from ragged_compile.tensors.varlen.layout import (
    Layout,
    index_tensor,
    list_slots,
    list_true,
    running_total,
)
from ragged_compile.tensors.wrapper import WrapperTensor

Packed = tuple[Tensor, Layout]


def _is_dense(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and not isinstance(value, WrapperTensor) and not value.is_nested
    )


def require_size(name: str, size: Any) -> None:
    """Check an optional size."""
    if size is None:
        return
    if not hasattr(size, "__index__") or isinstance(size, bool):
        raise TypeError(f"{name} must be an int, but got {size!r}")
    if guard_or_false(size < 0):
        raise ValueError(f"{name} must not be negative, but got {size}")


def checked_layout(values: Tensor, offsets: Any, lengths: Any, max_length: int | None) -> Layout:
    """Check a caller's offsets and lengths against the values."""
    if not _is_dense(values):
        raise TypeError(
            f"values must be a dense tensor, but got {type(values).__name__}. "
            "For rows, use from_list."
        )
    if values.dim() == 0:
        raise ValueError("values must have at least one dimension")
    require_size("max_length", max_length)
    slots = values.shape[0]
    offsets = checks.as_offsets(offsets, values.device)
    if lengths is not None:
        lengths = checks.as_indices("lengths", lengths, values.device)
        if lengths.dim() != 1 or not same_size(lengths.shape[0], offsets.shape[0] - 1):
            raise ValueError(
                f"offsets needs one more entry than lengths, but got {offsets.shape[0]} offsets "
                f"and lengths of shape {list(lengths.shape)}. If offsets holds only the starts, "
                "append the number of values."
            )
    checked, sizes = checks.checked_offsets(offsets, lengths, slots, max_length)
    if not has_data(offsets):
        # A graph cannot know whether the sequences reach both ends of the values.
        offsets, lengths = checked, sizes
    elif lengths is None and (offsets[0] != 0 or offsets[-1] != slots):
        lengths = sizes
    if max_length is None:
        longest: Any = torch.cat([sizes, sizes.new_zeros(1)]).max().item()
        assume(longest >= 0)
        return Layout.of(offsets, lengths, longest, slots)
    return Layout.of(offsets, lengths, max_length, slots)


def same_size(size: int, other: int) -> bool:
    """Compare two sizes that must agree. If one is data-dependent, the graph checks as it runs."""
    if guard_or_false(size != other):
        return False
    assume(size == other)
    return True


def pack_list(
    parts: Sequence[Any], dtype: torch.dtype | None, device: Any, max_length: int | None
) -> Packed:
    require_size("max_length", max_length)
    parts = list(parts)
    lengths = []
    for number, part in enumerate(parts):
        if isinstance(part, str) or not hasattr(part, "__len__") or getattr(part, "ndim", 1) == 0:
            raise TypeError(f"row {number}: expected a tensor or list of items, but got {part!r}")
        if isinstance(part, Tensor) and not _is_dense(part):
            raise TypeError(f"row {number}: expected a dense tensor, but got {type(part).__name__}")
        lengths.append(part.shape[0] if isinstance(part, Tensor) else len(part))
        if max_length is not None and lengths[-1] > max_length:
            raise ValueError(
                f"row {number}: the length is {lengths[-1]}, which exceeds max_length={max_length}"
            )
    values = None
    if all(isinstance(part, (list, tuple)) for part in parts):
        values = _join_numbers(parts, dtype, device)
    if values is None:
        values = _join_tensors(parts, dtype, device)
    if max_length is None:
        max_length = functools.reduce(torch.sym_max, lengths) if lengths else 0
    offsets = index_tensor([0, *itertools.accumulate(lengths)], values.device)
    return values, Layout.of(offsets, None, max_length, values.shape[0])


def _join_numbers(parts: list[Any], dtype: torch.dtype | None, device: Any) -> Tensor | None:
    """Convert all sequences in one call, or return None to have the bad sequence found."""
    try:
        return torch.tensor(list(itertools.chain.from_iterable(parts)), dtype=dtype, device=device)
    except (ValueError, TypeError, RuntimeError):
        return None


def _join_tensors(parts: list[Any], dtype: torch.dtype | None, device: Any) -> Tensor:
    tensors: dict[int, Tensor] = {}
    for number, part in enumerate(parts):
        try:
            # An empty list says nothing about the dtype or the items' shape.
            if not isinstance(part, (list, tuple)) or part:
                tensors[number] = torch.as_tensor(part, dtype=dtype, device=device)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"row {number}: {error}") from None
    reference, first = next(iter(tensors.items()))
    for number, part in tensors.items():
        for what, found, expected in (
            ("shape", list(part.shape[1:]), list(first.shape[1:])),
            ("dtype", part.dtype, first.dtype),
            ("device", part.device, first.device),
        ):
            if found != expected:
                raise ValueError(
                    f"row {number}: its items have {what} {found}, but those of row {reference} "
                    f"have {expected}"
                )
    return torch.cat(list(tensors.values()))


def require_padded(padded: Tensor) -> None:
    if not _is_dense(padded):
        raise TypeError(f"expected a dense padded tensor, but got {type(padded).__name__}")
    if padded.dim() < 2:
        raise ValueError(f"a padded tensor is [rows, width, ...], but got {list(padded.shape)}")


def pack_by_mask(padded: Tensor, mask: Any) -> Packed:
    mask = torch.as_tensor(mask, device=padded.device)
    if mask.dim() != 2 or not all(map(same_size, mask.shape, padded.shape)):
        raise ValueError(
            f"mask must have shape {list(padded.shape[:2])}, but got {list(mask.shape)}. "
            "For row lengths, pass lengths=."
        )
    mask = mask != 0
    return _pack(padded, list_true(mask), mask.sum(1))


def pack_by_lengths(padded: Tensor, lengths: Any) -> Packed:
    starts, lengths = _windows(padded, 0, lengths)
    return _pack(padded, list_slots(starts, lengths), lengths)


def _pack(padded: Tensor, slots: Tensor, lengths: Tensor) -> Packed:
    values = padded.flatten(0, 1).index_select(0, slots)
    return values, Layout.of(running_total(lengths), None, padded.shape[1], values.shape[0])


def pack_like(padded: Tensor, layout: Layout) -> Tensor:
    if not same_size(padded.shape[0], layout.batch):
        raise ValueError(f"padded has {padded.shape[0]} rows, but like has {layout.batch}")
    starts, _ = _windows(padded, 0, layout.sequence_lengths())
    return layout.gather(padded.flatten(0, 1), starts)


def narrow(padded: Tensor, starts: Any, lengths: Any) -> Packed:
    starts, lengths = _windows(padded, starts, lengths)
    whole = Layout.uniform(padded.shape[0], padded.shape[1], padded.device)
    return padded.flatten(0, 1), whole.with_spans(starts, lengths, padded.shape[1])


def _windows(padded: Tensor, starts: Any, lengths: Any) -> tuple[Tensor, Tensor]:
    """Check one window a sequence, and return where each starts in the flattened tensor."""
    batch, width = padded.shape[:2]

    def per_sequence(name: str, numbers: Any) -> Tensor:
        if isinstance(numbers, (int, torch.SymInt)):
            same: Any = numbers
            return torch.full((batch,), same, dtype=torch.int64, device=padded.device)
        numbers = checks.as_indices(name, numbers, padded.device)
        if numbers.dim() > 1 or (numbers.dim() == 1 and not same_size(numbers.shape[0], batch)):
            raise ValueError(f"{name} must have shape [{batch}], but got {list(numbers.shape)}")
        return numbers.expand(batch)

    starts, lengths = checks.checked_windows(
        per_sequence("starts", starts), per_sequence("lengths", lengths), width
    )
    return starts + torch.arange(batch, device=padded.device) * width, lengths


def pack_arrow(column: Any, max_length: int | None) -> Packed:
    column = arrow.as_column(column, "list", arrow.LISTS)
    if column.null_count:
        is_null = arrow.from_numbers(column.is_null())
        checks.refuse_first(is_null, lambda _: "it is null; fill or drop it first")
    compute = arrow.pyarrow().compute
    offsets = running_total(arrow.from_numbers(compute.list_value_length(column)))
    items = compute.list_flatten(column)
    shape = [len(items)]
    while True:
        if items.null_count:
            slot = arrow.from_numbers(items.is_null()).view(shape[0], -1).any(1).nonzero()[0]
            at = int(torch.searchsorted(offsets, slot, right=True)) - 1
            raise ValueError(f"row {at}: it holds a null; fill it first")
        if not arrow.pyarrow().types.is_fixed_size_list(items.type):
            break
        shape.append(items.type.list_size)
        items = compute.list_flatten(items)
    values = arrow.from_numbers(items).view(shape)
    return values, checked_layout(values, offsets, None, max_length)


def unpack_arrow(values: Tensor, offsets: Tensor) -> Any:
    pa = arrow.pyarrow()
    items = arrow.to_numbers(values.flatten())
    if 0 in values.shape[1:]:
        raise ValueError(f"Arrow cannot hold items of shape {list(values.shape[1:])}")
    for size in reversed(values.shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return pa.LargeListArray.from_arrays(arrow.to_numbers(offsets), items)
