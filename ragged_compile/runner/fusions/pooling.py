"""A sum along a length that varies, in an order that does not depend on the batch."""

from __future__ import annotations

import torch
from torch.fx import Node

from ragged_compile.ops.fused import POOLED_SUM
from ragged_compile.rewrite import Editor, arguments
from ragged_compile.rewrite.match import calls, fake_value, operand, rank, shape

from .patterns import is_row_major, replace


def fuse_pooled_sum(editor: Editor, node: Node) -> None:
    if not calls(node, (torch.ops.aten.sum.dim_IntList,)) or (rank(operand(node)), rank(node)) != (
        3,
        2,
    ):
        return
    x, dims = operand(node), arguments(node)["dim"]
    is_float = fake_value(x).dtype == fake_value(node).dtype == torch.float32
    varies = [isinstance(size, torch.SymInt) for size in shape(x)[1:]]
    if is_float and dims[0] % 3 == 1 and varies == [True, False] and is_row_major(node):
        with editor.before(node):
            replace(editor, node, editor.emit(POOLED_SUM, x))
