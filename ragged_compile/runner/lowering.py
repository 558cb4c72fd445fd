"""From a rewritten graph to a program."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from .._torch.graphs import SYM_SQRT, arguments, copy_graph, schema
from ..options import Options
from ..rewrite import Editor, Refusal
from ..rewrite.cleanup import dce_and_cse
from ..rewrite.effects import Effects, viewed_by, written_by
from ..rewrite.match import fake_value, is_tensor, op_name, operand
from .expansion import expand_public_ops
from .program import ARITHMETIC, GETITEM, Instruction, Program, Slot

_ARITHMETIC_NAMES = {function: name for name, function in ARITHMETIC.items()} | {SYM_SQRT: "sqrt"}
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_CONSTANTS = (type(None), bool, int, float, complex, str)
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]


def prepare(graph: Graph) -> Graph:
    """A copy of the graph in the form in which it runs best."""
    for node in graph.nodes:
        _check(node)
    editor = Editor(copy_graph(graph), Options())
    expand_public_ops(editor)
    dce_and_cse(Editor(editor.graph, Options()))
    return editor.graph


def _check(node: Node) -> None:
    if node.op == "placeholder" and not (is_tensor(node) or isinstance(fake_value(node), _NUMBERS)):
        raise Refusal(f"the input {node.target} is neither a tensor nor a number")
    if node.op == "call_function" and schema(node.target) is None:
        known = (operator.getitem, torch.sym_sum, *_ARITHMETIC_NAMES)
        if node.target not in known:
            name = "an autocast block" if "autocast" in op_name(node) else op_name(node)
            raise Refusal(f"it holds {name}, which is not an op")


def encode(graph: Graph, constants: torch.nn.Module) -> Program:
    """``constants`` holds the tensors that the graph reads as attributes."""
    encoder = _Encoder(graph)
    for node in graph.nodes:
        if node.op == "get_attr":
            encoder.operands[node] = operator.attrgetter(node.target)(constants)
        elif node.op == "call_function":
            encoder.add(node)
    returned: Any = graph.output_node().args[0]
    outputs = tuple(encoder.operand(output) for output in returned)
    return Program(
        takes_tensor=tuple(map(is_tensor, graph.find_nodes(op="placeholder"))),
        instructions=_with_frees(encoder.instructions, outputs),
        outputs=outputs,
        gives_tensor=tuple(map(is_tensor, returned)),
        slots=encoder.slots,
    )


class _Encoder:
    def __init__(self, graph: Graph) -> None:
        self.effects = Effects(graph)
        inputs = graph.find_nodes(op="placeholder")
        # For each node its slot, a tuple of slots if it has several results, or a constant.
        self.operands: dict[Node, Any] = {node: Slot(at) for at, node in enumerate(inputs)}
        self.slots = len(inputs)
        self.instructions: list[Instruction] = []

    def operand(self, given: Any) -> Any:
        if isinstance(given, Node):
            return self.operands[given]
        if isinstance(given, list | tuple):
            return [self.operand(item) for item in given]
        if not isinstance(given, _CONSTANTS):
            raise Refusal(f"it holds a constant of type {type(given).__name__}")
        return given

    def add(self, node: Node) -> None:
        given = self.operand(node.args)
        if node.target is operator.getitem:
            whole = self.operands[operand(node)]
            found = whole[given[1]] if isinstance(whole, tuple) else self._emit(GETITEM, given)
        elif node.target is torch.sym_sum:
            found = 0
            for term in given[0] if isinstance(given[0], list) else given:
                found = self._emit("add", [found, term])
        elif (signature := schema(node.target)) is None:
            found = self._emit(_ARITHMETIC_NAMES[node.target], given)
        else:
            name = ".".join(filter(None, (signature.name, signature.overload_name)))
            given = self.operand(list(arguments(node).values()))
            found = self._emit(name, given, len(signature.returns), self._is_tracked(node))
        self.operands[node] = found

    def _is_tracked(self, node: Node) -> bool:
        touched = [*viewed_by(node), *written_by(node)]
        return any(self.effects.is_input(base) or self.effects.escapes(base) for base in touched)

    def _emit(self, op: str, given: list[Any], count: int = 1, is_tracked: bool = False) -> Any:
        results = tuple(range(self.slots, self.slots + count))
        self.slots += count
        self.instructions.append(Instruction(op, tuple(given), results, is_tracked=is_tracked))
        return Slot(results[0]) if count == 1 else tuple(map(Slot, results)) or None


def _slots_in(operands: Any) -> list[int]:
    if isinstance(operands, list | tuple):
        return [slot for item in operands for slot in _slots_in(item)]
    return [operands.index] if isinstance(operands, Slot) else []


def _with_frees(instructions: list[Instruction], outputs: Any) -> tuple[Instruction, ...]:
    """Liveness: going backward, a slot is freed where it is first met."""
    live, found = set(_slots_in(outputs)), []
    for instruction in reversed(instructions):
        dying = {*_slots_in(instruction.arguments), *instruction.results} - live
        live |= dying
        found.append(instruction._replace(frees=tuple(sorted(dying))))
    return tuple(reversed(found))
