"""Join programs into one, which computes only once what they have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from .program import Instruction, Program, Slot, with_frees

# For each input of a program, the number of an input of the whole, or else ``~n`` for the nth of
# all the outputs before it.
Wiring = tuple[int, ...]


def link(takes_tensor: Sequence[bool], calls: Sequence[tuple[Program, Wiring]]) -> Program:
    """The result gives the outputs of all the programs, in order.

    An input that is edited must share no memory with another input.
    """
    uses = Counter(source for _, wiring in calls for source in wiring)
    slots = len(takes_tensor)
    instructions: list[Instruction] = []
    outputs: list[Any] = []
    computed: dict[Hashable, tuple[int, ...]] = {}
    for program, wiring in calls:
        renamed = {at: Slot(n) if n >= 0 else outputs[~n] for at, n in enumerate(wiring)}
        if any(uses[wiring[at]] > 1 for at in program.written):
            computed.clear()
        for instruction in program.instructions:
            arguments = tuple(_renamed(instruction.arguments, renamed))
            key = (instruction.op, _described(arguments))
            results = computed.get(key) if instruction.is_shareable else None
            if results is None:
                results = tuple(range(slots, slots + len(instruction.results)))
                slots += len(results)
                instructions.append(instruction._replace(arguments=arguments, results=results))
                if instruction.is_shareable:
                    computed[key] = results
            renamed.update(zip(instruction.results, map(Slot, results)))
        outputs += _renamed(program.outputs, renamed)
    return Program(tuple(takes_tensor), with_frees(instructions, outputs), tuple(outputs), slots)


def _renamed(operand: Any, names: dict[int, Any]) -> Any:
    if isinstance(operand, list | tuple):
        return [_renamed(item, names) for item in operand]
    return names[operand.index] if isinstance(operand, Slot) else operand


def _described(operand: Any) -> Hashable:
    """``repr`` tells 1 from 1.0 and True."""
    if isinstance(operand, list | tuple):
        return tuple(map(_described, operand))
    return id(operand) if isinstance(operand, Tensor) else repr(operand)
