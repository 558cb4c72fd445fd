"""Give Dynamo a stored graph for a frame, or else let it trace the frame and store the result."""

from __future__ import annotations

import importlib.util
import logging
import os
import pickle
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from .._digest import source_digest
from .._torch.frames import Frame, NotStorable, Trace, Traced
from .._torch.settings import Constant
from ..frontend.dynamic_scalars import ScalarTracker
from ..options import Options, is_strict
from . import store
from .facts import Evidence, Reader
from .fingerprints import digest

logger = logging.getLogger("ragged_compile")


class Outcome(NamedTuple):
    function: str
    what: Literal["loaded", "stored", "not stored"]
    reason: str = ""

    def __str__(self) -> str:
        reason = f", because {self.reason}" if self.reason else ""
        return f"the graph of {self.function} was {self.what}{reason}"


class _Entry(NamedTuple):
    trace: Trace
    evidence: Evidence
    constants: list[Constant]  # the numbers that are compiled in, and might have been symbols
    compiled: bytes  # unpickled only for the entry that fits


_outcomes: ContextVar[list[Outcome] | None] = ContextVar("outcomes", default=None)


@contextmanager
def outcomes() -> Iterator[list[Outcome]]:
    """Collect what becomes of each graph that this thread needs."""
    found: list[Outcome] = []
    token = _outcomes.set(found)
    try:
        yield found
    finally:
        _outcomes.reset(token)


def load_or_trace(
    frame: Frame, options: Options, scalars: ScalarTracker | None, *, may_load: bool
) -> Any:
    """A fault in the cache costs a trace, and nothing else."""
    if not frame.is_ordinary or not store.size_limit():
        return frame.trace()
    key = None
    with _tolerating(frame):
        key = _key(frame, options)
        if may_load and (result := _load(frame, key, scalars)) is not None:
            _tell(frame, "loaded")
            return result
    result, extract = frame.trace_and_keep()
    if key is not None and result.guarded_code is not None:
        with _tolerating(frame):
            _save(frame, key, extract(), scalars.latest if scalars else [])
            _tell(frame, "stored")
    return result


@contextmanager
def _tolerating(frame: Frame) -> Iterator[None]:
    try:
        yield
    except (NotStorable, OSError) as error:
        _tell(frame, "not stored", str(error))
    except Exception as error:
        if is_strict():
            raise
        _tell(frame, "not stored", f"the cache failed with {error!r}")


def _tell(frame: Frame, what: Any, reason: str = "") -> None:
    outcome = Outcome(frame.subject, what, reason)
    logger.log(logging.INFO if what == "loaded" else logging.DEBUG, "%s", outcome)
    if (found := _outcomes.get()) is not None:
        found.append(outcome)


def _load(frame: Frame, key: str, scalars: ScalarTracker | None) -> Any:
    reader = Reader(frame)
    for path, payload in store.read(key):
        try:
            entry: _Entry = pickle.loads(payload)
        except Exception:
            store.remove(path)
            continue
        # A number that has been seen to change must become a symbol, as it would with no cache.
        place = (frame.code.co_filename, frame.code.co_firstlineno)
        constants = [constant._replace(code=place) for constant in entry.constants]
        if scalars is not None and scalars.any_varies(constants):
            continue
        if not reader.confirms(entry.trace, entry.evidence):
            continue
        if (result := frame.install(entry.trace, pickle.loads(entry.compiled))) is not None:
            if scalars is not None:
                scalars.note(constants)
            store.mark_used(path)
            return result
    return None


def _save(frame: Frame, key: str, traced: Traced, constants: list[Constant]) -> None:
    reader = Reader(frame)
    trace, evidence = traced.trace, reader.gather(traced)
    try:
        payload = pickle.dumps(_Entry(trace, evidence, constants, pickle.dumps(traced.compiled)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise NotStorable(f"it cannot be pickled: {error}") from None
    # Dynamo takes id(x) for a constant, under a guard on the identity of x.
    if any(pickle.dumps(address, 2)[2:-1] in payload for address in reader.addresses):
        raise NotStorable("it holds the address of an object")
    store.write(key, digest(evidence.facts, trace.size_conditions, trace.layouts), payload)


def _key(frame: Frame, options: Options) -> str:
    """Everything that decides a graph and that no guard speaks of."""
    return digest(
        (store.FORMAT, source_digest(), options),
        (sys.version, importlib.util.MAGIC_NUMBER, torch.__version__, torch.version.git_version),
        (sys.platform, platform.machine(), torch.backends.cpu.get_cpu_capability()),
        frame.settings(),
        _patches_of_torch(frame),
        Reader(frame).fingerprints.of_code(frame.code, frame.globals),
        [(name, _outline(given)) for name, given in frame.locals.items()],
    )


def _patches_of_torch(frame: Frame) -> list[tuple[str, str]]:
    """Dynamo does not look inside torch's functions, some of which call others."""
    home, fingerprints = os.path.dirname(torch.__file__), Reader(frame).fingerprints
    return [
        (name, fingerprints.of(found))
        for module in (torch, torch.functional, nn.functional)
        for name, found in list(vars(module).items())
        if type(found) is FunctionType and not found.__code__.co_filename.startswith(home)
    ]


def _outline(given: Any) -> object:
    """Tells models apart, so that a lookup reads few entries."""
    owner = given.__self__ if isinstance(given, MethodType) else given
    if not isinstance(owner, nn.Module):
        return type(given).__name__
    kinds = [type(module).__name__ for module in nn.Module.modules(owner)]
    return kinds, [weight.dtype for weight in nn.Module.parameters(owner)][:1]
