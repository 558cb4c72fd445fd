"""A constant that is written to, also through a view, is no constant to any rewrite."""

import pytest
import torch
import torch.nn.functional as F
from forcing import runner_forced

import ragged_compile
from ragged_compile.testing import assert_matches_eager

WEIGHT = torch.linspace(-1, 1, 64).view(8, 8).sin()


def attend(x, edit_scores):
    return edit_scores(x @ x.mT).softmax(-1) @ x


def gelu(h, half):
    return h * half * (1 + torch.tanh(0.7978845608028654 * (h + 0.044715 * h.pow(3))))


USERS = {
    "eps": (1e-6, lambda h, seen, c: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + c)),
    "eps, computed": (1e-6, lambda h, seen, c: h * (h.pow(2).mean(-1, True) + c * 2).rsqrt()),
    "gelu": (0.5, lambda h, seen, c: gelu(h, c)),
    "scale": (0.25, lambda h, seen, c: attend(h, lambda scores: scores * c)),
    "fill": (-1e9, lambda h, seen, c: attend(h, lambda s: torch.where(seen[:, None], s, c))),
    "pooling": (0.0, lambda h, seen, c: torch.where(seen[..., None], h, c).sum(1)),
    "maximum": (-1e9, lambda h, seen, c: torch.where(seen[..., None], h, c).amax(1)),
    "later mask": (
        0.0,
        lambda h, seen, c: torch.where(seen[:, None], (h @ h.mT).softmax(-1), c) @ h,
    ),
    "shape only": (0.0, lambda h, seen, c: h + torch.full_like(h, 1.0).mul_(c)),
}


@pytest.mark.parametrize("name", USERS)
@torch.no_grad()
def test_an_edited_constant_has_its_new_value(name):
    first, use = USERS[name]

    def program(x, seen):
        constant = torch.full((), first)
        constant.view(1).fill_(3.0)
        return use(F.linear(x, WEIGHT), seen, constant)

    call = torch.randn(3, 5, 8), torch.arange(5) < torch.tensor([[5], [2], [3]])
    with runner_forced():
        assert_matches_eager(program, [call], compiler=ragged_compile.compile)
