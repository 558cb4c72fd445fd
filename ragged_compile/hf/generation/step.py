"""A step as one program, from the embedding to the logits.

Dynamo traces the model's own code, but enters only the first layer of each kind. Any other leaves a
mark in the graph. The program is then linked: each mark becomes a copy of that layer's
instructions, with its own weights and pages.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile._torch import tracing
from ragged_compile.cache import Bound
from ragged_compile.ops.layer_marks import ENTER, LEAVE, REPEAT
from ragged_compile.rewrite import Refusal
from ragged_compile.runner import Runner, linking
from ragged_compile.runner.program import Slot

from ..layers import are_same, check_numbers_are_unread, flattened, swapped
from ..recurrent import tensors_of
from .checks import Unsupported
from .layer import Layout, Reach, run_layer
from .passing import LayerStub, Pass
from .stack import Stack

# With more, tracing them takes longer than most users would wait.
MOST_TRACED = 8


class DecodeStep(nn.Module):
    """A module, so that the guards on all that it holds come under one snapshot."""

    def __init__(self, stack: Stack, layout: Layout) -> None:
        super().__init__()
        self.model, self.layout, self.stack = stack.twin.model, layout, stack
        self._linked: weakref.WeakKeyDictionary[Bound, Runner] = weakref.WeakKeyDictionary()
        # For a graph of one sequence: the one that gives it the same bits in a batch, or why none.
        self.in_batches: weakref.WeakKeyDictionary[Bound, Bound | str] = weakref.WeakKeyDictionary()
        self._serves_one: weakref.WeakKeyDictionary[Bound, bool] = weakref.WeakKeyDictionary()

    def run_alone(self, bound: Bound, alone: tuple[Any, ...], twice: tuple[Any, ...]) -> Any:
        """One sequence, on a program that was traced for more. None if that is not proven right.

        The caller has proven the sequences independent. Of a program's ops only ``squeeze`` acts
        differently on a size of 1, and a first step is compared with the same step run twice over.
        """
        if bound not in self._serves_one:
            expected, found = self.run(bound, *twice).logits[:1], None
            steps = bound.graph.program.instructions
            if not any(step.op.startswith("aten::squeeze") for step in steps):
                with contextlib.suppress(RuntimeError, IndexError):
                    found = self.run(bound, *alone).logits
            self._serves_one[bound] = (
                found is not None
                and found.shape == expected.shape
                and torch.allclose(found, expected, 1e-4, 1e-4)
            )
        return self.run(bound, *alone) if self._serves_one[bound] else None

    def run(self, bound: Bound, inputs: Any, reaches: Any, pages: Any) -> Any:
        def run_linked(*given: Any) -> Any:
            if (runner := self._linked.get(bound)) is None:
                runner = self._linked[bound] = self._link(bound.graph, given, pages)
            return runner(*given, *_every_tensor(pages))

        return bound.with_graph(run_linked)(self, inputs, reaches, pages)

    def _link(self, graph: Runner, given: Sequence[Any], pages: Any) -> Runner:
        slots = {id(tensor): at for at, tensor in enumerate(given)}
        buffers = _every_tensor(pages)
        more = {id(buffer): Slot(len(given) + at) for at, buffer in enumerate(buffers)}

        def own(index: int) -> list[Tensor]:
            return [
                *self.stack.tensors[index],
                *(x for side in pages for x in _tensors(*side[index])),
            ]

        def swaps(layer: int, first: int) -> dict[int, Any]:
            pairs = [(x, y) for x, y in zip(own(first), own(layer), strict=True) if x is not y]
            return {slots[id(x)]: more.get(id(y), y) for x, y in pairs if id(x) in slots}

        return Runner(linking.link(graph.program, len(buffers), swaps))

    def check_trace(self) -> None:
        """For the backend to call. A copy of a layer's instructions does nothing in Python."""
        if tracing.changes_python_state():
            raise Refusal("the model changes its own attributes")
        repeated = [stub.layer for stub in self.stack.stubs if stub.kind is not None]
        check_numbers_are_unread(repeated, self.stack.numbering)


def _tensors(buffers: list[Tensor], other: Any) -> list[Tensor]:
    return buffers if other is None else buffers + tensors_of(other)


def _every_tensor(pages: Any) -> list[Tensor]:
    """In the order in which a linked program takes them."""
    return [x for side in pages for layer in side for x in _tensors(*layer)]


def run_step(
    step: DecodeStep, inputs: Mapping[str, Any], reaches: Sequence[Reach], pages: Any
) -> Any:
    return _TracedPass(step.layout, reaches, pages).run(step.model, inputs)


class _TracedPass(Pass):
    """Each function that this calls for a repeated layer costs tracing time, so they are few."""

    def __init__(self, layout: Layout, reaches: Sequence[Reach], pages: Any) -> None:
        super().__init__(layout, reaches, pages)
        # By all that decides a layer's graph, but for the sizes: the call that was traced.
        self.firsts: dict[str, tuple[Any, ...]] = {}

    def call_layer(self, stub: LayerStub, call: tuple[Any, ...]) -> Any:
        if stub.kind is None:
            return self._trace(stub, call)
        index, (before, after, keywords, name) = stub.index, call
        # A mapping hands keys and values from one layer to later ones.
        shared = [x for x in keywords.values() if isinstance(x, Mapping)]
        held = [item for mapping in shared for item in mapping.values()]
        others = [x for x in keywords.values() if not isinstance(x, Mapping)]
        given, numbers, form = flattened((*before, *after, *others))
        form += f"{len(held)} "
        places = self.layout.places
        form += f"{stub.kind} {places[0][index]} {places[-1][index]} {name} {len(before)}"
        form += " ".join(keywords)
        if form in self.firsts:
            first, same_numbers, same_held, entered, result, made = self.firsts[form]
            if held and not are_same(held, same_held):
                raise Unsupported("layers of one kind read the keys and values of different layers")
            if numbers and numbers != same_numbers:
                raise Unsupported("layers of one kind are given different numbers")
            found = REPEAT(made, given, index, first)
            is_alone = isinstance(result, Tensor) and len(made) == 1
            return found[0] if is_alone else swapped(result, entered + made, given + found)
        entered = list(ENTER(given, index))
        before, after = swapped(before, given, entered), swapped(after, given, entered)
        keywords = {key: swapped(value, given, entered) for key, value in keywords.items()}
        result = self._trace(stub, (before, after, keywords, name))
        if shared and not are_same(held, [x for mapping in shared for x in mapping.values()]):
            raise Unsupported("several layers of one kind hand on their keys and values")
        inner = [x for x in flattened((result,))[0] if swapped(x, entered, given) is x]
        made = list(LEAVE(inner, index))
        result = swapped(result, inner, made)
        self.firsts[form] = index, numbers, held, entered, result, made
        return swapped(result, entered, given)

    def _trace(self, stub: LayerStub, call: tuple[Any, ...]) -> Any:
        before, after, keywords, name = call
        pages, other = self.cache_of(stub.index)
        result, updates, _ = run_layer(stub.layer, before, after, keywords, name, pages, other)
        if len(updates[0]) != (0 if pages[0] is None else 1):
            raise Unsupported("a layer does not update the cache once in each step")
        return result
