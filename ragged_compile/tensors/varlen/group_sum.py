"""Sum the slots of each group, or give each slot its group's value: each is the other's gradient.

``index_add`` adds one term at a time, so its error grows with their number. Like torch's dense
sums, these add short runs, then runs of those sums, and so on.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile._torch.subclasses import runtime_op
from ragged_compile.tensors.varlen.layout import Layout

TERMS_IN_A_RUN = 16
# Up to this many numbers in a slot, finding the runs costs more than adding in float64.
NARROW_SLOT = 8


class Groups(NamedTuple):
    owners: Tensor  # each slot's group; the holes form a spare one after the last
    groups: int
    largest: int  # a bound on the slots in a group
    in_order: bool  # whether the groups follow one another, holes apart

    @classmethod
    def by_sequence(cls, layout: Layout) -> Groups:
        return cls(layout.owners(), layout.batch, layout.max_length, True)

    @classmethod
    def by_position(cls, layout: Layout) -> Groups:
        owners = torch.where(layout.is_real(), layout.positions(), layout.max_length)
        return cls(owners, layout.max_length, layout.batch, False)


@runtime_op(lambda slots, owners, groups, *rest: slots.new_empty((groups + 1, *slots.shape[1:])))
def cascade_sum(slots: Tensor, owners: Tensor, groups: int, largest: int, in_order: bool) -> Tensor:
    terms = slots.float() if slots.dtype in (torch.float16, torch.bfloat16) else slots
    is_cheaper_wide = not in_order or math.prod(slots.shape[1:]) <= NARROW_SLOT
    if terms.dtype == torch.float32 and terms.is_cpu and is_cheaper_wide:
        terms, largest = terms.double(), 0
    while largest > TERMS_IN_A_RUN:
        places = torch.arange(len(owners), device=owners.device)
        if not in_order:
            places = torch.empty_like(places).scatter_(0, owners.argsort(stable=True), places)
        # Places and owners both rise, so no two groups share a run. The holes share the last.
        spare = len(owners) // TERMS_IN_A_RUN + groups
        runs = torch.where(owners < groups, places // TERMS_IN_A_RUN + owners, spare)
        terms = terms.new_zeros((spare + 1, *terms.shape[1:])).index_add_(0, runs, terms)
        owners = owners.new_full((spare + 1,), groups).scatter_(0, runs, owners)
        largest, in_order = largest // TERMS_IN_A_RUN + 2, True
    sums = terms.new_zeros((groups + 1, *terms.shape[1:])).index_add_(0, owners, terms)
    return sums.to(slots.dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slots: Tensor, groups: Groups) -> Tensor:
        ctx.groups = groups
        return cascade_sum(slots, *groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return spread_groups(grad, ctx.groups), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, groups: Groups) -> Tensor:
        ctx.groups, ctx.size = groups, table.shape[0]
        return table.index_select(0, groups.owners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_groups(grad, ctx.groups).narrow(0, 0, ctx.size), None


def sum_groups(slots: Tensor, groups: Groups) -> Tensor:
    """Turn ``[slots, ...]`` into ``[groups + 1, ...]``."""
    return _Sum.apply(slots, groups) if slots.requires_grad else cascade_sum(slots, *groups)


def spread_groups(table: Tensor, groups: Groups) -> Tensor:
    """Index a table by the owners. It needs the spare entry only if there are holes."""
    if table.requires_grad:
        return _Spread.apply(table, groups)
    return table.index_select(0, groups.owners)
