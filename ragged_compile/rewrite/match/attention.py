"""One description of an attention call, for every pass that reads or changes one."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from ragged_compile._torch.graphs import arguments
from ragged_compile.ops.scoring import SETTINGS, Scoring, without_none

from . import calls, fake_value

SDPA = torch.ops.aten.scaled_dot_product_attention.default
DENSE_ATTENTION = torch.ops.ragged.dense_attention.default


@dataclass(frozen=True)
class Attention(Scoring):
    """The operands are as the call has them: SDPA's may have any rank, and may broadcast.

    A pass that rebuilds the call passes on all of `settings`, or refuses.
    """

    query: Node
    key: Node
    value: Node
    key_batch: Node | None = None
    mask: Node | None = None
    bias: Node | None = None
    seeds: Node | None = None

    @property
    def has_symbolic_settings(self) -> bool:
        return any(isinstance(setting, Node) for setting in self.settings.values())


def scoring_of(node: Node) -> Scoring:
    """The settings of a call to one of our own attention ops."""
    named = arguments(node)
    return Scoring(**without_none({name: named[name] for name in SETTINGS}))


def match_attention(node: Node) -> Attention | None:
    if calls(node, (DENSE_ATTENTION,)):
        return Attention(**without_none(arguments(node)))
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
