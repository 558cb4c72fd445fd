"""What a pass says about its work."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node

from .._interrupts import raise_if_interrupted
from ..options import is_strict

_FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+), in .*\n(?: {4}(?P<code>.*))?')
_FAILED = "failed and was left out"
_warned: set[tuple[str, str]] = set()
_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))


class Refusal(Exception):
    """The pattern is there, but rewriting it is unsafe or would not pay."""

    def __init__(self, reason: str, way_out: str = "") -> None:
        super().__init__(reason)
        self.reason, self.way_out = reason, way_out


@dataclass(frozen=True)
class Source:
    file: str
    line: int
    code: str


@dataclass(frozen=True)
class Remark:
    pass_name: str
    fired: bool
    message: str
    way_out: str = ""
    source: Source | None = None
    node: str = ""  # its name in the graph that the pass was given

    @property
    def is_failure(self) -> bool:
        return self.message.startswith(_FAILED)


def source_of(node: Node) -> Source | None:
    """The innermost line of the user's code that made this node."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    frames = [frame for frame in frames if not frame["file"].startswith(_LIBRARIES)] or frames
    if not frames:
        return None
    return Source(frames[-1]["file"], int(frames[-1]["line"]), (frames[-1]["code"] or "").strip())


def failure(pass_name: str, error: Exception, context: str = "") -> Remark:
    """Say in a remark that a pass failed, and warn once for each cause. Strict mode raises."""
    raise_if_interrupted(error)
    if is_strict():
        raise error
    cause = f"{context}{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
    if (pass_name, cause) not in _warned:
        _warned.add((pass_name, cause))
        warnings.warn(
            f"ragged_compile: the {pass_name} pass failed and was left out ({cause}). Results are "
            "unaffected. Set RAGGED_COMPILE_STRICT=1 to see the traceback.",
            stacklevel=2,
        )
    return Remark(pass_name, False, f"{_FAILED}: {cause}")
