"""One description of an attention call, for every pass that reads or changes one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ragged_compile._torch.graphs import arguments

from . import calls, fake_value

SDPA = torch.ops.aten.scaled_dot_product_attention.default
DENSE_ATTENTION = torch.ops.ragged.dense_attention.default


@dataclass(frozen=True)
class Attention:
    """``softmax(where(mask, scale * query @ key.mT + bias, fill)) @ value``

    The operands are as the call has them: SDPA's may have any rank, and may broadcast.
    """

    query: Node
    key: Node
    value: Node
    key_batch: Node | None = None
    mask: Node | None = None
    bias: Node | None = None
    fill: float = -math.inf
    scale: float | None = None
    causal: bool = False
    dropout_p: float = 0.0
    nan_if_empty: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that are constants."""
        names = ("fill", "scale", "causal", "dropout_p", "nan_if_empty")
        return {name: getattr(self, name) for name in names}

    @property
    def has_symbolic_settings(self) -> bool:
        return any(isinstance(setting, Node) for setting in self.settings.values())


def match_attention(node: Node) -> Attention | None:
    if calls(node, (DENSE_ATTENTION,)):
        return Attention(**arguments(node))
    if not calls(node, (SDPA,)):
        return None
    named = arguments(node)
    mask = named["attn_mask"]
    is_bool = mask is not None and fake_value(mask).dtype == torch.bool
    return Attention(
        named["query"],
        named["key"],
        named["value"],
        mask=mask if is_bool else None,
        bias=None if is_bool else mask,
        scale=named["scale"],
        causal=named["is_causal"],
        dropout_p=named["dropout_p"],
    )
