"""Give Dynamo a graph that was captured earlier, or else let it trace the frame and keep that."""

from __future__ import annotations

import importlib.util
import itertools
import logging
import os
import pickle
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from .._digest import source_digest
from .._torch.frames import Frame, NotStorable, Trace
from .._torch.registries import guarded_by_key
from .._torch.settings import Constant
from ..frontend.dynamic_scalars import ScalarTracker
from ..options import Options, is_strict
from . import store
from .bound import Shelf, watch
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


class Captured(NamedTuple):
    """All that a trace leaves, with no object of its process."""

    trace: Trace  # where the program's inputs come from, and the conditions on their sizes
    evidence: Evidence  # the facts that it relied on
    constants: list[Constant]  # the numbers that are compiled in, and might have been symbols
    notes: dict[str, bool]  # what is proven of it, such as that its sequences are independent
    program: bytes  # unpickled only if all else fits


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


def capture(
    frame: Frame,
    options: Options | None,
    scalars: ScalarTracker | None,
    shelf: Shelf | None,
    *,
    may_load: bool,
) -> Any:
    """Without ``options`` nothing is stored or loaded. A fault in the cache costs only a trace."""
    key = result = None
    # After a graph break, the same backend gets the frames of other functions.
    shelf = shelf if shelf is not None and frame.code is shelf.function.__code__ else None
    with ExitStack() as turn:
        if options is not None and frame.is_ordinary and (store.size_limit() or shelf is not None):
            with tolerating(frame):
                key = _key(frame, options)
                seen = store.names(key)
                result = _load(frame, key, scalars, shelf) if may_load else None
                # The processes of a training job must not wait for each other's compiles.
                if result is None and may_load and not torch.is_grad_enabled():
                    turn.enter_context(store.one_at_a_time(key))
                    if store.names(key) - seen:
                        result = _load(frame, key, scalars, shelf)
        if result is None:
            result = frame.trace()
            if shelf is not None and frame.built is not None and frame.built.is_whole:
                shelf.examine(frame)
            if key is not None and result.guarded_code is not None:
                with tolerating(frame):
                    _save(frame, key, frame.extract(result), scalars, shelf)
    if frame.built is not None and (made := result.guarded_code) is not None:
        watch(frame, frame.built, made.guard_manager)
        if shelf is not None and frame.built.is_whole:
            shelf.add(frame, made)
    return result


@contextmanager
def tolerating(frame: Frame) -> Iterator[None]:
    try:
        yield
    except (NotStorable, OSError) as error:
        tell(frame, "not stored", str(error))
    except Exception as error:
        if is_strict():
            raise
        tell(frame, "not stored", f"the cache failed with {error!r}")


def tell(frame: Frame, what: Any, reason: str = "") -> None:
    outcome = Outcome(frame.subject, what, reason)
    logger.log(logging.INFO if what == "loaded" else logging.DEBUG, "%s", outcome)
    if (found := _outcomes.get()) is not None:
        found.append(outcome)


def _load(frame: Frame, key: str, scalars: ScalarTracker | None, shelf: Shelf | None) -> Any:
    reader = Reader(frame)
    carried = [(None, kept) for own, kept in shelf.captured.values() if own == key] if shelf else []
    for path, payload in itertools.chain(carried, store.read(key) if store.size_limit() else ()):
        try:
            entry: Captured = pickle.loads(payload)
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
        result = frame.install(entry.trace, entry.evidence.words, pickle.loads(entry.program))
        if result is not None:
            frame.notes = entry.notes
            if scalars is not None:
                scalars.note(constants)
            if shelf is not None:
                shelf.captured[_name_of(entry)] = key, payload
            store.mark_used(path)
            tell(frame, "loaded")
            return result
    return None


def _save(
    frame: Frame, key: str, trace: Trace, scalars: ScalarTracker | None, shelf: Shelf | None
) -> None:
    assert frame.built is not None
    reader = Reader(frame)
    trace = guarded_by_key(trace, reader.scope.read)
    evidence, constants = reader.gather(trace, frame.built.words), scalars.latest if scalars else []
    try:
        entry = Captured(trace, evidence, constants, frame.notes, pickle.dumps(frame.storable))
        payload = pickle.dumps(entry)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise NotStorable(f"it cannot be pickled: {error}") from None
    # Dynamo takes id(x) for a constant, under a guard on the identity of x.
    if any(pickle.dumps(address, 2)[2:-1] in payload for address in reader.addresses):
        raise NotStorable("it holds the address of an object")
    if shelf is not None:
        shelf.captured[_name_of(entry)] = key, payload
    if store.size_limit():
        store.write(key, _name_of(entry), payload)
        tell(frame, "stored")


def _name_of(entry: Captured) -> str:
    return digest(entry.evidence.facts, entry.trace.size_conditions, entry.trace.layouts)


def environment(frame: Frame, options: Options) -> object:
    """Everything outside the function that decides its graph, and that no guard speaks of."""
    return (
        (store.FORMAT, source_digest(), options),
        (sys.version, importlib.util.MAGIC_NUMBER, torch.__version__, torch.version.git_version),
        (sys.platform, platform.machine(), torch.backends.cpu.get_cpu_capability()),
        frame.settings(),
        _patches_of_torch(frame),
    )


def _key(frame: Frame, options: Options) -> str:
    return digest(
        environment(frame, options),
        Reader(frame).fingerprints.of_code(frame.code, frame.globals),
        [(name, _outline(given)) for name, given in frame.locals.items()],
    )


def _patches_of_torch(frame: Frame) -> list[tuple[str, str]]:
    """Dynamo does not look inside torch's functions, some of which call others."""
    home, fingerprints = os.path.dirname(torch.__file__), Reader(frame).fingerprints
    return [
        (name, fingerprints.of(found))
        for module in (torch, torch.functional, nn.functional, torch.Tensor)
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
