"""A graph as plain data, which can be pickled."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

# What a graph does with sizes and other numbers. Torch's forms take plain numbers too.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    name: getattr(home, name)
    for home, names in (
        (operator, "add sub mul floordiv truediv mod pow neg pos abs lshift rshift"),
        (operator, "eq ne lt le gt ge and_ or_ xor"),
        (math, "ceil floor trunc"),
        (torch, "sym_min sym_max sym_float sym_int sym_not sym_ite"),
    )
    for name in names.split()
} | {"round": round, "sqrt": math.sqrt}
# Takes one tensor from a list.
GETITEM = "getitem"
# In a batch for which `Program.varies` holds. It is kFewRows in kernels/cpu/linear/floats.h.
MOST_SEQUENCES = 30


@dataclass(frozen=True)
class Slot:
    """Where a value lies while a program runs. The inputs come first."""

    index: int


class Instruction(NamedTuple):
    op: str  # an overload such as "aten::add.Tensor", a key of ARITHMETIC, or GETITEM
    # All of them, in the schema's order. Each is a slot, a constant, or a list of those.
    arguments: tuple[Any, ...]
    results: tuple[int, ...]  # a slot for each result in the schema
    frees: tuple[int, ...] = ()  # the slots that nothing reads after this
    # Whether it views or edits a tensor that the caller sees, which autograd has to know.
    is_tracked: bool = False
    # Whether another call with the same arguments may use these results.
    is_shareable: bool = False


class Program(NamedTuple):
    takes_tensor: tuple[bool, ...]  # for each input; the others are numbers
    instructions: tuple[Instruction, ...]
    outputs: tuple[Any, ...]  # slots and constants
    slots: int
    merges: bool = False  # whether runs from several threads may share their linear layers
    # Runs of instructions whose values are computed again in the backward pass, and not kept.
    checkpoints: tuple[tuple[int, int], ...] = ()
    varies: str | None = "an op"  # the first that may round a sequence differently in another batch


def slots_in(operands: Any) -> list[int]:
    if isinstance(operands, list | tuple):
        return [slot for item in operands for slot in slots_in(item)]
    return [operands.index] if isinstance(operands, Slot) else []


def renamed(operand: Any, names: Mapping[int, Any]) -> Any:
    if isinstance(operand, list | tuple):
        return [renamed(item, names) for item in operand]
    return names[operand.index] if isinstance(operand, Slot) else operand


def described(operand: Any) -> Hashable:
    """``repr`` tells 1 from 1.0 and True."""
    if isinstance(operand, list | tuple):
        return tuple(map(described, operand))
    return id(operand) if isinstance(operand, torch.Tensor) else repr(operand)


def with_frees(instructions: list[Instruction], outputs: Any) -> tuple[Instruction, ...]:
    """Liveness: going backward, a slot is freed where it is first met."""
    live, found = set(slots_in(outputs)), []
    for instruction in reversed(instructions):
        dying = {*slots_in(instruction.arguments), *instruction.results} - live
        live |= dying
        found.append(instruction._replace(frees=tuple(sorted(dying))))
    return tuple(reversed(found))


@functools.cache
def find_op(name: str) -> Any:
    """The overload behind an instruction. Its library must have been imported."""
    namespace, _, rest = name.partition("::")
    op, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), op), overload or "default")
