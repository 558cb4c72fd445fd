"""``warm_up``, ``status`` and ``report``."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ragged_compile import _progress
from ragged_compile.options import Options
from ragged_compile.report import Report, recording
from ragged_compile.report.record import GraphBreak
from ragged_compile.report.wording import as_accelerate

from . import libraries
from .accelerating import Target, forward_of, install, restore
from .methods import CompiledForward
from .overrides import overrides_of
from .samples import TensorCall, TextCall, continue_from_a_cache, method_of, usual_call

# Inductor tunes its loops for the sizes of the first call, so that call is of a usual size.
_MIXED = (48, 7, 12, 20, 9, 33, 14, 12, 26, 6, 17, 11, 40, 8, 22, 15)

_warming: list[CompiledForward] = []


@contextlib.contextmanager
def _while_warming(forward: CompiledForward) -> Iterator[None]:
    _warming.append(forward)
    try:
        yield
    finally:
        _warming.remove(forward)


def warm_up(target: Target, /, *, method: str | None = None, **keywords: Any) -> Target:
    """Compile the graphs that the usual call needs, for every batch size and length.

    That call is ``encode``, ``predict``, the pipeline, ``generate`` or else ``forward``, unless
    ``method`` names another. It is given ``keywords``. Returns ``target``.
    """
    forward = forward_of(target)
    if forward is None:
        raise ValueError("There is nothing to warm up: call hf.accelerate on this object first.")
    call = usual_call(target, method)
    if isinstance(call, TensorCall) and call.model.training:
        raise ValueError("warm_up is for serving, but the model is in training mode. Call eval().")

    mixed = _mixed_lengths(call)
    batches = [mixed, mixed[:1], [mixed[0]] * 2, [call.longest] * 2, [call.longest]]
    batches += [[call.shortest] * 2, [call.shortest]]
    batches = [lengths for lengths in batches if len(lengths) == 1 or call.can_batch]
    announced = _progress.announcing(f"warming up {type(target).__name__}", "starting")
    with torch.no_grad(), _while_warming(forward), announced:
        for number, lengths in enumerate(batches, 1):
            _progress.count(f"call {number} of {len(batches)}")
            call(lengths, keywords)
            if isinstance(call, TensorCall) and call.has_targets:
                call(lengths, keywords, target_length=1 if max(lengths) > 1 else mixed[0])
        if call.generates and not getattr(_generate_of(target), "has_fallen_back", False):
            continue_from_a_cache(libraries.module_of(target), keywords)
    return target


@dataclasses.dataclass(frozen=True)
class Status:
    """True once the model is ready to answer, whether or not it is any faster."""

    accelerated: bool
    warm: bool  # it has a graph or has run the stock way, and ``warm_up`` is not running
    graphs: int
    fallbacks: tuple[str, ...] = ()  # what ran the stock way in the latest call, and why

    def __bool__(self) -> bool:
        return self.warm

    def __str__(self) -> str:
        if not self.warm:
            return "not ready" if self.accelerated else "not ready, and not accelerated"
        return ", and ".join(("ready", *self.fallbacks))


def status(target: Any, /) -> Status:
    """For a readiness probe: it runs nothing, waits for nothing, and any thread may call it."""
    forward = forward_of(target)
    if forward is None:
        return Status(accelerated=False, warm=False, graphs=0)
    compiled = list(forward.shelves.values())
    fallbacks = (forward.notice,) if forward.notice else ()
    if (generate := _generate_of(target)) is not None:
        compiled += list(generate.shelves.values())
        fallbacks += generate.latest_notices
    graphs = sum(shelf.count for shelf in compiled)
    is_warm = bool(graphs or fallbacks) and forward not in _warming
    return Status(accelerated=True, warm=is_warm, graphs=graphs, fallbacks=fallbacks)


def report(target: Any, /, *inputs: Any, method: str | None = None, **keywords: Any) -> Report:
    """Make the usual call once, and say what was packed, what was not, and why.

    The arguments are the call's own; without inputs, they are made up. ``target`` is left as it
    is, and need not have been accelerated.
    """
    forward = forward_of(target)
    options = dataclasses.replace(forward.options if forward else Options(), codegen="aten")
    twin = _twin_of(target)
    install(twin, options, forward is not None and forward.fullgraph)

    is_training = libraries.module_of(twin).training and torch.is_grad_enabled()
    with (
        recording(Report(title=type(target).__name__, wording=as_accelerate)) as found,
        torch.set_grad_enabled(is_training),
    ):
        if inputs or any(isinstance(given, torch.Tensor) for given in keywords.values()):
            method_of(twin, method)(*inputs, **keywords)
        else:
            call = usual_call(twin, method)
            call(_mixed_lengths(call)[: None if call.can_batch else 1], keywords)
    for notice in getattr(_generate_of(twin), "notices", ()):
        found.add_break(GraphBreak(notice, way_out="", source=None, skips_function=False))
    return found


def _generate_of(target: Any) -> Any:
    generator = libraries.generator_of(libraries.module_of(target))
    if generator is None:
        return None
    from .generation import PagedGenerate

    return next(iter(overrides_of(generator, PagedGenerate)), None)


def _mixed_lengths(call: TextCall | TensorCall) -> list[int]:
    return [max(call.shortest, min(length, call.longest)) for length in _MIXED]


def _twin_of(target: Any) -> Any:
    """Shares the weights, and none of the graphs."""
    module = libraries.module_of(target)
    shared = [*module.parameters(), *module.buffers(), getattr(target, "tokenizer", None)]
    return restore(copy.deepcopy(target, {id(item): item for item in shared}))
