"""Which outputs a library's trainer reads, as the code that is calling the model shows."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FrameType

from torch import nn

from ragged_compile._torch.modules import forward_hooks_of

from . import outputs_used
from .outputs_used import Selection

# These hand a call and its result on: a module's call, DDP, autocast, and our own overrides.
_BETWEEN = ("ragged_compile.", "torch.", "accelerate.utils.operations")
_TRAINER = "transformers.trainer"
_FEATURES = {"sentence_embedding": outputs_used.sentence_embedding, "scores": outputs_used.scores}


def _home(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def selection_of_caller() -> Selection | None:
    """None unless only a library's own code lies between its training step and the model."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _home(frame).startswith(_BETWEEN):
        if isinstance(caller := frame.f_locals.get("self"), nn.Module) and forward_hooks_of(caller):
            return None
        frame = frame.f_back
    if frame is None:
        return None
    if (_home(frame), frame.f_code.co_name) == (_TRAINER, "compute_loss"):
        known = frame.f_locals
        is_unread = known.get("return_outputs") is False and known.get("labels", 0) is None
        is_unread = is_unread and getattr(known.get("self"), "compute_loss_func", 0) is None
        return outputs_used.loss if is_unread else None
    key = _key_taken(frame.f_code, frame.f_lasti)
    # The model also leaves its outputs in the dict that it is given, where other code could look.
    while frame is not None and _home(frame).startswith(("sentence_transformers.", *_BETWEEN)):
        frame = frame.f_back
    return _FEATURES.get(key) if frame is not None and _home(frame) == _TRAINER else None


@functools.lru_cache(maxsize=256)
def _key_taken(code: CodeType, call: int) -> str:
    """The constant with which the result of a call is indexed at once, if it is."""
    load, use, *_ = [step for step in dis.get_instructions(code) if step.offset > call] + [None] * 2
    is_index = use is not None and (use.opname == "BINARY_SUBSCR" or use.argrepr == "[]")
    return str(load.argval) if is_index and load and load.opname == "LOAD_CONST" else ""
