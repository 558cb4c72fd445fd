"""Hands a program to the interpreter in kernels/cpu/runner, as a list of integers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _machine
from .._torch.kernels import is_in_dispatcher, schema_of
from ..aten import SHAPE_ONLY, overloads
from ..aten.rowwise import ALONG_DIMS, is_pointwise
from ..ops import kernels_available
from ..ops.library import LIBRARY
from .program import ARITHMETIC, Instruction, Program, Slot, find_op

_SLOT, _CONSTANT, _LIST = range(3)
# In the order of c10::MemoryFormat. Torch itself converts dtypes and layouts.
_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)

_CHEAP = "cat stack pad index.Tensor index_put_ index_copy copy_ arange zeros ones full nonzero"
_LIGHT = (ALONG_DIMS | SHAPE_ONLY | {*overloads(_CHEAP)}) - {*overloads("linear")}

LIBRARY.define("_arithmetic(str name, Any[] operands) -> Any")
LIBRARY.impl(
    "_arithmetic", lambda name, operands: ARITHMETIC[name](*operands), "CompositeExplicitAutograd"
)


def can_run(program: Program) -> bool:
    """A few ops are known to TorchScript alone."""
    names = {instruction.op for instruction in program.instructions if "::" in instruction.op}
    is_whole = not program.checkpoints
    return is_whole and is_built() and all(is_in_dispatcher(find_op(name)) for name in names)


def is_built() -> bool:
    return kernels_available()


def load(program: Program) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    tensors = [slot for slot, is_tensor in enumerate(program.takes_tensor) if is_tensor]
    numbers = [slot for slot, is_tensor in enumerate(program.takes_tensor) if not is_tensor]
    writer = _Writer()
    writer.code += [program.slots, _is_light(program), *_counted(tensors), *_counted(numbers)]
    writer.code.append(len(program.instructions))
    for instruction in program.instructions:
        writer.instruction(instruction)
    writer.operands(program.outputs)
    loaded = torch.ops.ragged._load_program.default(writer.code, writer.constants)
    run_program = torch.ops.ragged._run_program.default
    # Another library's op may block, or need the thread that called it.
    homes = {step.op.partition("::")[0] for step in program.instructions if "::" in step.op}
    merges = program.merges and homes <= {"aten", "prims", "ragged"}

    def run(inputs: Sequence[Any]) -> tuple[Any, ...]:
        given = [inputs[at] for at in tensors], [inputs[at] for at in numbers]
        is_main = threading.get_ident() == threading.main_thread().ident
        return tuple(run_program(loaded, *given, _machine.count_cores() if merges else 0, is_main))

    return run


def _is_light(program: Program) -> bool:
    """Whether torch's own ops between the linear layers do little for each element."""
    names = [instruction.op for instruction in program.instructions]
    linears = [at for at, name in enumerate(names) if name == "ragged::_linear"] or [0]
    others = {name for name in names[linears[0] : linears[-1]] if "::" in name}
    ops = [find_op(name) for name in others if not name.startswith("ragged::")]
    return all(op.is_view or is_pointwise(op) or op in _LIGHT for op in ops)


def _counted(items: Sequence[int]) -> list[int]:
    return [len(items), *items]


class _Writer:
    def __init__(self) -> None:
        self.code: list[int] = []
        self.constants: list[Any] = []

    def instruction(self, instruction: Instruction) -> None:
        name, given, results, frees, is_tracked, _ = instruction
        if "::" in name:
            given = tuple(map(_as_declared, given, schema_of(find_op(name)).arguments))
        self.constant(name)
        self.code.append(int(is_tracked))
        self.operands(given)
        self.code += [*_counted(results), *_counted(frees)]

    def operands(self, given: Sequence[Any]) -> None:
        self.code.append(len(given))
        for operand in given:
            if isinstance(operand, Slot):
                self.code += [_SLOT, operand.index]
            elif isinstance(operand, list):
                self.code.append(_LIST)
                self.operands(operand)
            else:
                self.code.append(_CONSTANT)
                self.constant(operand)

    def constant(self, constant: Any) -> None:
        is_format = isinstance(constant, torch.memory_format)
        self.code.append(len(self.constants))
        self.constants.append(_MEMORY_FORMATS.index(constant) if is_format else constant)


def _as_declared(given: Any, formal: Any) -> Any:
    """Python's binding takes more spellings of an argument than a boxed call does."""
    declared = formal.type
    if isinstance(declared, torch.OptionalType):
        declared = declared.getElementType()
    if given is not None and formal.N and not isinstance(given, list):
        given = [given] * formal.N
    return _as_type(given, declared)


def _as_type(given: Any, declared: Any) -> Any:
    if isinstance(given, list) and isinstance(declared, torch.ListType):
        return [_as_type(item, declared.getElementType()) for item in given]
    if isinstance(given, str | int) and isinstance(declared, torch.DeviceObjType):
        return torch.device(given)
    if isinstance(given, int) and isinstance(declared, torch.IntType | torch.BoolType):
        return int(given) if isinstance(declared, torch.IntType) else bool(given)
    return given
