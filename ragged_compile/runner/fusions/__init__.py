"""What Inductor would fuse around our kernels, and the runner has a kernel for."""

from __future__ import annotations

from ragged_compile._torch.graphs import is_erased
from ragged_compile.rewrite import Editor

from .activations import fuse_activation, fuse_gate, name_gelu
from .norms import fuse_norm
from .pooling import fuse_pooled_sum
from .recurrence import fuse_delta_step, fuse_short_convolution
from .rotary import fuse_rotary

# Each looks at one node, and either replaces what ends or begins there or does nothing.
FUSIONS = (
    name_gelu,
    fuse_activation,
    fuse_gate,
    fuse_norm,
    fuse_rotary,
    fuse_pooled_sum,
    fuse_delta_step,
    fuse_short_convolution,
)


def fuse(editor: Editor) -> None:
    for fusion in FUSIONS:
        for node in list(editor.graph.nodes):
            if node.op == "call_function" and not is_erased(node):
                fusion(editor, node)
