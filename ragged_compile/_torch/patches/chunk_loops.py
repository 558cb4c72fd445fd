"""Keep ``for start in range(0, length, chunk)`` from taking a graph for each length.

Dynamo fixes every argument of ``range``, although a loop depends only on how many steps it takes.
So its handler is wrapped, and guards on that count instead. It acts as before for any backend that
does not ask for this, and wherever the range itself could be seen. No upstream issue was found.
"""

from __future__ import annotations

import functools
from typing import Any

from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable
from torch.fx.experimental.symbolic_shapes import guard_int

from ..shapes import Size, expression, is_data_dependent, provably
from .captured_sizes import avoids_breaks


def _size(variable: Any) -> Size | None:
    if variable.python_type() is not int:
        return None
    if isinstance(variable, SymNodeVariable):
        return None if is_data_dependent(expression(variable.sym_num)) else variable.sym_num
    return variable.as_python_constant() if isinstance(variable, ConstantVariable) else None


def _fixed_range(start: Any, stop: Any, step: Any) -> tuple[int, int, int] | None:
    if not isinstance(start, int) or stop is None or step is None:
        return None
    if provably(step > 0) and provably(stop - start == step):
        return start, start + 1, 1
    if (step := guard_int(step)) <= 0 or not provably(stop >= start):
        return None
    return start, start + guard_int((stop - start + step - 1) // step) * step, step


def count_chunks() -> None:
    call_range = BuiltinVariable.call_range

    @functools.wraps(call_range)
    def call_counted(builtin: Any, frame: Any, *args: Any) -> Any:
        is_looped_over = frame.instructions[frame.instruction_pointer].opname == "GET_ITER"
        is_ours = len(args) == 3 and is_looped_over and avoids_breaks(frame.output.compiler_fn)
        if is_ours and (fixed := _fixed_range(*map(_size, args))):
            args = tuple(map(ConstantVariable.create, fixed))
        return call_range(builtin, frame, *args)

    BuiltinVariable.call_range = call_counted  # type: ignore[method-assign,assignment]
    BuiltinVariable.call_function_handler_cache.clear()
