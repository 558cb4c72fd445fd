"""The stages of a graph as listings and diffs."""

from __future__ import annotations

import difflib
import re

from ragged_compile.report.record import INPUT, OUTPUT, WEIGHT, Op, Stage

_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Spell out the characters of one line that a terminal would obey."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def format_op(op: Op) -> str:
    if op.op == OUTPUT:
        return inert(f"{OUTPUT} {op.arguments}")
    call = op.op if op.op in (INPUT, WEIGHT) else f"{op.op}({op.arguments})"
    return inert(f"{op.name}: {op.type} = {call}")


def format_stage(stage: Stage) -> str:
    """Each value keeps its name from stage to stage, so that two stages can be compared."""
    return "\n".join(map(format_op, stage.ops))


def format_diff(old: Stage, new: Stage) -> str:
    lines = [format_stage(stage).split("\n") for stage in (old, new)]
    labels = f"before {new.name}", f"after {new.name}"
    return "\n".join(difflib.unified_diff(lines[0], lines[1], *labels, lineterm="", n=2))
