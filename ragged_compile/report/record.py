"""A report's contents as plain data, from which every format is written.

The fields' names are the keys of the JSON format, so a change to them needs a new version of it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from traceback import FrameSummary

import torch

from ..rewrite.remarks import Remark, Source

INPUT, WEIGHT, OUTPUT = "input", "weight", "return"
BEFORE = "before"
PACKED, DISTINCT = "packed rows", "distinct rows"
PADDED = "padded positions"  # a size that is listed only when it is known to be 0

_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"


@dataclass(frozen=True)
class Op:
    """One line of a graph."""

    name: str  # "%" and the node's name, or an input's own name
    op: str  # INPUT, WEIGHT, OUTPUT or what is called
    type: str
    arguments: str
    reads: tuple[str, ...]
    source: Source | None

    @property
    def identity(self) -> tuple[str, str, str]:
        """Equal in two stages when the passes between them kept the op."""
        return self.name, self.op, self.type


@dataclass(frozen=True)
class Amount:
    formula: str
    rounded: str  # the formula's largest terms, with short coefficients
    value: int | None  # at the example's sizes; None when one of them could not be measured


@dataclass(frozen=True)
class Stage:
    name: str  # BEFORE, or the pass that made this graph
    ops: tuple[Op, ...]
    flops: Amount
    bytes: Amount

    @property
    def calls(self) -> list[Op]:
        return [op for op in self.ops if op.name.startswith("%")]


@dataclass(frozen=True)
class Size:
    symbol: str
    meaning: str
    value: int | None
    out_of: int | None = None  # for a count of packed or distinct rows, those before that step


@dataclass(frozen=True)
class Details:
    function: str
    source: Source | None
    skipped_passes: tuple[str, ...]
    sizes: tuple[Size, ...]
    stages: tuple[Stage, ...]  # empty when the graph could not be handed to the passes

    @property
    def packed_share(self) -> float | None:
        """The share of the example's rows that are kept, or None when nothing was packed."""
        return self._share(PACKED)

    @property
    def distinct_share(self) -> float | None:
        """The share of the rows kept that are computed, or None when none can be shared."""
        return self._share(DISTINCT)

    def _share(self, meaning: str) -> float | None:
        sizes = [size for size in self.sizes if size.meaning == meaning]
        shares = [s.value / s.out_of for s in sizes if s.out_of and s.value is not None]
        return max(shares, default=None)

    @property
    def is_unpadded(self) -> bool:
        return any(size.meaning == PADDED for size in self.sizes)


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    way_out: str
    source: Source | None
    skips_function: bool  # the function around it runs in eager, not only this line

    @classmethod
    def parse(cls, message: str, frames: Sequence[FrameSummary], skips: bool) -> GraphBreak:
        """Keep the headline and first hint of Dynamo's message, without memory addresses."""
        message = re.sub(r" at 0x[0-9a-f]+", "", message)
        hint = re.search(r"^\s*Hint: (.*)", message, re.MULTILINE)
        own = [frame for frame in frames if not frame.filename.startswith(_TORCH_FOLDER)] or frames
        last = own[-1] if own else None
        source = None if last is None else Source(last.filename, last.lineno or 0, last.line or "")
        return cls(message.strip().partition("\n")[0], hint[1] if hint else "", source, skips)


@dataclass(frozen=True)
class GraphRecord:
    remarks: tuple[Remark, ...]
    details: Details


@dataclass(frozen=True)
class ReportRecord:
    title: str
    breaks: tuple[GraphBreak, ...]
    graphs: tuple[GraphRecord, ...]

    @property
    def remarks(self) -> list[Remark]:
        return [remark for graph in self.graphs for remark in graph.remarks]
