"""What a low precision costs: how far its outputs are from eager's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..testing.compare import is_ragged

# Below this mean cosine, something is wrong that rounding does not explain.
LEAST_COSINE = 0.9


@dataclass
class Accuracy:
    """Over the vectors along the last dimension of one output, from all the examples."""

    output: str
    vectors: int
    mean_cosine: float
    least_cosine: float
    same_top: float | None = None  # the share of the vectors of logits with eager's largest entry
    kl: float | None = None  # the mean, from eager's distribution

    def __str__(self) -> str:
        line = f"{self.output}: cosine {self.mean_cosine:.4f}, at least {self.least_cosine:.4f}"
        if self.same_top is not None:
            line += f"; as logits, the same top choice in {self.same_top:.1%}, KL {self.kl:.2g}"
        return f"{line} ({self.vectors:,} vectors)"


def is_rounded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not is_ragged(value)


def measure_accuracy(
    found: dict[str, Any], expected: dict[str, Any], are_logits: bool
) -> list[Accuracy]:
    """For two results of `values_in`. An output is also logits if its name says so."""
    by_output: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for path, wanted in expected.items():
        got: Any = found.get(path)
        if is_rounded(wanted) and is_rounded(got) and got.shape == wanted.shape and wanted.numel():
            pair = [torch.atleast_2d(t).flatten(0, -2).double() for t in (got, wanted)]
            # One score for each text, as from a reranker, is one choice among the batch.
            got, wanted = (t.T if t.shape[1] == 1 else t for t in pair)
            read = got.any(1)  # padding="ignore" leaves rows of zeros
            by_output.setdefault(path.partition(", ")[2], []).append((got[read], wanted[read]))
    return [
        _accuracy(name, pairs, are_logits or "logits" in name)
        for name, pairs in by_output.items()
        if any(len(wanted) for _, wanted in pairs)
    ]


def fault_in(outputs: list[Accuracy]) -> str | None:
    faulty = (found for found in outputs if not found.mean_cosine >= LEAST_COSINE)
    return next((f"{found.output} is further off than rounding explains" for found in faulty), None)


def _accuracy(name: str, pairs: list[tuple[Tensor, Tensor]], are_logits: bool) -> Accuracy:
    cosines = torch.cat([torch.cosine_similarity(got, wanted) for got, wanted in pairs])
    result = Accuracy(name, len(cosines), cosines.mean().item(), cosines.min().item())
    if are_logits:
        same = torch.cat([got.argmax(1) == wanted.argmax(1) for got, wanted in pairs])
        result.same_top = same.double().mean().item()
        result.kl = torch.cat([divergence(*pair) for pair in pairs]).mean().item()
    return result


def divergence(logits: Tensor, expected: Tensor) -> Tensor:
    """The KL divergence of each row from the expected one."""
    found, wanted = logits.log_softmax(-1), expected.log_softmax(-1)
    return (wanted.exp() * (wanted - found)).nan_to_num().sum(-1)
