"""From a rewritten graph to a program."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from .._torch.graphs import ASSERT_SCALAR, SYM_SQRT, arguments, copy_graph, real_tensors, schema
from .._torch.shapes import provably
from ..aten import PERMUTES, overloads
from ..options import Options
from ..rewrite import Editor, Refusal
from ..rewrite.cleanup import UNINITIALIZED, dce_and_cse
from ..rewrite.effects import Effects, is_pure, is_random, viewed_by, written_by
from ..rewrite.match import fake_value, is_tensor, needs_grad, op_name, operand
from .expansion import expand_public_ops
from .fusions import fuse
from .invariance import op_that_varies
from .program import ARITHMETIC, GETITEM, Instruction, Program, Slot, slots_in, with_frees
from .reference import find_function
from .sizes import share_sizes
from .views import fold_views

_ARITHMETIC_NAMES = {function: name for name, function in ARITHMETIC.items()} | {SYM_SQRT: "sqrt"}
_ALWAYS_VIEWS = PERMUTES | frozenset(overloads("unsqueeze expand slice.Tensor select.int"))
_LARGEST_CONSTANT = 1 << 16  # elements
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_CONSTANTS = (type(None), bool, int, float, complex, str)
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]


def prepare(graph: Graph, has_backward: bool = False) -> Graph:
    """A copy of the graph in the form in which it runs best.

    The backward pass is autograd's, over the ops as they run. Only our public ops have one.
    """
    for node in graph.nodes:
        _check(node)
    editor = Editor(copy_graph(graph), Options())
    if not has_backward:
        expand_public_ops(editor)
    # A size that tracing has only assumed must reach the op that raises if it is wrong.
    has_assumptions = bool(graph.find_nodes(op="call_function", target=ASSERT_SCALAR))
    steps = (share_sizes, dce_and_cse, *(() if has_backward else (fuse, dce_and_cse, fold_views)))
    for step in () if has_assumptions else steps:
        step(Editor(editor.graph, Options()))
    return editor.graph


def _check(node: Node) -> None:
    if node.op == "placeholder" and not (is_tensor(node) or isinstance(fake_value(node), _NUMBERS)):
        raise Refusal(f"the input {node.target} is neither a tensor nor a number")
    if node.op == "call_function" and schema(node.target) is None:
        known = (operator.getitem, torch.sym_sum, *_ARITHMETIC_NAMES)
        if node.target not in known:
            name = "an autocast block" if "autocast" in op_name(node) else op_name(node)
            raise Refusal(f"it holds {name}, which is not an op")


def encode(graph: Graph, constants: torch.nn.Module, has_backward: bool = False) -> Program:
    """``constants`` holds the tensors that the graph reads as attributes."""
    encoder = _Encoder(graph, has_backward)
    spans: dict[int, tuple[int, int]] = {}
    for node in graph.nodes:
        if node.op == "get_attr":
            encoder.operands[node] = operator.attrgetter(node.target)(constants)
        elif node.op == "call_function":
            start = len(encoder.instructions)
            encoder.add(node)
            if has_backward and needs_grad(node) and (tag := node.meta.get("ac_graph_id")):
                spans[tag] = spans.get(tag, (start,))[0], len(encoder.instructions)
    returned: Any = graph.output_node().args[0]
    outputs = tuple(encoder.operand(output) for output in returned)
    return Program(
        takes_tensor=tuple(map(is_tensor, graph.find_nodes(op="placeholder"))),
        instructions=with_frees(encoder.instructions, outputs),
        outputs=outputs,
        slots=encoder.slots,
        checkpoints=_apart(spans.values(), encoder.writes),
        varies="autograd" if has_backward else op_that_varies(graph),
    )


def _apart(spans: Iterable[tuple[int, int]], writes: list[int]) -> tuple[tuple[int, int], ...]:
    """An inner checkpoint is a part of the outer one. A write must not run twice."""
    found = [(0, 0)]
    for start, end in sorted(spans):
        if start < found[-1][1]:
            start, end = found[-1][0], max(end, found.pop()[1])
        found.append((start, end))
    if any(start <= at < end for start, end in found for at in writes):
        raise Refusal("a checkpoint edits a tensor in place")
    return tuple(found[1:])


class _Encoder:
    def __init__(self, graph: Graph, has_backward: bool) -> None:
        self.effects, self.has_backward = Effects(graph), has_backward
        self.writes: list[int] = []  # the instructions that edit a tensor
        self.returned = {self.effects.memory_of(n) for n in graph.output_node().all_input_nodes}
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
        if written_by(node):
            self.writes.append(len(self.instructions))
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
            found = self._as_constant(node, name, given)
            if found is None:
                found = self._emit(name, given, len(signature.returns), node)
        self.operands[node] = found

    def _is_seen(self, node: Node) -> bool:
        return self.effects.is_input(node) or self.effects.memory_of(node) in self.returned

    def _is_tracked(self, node: Node) -> bool:
        if self.has_backward or getattr(node.target, "namespace", "") not in ("aten", "ragged"):
            return True
        return any(map(self._is_seen, [*viewed_by(node), *written_by(node)]))

    def _is_shareable(self, node: Node) -> bool:
        effects, values = self.effects, (node, *node.all_input_nodes)
        is_repeatable = is_pure(node) and not is_random(node) and node.target not in UNINITIALIZED
        # A view shows every write, whenever it was made.
        is_timeless = bool(viewed_by(node)) and node.target in _ALWAYS_VIEWS
        is_timeless = is_timeless or not any(map(effects.writes, values))
        return is_repeatable and is_timeless and not effects.escapes(node)

    def _as_constant(self, node: Node, name: str, given: list[Any]) -> torch.Tensor | None:
        """The result of a call that depends on constants alone, computed once and for all."""
        if slots_in(given) or not is_tensor(node) or not name.startswith("aten::"):
            return None
        if (
            not is_pure(node)
            or is_random(node)
            or not provably(fake_value(node).numel() <= _LARGEST_CONSTANT)
        ):
            return None
        if self.effects.escapes(node) or self.effects.writes(node):
            return None
        try:
            with real_tensors(), torch.inference_mode(False), torch.no_grad():
                return find_function(name)(*given)
        except (RuntimeError, IndexError):
            return None  # each call raises it, after what comes before

    def _emit(self, op: str, given: list[Any], count: int = 1, call: Node | None = None) -> Any:
        results = tuple(range(self.slots, self.slots + count))
        self.slots += count
        flags = (
            (False, True) if call is None else (self._is_tracked(call), self._is_shareable(call))
        )
        self.instructions.append(Instruction(op, tuple(given), results, (), *flags))
        return Slot(results[0]) if count == 1 else tuple(map(Slot, results)) or None
