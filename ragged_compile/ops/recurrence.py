"""The ops of recurrent layers."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops.library import define_raw_op


def _delta_step(
    state: Tensor, decay: Tensor, key: Tensor, value: Tensor, beta: Tensor, query: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule, on a state of ``[batch, heads, key width, value width]``."""
    decayed = state * decay
    updated = decayed + key * ((value - (decayed * key).sum(-2)) * beta).unsqueeze(-2)
    return updated.contiguous(), (updated * query).sum(-2).contiguous()


def _delta_scan(
    state: Tensor, decay: Tensor, key: Tensor, value: Tensor, beta: Tensor, query: Tensor
) -> tuple[Tensor, Tensor]:
    """A step for each token of operands ``[batch, tokens, heads, width or 1]``."""
    outputs = []
    for at in range(key.shape[1]):
        rates, keys, queries = (x[:, at, ..., None] for x in (decay, key, query))
        state, output = _delta_step(state, rates, keys, value[:, at], beta[:, at], queries)
        outputs.append(output)
    return state, torch.stack(outputs, 1)


def _short_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each channel by itself. Torch's library takes longer to prepare so short a one."""
    return F.conv1d(x, weight, bias, groups=x.shape[1]).contiguous()


for _rule in (_delta_step, _delta_scan):
    define_raw_op(
        _rule.__name__,
        "(Tensor state, Tensor decay, Tensor key, Tensor value, Tensor beta, Tensor query)"
        " -> (Tensor, Tensor)",
        _rule,
        lambda state, decay, key, value, *_: (
            state.new_empty(state.shape),
            state.new_empty(value.shape),
        ),
        _rule,
    )
define_raw_op(
    "_short_convolution",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _short_convolution,
    lambda x, weight, _: x.new_empty(*x.shape[:2], x.shape[2] - weight.shape[2] + 1),
    _short_convolution,
)
DELTA_STEP = torch.ops.ragged._delta_step.default
DELTA_SCAN = torch.ops.ragged._delta_scan.default
SHORT_CONVOLUTION = torch.ops.ragged._short_convolution.default
