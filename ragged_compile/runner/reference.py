"""Runs a program in plain Python: the reference, and what runs where the C++ cannot."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from .._torch.kernels import schema_of
from .program import ARITHMETIC, GETITEM, Instruction, Program, Slot, find_op, slots_in

Steps = Sequence[tuple[Callable[..., Any], Instruction]]


def load(program: Program) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    functions = [find_function(instruction.op) for instruction in program.instructions]

    steps = list(zip(functions, program.instructions))
    bounds = [0, *itertools.chain(*program.checkpoints), len(steps)]
    parts = [steps[start:end] for start, end in itertools.pairwise(bounds)]

    def run(inputs: Sequence[Any]) -> tuple[Any, ...]:
        values = dict(enumerate(inputs))
        for at, part in enumerate(parts):
            if at % 2 and torch.is_grad_enabled():
                values = _run_checkpoint(part, values)
            else:
                _run_steps(part, values)
        return tuple(_read(program.outputs, values))

    return run


def _run_steps(steps: Steps, values: dict[int, Any]) -> dict[int, Any]:
    for function, (_, arguments, results, frees, *_) in steps:
        found = function(*_read(arguments, values))
        if len(results) == 1:
            values[results[0]] = found
        elif results:
            values.update(zip(results, found))
        for slot in frees:
            del values[slot]
    return values


def _run_checkpoint(steps: Steps, values: dict[int, Any]) -> dict[int, Any]:
    reads = {slot for _, step in steps for slot in slots_in(step.arguments)} & values.keys()
    given = {slot: values.pop(slot) for slot in reads}
    # In the backward pass it runs again, from the same values and the same random state.
    return values | checkpoint(lambda: _run_steps(steps, dict(given)), use_reentrant=False)


def _read(operands: Sequence[Any], values: dict[int, Any]) -> list[Any]:
    return [
        values[operand.index]
        if type(operand) is Slot
        else _read(operand, values)
        if type(operand) is list
        else operand
        for operand in operands
    ]


def find_function(name: str) -> Callable[..., Any]:
    if name == GETITEM:
        return operator.getitem
    if name in ARITHMETIC:
        return ARITHMETIC[name]
    op = find_op(name)
    keywords = [formal.name for formal in schema_of(op).arguments if formal.kwarg_only]
    if not keywords:
        return op
    count = len(keywords)
    return lambda *given: op(*given[:-count], **dict(zip(keywords, given[-count:])))
