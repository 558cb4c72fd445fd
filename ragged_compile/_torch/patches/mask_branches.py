"""Trace through a branch on the mask alone, such as ``if not pads.any()``.

Dynamo breaks the graph at any branch on a tensor, and a break hides from the passes which positions
are used. So the condition is evaluated on the real inputs, as Dynamo does for sizes, and a guard
evaluates it again on each call. Torch's own test for a causal mask only gives a hint, so it is
answered with no, and needs no guard.

Dynamo has no hook for either, so its handlers of jumps and of ``Tensor.item`` are wrapped. They act
as before for any backend that does not ask for this. No upstream issue was found.
"""

from __future__ import annotations

import dis
import operator
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._guards import CompileContext
from torch.nn.modules.transformer import _detect_is_causal_mask

from ..conditions import Condition, condition_of
from .captured_sizes import avoids_breaks

# Each one can double the number of graphs.
MAX_CONDITIONS = 3

_TESTS_TRUTH = ("IF_TRUE", "IF_FALSE", "IF_TRUE_OR_POP", "IF_FALSE_OR_POP", "UNARY_NOT")


@dataclass
class _Decisions:
    outcomes: dict[Condition, bool] = field(default_factory=dict)
    # By the instruction that tests it, and the calls that lead there.
    places: dict[tuple[Any, ...], Condition] = field(default_factory=dict)


_decisions: MutableMapping[Any, _Decisions] = weakref.WeakKeyDictionary()  # for each graph
_given_up: weakref.WeakSet[Any] = weakref.WeakSet()  # frames that are traced with their breaks


def _place(frame: Any) -> tuple[Any, ...]:
    outer = _place(frame.parent) if frame.parent else ()
    return (*outer, frame.f_code, frame.instruction_pointer)


def _decide(frame: Any, tensor: Any, repeats: bool = False) -> bool | None:
    output = frame.output
    if CompileContext.get() in _given_up:
        return None
    condition = condition_of(tensor.as_proxy().node, output)
    if condition is None:
        return None
    decided = _decisions.setdefault(output.root_tracer, _Decisions())
    steers_a_loop = repeats or decided.places.setdefault(_place(frame), condition) != condition
    is_new = condition not in decided.outcomes
    if steers_a_loop or (is_new and len(decided.outcomes) == MAX_CONDITIONS):
        _given_up.add(CompileContext.get())
        raise UnspecializeRestartAnalysis(restart_reason="too many branches on masks")
    if is_new:
        outcome = condition.evaluate(output)
        if outcome is None:
            return None
        where = f"{frame.f_code.co_filename}:{frame.lineno}"
        condition.guard(output, outcome, f"the test of a mask at {where} was {outcome}")
        decided.outcomes[condition] = outcome
    return decided.outcomes[condition]


def _is_plain_assert(frame: Any, opname: str) -> bool:
    """Dynamo puts such an assertion in the graph by itself."""
    if not (opname.endswith("IF_TRUE") and torch._dynamo.config.rewrite_assert_with_torch_assert):
        return False
    found = symbolic_convert._detect_and_normalize_assert_statement(frame, operator.truth, False)
    if found:
        frame.pop()  # the message
    return found


def _deciding(handle: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def handle_decided(frame: Any, instruction: Any) -> None:
        if not avoids_breaks(frame.output.compiler_fn):
            return handle(frame, instruction)
        tested, outcome = frame.stack[-1].realize(), None
        if type(tested) is TensorVariable and not _is_plain_assert(frame, instruction.opname):
            outcome = _decide(frame, tested, repeats="BACKWARD" in instruction.opname)
        if outcome is None:
            return handle(frame, instruction)
        depth = len(frame.stack)
        frame.stack[-1] = ConstantVariable.create(outcome)
        handle(frame, instruction)
        if instruction.opname.endswith("OR_POP") and len(frame.stack) == depth:
            frame.stack[-1] = tested  # the value of ``a or b`` is an operand, not its truth

    return handle_decided


def _with_subclasses(kind: Any) -> list[Any]:
    return [kind, *(each for child in kind.__subclasses__() for each in _with_subclasses(child))]


def decide_mask_branches() -> None:
    for translator in _with_subclasses(symbolic_convert.InstructionTranslatorBase):
        for name, opcode in dis.opmap.items():
            if name.endswith(_TESTS_TRUTH) and opcode < len(translator.dispatch_table):
                translator.dispatch_table[opcode] = _deciding(translator.dispatch_table[opcode])

    call_method = TensorVariable.call_method

    def call_decided(tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_test = name == "item" and type(tensor) is TensorVariable and tensor.dtype == torch.bool
        if is_test and not (args or kwargs) and avoids_breaks(tx.output.compiler_fn):
            frame = tx.output.current_tx
            is_hint = frame.f_code is _detect_is_causal_mask.__code__
            if (outcome := False if is_hint else _decide(frame, tensor)) is not None:
                return ConstantVariable.create(outcome)
        return call_method(tensor, tx, name, args, kwargs)

    TensorVariable.call_method = call_decided  # type: ignore[method-assign, assignment]
