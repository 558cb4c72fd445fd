"""The callable that the backend returns for a program."""

from __future__ import annotations

from typing import Any

# A program may name their ops.
from ..ops import chain, equal_rows, gather_op, head_loss, layer_marks, paged, recurrence  # noqa: F401
from . import native, reference
from .program import Program


class Runner:
    """Takes a graph's inputs and gives its outputs. Several threads may share one."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._run = (native if native.can_run(program) else reference).load(program)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self._run(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.program,)
