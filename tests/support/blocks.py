"""An encoder block in plain torch, and a way to check it through the whole backend."""

import math

import torch
import torch.nn.functional as F
import zoo
from forcing import runner_forced
from torch import nn

import ragged_compile
from ragged_compile.report import recording
from ragged_compile.testing import assert_matches_eager

WIDTH, HEADS = 12, 2


def by_bool(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, (mask != 0)[:, None, None])


def by_fill(fill):
    def attend(q, k, v, mask):
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        return scores.masked_fill(mask[:, None, None] == 0, fill).softmax(-1) @ v

    return attend


def by_sum(q, k, v, mask):
    bias = (1 - mask[:, None, None].to(q.dtype)) * torch.finfo(q.dtype).min
    return F.scaled_dot_product_attention(q, k, v, bias)


class Block(nn.Module):
    def __init__(self, read=zoo.mean_pool, attend=by_bool, between=None):
        super().__init__()
        self.read, self.attend, self.between = read, attend, between
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def hidden(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.attend(q, k, v, mask).transpose(1, 2).flatten(2)
        if self.between is not None:
            mixed = self.between(mixed)
        return self.norm(x + F.gelu(self.out(mixed)))

    def forward(self, x, mask):
        return self.read(self.hidden(x, mask), mask)


def inputs(padding="right", batch=3, length=7, dtype=torch.int64):
    x = torch.randn(batch, length, WIDTH, requires_grad=True)
    return x, zoo.make_mask(padding, batch, length).to(dtype)


def every_padding(dtype=torch.int64, without=()):
    kinds = [kind for kind in zoo.PADDINGS if kind not in without]
    return [inputs(kind, 3 + n, 11 - 2 * n + n // 2, dtype) for n, kind in enumerate(kinds)]


def check(model, calls, *, graphs=1, reference=None, tolerance=None, **options):
    """Compare with eager, gradients too unless they are off, and return the report."""

    def compiler(function):
        return ragged_compile.compile(function, **options)

    with runner_forced(), recording() as report:
        assert_matches_eager(
            model,
            calls,
            compiler=compiler,
            reference=reference,
            max_graphs=graphs,
            rtol=tolerance,
            atol=tolerance,
        )
    return report


def padded_products(graph):
    """The linear layers that still run on a whole batch, in a graph with symbolic sizes."""
    found = []
    for node in graph.nodes:
        if getattr(node.target, "__name__", "").partition(".")[0] in ("linear", "addmm"):
            rows = str(math.prod(node.meta["val"].shape[:-1]))
            if "u" not in rows and rows.count("s") > 1:
                found.append(node)
    return found
