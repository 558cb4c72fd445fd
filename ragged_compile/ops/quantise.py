"""What a low precision does to the operands of a linear layer. The C++ kernels do the same."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

# Inputs that share a scale. An outlier then costs precision in its own group alone.
GROUP = 64
_LARGEST, _LEAST_PEAK = 127, 2.0**-100


def _to_steps(values: Tensor, peak: Tensor) -> Tensor:
    """Each value at the nearest of 255 steps. A peak that is not finite gives NaN."""
    inverse = torch.full_like(peak, _LARGEST) / peak.clamp(min=_LEAST_PEAK)
    return (values * inverse).round() * (peak / _LARGEST + (peak - peak))


def rounded_weight(weight: Tensor, precision: str) -> Tensor:
    """In float32. Under "int8", each output has a scale of its own."""
    if not weight.is_floating_point() or not weight.numel():
        return weight.float()
    if precision == "bfloat16":
        return weight.bfloat16().float()
    return _to_steps(weight.float(), weight.float().abs().amax(-1, keepdim=True))


def rounded_input(x: Tensor, precision: str) -> Tensor:
    """In float32. Under "bfloat16", a CPU that multiplies such numbers rounds the input too.

    A group's scale also covers the sum of each pair of its inputs. Two products with a weight's
    bytes then always fit 16 bits, which is how CPUs without VNNI add them.
    """
    if precision == "bfloat16" or not x.numel():
        return x.float()
    width = x.shape[-1]
    groups = F.pad(x.float(), (0, -width % GROUP)).unflatten(-1, (-1, GROUP))
    sums = groups[..., 0::2] + groups[..., 1::2]
    peak = torch.cat([groups, sums], -1).abs().amax(-1, keepdim=True)
    return _to_steps(groups, peak).flatten(-2)[..., :width]
