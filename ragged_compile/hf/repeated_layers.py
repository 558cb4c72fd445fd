"""In training, trace a few of a model's layers, so that the wait does not grow with its depth.

A twin of the model passes over the middle of its longest run of like layers. Its graph is traced,
rewritten and stored like any other, and `runner.unrolling` then puts the missing layers back.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import PreTrainedConfig

from ragged_compile import codegen
from ragged_compile._torch import tracing
from ragged_compile._torch.modules import (
    children_of,
    drop_forward_hooks,
    forward_hooks_of,
    has_hooks,
)
from ragged_compile.api import compile_with
from ragged_compile.cache import remember
from ragged_compile.rewrite import Refusal
from ragged_compile.runner import Runner
from ragged_compile.runner.unrolling import unroll

from .graphs import Graphs, why_not_traced
from .layers import Twin, are_same, check_numbers_are_unread, flattened, form_of, numbering_of
from .overrides import Override
from .record import Record, described

logger = logging.getLogger("ragged_compile")

# The passes treat the first and the last layer apart. Between them lie two periods that are
# compared, those that are left out, and one layer that takes up from there.
_FEWEST_LEFT_OUT = 2
_LONGEST_PERIOD = 6  # as where every sixth layer has full attention
_MOST_CHANGES = 4  # a model that changes between so many calls in a row is traced whole

_running: ContextVar[ShortModel] = ContextVar("running")


class _Calls:
    """What the stubs have seen in this pass. It is None between passes."""

    seen: list[tuple[Any, ...]] | None = None


class _Stub:
    """Dynamo traces its ``forward``, and so proves that the layers are all called alike."""

    def __init__(
        self, layer: nn.Module | None, place: int, period: int, count: int, calls: _Calls
    ) -> None:
        self.layer, self.calls = layer, calls  # no layer, if it is left out
        self.place, self.period, self.is_last = place, period, place == count - 1

    def forward(self, *args: Any, **keywords: Any) -> Any:
        seen = [] if self.place == 0 else self.calls.seen
        if seen is None or len(seen) != self.place:
            raise TypeError("the model does not call each layer once, and in order")
        tensors, numbers, form = flattened((*args, *keywords.values()))
        result = seen[-1][0] if seen else ()
        handed_on, _, result_form = flattened((result,))
        others = []
        for tensor in tensors:
            places = [at for at, made in enumerate(handed_on) if made is tensor]
            others += [] if places else [tensor]
            form += f"{places}"
        form += " ".join(keywords) + result_form
        if self.place > self.period:
            _, same_others, same_numbers, same_form = seen[-self.period]
            if form != same_form or numbers != same_numbers or not are_same(others, same_others):
                raise TypeError("its layers are given different things")
        if self.layer is not None:
            result = self.layer(*args, **keywords)
        self.calls.seen = None if self.is_last else [*seen, (result, others, numbers, form)]
        return result


class ShortModel:
    """Raises `Refusal` for a model that has no layers to leave out."""

    def __init__(self, model: nn.Module) -> None:
        modules = dict(model.named_modules())
        lists = [(path, found) for path, found in modules.items() if type(found) is nn.ModuleList]
        path, layers = max(lists, key=lambda pair: len(pair[1]), default=("", nn.ModuleList()))
        if len(layers) < 5 + _FEWEST_LEFT_OUT or not path:
            raise Refusal("it has few layers")
        self.numbering = numbering_of(layers)
        tensors: list[list[Tensor]] = [[] for _ in layers]
        forms = [form_of(layer, self.numbering, own) for layer, own in zip(layers, tensors)]
        first, period, copies = _longest_run(forms)
        # Each period is one layer to the program.
        starts = range(first + 1, first + 1 + (2 + copies) * period, period)
        end = starts[-1] + period
        periods = _own_tensors([[*itertools.chain(*tensors[at : at + period])] for at in starts])
        shared = {id(x) for at in starts for x in tensors[at]} - {
            id(x) for own in periods for x in own
        }
        after = [[x for x in tensors[at] if id(x) not in shared] for at in (end, end + 1)]
        self.traced, self.left_out = [*periods[:2], *after], periods[2:]

        self.layers, self.calls = list(layers)[first : end + 2], _Calls()
        stubs = {
            f"{path}.{name}": _Stub(
                None if starts[2] <= first + at < end else layer,
                at,
                period,
                len(self.layers),
                self.calls,
            )
            for at, (name, layer) in enumerate(list(children_of(layers).items())[first : end + 2])
        }
        if not stubs.keys() <= modules.keys():
            raise Refusal("a layer comes twice")
        hooked = [place for place, module in modules.items() if _only_asks_for_gradients(module)]
        twin = Twin(modules, dict.fromkeys(hooked) | stubs)
        for place in hooked:
            drop_forward_hooks(twin.copies[place])
        self.unhooked = [*layers.modules(), *twin.copies.values()]  # or else the twin is not used
        for place, copy in twin.copies.items():
            own = vars(modules[place]).get("forward")
            # The model's own is `forward` below, and anything around that stays around it.
            if place and own is not None and (not isinstance(own, Override) or own.replaced):
                raise Refusal(f"the forward of {place} has been replaced")
            if place in stubs:
                vars(copy)["gradient_checkpointing"] = False  # the layer's own call sees to it
        self.forward = twin.model.forward
        self._whole: weakref.WeakKeyDictionary[Runner, Runner] = weakref.WeakKeyDictionary()

    def whole(self, short: Runner, inputs: Sequence[Any]) -> Runner:
        if short not in self._whole:
            slots = {id(given): at for at, given in enumerate(inputs)}
            if any(id(x) in slots for own in self.left_out for x in own):
                raise Refusal("the model reads a layer's weight from outside that layer")
            traced = [[slots.get(id(x)) for x in own] for own in self.traced]
            self._whole[short] = Runner(unroll(short.program, traced, len(self.left_out)))
        return self._whole[short]

    def check_trace(self, module: GraphModule) -> None:
        """For the backend to call. A copy of a layer's instructions does nothing in Python."""
        if tracing.changes_python_state(apart_from=(_Calls, PreTrainedConfig)):
            raise Refusal("the model changes its own attributes")
        check_numbers_are_unread(self.layers, self.numbering)
        kinds = set(map(type, self.layers))
        is_inside = [
            any(kind in kinds for _, kind in node.meta.get("nn_module_stack", {}).values())
            for node in module.graph.nodes
            if node.op.startswith("call")
        ]
        if sum(inside for inside, _ in itertools.groupby(is_inside)) != 1:
            raise Refusal("the model computes something between its layers")


def _only_asks_for_gradients(module: nn.Module) -> bool:
    """The libraries hook an embedding for reentrant checkpoints, and Dynamo cannot trace that.

    A checkpoint in a graph has no need of it.
    """
    hooks = forward_hooks_of(module)
    return bool(hooks) and all(
        getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
        and hook.__module__.startswith(("transformers.", "peft."))
        for hook in hooks
    )


def _longest_run(forms: Sequence[Any]) -> tuple[int, int, int]:
    """The layer before it, its period, and how many periods can be left out."""
    found = []
    for period in range(1, _LONGEST_PERIOD + 1):
        for first in range(len(forms)):
            end = first + 1 + period
            while end < len(forms) - 2 and forms[end] == forms[end - period]:
                end += 1
            found.append((((end - first - 1) // period - 2) * period, first, period))
    found = [run for run in found if run[0] >= _FEWEST_LEFT_OUT]
    if not found:
        raise Refusal("its layers differ")
    left_out, first, period = max(found, key=lambda run: run[0])
    return first, period, left_out // period


def _own_tensors(periods: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """Without those that all share."""
    columns = [column for column in zip(*periods) if any(x is not column[0] for x in column)]
    every = [x for column in columns for x in column]
    if len(set(map(id, every))) < len(every) or not all(
        type(x) in (Tensor, nn.Parameter) for x in every
    ):
        raise Refusal("some layers share a weight, or have one of another class")
    return [[column[at] for column in columns] for at in range(len(periods))]


class _Short(Runner):
    """The program of a twin, which runs with the layers of the model that is being called."""

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        model = _running.get()
        return model.whole(self, inputs)(*inputs, *itertools.chain(*model.left_out))


class ShortGraphs(Graphs):
    most = 32

    def compile(self) -> Callable[..., Any]:
        def generate(module: GraphModule, inputs: Sequence[Any], *rest: Any) -> Callable[..., Any]:
            model = _running.get()
            model.check_trace(module)
            short = _Short(codegen.only_runner(module, rest[-1], at_any_speed=False).program)
            model.whole(short, inputs)
            return short

        settings: dict[str, Any] = {"fullgraph": True, "isolated": True, "generate": generate}
        return compile_with(self.function, self.options, **settings, shelf=self)


@dataclasses.dataclass
class _State:
    model: nn.Module
    record: Record
    short: ShortModel | None
    refused: set[Any] = dataclasses.field(default_factory=set)  # kinds of call
    is_hooked: bool = False


class RepeatedLayers:
    def __init__(self) -> None:
        self._state: _State | None = None
        self._changes = 0

    def run(
        self, model: nn.Module, graphs: Graphs, given: Sequence[Any], whole: Callable[[], Any]
    ) -> Any:
        """``given`` are the arguments of the graphs' function, after the model's ``forward``."""
        state = self._state_of(model)
        kind = graphs.function.__name__, torch.is_grad_enabled(), *map(_outline, given)
        if state is None or state.short is None or kind in state.refused:
            return whole()
        was_hooked, state.is_hooked = state.is_hooked, any(map(has_hooks, state.short.unhooked))
        if state.is_hooked:
            if not was_hooked:
                _note("a layer, or a module around the layers, has a hook")
            return whole()
        arguments, results = (state.short.forward, *given), []

        def attempt() -> str | None:
            try:
                results.append(graphs.trace(*arguments))
                return None
            except (tracing.CompileError, tracing.TooManyGraphs) as error:
                reason = why_not_traced(error)
            results.append(whole())  # Bad input fails here as well, and is not remembered.
            return reason

        token = _running.set(state.short)
        try:
            if (bound := graphs.bind(*arguments)) is not None:
                return bound.run(*arguments)
            # Stored, so that a restart does not trace only to be refused again.
            reason = remember((described(state.record.contents), graphs.options, kind), attempt)
            reason = reason or (None if results else attempt())
        finally:
            _running.reset(token)
        if reason is not None:
            state.refused.add(kind)
            _note(reason)
        return results[0] if results else whole()

    def _state_of(self, model: nn.Module) -> _State | None:
        state = self._state
        if state is not None and state.model is model and state.record.snapshot.holds():
            self._changes = 0
            return state
        self._changes += 1
        if self._changes > _MOST_CHANGES:
            return None
        try:
            short = ShortModel(model)
        except Refusal as refusal:
            short = None
            _note(refusal.reason)
        state = self._state = _State(model, Record(model), short)
        return state


def _outline(given: Any) -> Any:
    if isinstance(given, Mapping):
        return tuple((name, _outline(x)) for name, x in given.items())
    if isinstance(given, tuple):
        return tuple(map(_outline, given))
    return given if given is None or type(given) is bool else type(given).__name__


def _note(reason: str) -> None:
    logger.debug("every layer of the model is traced, because %s", reason)
