"""Where each sequence lies among the slots of the values. A slot outside them all is a hole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile._torch.shapes import expect_to_vary, provably
from ragged_compile._torch.subclasses import (
    assume,
    data_dependent_size,
    has_data,
    runtime_op,
    without_base,
)
from ragged_compile.tensors import checks


def _remembered(compute: Callable[[Layout], Tensor]) -> Callable[[Layout], Tensor]:
    """Compute a table once for real data. A traced table belongs to one graph, so is not kept."""

    @functools.wraps(compute)
    def table(layout: Layout) -> Tensor:
        if not has_data(layout.offsets):
            return compute(layout)
        if compute not in layout.tables:
            # Autograd may save the table in a later call, and cannot save an inference tensor.
            with torch.inference_mode(False):
                layout.tables[compute] = compute(layout)
        return layout.tables[compute]

    return table


class Layout:
    """Sequences in order and without overlap. Without ``lengths`` they fill all the slots."""

    def __init__(self, offsets: Tensor, lengths: Tensor | None, bound: Tensor, slots: int) -> None:
        self.offsets = without_base(offsets)
        self.lengths = None if lengths is None else without_base(lengths)
        self.bound = bound  # [max_length, 0]: a graph can only vary a number that is a size
        self.slots = slots
        self.batch = offsets.shape[0] - 1
        self.max_length = bound.shape[0]
        self.tables: dict[Any, Tensor] = {}
        for tensor in (self.offsets, self.lengths, bound):
            if tensor is not None:
                expect_to_vary(tensor, 0)

    @classmethod
    def of(cls, offsets: Tensor, lengths: Tensor | None, max_length: int, slots: int) -> Layout:
        return cls(offsets, lengths, offsets.new_empty((max_length, 0)), slots)

    @classmethod
    def end_to_end(cls, lengths: Tensor, max_length: int, slots: int, *, holes: bool) -> Layout:
        """Lay sequences from slot 0 with no gaps; ``holes`` allows spare slots after the last."""
        return cls.of(running_total(lengths), lengths if holes else None, max_length, slots)

    @classmethod
    def uniform(cls, batch: int, length: int, device: torch.device) -> Layout:
        return cls.of(torch.arange(batch + 1, device=device) * length, None, length, batch * length)

    @property
    def has_holes(self) -> bool:
        return self.lengths is not None

    @property
    def starts(self) -> Tensor:
        return self.offsets[:-1]

    def with_spans(self, starts: Tensor, lengths: Tensor, max_length: int) -> Layout:
        """Describe other sequences in the same slots. The tables are copied to storage offset 0."""
        offsets = torch.cat([starts, self.offsets[-1:]])
        lengths = lengths.clone(memory_format=torch.contiguous_format)
        return Layout.of(offsets, lengths, max_length, self.slots)

    def to(self, device: torch.device) -> Layout:
        if device == self.offsets.device:
            return self
        lengths = None if self.lengths is None else self.lengths.to(device)
        return Layout.of(self.offsets.to(device), lengths, self.max_length, self.slots)

    @_remembered
    def sequence_lengths(self) -> Tensor:
        return self.offsets[1:] - self.starts if self.lengths is None else self.lengths

    @_remembered
    def owners(self) -> Tensor:
        """Each slot's sequence. A hole gets ``sequences``, one past the last."""
        return find_owners(self.offsets, self.lengths, self.slots)

    @_remembered
    def is_real(self) -> Tensor:
        return self.owners() < self.batch

    @_remembered
    def positions(self) -> Tensor:
        """Each slot's position within its sequence. A hole gets 0."""
        slots = torch.arange(self.slots, device=self.offsets.device)
        return (slots - self.offsets[self.owners()]) * self.is_real()

    def gather(self, source: Tensor, starts: Tensor) -> Tensor:
        """Fill the slots from ``source``, where sequence ``i`` begins at ``starts[i]``."""
        index = F.pad(starts, (0, 1))[self.owners()] + self.positions()
        return take(source, index, self.is_real() if self.has_holes else None)

    def rearrange(self, source: Tensor, layout: Layout) -> Tensor:
        """Move ``source`` from another layout to this one, after checking the sequence lengths."""
        if layout.offsets is self.offsets and layout.lengths is self.lengths:
            return source
        starts = checks.matching_starts(
            layout.starts, layout.sequence_lengths(), self.sequence_lengths()
        )
        if has_data(starts) and layout.slots == self.slots and torch.equal(starts, self.starts):
            return source
        return self.gather(source, starts)

    def recounted(self) -> Layout:
        """Give the number of offsets a symbol of its own, where the sequence count depends on data.

        A backward graph gets the offsets alone, and Inductor cannot solve "batch + 1" for it.
        """
        offsets = copy_with_new_size(self.offsets)
        assume(offsets.shape[0] >= 1)
        return Layout(offsets, self.lengths, self.bound, self.slots)

    def compacted(self) -> Layout:
        """Move the holes behind the last sequence, which needs no data-dependent size."""
        if self.lengths is None:
            return self
        return Layout.end_to_end(self.lengths, self.max_length, self.slots, holes=True)


def running_total(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def take(source: Tensor, index: Tensor, wanted: Tensor | None, fill: Any = 0) -> Tensor:
    """``source[index]``, with ``fill`` where not ``wanted``; there the index may be anything."""
    if wanted is None:
        return source.index_select(0, index)
    if not provably(source.shape[0] > 0):
        source = torch.cat([source, source.new_zeros((1, *source.shape[1:]))])
    taken = source.index_select(0, index * wanted)
    return taken.masked_fill(~wanted[(..., *[None] * (source.dim() - 1))], fill)


def index_tensor(numbers: Sequence[int], device: torch.device) -> Tensor:
    """``torch.tensor`` would fix a symbolic size at its traced value."""
    if any(isinstance(number, torch.SymInt) for number in numbers):
        return torch.stack([torch.full((), n, dtype=torch.int64, device=device) for n in numbers])
    return torch.tensor(numbers, dtype=torch.int64, device=device)


@runtime_op(lambda offsets, lengths, slots: offsets.new_empty(slots))
def find_owners(offsets: Tensor, lengths: Tensor | None, slots: int) -> Tensor:
    if lengths is None:
        return torch.repeat_interleave(offsets.diff())
    batch = lengths.shape[0]
    # Runs alternate between a hole and a sequence, and both ends are holes.
    inner_edges = torch.stack([offsets[:-1], offsets[:-1] + lengths], 1).flatten()
    edges = F.pad(F.pad(inner_edges, (1, 0)), (0, 1), value=slots)
    run = torch.repeat_interleave(edges.diff())
    return torch.where(run & 1 == 1, run >> 1, batch)


@runtime_op(lambda starts, lengths: starts.new_empty(data_dependent_size()))
def list_slots(starts: Tensor, lengths: Tensor) -> Tensor:
    """Concatenate the ranges that begin at ``starts``."""
    shifts = torch.repeat_interleave(starts - running_total(lengths)[:-1], lengths)
    return shifts + torch.arange(shifts.shape[0], device=shifts.device)


@runtime_op(lambda mask: mask.new_empty(data_dependent_size(), dtype=torch.int64))
def list_true(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero().flatten()


@runtime_op(lambda table: table.new_empty(data_dependent_size()))
def copy_with_new_size(table: Tensor) -> Tensor:
    return table.clone()
