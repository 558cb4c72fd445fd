"""Run the layers of a decode step as one call of the runner.

Dynamo's guards ask about two things: the layer's module, which stays as it is during one
``generate``, and its arguments, which have the same sizes for every layer of a step. So each layer
goes through Dynamo in its first step. After that only the first layer to use a graph does.

The others are only noted, and return promises. When the model first uses one in any other way than
to hand it to the next layer, their programs are linked and run.
"""

from __future__ import annotations

import functools
import operator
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
from ragged_compile.runner import Program, Runner
from ragged_compile.runner.linking import link

from .checks import Unsupported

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
    own_inputs: list[object]  # for the graph's `own_places`


@dataclass(eq=False)
class _GuardedCall:
    """A call that passed the guards in this step."""

    launch: _Launch
    varying: Sequence[Tensor]
    shared: Sequence[object]
    result: object

    @functools.cached_property
    def places(self) -> tuple[int | None, ...]:
        """Where the graph takes each varying tensor, if it does."""
        found = {id(given): at for at, given in enumerate(self.launch.inputs)}
        return tuple(found.get(id(given)) for given in self.varying)

    @functools.cached_property
    def layout(self) -> tuple[object, ...]:
        return _layout(self.varying[0])


class _NotedCall(NamedTuple):
    like: _GuardedCall
    own_inputs: list[object]
    varying: Sequence[Tensor]
    outputs: list[Promise]


class _Step(NamedTuple):
    """A noted call, as far as it decides the linked program."""

    graph: _Graph
    places: tuple[int | None, ...]
    is_new: bool  # whether the inputs of its guarded call come before its own
    follows: int | None  # the earlier output that is its first varying tensor


def replayable(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a backend to return, when it compiles a function whose first argument is ``layer``."""
    if changes_python_state():
        return compiled
    graph = _Graph(compiled, inputs_taken_from(module, "layer"))
    note_wrapper(graph)
    return graph


class LayerRunner:
    """Calls ``function(layer, *arguments)``, whose first result is the layer's own.

    Of a call's arguments, the tensors ``varying`` may differ between layers. All but the first are
    the layer's pages, which keep their shape from layer to layer. ``shared`` has everything else.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._layers: dict[nn.Module, _KnownLayer] = {}
        self._can_replay: dict[_Graph, bool] = {}
        self._calls: dict[_Graph, _GuardedCall] = {}
        self._noted: list[_NotedCall] = []
        self._versions: list[tuple[Tensor, int]] = []  # of the arguments that noted calls read

    def end_step(self) -> None:
        try:
            self.run_noted()
        finally:
            self._calls.clear()

    def run_guarded(
        self, layer: nn.Module, arguments: Any, varying: Sequence[Tensor], shared: Sequence[object]
    ) -> Any:
        self.run_noted()
        arguments, varying = fulfilled((arguments, varying))
        launches: list[_Launch] = []
        _thread.launches = launches
        try:
            results = self._function(layer, *arguments)
        finally:
            _thread.launches = None
        self._layers.pop(layer, None)
        if len(launches) == 1:
            graph, inputs, _ = launches[0]
            call = _GuardedCall(launches[0], varying, shared, results[0])
            if graph not in self._can_replay:
                self._can_replay[graph] = _can_replay(call, arguments)
            if self._can_replay[graph]:
                self._layers[layer] = _KnownLayer(graph, [inputs[at] for at in graph.own_places])
                self._calls[graph] = call
        return results

    def replay(self, layer: nn.Module, varying: Sequence[Tensor], shared: Sequence[object]) -> Any:
        """The layer's result, or None if no guarded call of this step vouches for this one."""
        known = self._layers.get(layer)
        call = known and self._calls.get(known.graph)
        if not (known and call and len(shared) == len(call.shared)):
            return None
        if not all(map(operator.is_, shared, call.shared)) or _layout(varying[0]) != call.layout:
            return None
        graph, inputs, like = call.launch
        if isinstance(graph.run, Runner) and all(type(output) is Tensor for output in like):
            is_new = not self._noted or self._noted[-1].like is not call
            read = [varying[0], *(inputs if is_new else ())]
            self._versions += [(t, version_of(t)) for t in read if type(t) is Tensor]
            outputs: Any = [Promise(output, self.run_noted) for output in like]
            self._noted.append(_NotedCall(call, known.own_inputs, varying, outputs))
        else:
            self.run_noted()
            given = dict(zip((*graph.own_places, *call.places), (*known.own_inputs, *varying)))
            given[call.places[0]] = fulfilled(varying[0])
            outputs = graph.run(*(given.get(at, same) for at, same in enumerate(inputs)))
        if call.result is like[0]:
            return outputs[0]
        swaps = dict(zip(map(id, (*call.varying, *like)), (*varying, *outputs)))
        return _swapped(call.result, swaps)

    def run_noted(self) -> None:
        noted, versions, self._noted, self._versions = self._noted, self._versions, [], []
        if any(version_of(tensor) != version for tensor, version in versions):
            raise Unsupported("the model edits a layer's argument after it has called the layer")
        inputs: list[Any] = []
        promises: list[Promise] = []
        numbers: dict[int, int] = {}  # of the promises, by their ids
        steps, last = [], None
        for call, own_inputs, varying, outputs in noted:
            follows = numbers.get(id(varying[0]))
            steps.append(_Step(call.launch.graph, call.places, call is not last, follows))
            inputs += call.launch.inputs if call is not last else ()
            inputs += own_inputs
            inputs += varying[1:] if follows is not None else fulfilled(varying)
            for promise in outputs:
                numbers[id(promise)] = len(promises)
                promises.append(promise)
            last = call
        for promise, value in zip(promises, _linked(tuple(steps))(*inputs) if noted else ()):
            promise.value = value


def _can_replay(call: _GuardedCall, arguments: Any) -> bool:
    """The guards cover all of this, so it holds for any later call of the graph."""
    given = Counter(id(leaf) for leaf in leaves(arguments) if isinstance(leaf, Tensor))
    known = {id(leaf) for leaf in call.launch.outputs if isinstance(leaf, Tensor)} | given.keys()
    # A replay can rebuild only a result that is made of the graph's outputs and the arguments.
    returned = leaves(call.result, is_leaf=lambda item: type(item) not in (tuple, list))
    return (
        bool(call.launch.outputs)
        and all(given[id(tensor)] == 1 for tensor in call.varying)
        and all(leaf is None or id(leaf) in known for leaf in returned)
    )


@functools.lru_cache(maxsize=64)
def _linked(steps: tuple[_Step, ...]) -> Runner:
    """It takes its inputs in the order in which `run_noted` lists them."""
    takes_tensor: list[bool] = []

    def take(kinds: Sequence[bool]) -> list[int]:
        takes_tensor.extend(kinds)
        return list(range(len(takes_tensor) - len(kinds), len(takes_tensor)))

    calls = []
    for graph, places, is_new, follows in steps:
        program: Program = graph.run.program  # type: ignore[attr-defined]
        if is_new:
            shared = take(program.takes_tensor)
        own = take([program.takes_tensor[at] for at in graph.own_places])
        varying = take([True] * len(places[follows is not None :]))
        varying = varying if follows is None else [~follows, *varying]
        given = dict(zip((*graph.own_places, *places), (*own, *varying)))
        calls.append((program, tuple(given.get(at, same) for at, same in enumerate(shared))))
    return Runner(link(takes_tensor, calls))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _swapped(result: Any, swaps: dict[int, Tensor]) -> Any:
    if type(result) in (tuple, list):
        return type(result)([_swapped(item, swaps) for item in result])
    return swaps.get(id(result), result)
