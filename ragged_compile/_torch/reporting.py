"""What a report needs from Dynamo: the traced function, and the example's sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from traceback import FrameSummary
from typing import Any

import torch
from torch._dynamo.exc import Unsupported as Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.utils._python_dispatch import _disable_current_modes

from .recompiles import Origin, origin_of


def frames_of(error: BaseException) -> Sequence[FrameSummary]:
    return getattr(error, "real_stack", None) or ()


def traced_function() -> Origin:
    """The function whose graph the backend is compiling."""
    return origin_of(InstructionTranslator.current_tx().f_code)


def traced_backend() -> Any:
    return InstructionTranslator.current_tx().output.compiler_fn


def ending_break(module: Any) -> tuple[str, Sequence[FrameSummary]] | None:
    """Dynamo's reason and the user's frames, if this graph of Dynamo's stops at a graph break."""
    ending = getattr(module, "compile_subgraph_reason", None)
    return (ending.reason, ending.user_stack) if ending and ending.graph_break else None


def example_value(number: Any) -> Any:
    """A symbolic number's value in the example, or None when it depends on data."""
    return number.node.hint


@contextmanager
def running_for_real() -> Iterator[None]:
    with _disable_current_modes(), torch.no_grad():
        yield


@contextmanager
def faking_without_guards(fake: torch.Tensor) -> Iterator[None]:
    mode: Any = maybe_get_fake_mode(fake)
    with mode, mode.shape_env.suppress_guards(), torch.no_grad():
        yield
