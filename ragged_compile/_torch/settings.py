"""Keep numbers that vary between calls from causing a recompile each time.

Making every int on a module symbolic would also catch head counts and sizes, which makes tracing
several times slower and robs kernels of their constant widths. So numbers start as constants, and
only those that are seen to change become symbols.
"""

from __future__ import annotations

import functools
import logging
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config
from torch._dynamo.symbolic_convert import InstructionTranslator

from .compiler import Retrace

_dynamo_config: Any = torch._dynamo.config
_compiler_config: Any = torch.compiler.config

_PATCHERS = (
    _dynamo_config._make_closure_patcher(specialize_float=True),
    # Sizes that merely happen to be equal in the first call get symbols of their own.
    shape_config._make_closure_patcher(use_duck_shape=False),  # type: ignore[attr-defined]
)

_thread = threading.local()


@functools.lru_cache(maxsize=8)
def _ignoring(*functions: Any) -> Any:
    return _dynamo_config._make_closure_patcher(ignore_logging_functions=set(functions))


class CallSettings:
    """Torch keeps its settings per thread, so each call enters them."""

    def __enter__(self) -> None:
        self.outer = getattr(_thread, "reverts", None)
        _thread.reverts = [patch() for patch in _PATCHERS]
        # transformers adds this method. A notice in the middle of a model would split its graph.
        if notice := getattr(logging.Logger, "warning_once", None):
            ignoring = _ignoring(notice, *_dynamo_config.ignore_logging_functions)
            _thread.reverts.append(ignoring())

    def __exit__(self, *exception: object) -> None:
        reverts: list[Callable[[], None]] = _thread.reverts
        for revert in reversed(reverts):
            revert()
        _thread.reverts = self.outer


class Numbers:
    """The values that each number has been compiled in with, by function and name."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, int, str], set[float]] = {}

    def restart_if_varying(self) -> None:
        """Have Dynamo trace again if it took for a constant a number that changes."""
        frame = InstructionTranslator.current_tx()
        mutations = frame.output.side_effects.store_attr_mutations
        assigned = {name for attributes in mutations.values() for name in attributes}
        counters: list[str] = []
        floats = False
        for source, number in _constants(frame.output):
            key = (frame.f_code.co_filename, frame.f_code.co_firstlineno, source.name)
            self._values.setdefault(key, set()).add(number)
            if len(self._values[key]) > 1 or source.name.rpartition(".")[2] in assigned:
                if isinstance(number, float):
                    floats = True
                else:
                    counters.append(re.escape(source.name) + "$")

        # A symbol may have been specialised again, and then a second restart would not help.
        listed = _compiler_config.dynamic_sources
        counters = [pattern for pattern in counters if pattern not in listed and "," not in pattern]
        floats = floats and _dynamo_config.specialize_float
        if counters:
            sources = ",".join([listed, *counters])
            _thread.reverts.append(
                _compiler_config._make_closure_patcher(dynamic_sources=sources)()
            )
        if floats:
            _thread.reverts.append(_dynamo_config._make_closure_patcher(specialize_float=False)())
        if counters or floats:
            raise Retrace


def _constants(output: Any) -> Iterator[tuple[Any, float]]:
    """The floats, and the ints on modules, on whose values the graph is guarded."""
    for guard in output.guards:
        if guard.create_fn_name() in ("EQUALS_MATCH", "CONSTANT_MATCH"):
            source = guard.originating_source
            try:
                number = output.resolve_source_value(source)
            except Exception:
                continue
            on_module = source.guard_source.is_unspecialized_nn_module()
            if type(number) is float or (type(number) is int and on_module):
                yield source, number
