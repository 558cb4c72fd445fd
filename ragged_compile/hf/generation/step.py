"""A step as one program, from the embedding to the logits.

Dynamo traces the model's own code, but enters only the first layer of each kind. Any other leaves a
mark in the graph. The program is then linked: each mark becomes a copy of that layer's
instructions, with its own weights and pages.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ragged_compile._torch import tracing
from ragged_compile.cache import Bound
from ragged_compile.ops.layer_marks import ENTER, LEAVE, REPEAT
from ragged_compile.rewrite import Refusal
from ragged_compile.runner import Runner, linking
from ragged_compile.runner.program import Slot

from .checks import Unsupported
from .layer import Layout, Reach, run_layer
from .passing import LayerStub, Pass
from .stack import Stack

# With more, tracing them takes longer than most users would wait.
MOST_TRACED = 8
_PLAIN = (type(None), bool, int, float, str)


class DecodeStep(nn.Module):
    """A module, so that the guards on all that it holds come under one snapshot."""

    def __init__(self, stack: Stack, layout: Layout) -> None:
        super().__init__()
        self.model, self.layout, self.stack = stack.twin.model, layout, stack
        self._linked: weakref.WeakKeyDictionary[Bound, Runner] = weakref.WeakKeyDictionary()

    def run(self, bound: Bound, inputs: Any, reaches: Any, pages: Any) -> Any:
        def run_linked(*given: Any) -> Any:
            if (runner := self._linked.get(bound)) is None:
                runner = self._linked[bound] = self._link(bound.graph, given, pages)
            return runner(*given, *(plane for side in pages for layer in side for plane in layer))

        return bound.with_graph(run_linked)(self, inputs, reaches, pages)

    def _link(self, graph: Runner, given: Sequence[Any], pages: Any) -> Runner:
        slots = {id(tensor): at for at, tensor in enumerate(given)}
        planes = [plane for side in pages for layer in side for plane in layer]
        more = {id(plane): Slot(len(given) + at) for at, plane in enumerate(planes)}

        def own(index: int) -> list[Tensor]:
            return [*self.stack.tensors[index], *(plane for side in pages for plane in side[index])]

        def swaps(layer: int, first: int) -> dict[int, Any]:
            pairs = [(x, y) for x, y in zip(own(first), own(layer), strict=True) if x is not y]
            return {slots[id(x)]: more.get(id(y), y) for x, y in pairs if id(x) in slots}

        return Runner(linking.link(graph.program, len(planes), swaps))

    def check_trace(self) -> None:
        """For the backend to call. A copy of a layer's instructions does nothing in Python."""
        if tracing.changes_python_state():
            raise Refusal("the model changes its own attributes")
        stubs = [stub for stub in self.stack.stubs if stub.kind is not None]
        inner = {id(module) for stub in stubs for module in stub.layer.modules()}
        if any(id(owner) in inner for owner in tracing.owners_asked_for(self.stack.numbering)):
            raise Refusal("a layer computes with its number")


def run_step(
    step: DecodeStep, inputs: Mapping[str, Any], reaches: Sequence[Reach], pages: Any
) -> Any:
    return _TracedPass(step.layout, reaches, pages).run(step.model, inputs)


@dataclass
class _First:
    """The traced call of a layer."""

    index: int
    form: tuple[Any, ...]  # all that decides its graph, but for the tensors
    given: list[Tensor]
    result: Any  # with the places, among those and `made`, of its tensors
    made: list[Tensor]


class _TracedPass(Pass):
    def __init__(self, layout: Layout, reaches: Sequence[Reach], pages: Any) -> None:
        super().__init__(layout, reaches, pages)
        self.firsts: list[_First] = []
        self.traced = 0

    def call_layer(self, stub: LayerStub, call: tuple[Any, ...]) -> Any:
        index = stub.index
        if stub.kind is None:
            return self._trace(stub, call)
        before, after, keywords, name = call
        given: list[Tensor] = []
        arguments = _split((before, after, tuple(keywords.values())), given)
        tables = [places[index] for places in self.layout.places]
        form = (stub.kind, tables, name, list(keywords), arguments)
        for first in self.firsts:
            if first.form == form and all([_is_alike(*pair) for pair in zip(first.given, given)]):  # noqa: C419
                return _join(first.result, given + REPEAT(first.made, given, index, first.index))
        known = list(ENTER(given, index))
        before, after, values = _join(arguments, known)
        result = _split(
            self._trace(stub, (before, after, dict(zip(keywords, values)), name)), known
        )
        made = LEAVE(known[len(given) :], index)
        self.firsts.append(_First(index, form, given, result, made))
        return _join(result, given + made)

    def _trace(self, stub: LayerStub, call: tuple[Any, ...]) -> Any:
        self.traced += 1
        if self.traced > MOST_TRACED:
            raise Unsupported("the model has many kinds of layer")
        result, updates, _ = run_layer(stub.layer, *call, self.pages_of(stub.index))
        if len(updates[0]) != 1:
            raise Unsupported("a layer does not update the cache once in each step")
        return result


def _split(tree: Any, tensors: list[Tensor]) -> Any:
    """With ``[place]`` for each tensor, which is added to ``tensors`` unless it is there."""
    if isinstance(tree, Tensor):
        for at, known in enumerate(tensors):
            if known is tree:
                return [at]
        tensors.append(tree)
        return [len(tensors) - 1]
    if type(tree) is tuple:
        return tuple([item if item is None else _split(item, tensors) for item in tree])
    if not isinstance(tree, _PLAIN):
        raise Unsupported("a layer takes or gives more than tensors, tuples and constants")
    return tree


def _join(tree: Any, tensors: list[Tensor]) -> Any:
    if type(tree) is tuple:
        return tuple([_join(item, tensors) for item in tree])
    return tensors[tree[0]] if type(tree) is list else tree


def _is_alike(first: Tensor, other: Tensor) -> bool:
    return first is other or (
        first.dtype == other.dtype
        and first.shape == other.shape
        and first.stride() == other.stride()
    )
