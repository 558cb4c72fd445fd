"""Padding removal: compute only the rows that something reads.

Before: ``linear(x[B, L, D])`` and attention over every position, then ``(h * mask).sum(1)``.
After: the rows that the mask keeps are gathered once, every layer runs on those alone, and they
are scattered back for the pooling.
"""

from __future__ import annotations

from torch.fx import Node

from ragged_compile.rewrite import Editor
from ragged_compile.rewrite.effects import Effects
from ragged_compile.rewrite.match.attention import match_attention

from .hoisting import is_costly
from .ignore_outputs import zero_masked_outputs
from .liveness import Liveness
from .packer import Packer


def remove_padding(editor: Editor) -> None:
    if not any(map(is_costly, editor.graph.nodes)):
        return
    if editor.options.padding == "ignore":
        zero_masked_outputs(editor)
        editor.effects = Effects(editor.graph)
    liveness = Liveness(editor)
    _explain_padded_work(editor, liveness)
    packer = Packer(editor, liveness)
    packer.run()
    for region, saving in packer.savings.items():
        counts = sorted(saving.counts.items())
        work = " and ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in counts)
        rows = "the rows that are read" if region.position is None else "one row of each sequence"
        editor.fired(saving.first, f"packed {work} onto {rows}")


def _explain_padded_work(editor: Editor, liveness: Liveness) -> None:
    """Name each op that makes costly work run on the padding of a masked batch."""
    labels, explained = liveness.labels, set()
    wasteful: set[Node] = set()  # values that are computed on every row, and at some cost
    for node in editor.graph.nodes:
        follows_work = is_costly(node) or wasteful.intersection(node.all_input_nodes)
        if follows_work and node not in liveness.regions:
            wasteful.add(node)
        call = match_attention(node)
        if call and node in labels.refusals:
            explained.add(node)
            if (call.mask or call.bias) and call.key_batch is None:
                editor.refused(node, labels.refusals[node])
    for user, read, why in reversed(liveness.whole_reads):
        if read in wasteful and labels.origin[read] in liveness.masked and user not in explained:
            editor.refused(read if user.op == "output" else user, why)
