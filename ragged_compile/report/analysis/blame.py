"""Name the graph break that keeps the padding, where a pass saw only that a graph returns it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ragged_compile.report.record import GraphBreak
from ragged_compile.rewrite.remarks import Remark

TAKE_IT_OUT = (
    "Move this line out of the compiled code, or skip it while torch.compiler.is_compiling()."
)
_MASK_FIRST = (
    "Zero the padded positions just before this line, as in hidden * mask[..., None], or move the "
    "line out of the compiled code."
)
_USE_COMPILE = (
    " ragged_compile.compile avoids the break by itself at a selection, or at a branch on a mask."
)
_USE_FULLGRAPH = (
    "Pass fullgraph=True, under which torch keeps this op in the graph and checks at run time "
    "what it has assumed of its size."
)
_OFTEN_AVOIDED = ("Data-dependent branching", "Dynamic shape operator", "Unsupported Tensor.item")
_RETURN_LESS = "Return only what you read, such as the pooled value."


def is_about_outputs(remark: Remark) -> bool:
    return remark.pass_name == "padding" and not remark.fired and " are returned" in remark.message


def blame(
    remarks: Sequence[Remark], found: GraphBreak, *, ends_there: bool, avoids_breaks: bool
) -> list[Remark]:
    """For a graph whose outputs go to the rest of the program, and not to its caller."""
    way_out = _MASK_FIRST if ends_there else TAKE_IT_OUT
    if not avoids_breaks and found.reason.startswith(_OFTEN_AVOIDED):
        way_out += _USE_COMPILE
    elif found.reason.startswith("Dynamic shape operator"):
        way_out = _USE_FULLGRAPH
    message = "a graph break at this line hides which positions are used, so padding is computed"
    return [
        replace(remark, message=message, way_out=way_out, source=found.source)
        if is_about_outputs(remark)
        else remark
        for remark in remarks
    ]


def without_ignoring(remarks: Sequence[Remark]) -> list[Remark]:
    """For the last graph of several, where ``padding="ignore"`` is no way out."""
    return [replace(r, way_out=_RETURN_LESS) if is_about_outputs(r) else r for r in remarks]
