"""Check Dynamo's guards once for each step, and not once for each layer.

With few rows, the guards of a layer take a fifth as long as the layer. They ask about two things:
the layer's module, which stays as it is during one ``generate``, and its arguments, which have the
same sizes for every layer of a step. So each layer goes through Dynamo in its first step. After
that only the first layer to use a graph does, and the others call it with their own tensors.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

from ragged_compile._torch.layers import changes_python_state, inputs_taken_from

_thread = threading.local()


class _Graph(NamedTuple):
    run: Callable[..., Any]
    own_places: tuple[int, ...]  # of the inputs that come from the layer's module


class _Leader(NamedTuple):
    """A call that passed the guards in this step."""

    arguments: Any
    repeated: set[int]  # the ids of tensors that are in the arguments more than once
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]
    result: Any


def replayable(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a backend to return, when it compiles a function whose first argument is ``block``."""
    if changes_python_state():
        return compiled
    graph = _Graph(compiled, inputs_taken_from(module, "block"))

    def run(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        if (launches := getattr(_thread, "launches", None)) is not None:
            launches.append((graph, inputs, outputs))
        return outputs

    return run


class LayerRunner:
    """Calls ``function(block, *arguments)`` for the layers of one ``generate``."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._seen: dict[nn.Module, tuple[_Graph, list[tuple[int, Any]]]] = {}
        self._leaders: dict[int, _Leader] = {}

    def end_step(self) -> None:
        self._leaders.clear()

    def __call__(self, block: nn.Module, *arguments: Any) -> Any:
        graph, own_inputs = self._seen.get(block, (None, []))
        leader = self._leaders.get(id(graph))
        if graph is None or leader is None:
            return self._run_guarded(block, arguments)
        swaps: dict[int, Tensor] = {}
        if not _pair_up(leader.arguments, arguments, swaps) or leader.repeated & swaps.keys():
            return self._run_guarded(block, arguments)
        inputs = [swaps.get(id(given), given) for given in leader.inputs]
        for place, own in own_inputs:
            inputs[place] = own
        swaps.update(zip(map(id, leader.outputs), graph.run(*inputs)))
        return _swapped(leader.result, swaps)

    def _run_guarded(self, block: nn.Module, arguments: Any) -> Any:
        launches = _thread.launches = []
        try:
            result = self._function(block, *arguments)
        finally:
            _thread.launches = None
        self._seen.pop(block, None)
        if len(launches) == 1:
            graph, inputs, outputs = launches[0]
            given = Counter(id(leaf) for leaf in _leaves(arguments) if isinstance(leaf, Tensor))
            known = {id(leaf) for leaf in outputs if isinstance(leaf, Tensor)} | given.keys()
            if all(leaf is None or id(leaf) in known for leaf in _leaves(result, (tuple, list))):
                self._seen[block] = graph, [(place, inputs[place]) for place in graph.own_places]
                repeated = {key for key, count in given.items() if count > 1}
                self._leaders[id(graph)] = _Leader(arguments, repeated, inputs, outputs, result)
        return result


def _leaves(nested: Any, containers: tuple[type, ...] = (tuple, list, dict)) -> Iterator[Any]:
    if type(nested) in containers:
        for item in nested.values() if type(nested) is dict else nested:
            yield from _leaves(item, containers)
    else:
        yield nested


def _pair_up(first: Any, second: Any, swaps: dict[int, Tensor]) -> bool:
    """Whether the two differ only in what their tensors hold. Maps the first's to the second's."""
    kind = type(first)
    if kind is not type(second):
        return False
    if kind is Tensor:
        swaps[id(first)] = second
        return _layout(first) == _layout(second)
    if kind is dict:
        if list(first) != list(second):
            return False
        first, second = first.values(), second.values()
    elif kind is not tuple and kind is not list:
        return kind is int and first == second
    for one, other in zip(first, second):
        if one is not other and not _pair_up(one, other, swaps):
            return False
    return len(first) == len(second)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _swapped(result: Any, swaps: dict[int, Tensor]) -> Any:
    if type(result) in (tuple, list):
        return type(result)([_swapped(item, swaps) for item in result])
    return swaps.get(id(result), result)
