"""Runs a program in plain Python: the reference, and what runs where the C++ cannot."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from .._torch.kernels import schema_of
from .program import ARITHMETIC, GETITEM, Program, Slot, find_op


def load(program: Program) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    functions = [find_function(instruction.op) for instruction in program.instructions]

    def run(inputs: Sequence[Any]) -> tuple[Any, ...]:
        values = [*inputs, *[None] * (program.slots - len(inputs))]
        for function, (_, arguments, results, frees, *_) in zip(functions, program.instructions):
            found = function(*_read(arguments, values))
            if len(results) == 1:
                values[results[0]] = found
            elif results:
                for slot, value in zip(results, found):
                    values[slot] = value
            for slot in frees:
                values[slot] = None
        return tuple(_read(program.outputs, values))

    return run


def _read(operands: Sequence[Any], values: list[Any]) -> list[Any]:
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
