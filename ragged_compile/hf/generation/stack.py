"""Run the layers of a decode step as one call of the runner.

Dynamo's guards ask about two things: the layer's module, which stays as it is during one
``generate``, and its arguments, which have the same sizes for every layer of a step. So each layer
goes through Dynamo in its first step. After that only the first layer to use a graph does.

The others are only noted, and return promises. When the model first uses one in any other way than
to hand it to the next layer, their programs are linked and run.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

from ragged_compile._torch.frames import note_wrapper
from ragged_compile._torch.kernels import version_of
from ragged_compile._torch.layers import changes_python_state, inputs_taken_from, leaves
from ragged_compile._torch.promises import Promise, fulfilled
from ragged_compile.runner import Runner
from ragged_compile.runner.linking import Wiring, link

from .checks import Unsupported
from .layer import Pages

_thread = threading.local()


@dataclass(frozen=True, eq=False)
class _Graph:
    """An object and not a closure, so that it can be stored."""

    run: Callable[..., Any]
    own_places: tuple[int, ...]  # of the inputs that come from the layer's module

    def __call__(self, *inputs: Any) -> Any:
        outputs = self.run(*inputs)
        if (launches := getattr(_thread, "launches", None)) is not None:
            launches.append(_Launch(self, inputs, outputs))
        return outputs


class _Launch(NamedTuple):
    """One run of a graph, as Dynamo made it."""

    graph: _Graph
    inputs: Sequence[object]
    outputs: Sequence[Tensor]


class _KnownLayer(NamedTuple):
    graph: _Graph
    own_inputs: list[tuple[int, object]]  # each with its place among the graph's inputs


class GuardedCall(NamedTuple):
    """A call that passed the guards in this step."""

    arguments: tuple[object, ...]
    repeated: set[int]  # the ids of tensors that are in the arguments more than once
    launch: _Launch
    result: object


class _NotedCall(NamedTuple):
    runner: Runner
    inputs: list[Any]
    outputs: list[Promise]


def replayable(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a backend to return, when it compiles a function whose first argument is ``layer``."""
    if changes_python_state():
        return compiled
    graph = _Graph(compiled, inputs_taken_from(module, "layer"))
    note_wrapper(graph)
    return graph


class LayerRunner:
    """Calls ``function(layer, *arguments)`` for the layers of one ``generate``."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._layers: dict[nn.Module, _KnownLayer] = {}
        self._calls: dict[int, GuardedCall] = {}  # by the id of the graph
        self._noted: list[_NotedCall] = []
        self._versions: list[tuple[Tensor, int]] = []  # of the arguments that noted calls read

    def end_step(self) -> None:
        try:
            self.run_noted()
        finally:
            self._calls.clear()

    def run_noted(self) -> None:
        noted, versions, self._noted, self._versions = self._noted, self._versions, [], []
        if any(version_of(tensor) != version for tensor, version in versions):
            raise Unsupported("the model edits a layer's argument after it has called the layer")
        if not noted:
            return
        promises = [promise for call in noted for promise in call.outputs]
        sources: dict[Any, int] = {id(promise): ~at for at, promise in enumerate(promises)}
        inputs, wirings = [], []
        for runner, given, _ in noted:
            wiring = []
            for place, value in enumerate(given):
                # Two sizes that happen to be equal are kept apart, so that each step links alike.
                key = id(value) if isinstance(value, Tensor) else (runner, place, value)
                if (source := sources.get(key)) is None:
                    source = sources[key] = len(inputs)
                    inputs.append(value.get() if type(value) is Promise else value)
                wiring.append(source)
            wirings.append((runner, tuple(wiring)))
        for promise, value in zip(promises, _linked(tuple(wirings))(*inputs)):
            promise.value = value

    def __call__(self, layer: nn.Module, *arguments: object) -> Any:
        known = self._layers.get(layer)
        if known is None or (call := self._calls.get(id(known.graph))) is None:
            return self._run_guarded(layer, arguments)
        swaps: dict[int, Tensor] = {}
        if not _pair_up(call.arguments, arguments, swaps) or call.repeated & swaps.keys():
            return self._run_guarded(layer, arguments)
        inputs = [swaps.get(id(given), given) for given in call.launch.inputs]
        for place, own in known.own_inputs:
            inputs[place] = own
        run, like = known.graph.run, call.launch.outputs
        if isinstance(run, Runner) and all(type(output) is Tensor for output in like):
            outputs: Any = [Promise(output, self.run_noted) for output in like]
            shared = () if self._noted and self._noted[-1].runner is run else call.launch.inputs
            read = [given for given in (*shared, *swaps.values()) if type(given) is Tensor]
            self._versions += [(tensor, version_of(tensor)) for tensor in read]
            self._noted.append(_NotedCall(run, inputs, outputs))
        else:
            self.run_noted()
            outputs = run(*fulfilled(inputs))
        swaps.update(zip(map(id, like), outputs))
        return _swapped(call.result, swaps)

    def _run_guarded(self, layer: nn.Module, arguments: tuple[object, ...]) -> Any:
        self.run_noted()
        if any(type(leaf) is Promise for leaf in leaves(arguments)):
            arguments = fulfilled(arguments)
        launches: list[_Launch] = []
        _thread.launches = launches
        try:
            result = self._function(layer, *arguments)
        finally:
            _thread.launches = None
        self._layers.pop(layer, None)
        if len(launches) != 1:
            return result
        graph, inputs, outputs = launch = launches[0]
        given = Counter(id(leaf) for leaf in leaves(arguments) if isinstance(leaf, Tensor))
        known = {id(leaf) for leaf in outputs if isinstance(leaf, Tensor)} | given.keys()
        # A replay can rebuild only a result that is made of the graph's outputs and the arguments.
        returned = leaves(result, is_leaf=lambda item: type(item) not in (tuple, list))
        if all(leaf is None or id(leaf) in known for leaf in returned):
            self._layers[layer] = _KnownLayer(graph, [(at, inputs[at]) for at in graph.own_places])
            repeated = {key for key, count in given.items() if count > 1}
            self._calls[id(graph)] = GuardedCall(arguments, repeated, launch, result)
        return result


@functools.lru_cache(maxsize=64)
def _linked(calls: tuple[tuple[Runner, Wiring], ...]) -> Runner:
    return Runner(link([(runner.program, wiring) for runner, wiring in calls]))


# These two run for every layer of every step. Unlike pytree, the first skips what layers share.
def _pair_up(first: Any, second: Any, swaps: dict[int, Tensor]) -> bool:
    """Whether the two differ only in what their tensors hold. Maps the first's to the second's."""
    kind = type(first)
    if kind is Tensor and type(second) in (Tensor, Promise):
        swaps[id(first)] = second
        return _layout(first) == _layout(second)
    if kind is not type(second):
        return False
    if kind is dict:
        if list(first) != list(second):
            return False
        first, second = first.values(), second.values()
    elif kind not in (tuple, list, Pages):
        return kind is int and first == second
    for one, other in zip(first, second):
        if one is not other and not _pair_up(one, other, swaps):
            return False
    return len(first) == len(second)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _swapped(result: Any, swaps: dict[int, Tensor]) -> Any:
    if type(result) in (tuple, list):
        return type(result)([_swapped(item, swaps) for item in result])
    return swaps.get(id(result), result)
