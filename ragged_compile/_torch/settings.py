"""Dynamo's settings for the calls of a model, and the numbers that it has taken for constants."""

from __future__ import annotations

import functools
import re
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationNew

from .. import _quirks
from ..options import is_strict
from .versions import SETTINGS_ARE_PER_THREAD, read_source

_dynamo_config: Any = torch._dynamo.config
_compiler_config: Any = torch.compiler.config

_PATCHERS = (
    # A graph that was split at DDP's buckets would hand padded values from one part to the next.
    _dynamo_config._make_closure_patcher(specialize_float=True, optimize_ddp=False),
    # Otherwise a context manager inside a checkpoint splits the graph at every layer.
    _dynamo_config._make_closure_patcher(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
    # Sizes that merely happen to be equal in the first call get symbols of their own.
    shape_config._make_closure_patcher(use_duck_shape=False),  # type: ignore[attr-defined]
)

# Holds the `reverts` of the calls that the settings now apply to.
_scope: Any = threading.local() if SETTINGS_ARE_PER_THREAD else types.SimpleNamespace()


@functools.lru_cache(maxsize=8)
def _ignoring(*functions: Any) -> Any:
    return _dynamo_config._make_closure_patcher(ignore_logging_functions=set(functions))


class _ThreadSettings:
    """Torch keeps its settings per thread, so each call enters them."""

    def __enter__(self) -> None:
        self.outer = getattr(_scope, "reverts", None)
        _scope.reverts = [patch() for patch in _PATCHERS]
        if _quirks.notices:
            ignoring = _ignoring(*_quirks.notices, *_dynamo_config.ignore_logging_functions)
            _scope.reverts.append(ignoring())

    def __exit__(self, *exception: object) -> None:
        reverts: list[Callable[[], None]] = _scope.reverts
        for revert in reversed(reverts):
            revert()
        _scope.reverts = self.outer


class _ProcessSettings:
    """Where all threads share the settings, the first call enters them and the last one leaves."""

    _lock, _settings, _calls = threading.Lock(), _ThreadSettings(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._settings.__enter__()
                # While one thread traces, another's call is taken for a part of that trace.
                patch = _dynamo_config._make_closure_patcher(error_on_nested_fx_trace=False)
                _scope.reverts.append(patch())
            _ProcessSettings._calls += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            _ProcessSettings._calls -= 1
            if not self._calls:
                self._settings.__exit__()


CallSettings = _ThreadSettings if SETTINGS_ARE_PER_THREAD else _ProcessSettings


class Constant(NamedTuple):
    """A float, or an int on a module, on whose value the graph being compiled is guarded."""

    code: tuple[str, int]  # the file and line of the function being compiled
    source: str  # how Dynamo reaches it from there
    number: float
    is_assigned: bool  # whether the function sets an attribute of that name


def constants_compiled_in() -> Iterator[Constant]:
    frame = InstructionTranslator.current_tx()
    code, output = (frame.f_code.co_filename, frame.f_code.co_firstlineno), frame.output
    stores = output.side_effects.store_attr_mutations
    # What the function makes itself, such as the cell of a closure, holds none of its constants.
    older = [held for held in stores if not isinstance(held.mutation_type, AttributeMutationNew)]
    assigned = {name for held in older for name in stores[held]}
    for guard in output.guards:
        if guard.create_fn_name() in ("EQUALS_MATCH", "CONSTANT_MATCH"):
            source = guard.originating_source
            try:
                number = read_source(output, source)
            except Exception:
                if is_strict():
                    raise
                continue
            on_module = source.guard_source.is_unspecialized_nn_module()
            if type(number) is float or (type(number) is int and on_module):
                yield Constant(code, source.name, number, source.name.split(".")[-1] in assigned)


def make_symbolic(constants: Collection[Constant]) -> bool:
    """For the rest of this call. Returns False if they already were, and were specialised again."""
    listed = _compiler_config.dynamic_sources
    ints = [re.escape(found.source) + "$" for found in constants if type(found.number) is int]
    ints = [pattern for pattern in ints if pattern not in listed and "," not in pattern]
    floats = _dynamo_config.specialize_float and any(type(c.number) is float for c in constants)
    if ints:
        sources = ",".join([listed, *ints])
        _scope.reverts.append(_compiler_config._make_closure_patcher(dynamic_sources=sources)())
    if floats:
        _scope.reverts.append(_dynamo_config._make_closure_patcher(specialize_float=False)())
    if ints or floats:
        # With symbols the trace takes another path, which Dynamo would report as its own fault.
        InstructionTranslator.current_tx().speculation_log.clear()
    return bool(ints or floats)
