"""What is stored without guards, under a description of all that it follows from."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .. import codegen, report
from .._digest import source_digest
from .._torch import frames, tracing
from ..options import Options
from ..runner import Runner
from . import captured, store
from .fingerprints import digest


def load_or_generate(
    module: GraphModule, inputs: Sequence[Any], options: Options, rewrite: codegen.Rewrite
) -> Callable[..., Any]:
    """A code generator for plain ``torch.compile``, which traces in every process.

    It runs no pass if an earlier process has compiled the same graph.
    """
    frame, key, generate = frames.current(), None, codegen.CODEGENS[options.codegen]
    is_wanted = options.codegen == "auto" and store.size_limit() and not rewrite.failed
    if frame is None or not is_wanted or not frame.may_be_stored:
        return generate(module, inputs, options, rewrite)
    with captured.tolerating(frame):
        known = tracing.known_of_sizes()
        described = tracing.describe_graph(module, inputs)
        key = digest(captured.environment(frame, options), described, known)
        # A stored program has no remarks.
        for path, payload in () if report.is_recorded() else store.read(key):
            runner = pickle.loads(payload)
            store.mark_used(path)
            captured.tell(frame, "loaded")
            return runner
    compiled = generate(module, inputs, options, rewrite)
    if key is not None and isinstance(compiled, Runner) and not rewrite.new_failures:
        with captured.tolerating(frame):
            if tracing.known_of_sizes()[0] != known[0]:
                raise frames.NotStorable("compiling it has added a condition on its sizes")
            store.write(key, "program", pickle.dumps(compiled))
            captured.tell(frame, "stored")
    return compiled


def remember(described: object, work: Callable[[], Any]) -> Any:
    """The result of ``work``, which is plain data, from this process or an earlier one."""
    key = digest(source_digest(), torch.__version__, described)
    for path, payload in store.read(key) if store.size_limit() else ():
        store.mark_used(path)
        return pickle.loads(payload)
    found = work()
    with contextlib.suppress(OSError):
        if store.size_limit():
            store.write(key, "result", pickle.dumps(found))
    return found
