"""Padding removal: compute only the rows that something reads.

Before: ``linear(x[B, L, D])`` and attention over every position, then ``(h * mask).sum(1)``.
After: the rows that the mask keeps are gathered once, every layer runs on those alone, and they
are scattered back for the pooling.
"""

from __future__ import annotations

from ragged_compile.rewrite import Editor, apply
from ragged_compile.rewrite.effects import Effects

from .explain import does_work, explain_no_saving, explain_padded_work
from .ignore_outputs import zero_masked_outputs
from .liveness import EveryRowLive, Liveness
from .packer import Packer
from .regroup import regroup_batch


def remove_padding(editor: Editor) -> None:
    if not any(map(does_work, editor.graph.nodes)):
        return
    apply(editor, regroup_batch)
    # That is worth keeping only if something is packed, and is no news to the user.
    editor.remarks.clear()
    editor.has_changed = False
    if editor.options.padding == "ignore":
        zero_masked_outputs(editor)
    editor.effects = Effects(editor.graph)
    liveness = Liveness(editor)
    explain_padded_work(editor, liveness)
    packer = Packer(editor, liveness)
    packer.run()
    for region, saving in packer.savings.items():
        counts = sorted(saving.counts.items())
        work = " and ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in counts)
        rows = "the rows that are read" if region.position is None else "one row of each sequence"
        editor.fired(saving.first, f"packed {work} onto {rows}")
    if not editor.remarks:
        explain_no_saving(editor, liveness)


def pack_every_row(editor: Editor) -> None:
    """Put what attention joins into packed form, although all of its rows are read."""
    remarks = list(editor.remarks)
    Packer(editor, EveryRowLive(editor)).run()
    editor.remarks = remarks
