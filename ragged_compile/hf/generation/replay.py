"""Check Dynamo's guards once for each step, and not once for each layer.

With few rows, the guards of a layer take a fifth as long as the layer. They ask about two things:
the layer's module, which stays as it is during one ``generate``, and its arguments, which have the
same sizes for every layer of a step. So each layer goes through Dynamo in its first step. After
that only the first layer to use a graph does, and the others call it with their own tensors.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

from ragged_compile._torch.paging import changes_python_state, inputs_taken_from

_thread = threading.local()


class _Graph(NamedTuple):
    run: Callable[..., Any]
    own_places: tuple[int, ...]  # of the inputs that come from the layer's module


class _Leader(NamedTuple):
    """A call that passed the guards in this step."""

    arguments: Any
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
        swaps: dict[int, Tensor] = {}
        if graph is None or leader is None or not _pair_up(leader.arguments, arguments, swaps):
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
            tensors = {id(output): output for output in outputs}
            _pair_up(arguments, arguments, tensors)
            if _is_made_of(result, tensors):
                self._seen[block] = graph, [(place, inputs[place]) for place in graph.own_places]
                self._leaders[id(graph)] = _Leader(arguments, inputs, outputs, result)
        return result


def _pair_up(first: Any, second: Any, swaps: dict[int, Tensor]) -> bool:
    """Whether the two differ only in what their tensors hold. Maps the first's to the second's."""
    kind = type(first)
    if kind is not type(second):
        return False
    if isinstance(first, Tensor):
        return swaps.setdefault(id(first), second) is second and (
            first is second or _layout(first) == _layout(second)
        )
    if kind is dict:
        if list(first) != list(second):
            return False
        first, second = first.values(), second.values()
    elif kind is not tuple and kind is not list:
        return first is second or (kind is int and first == second)
    return len(first) == len(second) and all(
        a is b is None or _pair_up(a, b, swaps) for a, b in zip(first, second)
    )


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _is_made_of(result: Any, tensors: dict[int, Tensor]) -> bool:
    if type(result) in (tuple, list):
        return all(_is_made_of(item, tensors) for item in result)
    return result is None or (isinstance(result, Tensor) and id(result) in tensors)


def _swapped(result: Any, swaps: dict[int, Tensor]) -> Any:
    if type(result) in (tuple, list):
        return type(result)([_swapped(item, swaps) for item in result])
    return None if result is None else swaps[id(result)]
