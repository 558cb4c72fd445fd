"""Padding removal: compute only the rows that something reads.

Before: ``linear(x[B, L, D])`` and attention over every position, then ``(h * mask).sum(1)``.
After: the rows that the mask keeps are gathered once, every layer runs on those alone, and they
are scattered back for the pooling.
"""

from __future__ import annotations

from torch.fx import Node

from ragged_compile.rewrite import Editor, Refusal
from ragged_compile.rewrite.effects import Effects
from ragged_compile.rewrite.match import fake_value
from ragged_compile.rewrite.match.attention import match_attention

from .hoisting import is_costly
from .ignore_outputs import zero_masked_outputs
from .liveness import Analysis, Region
from .packer import Packer


def remove_padding(editor: Editor) -> None:
    if not any(map(is_costly, editor.graph.nodes)):
        return
    if editor.options.padding == "ignore":
        zero_masked_outputs(editor)
        editor.effects = Effects(editor.graph)
    analysis = Analysis(editor)
    _explain_padded_work(editor, analysis)
    packer = Packer(editor, analysis)
    packer.run()
    for region, node in packer.first.items():
        work = " and ".join(
            f"{count} {kind}{'s' * (count > 1)}"
            for kind, count in sorted(packer.saved[region].items())
        )
        editor.fired(node, f"packed {work} onto {_rows_of(region)}")


def _rows_of(region: Region) -> str:
    return "the rows that are read" if region.position is None else "one row of each sequence"


def _explain_padded_work(editor: Editor, analysis: Analysis) -> None:
    """Name each reader that makes costly work run on the padding of a masked batch."""
    after_work: set[Node] = set()  # read whole, and computed from costly work that therefore is
    for node in editor.graph.nodes:
        follows = is_costly(node) or after_work.intersection(node.all_input_nodes)
        if follows and node not in analysis.regions:
            after_work.add(node)
        call = match_attention(node)
        if call is None or (call.mask is None and call.bias is None):
            continue
        if fake_value(node).device.type != "cpu":
            editor.refused(node, Refusal("packing has kernels only for the CPU"))
        elif node in analysis.grids.refusals and call.key_batch is None:
            editor.refused(node, analysis.grids.refusals[node])
    for reader, read, why in reversed(analysis.reasons):
        if read in after_work and analysis.grids.origin[read] in analysis.masked:
            said = match_attention(reader) is not None and reader in analysis.grids.refusals
            if not said:
                editor.refused(read if reader.op == "output" else reader, why)
