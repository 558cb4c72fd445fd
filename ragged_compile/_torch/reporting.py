"""What a report needs from Dynamo: graph breaks, the traced function, the example's sizes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from traceback import FrameSummary
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException as TorchDynamoException
from torch._dynamo.exc import Unsupported as Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.utils import graph_break_reasons
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from .recompiles import RESUME_PREFIX

# Dynamo's message, the user's frames, and whether the whole function then runs in eager.
BreakListener = Callable[[str, Sequence[FrameSummary], bool], None]


@functools.cache
def listen_for_breaks(listener: BreakListener) -> None:
    """Call ``listener`` at each graph break from here on, and with those that Dynamo remembers.

    Dynamo has no callback for this, and its own list lacks the breaks that skip a function.
    """
    for earlier in graph_break_reasons:
        listener(earlier.reason, earlier.user_stack, False)
    log = InstructionTranslatorBase.log_graph_break

    @functools.wraps(log)
    def log_and_tell(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            listener(str(exc), frames_of(exc), reason.startswith("Failed to handle graph break"))
        log(self, code_options, reason, exc)

    InstructionTranslatorBase.log_graph_break = log_and_tell  # type: ignore[method-assign]


def frames_of(error: BaseException) -> Sequence[FrameSummary]:
    return getattr(error, "real_stack", None) or ()


def traced_function() -> tuple[str, str, int]:
    """The name, file and line of the function whose graph the backend is compiling."""
    code = InstructionTranslator.current_tx().f_code
    if resumed := re.fullmatch(rf"{RESUME_PREFIX}(.+)_at_(\d+)", code.co_name):
        return resumed[1], code.co_filename, int(resumed[2])
    return code.co_name, code.co_filename, code.co_firstlineno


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


def named_leaves(tree: Any) -> dict[str, Any]:
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, function, tree)
