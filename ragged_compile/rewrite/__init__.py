"""What every pass shares: matching, proofs, effects, remarks and replacements."""

from .._torch.graphs import arguments
from .._torch.shapes import Size, expression, hint, provably, provably_equal
from .editor import Editor
from .remarks import Refusal, Remark
from .replace import Replacement, apply

__all__ = [
    "Editor",
    "Refusal",
    "Remark",
    "Replacement",
    "Size",
    "apply",
    "arguments",
    "expression",
    "hint",
    "provably",
    "provably_equal",
]
