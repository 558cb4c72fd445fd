"""What a low precision does to the operands of a linear layer. The C++ kernels do the same."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

# Inputs that share a scale. An outlier then costs precision in its own group alone.
GROUP = 64
# Under "int4", the weights that share their sixteen levels.
RUN = 32
_LARGEST, _LEAST_PEAK = 127, 2.0**-100


def _to_integers(values: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest of 255 steps, and their size. A peak that is not finite gives NaN."""
    inverse = torch.full_like(peak, _LARGEST) / peak.clamp(min=_LEAST_PEAK)
    return (values * inverse).round(), peak / _LARGEST + (peak - peak)


def rounded_weight(weight: Tensor, precision: str) -> Tensor:
    """In float32. Under "int8" and "int4", each output has a scale of its own."""
    if not weight.is_floating_point() or not weight.numel():
        return weight.float()
    if precision == "bfloat16":
        return weight.bfloat16().float()
    integers, step = _to_integers(weight.float(), weight.float().abs().amax(-1, keepdim=True))
    if precision == "int4" and takes_four_bits(*weight.shape):
        integers = _on_sixteen_levels(integers)
    return integers * step


def takes_four_bits(outputs: int, inputs: int) -> bool:
    """Too sensitive are a vocabulary's head, a router, and a layer that narrows its input."""
    return (
        outputs >= 128
        and inputs <= 2 * outputs
        and not (outputs >= 20_000 and outputs > 7 * inputs)
    )


def _on_sixteen_levels(integers: Tensor) -> Tensor:
    """Each run of weights goes to the evenly spaced bytes, among a few tries, that fit it best."""
    width = integers.shape[-1]
    runs = F.pad(integers, (0, -width % RUN)).unflatten(-1, (-1, RUN)) + 128
    low, high = runs.aminmax(dim=-1, keepdim=True)
    best, least = runs, torch.full_like(low, torch.inf)
    for wider, shift in itertools.product((-1, 0, 1), (-2, -1, 0, 1, 2)):
        gap = ((high - low + 7) // 15 + wider).clamp(1, 17)
        first = ((2 * (low + high) + (shift - 30) * gap + 2) // 4).clamp(min=0)
        first = first.minimum(255 - 15 * gap)
        fitted = first + gap * ((2 * (runs - first) + gap) // (2 * gap)).clamp(0, 15)
        error = (fitted - runs).square().sum(-1, keepdim=True)
        best, least = fitted.where(error < least, best), error.minimum(least)
    return best.flatten(-2)[..., :width] - 128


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
    return torch.mul(*_to_integers(groups, peak)).flatten(-2)[..., :width]
