"""Write out the layers that a program only marks, and compute once what they have in common."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ..ops import layer_marks
from ..rewrite import Refusal, provably
from ..rewrite.effects import viewed_by, written_by
from ..rewrite.match import fake_value, is_one, same_sizes
from .program import GETITEM, Instruction, Program, Slot, described, renamed, slots_in, with_frees

_MARKS = layer_marks.ENTER, layer_marks.LEAVE, layer_marks.REPEAT
_ENTER, _LEAVE, _REPEAT = (op.name() for op in _MARKS)
# For a layer and the first of its kind: by the number of each input that is the first's own, what
# the layer takes in its place.
Swaps = Callable[[int, int], Mapping[int, Slot | Tensor]]


def check_marks(graph: Graph, repeats: int) -> None:
    """The passes take a mark's results for new memory, which is right only if none is edited."""
    marks = [node for node in graph.nodes if node.target in _MARKS]
    if sum(mark.target is layer_marks.REPEAT for mark in marks) != repeats:
        raise Refusal("a layer's result is not used")
    entered = {mark.args[1]: mark.args[0] for mark in marks if mark.target is layer_marks.ENTER}
    for mark in marks:
        given: Any = mark.args[mark.target is layer_marks.REPEAT]
        first: Any = entered[mark.args[3]] if mark.target is layer_marks.REPEAT else given
        if len(set(given)) < len(given) or not all(map(_has_same_layout, given, first)):
            raise Refusal(
                "layers of one kind are given tensors of other sizes, or one tensor twice"
            )
    marked = _bases(n for mark in marks for n in (*mark.all_input_nodes, *mark.users))
    if marked & _bases(target for node in graph.nodes for target in written_by(node)):
        raise Refusal("a layer's argument or result is edited in place")


def _has_same_layout(one: Node, other: Node) -> bool:
    x, y = fake_value(one), fake_value(other)
    steps = zip(x.shape, x.stride(), y.stride())
    return same_sizes(x.shape, y.shape) and all(is_one(n) or provably(a == b) for n, a, b in steps)


def _bases(nodes: Iterable[Node]) -> set[Node]:
    return {base for node in nodes for base in _bases(viewed_by(node)) or {node}}


def link(program: Program, more_inputs: int, swaps: Swaps) -> Program:
    """The result takes the program's inputs, and then that many more tensors."""
    takes_tensor = (*program.takes_tensor, *[True] * more_inputs)
    linker, steps = _Linker(len(takes_tensor)), program.instructions
    names: dict[int, Any] = {at: Slot(at) for at in range(len(program.takes_tensor))}
    marks = {(s.op, s.arguments[1]): at for at, s in enumerate(steps) if s.op in (_ENTER, _LEAVE)}
    reads = [slots_in(step.arguments) for step in steps]
    for step in steps:
        if step.op != _REPEAT:
            linker.add(step, names)
            continue
        _, given, layer, first = step.arguments
        start, end = marks[_ENTER, first], marks[_LEAVE, first]
        own = {**swaps(layer, first), steps[start].results[0]: renamed(given, names)}
        # The layer is what depends on its arguments or its weights, and what it has written.
        for at, inner in enumerate(steps[:end]):
            is_inside = at > start and not inner.is_shareable
            if at != start and (is_inside or not own.keys().isdisjoint(reads[at])):
                linker.add(inner, ChainMap(own, names))
        names[step.results[0]] = renamed(steps[end].arguments[0], ChainMap(own, names))
    outputs = tuple(renamed(program.outputs, names))
    instructions = with_frees(linker.instructions, outputs)
    return Program(takes_tensor, instructions, outputs, linker.slots, program.merges)


class _Linker:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.instructions: list[Instruction] = []
        self._computed: dict[Hashable, tuple[int, ...]] = {}

    def add(self, step: Instruction, names: MutableMapping[int, Any]) -> None:
        """``names`` says what has become of each of the program's slots, and gains the results."""
        arguments = tuple(renamed(step.arguments, names))
        if step.op in (_ENTER, _LEAVE):
            names[step.results[0]] = arguments[0]
        elif step.op == GETITEM and isinstance(arguments[0], list):
            names[step.results[0]] = arguments[0][arguments[1]]
        else:
            key = (step.op, described(arguments))
            results = self._computed.get(key) if step.is_shareable else None
            if results is None:
                results = tuple(range(self.slots, self.slots + len(step.results)))
                self.slots += len(results)
                self.instructions.append(step._replace(arguments=arguments, results=results))
                if step.is_shareable:
                    self._computed[key] = results
            names.update(zip(step.results, map(Slot, results)))
