"""The ops into which the runner fuses one step of a recurrent layer."""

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


def _short_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each channel by itself. Torch's library takes longer to prepare so short a one."""
    return F.conv1d(x, weight, bias, groups=x.shape[1]).contiguous()


define_raw_op(
    "_delta_step",
    "(Tensor state, Tensor decay, Tensor key, Tensor value, Tensor beta, Tensor query)"
    " -> (Tensor, Tensor)",
    _delta_step,
    lambda state, *_: (state.new_empty(state.shape), state.new_empty(state[:, :, 0].shape)),
    _delta_step,
)
define_raw_op(
    "_short_convolution",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _short_convolution,
    lambda x, weight, _: x.new_empty(*x.shape[:2], x.shape[2] - weight.shape[2] + 1),
    _short_convolution,
)
DELTA_STEP = torch.ops.ragged._delta_step.default
SHORT_CONVOLUTION = torch.ops.ragged._short_convolution.default
