"""Give the program of a model with few layers the other layers back.

Two neighbouring layers must have become the same instructions, each on its own weights and on what
the one before it has left. More copies then fit in after the second, whatever the passes have made
of the values between them.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..rewrite import Refusal
from .program import Instruction, Program, Slot, described, renamed, slots_in, with_frees

# For each of a layer's tensors, the input that it is, or None if the program does not take it.
Weights = Sequence[int | None]


def unroll(program: Program, traced: Sequence[Weights], copies: int) -> Program:
    """``traced`` are four layers in a row. The copies come between the second and the third.

    The result takes the program's inputs, and then all the tensors of each copy.
    """
    steps, (_, template, *_) = program.instructions, traced
    reads = [set(slots_in(step.arguments)) for step in steps]
    # A layer is taken to begin where it first reads a weight.
    first, start, end, later = (
        next((at for at, read in enumerate(reads) if not read.isdisjoint(own)), -1)
        for own in traced
    )
    if not (0 <= first < start < end < later and end - start == start - first):
        raise Refusal("two layers have become different numbers of ops")
    weights, common = dict(zip(traced[0], template)), _first_equals(steps[:first])
    carried = _carried(steps[first:start], steps[start:end], weights, common)
    # Only the next layer may read a layer's values, and only those that the layer itself has read.
    owned = [
        {*own, *(slot for step in steps[span] for slot in step.results)}
        for own, span in zip(traced, (slice(first, start), slice(start, end)))
    ]
    hidden = owned[0] | owned[1]
    uncarried = hidden - {*carried.values()}
    if (
        any(read & uncarried for read in reads[end:later])
        or any(read & hidden for read in (*reads[later:], {*slots_in(program.outputs)}))
        or any(read & owned[1] for read in reads[:start])
    ):
        raise Refusal("a layer's values are used beyond the next layer")

    inputs, more = len(program.takes_tensor), copies * len(template)
    names: dict[int, Any] = {at: Slot(at + more * (at >= inputs)) for at in range(program.slots)}
    found, slots = [_with_names(step, names) for step in steps[:end]], program.slots + more
    for copy in range(copies):
        own: dict[Any, Any] = {given: names[made] for given, made in carried.items()}
        own |= {slot: Slot(inputs + copy * len(template) + at) for at, slot in enumerate(template)}
        for step in steps[start:end]:
            names.update({slot: Slot(slots + at) for at, slot in enumerate(step.results)})
            slots += len(step.results)
            found.append(_with_names(step, ChainMap(own, names)))
    found += [_with_names(step, names) for step in steps[end:]]
    outputs = tuple(renamed(program.outputs, names))
    return program._replace(
        takes_tensor=(*program.takes_tensor, *[True] * more),
        instructions=with_frees(found, outputs),
        outputs=outputs,
        slots=slots,
        checkpoints=_repeated(program.checkpoints, start, end, copies),
    )


def _first_equals(steps: Sequence[Instruction]) -> dict[int, int]:
    """For each value, the first that must equal it. Each checkpoint has a mask of its own."""
    found: dict[int, int] = {}
    known: dict[Any, tuple[int, ...]] = {}
    for step in filter(lambda step: step.is_shareable, steps):
        names = {at: Slot(found.get(at, at)) for at in slots_in(step.arguments)}
        key = step.op, described(renamed(step.arguments, names))
        found.update(zip(step.results, known.setdefault(key, step.results)))
    return found


def _carried(
    before: Sequence[Instruction],
    after: Sequence[Instruction],
    weights: dict[Any, Any],
    common: dict[int, int],
) -> dict[int, int]:
    """Each value that the later layer takes from the earlier, with its own that takes its place."""
    follows = {x: y for a, b in zip(before, after) for x, y in zip(a.results, b.results)}
    counterparts, carried = weights | follows, {}

    def is_alike(x: Any, y: Any) -> bool:
        if isinstance(x, list | tuple) and isinstance(y, list | tuple):
            return len(x) == len(y) and all(map(is_alike, x, y))
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return (x.dtype, x.stride()) == (y.dtype, y.stride()) and x.equal(y)
        if not (isinstance(x, Slot) and isinstance(y, Slot)):
            return repr(x) == repr(y)
        if x.index in counterparts:
            return counterparts[x.index] == y.index
        if y.index in follows:
            carried[y.index] = follows[y.index]
        return y.index in follows or common.get(x.index, x.index) == common.get(y.index, y.index)

    for a, b in zip(before, after):
        if a.op != b.op or not is_alike(a.arguments, b.arguments):
            raise Refusal(f"two layers have become different ops, at {b.op}")
    return carried


def _with_names(step: Instruction, names: Any) -> Instruction:
    results = tuple(names[slot].index for slot in step.results)
    return step._replace(arguments=tuple(renamed(step.arguments, names)), results=results)


def _repeated(spans: Sequence[tuple[int, int]], start: int, end: int, copies: int) -> Any:
    """The checkpoints, with those that begin or end in the repeated instructions repeated too."""
    period = end - start

    def moved(places: Sequence[int]) -> list[int]:
        inside = [at for at in places if start <= at < end]
        if [at + period for at in places if start - period <= at < start] != inside:
            raise Refusal("two layers have different checkpoints")
        added = [at + period * (copy + 1) for copy in range(copies) for at in inside]
        return sorted([*(at + period * copies * (at >= end) for at in places), *added])

    firsts, lasts = moved([first for first, _ in spans]), moved([stop - 1 for _, stop in spans])
    return tuple((first, last + 1) for first, last in zip(firsts, lasts, strict=True))
